"""The sum, minimum or maximum of `table[senders] * weights` for each receiver, with its derivatives.

A tangent is again such a sum, over the edges that count. Its transposes are the same sum along the reversed
route, and a dot product for each edge, whose own transposes are such sums.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero

from xlaops._core.arrays import kind_of, widen
from xlaops._core.derivatives import linear_map
from xlaops._graph.methods.reduce import reduce, reduce_back
from xlaops._graph.methods.scattered import EDGE_DOTS
from xlaops._graph.route import ONE_EACH, Ends, Route, is_row, masked, rows_at
from xlaops._indexing import slots
from xlaops._indexing.add import ordered
from xlaops._indexing.extrema.ties import divided
from xlaops._xla.fusion import fence, pinned, sealed

Weights = jax.Array | None


def _weighted(rows: jax.Array, weights: Weights, at: Ends) -> jax.Array:
    return rows if weights is None else rows * slots.like(widen(at.pick(weights)), rows)


class _Contest(NamedTuple):
    """The inputs and the result of a minimum or maximum."""

    table: jax.Array
    weights: Weights
    best: jax.Array

    def ties(self, at: Ends) -> jax.Array:
        return _weighted(rows_at(self.table, at.senders, 0), self.weights, at) == rows_at(
            self.best, at.receivers
        )


def _value(how: str, route: Route, table: jax.Array, weights: Weights) -> jax.Array:
    if how == "add":
        return reduce(
            route.without_loose_ends(), how, lambda at: _weighted(rows_at(table, at.senders), weights, at)
        )
    return reduce(route, how, lambda at: _weighted(rows_at(table, at.senders, 0), weights, at))


_differentiable = jax.custom_jvp(_value, nondiff_argnums=(0,))


def _dots(
    route: Route, axes: tuple[int, ...], sent: jax.Array, received: jax.Array, counted: Any = None
) -> jax.Array:
    def products(at: Ends) -> jax.Array:
        # A CPU reads flat rows several times faster.
        pairs = (received, at.receivers), (sent, at.senders)
        rows = lax.mul(*(rows_at(x.reshape(len(x), -1), ids) for x, ids in pairs)).reshape(
            -1, *sent.shape[1:]
        )
        return counted(rows, at) if counted else rows

    return masked("add", is_row(route.senders, route.num_senders), EDGE_DOTS(route, axes, products))


def _tangent(route: Route, contest: _Contest | None, primals: Any, tangents: Any) -> jax.Array:
    def counted(rows: jax.Array, at: Ends) -> jax.Array:
        return rows if contest is None else jnp.where(contest.ties(at), rows, 0)

    def rows_of(table: jax.Array, weights: Weights, at: Ends) -> jax.Array:
        return counted(_weighted(rows_at(table, at.senders), weights, at), at)

    def quick(table: jax.Array, weights: Weights) -> jax.Array:
        return reduce(route, "add", functools.partial(rows_of, table, weights))

    def plain(table: jax.Array, weights: Weights) -> jax.Array:
        rows = ordered.take_linear(widen(table), route.senders[:, None])
        zeros = lax.full_like(rows, 0, shape=(route.num_receivers, *rows.shape[1:]))
        rows = counted(_weighted(rows, weights, route.ends), route.ends)
        return ordered.sum_linear(zeros, route.receivers[:, None], rows)

    def to_table(grad: jax.Array) -> jax.Array:
        sums = reduce_back(route, lambda at: counted(_weighted(rows_at(grad, at.receivers), weights, at), at))
        return sums.astype(table.dtype)

    def to_weights(grad: jax.Array) -> jax.Array:
        axes = tuple(k for k in range(1, table.ndim) if k >= weights.ndim or weights.shape[k] == 1)
        return _dots(route, axes, table, grad, counted).reshape(weights.shape).astype(weights.dtype)

    (table, weights), (table_dot, weights_dot), terms = primals, tangents, []
    if not isinstance(table_dot, SymbolicZero):
        terms.append(
            linear_map(lambda x: plain(x, weights), lambda x: quick(x, weights), to_table, table_dot)
        )
    if weights is not None and not isinstance(weights_dot, SymbolicZero):
        terms.append(
            linear_map(lambda w: plain(table, w), lambda w: quick(table, w), to_weights, weights_dot)
        )
    return functools.reduce(lax.add, terms)


@functools.partial(_differentiable.defjvp, symbolic_zeros=True)
def _(how: str, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    route, *inputs = primals
    if how != "add":
        inputs = jax.tree.map(pinned, inputs)
    result = _differentiable(how, route, *inputs)
    if how == "add":
        return result, _tangent(route.without_loose_ends(), None, inputs, tangents[1:])
    contest = lax.stop_gradient(_Contest(inputs[0], inputs[1], result))
    # XLA would store the gathers that the value shares. Stored rows need none, and the fence would copy them.
    apart = contest if route.outward == ONE_EACH else contest._replace(table=fence(contest.table))
    ties = reduce(route, "add", lambda at: apart.ties(at).astype("int32"))
    # Each loop below reads the pinned inputs, so none may join the caller's, in either direction.
    weights_dot = sealed(tangents[2]) if isinstance(tangents[2], jax.Array) else tangents[2]
    tangent = _tangent(route.without_loose_ends(), contest, inputs, (tangents[1], weights_dot))
    return sealed(result), divided(sealed(tangent), sealed(ties))


def reduce_along(how: str, route: Route, table: jax.Array, weights: Weights = None) -> jax.Array:
    """Takes the "add", "min" or "max", in the dtype that sums accumulate in. No array may be empty."""
    inexact = kind_of(table.dtype) in ("float", "complex")
    return (_differentiable if inexact else _value)(how, route, table, weights)


@jax.custom_jvp
def dots_along(route: Route, sent: jax.Array, received: jax.Array) -> jax.Array:
    """For each edge, sums the product of its two rows over their last axis. Padding is bad at both ends."""
    return _dots(route, (sent.ndim - 1,), sent, received)


def _dots_tangent(route: Route, tangent: jax.Array, received: jax.Array) -> jax.Array:
    def plain(sent: jax.Array) -> jax.Array:
        ends = zip((sent, received), (route.senders, route.receivers), strict=True)
        return lax.mul(*(ordered.take_linear(widen(x), ids[:, None]) for x, ids in ends)).sum(-1)

    def to_senders(grad: jax.Array) -> jax.Array:
        return _value("add", route.reversed(), received, grad).astype(tangent.dtype)

    return linear_map(plain, lambda sent: _dots(route, (sent.ndim - 1,), sent, received), to_senders, tangent)


@functools.partial(dots_along.defjvp, symbolic_zeros=True)
def _(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    route, sent, received = primals
    sides = (route, tangents[1], received), (route.reversed(), tangents[2], sent)
    terms = [_dots_tangent(*side) for side in sides if not isinstance(side[1], SymbolicZero)]
    return dots_along(*primals), functools.reduce(lax.add, terms)
