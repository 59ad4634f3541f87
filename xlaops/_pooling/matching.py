"""The kernels of the explicit max-pool gradient ops, which find each window's cell by matching a given value.

The value need not be the maximum, so the search cannot go axis by axis.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from xlaops._core.arrays import widen
from xlaops._core.limits import index_dtype
from xlaops._core.platforms import fence
from xlaops._pooling import long_axis, max_pass
from xlaops._pooling.spread import spread
from xlaops._pooling.taps import extend, place_values, strided, through_padding
from xlaops._pooling.window import MAX_UNROLLED, Stage, along, has_nothing_to_pool, replaced, volume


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


def _first_cell(stage: Stage, x: jax.Array, target: jax.Array) -> jax.Array:
    """Returns the row-major number of the first matching cell, or -1, with a loop over the taps."""
    padded = extend(x, stage, [(-axis.before, axis.span) for axis in stage], 0)
    lengths = replaced(x.shape, stage, [axis.span - axis.extent + 1 for axis in stage])
    weights = place_values([axis.size for axis in stage])
    dtype = index_dtype(volume(stage), math.prod(axis.size for axis in stage))

    def visit(tap: jax.Array, found: jax.Array) -> jax.Array:
        taps = jnp.unravel_index(tap, [axis.taps for axis in stage])
        offsets = [(t * axis.dilation).astype(np.int32) for t, axis in zip(taps, stage, strict=True)]
        block = lax.dynamic_slice(padded, replaced([jnp.int32(0)] * x.ndim, stage, offsets), lengths)
        cells = strided(block, stage, [0] * len(stage), [axis.out for axis in stage])
        hit, number = _matches(cells, target) & (found < 0), jnp.zeros_like(found)
        for axis, offset, weight in zip(stage, offsets, weights, strict=True):
            cell = along(axis, axis.starts() + offset, found.shape)
            hit &= (cell >= 0) & (cell < axis.size)
            number += cell.astype(dtype) * weight
        return jnp.where(hit, number, found)

    return lax.fori_loop(0, volume(stage), visit, lax.full_like(target, -1, dtype))


def _flat(stage: Stage, x: jax.Array) -> jax.Array:
    first, stop = stage[0].dim, stage[-1].dim + 1
    return x.reshape(*x.shape[:first], math.prod(x.shape[first:stop]), *x.shape[stop:])


def to_matches(stage: Stage, x: jax.Array, target: jax.Array, grad: jax.Array) -> jax.Array:
    """Adds each window's gradient to its first cell that equals `target`."""
    if has_nothing_to_pool(x.shape, stage):
        return jnp.zeros_like(x)
    x, target = lax.stop_gradient((x, target))
    if volume(stage) <= MAX_UNROLLED:
        return spread(stage, widen(grad), _first_tap(stage, x, target)).astype(x.dtype)
    cells, dim = _flat(stage, _first_cell(stage, x, target)), stage[0].dim
    total = long_axis.add_along(_flat(stage, widen(grad)), cells, dim, math.prod(axis.size for axis in stage))
    return total.reshape(x.shape).astype(x.dtype)


def from_matches(stage: Stage, x: jax.Array, target: jax.Array, grad: jax.Array) -> jax.Array:
    """Reads `grad` at each window's first cell that equals `target`: the transpose of `to_matches`."""
    if has_nothing_to_pool(x.shape, stage):
        return jnp.zeros_like(target)
    x, target = lax.stop_gradient((x, target))
    if volume(stage) <= MAX_UNROLLED:
        return max_pass.pick(stage, widen(grad), _first_tap(stage, x, target)).astype(x.dtype)
    cells = _flat(stage, _first_cell(stage, x, target))
    return long_axis.take_along(_flat(stage, grad), cells, stage[0].dim).reshape(target.shape)
