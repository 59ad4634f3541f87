"""A route: edges from the rows of a table to the rows of a result, and the messages that they carry."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import lax

from xlaops._core.arrays import widen
from xlaops._core.limits import Size
from xlaops._indexing import reads, slots
from xlaops._indexing.meanings import identity
from xlaops._xla.bits import from_bits, movable

OPERATORS = {"add": lax.add, "min": lax.min, "max": lax.max}


class Ends(NamedTuple):
    """Some edges: their senders, their receivers, and a function that picks them from an array of all.

    An end is None if it is the edges themselves, all of them and in order. Reading there takes no gather.
    """

    senders: Any
    receivers: Any
    pick: Callable[[jax.Array], jax.Array]


EdgeRows = Callable[[Ends], jax.Array]  # A row for each of some edges. One with a bad end may hold anything.


class Layout(Protocol):
    """What is known of how the edges of each receiver lie."""

    @property
    def name(self) -> str: ...


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Named:
    """A `Layout` that needs no arrays to describe it."""

    name: str


ONE_EACH = Named("one each")  # Receivers that are the edges themselves.
UNPADDED = Named("unpadded")  # Edges of which only the number is known, and that none is padding.


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["senders", "receivers", "inward", "outward"],
    meta_fields=["num_senders", "num_receivers"],
)
@dataclasses.dataclass(frozen=True)
class Route:
    """Edges, as two vectors of row numbers. `inward` is their layout by receiver, `outward` by sender."""

    senders: jax.Array
    receivers: jax.Array
    num_senders: Size
    num_receivers: Size
    inward: Layout
    outward: Layout

    @property
    def ends(self) -> Ends:
        """All the edges."""
        senders = None if self.outward == ONE_EACH else self.senders
        return Ends(senders, None if self.inward == ONE_EACH else self.receivers, lambda x: x)

    def reversed(self) -> "Route":
        """Returns the route on which gradients flow back."""
        return Route(
            self.receivers, self.senders, self.num_receivers, self.num_senders, self.outward, self.inward
        )

    def without_loose_ends(self) -> "Route":
        """Makes both ends of an edge bad if either is."""
        if ONE_EACH in (self.inward, self.outward):  # Then they are already.
            return self
        good = is_row(self.senders, self.num_senders) & is_row(self.receivers, self.num_receivers)
        return dataclasses.replace(
            self, senders=jnp.where(good, self.senders, -1), receivers=jnp.where(good, self.receivers, -1)
        )


def is_row(ids: jax.Array, size: Size) -> jax.Array:
    """Tells which ids name one of `size` rows."""
    return slots.in_range(ids[..., None], (size,))


def rows_at(table: jax.Array, ids: jax.Array | None, fill: Any = None) -> jax.Array:
    """Reads rows, or with None all, in the dtype that sums accumulate in. A bad id reads `fill`, or any."""
    if ids is None:
        return widen(table)
    return widen(from_bits(reads.take_term(movable(table), ids[..., None], fill), table.dtype))


def masked(how: str, keep: jax.Array, rows: jax.Array) -> jax.Array:
    """Replaces the other rows by the identity."""
    return lax.select(slots.like(keep, rows), rows, lax.full_like(rows, identity(how, rows.dtype)))


def by_halving(how: str, x: jax.Array, dim: int = 1) -> jax.Array:
    """Reduces a dimension, by folding its second half onto its first again and again."""
    while (half := x.shape[dim] // 2) > 0:
        low, high, odd = (
            lax.slice_in_dim(x, *ends, axis=dim) for ends in [(0, half), (half, 2 * half), (-1, None)]
        )
        pairs = OPERATORS[how](low, high)
        x = jnp.concatenate([pairs, odd], dim) if x.shape[dim] % 2 else pairs
    return jnp.squeeze(x, dim)
