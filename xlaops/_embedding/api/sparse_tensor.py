"""Arrays that list their entries, and reading those of other libraries."""

import dataclasses
from typing import Any

import jax
import numpy as np

from xlaops._core.arguments import as_shape
from xlaops._core.arrays import ArrayLike, Sizes, as_array, as_indices, read
from xlaops._core.errors import InvalidArgumentError
from xlaops._core.limits import Shape, index_dtype, show
from xlaops._core.ops import op


@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True, eq=False, init=False)
class SparseTensor:
    """The entries of an array of shape `dense_shape`, in any order. It is a pytree of its two arrays.

    Under jit, entries whose coordinates are -1 are padding, so batches of different sizes can share a shape.

    Args:
        indices: The coordinates of each entry, `[entries, len(dense_shape)]`.
        values: The value of each entry, `[entries]`.
        dense_shape: The shape of the whole array; it must not be traced.

    Raises:
        InvalidArgumentError: If the three do not fit together.

    Examples:
        >>> import xlaops
        >>> xlaops.SparseTensor([[0, 0], [0, 1], [2, 0]], [7, 4, 7], [3, 2]).shape
        (3, 2)
    """

    indices: Any
    values: Any
    dense_shape: Shape

    @op
    def __init__(self, indices: ArrayLike, values: ArrayLike, dense_shape: Sizes) -> None:
        shape, values = as_shape(dense_shape, "dense_shape"), read(values, "values")
        index_dtype(*values.shape)
        values = as_array(values, "values")
        indices = as_array(as_indices(indices, "indices"), "indices")
        if indices.shape == (0,):
            indices = indices.reshape(0, len(shape))
        if values.ndim != 1 or indices.shape != (*values.shape, len(shape)):
            raise InvalidArgumentError(
                f"values must be 1-D, and indices must hold {len(shape)} coordinates for each value, to fit "
                f"dense_shape {show(shape)}. They have shapes {show(values.shape)} and {show(indices.shape)}."
            )
        vars(self).update(indices=indices, values=values, dense_shape=shape)

    def tree_flatten_with_keys(self) -> tuple[Any, Any]:
        key = jax.tree_util.GetAttrKey
        return ((key("indices"), self.indices), (key("values"), self.values)), self.dense_shape

    @classmethod
    def tree_unflatten(cls, dense_shape: Shape, children: Any) -> "SparseTensor":
        tensor = object.__new__(cls)
        vars(tensor).update(indices=children[0], values=children[1], dense_shape=dense_shape)
        return tensor

    @property
    def shape(self) -> Shape:
        """The same as `dense_shape`."""
        return self.dense_shape

    @property
    def dtype(self) -> np.dtype:
        """The dtype of the values."""
        return self.values.dtype


SparseLike = Any  # A `SparseTensor`, a sparse or ragged tensor of TensorFlow, or a BCOO array of JAX.


def is_bcoo(value: Any) -> bool:
    """Tells whether `value` is JAX's BCOO, which pads with coordinates outside its shape."""
    return hasattr(value, "update_layout")


def read_sparse(value: SparseLike, argument: str) -> SparseTensor:
    """Converts any sparse form, of rank 2 or more."""
    if hasattr(value, "row_splits"):
        value = value.to_sparse()
    if is_bcoo(value):
        if value.n_dense or value.n_batch:
            value = value.update_layout(n_batch=0, n_dense=0)
        parts = value.indices, value.data, value.shape
    elif all(hasattr(value, name) for name in ("indices", "values", "dense_shape")):
        parts = value.indices, value.values, value.dense_shape
    else:
        raise InvalidArgumentError(
            f"{argument} must be a SparseTensor, a sparse or ragged tensor of TensorFlow or a BCOO array, "
            f"but got {type(value).__name__}. For a dense array of ids, use nn.embedding_bag."
        )
    try:
        tensor = SparseTensor(*parts)
    except InvalidArgumentError as error:
        raise InvalidArgumentError(f"{argument} is malformed. {error}") from None
    if len(tensor.shape) < 2:
        raise InvalidArgumentError(
            f"{argument} must be at least 2-D, with a row for each bag, but has shape {show(tensor.shape)}."
        )
    return tensor
