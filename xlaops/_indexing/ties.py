"""Counting the ties of a scatter min or max. That is a second scatter, so the CPU avoids or shrinks it."""

import functools
import math
from typing import Any

import jax
import numpy as np
from jax import lax

from xlaops._core.limits import index_dtype, surely_at_most
from xlaops._core.loops import count_true
from xlaops._core.meshes import is_sharded
from xlaops._core.platforms import on_platform
from xlaops._indexing import slots


def _add_up(dtype: Any, result_dtype: Any, index: jax.Array, won: jax.Array, kept: jax.Array) -> jax.Array:
    return slots.put("add", kept.astype(dtype), index, won.astype(dtype)).astype(result_dtype)


def count_ties(index: jax.Array, won: jax.Array, kept: jax.Array, decided: jax.Array) -> jax.Array:
    """Returns how many values reach each element's result. Where none does, the count is 0 or 1.

    Args:
        index: The slot of each update.
        won: 1 where an update equals the result.
        kept: Where the table's own value does.
        decided: Elements that are sure to have a winner. Only narrow slots use it.
    """
    most = math.prod(index.shape[:-1]) + 1
    dtype = index_dtype(most)
    if is_sharded(index, won, kept):
        return _add_up(dtype, dtype, index, won, kept)
    short = np.uint16 if slots.is_wide(kept, index) and surely_at_most(most, 2**16 - 1) else dtype
    exact = functools.partial(_add_up, dtype, short)

    def on_cpu(index: jax.Array, won: jax.Array, kept: jax.Array) -> jax.Array:
        if not slots.is_wide(kept, index):
            no_ties = count_true(won, dtype) + count_true(kept, dtype) == count_true(decided, dtype)
            return lax.cond(no_ties, lambda *_: lax.full_like(kept, 1, dtype), exact, index, won, kept)
        if short == np.uint16:
            return _add_up(short, short, index, won, kept)
        fits_bytes = slots.count(slots.sizes_of(kept, index), index).max() < 255
        return lax.cond(fits_bytes, functools.partial(_add_up, np.uint8, dtype), exact, index, won, kept)

    return on_platform(index, won, kept, cpu=on_cpu, accelerator=exact)
