"""A list of equal-shaped arrays that loops can carry."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from xlaops._core.arguments import as_dtype, as_flag, as_items, as_size, require_default
from xlaops._core.arrays import Array, ArrayLike, DTypeLike, as_array, is_traced, to_host
from xlaops._core.errors import InvalidArgumentError, UnimplementedError
from xlaops._core.limits import Shape, Size, check_result_size, is_empty, show, surely_at_most
from xlaops._core.ops import op, staged
from xlaops._core.placement import place
from xlaops._indexing.api.gather import gather
from xlaops._indexing.api.scatter import tensor_scatter_nd_update
from xlaops._indexing.checks.bounds import Bounds, as_policy, enforce, read_indices

# JAX quotes this when a loop's carry changes from an array without a shape to one with a shape.
_UNSHAPED = "this TensorArray needs a full element_shape before it enters a loop or a branch"


@staged
def _checked(options: tuple[str, Bounds], indices: Array) -> Array:
    return enforce(*options, indices)


def _positions(value: ArrayLike, argument: str, rank: int) -> Array:
    indices = read_indices(value, argument)
    if indices.ndim != rank:
        raise InvalidArgumentError(
            f"{argument} must be {'a vector' if rank else 'a scalar'}, but has shape {show(indices.shape)}. "
            "read and write take one position; gather and scatter take several."
        )
    return indices


@jax.tree_util.register_pytree_node_class
class TensorArray:
    """An immutable list of arrays of one shape and dtype: a pytree for `scan`, `while_loop` and `grad`.

    Writing returns a new TensorArray, so keep the result. Elements that were never written are zeros.
    Methods that take positions also take `bad_indices_policy`, as in `scatter_nd`.

    Args:
        dtype: The dtype of the elements.
        size: How many there are; it must not be traced.
        dynamic_size: Whether a write past the end, at a position that is not traced, grows the array.
        clear_after_read: None or False: a read never clears.
        tensor_array_name: Must be None.
        handle: Must be None.
        flow: Must be None.
        infer_shape: Must be True: all elements have one shape.
        element_shape: That shape. Without it the first write decides, which must happen before any loop.
        colocate_with_first_write_call: Must be True.
        name: A named scope for profiles.

    Examples:
        >>> import xlaops
        >>> array = xlaops.TensorArray("int32", size=3)
        >>> array.write(0, [1, 2]).write(2, [5, 6]).stack().tolist()
        [[1, 2], [0, 0], [5, 6]]
    """

    @op
    def __init__(
        self,
        dtype: DTypeLike,
        size: Size = None,
        dynamic_size: bool | None = None,
        clear_after_read: bool | None = None,
        tensor_array_name: None = None,
        handle: None = None,
        flow: None = None,
        infer_shape: bool = True,
        element_shape: Sequence[int | None] | None = None,
        colocate_with_first_write_call: bool = True,
        name: str | None = None,
    ) -> None:
        why = "A TensorArray is one immutable array, with no resource behind it."
        require_default(why, None, tensor_array_name=tensor_array_name, handle=handle, flow=flow)
        require_default(why, False, clear_after_read=False if clear_after_read is None else clear_after_read)
        flags = {"infer_shape": infer_shape, "colocate_with_first_write_call": colocate_with_first_write_call}
        require_default(why, True, **{key: flag for key, flag in flags.items() if flag is not None})
        self._dtype, self._size = as_dtype(dtype, "dtype"), as_size(size, "size")
        self._dynamic = as_flag(dynamic_size, "dynamic_size")
        self._buffer: Any = None
        self._hint: Shape | None = None
        if element_shape is not None:
            sizes = as_items(element_shape, "element_shape")
            if sizes is None:
                raise InvalidArgumentError(
                    f"element_shape must be a sequence of sizes such as [4, 3], but got {element_shape!r}."
                )
            self._hint = tuple(None if n is None else as_size(n, "element_shape") for n in sizes)
            if all(n is not None for n in self._hint):
                self._buffer = self._zeros(self._size, self._hint)

    @property
    def dtype(self) -> np.dtype:
        """The dtype of the elements."""
        return self._dtype

    @property
    def dynamic_size(self) -> bool:
        """Whether the array can grow."""
        return self._dynamic

    @property
    def element_shape(self) -> Shape | None:
        """The shape of the elements, with None for what is not yet known."""
        return self._hint if self._buffer is None else self._buffer.shape[1:]

    @op
    def size(self, name: str | None = None) -> Size:
        """Returns the number of elements, as a Python integer."""
        return self._size if self._buffer is None else self._buffer.shape[0]

    @op
    def read(self, index: ArrayLike, name: str | None = None, *, bad_indices_policy: str = "") -> jax.Array:
        """Returns the element at `index`."""
        return self._take(_positions(index, "index", 0), "index", bad_indices_policy)

    @op
    def gather(
        self, indices: ArrayLike, name: str | None = None, *, bad_indices_policy: str = ""
    ) -> jax.Array:
        """Returns the elements at `indices`, stacked."""
        return self._take(_positions(indices, "indices", 1), "indices", bad_indices_policy)

    @op
    def stack(self, name: str | None = None) -> jax.Array:
        """Returns all the elements, stacked along a new first dimension."""
        return place([self._stored()])[0]

    @op
    def write(
        self, index: ArrayLike, value: ArrayLike, name: str | None = None, *, bad_indices_policy: str = ""
    ) -> "TensorArray":
        """Returns an array with `value` at `index`."""
        return self._put(_positions(index, "index", 0), "index", value, bad_indices_policy)

    @op
    def scatter(
        self, indices: ArrayLike, value: ArrayLike, name: str | None = None, *, bad_indices_policy: str = ""
    ) -> "TensorArray":
        """Returns an array with the rows of `value` at `indices`. The last duplicate wins."""
        return self._put(_positions(indices, "indices", 1), "indices", value, bad_indices_policy)

    @op
    def unstack(self, value: ArrayLike, name: str | None = None) -> "TensorArray":
        """Returns an array whose elements are the rows of `value`, and no others."""
        rows = self._elements(value, 1)
        if not self._dynamic and surely_at_most(self.size() + 1, rows.shape[0]):
            raise InvalidArgumentError(
                f"value has {rows.shape[0]} rows, but the size is {self.size()}. Raise it, or set "
                "dynamic_size."
            )
        return self._holding(jnp.asarray(place([rows])[0], self._dtype))

    def _zeros(self, size: Size, element_shape: Shape) -> jax.Array:
        check_result_size((size, *element_shape))
        return jnp.zeros((size, *element_shape), self._dtype)

    def _stored(self) -> jax.Array:
        if self._buffer is None:
            raise InvalidArgumentError(
                "Nothing has been written, so the shape of the elements is unknown. Pass element_shape, and "
                "keep the result of each write: array = array.write(index, value)."
            )
        return self._buffer

    def _holding(self, buffer: jax.Array) -> "TensorArray":
        return self.tree_unflatten((self._dtype, self._dynamic), [buffer])

    def _elements(self, value: ArrayLike, leading: int) -> Array:
        array, known = as_array(value, "value", self._dtype), self.element_shape
        shape = array.shape[leading:]
        fits = known is None or (
            len(known) == len(shape) and all(n is None or n == m for n, m in zip(known, shape, strict=True))
        )
        if array.ndim < leading or not fits:
            raise InvalidArgumentError(
                f"value must hold {'rows that are elements' if leading else 'one element'}"
                f"{'' if known is None else ' of shape ' + show(known)}, but has shape {show(array.shape)}."
            )
        return array

    def _take(self, indices: Array, argument: str, policy: str) -> jax.Array:
        indices = _checked((as_policy(policy), Bounds("row", (self.size(),), name=argument)), indices)
        return gather(self._stored(), indices, bad_indices_policy="IGNORE")

    def _put(self, indices: Array, argument: str, value: ArrayLike, policy: str) -> "TensorArray":
        rows, size = self._elements(value, indices.ndim), self.size()
        if rows.shape[: indices.ndim] != indices.shape:
            raise InvalidArgumentError(
                f"value must have a row for each of the {indices.size} indices, but has shape "
                f"{show(rows.shape)}."
            )
        if self._dynamic and is_traced(indices):
            raise UnimplementedError(
                "XLA needs fixed shapes, so a TensorArray cannot grow to a traced position. Give it its "
                "largest size, and leave dynamic_size off."
            )
        if self._dynamic and indices.size:
            size = max(size, int(to_host(indices).max()) + 1)
        shape = rows.shape[indices.ndim :]
        check_result_size((size, *shape))
        indices = _checked((as_policy(policy), Bounds("row", (size,), name=argument)), indices)
        buffer = self._zeros(size, shape) if self._buffer is None else self._buffer
        if buffer.shape[0] != size:
            buffer = jnp.concatenate([buffer, self._zeros(size - buffer.shape[0], shape)])
        if is_empty(buffer.shape):
            return self._holding(buffer)
        single = indices.ndim == 0
        indices, rows = (indices[None], rows[None]) if single else (indices, rows)
        return self._holding(
            tensor_scatter_nd_update(
                buffer, indices[:, None], rows, bad_indices_policy="IGNORE", unique_indices=single
            )
        )

    def tree_flatten(self) -> tuple[list[Any], tuple[Any, ...]]:
        """Splits the array into its one leaf and the rest, for JAX."""
        unshaped = (self._size, self._hint, _UNSHAPED) if self._buffer is None else ()
        return [self._buffer], (self._dtype, self._dynamic, *unshaped)

    @classmethod
    def tree_unflatten(cls, static: tuple[Any, ...], leaves: Any) -> "TensorArray":
        """Undoes `tree_flatten`."""
        array = object.__new__(cls)
        array._dtype, array._dynamic, *unshaped = static
        array._size, array._hint = unshaped[:2] or (None, None)
        (array._buffer,) = leaves
        return array

    def __repr__(self) -> str:
        return f"TensorArray({self._dtype}, size={self.size()}, element_shape={self.element_shape})"
