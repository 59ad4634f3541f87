"""XLA's own convolution, as each of the three steps."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from xlaops._choice.platforms import REACHING
from xlaops._convolution.methods.cells import moved
from xlaops._convolution.plan import FILTER, OUTPUT, ROLES, Plan
from xlaops._core.arrays import is_half, widen
from xlaops._core.limits import Size, is_empty, is_static
from xlaops._core.meshes import varying_axes, varying_over
from xlaops._windows.geometry import Axis
from xlaops._xla.fusion import fence

# XLA's kernel adds block after block to one sum, and has under four digits left after four million terms.
MOST_EXCHANGED = 2**17


def zeros_beside(x: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Returns zeros that, inside `shard_map`, vary as `x` does."""
    return varying_over(varying_axes(x), jnp.zeros(shape, x.dtype))


def pads(axis: Axis) -> tuple[Size, Size]:
    """Returns padding that gives the axis's windows, equal at both ends if possible, as cuDNN wants it."""
    least = axis.span - axis.before - (axis.size - 1) * axis.spacing - 1
    known = is_static(least, axis.before)
    return axis.before, min(max(axis.before, least), least + axis.stride - 1) if known else least


def _for_xla(x: jax.Array) -> jax.Array:
    """Accelerators sum half precision in float32 by themselves. A CPU may not."""
    return x if is_half(x.dtype) and "cpu" not in REACHING.value else widen(x)


def _cropped(plan: Plan, x: jax.Array) -> tuple[Plan, jax.Array]:
    """Drops the cells before the first window. JAX 0.10's CPU kernel gives wrong sums for such padding."""
    axes = list(plan.axes)
    for i, axis in enumerate(plan.axes):
        if is_static(axis.before) and axis.before < 0:
            count = jax.core.min_dim(-(axis.before // axis.spacing), axis.size)
            axes[i] = axis._replace(size=axis.size - count, before=axis.before + count * axis.spacing)
            x = lax.slice_in_dim(x, count, axis.size, 1, axis.dim + plan.channels_first)
    return plan._replace(axes=tuple(axes)), x


def _with_known_pads(plan: Plan, x: jax.Array) -> tuple[Plan, jax.Array]:
    """JAX takes no symbolic padding. So this pads `x`, or with a spacing asks for windows to spare."""
    axes, config = list(plan.axes), [(0, 0, 0)] * x.ndim
    for i, axis in enumerate(plan.axes):
        if is_static(*pads(axis)):
            continue
        if axis.spacing == 1:
            config[axis.dim + plan.channels_first] = (*pads(axis), 0)
            axes[i] = axis._replace(size=axis.span, before=0)
        else:
            before = axis.before if is_static(axis.before) else axis.extent - 1
            axes[i] = axis._replace(before=before, out=axis.size * axis.spacing + before)
    padded = any(pad != (0, 0, 0) for pad in config)
    return plan._replace(axes=tuple(axes)), lax.pad(x, np.zeros((), x.dtype), config) if padded else x


def native(plan: Plan, x: jax.Array, w: jax.Array) -> jax.Array:
    """Uses XLA's own convolution."""
    plan, x = _cropped(plan, x)
    if is_empty(x.shape):
        return zeros_beside(x, plan.shape(OUTPUT))
    run, x = _with_known_pads(plan, x)
    y = lax.conv_general_dilated(
        _for_xla(x),
        _for_xla(w),
        [axis.stride for axis in run.axes],
        list(map(pads, run.axes)),
        [axis.spacing for axis in run.axes],
        [axis.dilation for axis in run.axes],
        lax.ConvDimensionNumbers(*map(plan.order, ROLES)),
        plan.groups,
        precision=plan.precision,
    )
    for wanted, axis in zip(plan.axes, run.axes, strict=True):
        if axis.out != wanted.out:
            y = lax.dynamic_slice_in_dim(
                y, axis.before - wanted.before, wanted.out, axis.dim + plan.channels_first
            )
    return y.astype(x.dtype)


def native_filter(plan: Plan, x: jax.Array, y: jax.Array) -> jax.Array:
    """Uses XLA's own convolution."""
    transposed = jax.linear_transpose(functools.partial(native, plan, x), zeros_beside(x, plan.shape(FILTER)))
    return transposed(y)[0]


def exchanged(plan: Plan, x: jax.Array, y: jax.Array) -> jax.Array:
    """Exchanges the batch with the channels for XLA's convolution, which XLA does only outside a loop."""
    axes = [a._replace(out=a.taps, taps=a.out, stride=a.dilation, dilation=a.stride) for a in plan.axes]
    run, dtype = Plan(plan.ins, 1, plan.batch, plan.outs, tuple(axes), precision=plan.precision), x.dtype
    batch_and_channels = (0, 1 if plan.channels_first else -1)
    x, y = widen(fence(x)), widen(fence(y))  # With the caller's steps fused in, they would not move in tiles.
    w = native(run, moved(x, batch_and_channels, (-1, 0)), moved(y, batch_and_channels, (-2, -1)))
    return jnp.moveaxis(w, 0, -2).astype(dtype)
