"""Scattering the terms of a sum one by one. JAX adds the gradients of rows that are read twice first."""

import functools
from collections.abc import Callable

import jax
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn

from xlaops._jaxpr.calls import apply
from xlaops._jaxpr.dataflow import Atom, Dataflow
from xlaops._jaxpr.editing import Patch, calling, patched


def _terms(flow: Dataflow, total: Atom) -> list[Atom]:
    terms, waiting = [], [total]
    for x in waiting:
        eqn = flow.producer(x, "add_any")
        if eqn and len(flow.readers(eqn.outvars[0])) == 1:
            waiting += eqn.invars
        else:
            terms.append(x)
    return terms


def _one_by_one(
    eqn: JaxprEqn, count: int, operand: jax.Array, ids: jax.Array, *terms: jax.Array
) -> jax.Array:
    """Scatters the sum of the terms after the first `count`, and each of those into zeros of its own."""
    first, *others = ([functools.reduce(lax.add, terms[count:])] if terms[count:] else []) + [*terms[:count]]
    apart = (apply(eqn, lax.full_like(operand, 0), ids, rows)[0] for rows in others)
    return functools.reduce(lax.add, apart, apply(eqn, operand, ids, first)[0])


def scattered_apart(flow: Dataflow, jaxpr: Jaxpr, gains: Callable[[JaxprEqn], bool]) -> Jaxpr:
    """Gives a term a scatter-add of its own if `gains` says so of that scatter."""

    def patch(eqn: JaxprEqn) -> Patch | None:
        is_wide = eqn.primitive.name == "scatter-add" and eqn.outvars[0].aval.dtype.itemsize >= 4
        if not is_wide or len(terms := _terms(flow, eqn.invars[2])) < 2:
            return None
        apart = [x for x in terms if gains(eqn.replace(invars=[*eqn.invars[:2], x]))]
        operands = [*eqn.invars[:2], *apart, *(x for x in terms if not any(x is y for y in apart))]
        return (
            calling(functools.partial(_one_by_one, eqn, len(apart)), operands, eqn.outvars, eqn)
            if apart
            else None
        )

    return patched(jaxpr, patch)
