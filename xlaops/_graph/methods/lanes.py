"""Edges that are laid out as a matrix, with a row for each receiver. They need no scatter.

A *lane* is a column of that matrix. Sums are spelt out term by term, so that their order is fixed.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from xlaops._choice.thresholds import CPU
from xlaops._core.unchecked import unchecked
from xlaops._graph.methods.scattered import describe
from xlaops._graph.route import OPERATORS, EdgeRows, Ends, Named, Route, by_halving, is_row, masked
from xlaops._indexing.meanings import identity

BAGS = Named("equal bags")  # Receivers that have equally many edges, one receiver after another.


def fold(how: str, terms: Sequence[jax.Array]) -> jax.Array:
    """Reduces arrays in pairs."""
    if len(terms) == 1:
        return terms[0]
    return OPERATORS[how](fold(how, terms[: len(terms) // 2]), fold(how, terms[len(terms) // 2 :]))


def real(route: Route, how: str, rows_of: EdgeRows, at: Ends) -> jax.Array:
    """Returns the messages of some edges, with the identity for padding."""
    return masked(how, is_row(at.receivers, route.num_receivers), rows_of(at))


def whole_bags(route: Route, how: str, rows_of: EdgeRows) -> jax.Array:
    """Reads a row for each id, and reduces those of each bag."""
    rows = real(route, how, rows_of, route.ends)
    return by_halving(how, rows.reshape(route.num_receivers, -1, *rows.shape[1:]))


def lane_by_lane(route: Route, how: str, rows_of: EdgeRows) -> jax.Array:
    """Reads a few rows of every bag in one loop, and stores only their total."""
    length = len(route.senders) // route.num_receivers
    steps = -(-length // CPU.lanes)
    lanes = -(-length // steps)

    def term(lane: jax.Array) -> jax.Array:
        def pick(x: jax.Array) -> jax.Array:
            return unchecked(lax.dynamic_index_in_dim)(  # The last step has lanes past the end.
                x.reshape(-1, length), lane, 1, False, allow_negative_indices=False
            )

        receivers = jnp.where(lane < length, pick(route.receivers), -1)
        return real(route, how, rows_of, Ends(pick(route.senders), receivers, pick))

    def step(i: jax.Array, total: jax.Array) -> jax.Array:
        return fold(how, [total, *(term(i * lanes + lane) for lane in range(lanes))])

    site = describe(route, how, rows_of)
    start = lax.full_like(route.senders, identity(how, site.dtype), site.dtype, site.table)
    return lax.fori_loop(0, steps, step, start)
