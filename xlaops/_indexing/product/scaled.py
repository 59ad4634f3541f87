"""Floats as a mantissa and a power of two, for products whose parts would leave the range of the dtype."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from xlaops._core.arrays import kind_of


def times_power_of_two(x: jax.Array, exponent: jax.Array) -> jax.Array:
    """Returns `x * 2**exponent`, exactly. It is linear in `x`, and the power itself need not be in range."""
    info = jnp.finfo(x.dtype)
    exponent = jnp.clip(exponent, 2 * info.minexp, -2 * info.minexp)
    for part in (exponent >> 1, exponent - (exponent >> 1)):
        bits = (part + (info.maxexp - 1)).astype(f"i{info.bits // 8}") << info.nmant
        power = lax.bitcast_convert_type(bits, info.dtype)
        x = lax.complex(x.real * power, x.imag * power) if kind_of(x.dtype) == "complex" else x * power
    return x


def log2_near_1(x: jax.Array) -> jax.Array:
    """For `x` within a factor of √2 of 1. The series of atanh vectorises where a CPU's logarithm does not."""
    ratio = (x - 1) / (x + 1)  # Under 0.18 in size, so each term of the series adds 5 bits.
    series = jnp.zeros_like(x)
    for power in range(jnp.finfo(x.dtype).nmant // 5 * 2 + 1, 0, -2):
        series = series * (ratio * ratio) + 2 / math.log(2) / power
    return ratio * series


def _size(x: jax.Array) -> jax.Array:
    return jnp.maximum(jnp.abs(x.real), jnp.abs(x.imag)) if kind_of(x.dtype) == "complex" else jnp.abs(x)


def is_normal(x: jax.Array) -> jax.Array:
    """Tells where `x` is finite, and not so small that it has lost digits."""
    size, info = _size(x), jnp.finfo(x.dtype)
    return (size >= info.tiny) & (size <= info.max)


class Scaled(NamedTuple):
    """`mantissa * 2**exponent`. The mantissa is near 1 in magnitude, unless it is 0, infinite or NaN."""

    mantissa: jax.Array
    exponent: jax.Array

    @classmethod
    def of(cls, x: jax.Array) -> "Scaled":
        """Splits real or complex floats."""
        info = jnp.finfo(x.dtype)
        bits = lax.bitcast_convert_type(_size(lax.stop_gradient(x)), f"i{info.bits // 8}")
        exponent = jnp.where(is_normal(x), (bits >> info.nmant).astype(np.int32) - (info.maxexp - 1), 0)
        return cls(times_power_of_two(x, -exponent), exponent)

    def times(self, other: "Scaled") -> "Scaled":
        """Multiplies."""
        return Scaled(self.mantissa * other.mantissa, self.exponent + other.exponent)

    def over(self, other: "Scaled") -> "Scaled":
        """Divides."""
        return Scaled(self.mantissa / other.mantissa, self.exponent - other.exponent)

    def value(self) -> jax.Array:
        """Returns the number, which is 0 or infinite if it is out of range."""
        return times_power_of_two(*self)
