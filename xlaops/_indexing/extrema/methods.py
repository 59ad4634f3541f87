"""The ways to scatter a float minimum or maximum and keep NaN.

An all-reduce of floats loses NaN, and `jit(in_shardings=)` can split any program without a sign. XLA joins
devices with an all-reduce only for a combiner that it knows.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from xlaops._choice import needs, rules
from xlaops._choice.choice import Choice
from xlaops._choice.method import Method, Need, Rule, plain
from xlaops._choice.sites import Slots
from xlaops._choice.thresholds import CpuThresholds
from xlaops._compat.versions import OLD_CPU_COMPILER
from xlaops._core.arrays import extreme
from xlaops._core.settings import is_op_determinism_enabled
from xlaops._indexing import reads, writes
from xlaops._indexing.add.widening import by_chunks
from xlaops._xla.combiners import by_bits, in_two_steps, scatter_with


class Extremum(NamedTuple):
    """A scatter "min" or "max".

    Attributes:
        unique: Whether no index repeats.
        table_competes: Whether the table's own value counts as a tie.
        in_place: Whether it is a Variable's, whose type shows its sharding and which must not be passed over.
        table_fills: Whether the table's own value shows only in the slots that no index names.
    """

    how: str
    unique: bool = False
    table_competes: bool = True
    in_place: bool = False
    table_fills: bool = False


def _mirror_negatives(bits: jax.Array) -> jax.Array:
    return jnp.where(bits < 0, bits ^ bits.dtype.type(np.iinfo(bits.dtype).max), bits)


def to_keys(how: str, x: jax.Array) -> jax.Array:
    """Returns integers that are ordered as the floats are, with NaN beyond the end that wins `how`."""
    bits = lax.bitcast_convert_type(x, f"i{x.dtype.itemsize}")
    return jnp.where(x != x, extreme(bits.dtype, highest=how == "max"), _mirror_negatives(bits))


def from_keys(keys: jax.Array, dtype: np.dtype) -> jax.Array:
    """Undoes `to_keys`."""
    return lax.bitcast_convert_type(_mirror_negatives(keys), dtype)


def _by_keys(plan: Extremum, table: jax.Array, index: jax.Array, updates: jax.Array) -> jax.Array:
    """Compares integers that are ordered as the floats are."""
    best = natively(plan, to_keys(plan.how, table), index, to_keys(plan.how, updates))
    return from_keys(best, table.dtype)


def or_table(plan: Extremum, table: jax.Array, index: jax.Array, updates: jax.Array) -> jax.Array:
    """For `table_fills`. Starts from an integer that is no float's key, which then marks the empty slots."""
    keys = to_keys(plan.how, updates)
    unwritten = extreme(keys.dtype, highest=plan.how == "min")
    best = natively(plan, lax.full_like(table, unwritten, keys.dtype), index, keys)
    empty = best == unwritten  # As a float, that integer is a NaN, at which `jax_debug_nans` would stop.
    return jnp.where(empty, table, from_keys(jnp.where(empty, 0, best), table.dtype))


def _by_signs(plan: Extremum, table: jax.Array, index: jax.Array, updates: jax.Array) -> jax.Array:
    """Scatters the bits as they are, once for each sign, with no pass over the table.

    Floats with the sign bit clear are ordered as signed integers, and the others in reverse as unsigned ones.
    """
    signed, unsigned = (np.dtype(f"{kind}{table.dtype.itemsize}") for kind in "iu")
    # Were this read fused into the scatters, they could not write in place.
    lost = jnp.isnan(updates) | lax.optimization_barrier(jnp.isnan(reads.take(table, index, None)))
    nan = extreme(signed, highest=True) if plan.how == "max" else signed.type(-1)
    bits = jnp.where(lost, nan, lax.bitcast_convert_type(updates, signed))
    best = table
    for how, dtype, own in (
        (plan.how, signed, bits >= 0),
        ({"min": "max", "max": "min"}[plan.how], unsigned, bits < 0),
    ):
        values = jnp.where(own, lax.bitcast_convert_type(bits, dtype), extreme(dtype, highest=how == "min"))
        best = writes.put(how, lax.bitcast_convert_type(best, dtype), index, values, unique=plan.unique)
    return lax.bitcast_convert_type(best, table.dtype)


def natively(plan: Extremum, table: jax.Array, index: jax.Array, updates: jax.Array) -> jax.Array:
    """Uses XLA's own scatter."""
    return writes.put(plan.how, table, index, updates, unique=plan.unique)


def _by_bits(plan: Extremum, *arrays: jax.Array) -> jax.Array:
    """Combines bit patterns, which the CPU compiler vectorises before JAX 0.12 too."""
    return writes.put_with(plan.how, functools.partial(scatter_with, by_bits, plan.how), *arrays)


def _in_two_steps(plan: Extremum, *arrays: jax.Array) -> jax.Array:
    """Uses a combiner that XLA simplifies only after it has split the program."""
    return writes.put_with(plan.how, functools.partial(scatter_with, in_two_steps, plan.how), *arrays)


def _widened(plan: Extremum, table: jax.Array, index: jax.Array, updates: jax.Array) -> jax.Array:
    """Widens half precision a chunk at a time. Before JAX 0.12 the compiler would widen all of it first."""
    return by_chunks(functools.partial(_by_bits, plan), table, index, updates)


def _bits_vectorise(s: Slots, cpu: CpuThresholds) -> bool:
    return OLD_CPU_COMPILER and s.wide and (s.width % 4 != 2 or s.halves_rows(cpu))


_OLD_COMPILER_MANY_HALVES = Rule(
    "as for `bits`, with {old_elements_to_chunk} elements and {updates_per_small_table} updates a slot",
    lambda s, t: (
        _bits_vectorise(s, t)
        and s.elements >= t.old_elements_to_chunk
        and s.updates >= t.updates_per_small_table * s.slots
    ),
)
_OLD_COMPILER_WIDE_SLOTS = Rule("before JAX 0.12, slots of {wide_slot} elements or more", _bits_vectorise)
_LARGE_TABLE = Rule(
    "a Variable, or over {slots_per_sparse_update} slots for each update",
    lambda s, t: "in place" in s.marks or rules.SPARSE_UPDATES.holds(s, t),
)


def _runs_on_one_device() -> bool:
    """No all-reduce, which would lose NaN, can then join the parts of a scatter."""
    return jax.default_backend() == "cpu" and jax.device_count() == 1


_ZEROS_IN_ORDER = Need(
    "determinism off on a GPU, whose atomics keep whichever of +0 and -0 comes first",
    lambda _, platform: platform != "gpu" or not is_op_determinism_enabled(),
)
_WORDS = Need("32-bit or 64-bit floats", lambda s, _: s.dtype.itemsize >= 4)
_HALF = Need("half precision", lambda s, _: s.half)
_FLOAT32 = Need("float32", lambda s, _: s.dtype == np.float32)
_ONE_DEVICE = Need(
    "a Variable, whose type shows its sharding, or a process with one CPU device and no other",
    lambda s, platform: "in place" in s.marks or (platform == "cpu" and _runs_on_one_device()),
)
EXTREMUM = Choice(
    "extremum",
    "The minimum or maximum of floats in each slot",
    lambda plan, *arrays: Slots.of(*arrays, how=plan.how, in_place=plan.in_place),
    Method(
        "chunks",
        _widened,
        (_HALF, needs.KNOWN_SCATTER, needs.STATIC, needs.UNSHARDED),
        cpu=_OLD_COMPILER_MANY_HALVES,
    ),
    Method(
        "bits",
        _by_bits,
        (_FLOAT32, needs.KNOWN_SCATTER, needs.UNSHARDED),
        cpu=_OLD_COMPILER_WIDE_SLOTS,
    ),
    Method(
        "two_steps",
        _in_two_steps,
        (needs.KNOWN_COMPILER, _ZEROS_IN_ORDER, needs.UNSHARDED),
        cpu=rules.ALWAYS,
        gpu=rules.NATIVE_ATOMIC,
    ),
    Method("signs", _by_signs, (_WORDS, needs.UNSHARDED), gpu=_LARGE_TABLE),
    Method(
        "native",
        natively,
        (_ONE_DEVICE, _ZEROS_IN_ORDER, needs.UNSHARDED),
        cpu=rules.ALWAYS,
        tpu=rules.ALWAYS,
    ),
    plain(_by_keys),
)
