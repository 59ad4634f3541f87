"""Reading the cells that windows hold, from an array `[batch, *sizes, channels]`.

A CPU loop over channels stays in vectors if each cell is a gather of its own and the test for the border
is a mask. A `pad` is either stored or puts a branch in that loop.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from xlaops._choice.thresholds import CPU
from xlaops._compat.processor import WIDE_VECTORS
from xlaops._convolution.methods.positions import (
    Index,
    as_int32,
    cell,
    counting,
    inside,
    joined,
    located,
    merged,
)
from xlaops._core.limits import Shape, Size, is_static
from xlaops._windows.geometry import Axis
from xlaops._xla.bits import from_bits, movable, to_bits
from xlaops._xla.fusion import fence
from xlaops._xla.short_rows import vectorised

LONGEST_SUM = 1024  # Of terms that are added one by one, as XLA's products of few channels do too.


def evenly(size: Size, most: int) -> tuple[Size, Size]:
    """Returns the number and the length of equal parts that cover a size."""
    count = -(-size // most)
    return count, -(-size // count) if is_static(size) else most


def repeated(count: Size, step: Callable[[jax.Array, jax.Array], jax.Array], carry: jax.Array) -> jax.Array:
    """As `lax.fori_loop` from 0, with a counter that is int32 like every other position."""
    return lax.fori_loop(0, count, lambda i, carry: step(jnp.asarray(i, np.int32), carry), carry)


def sliced(x: jax.Array, corner: Sequence[Index], shape: Sequence[int]) -> jax.Array:
    """As `lax.dynamic_slice`, which moves a box that would reach outside."""
    if not all(isinstance(at, int) for at in corner):
        return from_bits(
            lax.dynamic_slice(movable(x), as_int32(corner), shape, allow_negative_indices=False), x.dtype
        )
    starts = np.clip(corner, 0, np.subtract(x.shape, shape))
    return lax.slice(x, starts.tolist(), (starts + shape).tolist())


# These two are jitted so that the taps of a window share their tracing and lowering.
@functools.partial(jax.jit, static_argnums=(2, 3))
def _gathered(x: jax.Array, terms: Sequence[Index], shape: Shape, length: int | None) -> jax.Array:
    """Returns a run of some length at each row-major position, or with None a row."""
    at = joined(lax.add, terms, (*shape, 1))
    numbers = lax.GatherDimensionNumbers((len(shape),), () if length else (0,), (0,))
    flat, sizes = (x.ravel(), (length,)) if length else (x.reshape(-1, x.shape[-1]), (1, x.shape[-1]))
    if not shape:  # XLA would give the gather a kernel of its own.
        return sliced(flat, [at.reshape(()), 0][: flat.ndim], sizes).ravel()
    return lax.gather(flat, at, numbers, sizes, mode="clip")


@jax.jit
def _selected(values: jax.Array, masks: Sequence[Index]) -> jax.Array:
    shape = lax.broadcast_shapes(values.shape, *(mask.shape for mask in masks))
    values = jnp.broadcast_to(values, shape)
    return lax.select(joined(lax.bitwise_and, masks, shape), values, lax.full_like(values, 0))


def _box(positions: Sequence[Index]) -> Shape:
    return np.broadcast_shapes(*map(np.shape, positions))


def taken(x: jax.Array, *positions: Index) -> jax.Array:
    """Returns the last dimension of `x` at positions along the others. One outside gives any row."""
    return _gathered(x, located(x.shape[:-1], positions), _box(positions), None)


def rows_at(x: jax.Array, *positions: Index) -> tuple[Any, ...]:
    """Returns the rows `taken`, and masks of the positions inside `x`."""
    return taken(x, *positions), *inside(x.shape, positions)


def runs_at(x: jax.Array, length: int, *positions: Index) -> tuple[Any, ...]:
    """As `rows_at`, with `length` elements from the last position on.

    A run may reach into the rows beside its own, but not out of the array.
    """
    runs = _gathered(x, located(x.shape, positions), _box(positions), length)
    return runs, *inside(x.shape[:-1], positions)


def masked(values: jax.Array, *masks: Any) -> jax.Array:
    """Returns 0 wherever a mask is not set."""
    tests = merged(operator.and_, True, masks)
    return _selected(values, tests) if tests else values


def read(x: jax.Array, *positions: Index) -> jax.Array:
    """As `rows_at`, with zeros outside."""
    return masked(*rows_at(x, *positions))


def stored(rows: jax.Array, *masks: Any) -> jax.Array:
    """Computes masked rows by a loop of their own. Fused with a reshape, it would divide at each element.

    bfloat16 goes as bits, or the loop would widen each element and round it again. With wide vectors, rows
    of one narrow vector are copied more quickly as they are.
    """
    tests = merged(operator.and_, True, masks)
    if not tests:  # XLA would store a bare gather in an order of its own.
        dim = int(np.argmax(rows.shape[:-1]))
        tests = [lax.lt(lax.broadcasted_iota(np.int32, rows.shape, dim), np.int32(rows.shape[dim]))]
    bits, as_they_are = _selected(to_bits(rows), tests), WIDE_VECTORS and rows.shape[-1] == CPU.vector
    return fence(from_bits(bits if as_they_are else vectorised(bits), rows.dtype))


def in_order(x: jax.Array) -> jax.Array:
    """Stores a transposed array in its new order.

    XLA would pass the old order through a fence if one step read the array. It transposes in tiles only if
    those steps are the simplest, with no constant and no slice among them.
    """
    return fence(lax.select(lax.ne(x, x), lax.neg(x), x))


def moved(x: jax.Array, source: int | Sequence[int], target: int | Sequence[int]) -> jax.Array:
    """As `jnp.moveaxis`, `in_order`. Where only dimensions of one element move, nothing does in memory."""
    order = np.moveaxis(np.empty(range(x.ndim)), source, target).shape
    long, y = [dim for dim in order if x.shape[dim] > 1], x.transpose(order)
    return x.reshape(y.shape) if long == sorted(long) else in_order(y)


def padded(x: jax.Array, axes: Sequence[Axis]) -> jax.Array:
    """Pads or crops `x` to the cells that the windows span along some axes."""
    bits, pads = to_bits(x), [(0, 0, 0)] * x.ndim
    for axis in axes:
        pads[axis.dim] = (axis.before, axis.span - axis.before - axis.size, 0)
    return fence(from_bits(lax.pad(bits, np.zeros((), bits.dtype), pads), x.dtype)) if np.any(pads) else x


def changes(axis: Axis) -> bool:
    """Tells whether the windows are anything but the cells in their order."""
    return (
        axis.before != 0
        or axis.size != axis.out * axis.taps
        or axis.stride != axis.taps
        or (axis.taps > 1 and axis.dilation > 1)
    )


def moves(axes: Sequence[Axis], parts: int) -> bool:
    """Tells whether `unfolded` must copy."""
    return parts > 1 or any(map(changes, axes)) or any(axis.taps > 1 for axis in axes[:-1])


def run_length(axes: Sequence[Axis], channels: int, parts: int) -> int:
    """Returns how many elements `unfolded` copies at a time, given the channels of one part.

    With wide vectors, a short run takes about as long as a full one. But to join cells, it must first pad
    them or take the parts apart.
    """
    last, copies = axes[-1], math.prod(axis.taps / axis.stride for axis in axes)
    cheap = parts == 1 and (channels < CPU.vector or not last.padded)
    repays = WIDE_VECTORS and channels <= CPU.long_row and copies >= 3
    return channels * last.taps if last.dilation == 1 and (cheap or repays) else channels


def _lined_up(x: jax.Array, last: Axis, parts: int) -> jax.Array:
    """Returns `[parts, batch, *sizes, channels]`, with the cells that the last axis's windows span."""
    if parts == 1:
        return padded(x, [last])[None]
    part, *early, column = counting((parts, *x.shape[:-2], last.span))
    return stored(*rows_at(x.reshape(*x.shape[:-1], parts, -1), *early, column - last.before, part))


def unfolded(x: jax.Array, axes: Sequence[Axis], parts: int) -> jax.Array:
    """Returns a matrix for each part of the channels, with a row for each window. The spacing must be 1."""
    channels, rank, last = x.shape[-1] // parts, len(axes), axes[-1]
    shape, length = (parts, -1, channels * math.prod(a.taps for a in axes)), run_length(axes, channels, parts)
    if not moves(axes, parts):
        return x.reshape(shape)
    taps = [*(axis.taps for axis in axes[:-1]), last.taps * channels // length]
    part, sample, *at = counting((parts, len(x), *(axis.out for axis in axes), *taps))
    cells = list(map(cell, axes, at[:rank], at[rank:]))
    if length == channels:
        rows = rows_at(x.reshape(*x.shape[:-1], parts, channels), sample, *cells, part)
    elif parts == 1 and not last.padded:
        rows = runs_at(x, length, sample, *cells, 0)
    else:
        cells[-1] += last.before
        rows = runs_at(_lined_up(x, last, parts), length, part, sample, *cells, 0)
    return stored(*rows).reshape(shape)
