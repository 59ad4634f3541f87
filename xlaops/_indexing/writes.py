"""Combining values into the slots that index tuples name. A bad index writes nothing."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from xlaops._choice import needs, rules
from xlaops._choice.choice import Choice
from xlaops._choice.method import Method, Need, Rule, plain
from xlaops._choice.sites import Slots
from xlaops._choice.thresholds import CPU
from xlaops._compat import versions
from xlaops._core.arrays import kind_of
from xlaops._core.limits import INT32_MAX, Size, index_dtype, is_empty
from xlaops._core.meshes import vary_together
from xlaops._core.placement import present_device
from xlaops._core.unchecked import unchecked
from xlaops._core.witness import with_nan_alarm
from xlaops._indexing import slots
from xlaops._indexing.reads import take
from xlaops._indexing.slots import drop_unless, flatten, in_range
from xlaops._xla import partitioner

Put = Callable[[jax.Array, jax.Array, jax.Array], jax.Array]


Scatter = Callable[..., jax.Array]  # As `lax.scatter`.


_SCATTERS: dict[str, Callable[..., jax.Array]] = {
    "update": lax.scatter,
    "add": lax.scatter_add,
    "sub": lax.scatter_sub,
    "mul": lax.scatter_mul,
    "min": lax.scatter_min,
    "max": lax.scatter_max,
}


def differentiated_as(linear: Put, quick: Put) -> Put:
    """Returns `quick`, with the derivative of `linear`, which is the same function written plainly."""
    add = jax.custom_jvp(quick)
    add.defjvp(lambda primals, dots: (add(*primals), linear(dots[0], primals[1], dots[2])))
    return add


class _Write(NamedTuple):
    """A scatter: how it combines, the function that does so, and whether no index repeats."""

    how: str
    scatter: Scatter
    unique: bool


def _by_slots(write: _Write, table: jax.Array, index: jax.Array, values: jax.Array) -> jax.Array:
    """Scatters whole slots."""
    slot_dims = tuple(range(index.shape[-1]))
    dims = lax.ScatterDimensionNumbers(tuple(range(index.ndim - 1, values.ndim)), slot_dims, slot_dims)
    values = partitioner.evenly_split(values, index.ndim - 1)
    return write.scatter(table, partitioner.whole_tuples(index, table, values), values, dims)


def _by_strips(write: _Write, table: jax.Array, index: jax.Array, values: jax.Array) -> jax.Array:
    """Scatters rows, or half rows, as strips of a flat table.

    XLA's CPU scatter walks a row in pairs if its length is twice an odd number, and nothing vectorises that.
    It also copies all the updates if they need a reshape, unless the table is flat.
    """
    width = math.prod(table.shape[1:])
    length = width // 2 if width % 4 == 2 and width >= CPU.shortest_halved_row else width

    def put(table: jax.Array, index: jax.Array, values: jax.Array) -> jax.Array:
        rows = drop_unless(in_range(index, table.shape), index).astype(np.int32)  # A large one could wrap.
        starts = rows.reshape(-1, 1) * np.int32(width) + np.arange(0, width, length, dtype=np.int32)[None]
        dims = lax.ScatterDimensionNumbers((1,), (), (0,))
        return write.scatter(table.ravel(), starts.reshape(-1, 1), values.reshape(-1, length), dims).reshape(
            table.shape
        )

    by_rows = functools.partial(_by_slots, write)  # Its transpose gathers whole rows.
    return (differentiated_as(by_rows, put) if write.how in ("add", "sub") else put)(table, index, values)


def _negated(write: _Write, table: jax.Array, index: jax.Array, values: jax.Array) -> jax.Array:
    """Adds the negatives. A GPU has no atomic subtraction.

    The compiler would turn the addition of `-values` back into one.
    """
    return put("add", table, index, lax.full_like(values, 0) - values, unique=write.unique)


def _in_real_parts(write: _Write, table: jax.Array, index: jax.Array, values: jax.Array) -> jax.Array:
    """Scatters real and imaginary parts. A GPU would write elements above 64 bits one after another."""
    how = "update" if write.how == "mul" else write.how
    if write.how == "mul":
        values *= take(table, index, unique=True)
    return lax.complex(
        *(put(how, part(table), index, part(values), unique=write.unique) for part in (lax.real, lax.imag))
    )


_COMPLEX128 = Rule("complex128", lambda s, _: s.dtype.itemsize > 8)
_MISSHAPEN_ROWS = Rule(
    "{elements_to_strip} elements or more, in rows of {shortest_halved_row} or more whose length is even "
    "but no multiple of 4, or under indices of several dimensions",
    lambda s, t: (
        s.halves_rows(t) or (s.elements >= t.elements_to_strip and len(s.indices) > 2 and s.width > 1)
    ),
)
_SUBTRACTION = Need("a subtraction", lambda s, _: s.how == "sub")
_COMPLEX = Need(
    "complex numbers, and no product with duplicates",
    lambda s, _: s.dtype.kind == "c" and (s.how != "mul" or "unique" in s.marks),
)
_FLAT_ROWS = Need(
    "row numbers, and arrays of under 2**31 elements",
    lambda s, _: s.indices[-1] == 1 and s.elements <= INT32_MAX and s.slots * s.width <= INT32_MAX,
)
_SCATTER = Choice(
    "scatter",
    "One XLA scatter",
    lambda write, *arrays: Slots.of(*arrays, how=write.how, unique=write.unique),
    Method("real_parts", _in_real_parts, (_COMPLEX,), gpu=_COMPLEX128),
    Method("negated", _negated, (_SUBTRACTION,), gpu=rules.ALWAYS),
    Method("strips", _by_strips, (_FLAT_ROWS, needs.UNSHARDED), cpu=_MISSHAPEN_ROWS),
    plain(_by_slots),
)


def put_with(
    how: str, scatter: Scatter, table: jax.Array, index: jax.Array, values: jax.Array, *, unique: bool = False
) -> jax.Array:
    """As `put`, with a scatter of the caller's, which must drop bad indices."""
    if is_empty(table.shape) or is_empty(values.shape):
        return table
    result = _SCATTER(_Write(how, unchecked(scatter), unique), table, index, values)
    return with_nan_alarm(result) if how in ("add", "sub", "mul") else result  # The others make no NaN.


def put(
    how: str, table: jax.Array, index: jax.Array, values: jax.Array, *, unique: bool = False
) -> jax.Array:
    """Combines values into slots with one XLA scatter. Accelerators apply duplicates in any order."""
    if how in ("add", "sub") and kind_of(values.dtype) in ("float", "complex"):
        versions.warn_of_slow_atomics(present_device().platform)

    def scatter(table: jax.Array, index: jax.Array, *rest: Any) -> jax.Array:
        index = slots.apart(index, table.shape) if unique else index
        return _SCATTERS[how](table, index, *rest, unique_indices=unique, mode="drop")

    return put_with(how, scatter, table, index, values, unique=unique)


def one_by_one(
    combine: Callable[[jax.Array, jax.Array], jax.Array],
    table: jax.Array,
    index: jax.Array,
    values: jax.Array,
) -> jax.Array:
    """Combines values into slots in a loop of slice writes, of which XLA's CPU compiler makes one kernel."""
    table, index, values = vary_together(table, *flatten(index, values))
    depth = index.shape[-1]

    def write(table: jax.Array, step: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
        at, value = step
        start = [*at, *np.zeros(table.ndim - depth, index.dtype)]  # XLA clamps a bad index.
        sizes = (1,) * depth + value.shape
        old = unchecked(lax.dynamic_slice)(table, start, sizes, allow_negative_indices=False)
        new = lax.select(in_range(at, table.shape), combine(old, value.reshape(old.shape)), old)
        return unchecked(lax.dynamic_update_slice)(table, new, start, allow_negative_indices=False), None

    return lax.scan(write, table, (index, values))[0]


def count(sizes: Sequence[Size], index: jax.Array) -> jax.Array:
    """Counts the index tuples that name each slot."""
    dtype = index_dtype(math.prod(index.shape[:-1]))
    return put("add", jnp.zeros(sizes, dtype), index, jnp.ones(index.shape[:-1], dtype))
