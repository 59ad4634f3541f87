"""Overwriting slots so that the last duplicate wins, and only it gets gradient."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from xlaops._core.derivatives import Differentiable, Point
from xlaops._core.limits import surely_at_most
from xlaops._core.loops import vectorised
from xlaops._core.platforms import on_known_scatter
from xlaops._indexing import slots
from xlaops._indexing.runs import Runs
from xlaops._indexing.writers import (
    has_few_slots,
    is_last,
    last_writers,
    may_stop_early,
    outcome,
    outcome_on_cpu,
)

_BUSY = 64  # With this many elements written to each slot, a CPU gains by copying the winners alone.
_SPARSE = 32  # With more slots than this for each update, sorting the updates beats a pass over the slots.


def _with_writers(writers: jax.Array, table: jax.Array, index: jax.Array, updates: jax.Array) -> jax.Array:
    """Writes the winners alone: by a gather if the table is crowded, and else by a scatter."""
    if slots.is_crowded(table, index):
        written = slots.take(updates, writers[..., None], None)
        return lax.select(slots.like(writers >= 0, table), written, table)
    return slots.put("update", table, slots.drop_unless(is_last(writers, index), index), updates, unique=True)


def _on_cpu(table: jax.Array, index: jax.Array, updates: jax.Array) -> jax.Array:
    sizes = slots.sizes_of(table, index)
    busy = slots.is_wide(table, index) and surely_at_most(_BUSY * math.prod(sizes), updates.size)
    if slots.is_crowded(table, index) and (busy or may_stop_early(sizes, index)):
        return _with_writers(last_writers(sizes, index), table, index, updates)
    return slots.put("update", table, index, updates)  # The CPU's scatter is one loop, first to last.


def _on_accelerator(table: jax.Array, index: jax.Array, updates: jax.Array) -> jax.Array:
    if surely_at_most(slots.slot_count(table, index), _SPARSE * index.shape[0]):
        return _with_writers(last_writers(slots.sizes_of(table, index), index), table, index, updates)
    runs = Runs.of(index, table.shape)
    return slots.put("update", table, runs.unsort(runs.ends()), updates, unique=True)


def _value(_: None, index: jax.Array, table: jax.Array, updates: jax.Array) -> jax.Array:
    return on_known_scatter(table, index, updates, cpu=_on_cpu, otherwise=_on_accelerator)


def _saves_writers(table: jax.Array, index: jax.Array) -> bool:
    """Tells whether a table of positions costs little beside the updates. If not, two masks are saved."""
    return slots.is_wide(table, index) or has_few_slots(slots.sizes_of(table, index), index)


def _forward(_: None, index: jax.Array, table: jax.Array, updates: jax.Array) -> tuple[jax.Array, Any]:
    sizes = slots.sizes_of(table, index)
    if _saves_writers(table, index):
        writers = last_writers(sizes, index)
        return _with_writers(writers, table, index, updates), writers

    def on_cpu(table: jax.Array, index: jax.Array, updates: jax.Array) -> tuple[jax.Array, Any]:
        # A scatter of its own, which a second core runs meanwhile, beats waiting and then reading scalars.
        return _on_cpu(table, index, updates), outcome_on_cpu(sizes, index)

    def on_accelerator(table: jax.Array, index: jax.Array, updates: jax.Array) -> tuple[jax.Array, Any]:
        writers = last_writers(sizes, index)
        return _with_writers(writers, table, index, updates), outcome(writers, index)

    return on_known_scatter(table, index, updates, cpu=on_cpu, otherwise=on_accelerator)


def _read_by_winners(grad: jax.Array, index: jax.Array, won: jax.Array) -> jax.Array:
    return slots.take(grad, slots.drop_unless(won, index), unique=True)


def _read_then_mask(grad: jax.Array, index: jax.Array, won: jax.Array) -> jax.Array:
    """On a CPU, a read whose address waits for the mask is several times slower."""
    taken = slots.take(grad, index, None)
    return lax.select(slots.like(won, taken), taken, jnp.zeros_like(taken))


def _send_to_winners(grad: jax.Array, index: jax.Array, writers: jax.Array) -> jax.Array:
    zeros = lax.full_like(grad, 0, shape=(index.shape[0], *grad.shape[writers.ndim :]))
    return slots.put("add", zeros, writers[..., None], grad, unique=True)


def _read_by_last_writers(grad: jax.Array, index: jax.Array, writers: jax.Array) -> jax.Array:
    return _read_by_winners(grad, index, is_last(writers, index))


def _backward(_: None, point: Point, grad: jax.Array) -> tuple[jax.Array, jax.Array]:
    index = point.fixed
    if not _saves_writers(grad, index):
        written, won = point.saved
        updates_grad = on_known_scatter(grad, index, won, cpu=_read_then_mask, otherwise=_read_by_winners)
    elif slots.is_wide(grad, index) or not slots.is_crowded(grad, index):
        written, updates_grad = point.saved >= 0, _read_by_last_writers(grad, index, point.saved)
    else:
        written = point.saved >= 0
        updates_grad = on_known_scatter(
            grad, index, point.saved, cpu=_send_to_winners, otherwise=_read_by_last_writers
        )
    return vectorised(lax.select(slots.like(written, grad), jnp.zeros_like(grad), grad)), updates_grad


_overwrite = Differentiable(_value, _backward, _forward)


def overwrite(table: jax.Array, index: jax.Array, updates: jax.Array, *, unique: bool = False) -> jax.Array:
    """Replaces slots. The last of several updates to a slot wins, on every backend."""
    if unique:
        return slots.put("update", table, index, updates, unique=True)
    index, updates = slots.flatten(index, updates)
    return _overwrite(None, index, table, updates)
