"""Segment reductions over sorted ids: the rows of each segment are stacked, then reduced."""

from typing import Any

import numpy as np

from xlaops.reference import _reductions
from xlaops.reference._base import Result, as_indices, in_bounds, reference_family, widen


def split(
    data: np.ndarray, segment_ids: Any, count: int, policy: str
) -> tuple[np.ndarray, dict[int, list[int]]]:
    """Returns one row of data for each id, and the rows of each segment. Negative ids are left out."""
    ids = as_indices(segment_ids)
    if data.shape[: ids.ndim] != ids.shape:
        raise ValueError(f"The shape of segment_ids, {ids.shape}, must start that of data, {data.shape}.")
    rows = widen(data).reshape(ids.size, *data.shape[ids.ndim :])
    ids = ids.reshape(-1)
    kept = ids >= 0
    kept[kept] = in_bounds(ids[kept], count, policy)
    return rows, _reductions.group(ids.tolist(), kept)


def reduce_segments(
    reduction: _reductions.Reduction,
    empty: Any,
    data: Any,
    segment_ids: Any,
    count: int,
    fill_value: Any,
    policy: str,
) -> Result:
    """Reduces each segment; an empty one gets `fill_value`, or else `empty`."""
    data = np.asarray(data)
    rows, members = split(data, segment_ids, count, policy)
    result = np.full((int(count), *rows.shape[1:]), empty if fill_value is None else fill_value, rows.dtype)
    for segment, own in members.items():
        result[segment] = reduction.value(rows[own])

    def backward(cotangent: np.ndarray) -> tuple[np.ndarray]:
        d_rows = np.zeros_like(rows)
        for segment, own in members.items():
            d_rows[own] = reduction.gradient(rows[own], cotangent[segment])
        return (d_rows.reshape(data.shape).astype(data.dtype),)

    return result.astype(data.dtype), backward


def sorted_count(ids: np.ndarray, count: int | None, policy: str) -> int:
    """Checks that ids are sorted, and returns the number of segments."""
    if ids.ndim != 1 or ((policy or "").upper() != "IGNORE" and np.any(np.diff(ids, prepend=0) < 0)):
        raise ValueError(f"segment_ids must be a sorted vector with no negative id, but got {ids}.")
    if count is None:
        return max(int(ids[-1]) + 1, 0) if ids.size else 0
    return int(count)


@reference_family("segment_{}")
def _segments(
    how: str,
    data: Any,
    segment_ids: Any,
    name: str | None = None,
    *,
    num_segments: int | None = None,
    fill_value: Any = None,
    bad_indices_policy: str = "",
) -> Result:
    """Stands for `xlaops.math.{name}`.

    Examples:
        >>> from xlaops import reference
        >>> reference.{name}([3.0, 5.0, 4.0], [0, 0, 2]).tolist()
        {0}
    """
    ids, empty = as_indices(segment_ids), int(how == "prod")
    count = sorted_count(ids, num_segments, bad_indices_policy)
    return reduce_segments(_reductions.NAMED[how], empty, data, ids, count, fill_value, bad_indices_policy)


segment_sum = _segments("sum", [8.0, 0.0, 4.0])
segment_mean = _segments("mean", [4.0, 0.0, 4.0])
segment_prod = _segments("prod", [15.0, 1.0, 4.0])
segment_min = _segments("min", [3.0, 0.0, 4.0])
segment_max = _segments("max", [5.0, 0.0, 4.0])
