"""Edges in any order. A CPU takes a chunk at a time, so that no array has a row for each edge."""

import jax
from jax import lax

from xlaops._choice import needs, rules
from xlaops._choice.choice import Choice
from xlaops._choice.method import Method, plain
from xlaops._choice.sites import Slots
from xlaops._choice.thresholds import CPU
from xlaops._core.arrays import kind_of
from xlaops._core.meshes import is_sharded
from xlaops._graph.route import EdgeRows, Ends, Named, Route, by_halving
from xlaops._indexing.add import ordered
from xlaops._indexing.add.long_sums import STRETCH, sum_in_chunks
from xlaops._indexing.extrema.methods import EXTREMUM, Extremum, natively
from xlaops._indexing.meanings import identity
from xlaops._xla.chunks import Chunk, chunk_length, in_chunks
from xlaops._xla.fusion import fence
from xlaops._xla.short_rows import vectorised

SCATTERED = Named("any order")
STORED = Named("stored")  # Edges in any order whose messages are in memory already, so chunks save nothing.


def describe(route: Route, how: str, rows_of: EdgeRows) -> Slots:
    """Describes the messages as the updates of a scatter."""
    rows = jax.eval_shape(lambda: rows_of(route.ends))
    shapes = (route.num_receivers, *rows.shape[1:]), (rows.shape[0], 1)
    return Slots(*shapes, rows.dtype, is_sharded(route.senders, route.receivers), how)


def _put(how: str, table: jax.Array, receivers: jax.Array, rows: jax.Array) -> jax.Array:
    if how == "add":
        return ordered.combine(how, table, receivers[:, None], rows)
    scatter = EXTREMUM if kind_of(rows.dtype) == "float" else natively
    return scatter(Extremum(how), table, receivers[:, None], rows)


def _start(route: Route, site: Slots) -> jax.Array:
    return lax.full_like(route.receivers, identity(site.how, site.dtype), site.dtype, site.table)


def at_once(route: Route, how: str, rows_of: EdgeRows) -> jax.Array:
    """Scatters all the messages."""
    return _put(how, _start(route, describe(route, how, rows_of)), route.receivers, rows_of(route.ends))


def _ends(route: Route, chunk: Chunk) -> Ends:
    return Ends(chunk.of(route.senders), chunk.of(route.receivers), chunk.of)


def by_chunks(route: Route, how: str, rows_of: EdgeRows) -> jax.Array:
    """Reads and scatters a chunk at a time, while it is in the cache."""
    site, count = describe(route, how, rows_of), len(route.senders)
    length = min(chunk_length(count, site.width, CPU.edge_chunk_elements), STRETCH)

    def step(tables: list[jax.Array], chunk: Chunk) -> list[jax.Array]:
        return [_put(how, tables[0], chunk.fresh(route.receivers), vectorised(rows_of(_ends(route, chunk))))]

    summed = {0: route.receivers[:, None]} if how == "add" else {}
    return sum_in_chunks(step, [_start(route, site)], summed, count, length)[0]


def _dots_at_once(route: Route, axes: tuple[int, ...], rows_of: EdgeRows) -> jax.Array:
    """Sums all the messages."""
    return rows_of(route.ends).sum(axes)


def stored_flat(rows: jax.Array) -> jax.Array:
    """Returns rows that one loop of vectors has stored, before they are summed."""
    return fence(vectorised(rows.reshape(len(rows), -1))).reshape(rows.shape)


def _short_sums(rows: jax.Array, axes: tuple[int, ...]) -> jax.Array:
    """XLA's reduction of a short last axis costs more than its sum spelt out."""
    short = axes == (rows.ndim - 1,) and rows.shape[-1] <= CPU.longest_unrolled_row
    return by_halving("add", rows, rows.ndim - 1) if short else rows.sum(axes)


def _dots_by_chunks(route: Route, axes: tuple[int, ...], rows_of: EdgeRows) -> jax.Array:
    """Reads and sums a chunk at a time."""
    site, count = describe(route, "add", rows_of), len(route.senders)

    def step(sums: jax.Array, chunk: Chunk) -> jax.Array:
        found = _short_sums(stored_flat(rows_of(_ends(route, chunk))), axes)
        return lax.dynamic_update_slice_in_dim(sums, found, chunk.start, 0, allow_negative_indices=False)

    shape = (count, *(size for k, size in enumerate(site.table) if k and k not in axes))
    length = chunk_length(count, site.width, CPU.edge_chunk_elements)
    return in_chunks(step, lax.full_like(route.senders, 0, site.dtype, shape), count, length)


EDGE_DOTS = Choice(
    "edge_dots",
    "`Edges.dot`, and the gradient of the weights of bags and edges",
    lambda route, _, rows_of: describe(route, "add", rows_of),
    Method("chunks", _dots_by_chunks, (needs.STATIC, needs.UNSHARDED), cpu=rules.MANY_MESSAGES),
    plain(_dots_at_once),
)
