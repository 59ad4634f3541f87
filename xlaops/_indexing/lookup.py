"""Reading slots differentiably. The gradient is a scatter-add, so it follows the rules for sums."""

import jax
import jax.numpy as jnp

from xlaops._core.arrays import widen
from xlaops._core.derivatives import Differentiable, Point
from xlaops._indexing import ordered, slots


def _backward(_: None, point: Point, grad: jax.Array) -> tuple[jax.Array]:
    wide = widen(grad)
    zeros = jnp.zeros_like(point.inputs[0], wide.dtype)
    return (ordered.sum_linear(zeros, point.fixed, wide).astype(grad.dtype),)


_lookup = Differentiable(lambda _, index, table: slots.take(table, index), _backward)


def lookup(table: jax.Array, index: jax.Array) -> jax.Array:
    """Reads slots; a bad index reads 0."""
    return _lookup(None, index, table)
