"""Segment ops over ids in any order and of any rank."""

from typing import Any

import numpy as np

from xlaops.reference import _reductions
from xlaops.reference._base import Result, as_indices, is_float, reference_family, reference_op
from xlaops.reference._segment import reduce_segments, split

_OF_EMPTY = {"prod": 1, "logsumexp": -np.inf}


def _finite_range(data: Any) -> tuple[Any, Any]:
    dtype = np.asarray(data).dtype
    if not is_float(dtype):
        return np.iinfo(dtype).min, np.iinfo(dtype).max
    largest = float(np.nextafter(np.array(np.inf, dtype), np.array(0, dtype)))  # np.finfo lacks bfloat16.
    return -largest, largest


@reference_family("unsorted_segment_{}")
def _unsorted(
    how: str,
    data: Any,
    segment_ids: Any,
    num_segments: int,
    name: str | None = None,
    *,
    fill_value: Any = None,
    bad_indices_policy: str = "",
) -> Result:
    """Stands for `xlaops.math.{name}`.

    Examples:
        >>> from xlaops import reference
        >>> reference.{name}([1.0, 4.0, 5.0, 1.0, 5.0], [0, 1, 0, 0, 0], 2).round(2).tolist()
        {0}
    """
    data = np.asarray(data)
    if how == "mean" and data.dtype.kind in "iu":
        data = data.astype(np.promote_types(data.dtype, np.float32))
    empty = _finite_range(data)[how == "min"] if how in ("min", "max") else _OF_EMPTY.get(how, 0)
    return reduce_segments(
        _reductions.NAMED[how], empty, data, segment_ids, num_segments, fill_value, bad_indices_policy
    )


unsorted_segment_sum = _unsorted("sum", [12.0, 4.0])
unsorted_segment_mean = _unsorted("mean", [3.0, 4.0])
unsorted_segment_sqrt_n = _unsorted("sqrt_n", [6.0, 4.0])
unsorted_segment_prod = _unsorted("prod", [25.0, 4.0])
unsorted_segment_min = _unsorted("min", [1.0, 4.0])
unsorted_segment_max = _unsorted("max", [5.0, 4.0])
unsorted_segment_variance = _unsorted("variance", [4.0, 0.0])
unsorted_segment_std = _unsorted("std", [2.0, 0.0])
unsorted_segment_logsumexp = _unsorted("logsumexp", [5.71, 4.0])


@reference_family("unsorted_segment_{}")
def _found(
    how: str,
    data: Any,
    segment_ids: Any,
    num_segments: int,
    name: str | None = None,
    *,
    bad_indices_policy: str = "",
) -> Result:
    """Finds the first {0} row of each segment, or its first NaN; -1 if it is empty.

    Examples:
        >>> from xlaops import reference
        >>> reference.{name}([4, 9, 9, 2], [0, 0, 0, 1], 3).tolist()
        {1}
    """
    data = np.asarray(data)
    rows, members = split(data, segment_ids, num_segments, bad_indices_policy)
    result = np.full((int(num_segments), *rows.shape[1:]), -1)
    for segment, own in members.items():
        result[segment] = np.array(own)[getattr(np, how)(rows[own], axis=0)]
    return result, lambda cotangent: (np.zeros_like(data),)


unsorted_segment_argmax = _found("argmax", "greatest", [1, 3, -1])
unsorted_segment_argmin = _found("argmin", "least", [0, 3, -1])


@reference_op
def unsorted_segment_softmax(
    data: Any, segment_ids: Any, num_segments: int, name: str | None = None, *, bad_indices_policy: str = ""
) -> Result:
    """Takes a softmax within each segment. Dropped rows, and segments of nothing but -inf, give 0.

    Examples:
        >>> from xlaops import reference
        >>> reference.unsorted_segment_softmax([1.0, 7.0, 1.0, 3.0], [0, 1, 0, -1], 2).tolist()
        [0.5, 1.0, 0.5, 0.0]
    """
    data = np.asarray(data)
    rows, members = split(data, segment_ids, num_segments, bad_indices_policy)
    weights = np.zeros_like(rows)
    for own in members.values():
        peak = rows[own].max(axis=0)
        powers = np.exp(rows[own] - peak)
        weights[own] = np.where(peak == -np.inf, 0, powers / powers.sum(axis=0))

    def backward(cotangent: np.ndarray) -> tuple[np.ndarray]:
        d_weights, d_rows = cotangent.reshape(rows.shape), np.zeros_like(rows)
        for own in members.values():
            d_rows[own] = weights[own] * (d_weights[own] - (weights[own] * d_weights[own]).sum(axis=0))
        return (d_rows.reshape(data.shape).astype(data.dtype),)

    return weights.reshape(data.shape).astype(data.dtype), backward


@reference_op
def unsorted_segment_rank(
    segment_ids: Any, num_segments: int, name: str | None = None, *, bad_indices_policy: str = ""
) -> Result:
    """Numbers the rows of each segment; a dropped row gets -1.

    Examples:
        >>> from xlaops import reference
        >>> reference.unsorted_segment_rank([1, 0, 1, -1], 2).tolist()
        [0, 0, 1, -1]
    """
    ids = as_indices(segment_ids)
    ranks = np.full(ids.size, -1)
    for own in split(ids, ids, num_segments, bad_indices_policy)[1].values():
        ranks[own] = range(len(own))
    return ranks.reshape(ids.shape), lambda cotangent: ()
