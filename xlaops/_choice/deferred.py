"""A call that is traced when it is lowered. JAX never lowers a branch for a platform that is not in use.

Each transformation of it is another such call, of the transformed function.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive, unmapped_aval
from jax.interpreters import ad, batching, mlir

Flat = Callable[..., Sequence[jax.Array]]

_DEFERRED = Primitive("xlaops_deferred")
_DEFERRED.multiple_results = True
_DEFERRED.def_impl(lambda *arrays, function, **_: function(*arrays))
_DEFERRED.def_abstract_eval(lambda *_, results, **__: results)


def deferred(function: Flat, shapes: Sequence[Any], *arrays: jax.Array) -> Any:
    """Returns `function(*arrays)`, of the given shapes and dtypes."""
    results = tuple(jax.core.ShapedArray(x.shape, x.dtype) for x in shapes)
    return _DEFERRED.bind(*arrays, function=function, results=results)


def _lower(context: Any, *arrays: Any, function: Flat, results: Any) -> Any:
    return mlir.lower_fun(function, multiple_results=True)(context, *arrays)


def _of_some(function: Flat, arrays: Sequence[Any], at: Sequence[int]) -> Flat:
    """Returns `function` as one of the arguments at some positions, for its results that have a tangent."""

    def restricted(*some: jax.Array) -> list[jax.Array]:
        results = function(*(dict(enumerate(arrays)) | dict(zip(at, some, strict=True))).values())
        return [x for x in results if _has_tangent(x)]

    return restricted


def _has_tangent(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jnp.inexact)


def _jvp(primals: Any, tangents: Any, *, function: Flat, results: Any) -> Any:
    at, count = [i for i, x in enumerate(tangents) if not isinstance(x, ad.Zero)], len(primals)

    def pushed(*arrays: jax.Array) -> Any:
        return jax.jvp(_of_some(function, arrays[:count], at), [arrays[i] for i in at], [*arrays[count:]])[1]

    moved = tuple(filter(_has_tangent, results))
    dots = iter(_DEFERRED.bind(*primals, *(tangents[i] for i in at), function=pushed, results=moved))
    values = _DEFERRED.bind(*primals, function=function, results=results)
    return values, [next(dots) if _has_tangent(x) else ad.Zero(x.to_tangent_aval()) for x in results]


def _transpose(cotangents: Any, *args: Any, function: Flat, results: Any) -> Any:
    at = [i for i, x in enumerate(args) if ad.is_undefined_primal(x)]
    known, wanted = [i for i in range(len(args)) if i not in at], tuple(args[i].aval for i in at)
    count = len(args)

    def pulled(*arrays: jax.Array) -> Any:
        given = dict(zip(known, arrays, strict=False))
        linear = _of_some(function, [given.get(i) for i in range(count)], at)
        shapes = (jax.ShapeDtypeStruct(x.shape, x.dtype) for x in wanted)
        return jax.linear_transpose(linear, *shapes)([*arrays[len(known) :]])

    given = (
        ad.instantiate_zeros(x) for x, result in zip(cotangents, results, strict=True) if _has_tangent(result)
    )
    found = iter(_DEFERRED.bind(*(args[i] for i in known), *given, function=pulled, results=wanted))
    return [next(found) if i in at else None for i in range(count)]


def _batch(axis: Any, arrays: Any, dims: Any, *, function: Flat, results: Any) -> Any:
    if all(dim is None for dim in dims):
        return _DEFERRED.bind(*arrays, function=function, results=results), [None] * len(results)
    results = tuple(unmapped_aval(axis.size, 0, x, axis.explicit_mesh_axis) for x in results)
    mapped = jax.vmap(function, tuple(dims))
    return _DEFERRED.bind(*arrays, function=mapped, results=results), [0] * len(results)


mlir.register_lowering(_DEFERRED, _lower)
ad.primitive_jvps[_DEFERRED] = _jvp
ad.primitive_transposes[_DEFERRED] = _transpose
batching.fancy_primitive_batchers[_DEFERRED] = _batch
