"""Taking the effects out of a program, so that its results can be computed again."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import JaxprEqn, jaxprs_in_params

from xlaops._compat.versions import open_jaxpr
from xlaops._jaxpr.answers import is_one_answer, record, repeat
from xlaops._jaxpr.calls import CALLS, CONTROL_FLOW
from xlaops._jaxpr.editing import with_jaxpr
from xlaops._jaxpr.nesting import with_programs
from xlaops._jaxpr.walking import equations

_WRITES = ("swap", "addupdate")
_ON_REFS = ("get", "new_ref", "empty_ref", "freeze", "free_ref", *_WRITES)


def _is_ref(aval: Any) -> bool:
    return isinstance(aval, jax.ref.AbstractRef)


def _takes_ref(eqn: JaxprEqn) -> bool:
    return any(_is_ref(x.aval) for x in eqn.invars)


def _only_reports(eqn: JaxprEqn) -> bool:
    """As a print, a debug callback and a check do."""
    is_call = any(True for _ in jaxprs_in_params(eqn.params))
    return bool(eqn.effects) and not (eqn.outvars or is_call or _takes_ref(eqn))


def _can_repeat(eqn: JaxprEqn) -> bool:
    """A custom derivative may write to its ref, and so may a step that is replaced by its answer."""
    if _takes_ref(eqn):
        return eqn.primitive.name in (*_ON_REFS, *CONTROL_FLOW) and not is_one_answer(eqn)
    known = eqn.primitive.name in (*_ON_REFS, *CONTROL_FLOW, *CALLS)
    return known or not eqn.effects or _only_reports(eqn) or eqn.primitive.name == "io_callback"


def writes(program: Any) -> bool:
    """Tells whether it writes to a ref, such as a Variable's."""
    return any(eqn.primitive.name in _WRITES for eqn in equations(program))


def _silenced(gone: set[Any], program: Any) -> Any:
    """Drops the reports from a program. `gone` has their effects."""
    if gone.isdisjoint(program.effects):
        return program
    jaxpr = open_jaxpr(program)
    eqns = [
        with_programs(functools.partial(_silenced, gone), eqn).replace(effects=eqn.effects - gone)
        for eqn in jaxpr.eqns
        if not _only_reports(eqn)
    ]
    return with_jaxpr(program, jaxpr.replace(eqns=eqns, effects=jaxpr.effects - gone))


class Separated(NamedTuple):
    """A program in two parts.

    Attributes:
        once: It has the effects, and returns the answers of the callbacks. None if it only reads refs.
        pure: It gives the results, from `values` and then those answers, and works on copies of the refs.
        values: The inputs, with what each ref holds now in its place.
    """

    once: Any
    pure: Any
    values: list[jax.Array]


def split_effects(program: Any, inputs: Sequence[Any]) -> Separated | None:
    """Splits a program without constants. Returns None if it has an effect that cannot be repeated."""
    jaxpr, avals = open_jaxpr(program), program.in_avals
    if not all(map(_can_repeat, equations(jaxpr))):
        return None
    gone = {effect for eqn in filter(_only_reports, equations(jaxpr)) for effect in eqn.effects}
    once, answers = jax.make_jaxpr(lambda *x: record(program, *x)[1], return_shape=True)(*avals)

    def on_copies(*values: jax.Array) -> list[jax.Array]:
        copies = [
            jax.new_ref(x, kind=a.kind) if _is_ref(a) else x for a, x in zip(avals, values, strict=False)
        ]
        found = jax.tree.unflatten(jax.tree.structure(answers), values[len(avals) :])
        return list(repeat(_silenced(gone, jaxpr), found, *copies))

    types = [*(x.inner_aval if _is_ref(x) else x for x in avals), *once.out_avals]
    return Separated(
        once if gone or answers or writes(program) else None,
        jax.make_jaxpr(on_copies)(*types),
        [x[...] if _is_ref(aval) else x for aval, x in zip(avals, inputs, strict=True)],
    )
