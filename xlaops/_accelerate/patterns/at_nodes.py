"""A matrix product of gathered rows, taken once for each node and not for each edge.

A graph layer's `table[ids] @ weights` is `(table @ weights)[ids]`. Its two gradients, where JAX has written
them out, likewise sum the edges' rows into the nodes first. A row that no id names may hold NaN, which JAX
would never read, so it is set to zero.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn

from xlaops._accelerate.ends import SPARE, End
from xlaops._accelerate.match import JaxOp, Match
from xlaops._accelerate.pattern import SMALL, Pattern
from xlaops._accelerate.terms import scattered_apart
from xlaops._choice.thresholds import CPU
from xlaops._core.limits import INT32_MAX
from xlaops._core.meshes import is_on_mesh
from xlaops._core.settings import is_op_determinism_enabled
from xlaops._indexing import reads, slots, writes
from xlaops._indexing.add import ordered
from xlaops._indexing.of_jax import unreadable
from xlaops._jaxpr.calls import apply
from xlaops._jaxpr.dataflow import Dataflow
from xlaops._jaxpr.editing import Patch, calling, patched
from xlaops._jaxpr.products import Joined, partner, position

_REASON = "the product is taken for each node, not for each edge"


def _width(atom: Any, count: int) -> int:
    return math.prod(atom.aval.shape) // count


def _end(eqn: JaxprEqn | None, beside: Any) -> End | None:
    """Reads a gather or scatter of a list of rows, if a product with `beside` had better be at its table.

    `beside` is the product's other array with a row for each edge. That moves in place of these rows.
    """
    if eqn is None or unreadable(eqn) or is_on_mesh(*(x.aval for x in eqn.invars)):
        return None
    indexing = (end := End.of(eqn)).indexing
    in_order = all(own == there for own, there in indexing.offsets)
    if not (indexing.names_rows and indexing.in_order and in_order and len(indexing.positions) == 1):
        return None
    (count,), width = indexing.positions, math.prod(indexing.shape[1:])
    pays = count >= 2 * end.size >= 4 and width >= min(CPU.long_row, max(_width(beside, count), CPU.vector))
    return end if pays and count <= INT32_MAX - SPARE else None


def _numbers(end: End, ids: jax.Array) -> jax.Array:
    return end.rows_of(lax.optimization_barrier(ids))[:, None]  # XLA would take long to fold constant ids.


def _only_named(numbers: jax.Array, table: jax.Array) -> jax.Array:
    return jnp.where(slots.like(writes.count((len(table),), numbers) > 0, table), table, 0)


def _summed(end: End, numbers: jax.Array, rows: jax.Array) -> jax.Array:
    return ordered.sum_linear(jnp.zeros((end.size + SPARE, *rows.shape[1:]), rows.dtype), numbers, rows)


@dataclasses.dataclass(frozen=True)
class _OfGathers:
    """A product, on its other operand and then each part: a table and its ids, or an array.

    Attributes:
        side: Which operand the parts make.
        ends: The gather of each part, if it has one.
        axis: Where the edges lie in the result or, if they are summed, in the other operand.
    """

    product: JaxOp
    side: int
    joined: Joined | None
    ends: tuple[End | None, ...]
    is_summed: bool
    axis: int
    at_nodes: bool = False

    def _times(self, rows: jax.Array, other: jax.Array) -> jax.Array:
        return self.product(*((other, rows) if self.side else (rows, other)))

    def _gathered(self, end: End, table: jax.Array, ids: jax.Array, other: jax.Array) -> jax.Array:
        if not self.at_nodes:
            return self._times(end.step(table, ids), other)
        numbers = _numbers(end, ids)
        table = _only_named(numbers, jnp.concatenate([table, end.at_bad_ids(table)]))
        if self.is_summed:
            sums = _summed(end, numbers, jnp.moveaxis(other, self.axis, 0))
            return self._times(table, jnp.moveaxis(sums, 0, self.axis))
        rows = reads.take_term(jnp.moveaxis(self._times(table, other), self.axis, 0), numbers, None)
        return jnp.moveaxis(rows, 0, self.axis)

    def __call__(self, other: jax.Array, *arrays: jax.Array) -> jax.Array:
        given = iter(arrays)
        products = [
            functools.partial(self._gathered, end, next(given), next(given))
            if end
            else functools.partial(self._times, next(given))
            for end in self.ends
        ]
        return self.joined(products, other) if self.joined else products[0](other)


def _of_gathers(flow: Dataflow, eqn: JaxprEqn, side: int) -> Match | None:
    other, (joined, parts) = eqn.invars[1 - side], Joined.find(flow, eqn, side)
    is_summed = (axis := position(eqn, side, 0)) is None
    if (axis := partner(eqn, side, 0) if is_summed else axis) is None:
        return None
    gathers = [flow.producer(x, "gather") for x in parts]
    ends = tuple(_end(x, other if is_summed else eqn.outvars[0]) for x in gathers)
    along_edges = any(x.aval.shape[0] != eqn.invars[side].aval.shape[0] for x in parts)
    if not any(ends) or along_edges:
        return None
    original = _OfGathers(JaxOp.of(eqn), side, joined, ends, is_summed, int(axis))
    read = [
        (gather.invars if gather and end else [x])
        for x, gather, end in zip(parts, gathers, ends, strict=True)
    ]
    site = next(end.indexing.site(x) for x, end in zip(gathers, ends, strict=True) if x and end)
    ours, operands = dataclasses.replace(original, at_nodes=True), [other, *(x for xs in read for x in xs)]
    return Match(site, original, ours, _REASON, name="product_at_nodes", operands=operands)


@dataclasses.dataclass(frozen=True)
class _Scattered:
    """A scatter-add of a product, on the scatter's operand and ids, the edges' rows, and the weights."""

    product: JaxOp
    end: End
    at_nodes: bool = False

    def __call__(self, operand: jax.Array, ids: jax.Array, rows: jax.Array, weights: jax.Array) -> jax.Array:
        if not self.at_nodes:
            return self.end.step(operand, ids, self.product(rows, weights))
        numbers, size = _numbers(self.end, ids), self.end.size
        sums = _only_named(numbers, self.product(_summed(self.end, numbers, rows), weights))
        return self.end.at_bad_ids(operand + sums[:size], sums[size:])


def _scattered(flow: Dataflow, eqn: JaxprEqn) -> Match | None:
    product = flow.producer(eqn.invars[2], "dot_general")
    if not product or not _is_exact(product) or position(product, 0, 0) != 0:
        return None
    if len(flow.readers(product.outvars[0])) > 1 or not (end := _end(eqn, product.invars[0])):
        return None
    original, operands = _Scattered(JaxOp.of(product), end), [*eqn.invars[:2], *product.invars]
    ours = dataclasses.replace(original, at_nodes=True)
    return Match(end.indexing.site(eqn), original, ours, _REASON, name="product_at_nodes", operands=operands)


def _is_exact(product: JaxprEqn) -> bool:
    """Half precision would be rounded at other places."""
    avals = [x.aval for x in (*product.invars, *product.outvars)]
    return not is_on_mesh(*avals) and any(all(x.dtype == t for x in avals) for t in (np.float32, np.float64))


def _find(flow: Dataflow, eqn: JaxprEqn) -> Match | None:
    if is_op_determinism_enabled():  # Each gather and scatter must then reach the pattern that orders it.
        return None
    if eqn.primitive.name == "scatter-add":
        return _scattered(flow, eqn)
    return (_of_gathers(flow, eqn, 0) or _of_gathers(flow, eqn, 1)) if _is_exact(eqn) else None


def _split_product(flow: Dataflow, eqn: JaxprEqn) -> Patch | None:
    """Splits the weights in place of the product, which JAX does for the gradient of a concatenation."""
    product = flow.producer(eqn.invars[0], "dot_general") if eqn.primitive.name == "split" else None
    if not product or len(flow.readers(product.outvars[0])) > 1 or not _is_exact(product):
        return None
    dims = [d for d in range(product.invars[1].aval.ndim) if position(product, 1, d) == eqn.params["axis"]]

    def products(rows: jax.Array, weights: jax.Array) -> Sequence[jax.Array]:
        return [apply(product, rows, x)[0] for x in lax.split(weights, eqn.params["sizes"], dims[0])]

    return calling(products, product.invars, eqn.outvars, eqn) if dims else None


def _with_terms_apart(jaxpr: Jaxpr, is_rewritten: Callable[[JaxprEqn], bool]) -> Jaxpr:
    """Makes each product in a written-out gradient the updates of a scatter of its own."""
    if any(eqn.primitive.name == "dot_general" and is_rewritten(eqn) for eqn in jaxpr.eqns):
        jaxpr = patched(jaxpr, functools.partial(_split_product, Dataflow(jaxpr, None)))
        flow = Dataflow(jaxpr, None)
        return scattered_apart(flow, jaxpr, lambda eqn: bool(_scattered(flow, eqn)))
    return jaxpr


PATTERN = Pattern(
    "at_nodes",
    "JAX's matrix product of gathered rows, and its gradients",
    _find,
    prepare=[_with_terms_apart],
    cpu=[SMALL],
)
