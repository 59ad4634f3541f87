"""Overwriting slots so that the last duplicate wins, and only it gets gradient."""

import math

import jax
import jax.numpy as jnp
from jax import lax

from xlaops._core.derivatives import Differentiable, Point
from xlaops._core.limits import surely_at_most
from xlaops._core.meshes import is_sharded
from xlaops._core.platforms import on_platform
from xlaops._indexing import slots
from xlaops._indexing.ordered import Runs

_WIDE = 8  # From this many elements a slot, moving rows costs more than finding their writers.
_SPARSE = 32  # With more slots than this for each update, sorting the updates beats a pass over the slots.


def _slot_count(table: jax.Array, index: jax.Array) -> int:
    return math.prod(table.shape[: index.shape[-1]])


def _is_crowded(table: jax.Array, index: jax.Array) -> bool:
    """Tells whether there are at least as many updates as slots."""
    return surely_at_most(_slot_count(table, index), index.shape[0]) and not is_sharded(table)


def _last_writers(table: jax.Array, index: jax.Array) -> jax.Array:
    """Returns, for each slot, the position of the last update to it, or -1."""
    positions = slots.positions_of(index)
    return slots.put("max", jnp.full(table.shape[: index.shape[-1]], -1, positions.dtype), index, positions)


def _without_losers(writers: jax.Array, index: jax.Array) -> jax.Array:
    return slots.drop_unless(slots.take(writers, index, -1) == slots.positions_of(index), index)


def _from_writers(table: jax.Array, writers: jax.Array, updates: jax.Array) -> jax.Array:
    return lax.select(slots.like(writers >= 0, table), slots.take(updates, writers[..., None]), table)


def _on_cpu(table: jax.Array, index: jax.Array, updates: jax.Array) -> jax.Array:
    if _is_crowded(table, index) and surely_at_most(_WIDE, slots.width(table, index)):
        return _from_writers(table, _last_writers(table, index), updates)
    return slots.put("update", table, index, updates)  # The CPU's scatter is one loop, first to last.


def _on_accelerator(table: jax.Array, index: jax.Array, updates: jax.Array) -> jax.Array:
    if _is_crowded(table, index):
        return _from_writers(table, _last_writers(table, index), updates)
    if surely_at_most(_slot_count(table, index), _SPARSE * index.shape[0]):
        return slots.put(
            "update", table, _without_losers(_last_writers(table, index), index), updates, unique=True
        )
    runs = Runs.of(index, table.shape)
    return slots.put("update", table, runs.unsort(runs.ends()), updates, unique=True)


def _value(_: None, index: jax.Array, table: jax.Array, updates: jax.Array) -> jax.Array:
    return on_platform(table, index, updates, cpu=_on_cpu, accelerator=_on_accelerator)


def _forward(_: None, index: jax.Array, table: jax.Array, updates: jax.Array) -> tuple[jax.Array, jax.Array]:
    writers = _last_writers(table, index)
    if _is_crowded(table, index):
        return _from_writers(table, writers, updates), writers
    return slots.put("update", table, _without_losers(writers, index), updates, unique=True), writers


def _backward(_: None, point: Point, grad: jax.Array) -> tuple[jax.Array, jax.Array]:
    index, writers = point.fixed, point.saved
    table_grad = lax.select(slots.like(writers >= 0, grad), jnp.zeros_like(grad), grad)
    return table_grad, slots.take(grad, _without_losers(writers, index), unique=True)


_overwrite = Differentiable(_value, _backward, _forward)


def overwrite(table: jax.Array, index: jax.Array, updates: jax.Array, *, unique: bool = False) -> jax.Array:
    """Replaces slots. The last of several updates to a slot wins, on every backend."""
    if unique:
        return slots.put("update", table, index, updates, unique=True)
    index, updates = slots.flatten(index, updates)
    return _overwrite(None, index, table, updates)
