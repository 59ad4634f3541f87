"""A maximum, minimum or sum over windows."""

import functools

import jax
from jax.extend.core import JaxprEqn

from xlaops._accelerate.match import Bound, JaxOp, Match
from xlaops._accelerate.pattern import Pattern
from xlaops._accelerate.windows import NO_GAIN, Pool, read_pool
from xlaops._choice.sites import Windows
from xlaops._jaxpr.dataflow import Dataflow

_HOW = {"reduce_window_max": "max", "reduce_window_min": "min", "reduce_window_sum": "add"}


def _with_our_derivative(original: JaxOp, pool: Pool, x: jax.Array) -> jax.Array:
    """Keeps JAX's value, which XLA joins to a convolution before it."""
    value = jax.custom_jvp(lambda x: original(x))
    value.defjvp(functools.partial(jax.jvp, pool))
    return value(x)


def _find(flow: Dataflow, eqn: JaxprEqn) -> Match | str:
    how = _HOW[eqn.primitive.name]
    if isinstance(pool := read_pool(eqn, how, ("float",) if how == "add" else ("float", "integer")), str):
        return pool
    site, original = Windows.of(pool.axes, eqn.invars[0].aval), JaxOp.of(eqn)
    if pool.overlaps:
        return Match(site, original, pool, "windows that overlap", racy=how != "add" and site.floats)
    ours = Bound(_with_our_derivative, (original, pool))
    return Match(site, original, ours, "only its gradient: XLA's own value is as fast")


PATTERN = Pattern("pool", "JAX's `reduce_window` of a maximum, minimum or sum", _find, cpu=NO_GAIN)
