"""Running a method on each piece of a grid, in the layout and the dtype that it asks for."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from xlaops._convolution.methods.cells import moved, repeated, rows_at, sliced, stored
from xlaops._convolution.methods.grid import Appetite, Grid, cut_axis
from xlaops._convolution.methods.positions import Index, as_int32, counting, digits
from xlaops._convolution.plan import FILTER, INPUT, OUTPUT, Plan
from xlaops._core.arrays import is_half, widen
from xlaops._xla.bits import from_bits, movable
from xlaops._xla.fusion import apart, fence, sealed

OfPiece = Callable[..., jax.Array]
_FIRST = (0, 0, 0)  # The numbers of the first piece's spans.


def own_zeros(shape: tuple[int, ...], dtype: np.dtype, *arrays: jax.Array) -> jax.Array:
    """Returns zeros for a loop that reads `arrays` to write into.

    XLA stores equal constants once and copies them for each loop, so these seem to depend on the arrays.
    """
    cell = functools.reduce(lax.add, (widen(x[(0,) * x.ndim]) for x in arrays))
    return lax.broadcast(((cell < 0) & (cell > 0)).astype(dtype), shape)


def _written(whole: jax.Array, corner: Sequence[Index], part: jax.Array) -> jax.Array:
    return lax.dynamic_update_slice(whole, part, as_int32(corner), allow_negative_indices=False)


def filter_part(plan: Plan, w: jax.Array, group: Index) -> jax.Array:
    """Returns the filter of a piece, given its plan and the number of its span of groups."""
    return sliced(w, [*[0] * (w.ndim - 1), group * plan.groups * plan.outs], plan.shape(FILTER))


def _shifted(x: jax.Array, dim: int, shift: Index, length: int) -> jax.Array:
    """Returns `length` rows from `shift` on, with zeros for those outside."""
    before, after = x.shape[:dim], x.shape[dim + 1 :]
    outer, rows = counting((math.prod(before), length))
    x = stored(*rows_at(x.reshape(len(outer), x.shape[dim], -1), outer, rows + shift))
    return x.reshape(*before, length, *after)


def _cut(grid: Grid, role: int, x: jax.Array, numbers: Sequence[Index], *masks: Any) -> jax.Array:
    """Returns a piece of the input or the output."""
    first, axis, dtype = grid.whole.channels_first, cut_axis(grid.whole), x.dtype
    corner, shape = grid.corner(role, *numbers), list(grid.plan._replace(channels_first=first).shape(role))
    dim = axis.dim + first
    row, length, size = corner[dim], shape[dim], x.shape[dim]
    shape[dim] = min(length, size)
    corner[dim] = start = 0 if grid.rows.many == 1 else jnp.clip(row, 0, size - shape[dim])
    turns, shifts = first != grid.plan.channels_first, axis.padded or axis.spacing > 1
    shifts &= role == INPUT and grid.rows.many > 1
    widens_next = grid.plan.channels_first or (turns and x.shape[1] > 1)  # As it pads or transposes.
    x = sliced(x, corner, shape) if grid.many > 1 else fence(x)  # Or the caller's steps would be fused in.
    x = x if grid.appetite.narrow else widen(x)
    if shifts and (not turns or dim < x.ndim - 1):
        x, shifts = _shifted(x, dim, row - start, length), False
    elif masks:
        x = stored(x, *masks)
    elif grid.many > 1 or (x.dtype != dtype and not widens_next):
        x = fence(x)
    x = moved(x, 1, -1) if turns else x
    return _shifted(x, axis.dim, row - start, length) if shifts else x  # Its rows were single elements.


def _over(grid: Grid, of_piece: OfPiece, keep: Callable[..., jax.Array], start: jax.Array) -> jax.Array:
    """Folds `keep(carry, numbers, of_piece(numbers))` over the numbers of each piece's spans.

    XLA would move gathers out of the loop and store them, and run a piece that it fuses into a write on one
    core.
    """

    def turn(i: Index, carry: jax.Array) -> jax.Array:
        numbers = digits(i, grid.counts)
        return keep(carry, numbers, apart(lambda i: of_piece(digits(i, grid.counts)), i))

    return repeated(grid.many, turn, start)


def _at_once(grid: Grid, of_whole: OfPiece, x: jax.Array) -> jax.Array:
    """Runs a grid's only piece. It is cut beforehand, so that steps which read one array convert it once.

    XLA would move gathers out of the caller's loop. Planes have none, and gain by being fused with what
    follows. Without padding, though, their loop reads the caller's own array through a fence.
    """
    if not grid.appetite.channels_first:
        return apart(of_whole, x)
    if any(axis.padded for axis in grid.whole.axes):
        return of_whole(x)
    return sealed(of_whole(x), may_be_input=grid.whole.taps * grid.whole.ins == 1)


def value(plan: Plan, x: jax.Array, w: jax.Array, appetite: Appetite, of_piece: OfPiece) -> jax.Array:
    """Returns the output, given `of_piece(plan, input, group)`, where `group` numbers the spans of groups."""
    grid = Grid.of(plan, x.dtype, appetite)

    def output(piece: jax.Array, group: Index = 0) -> jax.Array:
        y = of_piece(grid.plan, piece, group).astype(x.dtype)
        turns = plan.channels_first != appetite.channels_first
        return moved(fence(y), -1, 1) if turns else y

    def computed(numbers: Sequence[Index]) -> jax.Array:
        return output(_cut(grid, INPUT, x, numbers), numbers[-1])

    def write(y: jax.Array, numbers: Sequence[Index], part: jax.Array) -> jax.Array:
        return _written(y, grid.corner(OUTPUT, *numbers), movable(part))

    if grid.many == 1:
        return _at_once(grid, output, _cut(grid, INPUT, x, _FIRST))
    return from_bits(
        _over(grid, computed, write, movable(own_zeros(plan.shape(OUTPUT), x.dtype, x, w))), x.dtype
    )


def total(plan: Plan, x: jax.Array, y: jax.Array, appetite: Appetite, of_piece: OfPiece) -> jax.Array:
    """Returns the filter's gradient: the sum over the pieces of `of_piece(plan, input, output)`."""
    grid = Grid.of(plan, x.dtype, appetite)

    def computed(numbers: Sequence[Index]) -> jax.Array:
        at = counting(grid.plan._replace(channels_first=plan.channels_first).shape(OUTPUT))
        spans = zip(
            (grid.samples, grid.rows),
            numbers,
            (at[0], at[cut_axis(plan).dim + plan.channels_first]),
            strict=False,
        )
        masks = [own.is_new(number, position) for own, number, position in spans if own.overlap]
        return of_piece(grid.plan, _cut(grid, INPUT, x, numbers), _cut(grid, OUTPUT, y, numbers, *masks))

    def add(sums: jax.Array, numbers: Sequence[Index], part: jax.Array) -> jax.Array:
        corner = [*[0] * (part.ndim - 1), numbers[-1] * part.shape[-1]]
        return _written(sums, corner, part + filter_part(grid.plan, sums, numbers[-1]))

    if grid.many > 1 or is_half(x.dtype):  # A widened array that the value shared would stay until this step.
        return _over(grid, computed, add, widen(own_zeros(plan.shape(FILTER), x.dtype, x, y))).astype(x.dtype)
    outputs = _cut(grid, OUTPUT, y, _FIRST)
    return _at_once(grid, lambda x: of_piece(grid.plan, x, outputs), _cut(grid, INPUT, x, _FIRST))
