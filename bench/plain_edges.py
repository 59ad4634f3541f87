"""The methods of `Edges`, as a JAX user would write them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from xlaops._catalogue.plain import PLAIN

Array = jax.Array


class PlainEdges(NamedTuple):
    """Edges without padding, among `size` nodes. Each method is gathers and `jax.ops`."""

    senders: Array
    receivers: Array
    size: int

    def at_senders(self, nodes: Array) -> Array:
        """As `Edges.at_senders`."""
        return nodes[self.senders]

    def at_receivers(self, nodes: Array) -> Array:
        """As `Edges.at_receivers`."""
        return nodes[self.receivers]

    def reduce(self, values: Array, how: str = "sum") -> Array:
        """As `Edges.reduce`."""
        if how != "sqrt_n":
            return getattr(PLAIN.math, f"unsorted_segment_{how}")(values, self.receivers, self.size)
        return self.reduce(values) / jnp.sqrt(jnp.maximum(self.reduce(jnp.ones_like(values[:, :1])), 1))

    def dot(self, sent: Array, received: Array) -> Array:
        """As `Edges.dot`."""
        return (sent[self.senders] * received[self.receivers]).sum(-1)

    def softmax(self, scores: Array) -> Array:
        """As `Edges.softmax`."""
        return PLAIN.math.unsorted_segment_softmax(scores, self.receivers, self.size)

    def aggregate(self, nodes: Array, how: str = "sum", weights: Array | None = None) -> Array:
        """As `Edges.aggregate`, with weights that lack only the last dimension."""
        return self.reduce(nodes[self.senders] * (1 if weights is None else weights[..., None]), how)

    def propagate(self, message: Callable[..., Array], sent: Any, received: Array, how: str = "sum") -> Array:
        """As `Edges.propagate`."""
        return self.reduce(message(jax.tree.map(self.at_senders, sent), received[self.receivers], None), how)
