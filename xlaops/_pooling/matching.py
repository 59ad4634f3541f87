"""The kernels of the explicit max-pool gradient ops, which find each window's cell by matching a given value.

The value need not be the maximum, so the search cannot go axis by axis.
"""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from xlaops._core.arrays import widen
from xlaops._core.limits import index_dtype
from xlaops._core.platforms import fence
from xlaops._pooling import long_axis, max_pass
from xlaops._pooling.spread import spread
from xlaops._pooling.taps import place_values, through_padding
from xlaops._pooling.window import (
    MAX_UNROLLED,
    AnyAxis,
    Axis,
    Stage,
    along,
    has_nothing_to_pool,
    replaced,
    volume,
)


def _matches(cells: jax.Array, target: jax.Array) -> jax.Array:
    return (cells == target) | ((cells != cells) & (target != target))


def _first_tap(stage: Stage, x: jax.Array, target: jax.Array) -> jax.Array:
    """Returns the number of the first matching tap; one past the last if there is none."""
    inside = jnp.ones(replaced([1] * x.ndim, stage, [axis.size for axis in stage]), bool)
    taps = zip(through_padding(x, stage, 0), through_padding(inside, stage, False), strict=True)
    winner = lax.full_like(target, volume(stage), np.int32)
    for tap, (cells, real) in reversed(list(enumerate(taps))):
        winner = jnp.where(_matches(cells, target) & real, tap, winner)
    return fence(winner.astype(np.uint8))


def _first_cell(axes: Sequence[AnyAxis], x: jax.Array, target: jax.Array) -> jax.Array:
    """Returns the row-major number of the first matching cell, or -1, with a loop over the taps."""
    weights = place_values([axis.size for axis in axes])
    dtype = index_dtype(volume(axes), math.prod(axis.size for axis in axes))

    def visit(tap: jax.Array, found: jax.Array) -> jax.Array:
        cells, hit, number = x, found < 0, jnp.zeros_like(found)
        taps = jnp.unravel_index(tap, [axis.taps for axis in axes])
        for axis, own, weight in zip(axes, taps, weights, strict=True):
            own, (first, stop) = own.astype(np.int32), axis.real_taps()
            cell = axis.starts() + own * axis.dilation
            cells = jnp.take(cells, cell, axis.dim, mode="clip")
            hit &= along(axis, (own >= first) & (own < stop), found.shape)
            number += along(axis, cell.astype(dtype) * weight, found.shape)
        return jnp.where(hit & _matches(cells, target), number, found)

    return lax.fori_loop(0, volume(axes), visit, lax.full_like(target, -1, dtype))


def _unrolls(axes: Sequence[AnyAxis]) -> bool:
    return volume(axes) <= MAX_UNROLLED and all(isinstance(axis, Axis) for axis in axes)


def _flat(stage: Stage, x: jax.Array) -> jax.Array:
    first, stop = stage[0].dim, stage[-1].dim + 1
    return x.reshape(*x.shape[:first], math.prod(x.shape[first:stop]), *x.shape[stop:])


def to_matches(stage: Stage, x: jax.Array, target: jax.Array, grad: jax.Array) -> jax.Array:
    """Adds each window's gradient to its first cell that equals `target`."""
    if has_nothing_to_pool(x.shape, stage):
        return jnp.zeros_like(x)
    x, target = lax.stop_gradient((x, target))
    if _unrolls(stage):
        return spread(stage, widen(grad), _first_tap(stage, x, target)).astype(x.dtype)
    cells, dim = _flat(stage, _first_cell(stage, x, target)), stage[0].dim
    total = long_axis.add_along(_flat(stage, widen(grad)), cells, dim, math.prod(axis.size for axis in stage))
    return total.reshape(x.shape).astype(x.dtype)


def from_matches(stage: Stage, x: jax.Array, target: jax.Array, grad: jax.Array) -> jax.Array:
    """Reads `grad` at each window's first cell that equals `target`: the transpose of `to_matches`."""
    if has_nothing_to_pool(x.shape, stage):
        return jnp.zeros_like(target)
    x, target = lax.stop_gradient((x, target))
    if _unrolls(stage):
        return max_pass.pick(stage, widen(grad), _first_tap(stage, x, target)).astype(x.dtype)
    cells = _flat(stage, _first_cell(stage, x, target))
    return long_axis.take_along(_flat(stage, grad), cells, stage[0].dim).reshape(target.shape)
