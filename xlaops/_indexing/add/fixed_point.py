"""Sums of float32 whose bits do not depend on the order, with no sort: integers add exactly in any order."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from xlaops._indexing import slots
from xlaops._indexing.product.scaled import times_power_of_two

_DIGITS = 27  # Binary digits that each term keeps, counted from the largest term of its slot.
_INFINITY, _NAN = 0x7F800000, 0x7FC00000


def sums(like: jax.Array, index: jax.Array, values: jax.Array) -> jax.Array:
    """Returns each slot's sum, or -0 if all its terms are zeros.

    A term is cut into a few integers, so small that the sum of all of them fits 31 bits. In a slot with an
    infinity, the first two count the positive and the negative ones instead.
    """
    bits = min(30 - (math.prod(index.shape[:-1]) - 1).bit_length(), 24)
    sizes = lax.bitcast_convert_type(jnp.abs(values), np.int32)
    peaks = slots.put("max", lax.full_like(like, 0, np.int32), index, sizes)
    own = slots.take(peaks, index, None)
    finite = own < _INFINITY
    rest, pieces = times_power_of_two(jnp.where(finite, values, 0), bits + 126 - (own >> 23)), []
    for _ in range(-(-_DIGITS // (bits + 1))):
        pieces.append(jnp.round(rest))
        rest = (rest - pieces[-1]) * 2.0 ** (bits + 1)
    for i, infinity in enumerate((np.inf, -np.inf)):
        pieces[i] += (values == infinity).astype(np.float32)
    zeros = lax.full_like(like, 0, np.int32, (*like.shape, len(pieces)))
    totals = slots.put("add", zeros, index, jnp.stack(pieces, -1).astype(np.int32))

    total = jnp.zeros_like(like)
    for i in reversed(range(len(pieces))):
        total = total * 2.0 ** -(bits + 1) + totals[..., i].astype(np.float32)
    total = times_power_of_two(total, (peaks >> 23) - 126 - bits)
    up, down = totals[..., 0] > 0, totals[..., 1] > 0
    special = jnp.where(
        (peaks > _INFINITY) | (up & down), np.int32(_NAN), peaks | (down.astype(np.int32) << 31)
    )
    total = jnp.where(peaks < _INFINITY, total, lax.bitcast_convert_type(special, np.float32))
    return jnp.where(peaks == 0, -0.0, total)
