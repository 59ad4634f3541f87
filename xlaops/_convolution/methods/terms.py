"""Long sums of arrays, of which one loop takes as many as compile quickly."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence

import jax
from jax import lax

from xlaops._convolution.methods.cells import evenly, repeated
from xlaops._convolution.methods.pieces import own_zeros
from xlaops._convolution.methods.positions import Index, digits

UNROLLED = 27


def summed(
    sizes: Sequence[int], term: Callable[..., jax.Array], like: jax.Array, most: int = UNROLLED
) -> jax.Array:
    """Returns the sum of `term(*position)` over a box of `sizes`, `most` at a time.

    A position may lie beyond the box, and `term` must then give 0.
    """
    lengths: list[int] = []  # Of the part of the box that one loop has.
    for size in reversed(sizes):
        lengths.insert(0, evenly(size, max(most // math.prod(lengths), 1))[1])
    counts = [-(-size // length) for size, length in zip(sizes, lengths, strict=True)]

    def part(turn: Index) -> jax.Array:
        sides = ([i * n + j for j in range(n)] for i, n in zip(digits(turn, counts), lengths, strict=True))
        each = list(itertools.starmap(term, itertools.product(*sides)))
        chains = (functools.reduce(lax.add, each[i::2]) for i in range(min(len(each), 2)))
        return functools.reduce(lax.add, chains)  # One chain would wait for each addition in turn.

    if math.prod(counts) == 1:
        return part(0)
    zeros = own_zeros(jax.eval_shape(lambda: term(*[0] * len(sizes))).shape, like.dtype, like)
    return repeated(math.prod(counts), lambda turn, y: y + part(turn), zeros)
