"""Writing a scan without its loop, so that rows can be followed through it."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, jaxpr_as_fun, jaxprs_in_params

from xlaops._compat.versions import open_jaxpr, scan_operands
from xlaops._jaxpr.by_rows.tracks import is_listed
from xlaops._jaxpr.calls import CALLS, apply, body_of, high_primitive
from xlaops._jaxpr.editing import pruned
from xlaops._jaxpr.walking import equations

_MOST_EQUATIONS = 1000  # Of a loop that is written out step by step, as each takes time to compile.
_MOST_GROWTH = 4  # Of the largest array, on a mesh.


def _terms(body: Any, carry: Any, result: Any) -> list[Any] | None:
    """Returns what a step adds to its carry, as to a weight's gradient. None if it has any other use."""
    terms: list[Any] = []
    while True:
        readers = [eqn for eqn in body.eqns for x in eqn.invars if x is carry]
        if len(readers) + sum(x is carry for x in body.outvars) != 1:
            return None
        if not readers:
            return terms if carry is result else None
        terms += [x for x in readers[0].invars if x is not carry]
        if readers[0].primitive.name not in ("add", "add_any") or terms[-1].aval.shape != carry.aval.shape:
            return None
        (carry,) = readers[0].outvars


def _is_known(eqn: JaxprEqn) -> bool:
    if high_primitive(eqn):
        return all(map(_is_known, equations(body_of(eqn))))
    return is_listed(eqn) or eqn.primitive.name in (*CALLS, "cond", "scan")


def _independent_terms(eqn: JaxprEqn) -> list[Any] | None:
    """Returns the terms of each carry, if no step depends on another and `vmap` cannot change one."""
    body = open_jaxpr(eqn.params["jaxpr"])
    _, carry, rows = scan_operands(eqn, body.invars)
    known = all(map(_is_known, equations(body)))
    terms = list(map(functools.partial(_terms, body), carry, body.outvars))
    return terms if known and rows and None not in terms else None


def _total(body: Any, in_each_step: Callable[..., list[jax.Array]], term: Any) -> jax.Array:
    """Sums a term over the steps. A product takes that sum in, or it would be stored for each step."""
    eqn = next((x for x in body.eqns if any(var is term for var in x.outvars)), None)
    if eqn and eqn.primitive.name == "transpose":
        return apply(eqn, _total(body, in_each_step, eqn.invars[0]))[0]
    if eqn and eqn.primitive.name == "dot_general":
        summed, batched = (
            [tuple(d + 1 for d in x) for x in pair] for pair in eqn.params["dimension_numbers"]
        )
        numbers = tuple((0, *x) for x in summed), tuple(batched)
        longer = eqn.replace(params=eqn.params | {"dimension_numbers": numbers})
        return apply(longer, *in_each_step(*eqn.invars))[0]
    return in_each_step(term)[0].sum(0, term.aval.dtype)


def _size(eqn: JaxprEqn) -> int:
    """Counts the equations that it would be without any loop."""
    inner = sum(_size(x) for jaxpr in jaxprs_in_params(eqn.params) for x in jaxpr.eqns)
    return (1 + inner) * (eqn.params["length"] if eqn.primitive.name == "scan" else 1)


def _all_at_once(terms: Sequence[Any], eqn: JaxprEqn, *operands: jax.Array) -> list[jax.Array]:
    (consts, carry, rows), program = scan_operands(eqn, operands), eqn.params["jaxpr"]
    body = open_jaxpr(program)

    def in_each_step(*atoms: Any) -> list[jax.Array]:
        step = functools.partial(jax.core.eval_jaxpr, pruned(body, atoms), program.consts)
        return jax.vmap(functools.partial(step, *consts, *carry))(*rows)

    total = functools.partial(_total, body, in_each_step)
    totals = (sum(map(total, some), x) for x, some in zip(carry, terms, strict=True))
    return [*totals, *in_each_step(*body.outvars[len(carry) :])]


def _step_by_step(eqn: JaxprEqn, *operands: jax.Array) -> list[jax.Array]:
    consts, carry, rows = scan_operands(eqn, operands)
    order, found = -1 if eqn.params["reverse"] else 1, []
    for i in range(eqn.params["length"])[::order]:
        row = (lax.index_in_dim(x, i, keepdims=False) for x in rows)
        results: Sequence[Any] = jaxpr_as_fun(eqn.params["jaxpr"])(*consts, *carry, *row)
        carry = list(results[: len(carry)])
        found.append(results[len(carry) :])
    return [*carry, *map(jnp.stack, zip(*found[::order], strict=True))]


def _largest(atoms: Iterable[Any]) -> int:
    return max((x.aval.size for x in atoms), default=0)


def _is_too_wide(eqn: JaxprEqn, program: Any) -> bool:
    """On a mesh no rows are taken in chunks, so the loop may be what keeps the arrays small."""
    if all(x.aval.sharding.mesh.empty for x in eqn.invars):
        return False
    inner = (x for step in equations(program) for x in step.outvars)
    return _largest(inner) > _MOST_GROWTH * _largest((*eqn.invars, *eqn.outvars))


def without_loop(eqn: JaxprEqn) -> Any:
    """Returns a program with the operands and the values of a scan, or None. It has no custom derivative."""
    if eqn.primitive.name != "scan" or eqn.effects or not eqn.params["length"]:
        return None
    terms = _independent_terms(eqn)
    if terms is None and _size(eqn) > _MOST_EQUATIONS:
        return None
    function = _step_by_step if terms is None else functools.partial(_all_at_once, terms)
    with eqn.ctx.manager:
        program = jax.make_jaxpr(functools.partial(function, eqn))(*(atom.aval for atom in eqn.invars))
    return None if _is_too_wide(eqn, program) else program
