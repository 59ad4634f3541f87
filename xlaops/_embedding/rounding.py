"""Stochastic rounding to half precision, so that steps below a table's resolution still add up."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from xlaops._indexing import slots
from xlaops._indexing.product.scaled import times_power_of_two


def _uniform(step: jax.Array, ids: jax.Array, rows: jax.Array) -> jax.Array:
    """Returns a number in [0, 1) for each element, which follows from the step and its place in the table."""
    of_row = slots.scrambled(
        slots.scrambled(step.astype(np.uint32) + np.uint32(0x9E3779B9)) ^ ids.astype(np.uint32)
    )
    bits = slots.like(of_row, rows)
    for dim in range(1, rows.ndim):
        bits = slots.scrambled(bits + lax.broadcasted_iota(np.uint32, rows.shape, dim))
    return (bits >> 8).astype(np.float32) * 2.0**-24


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def rounded_at_random(rows: jax.Array, dtype: Any, step: jax.Array, ids: jax.Array) -> jax.Array:
    """Rounds float32 rows up or down to `dtype`, with the odds that make the mean exact."""
    info = jnp.finfo(dtype)
    exponent = (lax.bitcast_convert_type(jnp.abs(rows), np.int32) >> 23) - 127
    last_digit = jnp.maximum(exponent, info.minexp) - info.nmant
    units = times_power_of_two(rows, -last_digit)
    below = jnp.floor(units)
    units = jnp.where(_uniform(step, ids, rows) < units - below, below + 1, below)
    return times_power_of_two(units, last_digit).astype(dtype)


@rounded_at_random.defjvp
def _(dtype: Any, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    """The derivative is that of the mean, as for any cast. `floor` would make it zero."""
    return rounded_at_random(primals[0], dtype, *primals[1:]), tangents[0].astype(dtype)
