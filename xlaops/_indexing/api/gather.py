"""The public gather ops."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from xlaops._core.arguments import as_flag, as_int
from xlaops._core.arrays import (
    Array,
    ArrayLike,
    Stored,
    as_array,
    as_scalar,
    is_traced,
    kind_of,
    to_host,
    widen,
)
from xlaops._core.errors import InvalidArgumentError
from xlaops._core.limits import Shape, check_result_size, index_dtype, show
from xlaops._core.ops import kernel, op, staged
from xlaops._indexing import slots
from xlaops._indexing.add.lookup import lookup
from xlaops._indexing.api import strings
from xlaops._indexing.checks.bounds import Bounds, as_policy, enforce, read_indices


class Gather(NamedTuple):
    """A gather: `params` is `[*batch, *outer, *indexed, *tail]`, with `axis` the first indexed dimension."""

    batch_dims: int
    axis: int
    bounds: Bounds
    unique: bool = False

    @property
    def nd(self) -> bool:
        """Whether indices are tuples along their last dimension."""
        return self.bounds.style == "gather"

    def result(self, params: Any, indices: Any) -> Any:
        """Assembles the result's dimensions from those of the arguments."""
        positions = indices[self.batch_dims : len(indices) - self.nd]
        return params[: self.axis] + positions + params[self.axis + len(self.bounds.sizes) :]


def _checked(plan: Gather, params: Shape, indices: Shape) -> Gather:
    n = plan.batch_dims
    if params[:n] != indices[:n]:
        raise InvalidArgumentError(
            f"With batch_dims={n}, dimensions [0,{n}) of params[shape={show(params)}] and of "
            f"indices[shape={show(indices)}] must match."
        )
    index_dtype(math.prod(indices[n : len(indices) - plan.nd]), *plan.bounds.sizes)
    check_result_size(plan.result(params, indices))
    return plan


@functools.lru_cache(maxsize=1024)
def axis_plan(
    params: Shape, indices: Shape, axis: int | None, batch_dims: int, name: str = "indices"
) -> Gather:
    """Plans a gather along one axis."""
    if not -len(indices) <= batch_dims <= len(indices):
        raise InvalidArgumentError(
            f"batch_dims must be in [{-len(indices)}, {len(indices)}] for indices of shape {show(indices)}, "
            f"but got {batch_dims}."
        )
    batch_dims += len(indices) if batch_dims < 0 else 0
    axis = batch_dims if axis is None else axis
    if not -len(params) <= axis < len(params):
        raise InvalidArgumentError(
            f"axis must be in [{-len(params)}, {len(params)}) for params of shape {show(params)}, but got "
            f"{axis}. params needs a dimension to gather along."
        )
    axis %= len(params)
    if axis < batch_dims:
        raise InvalidArgumentError(
            f"batch_dims ({batch_dims}) must be less than or equal to axis ({axis}). Leave axis out to "
            "gather along the first dimension after the batch."
        )
    return _checked(Gather(batch_dims, axis, Bounds("row", (params[axis],), name=name)), params, indices)


@functools.lru_cache(maxsize=1024)
def _tuple_plan(params: Shape, indices: Shape, batch_dims: int) -> Gather:
    if not params or not indices:
        raise InvalidArgumentError(
            f"params and indices must be at least 1-D, but have shapes {show(params)} and {show(indices)}. "
            "Write one index tuple as a list, such as [2]."
        )
    if not 0 <= batch_dims < min(len(indices), len(params)):
        raise InvalidArgumentError(
            f"batch_dims must be at least 0 and below the ranks of params[shape={show(params)}] and "
            f"indices[shape={show(indices)}], but got {batch_dims}."
        )
    depth = indices[-1]
    if not isinstance(depth, int) or batch_dims + depth > len(params):
        raise InvalidArgumentError(
            f"The last dimension of indices[shape={show(indices)}] holds the coordinates, so it must be at "
            f"most {len(params) - batch_dims}, the rank of params[shape={show(params)}] less batch_dims."
        )
    bounds = Bounds("gather", params[batch_dims : batch_dims + depth], params)
    return _checked(Gather(batch_dims, batch_dims, bounds), params, indices)


def _read_slots(unique: bool, params: jax.Array, index: jax.Array) -> jax.Array:
    if index.shape[-1] == 0:
        return jnp.broadcast_to(widen(params), index.shape[:-1] + params.shape).astype(params.dtype)
    return lookup(*slots.fold(params, index), unique=unique)


@kernel(Gather.result)
def _gather(plan: Gather, params: jax.Array, indices: jax.Array) -> jax.Array:
    read: Callable[..., jax.Array] = functools.partial(_read_slots, plan.unique)
    for dim in reversed(range(plan.axis)):
        read = jax.vmap(read, (0, 0 if dim < plan.batch_dims else None))
    return read(params, indices if plan.nd else lax.expand_dims(indices, [indices.ndim]))


@staged
def _from_array(options: tuple[Gather, str], params: Any, indices: Any) -> Any:
    plan, policy = options
    indices = enforce(policy, plan.bounds, indices)
    if kind_of(params.dtype) == "string":
        return strings.gather(params, indices if plan.nd else indices[..., None], plan.batch_dims, plan.axis)
    return _gather(plan, params, indices)


def read_params(params: ArrayLike, argument: str = "params") -> Any:
    """Converts the table to gather from, unless it is `Stored`."""
    return params if isinstance(params, Stored) else as_array(params, argument)


def run(options: tuple[Gather, str], params: Any, indices: Any) -> Any:
    """Runs a plan under a bad-index policy."""
    return (
        params._gather(options, indices)
        if isinstance(params, Stored)
        else _from_array(options, params, indices)
    )


def read_fill(policy: str, fill_value: ArrayLike | None, dtype: Any) -> tuple[str, Array | None]:
    """Reads `bad_indices_policy` and `fill_value`. Whoever gives a fill expects bad indices."""
    policy = as_policy(policy)
    if fill_value is None:
        return policy, None
    return "IGNORE" if policy == "DEFAULT" else policy, as_scalar(fill_value, "fill_value", dtype)


def _fill_with(xp: Any, plan: Gather, rows: Any, indices: Any, fill: Any) -> Any:
    sizes = plan.bounds.sizes
    index = indices if plan.nd else indices[..., None]
    good = slots.in_range(slots.narrow(jnp.asarray(index), sizes), sizes)
    tail = rows.ndim - plan.axis - (good.ndim - plan.batch_dims)
    spread = (*range(plan.batch_dims, plan.axis), *range(rows.ndim - tail, rows.ndim))
    return xp.where(xp.broadcast_to(xp.expand_dims(good, spread), rows.shape), rows, fill)


@kernel(lambda plan, rows, *_: rows)
def _fill(plan: Gather, rows: jax.Array, indices: jax.Array, fill: jax.Array) -> jax.Array:
    return _fill_with(jnp, plan, rows, indices, fill)


def filled(plan: Gather, rows: Any, indices: Array, fill: Array | None) -> Any:
    """Puts `fill`, if there is one, where the gathered `rows` come from bad indices."""
    if fill is None:
        return rows
    indices = enforce("IGNORE", plan.bounds, indices)
    if kind_of(rows.dtype) == "string":
        return _fill_with(np, plan, rows, indices, fill)
    return _fill(plan, rows, indices, fill)


def _promised_unique(plan: Gather, indices: Array) -> Gather:
    """Checks the promise, if the indices are known. Bad ones may repeat."""
    if not is_traced(indices) and indices.size:
        rows = np.sort(to_host(indices).reshape(math.prod(indices.shape[: plan.batch_dims]), -1))
        twice = (rows[:, 1:] == rows[:, :-1]) & (rows[:, 1:] >= 0) & (rows[:, 1:] < plan.bounds.sizes[0])
        if twice.any():
            raise InvalidArgumentError(
                f"unique_indices is True, but indices holds {rows[:, 1:][twice][0]} twice, so part of the "
                "gradient would be lost. Leave the argument out."
            )
    return plan._replace(unique=True)


@op
def gather(
    params: ArrayLike,
    indices: ArrayLike,
    validate_indices: bool | None = None,
    axis: int | None = None,
    batch_dims: int = 0,
    name: str | None = None,
    *,
    fill_value: ArrayLike | None = None,
    bad_indices_policy: str = "",
    unique_indices: bool = False,
) -> jax.Array:
    """Reads slices of `params` along one axis. A dropped index reads 0.

    Args:
        params: The array to read.
        indices: Integers of any shape, which takes the place of `axis` in the result.
        validate_indices: Has no effect.
        axis: The axis to index; by default the first after the batch dimensions.
        batch_dims: How many leading dimensions `params` and `indices` share.
        name: A named scope for profiles.
        fill_value: What a bad index reads. With it, bad indices are no error unless the policy is "ERROR".
        bad_indices_policy: As in `scatter_nd`.
        unique_indices: A promise that no good index repeats within a batch, so that the gradient needs no
            sum. Known indices are checked.

    Returns:
        An array of shape `params.shape[:axis] + indices.shape[batch_dims:] + params.shape[axis + 1:]`.

    Raises:
        InvalidArgumentError: If the axes or the batch dimensions do not fit, or a known index is out of
            range.

    Examples:
        >>> import xlaops
        >>> xlaops.gather([[1, 2, 3], [4, 5, 6]], [2, 0], axis=1).tolist()
        [[3, 1], [6, 4]]
    """
    params, indices = read_params(params), read_indices(indices, "indices")
    axis = None if axis is None else as_int(axis, "axis")
    plan = axis_plan(
        params.shape, indices.shape, axis, 0 if batch_dims is None else as_int(batch_dims, "batch_dims")
    )
    if as_flag(unique_indices, "unique_indices"):
        plan = _promised_unique(plan, indices)
    policy, fill = read_fill(bad_indices_policy, fill_value, params.dtype)
    return filled(plan, run((plan, policy), params, indices), indices, fill)


@op
def gather_nd(
    params: ArrayLike,
    indices: ArrayLike,
    batch_dims: int = 0,
    name: str | None = None,
    bad_indices_policy: str = "",
    *,
    fill_value: ArrayLike | None = None,
) -> jax.Array:
    """Reads the slices of `params` that index tuples name. A dropped index reads 0.

    Args:
        params: The array to read.
        indices: Integers of shape `[..., K]`. With K = 0 each tuple reads all of `params`.
        batch_dims: How many leading dimensions `params` and `indices` share.
        name: A named scope for profiles.
        bad_indices_policy: As in `scatter_nd`.
        fill_value: As in `gather`.

    Returns:
        An array of shape `indices.shape[:-1] + params.shape[batch_dims + K:]`.

    Raises:
        InvalidArgumentError: If shapes or dtypes do not fit, or a known index is out of range.

    Examples:
        >>> import xlaops
        >>> xlaops.gather_nd([[1, 2, 3], [4, 5, 6]], [[1, 2], [0, 0]]).tolist()
        [6, 1]
    """
    params, indices = read_params(params), read_indices(indices, "indices")
    plan = _tuple_plan(params.shape, indices.shape, as_int(batch_dims, "batch_dims"))
    policy, fill = read_fill(bad_indices_policy, fill_value, params.dtype)
    return filled(plan, run((plan, policy), params, indices), indices, fill)
