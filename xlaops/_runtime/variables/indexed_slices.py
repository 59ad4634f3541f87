"""A few rows of a large array."""

import math
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from xlaops._compat import probes
from xlaops._core.arguments import as_shape
from xlaops._core.arrays import ArrayLike, Sizes, as_array, require_kind, widen
from xlaops._core.errors import InvalidArgumentError
from xlaops._core.limits import INT32_MAX, Shape, index_dtype, is_empty, show
from xlaops._core.ops import op
from xlaops._indexing.api.scatter import scatter_nd
from xlaops._indexing.checks.bounds import read_indices, saturated
from xlaops._indexing.merging import merge
from xlaops._runtime.variables.hidden_indices import hidden, revealed


@jax.tree_util.register_pytree_with_keys_class
class IndexedSlices:
    """Rows `indices` of an array of shape `dense_shape` that is zero elsewhere. Duplicate rows add up.

    It can be negated, scaled by a number and added to another. It is a pytree that crosses jit and the other
    transformations, in which the indices have a dtype that refuses arithmetic.

    Args:
        values: The rows, of shape `[*indices.shape, *dense_shape[1:]]`, or one number for all of them.
        indices: Row numbers.
        dense_shape: The shape of the whole array, if known.

    Examples:
        >>> import xlaops
        >>> rows = xlaops.IndexedSlices([1.0, 2.0, 4.0], [2, 0, 2], dense_shape=[3])
        >>> (rows * 2).to_dense().tolist()
        [4.0, 0.0, 10.0]
    """

    values: Any
    dense_shape: Shape | None

    __array_ufunc__ = None  # Makes `np.float32(2) * slices` come here.

    @op
    def __init__(self, values: ArrayLike, indices: ArrayLike, dense_shape: Sizes | None = None) -> None:
        shape = None if dense_shape is None else as_shape(dense_shape, "dense_shape")
        values, indices = as_array(values, "values"), read_indices(indices, "indices")
        expected = indices.shape + (values.shape[indices.ndim :] if shape is None else shape[1:])
        if shape == () or (values.ndim and values.shape != expected):
            raise InvalidArgumentError(
                f"values must have the shape of indices[shape={show(indices.shape)}] followed by that of a "
                f"row, but has shape {show(values.shape)}"
                + ("." if shape is None else f" for dense_shape {show(shape)}.")
            )
        index_dtype(math.prod(indices.shape))
        vars(self).update(values=values, indices=indices, dense_shape=shape)

    def tree_flatten_with_keys(self) -> tuple[Any, Any]:
        key = jax.tree_util.GetAttrKey
        indices = self.indices if probes.is_checkpointing() else hidden(vars(self)["indices"])
        return ((key("values"), self.values), (key("indices"), indices)), self.dense_shape

    @classmethod
    def tree_unflatten(cls, dense_shape: Shape | None, children: Any) -> "IndexedSlices":
        slices = object.__new__(cls)
        vars(slices).update(values=children[0], indices=children[1], dense_shape=dense_shape)
        return slices

    def __setattr__(self, name: str, value: Any) -> NoReturn:
        raise AttributeError(f"An IndexedSlices never changes. Make a new one in place of setting {name}.")

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"indices": self.indices}

    def __repr__(self) -> str:
        return (
            f"IndexedSlices(values={self.values!r}, indices={self.indices!r}, dense_shape={self.dense_shape})"
        )

    @property
    def indices(self) -> Any:
        """The row numbers."""
        return revealed(vars(self)["indices"])

    @property
    def dtype(self) -> np.dtype:
        """The dtype of the values."""
        return self.values.dtype

    def _flat(self) -> tuple[Any, Any]:
        """Returns one row of values for each of the flattened indices."""
        indices = saturated(self.indices)
        count = math.prod(indices.shape)
        if self.values.ndim == 0:
            return jnp.broadcast_to(self.values, (count, *(self.dense_shape or ())[1:])), indices.reshape(
                count
            )
        return self.values.reshape(count, *self.values.shape[indices.ndim :]), indices.reshape(count)

    @op
    def merge_duplicates(self) -> "IndexedSlices":
        """Sums the rows that share an index, as optimisers with per-row state need.

        The number of rows stays the same, so this works under jit: the distinct indices come first, in
        increasing order, and the rest are -1 with zero values. Indices outside `dense_shape` are dropped.
        Outside jit, scatter the result with `bad_indices_policy="IGNORE"`.

        Examples:
            >>> import xlaops
            >>> merged = xlaops.IndexedSlices([1.0, 2.0, 4.0], [2, 0, 2]).merge_duplicates()
            >>> merged.indices.tolist(), merged.values.tolist()
            ([0, 2, -1], [2.0, 5.0, 0.0])
        """
        require_kind(self.dtype, "values", ("integer", "float", "complex"))
        values, indices = self._flat()
        if not is_empty(indices.shape):
            values, indices = merge(self.dense_shape[0] if self.dense_shape else INT32_MAX, values, indices)
        return self.tree_unflatten(self.dense_shape, (values, indices))

    def _merged_wide(self) -> "IndexedSlices":
        """As `merge_duplicates`, but sums of half precision stay in float32, where they cannot overflow."""
        return self._with_values(widen(self.values)).merge_duplicates()

    @op
    def to_dense(self) -> jax.Array:
        """Returns the whole array. Indices outside it, such as the -1 of `merge_duplicates`, are dropped."""
        if self.dense_shape is None:
            raise InvalidArgumentError("The dense shape is unknown. Pass dense_shape to IndexedSlices.")
        values, indices = self._flat()
        return scatter_nd(indices[:, None], values, self.dense_shape, "IGNORE")

    def _with_values(self, values: Any) -> "IndexedSlices":
        return self.tree_unflatten(self.dense_shape, (values, vars(self)["indices"]))

    def __neg__(self) -> "IndexedSlices":
        return self._with_values(-self.values)

    def __mul__(self, factor: Any) -> "IndexedSlices":
        return self._with_values(jnp.multiply(self.values, _scalar(factor, self.dtype)))

    __rmul__ = __mul__

    def __truediv__(self, divisor: Any) -> "IndexedSlices":
        require_kind(self.dtype, "values", ("float", "complex"))
        return self._with_values(jnp.divide(self.values, _scalar(divisor, self.dtype)))

    def __add__(self, other: Any) -> "IndexedSlices":
        if not isinstance(other, IndexedSlices) or other.dense_shape != self.dense_shape:
            raise InvalidArgumentError(
                "IndexedSlices can be added only to IndexedSlices of the same dense_shape. Use to_dense()."
            )
        return self.tree_unflatten(
            self.dense_shape,
            [jnp.concatenate(pair) for pair in zip(self._flat(), other._flat(), strict=True)],
        )


def _scalar(value: Any, dtype: Any) -> Any:
    number = as_array(value, "The factor", dtype)
    if number.ndim:
        raise InvalidArgumentError(
            f"IndexedSlices can be scaled only by a number, but got shape {show(number.shape)}. Use "
            "to_dense()."
        )
    return number
