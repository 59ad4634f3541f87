"""Keeping gathers and scatters away from the splits that XLA's partitioner gets wrong, up to JAX 0.12.2."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from xlaops._compat.versions import OLD_CPU_COMPILER
from xlaops._core.limits import is_static
from xlaops._core.meshes import is_sharded


def _mesh(*arrays: jax.Array) -> Any:
    return next((jax.typeof(x).sharding.mesh for x in arrays if is_sharded(x)), None)


def _constrained(x: jax.Array, mesh: Any, *spec: Any) -> jax.Array:
    return lax.with_sharding_constraint(x, jax.NamedSharding(mesh, jax.P(*spec)))


def _reassembled(index: jax.Array) -> jax.Array:
    """Copies the tuples through arrays without the last dimension, whose split the copy then lacks."""
    coordinates = (lax.broadcast_in_dim(x, index.shape, range(x.ndim)) for x in jnp.unstack(index, axis=-1))
    return lax.select_n(lax.broadcasted_iota("int32", index.shape, index.ndim - 1), *coordinates)


def whole_tuples(index: jax.Array, *beside: jax.Array) -> jax.Array:
    """Keeps the coordinates of each index on one device. Split, they give wrong values or fail to compile."""
    if index.shape[-1] <= 1:
        return index
    if (mesh := _mesh(index, *beside)) is None:  # `in_shardings` may have split them all the same.
        return _reassembled(index)
    return _constrained(index, mesh, *[jax.P.UNCONSTRAINED] * (index.ndim - 1), None)


def whole_along(x: jax.Array, *dims: int) -> jax.Array:
    """Keeps dimensions on one device. A gather along a split one may fail to compile on three mesh axes."""
    spec = (None if i in dims else jax.P.UNCONSTRAINED for i in range(x.ndim))
    return x if (mesh := _mesh(x)) is None else _constrained(x, mesh, *spec)


def batched_updates(x: jax.Array, *positions: int) -> jax.Array:
    """Before JAX 0.12, XLA may abort on a batched scatter that is also split along its `positions`."""
    return whole_along(x, *positions) if OLD_CPU_COMPILER else x


def evenly_split(updates: jax.Array, positions: int) -> jax.Array:
    """Keeps whole each of the first dimensions of a scatter's updates that might be split unevenly.

    Before JAX 0.12, `with_sharding_constraint` may ask for that, and XLA then scatters the zeros that it pads
    the shards with.
    """
    if not OLD_CPU_COMPILER or (mesh := _mesh(updates)) is None:
        return updates
    uneven = [i for i, size in enumerate(updates.shape[:positions]) if is_static(size) and size % mesh.size]
    return whole_along(updates, *uneven) if uneven else updates


def has_unequal_axes(*arrays: jax.Array) -> bool:
    """Tells whether the arrays may be split over mesh axes of different sizes."""
    mesh = _mesh(*arrays)
    return mesh is not None and len({mesh.shape[axis] for axis in mesh.auto_axes} - {1}) > 1


def detached(index: jax.Array, *beside: jax.Array) -> jax.Array:
    """Returns indices that are split as the result of their gather is, at the cost of gathering them.

    On a mesh with unequal axes, a gather fails to compile if its indices share an axis with the table's
    columns while the rows of its result use another.
    """
    mesh = _mesh(index, *beside)
    whole = _constrained(lax.max(index, index.dtype.type(-1)), mesh)
    return _constrained(whole, mesh, *[jax.P.UNCONSTRAINED] * (index.ndim - 1), None)
