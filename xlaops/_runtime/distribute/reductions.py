"""Combining the values of all replicas from outside `run`. XLA derives the collectives from the shardings."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from xlaops._core.arrays import as_array
from xlaops._core.errors import InvalidArgumentError
from xlaops._runtime.distribute.values import PerReplica, as_axis, combined_slices, finish, joined, summable
from xlaops._runtime.variables.indexed_slices import IndexedSlices


def _everywhere(result: Any, sharding: Any) -> Any:
    return result if sharding is None else jax.lax.with_sharding_constraint(result, sharding)


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _reduce(value: PerReplica, how: str, axis: int | None, sharding: Any) -> jax.Array:
    stacked, count = value.stacked, value.count
    if how == "ONLY_FIRST_REPLICA":
        return _everywhere(stacked[0], sharding)
    counted = (np.arange(len(stacked)) < count).reshape(-1, *(1,) * (stacked.ndim - 1))
    wide = jnp.where(counted, summable(stacked), 0)
    axes = (0,) if axis is None else (0, axis + 1)
    terms = count if axis is None else count * stacked.shape[axis + 1]
    return _everywhere(finish(how, wide.sum(axes, wide.dtype), terms, stacked.dtype), sharding)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _reduce_slices(slices: IndexedSlices, how: str, sharding: Any) -> IndexedSlices:
    stacked = jax.tree.map(lambda x: x.stacked, slices, is_leaf=lambda x: isinstance(x, PerReplica))
    return _everywhere(combined_slices(how, stacked, slices.values.count), sharding)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _gather(value: PerReplica, axis: int, sharding: Any) -> jax.Array:
    return _everywhere(joined(_everywhere(value.stacked, sharding)[: value.count], axis), sharding)


def _as_per_replica(value: Any, how: str, replicas: int) -> PerReplica:
    if isinstance(value, PerReplica):
        return value
    if how == "SUM" and replicas > 1:
        raise InvalidArgumentError(
            f"SUM needs a value from each of the {replicas} replicas, but got a single "
            f"{type(value).__name__}, "
            "which could count once or on every replica. Pass a result of run() or map()."
        )
    return PerReplica(jnp.asarray(as_array(value, "value"))[None], 1)


def reduce(value: Any, how: str, axis: Any, replicas: int, sharding: Any) -> Any:
    """Reduces one array or `IndexedSlices` over the replicas, and over `axis` if that is given."""
    sparse = isinstance(value, IndexedSlices)
    if axis is not None and (sparse or how == "ONLY_FIRST_REPLICA"):
        raise InvalidArgumentError("axis applies only to a SUM or MEAN of arrays. Leave it out.")
    if sparse:
        leaves = [_as_per_replica(x, how, replicas) for x in (value.values, value.indices)]
        return _reduce_slices(IndexedSlices.tree_unflatten(value.dense_shape, leaves), how, sharding)
    value = _as_per_replica(value, how, replicas)
    return _reduce(value, how, None if axis is None else as_axis(axis, value.stacked.ndim - 1), sharding)


def gather(value: Any, axis: Any, replicas: int, sharding: Any) -> jax.Array:
    """Concatenates the replicas' arrays."""
    value = _as_per_replica(value, "", replicas)
    return _gather(value, as_axis(axis, value.stacked.ndim - 1), sharding)
