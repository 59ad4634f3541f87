"""Scatter min and max, with a gradient that is split evenly among ties."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from xlaops._core.arrays import kind_of, widen
from xlaops._core.derivatives import Differentiable, Point
from xlaops._core.limits import index_dtype
from xlaops._core.meshes import is_sharded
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


def _forward(
    plan: _Plan, index: jax.Array, table: jax.Array, updates: jax.Array
) -> tuple[jax.Array, tuple[jax.Array, ...]]:
    output = _value(plan, index, table, updates)
    won = (slots.take(output, index) == updates) & slots.like(slots.in_range(index, table.shape), updates)
    kept = (output == table) & plan.table_competes
    dtype = index_dtype(math.prod(index.shape[:-1]) + 1)
    ties = slots.put("add", kept.astype(dtype), index, won.astype(dtype), unique=plan.unique)
    return output, (won, kept, ties)


def _backward(plan: _Plan, point: Point, grad: jax.Array) -> tuple[jax.Array, jax.Array]:
    won, kept, ties = point.saved
    share = widen(grad)
    share = (share / lax.max(ties, jnp.ones_like(ties)).astype(share.dtype)).astype(grad.dtype)
    table_grad = jnp.where(kept, share, 0)
    return table_grad, jnp.where(won, ordered.take_linear(share, point.fixed), 0)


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
