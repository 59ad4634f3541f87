"""Finding the last update to each slot. Indices have shape `[n, K]`."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from xlaops._core.limits import Size, index_dtype, is_static, surely_at_most
from xlaops._core.meshes import is_sharded
from xlaops._core.platforms import on_known_scatter
from xlaops._indexing import slots

_MANY = 32  # With this many updates for each slot, work on the slots costs little beside work on the updates.
_STRETCH = 2**16  # The fewest updates that are read between two checks for unwritten slots.
_LARGE = 2**20  # From this many slots, a table of positions outgrows a CPU's cache.
_BATCH = 2**12  # Updates whose slots stay in a core's cache. Their tags fit 15 bits.


def has_few_slots(sizes: Sequence[Size], index: jax.Array) -> bool:
    """Tells whether each slot gets many updates on average."""
    return surely_at_most(_MANY * math.prod(sizes), index.shape[0])


def _no_writers(sizes: Sequence[Size], index: jax.Array) -> jax.Array:
    return lax.full_like(index, -1, index_dtype(index.shape[0]), sizes)


def _in_one_pass(writers: jax.Array, index: jax.Array) -> jax.Array:
    return slots.put("max", writers, index, slots.positions_of(index))


def _stretch(sizes: Sequence[int]) -> int:
    return max(_STRETCH, _MANY // 4 * math.prod(sizes))


def _from_the_end(writers: jax.Array, index: jax.Array) -> jax.Array:
    """Reads stretches of updates, last first, and stops once every slot has its writer."""
    length = _stretch(writers.shape)

    def step(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        start = jnp.maximum(state[0] - length, 0)
        at = lax.dynamic_slice_in_dim(index, start, length)
        # The CPU's scatter keeps the last duplicate. Unlike a "max", it never waits for the one before.
        found = slots.put("update", lax.full_like(writers, -1), at, start + lax.iota(start.dtype, length))
        return start, lax.max(state[1], found)

    stop = lax.full_like(writers, len(index), shape=())
    return lax.while_loop(lambda state: (state[0] > 0) & (state[1].min() < 0), step, (stop, writers))[1]


def may_stop_early(sizes: Sequence[Size], index: jax.Array) -> bool:
    """Tells whether a CPU can expect to find the last writers in a small part of the updates."""
    return is_static(*sizes) and surely_at_most(4 * _stretch(sizes), index.shape[0]) and not is_sharded(index)


def last_writers(sizes: Sequence[Size], index: jax.Array) -> jax.Array:
    """Returns, for each slot, the position of the last update to it, or -1."""
    if may_stop_early(sizes, index):
        return on_known_scatter(_no_writers(sizes, index), index, cpu=_from_the_end, otherwise=_in_one_pass)
    return _in_one_pass(_no_writers(sizes, index), index)


def is_last(writers: jax.Array, index: jax.Array) -> jax.Array:
    """Tells which updates are the last to their slot."""
    return slots.take(writers, index, -1) == slots.positions_of(index)


def outcome(writers: jax.Array, index: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Tells which slots are written, and which updates are the last to their slot."""
    return writers >= 0, is_last(writers, index)


def outcome_on_cpu(sizes: Sequence[Size], index: jax.Array) -> tuple[jax.Array, jax.Array]:
    """As `outcome`. For a large table it visits each slot in memory once, where `outcome` does twice.

    Batches go last first. Each writes 16-bit tags, marked if the slot had one already, and reads them back
    while they are in the cache. The CPU's scatter keeps the last of a batch's duplicates.
    """
    count = index.shape[0]
    if not (surely_at_most(_LARGE, math.prod(sizes)) and surely_at_most(_BATCH, count)) or is_sharded(index):
        return outcome(last_writers(sizes, index), index)

    def step(i: jax.Array, state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        tags, won = state
        start = jnp.maximum(count - (i + 1) * _BATCH, 0)  # The first batch may overlap the one after it.
        at, known = (lax.dynamic_slice_in_dim(x, start, _BATCH) for x in (index, won))
        own = lax.iota(np.uint16, _BATCH) + 1
        tags = slots.put("update", tags, at, own | (jnp.minimum(slots.take(tags, at, None), 1) << 15))
        last = (slots.take(tags, at, None) == own) & slots.in_range(at, sizes)
        return tags, lax.dynamic_update_slice_in_dim(won, known | last, start, 0)

    start = lax.full_like(index, 0, np.uint16, sizes), lax.full_like(index, False, bool, (count,))
    tags, won = lax.fori_loop(0, np.array(-(-count // _BATCH), index_dtype(count)), step, start)
    return tags > 0, won
