"""Scatter min and max, with a gradient that is split evenly among ties."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from xlaops._core.arrays import extreme, is_half, kind_of, widen
from xlaops._core.derivatives import Differentiable, Point
from xlaops._core.limits import surely_at_most
from xlaops._core.meshes import is_sharded
from xlaops._core.platforms import fence, on_platform
from xlaops._indexing import ordered, slots
from xlaops._indexing.ties import count_ties

_CHUNK = 2**15  # Elements whose keys fit a core's cache.


class _Plan(NamedTuple):
    how: str
    unique: bool
    table_competes: bool


def _flip(bits: jax.Array) -> jax.Array:
    """Maps the bits of floats to integers in the same order, and back."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


def _by_integer_keys(how: str, table: jax.Array, index: jax.Array, updates: jax.Array) -> jax.Array:
    """JAX 0.10's CPU scatter is about three times faster on integers. Keys are made a chunk at a time."""

    def keys(x: jax.Array) -> jax.Array:
        bits = _flip(lax.bitcast_convert_type(widen(x), np.int32))
        return jnp.where(jnp.isnan(x), extreme(bits.dtype, highest=how == "max"), bits)

    index, updates = slots.flatten(index, updates)
    rows = max(_CHUNK * len(updates) // updates.size, 1)

    def step(i: jax.Array, best: jax.Array) -> jax.Array:  # The last chunk overlaps, which does no harm.
        at, values = (lax.dynamic_slice_in_dim(x, i * rows, rows) for x in (index, updates))
        return slots.put(how, best, at, keys(values))

    best = lax.fori_loop(0, -(-len(updates) // rows), step, keys(table))
    return lax.bitcast_convert_type(_flip(best), np.float32).astype(table.dtype)


def _suits_keys(table: jax.Array, index: jax.Array, updates: jax.Array) -> bool:
    return (
        (table.dtype == np.float32 or is_half(table.dtype))
        and slots.is_wide(table, index)
        and slots.is_crowded(table, index)
        and surely_at_most(4 * _CHUNK, updates.size)
        and not is_sharded(index, updates)
    )


def _value(plan: _Plan, index: jax.Array, table: jax.Array, updates: jax.Array) -> jax.Array:
    direct = functools.partial(slots.put, plan.how, unique=plan.unique)
    if _suits_keys(table, index, updates):
        return on_platform(
            table, index, updates, cpu=functools.partial(_by_integer_keys, plan.how), accelerator=direct
        )
    result = direct(table, index, updates)
    if kind_of(table.dtype) != "float" or not is_sharded(table, index, updates):
        return result
    # XLA may join the devices' results with an all-reduce, which loses NaN.
    nans = slots.put("add", jnp.isnan(table).astype(np.int32), index, jnp.isnan(updates).astype(np.int32))
    # 0 / 0, because a literal NaN would trip jax_debug_nans.
    return jnp.where(nans > 0, 0, result) / (nans == 0).astype(result.dtype)


def _forward(
    plan: _Plan, index: jax.Array, table: jax.Array, updates: jax.Array
) -> tuple[jax.Array, tuple[jax.Array, ...]]:
    output = _value(plan, index, table, updates)
    won = (slots.take(output, index) == updates) & slots.like(slots.in_range(index, table.shape), updates)
    won, kept = fence(won.astype(np.uint8)), (output == table) & plan.table_competes
    decided = ~jnp.isnan(output) & (plan.table_competes | (output != table))
    return output, (won, kept, count_ties(index, won, kept, decided))


def _divided(grad: jax.Array, ties: jax.Array) -> jax.Array:
    wide = widen(grad)
    return (wide / jnp.maximum(ties, 1).astype(wide.dtype)).astype(grad.dtype)


def _backward(plan: _Plan, point: Point, grad: jax.Array) -> tuple[jax.Array, jax.Array]:
    index, (won, kept, ties) = point.fixed, point.saved
    shares = _divided(grad, ties)
    if slots.is_crowded(grad, index):
        taken = ordered.take_linear(shares, index)
    else:  # Two small reads spare storing the shares of the whole table.
        taken = _divided(ordered.take_linear(grad, index), slots.take(ties, index))
    return jnp.where(kept, shares, 0), jnp.where(won != 0, taken, 0)


_extremum = Differentiable(_value, _backward, _forward)


def extremum(
    how: str,
    table: jax.Array,
    index: jax.Array,
    updates: jax.Array,
    *,
    unique: bool = False,
    table_competes: bool = True,
) -> jax.Array:
    """Takes the "min" or "max" into slots. The table's own value counts as a tie if `table_competes`."""
    return _extremum(_Plan(how, unique, table_competes), index, table, updates)
