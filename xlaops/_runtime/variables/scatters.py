"""The scatter methods of a Variable, with TensorFlow's signatures."""

from typing import TypeVar

from xlaops._core.arrays import ArrayLike
from xlaops._core.errors import InvalidArgumentError
from xlaops._core.ops import op_family
from xlaops._indexing.checks.bounds import allowing_padding
from xlaops._runtime.variables import access
from xlaops._runtime.variables.cell import Cell
from xlaops._runtime.variables.indexed_slices import IndexedSlices

V = TypeVar("V", bound="Scatters")


@op_family("scatter_nd_{}")
def _slots(
    how: str,
    self: V,
    indices: ArrayLike,
    updates: ArrayLike,
    name: str | None = None,
    *,
    bad_indices_policy: str = "",
) -> V:
    """{0} the slots that index tuples name, as `xlaops.state.{name}` does."""
    access.scatter(self._cell, how, indices, updates, bad_indices_policy, nd=True)
    return self


@op_family("scatter_{}")
def _rows(
    how: str,
    self: V,
    sparse_delta: IndexedSlices,
    use_locking: bool = False,
    name: str | None = None,
    *,
    bad_indices_policy: str = "",
) -> V:
    """{0} the rows of `sparse_delta`, as `xlaops.state.{name}` does."""
    if not isinstance(sparse_delta, IndexedSlices):
        raise InvalidArgumentError(
            f"sparse_delta must be an IndexedSlices, but got {type(sparse_delta).__name__}. Pass "
            "xlaops.IndexedSlices(values, indices)."
        )
    policy, indices = allowing_padding(bad_indices_policy, self._cell.shape, sparse_delta.indices)
    access.scatter(self._cell, how, indices, sparse_delta.values, policy, nd=False)
    return self


class Scatters:
    """In-place scatters. Each returns the Variable, and `use_locking` has no effect: writes always lock."""

    _cell: Cell

    scatter_nd_update = _slots("update", "Overwrites")
    scatter_nd_add = _slots("add", "Adds to")
    scatter_nd_sub = _slots("sub", "Subtracts from")
    scatter_nd_mul = _slots("mul", "Multiplies")
    scatter_nd_div = _slots("div", "Divides")
    scatter_nd_min = _slots("min", "Takes minima in")
    scatter_nd_max = _slots("max", "Takes maxima in")
    scatter_update = _rows("update", "Overwrites")
    scatter_add = _rows("add", "Adds to")
    scatter_sub = _rows("sub", "Subtracts from")
    scatter_mul = _rows("mul", "Multiplies")
    scatter_div = _rows("div", "Divides")
    scatter_min = _rows("min", "Takes minima in")
    scatter_max = _rows("max", "Takes maxima in")
