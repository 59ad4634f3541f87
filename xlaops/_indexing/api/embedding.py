"""Embedding lookups, in one table or in a table held in parts."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from xlaops._core.arguments import as_flag
from xlaops._core.arrays import Array, ArrayLike, Stored, as_array, is_traced, kind_of, require_kind, widen
from xlaops._core.errors import InvalidArgumentError
from xlaops._core.limits import Shape, show
from xlaops._core.ops import kernel, op, staged
from xlaops._indexing import slots
from xlaops._indexing.add.lookup import lookup
from xlaops._indexing.api import gather
from xlaops._indexing.checks.bounds import enforce, read_indices
from xlaops._indexing.product.scaled import Scaled, times_power_of_two


def _is_in_parts(params: ArrayLike) -> bool:
    """A list of arrays or Variables holds parts. So does a tuple of matrices; of vectors, it holds rows."""
    if not isinstance(params, list | tuple) or not params:
        return False
    least = 1 if isinstance(params, list) else 2
    return all(len(getattr(part, "shape", ())) >= least for part in params)


def read_parts(params: Any, argument: str = "params") -> list[Any]:
    """Returns the parts of a table. One that is whole may be `Stored`."""
    if not _is_in_parts(params):
        return [gather.read_params(params, argument)]
    first = as_array(params[0], f"{argument}[0]")
    parts = [
        first,
        *(as_array(part, f"{argument}[{i}]", first.dtype) for i, part in enumerate(params[1:], 1)),
    ]
    if any(part.shape[1:] != first.shape[1:] for part in parts):
        raise InvalidArgumentError(
            f"The parts of {argument} may differ only in their first dimension, but have shapes "
            f"{', '.join(show(part.shape) for part in parts)}."
        )
    return [np.concatenate(parts)] if kind_of(first.dtype) == "string" else parts


@kernel(lambda plan, ids, first, *rest: ids + first[1:])
def _lookup_in_parts(plan: gather.Gather, ids: jax.Array, *parts: jax.Array) -> jax.Array:
    index = slots.narrow(ids, plan.bounds.sizes)[..., None]
    index = slots.drop_unless(slots.in_range(index, plan.bounds.sizes), index)
    rows = lookup(parts[0], index)
    for earlier, part in itertools.pairwise(parts):
        index -= earlier.shape[0]
        rows = lax.select(slots.like(index[..., 0] >= 0, rows), lookup(part, index), rows)
    return rows


@staged
def _run_in_parts(options: tuple[gather.Gather, str], ids: Array, *parts: Array) -> jax.Array:
    plan, policy = options
    return _lookup_in_parts(plan, enforce(policy, plan.bounds, ids), *parts)


@kernel(lambda id_rank, rows, max_norm: rows)
def clip_norms(id_rank: int, rows: jax.Array, max_norm: jax.Array) -> jax.Array:
    """Scales down the rows whose L2 norm is above `max_norm`."""
    wide, axes = widen(rows), tuple(range(id_rank, rows.ndim))
    # Squares of the values themselves could leave the range of the dtype. A power of two changes no digit.
    peak = jnp.max(jnp.where(jnp.isfinite(wide), jnp.abs(wide), 0), axes, keepdims=True, initial=0)
    exponent = Scaled.of(lax.stop_gradient(peak)).exponent
    small = times_power_of_two(wide, -exponent)
    squares = jnp.sum(small * small, axes, keepdims=True)
    over = jnp.sqrt(lax.stop_gradient(squares)) > times_power_of_two(max_norm, -exponent)
    clipped = small * (jnp.where(over, max_norm, 0) / jnp.sqrt(jnp.where(over, squares, 1)))
    return jnp.where(over, clipped, wide).astype(rows.dtype)


def read_max_norm(max_norm: Any, dtype: Any) -> Array:
    """Reads `max_norm` for a table of `dtype`."""
    require_kind(dtype, "With max_norm, params", ("float",))
    limit = as_array(max_norm, "max_norm", np.float64 if dtype == np.float64 else np.float32)
    if limit.ndim or not (is_traced(limit) or limit >= 0):
        raise InvalidArgumentError(f"max_norm must be one number, at least 0, but got {max_norm!r}.")
    return limit


def shape_of(parts: Sequence[Any]) -> Shape:
    """Returns the shape of the whole table."""
    return parts[0].shape if len(parts) == 1 else (sum(p.shape[0] for p in parts), *parts[0].shape[1:])


def read_sparse_gradient(value: Any, parts: Sequence[Any], argument: str = "params") -> bool:
    """Reads `sparse_gradient` for a table."""
    if (sparse := as_flag(value, "sparse_gradient")) and not isinstance(parts[0], Stored):
        raise InvalidArgumentError(
            f"With sparse_gradient=True, {argument} must be one xlaops.Variable, but got an array or a list. "
            "JAX gives an array a dense gradient; leave the argument out."
        )
    return sparse


def rows_of(parts: Sequence[Any], ids: Array, policy: str, sparse_gradient: bool) -> jax.Array:
    """Reads rows from the parts."""
    options = gather.axis_plan(shape_of(parts), ids.shape, 0, 0, "ids"), policy
    if sparse_gradient:
        return parts[0]._rows_with_sparse_gradient(options, ids)
    return gather.run(options, parts[0], ids) if len(parts) == 1 else _run_in_parts(options, ids, *parts)


@op
def embedding_lookup(
    params: ArrayLike,
    ids: ArrayLike,
    max_norm: float | None = None,
    name: str | None = None,
    *,
    fill_value: ArrayLike | None = None,
    sparse_gradient: bool = False,
    bad_indices_policy: str = "",
) -> jax.Array:
    """Reads rows of an embedding table.

    Args:
        params: The table, or a list of arrays or Variables that hold consecutive ranges of its rows. A
            nested list of numbers is one table.
        ids: Row numbers, of any shape.
        max_norm: Rows with a larger L2 norm are scaled down to it.
        name: A named scope for profiles.
        fill_value: As in `xlaops.gather`.
        sparse_gradient: Whether `state.value_and_grad` gives a Variable's gradient as `IndexedSlices`.
        bad_indices_policy: As in `xlaops.scatter_nd`.

    Returns:
        An array of shape `ids.shape + params.shape[1:]`.

    Raises:
        InvalidArgumentError: If shapes or dtypes do not fit, or a known index is out of range.

    Examples:
        >>> import numpy as np, xlaops
        >>> table = np.array([[6.0, 8.0], [1.0, 0.0]])
        >>> xlaops.nn.embedding_lookup(table, [1, 0], max_norm=5.0).tolist()
        [[1.0, 0.0], [3.0, 4.0]]
    """
    parts, ids = read_parts(params), read_indices(ids, "ids")
    plan = gather.axis_plan(shape_of(parts), ids.shape, 0, 0, "ids")
    policy, fill = gather.read_fill(bad_indices_policy, fill_value, parts[0].dtype)
    limit = None if max_norm is None else read_max_norm(max_norm, parts[0].dtype)
    rows = rows_of(parts, ids, policy, read_sparse_gradient(sparse_gradient, parts))
    return gather.filled(plan, rows if limit is None else clip_norms(ids.ndim, rows, limit), ids, fill)
