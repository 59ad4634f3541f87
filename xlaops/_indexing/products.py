"""Scatter multiplication and division, with gradients that allow zeros and duplicates."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from xlaops._core.arrays import kind_of
from xlaops._core.derivatives import Differentiable, Point
from xlaops._indexing import ordered, slots
from xlaops._indexing.lookup import lookup


def _product(unique: bool, index: jax.Array, table: jax.Array, factors: jax.Array) -> jax.Array:
    return ordered.combine("mul", table, index, factors, unique=unique)


def _product_backward(unique: bool, point: Point, grad: jax.Array) -> tuple[jax.Array, jax.Array]:
    index, (table, factors) = point.fixed, point.inputs
    cofactors = slots.take(table, index, unique=True) if unique else lookup(table, index)
    if not unique:
        cofactors *= ordered.product_of_others(table.shape, index, factors)
    cofactors = _where_written(table, index, cofactors, 0)
    total = multiply(jnp.ones_like(table), index, factors, unique=unique)
    return grad * total, ordered.take_linear(grad, index) * cofactors


def _where_written(table: jax.Array, index: jax.Array, values: jax.Array, otherwise: int) -> jax.Array:
    return jnp.where(slots.like(slots.in_range(index, table.shape), values), values, otherwise)


def _quotient(unique: bool, index: jax.Array, table: jax.Array, divisors: jax.Array) -> jax.Array:
    """Divides once by the product; where that leaves the range of normal floats, by one divisor at a time."""
    total = _product(unique, index, jnp.ones_like(table), divisors)
    magnitude, info = jnp.abs(total), jnp.finfo(total.dtype)
    normal = (magnitude >= info.tiny) & (magnitude <= info.max)
    quotient = jnp.where(normal, table / total, _product(unique, index, table, 1 / divisors))
    return jnp.where(total == 1, table, quotient)  # Complex division by 1 would spoil an infinity.


def _quotient_backward(unique: bool, point: Point, grad: jax.Array) -> tuple[jax.Array, jax.Array]:
    index, (table, divisors) = point.fixed, point.inputs
    total = multiply(jnp.ones_like(table), index, divisors, unique=unique)
    slope = -lookup(point.output, index) / _where_written(table, index, divisors, 1)
    return grad / total, ordered.take_linear(grad, index) * slope


def _integer_quotient(table: jax.Array, index: jax.Array, divisors: jax.Array) -> jax.Array:
    """Truncating divisions compose into one by the product, and a product that overflows leaves 0."""
    unsigned = np.dtype(f"u{table.dtype.itemsize}")
    magnitudes = jnp.abs(divisors).astype(unsigned)
    total = slots.put("mul", jnp.ones(table.shape, unsigned), index, magnitudes)
    estimate = ordered.combine("mul", jnp.ones(table.shape, np.float32), index, magnitudes.astype(np.float32))
    exact = (total != 0) & (total.astype(np.float32) > 0.75 * estimate)  # A wrapped product is under half.
    quotient = lax.div(jnp.abs(table).astype(unsigned), jnp.where(exact, total, 1)).astype(table.dtype)
    return jnp.where(exact, quotient * slots.put("mul", jnp.sign(table), index, jnp.sign(divisors)), 0)


_multiply = Differentiable(_product, _product_backward)
_divide = Differentiable(_quotient, _quotient_backward)


def multiply(table: jax.Array, index: jax.Array, factors: jax.Array, *, unique: bool = False) -> jax.Array:
    """Multiplies factors into slots."""
    return _multiply(unique, index, table, factors)


def divide(table: jax.Array, index: jax.Array, divisors: jax.Array, *, unique: bool = False) -> jax.Array:
    """Divides slots. Integers truncate toward zero, and a zero integer divisor gives 0."""
    if kind_of(table.dtype) == "integer":
        return _integer_quotient(table, index, divisors)
    return _divide(unique, index, table, divisors)
