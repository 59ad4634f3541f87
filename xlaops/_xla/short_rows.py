"""Keeping the loop over a short row in vector code, on every supported JAX.

LLVM unrolls a light loop over a short row before it vectorises, and the scalar code that remains is two or
three times slower. A mask that it cannot prove true makes the loop too heavy to unroll.
"""

import math

import jax
import numpy as np
from jax import lax

from xlaops._choice import needs
from xlaops._choice.choice import Choice
from xlaops._choice.method import Method, Need, Rule, plain
from xlaops._choice.sites import Rows
from xlaops._choice.thresholds import CPU, CpuThresholds
from xlaops._compat.versions import OLD_CPU_COMPILER
from xlaops._core.arrays import kind_of
from xlaops._core.limits import is_empty

_UNROLL_BUDGET = 300  # LLVM unrolls a loop whole if that takes at most this many instructions.
_PLAIN_BODY = 4  # The fewest instructions in a loop's body.


def _behind_a_true_mask(x: jax.Array) -> jax.Array:
    """Passes the rows through a mask that is always true, which keeps LLVM from unrolling their loop."""
    width, one, first = max(x.shape[-1], CPU.vector), np.int32(1), np.int32(2)
    if width < CPU.long_row:  # In so short a loop, LLVM does not count what unrolling would make constant.
        first = lax.optimization_barrier(first)
    code = lax.add(lax.broadcasted_iota(np.int32, x.shape, x.ndim - 1), first)
    for _ in range(math.ceil((_UNROLL_BUDGET / width - _PLAIN_BODY) / 2)):
        code = lax.bitwise_xor(code, lax.shift_right_arithmetic(code, one))  # A Gray code: only 1 gives 1.
    return lax.select(lax.ne(code, one), x, lax.full_like(x, 0))


def _as_they_are(x: jax.Array) -> jax.Array:
    """Leaves the loop to the compiler."""
    return x


def _is_one_vector(s: Rows, t: CpuThresholds) -> bool:
    """A loop that the cores share unevenly tests its bounds, and then a row this short stays scalar."""
    uneven = s.static and math.prod(s.shape[:-1]) % 2 == 1 and math.prod(s.shape) > t.edge_chunk_elements
    return s.width == t.vector and not OLD_CPU_COMPILER and not uneven


_SHORT_ROWS = Rule(
    "rows of {long_row} to {longest_unrolled_row} elements, and from JAX 0.12 most of {vector}",
    lambda s, t: t.long_row <= s.width <= t.longest_unrolled_row or _is_one_vector(s, t),
)
_KNOWN_WIDTH = Need("rows of a known length", lambda s, _: s.width > 0)
_ROW_LOOP = Choice(
    "row_loop",
    "The loop that writes the rows of a gather or a gradient",
    Rows.of,
    Method("masked", _behind_a_true_mask, (_KNOWN_WIDTH, needs.UNSHARDED), cpu=_SHORT_ROWS),
    plain(_as_they_are),
)


def vectorised(x: jax.Array) -> jax.Array:
    """Returns `x`, computed with vector instructions even if its rows are short."""
    return _ROW_LOOP(x) if x.ndim > 1 and not is_empty(x.shape) else x


@jax.custom_jvp
def _tangent_vectorised(x: jax.Array) -> jax.Array:
    return x


_tangent_vectorised.defjvp(lambda primals, tangents: (primals[0], vectorised(tangents[0])))


def with_vectorised_gradient(x: jax.Array) -> jax.Array:
    """Returns `x`. The gradient that flows back through it is `vectorised`."""
    return _tangent_vectorised(x) if kind_of(x.dtype) == "float" else x
