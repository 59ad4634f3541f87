"""The public segment ops for ids in any order."""

import jax

from xlaops._core.arrays import ArrayLike
from xlaops._core.ops import op, op_family
from xlaops._indexing.api.segment_call import rank_rows, reduce_segments


@op_family("unsorted_segment_{}")
def _reduction(
    how: str,
    data: ArrayLike,
    segment_ids: ArrayLike,
    num_segments: int,
    name: str | None = None,
    *,
    fill_value: ArrayLike | None = None,
    bad_indices_policy: str = "",
) -> jax.Array:
    """Takes the {0} of the rows that share an id.

    An empty segment gives {1}.

    Args:
        data: Rows to reduce; its shape starts with that of `segment_ids`.
        segment_ids: One id for each row. Rows with a negative id are dropped.
        num_segments: The result's length; it must not be traced.
        name: A named scope for profiles.
        fill_value: The result for an empty segment.
        bad_indices_policy: As in `xlaops.scatter_nd`, for ids that are too large.

    Returns:
        An array of shape `[num_segments, *data.shape[segment_ids.ndim:]]`.

    Raises:
        InvalidArgumentError: If shapes or dtypes do not fit, or a known id is too large.

    Examples:
        >>> import numpy as np, xlaops
        >>> result = xlaops.math.{name}([1.0, 4.0, 5.0, 1.0, 5.0], [0, 1, 0, 0, 0], 2)
        >>> np.float64(result).round(2).tolist()
        {2}
    """
    return reduce_segments(how, data, segment_ids, num_segments, bad_indices_policy, fill_value)


unsorted_segment_sum = _reduction("sum", "sum", "0", [12.0, 4.0])
unsorted_segment_mean = _reduction("mean", "mean", "0, and integers give floats", [3.0, 4.0])
unsorted_segment_sqrt_n = _reduction("sqrt_n", "sum, over the square root of their number,", "0", [6.0, 4.0])
unsorted_segment_prod = _reduction("prod", "product", "1. The gradient is exact with zeros", [25.0, 4.0])
unsorted_segment_min = _reduction("min", "minimum", "the highest finite value", [1.0, 4.0])
unsorted_segment_max = _reduction("max", "maximum", "the lowest finite value", [5.0, 4.0])
unsorted_segment_variance = _reduction("variance", "population variance", "0", [4.0, 0.0])
unsorted_segment_std = _reduction("std", "standard deviation", "0. A result of 0 has gradient 0", [2.0, 0.0])
unsorted_segment_logsumexp = _reduction("logsumexp", "log-sum-exp, with no overflow,", "-inf", [5.71, 4.0])


@op_family("unsorted_segment_{}")
def _positions(
    how: str,
    data: ArrayLike,
    segment_ids: ArrayLike,
    num_segments: int,
    name: str | None = None,
    *,
    bad_indices_policy: str = "",
) -> jax.Array:
    """Finds the row of each segment's first {0} or first NaN, counted over the flattened ids; else -1.

    The rest is as in `unsorted_segment_sum`, but the result holds integers.

    Examples:
        >>> import xlaops
        >>> xlaops.math.{name}([4, 9, 9, 2], [0, 0, 0, 1], 3).tolist()
        {1}
    """
    return reduce_segments(how, data, segment_ids, num_segments, bad_indices_policy)


unsorted_segment_argmin = _positions("argmin", "minimum", [0, 3, -1])
unsorted_segment_argmax = _positions("argmax", "maximum", [1, 3, -1])


@op
def unsorted_segment_softmax(
    data: ArrayLike,
    segment_ids: ArrayLike,
    num_segments: int,
    name: str | None = None,
    *,
    bad_indices_policy: str = "",
) -> jax.Array:
    """Normalises `data` within each segment. Dropped rows and segments of only -inf give 0.

    The rest is as in `unsorted_segment_sum`, but the result has the shape of `data`.

    Examples:
        >>> import xlaops
        >>> xlaops.math.unsorted_segment_softmax([7.0, 7.0, 1.0, 5.0], [0, 0, 1, -1], 2).tolist()
        [0.5, 0.5, 1.0, 0.0]
    """
    return reduce_segments("softmax", data, segment_ids, num_segments, bad_indices_policy)


@op
def unsorted_segment_rank(
    segment_ids: ArrayLike, num_segments: int, name: str | None = None, *, bad_indices_policy: str = ""
) -> jax.Array:
    """Gives each row its position among the rows of its segment, in input order; -1 if it is dropped.

    Args:
        segment_ids: One id for each row. Rows with a negative id are dropped.
        num_segments: The number of segments; it must not be traced.
        name: A named scope for profiles.
        bad_indices_policy: As in `xlaops.scatter_nd`.

    Returns:
        Integers with the shape of `segment_ids`.

    Raises:
        InvalidArgumentError: If shapes or dtypes do not fit, or a known id is too large.

    Examples:
        >>> import xlaops
        >>> xlaops.math.unsorted_segment_rank([1, 0, 1, -1, 1], 2).tolist()
        [0, 0, 1, -1, 2]
    """
    return rank_rows(segment_ids, num_segments, bad_indices_policy)
