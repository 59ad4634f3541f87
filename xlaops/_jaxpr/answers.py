"""Recording what a program's `io_callback`s answer, and running it again on those answers."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax
from jax.extend.core import JaxprEqn
from jax.interpreters import ad

from xlaops._compat.versions import scan_operands
from xlaops._jaxpr.calls import PLAIN_CALLS, apply, body_of, evaluate
from xlaops._jaxpr.walking import inside

Arrays = Sequence[Any]


def asks(eqn: JaxprEqn) -> bool:
    """Tells whether it is or holds an `io_callback` with a result."""
    return any(x.primitive.name == "io_callback" and x.outvars for x in (eqn, *inside(eqn)))


def _kind(eqn: JaxprEqn) -> str | None:
    name = eqn.primitive.name
    if name in PLAIN_CALLS:
        return None if body_of(eqn) is None else "call"
    return name if name in ("scan", "cond") and not eqn.params.get("branches_platforms") else None


def is_one_answer(eqn: JaxprEqn) -> bool:
    """Tells whether its results are recorded whole, so that it does not run again."""
    return asks(eqn) and _kind(eqn) is None


def _run(program: Any, inputs: Arrays, ask: Callable[..., Arrays]) -> list[Any]:
    return evaluate(program, inputs, lambda eqn, *operands: (ask if asks(eqn) else apply)(eqn, *operands))


def _scan(eqn: JaxprEqn, operands: Arrays, run: Callable[..., Any], answers: Any) -> tuple[Arrays, Any]:
    """`run(answers, *inputs)` gives a step's results and its own answers."""
    consts, first, rows = scan_operands(eqn, operands)

    def step(carry: Arrays, now: Any) -> Any:
        results, found = run(now[0], *consts, *carry, *now[1])
        return results[: len(carry)], (results[len(carry) :], found)

    options = {key: eqn.params[key] for key in ("length", "reverse", "unroll")}
    last, (stacked, found) = lax.scan(step, first, (answers, rows), **options)
    return [*last, *stacked], found


def _recorded_branches(branches: Sequence[Any], index: Any, *operands: Any) -> tuple[Arrays, Any]:
    """The branches that are not taken answer zeros."""

    def zeros(branch: Any) -> Any:
        traced, shapes = jax.make_jaxpr(lambda: record(branch, *operands)[1], return_shape=True)()
        return jax.tree.unflatten(jax.tree.structure(shapes), map(ad.zeros_like_aval, traced.out_avals))

    silent = list(map(zeros, branches))

    def taken(number: int) -> Any:
        results, found = record(branches[number], *operands)
        return results, [*silent[:number], found, *silent[number + 1 :]]

    return lax.switch(index, [functools.partial(taken, i) for i in range(len(branches))])


def record(program: Any, *inputs: Any) -> tuple[Arrays, list[Any]]:
    """Runs a program. Returns its results, and a pytree of the answers."""
    answers = []

    def ask(eqn: JaxprEqn, *operands: Any) -> Arrays:
        match _kind(eqn):
            case "call":
                results, found = record(body_of(eqn), *operands)
            case "scan":
                results, found = _scan(eqn, operands, lambda _, *x: record(eqn.params["jaxpr"], *x), None)
            case "cond":
                results, found = _recorded_branches(eqn.params["branches"], *operands)
            case _:
                results = found = apply(eqn, *operands)
        answers.append(found)
        return results

    return _run(program, inputs, ask), answers


def repeat(program: Any, answers: Sequence[Any], *inputs: Any) -> Arrays:
    """Runs a program on the answers that `record` gave, and calls no `io_callback` for them."""
    remaining = iter(answers)

    def ask(eqn: JaxprEqn, *operands: Any) -> Arrays:
        found = next(remaining)
        match _kind(eqn):
            case "call":
                return repeat(body_of(eqn), found, *operands)
            case "scan":
                return _scan(eqn, operands, lambda *x: (repeat(eqn.params["jaxpr"], *x), None), found)[0]
            case "cond":
                pairs = zip(eqn.params["branches"], found, strict=True)
                return lax.switch(operands[0], [functools.partial(repeat, *x, *operands[1:]) for x in pairs])
        return found

    return _run(program, inputs, ask)
