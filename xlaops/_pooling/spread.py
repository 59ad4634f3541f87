"""The backward pass of a stage: each cell sums over the few windows that cover it.

A cell at padded position `p` lies in windows `p // stride - shift`, at offset `p % stride + shift * stride`.
"""

import functools
import itertools
import math

import jax
import numpy as np
from jax import lax

from xlaops._core.limits import INT32_MAX, surely_at_most
from xlaops._core.loops import vectorised
from xlaops._core.meshes import is_sharded
from xlaops._core.platforms import fence, on_known_scatter
from xlaops._indexing import slots
from xlaops._pooling.max_pass import winning_cells
from xlaops._pooling.taps import (
    WIDE,
    Reader,
    extend,
    grid,
    place_values,
    sum_taps,
    through_padding,
    through_rows,
    with_reader,
)
from xlaops._pooling.window import (
    MAX_UNROLLED,
    Axis,
    Stage,
    Vector,
    replaced,
    unpooled_shape,
    volume,
)

FEW_OVERLAPS = 4  # A long axis is spread only if at most this many windows cover a cell.


def overlap(axis: Axis) -> int:
    """How many consecutive windows can cover a cell."""
    return (axis.extent - 1) // axis.stride + 1


def _shifts(axis: Axis) -> list[int]:
    if axis.taps > MAX_UNROLLED:
        return list(range(overlap(axis)))
    return sorted({offset // axis.stride for offset in range(0, axis.extent, axis.dilation)})


def _tap_at(axis: Axis, offset: Vector) -> Vector:
    """The tap at an offset within a window, or -1 if there is none."""
    tap = offset // axis.dilation
    return (tap + 1) * ((tap * axis.dilation == offset) & (tap < axis.taps)).astype(np.int32) - 1


def _taps_by_phase(stage: Stage, shift: tuple[int, ...]) -> Vector:
    """For each combination of phases, its tap in the window `shift` back, or -1."""
    taps = [_tap_at(a, a.counting(a.stride) + by * a.stride) for a, by in zip(stage, shift, strict=True)]
    return grid(taps, place_values([axis.taps for axis in stage]))


def _term(grad: jax.Array, winner: jax.Array | None, tap: jax.Array) -> jax.Array:
    """The gradient that windows send to cells at tap `tap` (-1 for none)."""
    chosen = lax.ge(tap, np.int32(0)) if winner is None else lax.eq(winner.astype(np.int32), tap)
    return lax.select(chosen, grad, lax.full_like(grad, 0))


def _by_phases(stage: Stage, grad: jax.Array, winner: jax.Array | None = None) -> jax.Array:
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

    def stored(x: jax.Array) -> jax.Array:
        """Keeps its producer out of the many terms, and its padding out of the inner loop."""
        if is_sharded(x):  # Storing a padded array would move it between devices.
            return extend(fence(x), stage, ranges, 0)
        whole = extend(x, stage, ranges, 0)
        return whole if whole is x and all(len(shift) == 1 for shift in shifts) else fence(whole)

    grad, winner = stored(grad), None if winner is None else stored(winner)
    terms = []
    for shift in itertools.product(*shifts):
        tap = lax.broadcast_in_dim(_taps_by_phase(stage, shift), shape, phase_dims)
        terms.append(_term(shifted(grad, shift), None if winner is None else shifted(winner, shift), tap))
    total = functools.reduce(lax.add, terms).reshape([math.prod(sizes) for sizes in split])
    total = extend(total, stage, [(axis.before % axis.stride, axis.size) for axis in stage], 0)
    return vectorised(total) if stage[-1].dim < total.ndim - 1 else total


def _by_taps(mirrored: Stage, read: Reader, grad: jax.Array, *winner: jax.Array) -> jax.Array:
    """For stride 1, where the windows that cover a cell are themselves a window, with its taps reversed."""
    if not winner:
        return sum_taps(mirrored, read, grad)
    terms = read(grad, mirrored, None if read is through_rows else 0)  # The winners' padding serves both.
    winners, zeros = through_padding(winner[0], mirrored, MAX_UNROLLED), lax.full_like(terms[0], 0)
    chosen = [lax.eq(cells.astype(np.int32), np.int32(tap)) for tap, cells in enumerate(reversed(winners))]
    return functools.reduce(
        lax.add, (lax.select(c, term, zeros) for c, term in zip(chosen, reversed(terms), strict=True))
    )


def _by_scatter(stage: Stage, grad: jax.Array, winner: jax.Array) -> jax.Array:
    shape = unpooled_shape(grad.shape, stage)
    places = [lax.broadcasted_iota(np.int32, grad.shape, dim) for dim in range(grad.ndim)]
    cells = winning_cells(stage, winner)
    terms = zip(replaced(places, stage, cells), place_values(shape), strict=True)
    flat = functools.reduce(lax.add, (place * weight for place, weight in terms))
    real = (winner >= 0) & (winner < volume(stage))
    for axis, cell in zip(stage, cells, strict=True):
        if not axis.clamps:  # A window may hold no cell.
            real &= (cell >= 0) & (cell < axis.size)
    flat = lax.select(real, flat, lax.full_like(flat, -1))
    zeros = lax.full_like(grad, 0, shape=(math.prod(shape),))
    return slots.put("add", zeros, flat.reshape(-1, 1), grad.ravel()).reshape(shape)


def _last_axis_first(stage: Stage, grad: jax.Array) -> jax.Array:
    """Only the last axis then has short rows, and it is spread while the array is smallest."""
    return spread(stage[:-1], fence(spread(stage[-1:], grad)))


def _has_short_phases(stage: Stage, grad: jax.Array) -> bool:
    """Tells whether `_by_phases` would do more than copy, in a loop too short for a CPU's vectors."""
    shape, last = unpooled_shape(grad.shape, stage), stage[-1]
    return (
        any(overlap(axis) > 1 or axis.before or axis.out * axis.stride != axis.size for axis in stage)
        and last.stride > 1
        and surely_at_most(math.prod(shape[last.dim + 1 :]), WIDE - 1)
        and surely_at_most(math.prod(shape), INT32_MAX)
        and not is_sharded(grad)
    )


def spread(stage: Stage, grad: jax.Array, *winner: jax.Array) -> jax.Array:
    """Sends each window's gradient to its winning tap, or to all of its cells if no winners are given.

    A winner that is no tap's number sends it nowhere.
    """
    if all(axis.stride == 1 for axis in stage):
        mirrored = tuple(a._replace(size=a.out, out=a.size, before=a.extent - 1 - a.before) for a in stage)
        return with_reader(functools.partial(_by_taps, mirrored), mirrored, fence(grad), *winner, once=False)
    phases = functools.partial(_by_phases, stage)
    if _has_short_phases(stage, grad) and (winner or len(stage) > 1):
        cpu = functools.partial(_by_scatter if winner else _last_axis_first, stage)
        return on_known_scatter(grad, *winner, cpu=cpu, otherwise=phases)
    return phases(grad, *winner)
