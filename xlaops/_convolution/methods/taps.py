"""A loop over the taps, which serves every call: any dtype, symbolic sizes and sharded arrays.

The batch and the channels remain dimensions of their own, so arrays that are split along them need not move.
"""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from xlaops._convolution.methods.cells import LONGEST_SUM, evenly, masked, repeated
from xlaops._convolution.methods.direct import zeros_beside
from xlaops._convolution.methods.positions import Index, cell, counting, digits
from xlaops._convolution.plan import FILTER, OUTPUT, Plan
from xlaops._core.arrays import widen
from xlaops._core.limits import is_static
from xlaops._xla.fusion import fence

_MANY_OUTPUTS = 16


def _grouped(plan: Plan, x: jax.Array) -> jax.Array:
    """Returns `[batch, *sizes, groups, channels]`."""
    x = widen(jnp.moveaxis(x, 1, -1) if plan.channels_first else x)
    return x.reshape(*x.shape[:-1], plan.groups, x.shape[-1] // plan.groups)


def _cells(plan: Plan, taps: jax.Array) -> jax.Array:
    """Returns `[windows, taps, axes]`: the cell that each tap reads in each window, or -1 for none."""
    *windows, _ = counting((*(axis.out for axis in plan.axes), len(taps)))
    cells, inside = [], jnp.bool_(True)
    for axis, window, tap in zip(plan.axes, windows, digits(taps, plan.shape(FILTER)[:-2]), strict=True):
        before, size = (jnp.asarray(n, np.int32) for n in (axis.before, axis.size))
        cells.append(cell(axis._replace(before=before), window, tap))  # type: ignore[arg-type]
        inside &= (cells[-1] >= 0) & (cells[-1] < size)
    return jnp.stack([jnp.where(inside, at, -1) for at in cells], -1).reshape(-1, len(taps), len(cells))


def _read(x: jax.Array, cells: jax.Array) -> jax.Array:
    """Returns `[batch, *cells.shape[:-1], groups, channels]`."""
    cells, spatial = fence(cells), tuple(range(1, x.ndim - 2))
    numbers = lax.GatherDimensionNumbers((0, cells.ndim, cells.ndim + 1), spatial, spatial)
    rows = lax.gather(x, cells, numbers, (x.shape[0], *[1] * len(spatial), *x.shape[-2:]), mode="clip")
    return masked(rows, cells[..., :1, None] >= 0)


def value(plan: Plan, x: jax.Array, w: jax.Array) -> jax.Array:
    """Takes one matrix product for each tap, in a loop."""
    rows, w = _grouped(plan, x), widen(w).reshape(plan.taps, plan.ins, plan.groups, plan.outs)
    shape = plan._replace(channels_first=False).shape(OUTPUT)

    def add(tap: Index, y: jax.Array) -> jax.Array:
        times_tap = functools.partial(jnp.einsum, "igo,...gi->...go", w[tap], precision=plan.precision)
        cells = _cells(plan, tap[None])[:, 0]
        # A transposed convolution has fewer cells than windows, so it multiplies first.
        terms = _read(times_tap(rows), cells) if plan.spacing > 1 else times_tap(_read(rows, cells))
        return y + terms.reshape(shape)

    y = repeated(plan.taps, add, zeros_beside(rows, shape)).astype(x.dtype)
    return jnp.moveaxis(y, -1, 1) if plan.channels_first else y


def _taps_at_once(plan: Plan) -> int:
    """Returns how many taps share a pass over the output. What they read is at most twice the two arrays."""
    if plan.spacing > 1 or not is_static(plan.ins, plan.outs, plan.groups):
        return 1  # With a spacing, each must leave out the windows in which it meets no cell.
    indices = len(plan.axes) / plan.groups / (plan.batch if is_static(plan.batch) else 1)
    return max(int(2 * (plan.ins + plan.outs) / (plan.ins + indices)), 1)


def filter_gradient(plan: Plan, x: jax.Array, y: jax.Array) -> jax.Array:
    """Takes matrix products for a few taps at a time, in a loop."""
    if plan.spacing > plan.strides:  # It reads fewer cells.
        return plan.by_transposed(filter_gradient, x, y)
    rows, y = _grouped(plan, x), _grouped(plan, y)
    windows = math.prod(y.shape[1:-2])
    turns, run = evenly(plan.taps, _taps_at_once(plan))
    parts, depth = evenly(windows, LONGEST_SUM)
    spare = (0, parts * depth - windows)
    y = jnp.pad(y.reshape(plan.batch, windows, *y.shape[-2:]), ((0, 0), spare, (0, 0), (0, 0)))
    y = y.reshape(plan.batch, parts, depth, *y.shape[-2:])
    # Sums of short samples with many outputs would take more room than the arrays do.
    kept = "" if is_static(plan.outs, depth) and plan.outs > max(depth, _MANY_OUTPUTS) else "np"

    def write(turn: Index, w: jax.Array) -> jax.Array:
        cells = _cells(plan, turn * run + lax.iota(np.int32, run))
        cells = jnp.pad(cells, (spare, (0, 0), (0, 0)), constant_values=-1).reshape(parts, depth, run, -1)
        met = masked(y, cells[..., :1] >= 0) if plan.spacing > 1 else y
        sums = jnp.einsum(f"npdtgi,npdgo->{kept}gtio", _read(rows, cells), met, precision=plan.precision)
        sums = jnp.moveaxis(fence(sums).sum(range(len(kept))), 0, 2)
        return lax.dynamic_update_slice_in_dim(w, sums, turn * run, 0)

    w = repeated(turns, write, zeros_beside(rows, (turns * run, plan.ins, plan.groups, plan.outs)))
    return w[: plan.taps].reshape(plan.shape(FILTER)).astype(x.dtype)
