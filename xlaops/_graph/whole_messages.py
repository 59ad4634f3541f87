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
from xlaops._graph import graphs
from xlaops._graph.messages import Work
from xlaops._graph.route import Route
from xlaops._indexing.add.long_sums import in_any_lane
from xlaops._jaxpr.by_rows.replay import without_padding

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


def _each(program: Any, *cases: Arrays) -> list[Arrays]:
    """Runs a program on each list of inputs, and compiles it once."""

    def one(number: jax.Array) -> Arrays:
        inputs = zip(*cases, strict=True)
        return jaxpr_as_fun(program)(
            *(x[0] if len(set(map(id, x))) == 1 else lax.select_n(number, *x) for x in inputs)
        )

    results = lax.map(one, jnp.arange(len(cases)))
    return [[x[i] for x in results] for i in range(len(cases))]


def _changes_messages(work: Work, route: Route, rows: Arrays, *cases: Arrays) -> list[jax.Array]:
    """Tells for each case whether its real messages differ from those of `rows`."""
    own = len(work.message.reads)
    messages, *others = _each(work.message.program, *(x[:own] for x in (rows, *cases)))

    def differs(x: jax.Array, y: jax.Array) -> jax.Array:
        return only_real(route, ~jnp.isclose(x, y, atol=0, equal_nan=True))

    return [_any(map(differs, messages, other)) for other in others]


def _closed_over_axes(work: Work, route: Route, inputs: Arrays) -> list[tuple[int, int]]:
    """Returns each closed-over array and axis that may run along the edges."""
    return [
        (i, axis)
        for i, (place, x) in enumerate(zip(work.message.reads, inputs, strict=False))
        if place == "shared" and not jax.dtypes.issubdtype(x.dtype, jax.dtypes.extended)
        for axis, size in enumerate(x.shape)
        if size == len(route.senders) and not varying_axes(route.receivers, but=varying_axes(x))
    ]


def _copies(work: Work, route: Route, inputs: Arrays, rows: Arrays, axes: Any) -> Arrays:
    """Returns the inputs with stand-ins, also along those of `axes` where they change no real message."""

    def filled(arrays: Arrays, i: int, axis: int, unless: Any = False) -> Arrays:
        x = jnp.moveaxis(with_stand_ins(route, "edges", jnp.moveaxis(arrays[i], axis, 0)), 0, axis)
        return [*arrays[:i], jnp.where(unless, arrays[i], x), *arrays[i + 1 :]]

    copies: Arrays = [with_stand_ins(route, place, x) for place, x in zip(work.reads, inputs, strict=True)]
    changes = _changes_messages(work, route, rows, *(filled(rows, *x) for x in axes)) if axes else []
    for (i, axis), changed in zip(axes, changes, strict=True):
        copies = filled(copies, i, axis, unless=changed)
    return copies


def _nudged(given: jax.Array, filled: jax.Array) -> jax.Array:
    """Returns an input with other stand-ins."""
    if given is filled or not jax.dtypes.issubdtype(given.dtype, jnp.inexact):
        return given
    return jnp.where(given == filled, filled, filled * (15 / 16))


def _moved(x: jax.Array, y: jax.Array) -> jax.Array:
    """Where both are finite, and differ by more than the order of a GPU's sums explains."""
    finite = jnp.isfinite(x) & jnp.isfinite(y)
    return finite & (abs(x - y) > 1e-5 * jnp.where(finite, abs(x), 0).max(initial=0))


def _mended(work: Work, route: Route, rows: Arrays, copies: Arrays, found: Arrays) -> Arrays:
    """Takes a derivative again with stand-ins. Keeps it if neither it nor a real message depends on them."""
    own, any_real = len(work.message.reads), _any([route.receivers >= 0])
    others = [
        x if i < own or place == "shared" else only_real(route, x)
        for i, (place, x) in enumerate(zip(work.reads, copies, strict=True))
    ]

    def counted(place: str, x: jax.Array) -> jax.Array:
        return jnp.where(any_real, x, jnp.zeros((), x.dtype)) if place == "shared" else only_real(route, x)

    cases = [others, [*map(_nudged, rows[:own], others), *others[own:]], *[copies] * ("shared" in work.sums)]
    again, nudged, *repeated = (list(map(counted, work.sums, run)) for run in _each(work.program, *cases))
    depends = _changes_messages(work, route, rows, others)[0] | _any(map(_moved, again, nudged))
    if repeated:  # A stand-in's cotangent of zero makes an infinite sum NaN. Counted, it stays infinite.
        again = [jnp.where(jnp.isnan(x) & jnp.isinf(y), y, x) for x, y in zip(again, *repeated, strict=True)]
    return [jnp.where(depends | jnp.isfinite(x), x, y) for x, y in zip(found, again, strict=True)]


def as_written(work: Work, route: Route, inputs: Arrays) -> Arrays:
    """Returns the results for all the edges. A derivative that singular padding spoils is mended."""
    rows = [with_zeros(route, place, x) for place, x in zip(work.reads, inputs, strict=True)]
    found = jaxpr_as_fun(work.program)(*rows)
    if work.origin is None:
        return found

    def attempt(axes: Any, found: Arrays) -> Arrays:
        spoilt = _any([route.receivers < 0]) & _any(~jnp.isfinite(x) for x in found)

        def mended() -> Arrays:
            again = _mended(work, route, rows, _copies(work, route, inputs, rows, axes), found)
            return [jnp.where(spoilt, x, y) for x, y in zip(again, found, strict=True)]

        return lax.cond(in_any_lane(spoilt), mended, lambda: list(found))

    # Closed-over arrays come last, as a weight may be as long as the edges by chance.
    found, axes = attempt([], found), _closed_over_axes(work, route, inputs)
    return attempt(axes, found) if axes else found


def witnesses(work: Work, route: Route, inputs: Arrays) -> Arrays:
    """Runs the program where `checkify`, which does not look inside a sweep, finds it."""
    inputs = list(map(for_witness, inputs))

    def run() -> Arrays:
        return jaxpr_as_fun(work.program)(*map(functools.partial(with_stand_ins, route), work.reads, inputs))

    def no_edge() -> Arrays:
        return list(map(ad.zeros_like_aval, work.program.out_avals))

    return lax.cond(in_any_lane(_any([route.receivers >= 0])), run, no_edge)
