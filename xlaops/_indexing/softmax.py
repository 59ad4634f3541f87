"""The softmax within each segment.

Dropped rows are masked last. Until then they may hold anything: a selection in the loop that takes the
exponentials would halve its speed, and the scatters drop them anyway.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from xlaops._core.arrays import widen
from xlaops._core.derivatives import linear_map
from xlaops._core.limits import Size, is_empty
from xlaops._core.meshes import vary_together
from xlaops._core.unchecked import ARITHMETIC, unchecked
from xlaops._core.witness import with_nan_alarm
from xlaops._indexing import reads, slots
from xlaops._indexing.add import ordered
from xlaops._indexing.reductions import best, total
from xlaops._xla.fusion import fence

# `reduce(layout, how, rows)` takes the "max" or "add" of each segment. The layout is a tree of arrays.
Reduce = Callable[[Any, str, jax.Array], jax.Array]


def _kept(size: Size, index: jax.Array, rows: jax.Array) -> jax.Array:
    return with_nan_alarm(jnp.where(slots.like(slots.in_range(index, (size,)), rows), rows, 0))


def _read(table: jax.Array, index: jax.Array) -> jax.Array:
    return reads.take_term(fence(table), index, None)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _weights(reduce: Reduce, size: Size, layout: Any, index: jax.Array, scores: jax.Array) -> jax.Array:
    peaks = reduce(layout, "max", scores)
    live = peaks != -np.inf
    shifts = _read(jnp.where(live, peaks, 0), index)
    weights = fence(unchecked(lambda: lax.exp(lax.sub(scores, shifts)), ARITHMETIC)())
    factors = _read(1 / jnp.where(live, reduce(layout, "add", weights), 1), index)
    return fence(_kept(size, index, unchecked(lax.mul, ARITHMETIC)(weights, factors)))


@_weights.defjvp
def _(reduce: Reduce, size: Size, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    layout, index, _ = primals
    weights, times = _weights(reduce, size, *primals), unchecked(lax.mul, ARITHMETIC)

    def quick(x: jax.Array) -> jax.Array:
        means = _read(reduce(layout, "add", fence(times(weights, x))), index)
        return _kept(size, index, times(weights, unchecked(lax.sub, ARITHMETIC)(x, means)))

    def plain(x: jax.Array) -> jax.Array:
        x, zeros = _kept(size, index, x), lax.full_like(x, 0, shape=(size, *x.shape[index.ndim - 1 :]))
        return weights * (x - ordered.take_linear(ordered.sum_linear(zeros, index, weights * x), index))

    return weights, linear_map(plain, quick, quick, tangents[2])  # The Jacobian is symmetric.


def normalised(reduce: Reduce, size: Size, layout: Any, index: jax.Array, scores: jax.Array) -> jax.Array:
    """Returns the softmax within `size` segments. Dropped rows and segments of only -inf give 0."""
    if is_empty((size, *scores.shape)):
        return jnp.zeros_like(scores)
    return _weights(reduce, size, layout, *vary_together(index, widen(scores))).astype(scores.dtype)


def segment_softmax(size: Size, index: jax.Array, data: jax.Array) -> jax.Array:
    """As `normalised`, by scatters."""

    def reduce(index: jax.Array, how: str, rows: jax.Array) -> jax.Array:
        return total(size, index, rows) if how == "add" else best(how, size, index, rows)

    return normalised(reduce, size, index, index, data)
