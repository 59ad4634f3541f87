"""Adding half-precision updates in float32, without a float32 copy of them all or of a large table."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

from xlaops._choice import needs, rules
from xlaops._choice.choice import Choice
from xlaops._choice.method import Method, Need, Rule, plain
from xlaops._choice.sites import Slots
from xlaops._choice.thresholds import CPU
from xlaops._compat.versions import OLD_CPU_COMPILER
from xlaops._core.arrays import is_half, widen
from xlaops._core.derivatives import linear_map
from xlaops._core.limits import INT32_MAX, is_empty
from xlaops._core.meshes import vary_together
from xlaops._indexing import reads, slots, writes
from xlaops._indexing.add import ordered
from xlaops._indexing.add.long_sums import STRETCH, sum_in_chunks
from xlaops._indexing.runs import Runs
from xlaops._indexing.update.writers import last_writers
from xlaops._indexing.writes import Put
from xlaops._xla.bits import from_bits, movable
from xlaops._xla.chunks import Chunk, chunk_length
from xlaops._xla.fusion import fence


@dataclasses.dataclass(frozen=True)
class Sum:
    """A scatter "add" or "sub", and whether no index repeats."""

    how: str
    unique: bool

    def __call__(self, table: jax.Array, index: jax.Array, values: jax.Array) -> jax.Array:
        return ordered.combine(self.how, table, index, values, unique=self.unique)


def _at_once(put: Put, table: jax.Array, index: jax.Array, updates: jax.Array) -> jax.Array:
    """Widens the table and all the updates first."""
    return put(widen(table), index, widen(updates)).astype(table.dtype)


def by_chunks(put: Put, table: jax.Array, index: jax.Array, updates: jax.Array) -> jax.Array:
    """Widens the table, and then the updates a chunk at a time, in order."""
    index, bits = slots.flatten(index, movable(updates))
    width = bits.size // len(bits)
    length = min(chunk_length(len(bits), width, CPU.chunk_elements), STRETCH)

    def widened(chunk: Chunk) -> jax.Array:
        if OLD_CPU_COMPILER or width % CPU.vector == 0 or bits.size > INT32_MAX:
            return widen(from_bits(chunk.of(bits), updates.dtype))
        flat = chunk._replace(start=chunk.start * width, length=length * width).of(bits.ravel())
        return fence(widen(flat)).reshape(length, *bits.shape[1:])  # A loop over such rows would be scalar.

    def step(tables: list[jax.Array], chunk: Chunk) -> list[jax.Array]:
        return [put(tables[0], chunk.fresh(index), widened(chunk))]

    summed = {0: index} if isinstance(put, Sum) else {}
    return sum_in_chunks(step, [widen(table)], summed, len(bits), length)[0].astype(table.dtype)


def _in_rows(put: Put, table: jax.Array, index: jax.Array, updates: jax.Array, last: jax.Array) -> jax.Array:
    """Sums each slot in a copy of it that lies beside its `last` update."""
    rows = widen(from_bits(reads.take(movable(table), index, None), table.dtype))
    rows = put(rows, last[:, None], widen(updates)).astype(table.dtype)
    written = slots.drop_unless(last == slots.positions_of(index), index)
    return from_bits(writes.put("update", movable(table), written, movable(rows), unique=True), table.dtype)


def in_sorted_rows(put: Put, table: jax.Array, index: jax.Array, updates: jax.Array) -> jax.Array:
    """Widens only the slots that are written, and finds their duplicates by sorting."""
    index, updates = slots.flatten(index, updates)
    runs = Runs.of(index, table.shape)
    return _in_rows(put, table, runs.keys, runs.sort(updates), runs.last_rows())


def _in_marked_rows(put: Put, table: jax.Array, index: jax.Array, updates: jax.Array) -> jax.Array:
    """Widens only the slots that are written, and finds their duplicates in a table of positions."""
    index, updates = slots.flatten(index, updates)
    return _in_rows(put, table, index, updates, reads.take(last_writers(table, index), index, -1))


def _in_paired_rows(put: Put, table: jax.Array, index: jax.Array, updates: jax.Array) -> jax.Array:
    """Widens only the slots that are written, and finds their duplicates by comparing every pair."""
    index, updates = slots.flatten(index, updates)
    same = (index[:, None] == index[None]).all(-1)
    return _in_rows(put, table, index, updates, jnp.where(same, slots.positions_of(index)[None], -1).max(1))


def _linear(quick: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    @functools.wraps(quick)
    def add(put: Put, *arrays: jax.Array) -> jax.Array:
        return writes.differentiated_as(*(functools.partial(f, put) for f in (_at_once, quick)))(*arrays)

    return add


_LOCAL = (needs.STATIC, needs.UNSHARDED)
_MANY_HALVES = Rule(
    "{elements_to_chunk} elements or more, and before JAX 0.12 {old_elements_to_chunk}",
    lambda s, t: s.elements >= (t.old_elements_to_chunk if OLD_CPU_COMPILER else t.elements_to_chunk),
)
_SPARSE_WIDE_UPDATES = Rule(
    "slots of {wide_slot} elements or more, with over {slots_per_sparse_update} slots and "
    "{elements_per_update_to_mark} elements for each update",
    lambda s, t: (
        s.wide
        and rules.SPARSE_UPDATES.holds(s, t)
        and s.slots * s.width > t.elements_per_update_to_mark * s.updates
    ),
)
_FEW_UPDATES_FOR_HALVES = Rule(
    "over {slots_per_half_update_to_sort} slots for each update",
    lambda s, t: s.slots > t.slots_per_half_update_to_sort * s.updates,
)
_HANDFUL_OF_UPDATES = Rule(
    "up to {paired_updates} updates, with over {slots_per_sparse_update} slots for each",
    lambda s, t: s.updates <= t.paired_updates and s.slots > t.slots_per_sparse_update * s.updates,
)
_FEW_PAIRS = Need("up to 1024 updates", lambda s, _: s.updates <= 1024)
_HALF_SUM = Choice(
    "half_sum",
    "Adding half-precision updates in float32",
    lambda put, *arrays: Slots.of(*arrays),
    Method(
        "paired_rows",
        _linear(_in_paired_rows),
        (*_LOCAL, _FEW_PAIRS),
        cpu=_HANDFUL_OF_UPDATES,
    ),
    Method("sorted_rows", _linear(in_sorted_rows), _LOCAL, everywhere=_FEW_UPDATES_FOR_HALVES),
    Method("marked_rows", _linear(_in_marked_rows), _LOCAL, everywhere=_SPARSE_WIDE_UPDATES),
    Method("chunks", _linear(by_chunks), _LOCAL, cpu=_MANY_HALVES),
    plain(_at_once),
)


def add_widened(put: Sum, table: jax.Array, index: jax.Array, updates: jax.Array) -> jax.Array:
    """Returns `put(table, index, updates)` with half precision rounded once."""
    return (_HALF_SUM if is_half(updates.dtype) else _at_once)(put, table, index, updates)


def _into_wide_table(zeros: jax.Array, index: jax.Array, values: jax.Array) -> jax.Array:
    """Sums into a float32 table, and rounds it."""
    return _at_once(ordered.sum_linear, zeros, index, values)


def _beside_writers(zeros: jax.Array, index: jax.Array, values: jax.Array) -> jax.Array:
    """Sums beside each slot's last update, and lets the table read the sums."""
    index, values = slots.flatten(index, values)
    writers = last_writers(zeros, index)
    sums = _into_wide_table(jnp.zeros_like(values), reads.take(writers, index, -1)[:, None], values)
    return reads.take(sums, writers[..., None], unique=True)


def _gradient_by_chunks(zeros: jax.Array, index: jax.Array, values: jax.Array) -> jax.Array:
    """Widens the values a chunk at a time."""
    zeros, index, values = vary_together(zeros, index, values)
    plainly, quickly = (
        functools.partial(f, zeros, index)
        for f in (_into_wide_table, functools.partial(by_chunks, Sum("add", False)))
    )
    return linear_map(plainly, quickly, lambda grad: reads.take(grad, index), values)


_HALF_GRADIENT = Choice(
    "half_gradient",
    "Summing the half-precision gradient of a gather in float32",
    Slots.of,
    Method("marked_rows", _beside_writers, _LOCAL, everywhere=_SPARSE_WIDE_UPDATES),
    Method("chunks", _gradient_by_chunks, _LOCAL, cpu=_MANY_HALVES),
    plain(_into_wide_table),
)


def sum_widened(zeros: jax.Array, index: jax.Array, values: jax.Array) -> jax.Array:
    """As `ordered.sum_linear`. Half precision is rounded once."""
    chooses = is_half(values.dtype) and not is_empty(values.shape) and not is_empty(zeros.shape)
    return (_HALF_GRADIENT if chooses else _into_wide_table)(zeros, index, values)
