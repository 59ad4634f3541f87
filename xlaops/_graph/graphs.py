"""The kernels of `Edges`, on a route whose padding has -1 at both ends."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from xlaops._core.arrays import (
    Array,
    widen,
)
from xlaops._core.limits import is_empty
from xlaops._core.meshes import Dim
from xlaops._core.ops import kernel
from xlaops._graph.derivative import dots_along, reduce_along
from xlaops._graph.methods.prepared import Prepared
from xlaops._graph.methods.reduce import from_edges, reduce
from xlaops._graph.route import ONE_EACH, Route, rows_at
from xlaops._indexing import reads, slots, writes
from xlaops._indexing.add.long_sums import in_any_lane
from xlaops._indexing.empty_segments import filled_best
from xlaops._indexing.meanings import REDUCTIONS, accumulated, identity, limit
from xlaops._indexing.softmax import normalised, segment_softmax


def degrees(route: Route) -> jax.Array:
    """Counts the edges of each receiver."""
    if isinstance(route.inward, Prepared):
        return route.inward.degrees
    return writes.count((route.num_receivers,), route.receivers[:, None])


def _along(how: str, route: Route, table: jax.Array, weights: jax.Array | None = None) -> jax.Array:
    if is_empty((*table.shape, *route.senders.shape, route.num_receivers)):
        shape = (route.num_receivers, *table.shape[1:])
        return lax.full_like(widen(table), identity(how, widen(table).dtype), shape=shape)
    return reduce_along(how, route, table, weights)


def reduce_nodes(how: str, route: Route, table: jax.Array, weights: Any, fill: Any) -> jax.Array:
    """Reduces the weighted rows of each receiver's senders."""
    reduction, rows, counts = REDUCTIONS[how], accumulated(how, table), degrees(route)
    totals = _along(
        reduction.operator, route, rows, weights if weights is None else accumulated(how, weights)
    )
    empty = limit(how, table.dtype).astype(totals.dtype) if how in ("min", "max") else None
    finished = functools.partial(reduction.finished, counts=counts, fill=empty)
    if empty is not None and route.outward == ONE_EACH:  # Beside one scatter, a needless pass would show.
        result = lax.cond(in_any_lane((counts == 0).any()), finished, lambda x: x, totals).astype(table.dtype)
    else:
        result = finished(totals).astype(table.dtype)
    return result if fill is None else jnp.where(slots.like(counts > 0, result), result, fill)


def reduce_edges(how: str, route: Route, values: jax.Array, fill: Any) -> jax.Array:
    """Reduces the rows of each receiver's edges."""
    if how in ("min", "max") and not isinstance(route.inward, Prepared):
        given = [] if fill is None else [fill]
        return filled_best(how, route.num_receivers, route.receivers[:, None], values, *given)
    return reduce_nodes(how, from_edges(route, values.dtype), values, None, fill)


def at_receivers(_: None, route: Route, nodes: jax.Array, fill: Any = None) -> jax.Array:
    """Reads the row of each edge's receiver."""
    rows = _along("add", from_edges(route, nodes.dtype).reversed(), accumulated("sum", nodes)).astype(
        nodes.dtype
    )
    return rows if fill is None else jnp.where(slots.like(route.receivers >= 0, rows), rows, fill)


def rows_for_message(place: str, route: Route, x: jax.Array) -> jax.Array:
    """Reads a row for each edge from one of its ends or from itself. A real edge stands in for padding."""
    rows = (
        x if place == "edges" else at_receivers(None, route if place == "receivers" else route.reversed(), x)
    )
    real = route.receivers >= 0
    stand_in = reads.take(lax.stop_gradient(rows), jnp.argmax(real)[None, None])
    return jnp.where(slots.like(real, rows), rows, stand_in)


def dot(_: None, route: Route, left: jax.Array, right: jax.Array) -> jax.Array:
    """Sums the product of each edge's two rows over their last axis."""
    if is_empty((*left.shape, *right.shape, *route.senders.shape)):
        return lax.full_like(left, 0, shape=(len(route.senders), *left.shape[1:-1]))
    return dots_along(route, left, right).astype(left.dtype)


def _reduced(route: Route, how: str, rows: jax.Array) -> jax.Array:
    return reduce(from_edges(route, rows.dtype), how, lambda at: rows_at(rows, at.senders))


def softmax(_: None, route: Route, scores: jax.Array) -> jax.Array:
    """Normalises over each receiver's edges."""
    if not isinstance(route.inward, Prepared):
        return segment_softmax(route.num_receivers, route.receivers[:, None], scores)
    return normalised(_reduced, route.num_receivers, route, route.receivers[:, None], scores)


@kernel(lambda plan, rows, *_: [Dim(plan[3]), *rows[1 : len(rows) - (plan[0] is dot)]])
def _edges(plan: tuple[Any, ...], rows: jax.Array, *leaves: jax.Array) -> jax.Array:
    function, how, structure, _ = plan
    route, *others = jax.tree.unflatten(structure, leaves)
    return function(how, route, rows, *others)


def launch(function: Any, how: str | None, length: int, route: Route, rows: Array, *others: Any) -> jax.Array:
    """Runs one of the functions above, whose result has `length` rows."""
    leaves, structure = jax.tree.flatten((route, *others))
    return _edges((function, how, structure, length), rows, *leaves)
