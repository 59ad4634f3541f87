"""Gathering rows into sorted segments."""

from typing import Any

import numpy as np

from xlaops.reference import _reductions
from xlaops.reference._bags import bags_of
from xlaops.reference._base import Result, as_indices, in_bounds, reference_family
from xlaops.reference._segment import sorted_count


@reference_family("sparse_segment_{}")
def _bags(
    how: str,
    data: Any,
    indices: Any,
    segment_ids: Any,
    num_segments: int | None = None,
    name: str | None = None,
    sparse_gradient: bool = False,
    *,
    weights: Any = None,
    bad_indices_policy: str = "",
) -> Result:
    """Stands for the op of `xlaops.sparse` whose name follows `sparse_`.

    Examples:
        >>> from xlaops import reference
        >>> reference.{name}([1.0, 5.0], [0, 1, 1, 1], [1, 1, 1, 1]).tolist()
        {0}
    """
    ids, policy = as_indices(segment_ids), bad_indices_policy
    count = sorted_count(ids, num_segments, policy)
    entries = as_indices(indices), np.where(in_bounds(ids, count, policy), ids, -1), weights
    return bags_of(_reductions.NAMED[how], np.asarray(data), entries, (count,), policy, by_weight=False)


sparse_segment_sum = _bags("sum", [0.0, 16.0])
sparse_segment_mean = _bags("mean", [0.0, 4.0])
sparse_segment_sqrt_n = _bags("sqrt_n", [0.0, 8.0])
sparse_segment_min = _bags("min", [0.0, 1.0])
sparse_segment_max = _bags("max", [0.0, 5.0])
