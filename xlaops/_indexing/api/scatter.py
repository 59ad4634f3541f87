"""The public scatter ops on immutable arrays."""

from typing import Any, NamedTuple

import jax
import numpy as np

from xlaops._core.arguments import as_flag, as_shape
from xlaops._core.arrays import ArrayLike, Sizes, as_array, kind_of, require_kind
from xlaops._core.limits import Shape
from xlaops._core.meshes import Dim
from xlaops._core.ops import kernel, op, op_family, staged
from xlaops._indexing import modes
from xlaops._indexing.api import strings
from xlaops._indexing.checks.bounds import as_policy, enforce, read_indices
from xlaops._indexing.checks.shapes import check_divisors, tuple_bounds


class _Scatter(NamedTuple):
    mode: str
    policy: str
    unique: bool
    shape: Shape = ()


def _fresh_dims(plan: _Scatter, indices: list[Dim], updates: list[Dim]) -> list[Dim]:
    tail = updates[len(indices) - 1 :] if len(indices) > 1 else []
    return [Dim(size) for size in plan.shape[: len(plan.shape) - len(tail)]] + tail


@kernel(_fresh_dims)
def _scatter_nd(plan: _Scatter, indices: jax.Array, updates: jax.Array) -> jax.Array:
    zeros = jax.lax.full_like(updates, 0, shape=plan.shape)
    return modes.scatter("add", zeros, indices, updates, unique=plan.unique)


@kernel(lambda plan, tensor, indices, updates: tensor)
def _tensor_scatter_nd(
    plan: _Scatter, tensor: jax.Array, indices: jax.Array, updates: jax.Array
) -> jax.Array:
    return modes.scatter(plan.mode, tensor, indices, updates, unique=plan.unique)


@staged
def _into_zeros(plan: _Scatter, indices: Any, updates: Any) -> Any:
    indices = enforce(plan.policy, tuple_bounds(plan.shape, indices.shape, updates.shape), indices)
    if kind_of(updates.dtype) == "string":
        return strings.scatter(np.full(plan.shape, b"", object), indices, updates, concatenate=True)
    return _scatter_nd(plan, indices, updates)


@staged
def _into_tensor(plan: _Scatter, tensor: Any, indices: Any, updates: Any) -> Any:
    indices = enforce(plan.policy, tuple_bounds(tensor.shape, indices.shape, updates.shape), indices)
    dtype = tensor.dtype
    if kind_of(dtype) == "string":
        return strings.scatter(tensor, indices, updates)
    check_divisors(plan.mode, dtype, updates)
    return _tensor_scatter_nd(plan, tensor, indices, updates)


def _scatter(mode: str, tensor: Any, indices: Any, updates: Any, policy: str, unique: bool) -> jax.Array:
    adopts = isinstance(tensor, list | tuple) and isinstance(updates, jax.Array) and not updates.weak_type
    tensor = as_array(tensor, "tensor", updates.dtype if adopts else None)
    require_kind(tensor.dtype, "tensor", modes.KINDS[mode])
    plan = _Scatter(mode, as_policy(policy), as_flag(unique, "unique_indices"))
    return _into_tensor(
        plan, tensor, read_indices(indices, "indices"), as_array(updates, "updates", tensor.dtype)
    )


@op
def scatter_nd(
    indices: ArrayLike,
    updates: ArrayLike,
    shape: Sizes,
    bad_indices_policy: str = "",
    name: str | None = None,
    *,
    unique_indices: bool = False,
) -> jax.Array:
    """Adds `updates` into a new array of zeros. Bools are ORed, and strings are concatenated in order.

    Args:
        indices: Integers of shape `[..., K]`: tuples of coordinates in the first K dimensions.
        updates: Values of shape `indices.shape[:-1] + shape[K:]`.
        shape: The result's shape; it must not be traced.
        bad_indices_policy: `""` raises for a bad index whose value is known and drops a traced one;
            `"IGNORE"` always drops; `"ERROR"` always fails.
        name: A named scope for profiles.
        unique_indices: A promise that no tuple repeats, which saves work.

    Returns:
        An array of shape `shape`.

    Raises:
        InvalidArgumentError: If shapes or dtypes do not fit, or a known index is out of range.

    Examples:
        >>> import xlaops
        >>> xlaops.scatter_nd([[2], [0], [2]], [5, 6, 9], [4]).tolist()
        [6, 0, 14, 0]
    """
    unique = as_flag(unique_indices, "unique_indices")
    plan = _Scatter("add", as_policy(bad_indices_policy), unique, as_shape(shape, "shape"))
    updates = as_array(updates, "updates")
    require_kind(updates.dtype, "updates", (*modes.KINDS["add"], "string"))
    return _into_zeros(plan, read_indices(indices, "indices"), updates)


@op
def tensor_scatter_nd_update(
    tensor: ArrayLike,
    indices: ArrayLike,
    updates: ArrayLike,
    name: str | None = None,
    *,
    bad_indices_policy: str = "",
    unique_indices: bool = False,
) -> jax.Array:
    """Returns `tensor` with slices replaced. The last duplicate wins, and only it gets gradient.

    Args:
        tensor: The array to start from. It is not changed.
        indices: Integers of shape `[..., K]`: coordinates in the first K dimensions.
        updates: Values of shape `indices.shape[:-1] + tensor.shape[K:]`.
        name: A named scope for profiles.
        bad_indices_policy: As in `xlaops.scatter_nd`.
        unique_indices: A promise that no tuple repeats.

    Returns:
        An array with the shape and dtype of `tensor`.

    Raises:
        InvalidArgumentError: If shapes or dtypes do not fit, or a known index is out of range.

    Examples:
        >>> import xlaops
        >>> xlaops.tensor_scatter_nd_update([0, 0, 0], [[2], [0], [2]], [5, 6, 9]).tolist()
        [6, 0, 9]
    """
    return _scatter("update", tensor, indices, updates, bad_indices_policy, unique_indices)


@op
def scatter_nd_non_aliasing_add(
    input: ArrayLike,
    indices: ArrayLike,
    updates: ArrayLike,
    bad_indices_policy: str = "",
    name: str | None = None,
    *,
    unique_indices: bool = False,
) -> jax.Array:
    """Returns `input` with `updates` added: an older name for `tensor_scatter_nd_add`.

    The rest is as in `tensor_scatter_nd_update`, with `input` for `tensor`.

    Examples:
        >>> import xlaops
        >>> xlaops.scatter_nd_non_aliasing_add([1, 1, 1], [[2], [2]], [5, 6]).tolist()
        [1, 1, 12]
    """
    return _scatter("add", input, indices, updates, bad_indices_policy, unique_indices)


@op_family("tensor_scatter_nd_{}")
def _combined(
    how: str,
    tensor: ArrayLike,
    indices: ArrayLike,
    updates: ArrayLike,
    bad_indices_policy: str = "",
    name: str | None = None,
    *,
    unique_indices: bool = False,
) -> jax.Array:
    """Returns `tensor`, with {0} at the indices.

    {1}

    The rest is as in `tensor_scatter_nd_update`.

    Examples:
        >>> import xlaops
        >>> xlaops.{name}([6, 6, 6], [[0], [2], [2]], [9, 2, 3]).tolist()
        {2}
    """
    return _scatter(how, tensor, indices, updates, bad_indices_policy, unique_indices)


tensor_scatter_nd_add = _combined(
    "add", "`tensor + updates`", "Half precision accumulates in float32; bools are ORed.", [15, 6, 11]
)
tensor_scatter_nd_sub = _combined(
    "sub", "`tensor - updates`", "Half precision accumulates in float32.", [-3, 6, 1]
)
tensor_scatter_nd_mul = _combined(
    "mul", "`tensor * updates`", "The gradient is exact with zeros and duplicates.", [54, 6, 36]
)
tensor_scatter_nd_div = _combined(
    "div", "`tensor / updates`", "Integers truncate toward zero; a known zero divisor raises.", [0, 6, 1]
)
tensor_scatter_nd_min = _combined(
    "min", "the minimum", "NaN propagates, and ties share the gradient evenly.", [6, 6, 2]
)
tensor_scatter_nd_max = _combined(
    "max", "the maximum", "NaN propagates, and ties share the gradient evenly.", [9, 6, 6]
)
