"""Sums of shifted copies of whole planes, in which a CPU loop keeps neighbours along a row in a register.

That spares a thin convolution with channels first its two transpositions, and suits a small stencil.
"""

import math
import operator
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from xlaops._choice.thresholds import CPU
from xlaops._convolution.methods import costs, pieces, terms
from xlaops._convolution.methods.cells import LONGEST_SUM, in_order, masked, padded, runs_at, sliced
from xlaops._convolution.methods.grid import Appetite, Grid
from xlaops._convolution.methods.positions import Index, cell, counting
from xlaops._convolution.methods.products import product
from xlaops._convolution.plan import FILTER, INPUT, OUTPUT, Plan
from xlaops._core.arrays import widen
from xlaops._windows.geometry import place_values
from xlaops._xla.fusion import fence

_WEIGHTS = 13  # So many stay in registers, which matters more than passes once there are several.


def fits(plan: Plan) -> bool:
    """Tells whether each channel is a plane in memory."""
    return plan.channels_first or plan.groups * plan.ins * plan.outs == 1


def _padded(plan: Plan, x: jax.Array) -> jax.Array:
    """Returns `[batch, groups, ins, *spans]`.

    XLA concatenates signals, or a single plane, more quickly than it pads them: twice, in a small loop.
    """
    ends = [(a.before, a.span - a.before - a.size) for a in plan.axes]
    if np.min(ends) > 0 and (len(ends) == 1 or x.shape[:2] == (1, 1)):
        for dim, counts in enumerate(ends, 2):
            before, after = (
                jnp.zeros_like(x, shape=(*x.shape[:dim], n, *x.shape[dim + 1 :])) for n in counts
            )
            x = jnp.concatenate([before, x, after], dim)
        x = fence(x)
    else:
        x = padded(x, [axis._replace(dim=axis.dim + 1) for axis in plan.axes])
    return x.reshape(plan.batch, plan.groups, plan.ins, *x.shape[2:])


def _under(plan: Plan, planes: jax.Array, channel: Index, taps: Sequence[Index]) -> jax.Array:
    """Returns the cells that a tap reads in one channel of each group."""
    corner = [0, 0, channel, *(tap * axis.dilation for tap, axis in zip(taps, plan.axes, strict=True))]
    reach = (axis.span - axis.extent + 1 for axis in plan.axes)
    cells = sliced(planes, corner, (*planes.shape[:2], 1, *reach))
    steps = (1, 1, 1, *(axis.stride for axis in plan.axes))
    return lax.slice(cells, [0] * cells.ndim, cells.shape, steps) if plan.strides > 1 else cells


def _appetite(plan: Plan, dtype: np.dtype) -> Appetite:
    """Cuts between groups where it can, since pieces of a plane share rows."""
    spans = plan.batch * plan.groups * plan.ins * math.prod(axis.span for axis in plan.axes)
    whole = Appetite(spans * any(axis.padded for axis in plan.axes), channels_first=True)
    if Grid.of(plan, dtype, whole).many == 1:
        return whole
    sample = (whole.stored + plan.elements(INPUT) + plan.elements(OUTPUT)) / plan.batch
    return whole._replace(
        groups=costs.largest_divisor(plan.groups, plan.groups * CPU.piece_elements / sample)
    )


def value(plan: Plan, x: jax.Array, w: jax.Array) -> jax.Array:
    """Adds a shifted copy of each plane for each tap, with nothing transposed."""
    run, w = plan._replace(channels_first=True), in_order(widen(w))

    def of_piece(plan: Plan, x: jax.Array, group: Index) -> jax.Array:
        x, own, sizes = _padded(plan, x), pieces.filter_part(plan, w, group), plan.shape(FILTER)[:-1]
        each = (1, plan.groups, plan.outs, *[1] * len(plan.axes))

        def term(*at: Index) -> jax.Array:
            weights = sliced(own, [*at, 0], [*[1] * len(at), own.shape[-1]]).reshape(each)
            return masked(lax.mul(_under(plan, x, at[-1], at[:-1]), weights), *map(operator.lt, at, sizes))

        most = terms.UNROLLED if math.prod(sizes) <= terms.UNROLLED else _WEIGHTS
        return terms.summed(sizes, term, x, most).reshape(plan.shape(OUTPUT))

    y = pieces.value(run, x.reshape(run.shape(INPUT)), w, _appetite(run, x.dtype), of_piece)
    return y.reshape(plan.shape(OUTPUT))


def _row_sums(arrays: Sequence[jax.Array]) -> list[jax.Array]:
    """Sums along the last dimension in one loop, a long row in parts."""
    *others, size = arrays[0].shape
    zero, parts = np.zeros((), arrays[0].dtype), -(-size // LONGEST_SUM)
    pads = [(0, 0, 0)] * len(others) + [(0, -size % parts, 0)]
    rows = tuple(lax.pad(x, zero, pads).reshape(*others, parts, -1) for x in arrays)
    return lax.reduce(rows, (zero,) * len(rows), lambda a, b: tuple(map(lax.add, a, b)), (len(pads),))


def filter_gradient(plan: Plan, x: jax.Array, y: jax.Array) -> jax.Array:
    """Sums the products of all taps in one pass over the planes, with nothing transposed."""
    run = plan._replace(channels_first=True)

    def of_piece(plan: Plan, x: jax.Array, y: jax.Array) -> jax.Array:
        x, y = _padded(plan, x), y.reshape(plan.batch, plan.groups, plan.outs, *y.shape[2:])
        products = [_under(plan, x, at[-1], at[:-1]) * y for at in np.ndindex(plan.shape(FILTER)[:-1])]
        loops = (products[i : i + CPU.summed_taps] for i in range(0, len(products), CPU.summed_taps))
        sums = [each for loop in loops for each in _row_sums(loop)]
        return fence(jnp.stack(sums)).sum((1, *range(4, y.ndim + 1))).reshape(plan.shape(FILTER))

    x, y = x.reshape(run.shape(INPUT)), y.reshape(run.shape(OUTPUT))
    return pieces.total(run, x, y, _appetite(run, x.dtype), of_piece)


def appetite_of_products(plan: Plan) -> Appetite:
    """Returns what `of_products` asks of its pieces. Each sample gets a copy of the filter."""
    stored = plan.elements(INPUT) / plan.ins * plan.taps * plan.outs + plan.batch * plan.elements(FILTER)
    return Appetite(stored, channels_first=plan.channels_first)


def _products(plan: Plan, x: jax.Array, matrix: jax.Array) -> jax.Array:
    """Returns `[batch, rows of the matrix, *sizes]`."""
    each = fence(jnp.broadcast_to(matrix, (plan.batch, *matrix.shape)))
    dim, shape = (1, (plan.ins, -1)) if plan.channels_first else (2, (-1, plan.ins))
    planes = product(each, x.reshape(len(x), *shape), plan.precision, (2, dim))
    return fence(planes).reshape(len(x), -1, *(axis.size for axis in plan.axes))


def of_products(plan: Plan, x: jax.Array, w: jax.Array) -> jax.Array:
    """Sums over the channels first, which gives a plane for each tap and output, and shifts those."""
    taps, matrix = plan.shape(FILTER)[:-2], in_order(widen(w).mT).reshape(-1, plan.ins)

    def of_piece(plan: Plan, x: jax.Array, _: Index) -> jax.Array:
        *early, last = plan.axes
        # Spare planes at both ends hold the runs that begin or end in the padding, so nothing is padded.
        reach = max(last.before, last.span - last.before - last.size, 0)
        spare = -(-reach // math.prod(axis.size for axis in plan.axes))
        planes = _products(plan, x, jnp.pad(matrix, ((spare, spare), (0, 0))))

        def term(*at: Index) -> jax.Array:
            sample, out, *windows = counting((plan.batch, plan.outs, *(axis.out for axis in early)))
            plane = spare + sum(map(operator.mul, at, place_values(taps))) * plan.outs + out
            columns = cell(last, lax.iota(np.int32, last.out), at[-1])
            runs = runs_at(planes, last.out, sample, plane, *map(cell, plan.axes, [*windows, 0], at))
            return masked(*runs, *map(operator.lt, at, taps), columns >= 0, columns < last.size)

        y = terms.summed(taps, term, planes)
        return y if plan.channels_first else jnp.moveaxis(fence(y), 1, -1)

    return pieces.value(plan, x, w, appetite_of_products(plan), of_piece)
