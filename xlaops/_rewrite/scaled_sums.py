"""The sum, for each receiver, of its senders' rows, each multiplied or divided by some factors in turn.

The factors are never combined first: `0 * 1e20 * 1e20` is 0, and `0 * (1e20 * 1e20)` is NaN. The sum is a
primitive so that a derivative has just the terms that JAX's has. `linear_map` adds terms that are zero, and
beside an infinity those become NaN.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir

from xlaops._core.arrays import widen
from xlaops._indexing import slots
from xlaops._indexing.add import ordered
from xlaops._sparse.methods.reduce import reduce
from xlaops._sparse.methods.scattered import EDGE_DOTS
from xlaops._sparse.route import Ends, Route, rows_at

_scaled_sum_p = Primitive("xlaops_scaled_sum")
Divides = tuple[bool, ...]  # For each factor, whether it divides.


def _scaled(rows: jax.Array, at: Ends, factors: Sequence[jax.Array], divides: Divides) -> jax.Array:
    for factor, divide in zip(factors, divides, strict=True):
        each = slots.like(at.pick(factor), rows) if factor.ndim else factor
        rows = rows / each if divide else rows * each
    return rows


def _sums(divides: Divides, route: Route, table: jax.Array, *factors: jax.Array) -> jax.Array:
    return reduce(route, "add", lambda at: _scaled(rows_at(table, at.senders), at, factors, divides))


def _products(read: Any, divides: Divides, before: int, arrays: Sequence[jax.Array], at: Ends) -> jax.Array:
    """Multiplies the rows that reach one factor by the gradient that comes back to it."""
    table, grad, *others = arrays
    sent, received = (
        read(x.reshape(len(x), -1), ids) for x, ids in ((table, at.senders), (grad, at.receivers))
    )
    sent = _scaled(sent, at, others[:before], divides[:before])
    return sent * _scaled(received, at, others[before:][::-1], divides[before:][::-1])


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _factor_gradient(divides: Divides, before: int, route: Route, *arrays: jax.Array) -> jax.Array:
    """Takes the table, the gradient of the sums and the other factors, of which `before` come earlier."""
    return EDGE_DOTS(route, (1,), functools.partial(_products, rows_at, divides, before, arrays))


@functools.partial(_factor_gradient.defjvp, symbolic_zeros=True)
def _(divides: Divides, before: int, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    route, *arrays = primals
    moving = {i: x for i, x in enumerate(tangents[1:]) if not isinstance(x, SymbolicZero)}

    def read(table: jax.Array, ids: jax.Array) -> jax.Array:
        return ordered.take_linear(widen(table), ids[:, None])

    def at_once(some: dict[int, jax.Array]) -> jax.Array:
        every = [some.get(i, x) for i, x in enumerate(arrays)]
        return _products(read, divides, before, every, route.ends).sum(1)

    tangent = jax.jvp(at_once, ({i: arrays[i] for i in moving},), (moving,))[1]
    return _factor_gradient(divides, before, *primals), tangent


class _Operand(NamedTuple):
    """An array. It has a leading axis for each `vmap` that `mapped` marks, the outermost first."""

    array: Any
    mapped: tuple[bool, ...]


@dataclasses.dataclass(frozen=True)
class _Plan:
    """What the operands mean. They are the route's leaves, then the table, then the factors."""

    route: Any
    divides: Divides
    backward: bool = False

    def run(self, function: Callable[..., jax.Array], operands: Sequence[_Operand]) -> jax.Array:
        """Returns `function(route, *others)`, with a leading axis for each `vmap`."""

        def call(*arrays: jax.Array) -> jax.Array:
            route = jax.tree.unflatten(self.route, arrays[: self.route.num_leaves])
            return function(route.reversed() if self.backward else route, *arrays[self.route.num_leaves :])

        for level in reversed(range(len(operands[0].mapped))):
            call = jax.vmap(call, tuple(0 if x.mapped[level] else None for x in operands))
        return call(*(x.array for x in operands))

    def bind(self, operands: Sequence[_Operand]) -> jax.Array:
        """Returns the sums."""
        arrays, mapped = zip(*operands, strict=True)
        sums = functools.partial(_sums, self.divides)
        program = jax.make_jaxpr(lambda *xs: self.run(sums, list(map(_Operand, xs, mapped))))(*arrays)
        return _scaled_sum_p.bind(*arrays, plan=self, mapped=mapped, program=program)


def _run(*arrays: jax.Array, program: Any, **_: Any) -> jax.Array:
    return jaxpr_as_fun(program)(*arrays)[0]


def _jvp(primals: Any, tangents: Any, *, plan: _Plan, mapped: Any, program: Any) -> tuple[Any, Any]:
    operands, terms = list(map(_Operand, primals, mapped)), []
    for i, tangent in enumerate(tangents):
        if isinstance(tangent, ad.Zero):
            continue
        k, parts, divides = i - plan.route.num_leaves - 1, [tangent], plan.divides
        if k >= 0 and divides[k]:  # In the order of JAX's own rule for a divisor.
            parts = [-tangent, lax.integer_pow(primals[i], -2)]
            divides = (*divides[:k], False, False, *divides[k + 1 :])
        changed = [*operands[:i], *(_Operand(x, mapped[i]) for x in parts), *operands[i + 1 :]]
        terms.append(dataclasses.replace(plan, divides=divides).bind(changed))
    result = _scaled_sum_p.bind(*primals, plan=plan, mapped=mapped, program=program)
    return result, functools.reduce(lax.add, terms)


def _transpose(cotangent: Any, *arrays: Any, plan: _Plan, mapped: Any, program: Any) -> list[Any]:
    if isinstance(cotangent, ad.Zero):
        return [None] * len(arrays)
    (linear,) = (i for i, x in enumerate(arrays) if ad.is_undefined_primal(x))
    operands, count, aval = list(map(_Operand, arrays, mapped)), plan.route.num_leaves, arrays[linear].aval
    route, (table, *factors), k = operands[:count], operands[count:], linear - count - 1
    grad = _Operand(cotangent, (True,) * len(table.mapped))
    if linear == count:
        found = _Plan(plan.route, plan.divides[::-1], not plan.backward).bind([*route, grad, *factors[::-1]])
    else:
        gradient = functools.partial(_factor_gradient, plan.divides[:k] + plan.divides[k + 1 :], k)
        found = plan.run(gradient, [*route, table, grad, *factors[:k], *factors[k + 1 :]])
    found = found.sum([level for level, has_axis in enumerate(mapped[linear]) if not has_axis])
    found = found.sum(-1) if found.ndim > aval.ndim else found  # One factor serves every edge.
    return [found.astype(aval.dtype) if i == linear else None for i in range(len(arrays))]


def _batched(arrays: Any, dims: Any, *, plan: _Plan, mapped: Any, program: Any) -> tuple[jax.Array, int]:
    operands = [
        _Operand(x if dim is None else jnp.moveaxis(x, dim, 0), (dim is not None, *inner))
        for x, dim, inner in zip(arrays, dims, mapped, strict=True)
    ]
    return plan.bind(operands), 0


_scaled_sum_p.def_impl(_run)
_scaled_sum_p.def_abstract_eval(lambda *_, program, **__: program.out_avals[0])
mlir.register_lowering(_scaled_sum_p, mlir.lower_fun(_run, multiple_results=False))
_scaled_sum_p.is_high = lambda *_, **__: False  # type: ignore[method-assign]  # Its lowering expands it.
ad.primitive_jvps[_scaled_sum_p] = _jvp
ad.primitive_transposes[_scaled_sum_p] = _transpose
batching.primitive_batchers[_scaled_sum_p] = _batched


def scaled_sums(route: Route, table: jax.Array, factors: Sequence[jax.Array], divides: Divides) -> jax.Array:
    """Sums in the dtype that sums accumulate in, which the factors have too. No edge may have a bad end.

    A factor is one number, or one for each edge.
    """
    leaves, structure = jax.tree.flatten(route)
    return _Plan(structure, divides).bind([_Operand(x, ()) for x in (*leaves, table, *factors)])
