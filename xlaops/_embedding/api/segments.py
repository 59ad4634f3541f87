"""The public ops that gather rows and reduce them into sorted segments."""

import jax

from xlaops._core.arguments import as_size
from xlaops._core.arrays import ArrayLike
from xlaops._core.errors import InvalidArgumentError
from xlaops._core.limits import show
from xlaops._core.ops import op_family
from xlaops._embedding.api.table import BagSource
from xlaops._embedding.bags import Bagging
from xlaops._graph.arguments import read_weights
from xlaops._indexing.api.segment_call import last_id_plus_one
from xlaops._indexing.checks.bounds import Bounds, read_indices


@op_family("segment_{}")
def _segments(
    how: str,
    data: ArrayLike,
    indices: ArrayLike,
    segment_ids: ArrayLike,
    num_segments: int | None = None,
    name: str | None = None,
    sparse_gradient: bool = False,
    *,
    weights: ArrayLike | None = None,
    bad_indices_policy: str = "",
) -> jax.Array:
    """Takes the {0} of `data[indices] * weights` in each segment, without storing those rows.

    An empty segment gives 0{1}.

    Args:
        data: The table: an array or a Variable.
        indices: The rows to read, 1-D.
        segment_ids: The segment of each index, not negative and not decreasing.
        num_segments: The result's length. By default the last id + 1; traced ids require it.
        name: A named scope for profiles.
        sparse_gradient: Whether `state.value_and_grad` gives a Variable's gradient as `IndexedSlices`.
        weights: A factor for each index.
        bad_indices_policy: As in `xlaops.scatter_nd`. A dropped index reads a row of zeros.

    Returns:
        An array of shape `[num_segments, *data.shape[1:]]`.

    Raises:
        InvalidArgumentError: If shapes or dtypes do not fit, or known ids are out of range or unsorted.

    Examples:
        >>> import xlaops
        >>> xlaops.sparse.{name}([1.0, 2.0, 5.0], [0, 2, 2, 2, 1], [0, 0, 0, 0, 2]).tolist()
        {2}
    """
    table = BagSource(data, "data", how, bad_indices_policy, sparse_gradient, in_parts=False)
    rows, ids = read_indices(indices, "indices"), read_indices(segment_ids, "segment_ids")
    if rows.ndim != 1 or ids.shape != rows.shape:
        raise InvalidArgumentError(
            f"indices and segment_ids must be 1-D and of one length, but have shapes {show(rows.shape)} and "
            f"{show(ids.shape)}. For a matrix of ids, use nn.embedding_bag."
        )
    size = as_size(last_id_plus_one(ids) if num_segments is None else num_segments, "num_segments")
    table.check_sizes(rows.shape, (size,))
    factors = [] if weights is None else [read_weights(weights, "weights", rows.shape, table.dtype)]
    rows = table.check(Bounds("row", table.shape[:1]), rows)
    ids = table.check(Bounds("sorted", (size,), name="segment_ids"), ids)
    return table.reduce(Bagging(how, (size,)), rows, ids, *factors)


segment_sum = _segments("sum", "sum", "", [16.0, 0.0, 2.0])
segment_mean = _segments("mean", "mean", ", and the divisor is the number of indices", [4.0, 0.0, 2.0])
segment_sqrt_n = _segments(
    "sqrt_n", "scaled sum", ", and the divisor is the root of the number of indices", [8.0, 0.0, 2.0]
)
segment_min = _segments("min", "minimum", "; ties share the gradient", [1.0, 0.0, 2.0])
segment_max = _segments("max", "maximum", "; ties share the gradient", [5.0, 0.0, 2.0])
