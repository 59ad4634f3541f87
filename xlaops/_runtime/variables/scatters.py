"""The scatter methods of a Variable, with TensorFlow's signatures."""

from typing import Self

from xlaops._core.arrays import ArrayLike
from xlaops._core.errors import InvalidArgumentError
from xlaops._core.ops import op
from xlaops._indexing.checks.bounds import allowing_padding
from xlaops._runtime.variables import access
from xlaops._runtime.variables.cell import Cell
from xlaops._runtime.variables.indexed_slices import IndexedSlices


class Scatters:
    """In-place scatters. Each returns the Variable, and `use_locking` has no effect: writes always lock."""

    _cell: Cell

    def _slots(self, mode: str, indices: ArrayLike, updates: ArrayLike, policy: str) -> Self:
        access.scatter(self._cell, mode, indices, updates, policy, nd=True)
        return self

    def _rows(self, mode: str, delta: IndexedSlices, policy: str) -> Self:
        if not isinstance(delta, IndexedSlices):
            raise InvalidArgumentError(
                f"sparse_delta must be an IndexedSlices, but got {type(delta).__name__}. Pass "
                "xlaops.IndexedSlices(values, indices)."
            )
        policy, indices = allowing_padding(policy, self._cell.shape, delta.indices)
        access.scatter(self._cell, mode, indices, delta.values, policy, nd=False)
        return self

    @op
    def scatter_nd_update(
        self, indices: ArrayLike, updates: ArrayLike, name: str | None = None, *, bad_indices_policy: str = ""
    ) -> Self:
        """Overwrites the slots that index tuples name; the last duplicate wins."""
        return self._slots("update", indices, updates, bad_indices_policy)

    @op
    def scatter_nd_add(
        self, indices: ArrayLike, updates: ArrayLike, name: str | None = None, *, bad_indices_policy: str = ""
    ) -> Self:
        """Adds to the slots that index tuples name."""
        return self._slots("add", indices, updates, bad_indices_policy)

    @op
    def scatter_nd_sub(
        self, indices: ArrayLike, updates: ArrayLike, name: str | None = None, *, bad_indices_policy: str = ""
    ) -> Self:
        """Subtracts from the slots that index tuples name."""
        return self._slots("sub", indices, updates, bad_indices_policy)

    @op
    def scatter_nd_mul(
        self, indices: ArrayLike, updates: ArrayLike, name: str | None = None, *, bad_indices_policy: str = ""
    ) -> Self:
        """Multiplies the slots that index tuples name."""
        return self._slots("mul", indices, updates, bad_indices_policy)

    @op
    def scatter_nd_div(
        self, indices: ArrayLike, updates: ArrayLike, name: str | None = None, *, bad_indices_policy: str = ""
    ) -> Self:
        """Divides the slots that index tuples name; integers truncate toward zero."""
        return self._slots("div", indices, updates, bad_indices_policy)

    @op
    def scatter_nd_min(
        self, indices: ArrayLike, updates: ArrayLike, name: str | None = None, *, bad_indices_policy: str = ""
    ) -> Self:
        """Lowers the slots that index tuples name to the updates."""
        return self._slots("min", indices, updates, bad_indices_policy)

    @op
    def scatter_nd_max(
        self, indices: ArrayLike, updates: ArrayLike, name: str | None = None, *, bad_indices_policy: str = ""
    ) -> Self:
        """Raises the slots that index tuples name to the updates."""
        return self._slots("max", indices, updates, bad_indices_policy)

    @op
    def scatter_update(
        self,
        sparse_delta: IndexedSlices,
        use_locking: bool = False,
        name: str | None = None,
        *,
        bad_indices_policy: str = "",
    ) -> Self:
        """Overwrites the rows of `sparse_delta`; the last duplicate wins."""
        return self._rows("update", sparse_delta, bad_indices_policy)

    @op
    def scatter_add(
        self,
        sparse_delta: IndexedSlices,
        use_locking: bool = False,
        name: str | None = None,
        *,
        bad_indices_policy: str = "",
    ) -> Self:
        """Adds to the rows of `sparse_delta`."""
        return self._rows("add", sparse_delta, bad_indices_policy)

    @op
    def scatter_sub(
        self,
        sparse_delta: IndexedSlices,
        use_locking: bool = False,
        name: str | None = None,
        *,
        bad_indices_policy: str = "",
    ) -> Self:
        """Subtracts from the rows of `sparse_delta`."""
        return self._rows("sub", sparse_delta, bad_indices_policy)

    @op
    def scatter_mul(
        self,
        sparse_delta: IndexedSlices,
        use_locking: bool = False,
        name: str | None = None,
        *,
        bad_indices_policy: str = "",
    ) -> Self:
        """Multiplies the rows of `sparse_delta`."""
        return self._rows("mul", sparse_delta, bad_indices_policy)

    @op
    def scatter_div(
        self,
        sparse_delta: IndexedSlices,
        use_locking: bool = False,
        name: str | None = None,
        *,
        bad_indices_policy: str = "",
    ) -> Self:
        """Divides the rows of `sparse_delta`; integers truncate toward zero."""
        return self._rows("div", sparse_delta, bad_indices_policy)

    @op
    def scatter_min(
        self,
        sparse_delta: IndexedSlices,
        use_locking: bool = False,
        name: str | None = None,
        *,
        bad_indices_policy: str = "",
    ) -> Self:
        """Lowers the rows of `sparse_delta` to the updates."""
        return self._rows("min", sparse_delta, bad_indices_policy)

    @op
    def scatter_max(
        self,
        sparse_delta: IndexedSlices,
        use_locking: bool = False,
        name: str | None = None,
        *,
        bad_indices_policy: str = "",
    ) -> Self:
        """Raises the rows of `sparse_delta` to the updates."""
        return self._rows("max", sparse_delta, bad_indices_policy)
