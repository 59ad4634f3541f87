"""Segment ops that take several passes over the rows. Each takes `(size, index, data)`."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from xlaops._core.arrays import widen
from xlaops._core.limits import Size, is_empty, surely_at_most
from xlaops._indexing import reads, slots, writes
from xlaops._indexing.add.long_sums import STRETCH, partial_sums
from xlaops._indexing.add.lookup import lookup
from xlaops._indexing.reductions import best, mean, total
from xlaops._indexing.runs import Runs
from xlaops._xla.fusion import fence

_SHORT = 1024  # Up to this many rows, one correction of an outlying pivot is enough.


def _kept(size: Size, index: jax.Array, data: jax.Array, otherwise: float) -> jax.Array:
    """Widens the rows, and replaces the dropped ones, which may hold NaN."""
    return fence(jnp.where(slots.like(slots.in_range(index, (size,)), data), widen(data), otherwise))


def logsumexp(size: Size, index: jax.Array, data: jax.Array) -> jax.Array:
    """Takes the logarithm of each segment's sum of exponentials. An infinite result has gradient 0."""
    rows = _kept(size, index, data, -np.inf)
    peaks = best("max", size, index, lax.stop_gradient(rows))
    finite = jnp.isfinite(peaks)
    shifted = jnp.where(
        reads.take(finite, index), rows - reads.take(jnp.where(finite, peaks, 0), index), -np.inf
    )
    return (peaks + jnp.log(jnp.where(finite, total(size, index, jnp.exp(shifted)), 1))).astype(data.dtype)


def _pivots(size: Size, index: jax.Array, rows: jax.Array) -> jax.Array:
    """Returns a number near each segment's mean. If its rows are all equal, it is exactly their value."""
    positions = slots.positions_of(index)
    last = best("max", size, index, positions)[:, None]
    pivots = reads.take(slots.flatten(index, rows)[1], last)
    if surely_at_most(positions.size, _SHORT):
        return pivots
    if not surely_at_most(positions.size, STRETCH * partial_sums(rows, positions.size, size)):
        rough = mean(size, index, rows)  # Where sums are long, an outlier is too bad a start.
        pivots = jnp.where(jnp.isfinite(rough) & (4 * abs(pivots - rough) > abs(rough)), rough, pivots)
    return fence(pivots + mean(size, index, rows - reads.take(pivots, index)))


def _variance(size: Size, index: jax.Array, data: jax.Array) -> jax.Array:
    """Subtracting a number near the mean first is exact, however large the mean is."""
    rows = _kept(size, index, data, 0)
    rows -= reads.take(_pivots(size, index, lax.stop_gradient(rows)), index)
    rows += lookup(-mean(size, index, rows), index)  # A negated gradient would cost a GPU its atomic add.
    return mean(size, index, rows * rows)


def variance(size: Size, index: jax.Array, data: jax.Array) -> jax.Array:
    """Takes the mean square of each segment's distances from its mean."""
    return _variance(size, index, data).astype(data.dtype)


def deviation(size: Size, index: jax.Array, data: jax.Array) -> jax.Array:
    """Takes the square root of the variance."""
    return safe_sqrt(_variance(size, index, data)).astype(data.dtype)


def safe_sqrt(x: jax.Array) -> jax.Array:
    """The square root, with gradient 0 at 0."""
    return jnp.where(x == 0, 0, jnp.sqrt(jnp.where(x == 0, 1, x)))


def ranks(size: Size, index: jax.Array) -> jax.Array:
    """Numbers the rows of each segment in order; a dropped row gets -1."""
    if is_empty(index.shape):
        return lax.full_like(index[..., 0], -1, jax.dtypes.canonicalize_dtype(int))
    runs = Runs.of(index.reshape(-1, 1), (size,))
    positions = slots.positions_of(runs.keys)
    starts = lax.cummax(jnp.where(runs.same_run(1), 0, positions))
    found = jnp.where(runs.keys[:, 0] < 0, -1, positions - starts)
    return (
        writes.put("update", positions, runs.order, found, unique=True).reshape(index.shape[:-1]).astype(int)
    )
