"""Indices in a form that crosses every JAX transformation, and on which all arithmetic raises.

That form is an array of random keys whose data are the indices. JAX's errors quote the name of its dtype.
"""

import functools
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.random import define_prng_impl

from xlaops._core.arrays import kind_of
from xlaops._indexing.checks.bounds import saturated

_DTYPES: dict[Any, np.dtype] = {}  # The dtype of the indices in each dtype of keys.


def _refuse(*_: Any) -> NoReturn:
    raise TypeError("The indices of an IndexedSlices are not random keys.")


def _words(dtype: np.dtype) -> int:
    return max(dtype.itemsize // 4, 1)


@functools.cache
def _key_type(dtype: np.dtype) -> Any:
    name = f"{dtype} indices of an xlaops.IndexedSlices: use its own operators, or to_dense()"
    return define_prng_impl(
        key_shape=(_words(dtype),),
        seed=_refuse,
        split=_refuse,
        random_bits=_refuse,
        fold_in=_refuse,
        name=name,
        tag=name,
    )


@jax.jit
def _as_keys(indices: jax.Array) -> jax.Array:
    dtype = indices.dtype
    words = (
        lax.bitcast_convert_type(indices, np.uint32)
        if _words(dtype) > 1
        else indices.astype(np.uint32)[..., None]
    )
    keys = jax.random.wrap_key_data(words, impl=_key_type(dtype))
    _DTYPES[keys.dtype] = dtype
    return keys


@jax.jit
def _from_keys(keys: jax.Array) -> jax.Array:
    dtype, words = _DTYPES[keys.dtype], jax.random.key_data(keys)
    return (
        lax.bitcast_convert_type(words, dtype) if _words(dtype) > 1 else jnp.squeeze(words, -1).astype(dtype)
    )


def _reveal(x: Any) -> Any:
    if getattr(x, "dtype", None) not in _DTYPES:
        return x
    return _from_keys(x) if isinstance(x, jax.Array) else jax.ShapeDtypeStruct(x.shape, _DTYPES[x.dtype])


def hidden(indices: Any) -> Any:
    """Turns indices into keys. Whatever else JAX passes through a tree stays as it is."""
    if isinstance(indices, np.ndarray):  # Integers of over 64 bits are objects.
        return _as_keys(saturated(indices)) if indices.dtype.kind in "iuO" else indices
    return (
        _as_keys(indices)
        if isinstance(indices, jax.Array) and kind_of(indices.dtype) == "integer"
        else indices
    )


def revealed(indices: Any) -> Any:
    """Undoes `hidden`, in a `PerReplica` too."""
    return indices if isinstance(indices, np.ndarray) else jax.tree.map(_reveal, indices)
