"""Working on a chunk of rows at a time, so that what is computed from them stays in a core's cache."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

T = TypeVar("T")


class Chunk(NamedTuple):
    """`length` rows from `start`.

    All chunks have one length, so the last may overlap the one before. Its first `seen` rows have then been
    worked on already, and a sum must skip them or count them twice.
    """

    start: jax.Array
    length: int
    seen: jax.Array

    def of(self, x: jax.Array) -> jax.Array:
        """Returns these rows of an array."""
        return lax.dynamic_slice_in_dim(x, self.start, self.length, allow_negative_indices=False)

    def fresh(self, ids: jax.Array) -> jax.Array:
        """Returns these rows of some indices, with -1 in those that have been seen."""
        ids = self.of(ids)
        return jnp.where(lax.broadcasted_iota(self.seen.dtype, ids.shape, 0) >= self.seen, ids, -1)


def chunk_length(count: int, width: float, elements: int) -> int:
    """Returns how many rows hold about that many elements. There are three chunks or more."""
    return max(min(int(elements // width), count // 3), 1)


def in_chunks(
    step: Callable[[T, Chunk], T], carry: T, count: int, length: int, span: tuple[Any, Any] | None = None
) -> T:
    """Folds `step` over the chunks of `count` rows in order: all, or those numbered in `range(*span)`."""

    def turn(i: jax.Array, carry: T) -> T:
        start = lax.min(i * length, count - length)
        return step(carry, Chunk(start, length, i * length - start))

    first, stop = span or (0, -(-count // length))
    return lax.fori_loop(first, stop, turn, carry)
