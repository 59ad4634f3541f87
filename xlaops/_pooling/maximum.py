"""Max pooling as a chain of passes, with a gradient that goes to the first maximum or is split among ties."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from xlaops._core.arrays import widen
from xlaops._core.derivatives import Differentiable, Point
from xlaops._core.platforms import fence
from xlaops._pooling import long_axis, max_pass
from xlaops._pooling.long_axis import Arrays
from xlaops._pooling.max_pass import is_best, lowest
from xlaops._pooling.spread import FEW_OVERLAPS, overlap, spread
from xlaops._pooling.taps import through_padding, with_long_rows
from xlaops._pooling.window import AnyAxis, Axis, Stage, has_nothing_to_pool, pooled_shape, stages

Axes = tuple[AnyAxis, ...]


def _value(axes: Axes, _: None, x: jax.Array) -> jax.Array:
    for i, step in enumerate(stages(axes)):
        x = max_pass.values(step, fence(x) if i else x)
    return x


def _forward(axes: Axes, _: None, x: jax.Array) -> tuple[jax.Array, list[jax.Array]]:
    winners = []
    for step in stages(axes):
        x, winner = max_pass.values_and_winners(step, x)
        winners.append(winner)
    return x, winners


def _to_winners(axes: Axes, point: Point, grad: jax.Array) -> tuple[jax.Array]:
    total = widen(grad)
    for step, winner in reversed(list(zip(stages(axes), point.saved, strict=True))):
        if not isinstance(step, AnyAxis):
            total = spread(step, total, winner)
        elif isinstance(step, Axis) and overlap(step) <= FEW_OVERLAPS:
            total = spread((step,), total, winner)
        else:
            total = long_axis.add_along(total, max_pass.winning_cells([step], winner)[0], step.dim, step.size)
    return (total.astype(grad.dtype),)


def _merge_ties(left: Arrays, right: Arrays) -> Arrays:
    best = lax.max(left[0], right[0])
    return best, jnp.where(is_best(left[0], best), left[1], 0) + jnp.where(
        is_best(right[0], best), right[1], 0
    )


def _pass_sum_over_ties(step: Stage | AnyAxis, x: jax.Array, weights: jax.Array) -> Arrays:
    """Returns each window's maximum, and the sum of `weights` over the cells that reach it."""
    if isinstance(step, Axis) and not step.tiled:
        return long_axis.doubling(step, _merge_ties, (x, weights), (lowest(x), 0))
    best = fence(max_pass.values(step, x))
    if isinstance(step, AnyAxis):
        cells, dim = long_axis.blocks(x, step, lowest(x)), step.dim + 1
        tied = is_best(cells, jnp.broadcast_to(jnp.expand_dims(best, dim), cells.shape))
        return best, jnp.where(tied, long_axis.blocks(weights, step, 0), 0).sum(dim)
    taps = zip(through_padding(x, step, lowest(x)), through_padding(weights, step, 0), strict=True)
    return best, functools.reduce(
        lax.add, (jnp.where(is_best(cell, best), weight, 0) for cell, weight in taps)
    )


def _among_ties(axes: Axes, point: Point, grad: jax.Array) -> tuple[jax.Array]:
    def sum_over_ties(weights: jax.Array) -> jax.Array:
        x = lax.stop_gradient(point.inputs[0])
        for step in stages(axes):
            x, weights = _pass_sum_over_ties(step, x, weights)
            weights = fence(weights)
        return weights

    ones = jnp.ones_like(widen(point.inputs[0]))
    shares = widen(grad) / jnp.maximum(sum_over_ties(ones), 1)
    return (jax.linear_transpose(sum_over_ties, ones)(shares)[0].astype(grad.dtype),)


_BY_TIES = {
    "first": Differentiable(_value, _to_winners, _forward),
    "split": Differentiable(_value, _among_ties),
}
TIES = tuple(_BY_TIES)


def max_pool(axes: Axes, x: jax.Array, ties: str = "first") -> jax.Array:
    """Returns the maximum of each window."""
    if has_nothing_to_pool(x.shape, axes):
        return lax.full_like(x, lowest(x), shape=pooled_shape(x.shape, axes))
    return with_long_rows(lambda axes, x: _BY_TIES[ties](axes, None, x), axes, x)


def max_pool_with_winners(axes: Axes, x: jax.Array) -> tuple[jax.Array, list[jax.Array]]:
    """Also returns the winning taps of each pass of `stages(axes)`. The input must not be empty."""
    return _BY_TIES["first"].with_saved(axes, None, x)
