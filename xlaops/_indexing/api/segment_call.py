"""Reading the arguments of a segment op, and running it."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from xlaops._core.arguments import as_size
from xlaops._core.arrays import (
    Array,
    ArrayLike,
    as_array,
    as_scalar,
    is_traced,
    require_kind,
    to_host,
)
from xlaops._core.errors import InvalidArgumentError
from xlaops._core.limits import Shape, Size, check_result_size, index_dtype, show
from xlaops._core.meshes import Dim
from xlaops._core.ops import kernel, staged
from xlaops._indexing import reductions, slots, statistics
from xlaops._indexing.checks.bounds import Bounds, as_policy, enforce, read_indices
from xlaops._indexing.empty_segments import filled_best
from xlaops._indexing.meanings import REDUCTIONS, unsorted_dtype
from xlaops._indexing.softmax import segment_softmax

_KERNELS: dict[str, Any] = {
    "sum": reductions.total,
    "prod": reductions.product,
    "mean": reductions.mean,
    "sqrt_n": reductions.sqrt_n,
    "min": functools.partial(filled_best, "min"),
    "max": functools.partial(filled_best, "max"),
    "argmin": functools.partial(reductions.arg_best, "min"),
    "argmax": functools.partial(reductions.arg_best, "max"),
    "softmax": segment_softmax,
    "logsumexp": statistics.logsumexp,
    "variance": statistics.variance,
    "std": statistics.deviation,
}


class _SegmentReduction(NamedTuple):
    how: str
    bounds: Bounds
    policy: str


@functools.lru_cache(maxsize=1024)
def _bounds(data: Shape, ids: Shape, size: Size, is_sorted: bool) -> Bounds:
    if is_sorted and len(ids) != 1:
        raise InvalidArgumentError(
            f"segment_ids must be 1-D, but has shape {show(ids)}. The unsorted_segment ops take any rank."
        )
    if data[: len(ids)] != ids:
        raise InvalidArgumentError(
            f"The shape of data, {show(data)}, must start with the shape of segment_ids, {show(ids)}: there "
            "is one id for each row."
        )
    check_result_size((size, *data[len(ids) :]))
    index_dtype(size, math.prod(ids))
    return Bounds("sorted" if is_sorted else "segment", (size,), name="segment_ids")


def _result_dims(plan: _SegmentReduction, data: list[Dim], ids: list[Dim], *fill: list[Dim]) -> list[Dim]:
    return data if plan.how == "softmax" else [Dim(plan.bounds.sizes[0]), *data[len(ids) :]]


@kernel(_result_dims)
def _segment(plan: _SegmentReduction, data: jax.Array, ids: jax.Array, *fill: jax.Array) -> jax.Array:
    (size,), reduce = plan.bounds.sizes, _KERNELS[plan.how]
    index = slots.narrow(ids, (size,))[..., None]
    if plan.how in ("min", "max"):
        zero = [jnp.zeros((), data.dtype)] if plan.bounds.style == "sorted" else []
        return reduce(size, index, data, *(fill or zero))
    result = reduce(size, index, data.astype(_result_dtype(plan, data.dtype)))
    return reductions.fill_empty(result, index, *fill) if fill else result


def _result_dtype(plan: _SegmentReduction, dtype: Any) -> Any:
    return unsorted_dtype(plan.how, dtype) if plan.bounds.style == "segment" else dtype


@staged
def _run(plan: _SegmentReduction, data: Array, ids: Array, *fill: Array) -> jax.Array:
    return _segment(plan, data, enforce(plan.policy, plan.bounds, ids), *fill)


@kernel(lambda plan, ids: ids)
def _ranks(size: Size, ids: jax.Array) -> jax.Array:
    return statistics.ranks(size, slots.narrow(ids, (size,))[..., None])


@staged
def _run_ranks(options: tuple[str, Bounds], ids: Array) -> jax.Array:
    return _ranks(options[1].sizes[0], enforce(*options, ids))


def rank_rows(segment_ids: ArrayLike, num_segments: Any, policy: str) -> jax.Array:
    """Runs `unsorted_segment_rank`."""
    ids = read_indices(segment_ids, "segment_ids")
    bounds = _bounds(ids.shape, ids.shape, as_size(num_segments, "num_segments"), False)
    return _run_ranks((as_policy(policy), bounds), ids)


def last_id_plus_one(ids: Array) -> int:
    """Returns the length that sorted ids imply."""
    if is_traced(ids):
        raise InvalidArgumentError(
            "The result's length is the last id + 1, which is unknown when segment_ids is traced. Pass "
            "num_segments."
        )
    return max(int(to_host(ids).ravel()[-1]) + 1, 0) if ids.size else 0


def reduce_segments(
    how: str,
    data: ArrayLike,
    segment_ids: ArrayLike,
    num_segments: Any,
    policy: str,
    fill_value: Any = None,
    *,
    is_sorted: bool = False,
) -> jax.Array:
    """Runs the reduction `how` for a public op."""
    data, ids = as_array(data, "data"), read_indices(segment_ids, "segment_ids")
    reduction = REDUCTIONS.get(how.removeprefix("arg"))
    require_kind(data.dtype, "data", reduction.kinds if reduction else ("float",))
    if is_sorted and num_segments is None:
        num_segments = last_id_plus_one(ids)
    bounds = _bounds(data.shape, ids.shape, as_size(num_segments, "num_segments"), is_sorted)
    plan = _SegmentReduction(how, bounds, as_policy(policy))
    if fill_value is None:
        return _run(plan, data, ids)
    return _run(plan, data, ids, as_scalar(fill_value, "fill_value", _result_dtype(plan, data.dtype)))
