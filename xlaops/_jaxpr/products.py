"""The matrix products of a program."""

import functools
import itertools
import math
from typing import Any

import jax
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn

from xlaops._jaxpr.calls import apply
from xlaops._jaxpr.dataflow import Dataflow
from xlaops._jaxpr.editing import Patch, calling, patched

_MOST_PARTS = 4
_THIN = 8  # With fewer terms or columns, a product takes no longer than reading its operands.


def is_thick_product(eqn: JaxprEqn) -> bool:
    """Tells whether an equation is a product that uses each element of both sides in many terms."""
    if eqn.primitive.name != "dot_general":
        return False
    left, right, result = (x.aval for x in (*eqn.invars, *eqn.outvars))
    terms = result.size * math.prod(left.shape[dim] for dim in eqn.params["dimension_numbers"][0][0])
    return terms >= _THIN * max(left.size, right.size, result.size)


def _by_parts(eqn: JaxprEqn, side: int, dim: int, other: jax.Array, *parts: jax.Array) -> jax.Array:
    """The operand of a product on one `side` is the `parts`, joined along `dim`."""
    summed, batched = eqn.params["dimension_numbers"]

    def product(part: jax.Array, other: jax.Array) -> jax.Array:
        return apply(eqn, *((other, part) if side else (part, other)))[0]

    if dim in summed[side]:
        axis = summed[1 - side][list(summed[side]).index(dim)]
        return functools.reduce(
            lax.add, map(product, parts, lax.split(other, [x.shape[dim] for x in parts], axis))
        )
    dims = itertools.product((0, 1), range(max(other.ndim, parts[0].ndim)))
    free = [(i, d) for i, d in dims if d < eqn.invars[i].aval.ndim and d not in (*summed[i], *batched[i])]
    return lax.concatenate([product(x, other) for x in parts], len(batched[0]) + free.index((side, dim)))


def without_joined_operands(jaxpr: Jaxpr) -> Jaxpr:
    """Multiplies the parts of a concatenation one by one. XLA would first copy them, on one core."""
    flow = Dataflow(jaxpr, None)

    def patch(eqn: JaxprEqn) -> Patch | None:
        for side, atom in enumerate(eqn.invars if eqn.primitive.name == "dot_general" else ()):
            joined: Any = flow.producer(atom, "concatenate")
            if not joined or len(joined.invars) > _MOST_PARTS or eqn.outvars[0].aval.dtype.itemsize < 4:
                continue
            if (dim := joined.params["dimension"]) not in eqn.params["dimension_numbers"][1][side]:
                by_parts = functools.partial(_by_parts, eqn, side, dim)
                return calling(by_parts, [eqn.invars[1 - side], *joined.invars], eqn.outvars, eqn)
        return None

    return patched(jaxpr, patch)
