"""The segment reductions, as kernels on the scatter core. Each takes `(size, index, data)`."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from xlaops._core.arrays import extreme, kind_of, widen
from xlaops._core.limits import Size, is_empty
from xlaops._indexing import modes, slots
from xlaops._indexing.extrema.methods import Extremum
from xlaops._indexing.extrema.rule import extremum


def _full(size: Size, index: jax.Array, data: jax.Array, value: object) -> jax.Array:
    return lax.full_like(data, value, shape=(size, *data.shape[index.ndim - 1 :]))  # type: ignore[arg-type]


def total(size: Size, index: jax.Array, data: jax.Array) -> jax.Array:
    """Sums each segment."""
    return modes.scatter("add", _full(size, index, data, 0), index, data)


def product(size: Size, index: jax.Array, data: jax.Array) -> jax.Array:
    """Multiplies each segment."""
    return modes.scatter("mul", _full(size, index, data, 1), index, data)


def _scaled(
    size: Size, index: jax.Array, data: jax.Array, scale: Callable[[jax.Array], jax.Array]
) -> jax.Array:
    sums = total(size, index, widen(data))
    counts = jnp.maximum(slots.count((size,), index), 1).astype(sums.dtype)
    return lax.div(sums, slots.like(scale(counts), sums)).astype(data.dtype)


def mean(size: Size, index: jax.Array, data: jax.Array) -> jax.Array:
    """Averages each segment. Integers truncate toward zero."""
    if kind_of(data.dtype) == "integer" and data.dtype.itemsize < 4:  # Their sums and counts would wrap.
        return mean(size, index, data.astype(np.int32)).astype(data.dtype)
    return _scaled(size, index, data, lambda counts: counts)


def sqrt_n(size: Size, index: jax.Array, data: jax.Array) -> jax.Array:
    """Sums each segment and divides by the square root of its length."""
    return _scaled(size, index, data, jnp.sqrt)


def best(how: str, size: Size, index: jax.Array, data: jax.Array) -> jax.Array:
    """Takes the "min" or "max" of each segment. An empty one gives the identity, such as -inf."""
    start = _full(size, index, data, extreme(data.dtype, highest=how == "min"))
    if is_empty(start.shape) or is_empty(data.shape):
        return start
    return extremum(Extremum(how, table_competes=False), start, index, data)


def fill_empty(result: jax.Array, index: jax.Array, fill: jax.Array) -> jax.Array:
    """Puts `fill` into the segments that no id names."""
    return jnp.where(slots.like(slots.count(result.shape[:1], index) > 0, result), result, fill)


def arg_best(how: str, size: Size, index: jax.Array, data: jax.Array) -> jax.Array:
    """Finds the first position of each segment's "min" or "max", or of its first NaN; -1 if it is empty."""
    data = lax.stop_gradient(data)
    won = (slots.take(best(how, size, index, data), index) == data) | (data != data)
    positions = slots.like(slots.positions_of(index), data)
    nowhere = extreme(positions.dtype, highest=True)
    first = best("min", size, index, jnp.where(won, positions, nowhere))
    return jnp.where(first == nowhere, -1, first).astype(int)
