"""Reading a stage's windows as one array for each tap, in row-major order, for XLA to fuse into one loop.

Three readers give the same arrays at different costs. `through_padding` copies a padded input once;
`through_shifts` tests the border in the inner loop; `through_rows` tests it once for each row of channels.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from xlaops._core.arrays import from_bits, movable, widen
from xlaops._core.limits import INT32_MAX, Shape, is_static
from xlaops._core.meshes import is_sharded
from xlaops._core.platforms import fence, on_platform
from xlaops._pooling.window import (
    MAX_CONSTANT,
    MAX_UNROLLED,
    AnyAxis,
    Axis,
    Stage,
    Vector,
    along,
    pooled_shape,
    replaced,
    volume,
)

T = TypeVar("T")
Reader = Callable[[jax.Array, Stage, Any], list[jax.Array]]

WIDE = 16  # From this many channels, a gather of rows runs at the speed of a slice.
_FEW_READS = 4  # With up to this many reads for each input cell, a padded copy costs more than it saves.


def extend(x: jax.Array, axes: Sequence[Axis], ranges: Sequence[tuple[int, int]], fill: Any) -> jax.Array:
    """Returns `length` cells from `start` on each axis, with `fill` wherever that lies outside `x`."""
    low, high, padding = [0] * x.ndim, list(x.shape), [(0, 0, 0)] * x.ndim
    for axis, (start, length) in zip(axes, ranges, strict=True):
        size = x.shape[axis.dim]
        low[axis.dim], high[axis.dim] = min(max(start, 0), size), min(max(start + length, 0), size)
        before = min(max(-start, 0), length)
        padding[axis.dim] = (before, length - before - (high[axis.dim] - low[axis.dim]), 0)
    if any(low) or tuple(high) != x.shape:
        x = lax.slice(x, low, high)
    return lax.pad(x, np.array(fill, x.dtype), padding) if any(map(any, padding)) else x


def strided(x: jax.Array, axes: Sequence[Axis], starts: Sequence[int], counts: Sequence[int]) -> jax.Array:
    """Takes `counts` cells a stride apart on each axis."""
    stops = [
        start + (count - 1) * axis.stride + 1 for axis, start, count in zip(axes, starts, counts, strict=True)
    ]
    return lax.slice(
        x,
        replaced([0] * x.ndim, axes, starts),
        replaced(x.shape, axes, stops),
        # XLA's partitioner misreads a slice of one element whose stride is above 1.
        replaced([1] * x.ndim, axes, [1 if n == 1 else a.stride for a, n in zip(axes, counts, strict=True)]),
    )


def _offsets(stage: Stage) -> list[tuple[int, ...]]:
    return list(itertools.product(*(range(0, axis.extent, axis.dilation) for axis in stage)))


def through_padding(x: jax.Array, stage: Stage, fill: Any) -> list[jax.Array]:
    """Pads once, then slices."""
    if any(axis.padded for axis in stage):
        x = extend(x, stage, [(-axis.before, axis.span) for axis in stage], fill)
        origin = [0] * len(stage)
    else:
        origin = [-axis.before for axis in stage]
    counts = [axis.out for axis in stage]
    return [strided(x, stage, np.add(origin, offsets).tolist(), counts) for offsets in _offsets(stage)]


def through_shifts(x: jax.Array, stage: Stage, fill: Any) -> list[jax.Array]:
    """Slices, then pads each tap on its own. XLA fuses a pad that has a single reader."""
    taps = []
    for offsets in _offsets(stage):
        starts, counts, ranges = [], [], []
        for axis, offset in zip(stage, offsets, strict=True):
            first = max(-((offset - axis.before) // axis.stride), 0)
            stop = min((axis.size - 1 - offset + axis.before) // axis.stride + 1, axis.out)
            starts.append(offset - axis.before + first * axis.stride)
            counts.append(stop - first)
            ranges.append((-first, axis.out))
        if min(counts) > 0:
            taps.append(extend(strided(x, stage, starts, counts), stage, ranges, fill))
        else:
            taps.append(lax.full_like(x, fill, shape=pooled_shape(x.shape, stage)))
    return taps


def grid(vectors: Sequence[Vector], weights: Sequence[int]) -> Vector:
    """Returns `sum(weight * vector[i])` for every combination of indices, or -1 if any entry is negative."""
    small = math.prod(map(len, vectors)) <= MAX_CONSTANT
    xp: Any = np if small and all(isinstance(vector, np.ndarray) for vector in vectors) else jnp
    terms = xp.meshgrid(*vectors, indexing="ij")
    total = sum(term * np.int32(weight) for term, weight in zip(terms, weights, strict=True))
    return xp.where(functools.reduce(xp.minimum, terms) >= 0, total, -1)


def place_values(sizes: Sequence[int]) -> list[int]:
    """The row-major stride of each dimension."""
    return [math.prod(sizes[i + 1 :]) for i in range(len(sizes))]


def through_rows(x: jax.Array, stage: Stage, fill: Any) -> list[jax.Array]:
    """Gathers rows of channels. Padding reads `fill`, or the nearest cell if that is None."""
    sizes, counts, lead = [axis.size for axis in stage], [axis.out for axis in stage], x.shape[: stage[0].dim]
    lines = [lax.iota(np.int32, axis.span) - axis.before for axis in stage]
    nearest = [
        lax.clamp(np.int32(0), line, np.int32(size - 1)) for line, size in zip(lines, sizes, strict=True)
    ]
    samples = lax.iota(np.int32, math.prod(lead))
    index = jnp.asarray(grid([samples, *nearest], place_values([len(samples), *sizes])), np.uint32)
    index = fence(index.reshape(*lead, *index.shape[1:], 1))
    rows, shape = movable(x).reshape(-1, x.shape[-1]), pooled_shape(x.shape, stage)
    dims = lax.GatherDimensionNumbers((x.ndim - 1,), (0,), (0,))
    taps = []
    for offsets in _offsets(stage):
        at = strided(index, stage, offsets, counts)
        taps.append(from_bits(lax.gather(rows, at, dims, (1, shape[-1]), mode="promise_in_bounds"), x.dtype))
    if fill is None:
        return taps
    filler = lax.full_like(x, fill, shape=shape)
    masks = itertools.product(*(_real_masks(axis, shape) for axis in stage))
    real = ([mask for mask in of_tap if mask is not None] for of_tap in masks)
    return [
        lax.select(functools.reduce(lax.bitwise_and, of_tap), tap, filler) if of_tap else tap
        for tap, of_tap in zip(taps, real, strict=True)
    ]


def _real_masks(axis: Axis, shape: Shape) -> list[jax.Array | None]:
    """For each tap, where it reads a cell and not padding; None if it always does."""
    masks: list[jax.Array | None] = []
    for offset in range(0, axis.extent, axis.dilation):
        if axis.before <= offset < axis.size + axis.before - (axis.out - 1) * axis.stride:
            masks.append(None)
        else:
            cells = axis.starts() + offset
            masks.append(along(axis, (cells >= 0) & (cells < axis.size), shape))
    return masks


def fold_taps(stage: Stage, taps: Sequence[T], combine: Callable[[Axis, Sequence[T]], T]) -> T:
    """Combines taps one axis at a time, last first. Short chains keep a core busier than one long chain."""
    for axis in reversed(stage):
        taps = [combine(axis, taps[i : i + axis.taps]) for i in range(0, len(taps), axis.taps)]
    return taps[0]


def sum_taps(stage: Stage, read: Reader, x: jax.Array) -> jax.Array:
    """Sums each window's cells, in the dtype that sums accumulate in."""
    if read is not through_rows:
        return fold_taps(stage, [*map(widen, read(x, stage, 0))], lambda _, xs: functools.reduce(lax.add, xs))
    taps = [*map(widen, read(x, stage, None))]
    masks, zeros = {axis: _real_masks(axis, taps[0].shape) for axis in stage}, lax.full_like(taps[0], 0)

    def add_real(axis: Axis, terms: Sequence[jax.Array]) -> jax.Array:
        pairs = zip(masks[axis], terms, strict=True)
        return functools.reduce(lax.add, (t if m is None else lax.select(m, t, zeros) for m, t in pairs))

    return fold_taps(stage, taps, add_real)


def _suits_rows(x: jax.Array, stage: Stage) -> bool:
    """Tells whether the stage's axes come just before many channels."""
    return (
        [axis.dim for axis in stage] == list(range(x.ndim - 1 - len(stage), x.ndim - 1))
        and is_static(*x.shape)
        and x.shape[-1] >= WIDE
        and math.prod(x.shape[:-1]) <= INT32_MAX
    )


def with_reader(function: Callable[..., T], stage: Stage, x: jax.Array, *rest: jax.Array, once: bool) -> T:
    """Calls `function(reader, x, *rest)` with the best reader. `once` says that it uses each tap once."""
    reads = volume(stage) * math.prod(axis.out for axis in stage)
    cpu = through_padding
    if any(axis.padded for axis in stage) and not is_sharded(x):
        if _suits_rows(x, stage):
            cpu = through_rows
        elif once and reads <= _FEW_READS * math.prod(axis.size + axis.stride for axis in stage):
            cpu = through_shifts
    if cpu is through_padding:
        return function(cpu, x, *rest)
    return on_platform(
        x,
        *rest,
        cpu=functools.partial(function, cpu),
        accelerator=functools.partial(function, through_padding),
    )


def with_long_rows(
    pool: Callable[[Any, jax.Array], jax.Array], axes: Sequence[AnyAxis], x: jax.Array
) -> jax.Array:
    """Calls `pool(axes, x)`, with a few channels merged into the axis before them if its stride is 1.

    A step along that axis is then a dilated one, and the innermost loop is long enough to vectorise.
    """
    last, channels = axes[-1], x.shape[-1]
    few = is_static(channels) and 1 < channels < WIDE and last.dim == x.ndim - 2 and not is_sharded(x)
    if not (few and isinstance(last, Axis) and last.stride == 1 and 1 < last.taps <= MAX_UNROLLED):
        return pool(axes, x)
    if (max(last.span, last.size + last.before) + last.dilation) * channels > INT32_MAX:
        return pool(axes, x)
    merged = Axis(
        last.dim,
        last.size * channels,
        last.out * channels,
        last.taps,
        1,
        last.dilation * channels,
        last.before * channels,
    )
    result = pool((*axes[:-1], merged), fence(x.reshape(*x.shape[:-2], merged.size)))
    return fence(result).reshape(pooled_shape(x.shape, axes))
