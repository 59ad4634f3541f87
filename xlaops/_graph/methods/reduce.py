"""Reducing the messages of a route into its receivers, by what is known of how its edges lie."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from xlaops._choice import needs, rules
from xlaops._choice.choice import Choice
from xlaops._choice.method import Method, Need, Rule, plain
from xlaops._choice.sites import Slots
from xlaops._core.arrays import is_half
from xlaops._core.settings import is_op_determinism_enabled, op_determinism
from xlaops._graph.methods import lanes, scattered
from xlaops._graph.methods.prepared import Prepared
from xlaops._graph.methods.streamed import streamed
from xlaops._graph.route import ONE_EACH, EdgeRows, Ends, Route, masked
from xlaops._indexing.add.long_sums import STRETCH


def from_edges(route: Route, dtype: Any) -> Route:
    """Returns the route whose senders are the edges themselves, for rows of a dtype.

    Half precision is read like any other table, since one scatter would need a float32 copy of it all.
    """
    numbers = jnp.where(route.receivers >= 0, lax.iota(np.int32, len(route.receivers)), -1)
    inward = route.inward
    if isinstance(inward, Prepared):
        inward = dataclasses.replace(inward, senders=inward.levels[0][:2] if is_half(dtype) else None)
    elif not is_half(dtype):
        inward = scattered.STORED
    return Route(numbers, route.receivers, len(numbers), route.num_receivers, inward, ONE_EACH)


class _Stored(Slots):
    """Messages that lie in memory, in the order of the edges."""


def _site(route: Route, how: str, rows_of: EdgeRows) -> Slots:
    site = scattered.describe(route, how, rows_of)._replace(marks=(route.inward.name,))
    return _Stored(*site) if isinstance(route.inward, Prepared) and route.inward.senders is None else site


def _prepared(route: Route, how: str, rows_of: EdgeRows) -> jax.Array:
    """Gathers along the layout that the host has prepared, with no scatter."""
    assert isinstance(route.inward, Prepared)
    return route.inward.reduce(route, how, rows_of, by_lanes=True)


def _prepared_stored(route: Route, how: str, rows_of: EdgeRows) -> jax.Array:
    """The same with one gather, which compiles several times faster and stores the rows."""
    assert isinstance(route.inward, Prepared)
    return route.inward.reduce(route, how, rows_of, by_lanes=False)


def _at_once(route: Route, how: str, rows_of: EdgeRows) -> jax.Array:
    """Scatters all the messages: in order for `Edges`, whose sums always are."""
    with op_determinism(is_op_determinism_enabled() or isinstance(route.inward, Prepared)):
        return scattered.at_once(route, how, rows_of)


def _laid_out(name: str, text: str) -> Need:
    return Need(text, lambda site, _: name in site.marks)


_PREPARED = _laid_out(Prepared.name, "`Edges` of known ids")
_SHORT_ROWS = Rule("rows of up to {wide_slot} elements", lambda s, t: s.width <= t.wide_slot)
_UNCACHED = Rule(
    "a stored row for each edge, with over {message_elements} elements if short rows count as {vector}",
    lambda s, t: isinstance(s, _Stored) and s.updates * max(s.width, t.vector) > t.message_elements,
)
_FEW_STRETCHES = Need(f"up to {STRETCH**2:,} edges", lambda s, _: s.updates <= STRETCH**2)
_BAGS = _laid_out(lanes.BAGS.name, "bags of one length")
_SHORT = Need(f"up to {STRETCH:,} ids in a bag", lambda s, _: s.updates <= STRETCH * s.slots)
_EDGE_REDUCE = Choice(
    "edge_reduce",
    "Reducing gathered rows into bags, segments or the receivers of edges",
    _site,
    Method(
        "streamed", streamed, (_PREPARED, _FEW_STRETCHES, needs.KNOWN_SCATTER, needs.UNSHARDED), cpu=_UNCACHED
    ),
    Method("prepared_short", _prepared_stored, (_PREPARED,), everywhere=_SHORT_ROWS),
    Method("prepared", _prepared, (_PREPARED,), everywhere=rules.ALWAYS),
    Method("lanes", lanes.lane_by_lane, (_BAGS, _SHORT, needs.STATIC), cpu=rules.MANY_MESSAGES),
    Method("whole_bags", lanes.whole_bags, (_BAGS,), everywhere=rules.ALWAYS),
    Method(
        "chunks",
        scattered.by_chunks,
        (_laid_out(scattered.SCATTERED.name, "ids in any order"), needs.STATIC, needs.UNSHARDED),
        cpu=rules.MANY_MESSAGES,
    ),
    plain(_at_once),
)


def reduce(route: Route, how: str, rows_of: EdgeRows) -> jax.Array:
    """Takes the "add", "min" or "max" of each receiver's messages; of none, the identity."""
    if route.inward == ONE_EACH:  # There is nothing to combine.
        return masked(how, route.receivers >= 0, rows_of(route.ends))
    return _EDGE_REDUCE(route, how, rows_of)


def reduce_back(route: Route, rows_of: EdgeRows) -> jax.Array:
    """Sums each sender's messages."""
    return reduce(route.reversed(), "add", lambda at: rows_of(Ends(at.receivers, at.senders, at.pick)))
