"""The public embedding lookups that reduce each bag of ids to one row."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from xlaops._core.arguments import as_choice, as_flag, as_int
from xlaops._core.arrays import Array, ArrayLike, is_traced, require_kind, to_host
from xlaops._core.errors import InvalidArgumentError
from xlaops._core.limits import Shape, Size, index_dtype, is_static, show
from xlaops._core.ops import kernel, op
from xlaops._embedding.api.row_splits import bags_of_splits, in_use, read_splits
from xlaops._embedding.api.sparse_tensor import SparseLike, SparseTensor, is_bcoo, read_sparse
from xlaops._embedding.api.table import BagSource
from xlaops._embedding.bags import Bagging
from xlaops._graph.arguments import read_weights
from xlaops._indexing import slots, writes
from xlaops._indexing.checks.bounds import Bounds, read_indices

_COMBINERS = {"sum": "sum", "mean": "mean", "sqrtn": "sqrt_n", "max": "max"}


def _as_combiner(value: Any, *more: str) -> str:
    return _COMBINERS[as_choice(value, "combiner", ("sum", "mean", "sqrtn", *more))]


@kernel(lambda _, ids: ids)
def _bags_of_rows(_: None, ids: jax.Array) -> jax.Array:
    bags = math.prod(ids.shape[:-1])
    return jnp.where(ids >= 0, jnp.arange(bags, dtype=index_dtype(bags)).reshape(*ids.shape[:-1], 1), -1)


@op
def embedding_bag(
    params: ArrayLike,
    ids: ArrayLike,
    weights: ArrayLike | None = None,
    combiner: str = "sum",
    name: str | None = None,
    *,
    row_splits: ArrayLike | None = None,
    sparse_gradient: bool = False,
    bad_indices_policy: str = "",
) -> jax.Array:
    """Reads rows of an embedding table and reduces the last axis of `ids`, without storing those rows.

    Args:
        params: The table, as in `embedding_lookup`.
        ids: Row numbers, `[..., length]`. Negative ones are padding.
        weights: A factor for each id.
        combiner: "sum" or "max" of the weighted rows; "mean", which divides the sum by that of the weights;
            or "sqrtn", which divides it by their L2 norm.
        name: A named scope for profiles.
        row_splits: For flat `ids`: where each bag starts, and then where the last ends. Later ids are
            padding. Traced splits are checked only under the policy "ERROR".
        sparse_gradient: Whether `state.value_and_grad` gives a Variable's gradient as `IndexedSlices`.
        bad_indices_policy: As in `xlaops.scatter_nd`, for ids that are too large.

    Returns:
        A row for each bag: without splits, `[*ids.shape[:-1], *params.shape[1:]]`. An empty bag gives 0.

    Raises:
        InvalidArgumentError: If shapes or dtypes do not fit, or a known id is too large.

    Examples:
        >>> import xlaops
        >>> xlaops.nn.embedding_bag([1.0, 2.0, 5.0], [[0, 2], [1, -1], [-1, -1]], combiner="mean").tolist()
        [3.0, 2.0, 0.0]
    """
    how = _as_combiner(combiner, "max")
    table, ids = (
        BagSource(params, "params", how, bad_indices_policy, sparse_gradient),
        read_indices(ids, "ids"),
    )
    if not ids.ndim:
        raise InvalidArgumentError(
            "ids must be at least 1-D, with a bag along the last axis, but is a scalar."
        )
    splits = None if row_splits is None else read_splits(row_splits, ids, bad_indices_policy)
    plan = Bagging(how, ids.shape[:-1] if splits is None else (len(splits) - 1,), True, dense=splits is None)
    table.check_sizes(ids.shape, plan.bags)
    factors = [] if weights is None else [read_weights(weights, "weights", ids.shape, table.dtype)]
    ids = table.check(
        Bounds("segment", table.shape[:1], name="ids"), ids if splits is None else in_use(ids, splits)
    )
    bags = _bags_of_rows(None, ids) if splits is None else bags_of_splits(None, ids, splits)
    return table.reduce(plan, ids, bags, *factors)


@kernel(lambda plan, coordinates, *_: coordinates[:1])
def _bags_of_entries(plan: tuple[Shape, Shape], coordinates: jax.Array) -> jax.Array:
    shape, bags = plan
    index = slots.narrow(coordinates, (*shape, math.prod(bags)))
    flat = index[:, 0]
    for k in range(1, len(bags)):
        flat = flat * bags[k] + index[:, k]
    return jnp.where(slots.in_range(index, shape), flat, -1)


def _weights_of(sp_ids: SparseTensor, value: SparseLike, argument: str, dtype: Any) -> list[Array]:
    if value is None:
        return []
    weights = read_sparse(value, argument)
    fits = (weights.shape, weights.indices.shape) == (sp_ids.shape, sp_ids.indices.shape)
    known = not (is_traced(weights.indices) or is_traced(sp_ids.indices))
    if not fits or (known and not np.array_equal(to_host(weights.indices), to_host(sp_ids.indices))):
        raise InvalidArgumentError(
            f"{argument} must have the dense shape and the indices of the ids, in the same order, but has "
            f"{len(weights.values)} entries in {show(weights.shape)} for their {len(sp_ids.values)} in "
            f"{show(sp_ids.shape)}{', at other places' * fits}. Build both from one array of indices."
        )
    return [read_weights(weights.values, argument, sp_ids.values.shape, dtype)]


def _entries(
    table: BagSource, value: SparseLike, weights: SparseLike, names: tuple[str, str], *, safe: bool
) -> tuple[Shape, list[Array]]:
    """Returns the shape of the bags; and the checked ids, the bag of each and, if given, their weights."""
    sp_ids = read_sparse(value, names[0])
    require_kind(table.dtype, "The table", ("float",))
    table.check_sizes(sp_ids.values.shape, sp_ids.shape[: -1 if safe else 1])
    factors, shape = _weights_of(sp_ids, weights, names[1], table.dtype), sp_ids.shape
    bags, coordinates, ids = shape[: -1 if safe else 1], sp_ids.indices, read_indices(sp_ids.values, names[0])
    if not is_bcoo(value):
        coordinates = table.check(Bounds("scatter", shape, shape, f"{names[0]}.indices"), coordinates)
    ids = table.check(Bounds("segment" if safe else "row", table.shape[:1], name=f"{names[0]}.values"), ids)
    return bags, [ids, _bags_of_entries((shape, bags), coordinates), *factors]


@op
def embedding_lookup_sparse(
    params: ArrayLike,
    sp_ids: SparseLike,
    sp_weights: SparseLike,
    combiner: str | None = None,
    max_norm: float | None = None,
    name: str | None = None,
    allow_fast_lookup: bool = False,
    *,
    sparse_gradient: bool = False,
    bad_indices_policy: str = "",
) -> jax.Array:
    """Reads the rows of an embedding table that each row of `sp_ids` names, and combines them.

    Args:
        params: The table, as in `embedding_lookup`.
        sp_ids: Row numbers: a `SparseTensor`, a sparse or ragged tensor of TensorFlow, or a BCOO array.
        sp_weights: A factor for each id, with the same indices; or None.
        combiner: "mean" (the default), "sum" or "sqrtn", as in `embedding_bag`.
        max_norm: Rows with a larger L2 norm are scaled down to it first.
        name: A named scope for profiles.
        allow_fast_lookup: Has no effect.
        sparse_gradient: Whether `state.value_and_grad` gives a Variable's gradient as `IndexedSlices`.
        bad_indices_policy: As in `xlaops.scatter_nd`.

    Returns:
        An array of shape `[sp_ids.shape[0], *params.shape[1:]]`. A row with no id gives 0.

    Raises:
        InvalidArgumentError: If the sparse arguments are malformed or differ, or a known id is out of range.

    Examples:
        >>> import xlaops
        >>> ids = xlaops.SparseTensor([[0, 0], [0, 1], [2, 0]], [0, 2, 1], [3, 2])
        >>> xlaops.nn.embedding_lookup_sparse([1.0, 2.0, 5.0], ids, None).tolist()
        [3.0, 0.0, 2.0]
    """
    how = _as_combiner("mean" if combiner is None else combiner)
    as_flag(allow_fast_lookup, "allow_fast_lookup")
    table = BagSource(params, "params", how, bad_indices_policy, sparse_gradient, max_norm)
    bags, entries = _entries(table, sp_ids, sp_weights, ("sp_ids", "sp_weights"), safe=False)
    return table.reduce(Bagging(how, bags, by_weight=True), *entries)


@kernel(lambda *_: [])
def _pruned(
    plan: tuple[Bagging, Size, int | None], ids: jax.Array, bag: jax.Array, *weights: jax.Array
) -> Any:
    """Drops the invalid entries, and gives each empty bag an entry for the default id."""
    bagging, rows, default = plan
    keep = (ids >= 0) & (weights[0] > 0) if weights and bagging.how != "sum" else ids >= 0
    entries = [slots.narrow(ids, (rows,)), jnp.where(keep, bag, -1), *weights]
    if default is None:
        return entries
    empty = writes.count((bagging.size,), entries[1][:, None]) == 0
    more: Any = default, jnp.where(empty, jnp.arange(bagging.size, dtype=bag.dtype), -1), 1
    return [
        jnp.concatenate([x, jnp.full(bagging.size, y, x.dtype)]) for x, y in zip(entries, more, strict=False)
    ]


@op
def safe_embedding_lookup_sparse(
    embedding_weights: ArrayLike,
    sparse_ids: SparseLike,
    sparse_weights: SparseLike = None,
    combiner: str | None = "mean",
    default_id: int | None = None,
    max_norm: float | None = None,
    name: str | None = None,
    allow_fast_lookup: bool = False,
    *,
    sparse_gradient: bool = False,
    bad_indices_policy: str = "",
) -> jax.Array:
    """As `embedding_lookup_sparse`, but it combines along the last dimension and drops invalid entries.

    Those are negative ids and, unless the combiner is "sum", weights that are not positive.

    Args:
        embedding_weights: The table, as in `embedding_lookup`.
        sparse_ids: Row numbers, in any form that `embedding_lookup_sparse` takes.
        sparse_weights: A factor for each id, with the same indices.
        combiner: "mean", "sum" or "sqrtn", as in `embedding_bag`.
        default_id: The row that an empty bag reads. By default it gives 0.
        max_norm: Rows with a larger L2 norm are scaled down to it first.
        name: A named scope for profiles.
        allow_fast_lookup: Has no effect.
        sparse_gradient: Whether `state.value_and_grad` gives a Variable's gradient as `IndexedSlices`.
        bad_indices_policy: As in `xlaops.scatter_nd`, for ids that are too large.

    Returns:
        An array of shape `[*sparse_ids.shape[:-1], *embedding_weights.shape[1:]]`.

    Raises:
        InvalidArgumentError: If the sparse arguments are malformed or differ, or a known id is too large.

    Examples:
        >>> import xlaops
        >>> ids = xlaops.SparseTensor([[0, 0], [0, 1], [1, 0]], [0, 2, -1], [2, 2])
        >>> xlaops.nn.safe_embedding_lookup_sparse([1.0, 2.0, 5.0], ids, default_id=1).tolist()
        [3.0, 2.0]
    """
    how = _as_combiner("mean" if combiner is None else combiner)
    as_flag(allow_fast_lookup, "allow_fast_lookup")
    table = BagSource(
        embedding_weights, "embedding_weights", how, bad_indices_policy, sparse_gradient, max_norm
    )
    if default_id is not None:
        default_id, rows = as_int(default_id, "default_id"), table.shape[0]
        if default_id < 0 or (is_static(rows) and default_id >= rows):
            raise InvalidArgumentError(
                f"default_id = {default_id} is not in [0, {rows}). Pass None for zeros."
            )
    bags, entries = _entries(table, sparse_ids, sparse_weights, ("sparse_ids", "sparse_weights"), safe=True)
    plan = Bagging(how, bags, by_weight=True)
    return table.reduce(plan, *_pruned((plan, table.shape[0], default_id), *entries))
