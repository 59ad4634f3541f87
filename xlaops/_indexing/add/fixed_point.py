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


def _pieces(values: jax.Array, peaks: jax.Array, count: int, bits: int) -> jax.Array:
    """Cuts each value into `count` signed integers of `bits` digits, lowest first, along a new last axis."""
    sizes = lax.bitcast_convert_type(jnp.abs(values), np.int32)
    digits = (sizes & 0x7FFFFF) | (jnp.minimum(sizes >> 23, 1) << 23)
    shift = count * bits - 24 - (_exponent(peaks) - _exponent(sizes))
    lost = jnp.clip(-shift, 0, 25)
    digits, shift = (digits + (1 << lost >> 1)) >> lost, jnp.maximum(shift, 0)
    place = lax.broadcasted_iota(np.int32, (*values.shape, count), values.ndim)
    digits, up, negative = digits[..., None], shift[..., None] - place * bits, (values < 0)[..., None]
    pieces = jnp.where(up >= 0, digits << up, digits >> -up) & (2**bits - 1)
    infinite = (sizes == _INFINITY)[..., None] & (place == negative.astype(np.int32))
    return jnp.where(
        (peaks < _INFINITY)[..., None], jnp.where(negative, -pieces, pieces), infinite.astype(np.int32)
    )


def _exponent(sizes: jax.Array) -> jax.Array:
    return jnp.maximum(sizes >> 23, 1)


def sums(like: jax.Array, index: jax.Array, values: jax.Array) -> jax.Array:
    """Returns each slot's sum, or -0 if all its terms are zeros.

    A term is cut into a few integers, so small that the sum of all of them fits 31 bits. In a slot with an
    infinity, the first two count the positive and the negative ones instead.
    """
    bits = min(31 - (math.prod(index.shape[:-1]) - 1).bit_length(), 24)
    count, sizes = -(-_DIGITS // bits), lax.bitcast_convert_type(jnp.abs(values), np.int32)
    peaks = slots.put("max", lax.full_like(like, 0, np.int32), index, sizes)
    zeros = lax.full_like(like, 0, np.int32, (*like.shape, count))
    totals = slots.put("add", zeros, index, _pieces(values, slots.take(peaks, index, None), count, bits))

    total = jnp.zeros_like(like)
    for i in range(count):
        total = total * 2.0**-bits + totals[..., i].astype(np.float32)
    total = times_power_of_two(total, _exponent(peaks) - 126 - bits)
    up, down = totals[..., 0] > 0, totals[..., 1] > 0
    special = jnp.where(
        (peaks > _INFINITY) | (up & down), np.int32(_NAN), peaks | (down.astype(np.int32) << 31)
    )
    total = jnp.where(peaks < _INFINITY, total, lax.bitcast_convert_type(special, np.float32))
    return jnp.where(peaks == 0, -0.0, total)
