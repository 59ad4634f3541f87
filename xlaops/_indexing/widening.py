"""Scattering half-precision updates into a float32 table, without a float32 copy of them all."""

import functools

import jax
from jax import lax

from xlaops._core.arrays import from_bits, is_half, movable, widen
from xlaops._core.limits import surely_at_most
from xlaops._core.meshes import is_sharded
from xlaops._core.platforms import on_platform
from xlaops._indexing import slots
from xlaops._indexing.ordered import partial_sums
from xlaops._indexing.slots import Put

_CHUNK = 2**15  # Elements that fit a core's cache once widened.
_MANY = 2**21  # A copy of fewer elements costs less than the loop.


def has_many_halves(index: jax.Array, updates: jax.Array) -> bool:
    """Tells whether `put_widened` saves a CPU any time."""
    return is_half(updates.dtype) and surely_at_most(_MANY, updates.size) and not is_sharded(index, updates)


def _at_once(put: Put, table: jax.Array, index: jax.Array, updates: jax.Array) -> jax.Array:
    return put(table, index, widen(updates))


def _by_chunks(put: Put, table: jax.Array, index: jax.Array, updates: jax.Array) -> jax.Array:
    index, bits = slots.flatten(index, movable(updates))
    rows = max(_CHUNK * len(bits) // bits.size, 1)

    def step(i: jax.Array, table: jax.Array) -> jax.Array:
        start = lax.min(i * rows, len(bits) - rows)
        at, chunk = (lax.dynamic_slice_in_dim(x, start, rows) for x in (index, bits))
        fresh = start + lax.iota(start.dtype, rows) >= i * rows  # The last chunk overlaps the one before.
        return put(table, slots.drop_unless(fresh, at), widen(from_bits(chunk, updates.dtype)))

    return lax.fori_loop(0, -(-len(bits) // rows), step, table)


def put_widened(put: Put, table: jax.Array, index: jax.Array, updates: jax.Array) -> jax.Array:
    """Returns `put(table, index, widen(updates))`, in the same order. For use where `has_many_halves`."""
    cpu, accelerator = functools.partial(_by_chunks, put), functools.partial(_at_once, put)
    return on_platform(table, index, updates, cpu=cpu, accelerator=accelerator)


def add_widened(put: Put, table: jax.Array, index: jax.Array, updates: jax.Array) -> jax.Array:
    """As `put_widened`, for any updates and a linear `put`. Its derivative transposes to one gather."""
    if not has_many_halves(index, updates) or partial_sums(table, index) > 1:
        return _at_once(put, table, index, updates)
    add = slots.differentiated_as(functools.partial(_at_once, put), functools.partial(put_widened, put))
    return add(table, index, updates)
