"""The ways to overwrite slots, and to send a gradient to the updates that won. Indices are `[n, K]`."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from xlaops._choice import needs, rules
from xlaops._choice.choice import Choice
from xlaops._choice.method import Method, Need, Rule, plain
from xlaops._choice.sites import Slots
from xlaops._choice.thresholds import CpuThresholds
from xlaops._compat.versions import SPLITS_UNIQUE_SCATTERS
from xlaops._indexing import reads, slots, writes
from xlaops._indexing.runs import Runs
from xlaops._indexing.update.writers import MASKS, is_last, last_writers
from xlaops._xla.bits import from_bits, to_bits


def _gather_winners(table: jax.Array, index: jax.Array, updates: jax.Array, writers: jax.Array) -> jax.Array:
    """Lets each slot read its last update."""
    return lax.select(slots.like(writers >= 0, table), reads.take(updates, writers[..., None], None), table)


def _scatter_winners(table: jax.Array, index: jax.Array, updates: jax.Array, writers: jax.Array) -> jax.Array:
    """Drops the other updates, and scatters these."""
    return writes.put(
        "update", table, slots.drop_unless(is_last(writers, index), index), updates, unique=True
    )


_WRITE_WINNERS = Choice(
    "write_winners",
    "Writing the last update to each slot, once it is known",
    lambda table, index, updates, _: Slots.of(table, index, updates),
    Method("gather", _gather_winners, everywhere=rules.CROWDED),
    plain(_scatter_winners),
)


def _sequentially(table: jax.Array, index: jax.Array, updates: jax.Array) -> jax.Array:
    """Uses one scatter, which a CPU runs first to last."""
    return writes.put("update", table, index, updates)


def _in_a_loop(table: jax.Array, index: jax.Array, updates: jax.Array) -> jax.Array:
    """Writes the updates in a loop, whose order the specification promises."""
    return from_bits(
        writes.one_by_one(lambda old, new: new, to_bits(table), index, to_bits(updates)), table.dtype
    )


def _by_sorting(table: jax.Array, index: jax.Array, updates: jax.Array) -> jax.Array:
    """Sorts the indices, and scatters the last of each run."""
    runs = Runs.of(index, table.shape)
    return writes.put("update", table, runs.unsort(runs.ends()), updates, unique=True)


def _by_writers(table: jax.Array, index: jax.Array, updates: jax.Array) -> jax.Array:
    """Finds the last update to each slot, and writes only those."""
    return _saving_positions(table, index, updates)[0]


def _repays_finding_winners(s: Slots, cpu: CpuThresholds) -> bool:
    busy = s.wide and s.elements >= cpu.elements_per_busy_slot * s.slots
    for_all_cores = s.width >= cpu.elements_per_busy_slot and s.elements >= cpu.elements_to_split
    if SPLITS_UNIQUE_SCATTERS and for_all_cores and s.slots <= cpu.slots_per_split_update * s.updates:
        return not s.sharded  # The winners' indices are unique.
    return s.crowded and (busy or s.may_stop_early(cpu))


_FEW_UPDATES = Rule(
    "over {slots_per_update_to_sort} slots for each update",
    lambda s, t: not s.slots <= t.slots_per_update_to_sort * s.updates,
)
_FEW_OVERWRITTEN = Rule(
    "unless most updates are overwritten again, or long rows repay a scatter on all the cores",
    lambda s, t: not _repays_finding_winners(s, t),
)
_MANY_NARROW_SLOTS = Rule(
    "slots of under {wide_slot} elements, with under {updates_per_busy_slot} updates for each",
    lambda s, t: not (s.wide or s.updates >= t.updates_per_busy_slot * s.slots),
)
_MASKS_KEPT = Rule("masks were kept", lambda s, _: "masks" in s.marks)
_CROWDED_NARROW_SLOTS = Rule(
    "slots of under {wide_slot} elements, and no more slots than updates",
    lambda s, _: s.crowded and not s.wide,
)


_NARROW_OR_FEW = Rule(
    f"{_FEW_OVERWRITTEN.text}: slots of under {{wide_slot}} elements, or {_FEW_UPDATES.text}",
    lambda s, t: _FEW_OVERWRITTEN.holds(s, t) and (not s.wide or _FEW_UPDATES.holds(s, t)),
)
UPDATE = Choice(
    "update",
    "Overwriting slots so that the last update wins",
    Slots.of,
    Method("sequential", _sequentially, (needs.KNOWN_SCATTER,), cpu=_FEW_OVERWRITTEN),
    Method("loop", _in_a_loop, (needs.ON_CPU, needs.UNSHARDED), cpu=_NARROW_OR_FEW),
    Method("sorted", _by_sorting, everywhere=_FEW_UPDATES),
    plain(_by_writers),
)


def _saving_masks(table: jax.Array, index: jax.Array, updates: jax.Array) -> tuple[jax.Array, Any]:
    """Keeps a flag for each slot and each update. A second core writes the result meanwhile."""
    return UPDATE(table, index, updates), MASKS(table, index)


def _saving_positions(table: jax.Array, index: jax.Array, updates: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Keeps the position of each slot's last update."""
    writers = last_writers(table, index)
    return _WRITE_WINNERS(table, index, updates, writers), writers


UPDATE_AND_RECORD = Choice(
    "update_record",
    "What an update keeps for its gradient",
    Slots.of,
    Method("masks", _saving_masks, everywhere=_MANY_NARROW_SLOTS),
    plain(_saving_positions),
)


def _won(index: jax.Array, record: Any) -> jax.Array:
    return record[1] if isinstance(record, tuple) else is_last(record, index)


def _read_then_mask(grad: jax.Array, index: jax.Array, record: Any) -> jax.Array:
    """Reads for every update and masks afterwards, so that no address waits for the mask."""
    taken = reads.take(grad, index, None)
    return lax.select(slots.like(_won(index, record), taken), taken, jnp.zeros_like(taken))


def _send_to_winners(grad: jax.Array, index: jax.Array, writers: jax.Array) -> jax.Array:
    """Scatters each slot's gradient to its last update."""
    zeros = lax.full_like(grad, 0, shape=(index.shape[0], *grad.shape[writers.ndim :]))
    return writes.put("add", zeros, writers[..., None], grad, unique=True)


def _read_by_winners(grad: jax.Array, index: jax.Array, record: Any) -> jax.Array:
    """Lets the updates that won read their slots."""
    return reads.take(grad, slots.drop_unless(_won(index, record), index), unique=True)


_POSITIONS_KEPT = Need("positions kept", lambda s, _: "masks" not in s.marks)
UPDATE_GRADIENT = Choice(
    "update_gradient",
    "The gradient of the updates",
    lambda grad, index, record: Slots.of(grad, index, masks=isinstance(record, tuple)),
    Method("read_then_mask", _read_then_mask, (needs.ANY_ORDER,), cpu=_MASKS_KEPT),
    Method("send", _send_to_winners, (needs.ANY_ORDER, _POSITIONS_KEPT), cpu=_CROWDED_NARROW_SLOTS),
    plain(_read_by_winners),
)
