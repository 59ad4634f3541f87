"""Sums and products in a fixed order, free of atomics: sort, scan each run, write the run ends.

Where indices may repeat, XLA's CPU scatter is one sequential loop, which is ordered already. So only
accelerators take this route for determinism.

The transpose of a scatter forgets `unique_indices`, so JAX's own would come back with atomics. Each sum and
its gather are therefore declared to be each other's transpose.
"""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from xlaops._choice import needs, rules
from xlaops._choice.choice import Choice
from xlaops._choice.method import Method, plain
from xlaops._choice.sites import Slots
from xlaops._core.arrays import kind_of
from xlaops._core.derivatives import linear_map
from xlaops._core.limits import Size, is_empty
from xlaops._core.meshes import vary_together
from xlaops._core.settings import is_op_determinism_enabled
from xlaops._indexing import reads, slots, writes
from xlaops._indexing.add.long_sums import LONG_SUM, parts_for
from xlaops._indexing.runs import Runs

_OPERATORS = {"add": lax.add, "sub": lax.sub, "mul": lax.mul}


def _run_ends(runs: Runs, sizes: Sequence[Size]) -> jax.Array:
    """Returns, for each slot, the sorted position at which its run ends, or -1."""
    positions = slots.positions_of(runs.order)
    return writes.put(
        "update", lax.full_like(positions, -1, shape=sizes), runs.ends(), positions, unique=True
    )


def _in_one_scatter(how: str, table: jax.Array, index: jax.Array, values: jax.Array) -> jax.Array:
    """Uses one scatter, which a CPU runs first to last."""
    return writes.put(how, table, index, values)


def _in_a_loop(how: str, table: jax.Array, index: jax.Array, values: jax.Array) -> jax.Array:
    """Applies the values in a loop, whose order the specification promises."""
    return writes.one_by_one(_OPERATORS[how], table, index, values)


def _totals(how: str, table: jax.Array, index: jax.Array, values: jax.Array) -> tuple[Runs, jax.Array]:
    index, values = slots.flatten(index, values)
    runs = Runs.of(index, table.shape)
    return runs, runs.scan("mul" if how == "mul" else "add", runs.sort(values))


def _write_run_ends(how: str, table: jax.Array, index: jax.Array, values: jax.Array) -> jax.Array:
    """Sorts the updates, scans each slot's run, and scatters the last of each."""
    runs, totals = _totals(how, table, index, values)
    return writes.put(how, table, runs.ends(), totals, unique=True)


def _read_run_ends(how: str, table: jax.Array, index: jax.Array, values: jax.Array) -> jax.Array:
    """Sorts and scans, and lets each slot read the end of its run."""
    runs, totals = _totals(how, table, index, values)
    ends = _run_ends(runs, slots.sizes_of(table, index))  # XLA then computes the scan at these rows alone.
    combined = _OPERATORS[how](table, reads.take(totals, ends[..., None], unique=True))
    return lax.select(slots.like(ends >= 0, table), combined, table)


def _beside_gather(add: writes.Put, zeros: jax.Array, index: jax.Array, values: jax.Array) -> jax.Array:
    zeros, index, values = vary_together(zeros, index, values)
    plainly, quickly = (
        functools.partial(writes.put, "add", zeros, index),
        functools.partial(add, zeros, index),
    )
    return linear_map(plainly, quickly, lambda grad: reads.take(grad, index), values)


def _gather_beside_sum(table: jax.Array, index: jax.Array) -> jax.Array:
    """Uses one gather, with an ordered sum for a transpose."""
    table, index = vary_together(table, index)
    read = functools.partial(reads.take, index=index)
    return linear_map(
        read,
        read,
        lambda grad: _ORDERED_SUM("add", jnp.zeros_like(grad, shape=table.shape), index, grad),
        table,
    )


def _site(how: str, *arrays: jax.Array) -> Slots:
    return Slots.of(*arrays, how=how)


_ORDERED_SUM = Choice(
    "ordered_sum",
    "Sums and products of floats, with determinism on",
    _site,
    Method("sequential", _in_one_scatter, (needs.KNOWN_SCATTER,), cpu=rules.ALWAYS),
    Method("loop", _in_a_loop, (needs.ON_CPU, needs.UNSHARDED), cpu=rules.ALWAYS),
    Method("read_run_ends", _read_run_ends, everywhere=rules.CROWDED),
    plain(_write_run_ends),
)


def _order_matters(values: jax.Array) -> bool:
    inexact = kind_of(values.dtype) in ("float", "complex")
    return inexact and is_op_determinism_enabled() and not is_empty(values.shape)


def _long_sum(table: jax.Array, index: jax.Array, values: jax.Array) -> jax.Array:
    """Returns each slot's sum. Its transpose is one gather."""
    add = functools.partial(LONG_SUM, functools.partial(_combine, "add"))
    return _beside_gather(add, jnp.zeros_like(table), index, values)


def combine(
    how: str, table: jax.Array, index: jax.Array, values: jax.Array, *, unique: bool = False
) -> jax.Array:
    """Adds, subtracts or multiplies values into slots, in a fixed order if determinism is on."""
    if how != "mul" and not unique and parts_for(table, index) != 1:
        return _OPERATORS[how](table, _long_sum(table, index, values))
    return _combine(how, table, index, values, unique)


def _combine(
    how: str, table: jax.Array, index: jax.Array, values: jax.Array, unique: bool = False
) -> jax.Array:
    serial = how == "mul" and values.dtype.itemsize > 8 and not is_empty(values.shape)  # On a GPU.
    if unique or is_empty(table.shape) or not (serial or _order_matters(values)):
        return writes.put(how, table, index, values, unique=unique)
    if how == "mul":
        return _ORDERED_SUM(how, table, index, values)

    def linear(table: jax.Array, index: jax.Array, values: jax.Array) -> jax.Array:
        return _OPERATORS[how](table, _sum_linear(jnp.zeros_like(table), index, values))

    return writes.differentiated_as(linear, functools.partial(_ORDERED_SUM, how))(table, index, values)


def sum_linear(zeros: jax.Array, index: jax.Array, values: jax.Array) -> jax.Array:
    """Adds values into a table of zeros, inside a backward function."""
    return (_long_sum if parts_for(zeros, index) != 1 else _sum_linear)(zeros, index, values)


def _sum_linear(zeros: jax.Array, index: jax.Array, values: jax.Array) -> jax.Array:
    if not _order_matters(values) or is_empty(zeros.shape):
        return writes.put("add", zeros, index, values)
    return _beside_gather(functools.partial(_ORDERED_SUM, "add"), zeros, index, values)


def take_linear(table: jax.Array, index: jax.Array) -> jax.Array:
    """Reads slots inside a backward function. The transpose, a sum, follows the determinism switch."""
    if not _order_matters(table) or is_empty(index.shape):
        return reads.take(table, index)
    return _gather_beside_sum(table, index)
