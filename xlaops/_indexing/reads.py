"""Reading the slots that index tuples name. A bad index reads a fill value."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from xlaops._choice import needs, rules
from xlaops._choice.choice import Choice
from xlaops._choice.method import Method, Need, Rule, plain
from xlaops._choice.sites import Slots
from xlaops._core.limits import INT32_MAX, is_empty
from xlaops._core.unchecked import unchecked
from xlaops._indexing.slots import apart, in_range, like
from xlaops._xla import partitioner
from xlaops._xla.fusion import fence
from xlaops._xla.short_rows import vectorised


def _gather(
    table: jax.Array, index: jax.Array, fill: Any, unique: bool, *, keep_dims: bool = False
) -> jax.Array:
    unique &= fill is not None  # Bad indices would be moved onto good ones.
    depth, rank = index.shape[-1], index.ndim - 1
    slot_dims, dropped = tuple(range(depth)), 0 if keep_dims else depth
    return unchecked(lax.gather)(
        table,
        apart(index, table.shape) if unique else index,
        lax.GatherDimensionNumbers(
            tuple(range(rank, rank + table.ndim - dropped)), slot_dims[:dropped], slot_dims
        ),
        (1,) * depth + table.shape[depth:],
        unique_indices=unique,
        mode="clip" if fill is None else "fill",
        fill_value=None if fill is None else np.array(fill, table.dtype).item(),
    )


def take_term(table: jax.Array, index: jax.Array, fill: Any = 0, *, unique: bool = False) -> jax.Array:
    """As `take`, for one of many terms in a loop, which is too heavy for LLVM to unroll."""
    positions, tail = index.shape[:-1], table.shape[index.shape[-1] :]
    if is_empty(table.shape) or is_empty(positions):
        return lax.full_like(table, fill or 0, shape=(*positions, *tail))
    if not (tail and partitioner.has_unequal_axes(table, index)):
        return _gather(table, partitioner.whole_tuples(index, table), fill, unique)
    values = _gather(table, partitioner.detached(index, table), fill, unique)
    # The mask passes the split of the indices on to the result.
    return lax.select(like(in_range(index, table.shape), values), values, lax.full_like(values, fill or 0))


def _read_rows(table: jax.Array, index: jax.Array, fill: Any, unique: bool) -> jax.Array:
    """Gathers the rows in their final shape."""
    return vectorised(take_term(table, index, fill, unique=unique))


def _read_canonically(table: jax.Array, index: jax.Array, fill: Any, unique: bool) -> jax.Array:
    """Masks bad indices in the shape that XLA gives a gather, so that it does not store the rows first."""
    rows = vectorised(_gather(table, index, fill, unique, keep_dims=True))
    return rows.reshape(index.shape[0], *table.shape[1:])


def _read_spare_row(table: jax.Array, index: jax.Array, fill: Any, unique: bool) -> jax.Array:
    """Sends bad indices to an extra row, so that the rows need no mask."""
    if fill is None or unique:
        return _read_canonically(table, index, fill, unique)
    padded = lax.pad(table, np.array(fill, table.dtype), [(0, 1, 0)] + [(0, 0, 0)] * (table.ndim - 1))
    rows = jnp.where(in_range(index, table.shape)[:, None], index, len(table))
    return _read_canonically(fence(padded), rows, None, False)


_ROW_NUMBERS = Need("a list of row numbers", lambda s, _: len(s.indices) == 2 and s.indices[1] == 1)
_SPARE_ROW = Need("a known number of rows, under 2**31 - 1", lambda s, _: s.slots < INT32_MAX)
_ROW_LIST = (_ROW_NUMBERS, needs.UNSHARDED)


_OFTEN_READ = Rule(
    "{elements_to_strip} elements or more, with {updates_per_small_table} reads of each row of a table of "
    "up to {elements_to_copy}",
    lambda s, t: (
        s.elements >= t.elements_to_strip
        and s.updates >= t.updates_per_small_table * s.slots
        and s.slots * s.width <= t.elements_to_copy
    ),
)
_READ_ROWS = Choice(
    "read_rows",
    "Reading whole rows",
    lambda table, index, *_: Slots.of(table, index),
    Method("spare_row", _read_spare_row, (*_ROW_LIST, _SPARE_ROW), cpu=_OFTEN_READ),
    Method("canonical", _read_canonically, _ROW_LIST, everywhere=rules.ALWAYS),
    plain(_read_rows),
)


def take(table: jax.Array, index: jax.Array, fill: Any = 0, *, unique: bool = False) -> jax.Array:
    """Reads slots. With `fill=None` a bad index reads any slot, which spares a mask.

    `unique` promises that no slot is read twice, which makes the transpose atomic-free.
    """
    if table.ndim == index.shape[-1] or is_empty(table.shape) or is_empty(index.shape):
        return take_term(table, index, fill, unique=unique)
    return _READ_ROWS(table, index, fill, unique)
