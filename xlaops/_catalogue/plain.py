"""The ops as a JAX user would write them, under xlaops's names, so that one program can run on either."""

import functools
import math
import types
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

Window = int | Sequence[int]


def _window(x: jax.Array, ksize: Window, strides: Window, data_format: str | None) -> Any:
    first = 2 if data_format and data_format[1] == "C" else 1
    sizes = (np.broadcast_to(n, x.ndim - 2).tolist() for n in (ksize, strides))
    return [(*[1] * first, *n, *[1] * (2 - first)) for n in sizes]


def max_pool(
    x: jax.Array, ksize: Window, strides: Window, padding: str, data_format: str | None = None
) -> jax.Array:
    """`lax.reduce_window`, as in Flax."""
    taps, steps = _window(x, ksize, strides, data_format)
    return lax.reduce_window(x, np.array(-np.inf, x.dtype), lax.max, taps, steps, padding)


def avg_pool(
    x: jax.Array, ksize: Window, strides: Window, padding: str, data_format: str | None = None
) -> jax.Array:
    """NumPy counts the cells. Pooling ones would cost time at each call, or minutes of constant folding."""
    taps, steps = _window(x, ksize, strides, data_format)
    sums = lax.reduce_window(x, np.array(0, x.dtype), lax.add, taps, steps, padding)
    if padding == "VALID":
        return sums / math.prod(taps)
    counts = [
        jnp.asarray(
            np.convolve(np.pad(np.ones(n), pad), np.ones(k), "valid")[::step] if k > 1 else [1], x.dtype
        )
        for n, pad, k, step in zip(
            x.shape, lax.padtype_to_pads(x.shape, taps, steps, padding), taps, steps, strict=True
        )
    ]
    return sums / functools.reduce(jnp.multiply, jnp.meshgrid(*counts, indexing="ij", sparse=True))


def _mean(data: jax.Array, ids: jax.Array, size: int) -> jax.Array:
    counts = jnp.maximum(jax.ops.segment_sum(jnp.ones(ids.shape, np.int32), ids, size), 1).astype(data.dtype)
    return jax.ops.segment_sum(data, ids, size) / counts.reshape(-1, *[1] * (data.ndim - 1))


def _softmax(data: jax.Array, ids: jax.Array, size: int) -> jax.Array:
    weights = jnp.exp(data - jax.ops.segment_max(lax.stop_gradient(data), ids, size)[ids])
    return weights / jax.ops.segment_sum(weights, ids, size)[ids]


def _extreme(
    how: str, data: jax.Array, ids: jax.Array, size: int, fill_value: float | None = None
) -> jax.Array:
    best = getattr(jax.ops, f"segment_{how}")(data, ids, size)
    return best if fill_value is None else jnp.where(jnp.isinf(best), fill_value, best)


def _scatter(how: str, table: jax.Array, index: jax.Array, updates: jax.Array) -> jax.Array:
    return getattr(table.at[tuple(jnp.moveaxis(index, -1, 0))], how)(updates)


PLAIN = types.SimpleNamespace(
    nn=types.SimpleNamespace(max_pool=max_pool, avg_pool=avg_pool),
    math=types.SimpleNamespace(
        unsorted_segment_sum=jax.ops.segment_sum,
        unsorted_segment_mean=_mean,
        unsorted_segment_softmax=_softmax,
        unsorted_segment_min=functools.partial(_extreme, "min"),
        unsorted_segment_max=functools.partial(_extreme, "max"),
    ),
    gather=lambda table, ids: table[ids],
    tensor_scatter_nd_update=functools.partial(_scatter, "set"),
    **{f"tensor_scatter_nd_{how}": functools.partial(_scatter, how) for how in ("add", "min", "max")},
)
