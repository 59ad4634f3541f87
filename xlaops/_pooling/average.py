"""Average pooling as a chain of window sums and one division."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from xlaops._core.arrays import widen
from xlaops._core.derivatives import Differentiable
from xlaops._core.limits import is_empty
from xlaops._core.platforms import fence
from xlaops._indexing.ordered import take_linear
from xlaops._pooling import long_axis
from xlaops._pooling.plan import Geometry
from xlaops._pooling.spread import FEW_OVERLAPS, overlap, spread
from xlaops._pooling.taps import sum_taps, with_long_rows, with_reader
from xlaops._pooling.window import (
    AnyAxis,
    Axis,
    ListedAxis,
    Stage,
    UnevenAxis,
    along,
    has_nothing_to_pool,
    pooled_shape,
    stages,
    unpooled_shape,
)


def _doubling_sum(axis: Axis, x: jax.Array) -> jax.Array:
    return long_axis.doubling(axis, lambda a, b: (a[0] + b[0],), (x,), (0,))[0]


def _window_sums(step: Stage | AnyAxis, x: jax.Array) -> jax.Array:
    if not isinstance(step, AnyAxis):
        return with_reader(functools.partial(sum_taps, step), step, x, once=True)
    if isinstance(step, Axis) and not long_axis.has_few_windows(step):
        return _doubling_sum(step, widen(x))
    return long_axis.blocks(widen(x), step, 0).sum(step.dim + 1)


def _covering_sums(step: Stage | AnyAxis, grad: jax.Array) -> jax.Array:
    """The transpose of `_window_sums`."""
    if isinstance(step, UnevenAxis):
        return long_axis.blocks(grad, step.transposed(), 0, take_linear).sum(step.dim + 1)
    if isinstance(step, ListedAxis):
        return long_axis.add_to_cells(grad, step)
    if not isinstance(step, Axis):
        return spread(step, grad)
    if overlap(step) <= FEW_OVERLAPS:
        return spread((step,), grad)
    cells = lax.full_like(grad, 0, shape=unpooled_shape(grad.shape, [step]))
    return jax.linear_transpose(functools.partial(_doubling_sum, step), cells)(grad)[0]


def _divide(geometry: Geometry, sums: jax.Array) -> jax.Array:
    """Divides by the number of cells in each window. Padding counts if the geometry has `padded_counts`."""
    constant, counts = 1.0, []
    for i, axis in enumerate(geometry.axes):
        if geometry.padded_counts:
            most, last = geometry.padded_counts[i]
            counts.append(along(axis, jnp.full(axis.out, most, sums.dtype).at[-1].set(last), sums.shape))
        elif axis.padded:
            first, stop = axis.real_taps()
            counts.append(along(axis, (stop - first).clip(1).astype(sums.dtype), sums.shape))
        else:
            constant *= axis.taps
    return lax.div(sums, functools.reduce(lax.mul, counts, jnp.array(constant, sums.dtype)))


def _value(geometry: Geometry, _: None, x: jax.Array) -> jax.Array:
    sums = x
    # Outer axes first: they shrink it most cheaply.
    for i, step in enumerate(reversed(stages(geometry.axes))):
        sums = _window_sums(step, fence(sums) if i else sums)
    return _divide(geometry, widen(sums)).astype(x.dtype)


def avg_pool_grad(geometry: Geometry, grad: jax.Array) -> jax.Array:
    """Shares each window's gradient among its cells."""
    shape = unpooled_shape(grad.shape, geometry.axes)
    if is_empty(shape) or is_empty(grad.shape):
        return lax.full_like(grad, 0, shape=shape)
    total = _divide(geometry, widen(grad))
    for step in stages(geometry.axes):
        total = _covering_sums(step, total)
    return total.astype(grad.dtype)


_average = Differentiable(_value, lambda geometry, point, grad: (avg_pool_grad(geometry, grad),))


def avg_pool(geometry: Geometry, x: jax.Array) -> jax.Array:
    """Returns the mean of each window."""
    if has_nothing_to_pool(x.shape, geometry.axes):
        return lax.full_like(x, 0, shape=pooled_shape(x.shape, geometry.axes))
    if geometry.padded_counts:
        return _average(geometry, None, x)
    return with_long_rows(lambda axes, x: _average(Geometry(axes), None, x), geometry.axes, x)
