"""Spellings that make XLA's CPU compiler emit better loops. They change speed and never a result."""

import math
from typing import Any

import jax
import numpy as np
from jax import lax

from xlaops._core.arrays import kind_of
from xlaops._core.limits import is_empty, is_static
from xlaops._core.meshes import is_sharded
from xlaops._core.platforms import on_platform

_UNROLLED_ROWS = range(16, 75)  # Shorter rows gain nothing from vectors, and LLVM leaves longer ones alone.
_UNROLL_BUDGET = 300  # LLVM unrolls a loop whole if that takes at most this many instructions.
_PLAIN_BODY = 4  # The fewest instructions in a loop's body.


def _has_short_rows(x: jax.Array) -> bool:
    short = x.ndim > 1 and is_static(x.shape[-1]) and x.shape[-1] in _UNROLLED_ROWS
    return short and not is_empty(x.shape) and not is_sharded(x)


def _behind_a_true_mask(x: jax.Array) -> jax.Array:
    code = lax.broadcasted_iota(np.int32, x.shape, x.ndim - 1) + 2
    for _ in range(math.ceil((_UNROLL_BUDGET / x.shape[-1] - _PLAIN_BODY) / 2)):
        code ^= code >> 1  # The Gray code maps only 1 to 1.
    return lax.select(code != 1, x, lax.full_like(x, 0))


def vectorised(x: jax.Array) -> jax.Array:
    """Returns `x`, computed with vector instructions even if its rows are short.

    LLVM unrolls a light loop over a short row before it vectorises, and the scalar code that remains is two
    or three times slower. A mask that it cannot prove true makes the loop too heavy to unroll.
    """
    return on_platform(x, cpu=_behind_a_true_mask, accelerator=lambda x: x) if _has_short_rows(x) else x


@jax.custom_jvp
def _tangent_vectorised(x: jax.Array) -> jax.Array:
    return x


_tangent_vectorised.defjvp(lambda primals, tangents: (primals[0], vectorised(tangents[0])))


def with_vectorised_gradient(x: jax.Array) -> jax.Array:
    """Returns `x`. The gradient that flows back through it is `vectorised`."""
    return _tangent_vectorised(x) if kind_of(x.dtype) == "float" and _has_short_rows(x) else x


def _unknown_zero(dtype: Any) -> jax.Array:
    """Keeps XLA from folding a reduction of several constant arrays, which takes it ten seconds a million."""
    return lax.optimization_barrier(np.zeros((), dtype))


def _add_pairs(left: tuple[jax.Array, ...], right: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
    return tuple(map(lax.add, left, right))


def _reduce_beside_zeros(*arrays: jax.Array) -> tuple[jax.Array, ...]:
    rank, zeros = arrays[0].ndim, [np.array(-0.0, x.dtype) for x in arrays]  # Adding -0.0 keeps every sign.
    padding = [(0, 0, 0)] * rank + [(1, 0, 0)]
    pairs = [lax.pad(x[..., None], zero, padding) for x, zero in zip(arrays, zeros, strict=True)]
    return tuple(
        lax.reduce(tuple(pairs), (*zeros[:-1], _unknown_zero(arrays[-1].dtype)), _add_pairs, (rank,))
    )


def in_one_loop(*arrays: jax.Array) -> tuple[jax.Array, ...]:
    """Returns numeric arrays of one shape, stored to memory by a single loop that shares their work.

    The only CPU loop with several outputs is a reduction, so each element is summed with a zero. The last
    array must hold integers.
    """
    return on_platform(
        *arrays, cpu=_reduce_beside_zeros, accelerator=lambda *xs: lax.optimization_barrier(xs)
    )


def count_true(mask: jax.Array, dtype: Any) -> jax.Array:
    """Sums a mask on the CPU. XLA stores the widened mask to sum it alone, and not to sum it as a pair."""
    wide = mask.astype(dtype)
    up, down = lax.reduce(
        (wide, -wide), (np.zeros((), dtype), _unknown_zero(dtype)), _add_pairs, range(mask.ndim)
    )
    return lax.max(up, -down)
