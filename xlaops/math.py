"""Segment reductions."""

from xlaops._indexing.api.segment_sorted import (
    segment_max,
    segment_mean,
    segment_min,
    segment_prod,
    segment_sum,
)
from xlaops._indexing.api.segment_unsorted import (
    unsorted_segment_argmax,
    unsorted_segment_argmin,
    unsorted_segment_logsumexp,
    unsorted_segment_max,
    unsorted_segment_mean,
    unsorted_segment_min,
    unsorted_segment_prod,
    unsorted_segment_rank,
    unsorted_segment_softmax,
    unsorted_segment_sqrt_n,
    unsorted_segment_std,
    unsorted_segment_sum,
    unsorted_segment_variance,
)

__all__ = [
    "segment_max",
    "segment_mean",
    "segment_min",
    "segment_prod",
    "segment_sum",
    "unsorted_segment_argmax",
    "unsorted_segment_argmin",
    "unsorted_segment_logsumexp",
    "unsorted_segment_max",
    "unsorted_segment_mean",
    "unsorted_segment_min",
    "unsorted_segment_prod",
    "unsorted_segment_rank",
    "unsorted_segment_softmax",
    "unsorted_segment_sqrt_n",
    "unsorted_segment_std",
    "unsorted_segment_sum",
    "unsorted_segment_variance",
]
