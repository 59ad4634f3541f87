"""The gradient or the tangent that JAX has already written out for a maximum or minimum over windows."""

import jax
from jax import lax
from jax.extend.core import JaxprEqn

from xlaops._accelerate.match import Bound, JaxOp, Match
from xlaops._accelerate.pattern import Pattern
from xlaops._accelerate.windows import NO_GAIN, Pool, read_pool
from xlaops._choice.sites import Windows
from xlaops._jaxpr.dataflow import Dataflow

_HOW = {"ge": "max", "le": "min"}


def _to_winners(pool: Pool, grad: jax.Array, x: jax.Array) -> jax.Array:
    return jax.vjp(pool, lax.stop_gradient(x))[1](grad)[0]


def _from_winners(pool: Pool, tangent: jax.Array, x: jax.Array) -> jax.Array:
    return jax.jvp(pool, (lax.stop_gradient(x),), (tangent,))[1]


def _find(flow: Dataflow, eqn: JaxprEqn) -> Match | str:
    if (how := _HOW.get(eqn.params["select_prim"].name)) is None:
        return "it selects neither a maximum nor a minimum"
    if isinstance(pool := read_pool(eqn, how), str):
        return pool
    ours = Bound(_to_winners if eqn.primitive.name == "select_and_scatter_add" else _from_winners, (pool,))
    site = Windows.of(pool.axes, eqn.invars[1].aval)
    return Match(
        site, JaxOp.of(eqn), ours, "winners are found and read without a scatter", racy=pool.overlaps
    )


PATTERN = Pattern("pool_gradient", "JAX's gradient or tangent of a max or min pool", _find, cpu=NO_GAIN)
