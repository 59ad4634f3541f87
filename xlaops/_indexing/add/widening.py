"""Scattering half-precision updates into a float32 table, without a float32 copy of them all."""

import functools

import jax
from jax import lax

from xlaops._compat.bits import from_bits, movable
from xlaops._core.arrays import is_half, widen
from xlaops._indexing import slots
from xlaops._indexing.add.ordered import partial_sums
from xlaops._indexing.slots import Put
from xlaops._methods import needs, rules
from xlaops._methods.choice import Choice
from xlaops._methods.method import Method, plain
from xlaops._methods.sites import Slots
from xlaops._methods.thresholds import CPU


def _at_once(put: Put, table: jax.Array, index: jax.Array, updates: jax.Array) -> jax.Array:
    """Widens all the updates first."""
    return put(table, index, widen(updates))


def by_chunks(put: Put, table: jax.Array, index: jax.Array, updates: jax.Array) -> jax.Array:
    """Returns `put(table, index, widen(updates))`, in the same order, a chunk at a time."""
    index, bits = slots.flatten(index, movable(updates))
    rows = max(min(CPU.chunk_elements * len(bits) // bits.size, len(bits) // 3), 1)

    def step(i: jax.Array, table: jax.Array) -> jax.Array:
        start = lax.min(i * rows, len(bits) - rows)
        at, chunk = (lax.dynamic_slice_in_dim(x, start, rows) for x in (index, bits))
        fresh = start + lax.iota(start.dtype, rows) >= i * rows  # The last chunk overlaps the one before.
        return put(table, slots.drop_unless(fresh, at), widen(from_bits(chunk, updates.dtype)))

    return lax.fori_loop(0, -(-len(bits) // rows), step, table)


def _add_by_chunks(put: Put, table: jax.Array, index: jax.Array, updates: jax.Array) -> jax.Array:
    """Widens and adds a chunk at a time, in order."""
    add = slots.differentiated_as(functools.partial(_at_once, put), functools.partial(by_chunks, put))
    return add(table, index, updates)


_HALF_SUM = Choice(
    "half_sum",
    "Adding half-precision updates in float32",
    lambda put, *arrays: Slots.of(*arrays),
    Method("chunks", _add_by_chunks, (needs.STATIC, needs.UNSHARDED), cpu=rules.MANY_HALVES),
    plain(_at_once),
)


def add_widened(put: Put, table: jax.Array, index: jax.Array, updates: jax.Array) -> jax.Array:
    """Returns `put(table, index, widen(updates))` for a linear `put`."""
    chooses = is_half(updates.dtype) and partial_sums(table, index) == 1
    return (_HALF_SUM if chooses else _at_once)(put, table, index, updates)
