"""One pass of a max pool: its values, and the tap that wins each window."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from xlaops._core.arrays import extreme, kind_of
from xlaops._core.platforms import fence
from xlaops._pooling import long_axis, max_stage
from xlaops._pooling.long_axis import Arrays
from xlaops._pooling.taps import through_padding, with_reader
from xlaops._pooling.window import AnyAxis, Axis, Stage, along, first_real_tap


def lowest(x: jax.Array) -> np.ndarray:
    """The value that padding takes."""
    return extreme(x.dtype, highest=False)


def is_best(cell: jax.Array, best: jax.Array) -> jax.Array:
    """Tells where a cell ties with its window's maximum. A NaN cell always does."""
    equal = lax.eq(cell, best)
    return equal | lax.ne(cell, cell) if kind_of(cell.dtype) == "float" else equal


def block_max(cells: jax.Array, dim: int) -> jax.Array:
    """Reduces a dimension. JAX 0.10's CPU reduction loses NaN in large arrays, so look for it apart."""
    best = jnp.max(cells, dim)
    if kind_of(cells.dtype) != "float":
        return best
    nans = jnp.where(jnp.isnan(cells), cells, 0).sum(dim)
    return jnp.where(jnp.isnan(nans), nans, best)


def values(step: Stage | AnyAxis, x: jax.Array) -> jax.Array:
    """Returns the maximum of each window."""
    if not isinstance(step, AnyAxis):
        return with_reader(functools.partial(max_stage.values, step), step, x, once=True)
    if isinstance(step, Axis) and not long_axis.has_few_windows(step):
        return long_axis.doubling(step, lambda a, b: (lax.max(a[0], b[0]),), (x,), (lowest(x),))[0]
    return block_max(long_axis.blocks(x, step, lowest(x)), step.dim + 1)


def _keep_left_on_ties(left: Arrays, right: Arrays) -> Arrays:
    best = lax.max(left[0], right[0])
    return best, lax.select(is_best(left[0], best), left[1], right[1])


def values_and_winners(step: Stage | AnyAxis, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns each window's maximum, and the row-major number of its first maximal tap or first NaN."""
    if not isinstance(step, AnyAxis):
        return with_reader(functools.partial(max_stage.values_and_winners, step), step, x, once=False)
    if isinstance(step, Axis) and not long_axis.has_few_windows(step):
        cells = lax.full_like(x, 0, np.int32) + lax.broadcasted_iota(np.int32, x.shape, step.dim)
        best, cell = long_axis.doubling(step, _keep_left_on_ties, (x, cells), (lowest(x), 0))
        winner = lax.div(cell - along(step, step.starts(), cell.shape), np.int32(step.dilation))
    else:
        cells, dim = long_axis.blocks(x, step, lowest(x)), step.dim + 1
        best = block_max(cells, dim)
        won = is_best(cells, jnp.broadcast_to(jnp.expand_dims(best, dim), cells.shape))
        winner = jnp.min(jnp.where(won, lax.broadcasted_iota(np.int32, cells.shape, dim), step.taps), dim)
    if step.padded:  # Padding ties only with the lowest value; the first real cell then wins.
        winner = lax.select(best == lowest(best), along(step, first_real_tap(step), best.shape), winner)
    return best, fence(winner)


def winning_cells(axes: Sequence[AnyAxis], winner: jax.Array) -> list[jax.Array]:
    """Turns tap numbers into an input coordinate for each axis."""
    cells, number = [], winner.astype(np.int32)
    for axis in reversed(axes):
        tap, number = lax.rem(number, np.int32(axis.taps)), lax.div(number, np.int32(axis.taps))
        cells.append(along(axis, axis.starts(), winner.shape) + tap * axis.dilation)
    return cells[::-1]


def pick(step: Stage | AnyAxis, x: jax.Array, winner: jax.Array) -> jax.Array:
    """Reads `x` at each window's winning tap; 0 if that is no cell."""
    if isinstance(step, AnyAxis):
        return long_axis.take_along(x, winning_cells([step], winner)[0], step.dim)
    picked = lax.full_like(x, 0, shape=winner.shape)
    for tap, cells in enumerate(through_padding(x, step, 0)):
        picked = lax.select(winner == tap, cells, picked)
    return picked
