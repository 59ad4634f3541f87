"""The matrix products of a program."""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Sequence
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


def position(eqn: JaxprEqn, side: int, dim: int) -> int | None:
    """Returns where a dimension of one operand lies in a product, or None if it is summed or batched."""
    summed, batched = eqn.params["dimension_numbers"]
    dims = ((i, d) for i, x in enumerate(eqn.invars) for d in range(x.aval.ndim))
    free = [(i, d) for i, d in dims if d not in (*summed[i], *batched[i])]
    return len(batched[0]) + free.index((side, dim)) if (side, dim) in free else None


def partner(eqn: JaxprEqn, side: int, dim: int) -> int | None:
    """Returns the dimension of the other operand that one is summed with, if any."""
    summed = eqn.params["dimension_numbers"][0]
    return dict(zip(summed[side], summed[1 - side], strict=True)).get(dim)


@dataclasses.dataclass(frozen=True)
class Joined:
    """A product of which one operand is a concatenation: along a dimension that is summed with the other's
    `axis`, or else that is the result's `axis`.
    """

    is_summed: bool
    axis: int
    sizes: tuple[int, ...]

    @classmethod
    def find(cls, flow: Dataflow, eqn: JaxprEqn, side: int) -> tuple["Joined | None", list[Any]]:
        """Also returns the parts. An operand that is not to be taken apart is its one part."""
        joined = flow.producer(eqn.invars[side], "concatenate")
        if joined and len(joined.invars) <= _MOST_PARTS:
            dim = joined.params["dimension"]
            sizes = tuple(x.aval.shape[dim] for x in joined.invars)
            for is_summed, axis in ((True, partner(eqn, side, dim)), (False, position(eqn, side, dim))):
                if axis is not None:
                    return cls(is_summed, int(axis), sizes), list(joined.invars)
        return None, [eqn.invars[side]]

    def __call__(self, products: Sequence[Callable[[jax.Array], jax.Array]], other: jax.Array) -> jax.Array:
        """Each of `products` multiplies one part by an array."""
        if not self.is_summed:
            return lax.concatenate([product(other) for product in products], self.axis)
        return functools.reduce(
            lax.add, map(operator.call, products, lax.split(other, self.sizes, self.axis))
        )


def _by_parts(eqn: JaxprEqn, side: int, joined: Joined, other: jax.Array, *parts: jax.Array) -> jax.Array:
    def product(part: jax.Array, other: jax.Array) -> jax.Array:
        return apply(eqn, *((other, part) if side else (part, other)))[0]

    return joined([functools.partial(product, x) for x in parts], other)


def without_joined_operands(jaxpr: Jaxpr) -> Jaxpr:
    """Multiplies the parts of a concatenation one by one. XLA would first copy them, on one core."""
    flow = Dataflow(jaxpr, None)

    def patch(eqn: JaxprEqn) -> Patch | None:
        if eqn.primitive.name != "dot_general" or eqn.outvars[0].aval.dtype.itemsize < 4:
            return None
        for side in (0, 1):
            joined, parts = Joined.find(flow, eqn, side)
            if joined:
                by_parts = functools.partial(_by_parts, eqn, side, joined)
                return calling(by_parts, [eqn.invars[1 - side], *parts], eqn.outvars, eqn)
        return None

    return patched(jaxpr, patch)
