"""What every sparse optimiser does: check a gradient, and read, round and write the rows that it names."""

import functools
from typing import Any

import jax
import numpy as np

from xlaops._core.arrays import as_array, is_half, is_our_variable, require_alive
from xlaops._core.errors import InvalidArgumentError
from xlaops._core.limits import show
from xlaops._embedding.rounding import rounded_at_random
from xlaops._indexing.api import gather
from xlaops._indexing.api.scatter import tensor_scatter_nd_update
from xlaops._indexing.checks.bounds import Bounds, read_indices
from xlaops._runtime.variables.indexed_slices import IndexedSlices
from xlaops._xla.bits import from_bits, movable


def wide_dtype(table: Any) -> np.dtype:
    """Returns the dtype of a table's merged gradient and of its optimiser's state."""
    return np.dtype(np.float32) if is_half(table.dtype) else table.dtype


def read_gradient(gradient: IndexedSlices, argument: str, table: Any, name: str) -> tuple[Any, Bounds, Any]:
    """Returns the values of a gradient that fits a table, the bounds of its ids, and those ids unchecked."""
    shape, own = table.shape, getattr(gradient.values, "dtype", None) == table.dtype
    values = as_array(gradient.values, f"{argument}.values", None if own else wide_dtype(table))
    ids = read_indices(gradient.indices, f"{argument}.indices")
    if (
        not shape
        or gradient.dense_shape not in (None, shape)
        or values.shape not in ((), ids.shape + shape[1:])
    ):
        raise InvalidArgumentError(
            f"{argument} must hold rows of {name}, of shape {show(shape)}, but has values of "
            f"shape {show(values.shape)} at {show(ids.shape)} ids, for {gradient.dense_shape}."
        )
    require_alive(values, f"{argument}.values")
    return values, Bounds("segment", shape[:1], name=f"{argument}.indices"), ids


def read_rows(table: jax.Array, ids: jax.Array) -> jax.Array:
    """Reads rows, without gathering a sharded table. Padding reads 0."""
    return gather.run((gather.axis_plan(table.shape, ids.shape, 0, 0), "IGNORE"), table, ids)


@jax.custom_jvp
def _with_moved_rows(table: jax.Array, ids: jax.Array, rows: jax.Array) -> jax.Array:
    return from_bits(_overwritten(movable(table), ids, movable(rows)), table.dtype)


@_with_moved_rows.defjvp
def _(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    """Bits have no derivative of their own."""
    return jax.jvp(lambda table, rows: _overwritten(table, primals[1], rows), primals[::2], tangents[::2])


def _overwritten(table: jax.Array, ids: jax.Array, rows: jax.Array) -> jax.Array:
    return tensor_scatter_nd_update(
        table, ids[:, None], rows, bad_indices_policy="IGNORE", unique_indices=True
    )


@functools.partial(jax.jit, static_argnums=1, inline=True)
def rounded(rows: jax.Array, dtype: Any, step: Any, ids: jax.Array) -> jax.Array:
    """Casts the new rows at `ids`. Half precision is rounded by a draw that follows from `step`."""
    return rounded_at_random(rows, dtype, step, ids) if is_half(dtype) else rows.astype(dtype)


class RowUpdate:
    """One step on the rows that a gradient names, of a table and of its state: arrays or Variables.

    Attributes:
        ids: The distinct rows, followed by -1 for padding.
        gradient: The sum for each, in float32 or wider.
    """

    def __init__(self, gradient: IndexedSlices) -> None:
        merged = gradient._merged_wide()
        self.ids, self.gradient = merged.indices, merged.values

    def read(self, table: Any) -> jax.Array:
        """Returns the rows of the table, or of anything else with a row for each of the table's."""
        return read_rows(table, self.ids)

    def fitted(self, table: Any, rows: jax.Array, step: Any) -> jax.Array:
        """Returns new rows in the dtype of their table."""
        return rows if rows.dtype == table.dtype else rounded(rows, table.dtype, step, self.ids)

    def write(self, table: Any, rows: jax.Array) -> Any:
        """Returns the table with these rows. A Variable changes in place, and so does a donated array."""
        if is_our_variable(table):
            return table.scatter_update(IndexedSlices(rows, self.ids), bad_indices_policy="IGNORE")
        # A scatter that also read the table could not write in place.
        rows = jax.lax.optimization_barrier(rows)
        return (_with_moved_rows if is_half(table.dtype) else _overwritten)(table, self.ids, rows)
