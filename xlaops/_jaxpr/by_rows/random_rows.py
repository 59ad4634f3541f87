"""Drawing some rows of a random array, without drawing the others."""

import math
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn
from jax.extend.random import threefry2x32_p


def can_draw_rows(eqn: JaxprEqn) -> bool:
    """Tells whether an equation draws bits that are each a hash of one key and a position of 32 bits."""
    if eqn.primitive.name != "random_bits" or not jax.config.values.get("jax_threefry_partitionable", True):
        return False
    key: Any = eqn.invars[0].aval
    small = eqn.params["bit_width"] <= 32 and math.prod(eqn.params["shape"]) <= 2**32
    return str(key.dtype) == "key<fry>" and not key.shape and small


def draw_rows(eqn: JaxprEqn, key: jax.Array, numbers: jax.Array, count: int) -> jax.Array:
    """Returns the rows at `numbers`, of the `count` that the equation would draw."""
    first, *rest = eqn.params["shape"]
    width = first // count * math.prod(rest)
    places = numbers.astype(np.uint32)[:, None] * np.uint32(width) + lax.iota(np.uint32, width)[None]
    words = (lax.broadcast(word, places.shape) for word in jax.random.key_data(key))
    bits = lax.bitwise_xor(*threefry2x32_p.bind(*words, lax.full_like(places, 0), places))
    return bits.astype(f"uint{eqn.params['bit_width']}").reshape(first // count * len(numbers), *rest)
