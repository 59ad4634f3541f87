"""The public segment ops for sorted ids."""

import jax

from xlaops._core.arrays import ArrayLike
from xlaops._core.ops import op_family
from xlaops._indexing.api.segment_call import reduce_segments


@op_family("segment_{}")
def _reduction(
    how: str,
    data: ArrayLike,
    segment_ids: ArrayLike,
    name: str | None = None,
    *,
    num_segments: int | None = None,
    fill_value: ArrayLike | None = None,
    bad_indices_policy: str = "",
) -> jax.Array:
    """Takes the {0} of the rows that share an id. An empty segment gives {1}.

    Args:
        data: Rows to reduce.
        segment_ids: One id for each row, not negative and not decreasing.
        name: A named scope for profiles.
        num_segments: The result's length. By default the last id + 1; traced ids require it.
        fill_value: The result for an empty segment.
        bad_indices_policy: As in `xlaops.scatter_nd`.

    Returns:
        An array of shape `[num_segments, *data.shape[1:]]`.

    Raises:
        InvalidArgumentError: If shapes or dtypes do not fit, or known ids are out of range or unsorted.

    Examples:
        >>> import xlaops
        >>> xlaops.math.{name}([3, 5, 4], [0, 0, 2]).tolist()
        {2}
    """
    return reduce_segments(
        how, data, segment_ids, num_segments, bad_indices_policy, fill_value, is_sorted=True
    )


segment_sum = _reduction("sum", "sum", "0", [8, 0, 4])
segment_mean = _reduction("mean", "mean", "0, and integers truncate toward zero", [4, 0, 4])
segment_prod = _reduction("prod", "product", "1", [15, 1, 4])
segment_min = _reduction("min", "minimum", "0; ties share the gradient", [3, 0, 4])
segment_max = _reduction("max", "maximum", "0; ties share the gradient", [5, 0, 4])
