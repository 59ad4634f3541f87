"""Overwriting slots so that the last duplicate wins, and only it gets gradient."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from xlaops._core.derivatives import Differentiable, Point
from xlaops._core.limits import surely_at_most
from xlaops._core.platforms import on_platform
from xlaops._indexing import slots
from xlaops._indexing.ordered import Runs

_SPARSE = 32  # With more slots than this for each update, sorting the updates beats a pass over the slots.


def _last_writers(table: jax.Array, index: jax.Array) -> jax.Array:
    """Returns, for each slot, the position of the last update to it, or -1."""
    positions = slots.positions_of(index)
    return slots.put("max", jnp.full(table.shape[: index.shape[-1]], -1, positions.dtype), index, positions)


def _without_losers(writers: jax.Array, index: jax.Array) -> jax.Array:
    return slots.drop_unless(slots.take(writers, index, -1) == slots.positions_of(index), index)


def _with_writers(writers: jax.Array, table: jax.Array, index: jax.Array, updates: jax.Array) -> jax.Array:
    """Writes the winners alone: by a gather if the table is crowded, and else by a scatter."""
    if slots.is_crowded(table, index):
        return lax.select(slots.like(writers >= 0, table), slots.take(updates, writers[..., None]), table)
    return slots.put("update", table, _without_losers(writers, index), updates, unique=True)


def _on_cpu(table: jax.Array, index: jax.Array, updates: jax.Array) -> jax.Array:
    if slots.is_crowded(table, index) and slots.is_wide(table, index):
        return _with_writers(_last_writers(table, index), table, index, updates)
    return slots.put("update", table, index, updates)  # The CPU's scatter is one loop, first to last.


def _on_accelerator(table: jax.Array, index: jax.Array, updates: jax.Array) -> jax.Array:
    if surely_at_most(slots.slot_count(table, index), _SPARSE * index.shape[0]):
        return _with_writers(_last_writers(table, index), table, index, updates)
    runs = Runs.of(index, table.shape)
    return slots.put("update", table, runs.unsort(runs.ends()), updates, unique=True)


def _value(_: None, index: jax.Array, table: jax.Array, updates: jax.Array) -> jax.Array:
    return on_platform(table, index, updates, cpu=_on_cpu, accelerator=_on_accelerator)


def _forward(_: None, index: jax.Array, table: jax.Array, updates: jax.Array) -> tuple[jax.Array, jax.Array]:
    writers = _last_writers(table, index)
    with_writers = functools.partial(_with_writers, writers)
    # A scatter of its own, which a second core runs meanwhile, beats waiting and then reading many scalars.
    few_slots = surely_at_most(_SPARSE * slots.slot_count(table, index), index.shape[0])
    if few_slots or slots.is_wide(table, index):
        return with_writers(table, index, updates), writers
    return on_platform(table, index, updates, cpu=_on_cpu, accelerator=with_writers), writers


def _read_by_winners(grad: jax.Array, index: jax.Array, writers: jax.Array) -> jax.Array:
    return slots.take(grad, _without_losers(writers, index), unique=True)


def _send_to_winners(grad: jax.Array, index: jax.Array, writers: jax.Array) -> jax.Array:
    zeros = lax.full_like(grad, 0, shape=(index.shape[0], *grad.shape[writers.ndim :]))
    return slots.put("add", zeros, writers[..., None], grad, unique=True)


def _backward(_: None, point: Point, grad: jax.Array) -> tuple[jax.Array, jax.Array]:
    index, writers = point.fixed, point.saved
    table_grad = lax.select(slots.like(writers >= 0, grad), jnp.zeros_like(grad), grad)
    if slots.is_wide(grad, index) or not slots.is_crowded(grad, index):
        return table_grad, _read_by_winners(grad, index, writers)
    return table_grad, on_platform(grad, index, writers, cpu=_send_to_winners, accelerator=_read_by_winners)


_overwrite = Differentiable(_value, _backward, _forward)


def overwrite(table: jax.Array, index: jax.Array, updates: jax.Array, *, unique: bool = False) -> jax.Array:
    """Replaces slots. The last of several updates to a slot wins, on every backend."""
    if unique:
        return slots.put("update", table, index, updates, unique=True)
    index, updates = slots.flatten(index, updates)
    return _overwrite(None, index, table, updates)
