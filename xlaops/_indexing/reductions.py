"""The segment reductions, as kernels on the scatter core. Each takes `(size, index, data)`."""

import functools
import math

import jax
import jax.numpy as jnp
from jax import lax

from xlaops._choice.thresholds import Thresholds
from xlaops._core.arrays import extreme, widen
from xlaops._core.limits import Size, is_empty, surely_at_most
from xlaops._indexing import modes, reads, slots, writes
from xlaops._indexing.extrema.derivative import extremum
from xlaops._indexing.extrema.methods import Extremum
from xlaops._indexing.meanings import REDUCTIONS, accumulated, identity
from xlaops._xla.fusion import pinned


def _full(size: Size, index: jax.Array, data: jax.Array, value: object) -> jax.Array:
    return lax.full_like(data, value, shape=(size, *data.shape[index.ndim - 1 :]))  # type: ignore[arg-type]


def total(size: Size, index: jax.Array, data: jax.Array) -> jax.Array:
    """Sums each segment."""
    return modes.scatter("add", _full(size, index, data, 0), index, data)


def product(size: Size, index: jax.Array, data: jax.Array) -> jax.Array:
    """Multiplies each segment."""
    return modes.scatter("mul", _full(size, index, data, 1), index, data)


def _divided(how: str, size: Size, index: jax.Array, data: jax.Array) -> jax.Array:
    """Integers truncate toward zero."""
    rows = accumulated(how, data)
    if not surely_at_most(size, math.prod(index.shape[:-1]) * Thresholds.slots_per_sparse_update):
        rows = widen(rows)  # Otherwise the scatter widens them, a chunk at a time if they are many.
    sums = modes.scatter("add", widen(_full(size, index, rows, 0)), index, rows)
    return REDUCTIONS[how].finished(sums, writes.count((size,), index)).astype(data.dtype)


mean = functools.partial(_divided, "mean")
sqrt_n = functools.partial(_divided, "sqrt_n")


def best(how: str, size: Size, index: jax.Array, data: jax.Array) -> jax.Array:
    """Takes the "min" or "max" of each segment. An empty one gives the identity, such as -inf."""
    start = _full(size, index, data, identity(how, data.dtype))
    if is_empty(start.shape) or is_empty(data.shape):
        return start
    return extremum(Extremum(how, table_competes=False), start, index, data)


def fill_empty(result: jax.Array, index: jax.Array, fill: jax.Array) -> jax.Array:
    """Puts `fill` into the segments that no id names."""
    return jnp.where(slots.like(writes.count(result.shape[:1], index) > 0, result), result, fill)


def arg_best(how: str, size: Size, index: jax.Array, data: jax.Array) -> jax.Array:
    """Finds the first position of each segment's "min" or "max", or of its first NaN; -1 if it is empty."""
    data = pinned(lax.stop_gradient(data))
    won = (reads.take(best(how, size, index, data), index) == data) | (data != data)
    positions = slots.like(slots.positions_of(index), data)
    nowhere = extreme(positions.dtype, highest=True)
    first = best("min", size, index, jnp.where(won, positions, nowhere))
    return jnp.where(first == nowhere, -1, first).astype(int)
