"""Bags given as flat ids, and the places where each starts."""

import jax
import jax.numpy as jnp
import numpy as np

from xlaops._core.arrays import Array, ArrayLike, is_traced, to_host
from xlaops._core.errors import InvalidArgumentError
from xlaops._core.limits import show
from xlaops._core.meshes import replicated_if_explicit
from xlaops._core.ops import kernel
from xlaops._indexing import slots, writes
from xlaops._indexing.checks.bounds import Bounds, as_policy, enforce, read_indices, saturated

_EXPECTED = "start at 0, never decrease, and end within ids"


def read_splits(value: ArrayLike, ids: Array, policy: str) -> Array:
    """Reads `row_splits`, and checks them if they are known or the policy is "ERROR"."""
    splits = read_indices(value, "row_splits")
    if ids.ndim != 1 or splits.ndim != 1 or splits.shape[0] == 0:
        raise InvalidArgumentError(
            f"With row_splits, ids must be flat, and row_splits a vector with one entry more than there are "
            f"bags, but their shapes are {show(ids.shape)} and {show(splits.shape)}."
        )
    if is_traced(splits):
        if as_policy(policy) == "ERROR":
            own = slots.narrow(replicated_if_explicit(jnp.asarray(splits)), ids.shape)
            lengths = jnp.concatenate([-jnp.abs(own[:1]), jnp.diff(own), ids.shape[0] - own[-1:]])
            bounds = Bounds(
                "row", (ids.shape[0] + 1,), name="diff(row_splits)", cure=f"They must {_EXPECTED}."
            )
            enforce("ERROR", bounds, lengths)
        return splits
    known = to_host(splits)
    if len(
        wrong := np.flatnonzero(np.append(known[0] != 0, known[1:] < known[:-1]) | (known > ids.shape[0]))
    ):
        raise InvalidArgumentError(
            f"row_splits must {_EXPECTED}[shape={show(ids.shape)}], but row_splits[{wrong[0]}] is "
            f"{known[wrong[0]]}. From the lengths of bags, take the cumulative sum of [0, *lengths]."
        )
    return saturated(splits)


@kernel(lambda _, ids, splits: ids)
def _in_use(_: None, ids: jax.Array, splits: jax.Array) -> jax.Array:
    used = slots.positions_of(ids[:, None]) < slots.narrow(splits, ids.shape)[-1]
    return jnp.where(used, ids, 0)


def in_use(ids: Array, splits: Array) -> Array:
    """Clears what lies past the last split, which may be anything. Known ids stay known."""
    if is_traced(ids) or is_traced(splits):
        return _in_use(None, saturated(ids), splits)
    return np.where(np.arange(len(ids)) < int(to_host(splits)[-1]), to_host(ids), 0)


@kernel(lambda _, ids, splits: ids)
def bags_of_splits(_: None, ids: jax.Array, splits: jax.Array) -> jax.Array:
    """Numbers the bag of each id. Padding has a number that no bag has."""
    starts = slots.narrow(splits, ids.shape)
    counts = writes.put("add", jnp.zeros(ids.shape, starts.dtype), starts[:, None], jnp.ones_like(starts))
    return jnp.where(ids >= 0, jnp.cumsum(counts, dtype=starts.dtype) - 1, -1)
