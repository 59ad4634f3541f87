"""Keeping long float32 sums accurate, by adding each stretch of their terms into a table of its own.

Each addition may lose 2**-24 of the sum so far, so a sum of `STRETCH` terms is within 0.09% of the truth.
"""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from xlaops._choice import needs
from xlaops._choice.choice import Choice
from xlaops._choice.method import Method, Rule, plain
from xlaops._choice.sites import Slots
from xlaops._core.arrays import is_half
from xlaops._core.limits import Size, is_empty, is_static, surely_at_most
from xlaops._indexing import reads, slots, writes
from xlaops._xla.chunks import Chunk, in_chunks

STRETCH = 15_000
_FEW_SLOTS = 4096  # Up to this many, no partial sum is longer than a stretch, whatever that costs.
_STALL = 2**24  # A float32 sum of this many equal terms stops growing.
_SPACING = 256  # One index in this many is sampled.
# A slot that the sample names this often may have too many terms for one sum. One with `STRETCH` terms is
# named about 59 times, and the odds that it is named under 20 times, and so missed, are below one in 10**7.
_SUSPECT = 20


def partial_sums(table: Any, count: Size, size: Size) -> Size:
    """Into how many tables `count` terms for `size` slots must go. It is symbolic if `count` is."""
    if not (table.dtype in (np.float32, np.complex64) or is_half(table.dtype)) or is_empty(table.shape):
        return 1
    if surely_at_most(count, STRETCH):
        return 1
    enough = (count + STRETCH - 1) // STRETCH
    if surely_at_most(size, _FEW_SLOTS):
        return enough
    if not is_static(count, size):
        return jax.core.min_dim(enough, count // size + 1)
    return max(min(enough, count // (8 * size)), min(-(-count // _STALL), max(4 * count // size, 2)))


def parts_for(table: jax.Array, index: jax.Array) -> Size:
    """As `partial_sums`, for a scatter."""
    return partial_sums(table, math.prod(index.shape[:-1]), math.prod(slots.sizes_of(table, index)))


@jax.custom_batching.custom_vmap
def in_any_lane(flag: jax.Array) -> jax.Array:
    """Under `vmap`, a flag that differs between the lanes would make a `cond` run both branches."""
    return flag


in_any_lane.def_vmap(lambda size, mapped, flags: (in_any_lane(flags.any()), False))


def _has_busy_slot(table: jax.Array, index: jax.Array) -> jax.Array:
    """Counts one index in each run of `_SPACING`, at a scrambled offset, so that no period hides a slot."""
    index = index.reshape(-1, index.shape[-1])
    runs = lax.iota(np.uint32, len(index) // _SPACING)
    at = runs.astype(slots.positions_of(index).dtype) * _SPACING
    sample = reads.take(index, (at + (slots.scrambled(runs) % _SPACING).astype(at.dtype))[:, None], None)
    return in_any_lane(writes.count(slots.sizes_of(table, index), sample).max() >= _SUSPECT)


def _in_parts(add: writes.Put, table: jax.Array, index: jax.Array, values: jax.Array) -> jax.Array:
    """Adds each stretch into a table of its own, with one scatter, and sums the tables."""
    positions, parts = slots.positions_of(index), parts_for(table, index)
    length = (jnp.asarray(positions.size, positions.dtype) - 1) // jnp.asarray(parts, positions.dtype) + 1
    part = lax.div(positions, length).astype(index.dtype)
    tables = lax.full_like(table, 0, shape=(parts, *table.shape))
    rows, at = slots.fold(tables, jnp.concatenate([part[..., None], index], -1))
    return table + add(rows, at, values).reshape(tables.shape).sum(0)


def _if_busy(add: writes.Put, table: jax.Array, index: jax.Array, values: jax.Array) -> jax.Array:
    """Samples the indices, and uses partial sums only if some slot has many terms."""
    return lax.cond(
        _has_busy_slot(table, index), functools.partial(_in_parts, add), add, table, index, values
    )


LONG_SUM = Choice(
    "long_sum",
    f"Float32 sums of over {STRETCH:,} terms",
    lambda add, *arrays: Slots.of(*arrays),
    Method(
        "sampled",
        _if_busy,
        (needs.STATIC, needs.UNSHARDED),
        cpu=Rule(
            f"under {_SUSPECT * _SPACING:,} terms for each slot",
            lambda s, _: s.updates < _SUSPECT * _SPACING * s.slots,
        ),
    ),
    plain(_in_parts),
)


def sum_in_chunks(
    add: Callable[[list[jax.Array], Chunk], list[jax.Array]],
    totals: list[jax.Array],
    indices: Mapping[int, jax.Array],
    count: int,
    length: int,
) -> list[jax.Array]:
    """As `in_chunks`, for a loop that adds a row for each of `indices[i]` into the table `totals[i]`.

    If a chunk is longer than a stretch, its own sum must be accurate.
    """
    parts = max((parts_for(totals[i], index) for i, index in indices.items()), default=1)
    if parts == 1:
        return in_chunks(add, totals, count, length)
    steps = -(-count // length)
    busy = functools.reduce(lax.bitwise_or, (_has_busy_slot(totals[i], x) for i, x in indices.items()))
    each = jnp.where(busy, max(count // parts // length, 1), steps)

    def part(n: jax.Array, totals: list[jax.Array]) -> list[jax.Array]:
        fresh = [jnp.zeros_like(x) if i in indices else x for i, x in enumerate(totals)]
        found = in_chunks(add, fresh, count, length, (n * each, lax.min(n * each + each, steps)))
        return [totals[i] + x if i in indices else x for i, x in enumerate(found)]

    return lax.fori_loop(0, -(-steps // each), part, totals)
