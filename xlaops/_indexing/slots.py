"""The scatter core: reading and writing the slots of a table that index tuples name.

Throughout, `index` has shape `[*positions, K]` and names slots in the first K dimensions of `table`; values
have shape `[*positions, *table.shape[K:]]`. An index outside the table reads a fill value and writes nothing.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from xlaops._core import partitioner
from xlaops._core.limits import INT32_MAX, Shape, Size, index_dtype, is_empty, is_static, surely_at_most
from xlaops._core.loops import vectorised
from xlaops._core.meshes import is_sharded
from xlaops._core.platforms import on_platform
from xlaops._indexing import strips

Put = Callable[[jax.Array, jax.Array, jax.Array], jax.Array]

_WIDE = 8
_SCATTERS: dict[str, Callable[..., jax.Array]] = {
    "update": lax.scatter,
    "add": lax.scatter_add,
    "sub": lax.scatter_sub,
    "mul": lax.scatter_mul,
    "min": lax.scatter_min,
    "max": lax.scatter_max,
}


def narrow(index: jax.Array, sizes: Sequence[Size]) -> jax.Array:
    """Converts indices of any integer dtype to the one that `sizes` need. Bad ones stay bad."""
    dtype = index_dtype(*sizes)
    if index.dtype.itemsize > dtype.itemsize:
        return jnp.where((index >= 0) & (index <= INT32_MAX), index.astype(dtype), -1)
    return index.astype(dtype)  # An unsigned value that is too large turns negative.


def in_range(index: jax.Array, sizes: Sequence[Size]) -> jax.Array:
    """Tells which index tuples name a slot."""
    inside = jnp.ones(index.shape[:-1], bool)
    for k in range(index.shape[-1]):
        inside &= (index[..., k] >= 0) & (index[..., k] < sizes[k])
    return inside


def drop_unless(keep: jax.Array, index: jax.Array) -> jax.Array:
    """Makes the index tuples bad where `keep` is false."""
    return jnp.where(keep[..., None], index, -1)


def like(mask: jax.Array, values: jax.Array) -> jax.Array:
    """Broadcasts an array over the trailing dimensions of `values`."""
    return lax.broadcast_in_dim(mask, values.shape, range(mask.ndim))


def flatten(index: jax.Array, values: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Merges all position dimensions into one."""
    count = math.prod(index.shape[:-1])
    return index.reshape(count, index.shape[-1]), values.reshape(count, *values.shape[index.ndim - 1 :])


def sizes_of(table: jax.Array, index: jax.Array) -> Shape:
    """Returns the sizes of the dimensions that the index names."""
    return table.shape[: index.shape[-1]]


def slot_count(table: jax.Array, index: jax.Array) -> Size:
    """Returns the number of slots."""
    return math.prod(sizes_of(table, index))


def is_wide(table: jax.Array, index: jax.Array) -> bool:
    """Tells whether slots are so large that work on the indices alone costs little beside moving them."""
    return surely_at_most(_WIDE, math.prod(table.shape[index.shape[-1] :]))


def is_crowded(table: jax.Array, index: jax.Array) -> bool:
    """Tells whether a pass over the slots is no dearer than one over the index tuples."""
    return surely_at_most(slot_count(table, index), math.prod(index.shape[:-1])) and not is_sharded(table)


def fold(table: jax.Array, index: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Turns index tuples into row numbers, and the table into rows, where that is safe.

    XLA's loops are two to three times faster on row numbers. But reshaping a sharded table would gather it,
    and the row number of a huge table would overflow.
    """
    depth = index.shape[-1]
    sizes = table.shape[:depth]
    index = narrow(index, sizes)
    if depth == 1 or not is_static(*sizes) or math.prod(sizes) > INT32_MAX or is_sharded(table):
        return table, index
    row = index[..., 0]
    for k in range(1, depth):
        row = row * sizes[k] + index[..., k]
    rows = table.reshape(math.prod(sizes), *table.shape[depth:])
    return rows, jnp.where(in_range(index, sizes), row, -1)[..., None]


def take(table: jax.Array, index: jax.Array, fill: Any = 0, *, unique: bool = False) -> jax.Array:
    """Reads slots. With `fill=None` a bad index reads any slot, which spares a mask.

    `unique` promises that no slot is read twice, which makes the transpose atomic-free.
    """
    depth, positions = index.shape[-1], index.shape[:-1]
    tail = table.shape[depth:]
    if is_empty(table.shape) or is_empty(positions):
        return lax.full_like(table, fill or 0, shape=(*positions, *tail))
    slot_dims = tuple(range(depth))
    offset_dims = tuple(range(len(positions), len(positions) + len(tail)))
    detach = bool(tail) and partitioner.has_unequal_axes(table, index)
    values = lax.gather(
        table,
        partitioner.detached(index, table) if detach else partitioner.whole_tuples(index, table),
        lax.GatherDimensionNumbers(offset_dims, slot_dims, slot_dims),
        (1,) * depth + tail,
        unique_indices=unique,
        mode="clip" if fill is None else "fill",
        fill_value=None if fill is None else np.array(fill, table.dtype).item(),
    )
    if detach:  # The mask passes the split of the indices on to the result.
        return lax.select(
            like(in_range(index, table.shape), values), values, lax.full_like(values, fill or 0)
        )
    return vectorised(values) if tail else values


def _by_slots(combine: strips.Scatter, table: jax.Array, index: jax.Array, values: jax.Array) -> jax.Array:
    slot_dims = tuple(range(index.shape[-1]))
    dims = lax.ScatterDimensionNumbers(tuple(range(index.ndim - 1, values.ndim)), slot_dims, slot_dims)
    return combine(table, partitioner.whole_tuples(index, table, values), values, dims)


def _by_strips(combine: strips.Scatter, table: jax.Array, index: jax.Array, values: jax.Array) -> jax.Array:
    return strips.scatter(combine, table, drop_unless(in_range(index, table.shape), index), values)


def differentiated_as(linear: Put, quick: Put) -> Put:
    """Returns `quick`, with the derivative of `linear`, which is the same function written plainly."""
    add = jax.custom_jvp(quick)
    add.defjvp(lambda primals, dots: (add(*primals), linear(dots[0], primals[1], dots[2])))
    return add


def put_with(combine: strips.Scatter, table: jax.Array, index: jax.Array, values: jax.Array) -> jax.Array:
    """As `put`, with a scatter of the caller's, which must drop bad indices."""
    if is_empty(table.shape) or is_empty(values.shape):
        return table
    direct = functools.partial(_by_slots, combine)
    if not strips.suit(table, index, values):
        return direct(table, index, values)
    return on_platform(table, index, values, cpu=functools.partial(_by_strips, combine), accelerator=direct)


def scatter_of(how: str, *, unique: bool = False) -> strips.Scatter:
    """Returns the scatter that `put` uses."""
    return functools.partial(_SCATTERS[how], unique_indices=unique, mode="drop")


def put(
    how: str, table: jax.Array, index: jax.Array, values: jax.Array, *, unique: bool = False
) -> jax.Array:
    """Combines values into slots with one XLA scatter. Accelerators apply duplicates in any order."""
    combine = scatter_of(how, unique=unique)
    if how not in ("add", "sub") or not strips.suit(table, index, values):
        return put_with(combine, table, index, values)
    by_rows = functools.partial(_by_slots, combine)  # Its transpose gathers whole rows.
    return differentiated_as(by_rows, functools.partial(put_with, combine))(table, index, values)


def count(sizes: Sequence[Size], index: jax.Array) -> jax.Array:
    """Counts the index tuples that name each slot."""
    dtype = index_dtype(math.prod(index.shape[:-1]))
    return put("add", jnp.zeros(sizes, dtype), index, jnp.ones(index.shape[:-1], dtype))


def positions_of(index: jax.Array) -> jax.Array:
    """Numbers the index tuples in row-major order."""
    total = math.prod(index.shape[:-1])
    return lax.iota(index_dtype(total), total).reshape(index.shape[:-1])
