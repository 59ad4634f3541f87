"""Scatter min and max, with a gradient that is split evenly among ties."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from xlaops._core.arrays import kind_of, widen
from xlaops._core.derivatives import Differentiable, Point
from xlaops._core.limits import index_dtype, surely_at_most
from xlaops._core.meshes import is_sharded
from xlaops._core.platforms import fence, on_platform
from xlaops._indexing import ordered, slots


class _Plan(NamedTuple):
    how: str
    unique: bool
    table_competes: bool


def _value(plan: _Plan, index: jax.Array, table: jax.Array, updates: jax.Array) -> jax.Array:
    result = slots.put(plan.how, table, index, updates, unique=plan.unique)
    if kind_of(table.dtype) != "float" or not is_sharded(table, index, updates):
        return result
    # XLA may join the devices' results with an all-reduce, which loses NaN.
    nans = slots.put("add", jnp.isnan(table).astype(np.int32), index, jnp.isnan(updates).astype(np.int32))
    return jnp.where(nans > 0, 0, result) / (nans == 0).astype(
        result.dtype
    )  # A literal would trip debug_nans.


def _add_up(dtype: Any, index: jax.Array, won: jax.Array, kept: jax.Array) -> jax.Array:
    return slots.put("add", kept.astype(dtype), index, won.astype(dtype))


def _count_ties(index: jax.Array, won: jax.Array, kept: jax.Array) -> jax.Array:
    """Counts in the narrowest dtype that cannot overflow, since memory traffic is all of the CPU's cost."""
    most = math.prod(index.shape[:-1]) + 1
    exact = functools.partial(_add_up, index_dtype(most))
    if not slots.is_wide(kept, index) or is_sharded(index, won, kept):
        return exact(index, won, kept)
    if surely_at_most(most, 2**16 - 1):
        return on_platform(
            index,
            won,
            kept,
            cpu=functools.partial(_add_up, np.uint16),
            accelerator=lambda *a: exact(*a).astype(np.uint16),
        )

    def in_bytes_if_safe(*args: jax.Array) -> jax.Array:
        safe = slots.count(kept.shape[: index.shape[-1]], args[0]).max() < 255
        return lax.cond(safe, lambda *a: _add_up(np.uint8, *a).astype(index_dtype(most)), exact, *args)

    return on_platform(index, won, kept, cpu=in_bytes_if_safe, accelerator=exact)


def _forward(
    plan: _Plan, index: jax.Array, table: jax.Array, updates: jax.Array
) -> tuple[jax.Array, tuple[jax.Array, ...]]:
    output = _value(plan, index, table, updates)
    won = (slots.take(output, index) == updates) & slots.like(slots.in_range(index, table.shape), updates)
    won, kept = fence(won.astype(np.uint8)), (output == table) & plan.table_competes
    return output, (won, kept, _count_ties(index, won, kept))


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
