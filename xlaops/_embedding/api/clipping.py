"""Clipping a tree of dense and sparse gradients by their joint norm."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from xlaops._core.arrays import (
    ArrayLike,
    PyTree,
    as_array,
    as_scalar,
    is_traced,
    is_variable,
    require_kind,
    widen,
)
from xlaops._core.errors import InvalidArgumentError
from xlaops._core.ops import op
from xlaops._indexing.product.scaled import Scaled, times_power_of_two
from xlaops._runtime.variables.indexed_slices import IndexedSlices
from xlaops._xla.fusion import fence


def _together(reduce: Any, numbers: list[jax.Array], dtype: Any) -> jax.Array:
    """Without the fence, XLA would fuse the work on all leaves into the loop of each."""
    return fence(reduce(jnp.stack([jnp.zeros((), dtype), *numbers])))


@functools.partial(jax.jit, static_argnums=0)
def _norm(dtype: Any, arrays: list[jax.Array]) -> jax.Array:
    """Scales by a power of two first, since the squares of a gradient that has exploded would overflow."""
    sizes = [jnp.abs(widen(x)).astype(dtype) for x in arrays]
    peak = _together(jnp.max, [x.max(initial=0) for x in sizes], dtype)
    most = -jnp.finfo(dtype).minexp
    scale = fence(times_power_of_two(jnp.ones((), dtype), -jnp.clip(Scaled.of(peak).exponent, -most, most)))
    squares = _together(jnp.sum, [((x * scale) ** 2).sum() for x in sizes], dtype)
    return jnp.sqrt(squares) / scale


@jax.jit
def _scaled(arrays: list[jax.Array], limit: jax.Array, norm: jax.Array) -> list[jax.Array]:
    over = norm > limit
    scale = fence(jnp.where(over, limit / jnp.where(over, norm, 1), 1) + (norm - norm))
    return [(widen(x) * scale.astype(widen(x).dtype)).astype(x.dtype) for x in arrays]


def _read_limit(value: Any, argument: str, dtype: Any) -> Any:
    limit = as_scalar(value, argument, dtype)
    if not is_traced(limit) and limit < 0:
        raise InvalidArgumentError(f"{argument} must not be negative, but got {value!r}.")
    return limit


@op
def clip_by_global_norm(
    t_list: PyTree, clip_norm: ArrayLike, use_norm: ArrayLike | None = None, name: str | None = None
) -> tuple[PyTree, jax.Array]:
    """Scales gradients down together, so that their joint L2 norm is at most `clip_norm`.

    An `IndexedSlices` counts as the array that it stands for: duplicates are summed, and padding is left out.

    Args:
        t_list: A list, or any tree, of arrays, `IndexedSlices` and None.
        clip_norm: The largest norm to allow.
        use_norm: The norm, if it is known already.
        name: A named scope for profiles.

    Returns:
        The clipped tree, and the norm before clipping, in float32 or wider. If the norm is not finite, every
        value is NaN.

    Raises:
        InvalidArgumentError: If a gradient holds no floats, or `clip_norm` is negative.

    Examples:
        >>> import xlaops
        >>> (rows,), norm = xlaops.clip_by_global_norm([xlaops.IndexedSlices([[3.0, 4.0]], [900])], 2.5)
        >>> rows.values.tolist(), norm.tolist()
        ([[1.5, 2.0]], 5.0)
    """
    structure: Any
    leaves, structure = jax.tree.flatten_with_path(
        t_list, lambda node: isinstance(node, IndexedSlices) or is_variable(node)
    )
    arrays, sparse = [], [leaf if isinstance(leaf, IndexedSlices) else None for _, leaf in leaves]
    for (path, leaf), rows in zip(leaves, sparse, strict=True):
        argument = f"t_list{jax.tree_util.keystr(path)}"
        arrays.append(as_array(leaf if rows is None else rows.values, argument))
        require_kind(arrays[-1].dtype, argument, ("float", "complex"))
    dtype = np.float64 if any(x.dtype in (np.float64, np.complex128) for x in arrays) else np.float32
    limit, pairs = _read_limit(clip_norm, "clip_norm", dtype), list(zip(arrays, sparse, strict=True))
    if use_norm is None:
        norm = _norm(dtype, [x if rows is None else rows._merged_wide().values for x, rows in pairs])
    else:
        norm = jnp.asarray(_read_limit(use_norm, "use_norm", dtype))
    clipped = zip(_scaled(arrays, limit, norm), sparse, strict=True)
    return structure.unflatten([x if rows is None else rows._with_values(x) for x, rows in clipped]), norm
