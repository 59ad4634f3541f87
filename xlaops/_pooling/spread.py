"""The backward pass of a stage, without a scatter: each cell sums over the few windows that cover it.

A cell at padded position `p` lies in windows `p // stride - shift`, at offset `p % stride + shift * stride`.
"""

import functools
import itertools
import math

import jax
import numpy as np
from jax import lax

from xlaops._core.platforms import fence, on_platform
from xlaops._pooling.taps import extend, gather_rows, grid, over_stage, place_values, suits_rows
from xlaops._pooling.window import MAX_UNROLLED, Axis, Stage, replaced, unpooled_shape

FEW_OVERLAPS = 4  # A long axis is spread only if at most this many windows cover a cell.


def overlap(axis: Axis) -> int:
    """How many consecutive windows can cover a cell."""
    return (axis.extent - 1) // axis.stride + 1


def _shifts(axis: Axis) -> list[int]:
    if axis.taps > MAX_UNROLLED:
        return list(range(overlap(axis)))
    return sorted({offset // axis.stride for offset in range(0, axis.extent, axis.dilation)})


def _tap_at(axis: Axis, offset: jax.Array) -> jax.Array:
    """The tap at an offset within a window, or -1 if there is none."""
    tap = lax.div(offset, np.int32(axis.dilation))
    return lax.select((tap * axis.dilation == offset) & (tap < axis.taps), tap, lax.full_like(tap, -1))


def _term(grad: jax.Array, winner: jax.Array | None, tap: jax.Array) -> jax.Array:
    """The gradient that windows send to cells at tap `tap` (-1 for none)."""
    chosen = lax.ge(tap, np.int32(0)) if winner is None else lax.eq(winner.astype(np.int32), tap)
    return lax.select(chosen, grad, lax.full_like(grad, 0))


def _by_phases(stage: Stage, grad: jax.Array, winner: jax.Array | None) -> jax.Array:
    """Splits each axis into (block, phase), so that every term is a shifted slice, broadcast over phases."""
    shifts = [_shifts(axis) for axis in stage]
    firsts = [axis.before // axis.stride for axis in stage]
    blocks = [-(-(axis.size + axis.before % axis.stride) // axis.stride) for axis in stage]
    ranges = [(first - by[-1], n + by[-1]) for first, by, n in zip(firsts, shifts, blocks, strict=True)]
    split = replaced(
        [(size,) for size in grad.shape],
        stage,
        [(n, axis.stride) for n, axis in zip(blocks, stage, strict=True)],
    )
    shape = tuple(itertools.chain(*split))
    block_dims = list(itertools.accumulate(map(len, split[:-1]), initial=0))
    phase_dims = [block_dims[axis.dim] + 1 for axis in stage]

    def shifted(x: jax.Array, shift: tuple[int, ...]) -> jax.Array:
        window = [(every[-1] - by, n) for every, by, n in zip(shifts, shift, blocks, strict=True)]
        return lax.broadcast_in_dim(extend(x, stage, window, 0), shape, block_dims)

    taps = [
        {by: _tap_at(axis, lax.iota(np.int32, axis.stride) + by * axis.stride) for by in shift}
        for axis, shift in zip(stage, shifts, strict=True)
    ]
    weights = place_values([axis.taps for axis in stage])
    grad = extend(grad, stage, ranges, 0)
    winner = None if winner is None else extend(winner, stage, ranges, 0)
    terms = []
    for shift in itertools.product(*shifts):
        tap = lax.broadcast_in_dim(
            grid([t[by] for t, by in zip(taps, shift, strict=True)], weights), shape, phase_dims
        )
        terms.append(_term(shifted(grad, shift), None if winner is None else shifted(winner, shift), tap))
    total = functools.reduce(lax.add, terms).reshape([math.prod(sizes) for sizes in split])
    return extend(total, stage, [(axis.before % axis.stride, axis.size) for axis in stage], 0)


def _by_rows(stage: Stage, grad: jax.Array, winner: jax.Array | None) -> jax.Array:
    """For stride 1: gathers rows of the windows that cover each cell, which needs no padded copy."""
    windows = [lax.iota(np.int32, axis.out) for axis in stage]
    padded = [
        extend(w, [a._replace(dim=0)], [(a.before - a.extent + 1, a.size + a.extent - 1)], -1)
        for w, a in zip(windows, stage, strict=True)
    ]
    table = grid(padded, place_values([axis.out for axis in stage]))
    shape = unpooled_shape(grad.shape, stage)
    terms = []
    for tap, shift in enumerate(itertools.product(*map(_shifts, stage))):
        low = [axis.extent - 1 - by for axis, by in zip(stage, shift, strict=True)]
        numbers = lax.slice(table, low, [start + axis.size for start, axis in zip(low, stage, strict=True)])
        taps = lax.select(
            lax.ge(numbers, np.int32(0)), lax.full_like(numbers, tap), lax.full_like(numbers, -1)
        )
        winners = None if winner is None else gather_rows(winner, stage, numbers)
        terms.append(_term(gather_rows(grad, stage, numbers), winners, over_stage(taps, stage, shape)))
    return functools.reduce(lax.add, terms)


def spread(stage: Stage, grad: jax.Array, winner: jax.Array | None = None) -> jax.Array:
    """Sends each window's gradient to its winning tap, or to all of its cells if there is no winner."""
    if any(overlap(axis) > 1 for axis in stage):
        grad = fence(grad)  # It is read many times.
    by_phases = functools.partial(_by_phases, stage)
    if all(axis.stride == 1 for axis in stage) and suits_rows(grad, stage):
        return on_platform(grad, winner, cpu=functools.partial(_by_rows, stage), accelerator=by_phases)
    return by_phases(grad, winner)
