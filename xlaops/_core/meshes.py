"""Running a kernel on sharded arrays and inside `jax.shard_map`."""

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple

import jax
from jax import lax

from xlaops._core.limits import Size, is_static


class Dim(NamedTuple):
    """A dimension of an array: its size, and the mesh axes that it is split over."""

    size: Size
    axes: Any = None


def _mesh_of(x: Any) -> Any:
    return (x if isinstance(x, jax.core.ShapedArray) else jax.typeof(x)).sharding.mesh


def is_sharded(*arrays: Any) -> bool:
    """Tells whether XLA may split any of the arrays, or arrays of these types, over devices."""
    meshes = map(_mesh_of, arrays)
    return any(mesh.shape[axis] > 1 for mesh in meshes for axis in (*mesh.auto_axes, *mesh.explicit_axes))


def is_on_mesh(*arrays: Any) -> bool:
    """Tells whether any of the arrays, or of these types, has a mesh, of whatever kind and size."""
    return any(not _mesh_of(x).empty for x in arrays)


def varying_axes(x: jax.Array, but: Collection[Any] = ()) -> tuple[Any, ...]:
    """Inside `shard_map`, returns the mesh axes that an array varies over, `but` some, in a fixed order."""
    return tuple(sorted(jax.typeof(x).manual_axis_type.varying.difference(but), key=str))


def varying_over(axes: Iterable[Any], x: jax.Array) -> jax.Array:
    """Inside `shard_map`, marks an array as varying over these axes too."""
    return lax.pcast(x, tuple(sorted(set(axes).difference(varying_axes(x)), key=str)), to="varying")


def vary_together(*arrays: jax.Array) -> list[jax.Array]:
    """Inside `shard_map`, marks every array as varying over each axis that any of them varies over."""
    union = {axis for x in arrays for axis in varying_axes(x)}
    return [varying_over(union, x) for x in arrays]


def on_any_shard(flag: jax.Array) -> jax.Array:
    """Inside `shard_map`, returns the same flag on every shard: whether it is set on one of them."""
    axes = varying_axes(flag)
    return lax.psum(flag.astype("int32"), axes) > 0 if axes else flag


def whole_beside(other: jax.Array, x: jax.Array) -> jax.Array:
    """Returns `x`, whole on each device of the mesh of `other`, if either mesh has explicit axes."""
    mesh = jax.typeof(other).sharding.mesh
    if mesh.empty or not (mesh.explicit_axes or jax.typeof(x).sharding.mesh.explicit_axes):
        return x
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.reshard(x, jax.NamedSharding(mesh, jax.P()))


def resharded_if_explicit(x: jax.Array, sharding: Any) -> jax.Array:
    """Returns `x` with this sharding if its mesh has explicit axes, whether or not that mesh is set."""
    if not sharding.mesh.explicit_axes:
        return x
    with jax.sharding.use_abstract_mesh(sharding.mesh):
        return jax.sharding.reshard(x, sharding)


def replicated_if_explicit(x: jax.Array) -> jax.Array:
    """Returns `x`, whole on each device if its mesh is explicit, where JAX would refuse to slice it."""
    sharding = jax.typeof(x).sharding
    return jax.sharding.reshard(x, sharding.update(spec=jax.P())) if sharding.mesh.explicit_axes else x


def _dims(x: jax.Array) -> list[Dim]:
    spec = tuple(jax.typeof(x).sharding.spec)
    return [Dim(size, spec[i] if i < len(spec) else None) for i, size in enumerate(x.shape)]


def _spec(dims: Sequence[Dim], mesh: Any) -> jax.P:
    """Splits each dimension as asked, unless that is uneven or an earlier dimension has the mesh axis."""
    used: set[str] = set()
    spec = []
    for size, axes in dims:
        names = () if axes is None else axes if isinstance(axes, tuple) else (axes,)
        even = not is_static(size) or size % math.prod(mesh.shape[name] for name in names) == 0
        fits = even and used.isdisjoint(names)
        spec.append(axes if fits else None)
        used.update(names if fits else ())
    return jax.P(*spec)


def call_partitioned(
    function: Callable[..., Any], result_dims: Callable[..., Sequence[Dim]], arrays: Sequence[jax.Array]
) -> Any:
    """Calls `function`, leaving explicit mesh axes to XLA and stating only how the result is split."""
    arrays = vary_together(*arrays)
    meshes = (jax.typeof(x).sharding.mesh for x in arrays)
    mesh = next((mesh for mesh in meshes if mesh.explicit_axes), None)
    if mesh is None:
        return function(*arrays)
    sharding = jax.NamedSharding(mesh, _spec(result_dims(*map(_dims, arrays)), mesh))
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=sharding)(*arrays)


def replicated(sharding: Any) -> Any:
    """Returns the sharding that puts a whole copy on each device of `sharding`."""
    return jax.NamedSharding(sharding.mesh, jax.P()) if isinstance(sharding, jax.NamedSharding) else sharding
