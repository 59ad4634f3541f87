"""The sum, for each receiver, of its senders' rows, each multiplied or divided by some factors in turn.

The factors are never combined first: `0 * 1e20 * 1e20` is 0, and `0 * (1e20 * 1e20)` is NaN. The sum is a
primitive so that a derivative has just the terms that JAX's has. `linear_map` adds terms that are zero, and
beside an infinity those become NaN.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.interpreters import ad

from xlaops._core.arrays import widen
from xlaops._graph.methods.reduce import reduce
from xlaops._graph.methods.scattered import EDGE_DOTS
from xlaops._graph.route import Ends, Route, rows_at
from xlaops._indexing import slots
from xlaops._indexing.add import ordered
from xlaops._jaxpr.primitives import ByPosition, Operand, Operands, PlanPrimitive, under_vmaps

Divides = tuple[bool, ...]  # For each factor, whether it divides.


def _scaled(rows: jax.Array, at: Ends, factors: Sequence[jax.Array], divides: Divides) -> jax.Array:
    for factor, divide in zip(factors, divides, strict=True):
        each = slots.like(at.pick(factor), rows) if factor.ndim else factor
        rows = rows / each if divide else rows * each
    return rows


def _sums(divides: Divides, route: Route, table: jax.Array, *factors: jax.Array) -> jax.Array:
    table, _ = lax.optimization_barrier((table, factors))  # XLA would store gathers that two sums share.
    return reduce(route, "add", lambda at: _scaled(rows_at(table, at.senders), at, factors, divides))


def _products(read: Any, divides: Divides, before: int, arrays: Sequence[jax.Array], at: Ends) -> jax.Array:
    """Multiplies the rows that reach one factor by the gradient that comes back to it."""
    table, grad, *others = arrays
    sent, received = (
        read(x.reshape(len(x), -1), ids).reshape(-1, *x.shape[1:])
        for x, ids in ((table, at.senders), (grad, at.receivers))
    )
    sent = _scaled(sent, at, others[:before], divides[:before])
    return sent * _scaled(received, at, others[before:][::-1], divides[before:][::-1])


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _factor_gradient(divides: Divides, before: int, route: Route, *arrays: jax.Array) -> jax.Array:
    """Takes the table, the gradient of the sums and the other factors, of which `before` come earlier."""
    return EDGE_DOTS(
        route, (arrays[0].ndim - 1,), functools.partial(_products, rows_at, divides, before, arrays)
    )


@functools.partial(_factor_gradient.defjvp, symbolic_zeros=True)
def _(divides: Divides, before: int, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    route, *arrays = primals
    moving = {i: x for i, x in enumerate(tangents[1:]) if not isinstance(x, SymbolicZero)}

    def read(table: jax.Array, ids: jax.Array) -> jax.Array:
        return ordered.take_linear(widen(table), ids[:, None])

    def at_once(some: dict[int, jax.Array]) -> jax.Array:
        every = [some.get(i, x) for i, x in enumerate(arrays)]
        return _products(read, divides, before, every, route.ends).sum(-1)

    tangent = jax.jvp(at_once, ({i: arrays[i] for i in moving},), (moving,))[1]
    return _factor_gradient(divides, before, *primals), tangent


@dataclasses.dataclass(frozen=True)
class _Plan:
    """What the operands mean. They are the route's leaves, then the table, then the factors."""

    route: Any
    divides: Divides
    backward: bool = False

    @property
    def content(self) -> "_Plan":
        return self

    def apply(self, function: Callable[..., jax.Array], *arrays: jax.Array) -> jax.Array:
        route = jax.tree.unflatten(self.route, arrays[: self.route.num_leaves])
        return function(route.reversed() if self.backward else route, *arrays[self.route.num_leaves :])

    def __call__(self, *arrays: jax.Array) -> list[jax.Array]:
        return [self.apply(functools.partial(_sums, self.divides), *arrays)]


def _jvp(plan: _Plan, operands: Operands, tangents: ByPosition) -> ByPosition:
    terms = []
    for i, (tangent, mapped) in tangents.items():
        k, parts, divides = i - plan.route.num_leaves - 1, [tangent], plan.divides
        if k >= 0 and divides[k]:  # In the order of JAX's own rule for a divisor.
            parts = [-tangent, lax.integer_pow(operands[i].array, -2)]
            divides = (*divides[:k], False, False, *divides[k + 1 :])
        changed = [*operands[:i], *(Operand(x, mapped) for x in parts), *operands[i + 1 :]]
        terms += _SCALED_SUM(dataclasses.replace(plan, divides=divides), changed)
    return {0: functools.reduce(lax.add, terms)}


def _transpose(plan: _Plan, operands: Operands, cotangents: ByPosition) -> ByPosition:
    (linear,) = (i for i, x in enumerate(operands) if ad.is_undefined_primal(x.array))
    count, (unknown, mapped), grad = plan.route.num_leaves, operands[linear], cotangents[0]
    route, (table, *factors), k = operands[:count], operands[count:], linear - count - 1
    if linear == count:
        back = _Plan(plan.route, plan.divides[::-1], not plan.backward)
        (found,) = _SCALED_SUM(back, [*route, grad, *factors[::-1]])
    else:
        gradient = functools.partial(_factor_gradient, plan.divides[:k] + plan.divides[k + 1 :], k)
        others = [*route, table, grad, *factors[:k], *factors[k + 1 :]]
        found = under_vmaps(functools.partial(plan.apply, gradient), others)
        if unknown.aval.ndim == sum(mapped):  # One factor serves every edge.
            found = found.sum(range(len(mapped), found.ndim))
    return {linear: found}


_SCALED_SUM = PlanPrimitive("xlaops_scaled_sum", _jvp, _transpose)


def scaled_sums(
    route: Route, table: jax.Array, factors: Sequence[jax.Array], divides: Divides, by_heads: bool
) -> jax.Array:
    """Sums in the dtype that sums accumulate in, which the factors have too. No edge may have a bad end.

    A factor is one number, or one for each edge. `by_heads`, it is one for each edge and each
    index of the first dimension of a row.
    """
    leaves, structure = jax.tree.flatten(route)
    rows = table.reshape(*table.shape[: 1 + by_heads], -1)
    (sums,) = _SCALED_SUM(_Plan(structure, divides), list(map(Operand, (*leaves, rows, *factors))))
    return sums.reshape(len(sums), *table.shape[1:])
