"""Running a message that is not proved to keep edges apart, as it was written, on all the edges."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import jaxpr_as_fun
from jax.interpreters import ad

from xlaops._core.meshes import on_any_shard, resharded_if_explicit, varying_axes
from xlaops._core.witness import for_witness
from xlaops._jaxpr.replay import without_padding
from xlaops._sparse import graphs
from xlaops._sparse.messages import Work
from xlaops._sparse.route import Route

Arrays = Sequence[jax.Array]


def only_real(route: Route, rows: jax.Array) -> jax.Array:
    """Puts zeros into the padding of an array with a row for each edge."""
    return without_padding(route.receivers >= 0, rows)


def with_zeros(route: Route, place: str, x: jax.Array) -> jax.Array:
    """Reads an input for every edge, as `at_senders` and `at_receivers` do."""
    if place in ("edges", "shared"):
        return x
    towards = route if place == "receivers" else route.reversed()
    return graphs.launch(graphs.at_receivers, None, len(route.senders), towards, x)


def with_stand_ins(route: Route, place: str, x: jax.Array) -> jax.Array:
    """Reads an input for every edge. A real edge stands in for padding, where zeros might be singular."""
    if place == "shared":
        return x
    rows = graphs.launch(graphs.rows_for_message, place, len(route.senders), route, x)
    rows = resharded_if_explicit(rows, jax.typeof(x).sharding) if place == "edges" else rows
    any_real = (route.receivers >= 0).any()
    if not (axes := varying_axes(any_real)):
        return rows
    # A shard that holds only padding borrows an edge, as the program may sum over the shards.
    firsts = lax.all_gather(lax.stop_gradient(rows[0]), axes)
    return jnp.where(any_real, rows, firsts[lax.all_gather(any_real, axes).argmax()])


def _any(flags: Any) -> jax.Array:
    """All shards get one answer, as they must take a branch together if it sums over them."""
    return on_any_shard(functools.reduce(jnp.logical_or, (x.any() for x in flags)))


@jax.custom_batching.custom_vmap
def _in_any_graph(flag: jax.Array) -> jax.Array:
    """Returns one flag for a whole `vmap`. With one for each graph, `cond` would run both of its branches."""
    return flag


_in_any_graph.def_vmap(lambda _, __, flags: (_in_any_graph(flags.any()), False))


def _without_singular_padding(
    work: Work, route: Route, inputs: Arrays, rows: Arrays, found: Arrays
) -> Arrays:
    """Takes a derivative again with stand-ins, and keeps it if they leave the real messages as they are."""
    own = len(work.message.reads)
    copies = [with_stand_ins(route, place, x) for place, x in zip(work.reads, inputs, strict=True)]
    others = [
        x if i < own or place == "shared" else only_real(route, x)
        for i, (place, x) in enumerate(zip(work.reads, copies, strict=True))
    ]
    messages = (jaxpr_as_fun(work.message.program)(*x[:own]) for x in (rows, others))
    differ = _any(
        only_real(route, ~jnp.isclose(x, y, atol=0, equal_nan=True)) for x, y in zip(*messages, strict=True)
    )
    any_real = _any([route.receivers >= 0])

    def mended(place: str, x: jax.Array, repeated: jax.Array) -> jax.Array:
        if place != "shared":
            return only_real(route, x)
        # A stand-in's cotangent of zero makes an infinite derivative NaN. Counted again, it stays infinite.
        x = jnp.where(jnp.isnan(x) & jnp.isinf(repeated), repeated, x)
        return jnp.where(any_real, x, jnp.zeros((), x.dtype))

    run = jaxpr_as_fun(work.program)
    results = run(*others)
    again = map(mended, work.sums, results, run(*copies) if "shared" in work.sums else results)
    return [jnp.where(differ, x, y) for x, y in zip(found, again, strict=True)]


def as_written(work: Work, route: Route, inputs: Arrays) -> Arrays:
    """Returns the results for all the edges. A derivative that zeros in the padding make NaN is mended."""
    rows = [with_zeros(route, place, x) for place, x in zip(work.reads, inputs, strict=True)]
    found = jaxpr_as_fun(work.program)(*rows)
    if work.origin is None:
        return found
    spoilt = _any([route.receivers < 0]) & _any(map(jnp.isnan, found))

    def mended() -> Arrays:
        again = _without_singular_padding(work, route, inputs, rows, found)
        return [jnp.where(spoilt, x, y) for x, y in zip(again, found, strict=True)]

    return lax.cond(_in_any_graph(spoilt), mended, lambda: found)


def witnesses(work: Work, route: Route, inputs: Arrays) -> Arrays:
    """Runs the program where `checkify`, which does not look inside a sweep, finds it."""
    inputs = list(map(for_witness, inputs))

    def run() -> Arrays:
        return jaxpr_as_fun(work.program)(*map(functools.partial(with_stand_ins, route), work.reads, inputs))

    def no_edge() -> Arrays:
        return list(map(ad.zeros_like_aval, work.program.out_avals))

    return lax.cond(_in_any_graph(_any([route.receivers >= 0])), run, no_edge)
