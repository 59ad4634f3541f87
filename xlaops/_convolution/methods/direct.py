"""The two spellings that serve every call: XLA's own convolution, and a loop over the taps."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from xlaops._choice.platforms import REACHING
from xlaops._convolution.methods.cells import Index, cell, digits, masked, moved, repeated
from xlaops._convolution.plan import FILTER, OUTPUT, Plan
from xlaops._core.arrays import is_half, widen
from xlaops._core.limits import Size, is_empty, is_static
from xlaops._core.meshes import varying_axes, varying_over
from xlaops._windows.geometry import Axis


def _zeros_beside(x: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Inside `shard_map`, they vary as `x` does."""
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
        return _zeros_beside(x, plan.shape(OUTPUT))
    (run, x), rank = _with_known_pads(plan, x), len(plan.axes)
    layout = (0, *((1, *range(2, rank + 2)) if plan.channels_first else (rank + 1, *range(1, rank + 1))))
    y = lax.conv_general_dilated(
        _for_xla(x),
        _for_xla(w),
        [axis.stride for axis in run.axes],
        list(map(pads, run.axes)),
        [axis.spacing for axis in run.axes],
        [axis.dilation for axis in run.axes],
        lax.ConvDimensionNumbers(layout, (rank + 1, rank, *range(rank)), layout),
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
    transposed = jax.linear_transpose(
        functools.partial(native, plan, x), _zeros_beside(x, plan.shape(FILTER))
    )
    return transposed(y)[0]


def exchanged(plan: Plan, x: jax.Array, y: jax.Array) -> jax.Array:
    """Exchanges the batch with the channels for XLA's convolution, which XLA does only outside a loop."""
    axes = [a._replace(out=a.taps, taps=a.out, stride=a.dilation, dilation=a.stride) for a in plan.axes]
    run, dtype = Plan(plan.ins, 1, plan.batch, plan.outs, tuple(axes), precision=plan.precision), x.dtype
    batch_and_channels = (0, 1 if plan.channels_first else -1)
    w = native(
        run, moved(widen(x), batch_and_channels, (-1, 0)), moved(widen(y), batch_and_channels, (-2, -1))
    )
    return jnp.moveaxis(w, 0, -2).astype(dtype)


def _grouped(plan: Plan, x: jax.Array) -> jax.Array:
    x = widen(jnp.moveaxis(x, 1, -1) if plan.channels_first else x)
    return x.reshape(*x.shape[:-1], plan.groups, x.shape[-1] // plan.groups)


def _under_tap(plan: Plan, x: jax.Array, tap: Index) -> tuple[jax.Array, jax.Array]:
    """Returns the cell that a tap reads in each window, and a mask of the windows where it reads one."""
    inside = jnp.ones((1,) * x.ndim, bool)
    for axis, at in zip(plan.axes, digits(tap, plan.shape(FILTER)[:-2]), strict=True):
        before, size = (jnp.asarray(n, np.int32) for n in (axis.before, axis.size))
        cells = cell(axis._replace(before=before), lax.iota(np.int32, axis.out), at)  # type: ignore[arg-type]
        x = jnp.take(x, cells, axis.dim, mode="clip")
        inside &= jnp.expand_dims((cells >= 0) & (cells < size), [i for i in range(x.ndim) if i != axis.dim])
    return x, inside


def by_taps(plan: Plan, x: jax.Array, w: jax.Array) -> jax.Array:
    """Takes one matrix product for each tap, in a loop."""
    rows, w = _grouped(plan, x), widen(w).reshape(plan.taps, plan.ins, plan.groups, plan.outs)
    shape = plan._replace(channels_first=False).shape(OUTPUT)

    def add(tap: Index, y: jax.Array) -> jax.Array:
        times_tap = functools.partial(jnp.einsum, "igo,...gi->...go", w[tap], precision=plan.precision)
        # A transposed convolution has fewer cells than windows, so it multiplies first.
        cells, inside = _under_tap(plan, times_tap(rows) if plan.spacing > 1 else rows, tap)
        return y + masked(cells if plan.spacing > 1 else times_tap(cells), inside).reshape(shape)

    y = repeated(plan.taps, add, _zeros_beside(rows, shape)).astype(x.dtype)
    return jnp.moveaxis(y, -1, 1) if plan.channels_first else y


def filter_by_taps(plan: Plan, x: jax.Array, y: jax.Array) -> jax.Array:
    """Takes one matrix product for each tap, in a loop."""
    if plan.spacing > plan.strides:  # The same products, with fewer cells read.
        return plan.transposed().turned(filter_by_taps(plan.transposed(), y, x))
    rows, y = _grouped(plan, x), _grouped(plan, y)

    def write(tap: Index, w: jax.Array) -> jax.Array:
        cells, inside = _under_tap(plan, rows, tap)
        sides = (masked(side, inside).reshape(-1, *side.shape[-2:]) for side in (cells, y))
        return lax.dynamic_update_index_in_dim(
            w, jnp.einsum("pgi,pgo->igo", *sides, precision=plan.precision), tap, 0
        )

    w = repeated(plan.taps, write, _zeros_beside(rows, (plan.taps, plan.ins, plan.groups, plan.outs)))
    return w.reshape(plan.shape(FILTER)).astype(x.dtype)
