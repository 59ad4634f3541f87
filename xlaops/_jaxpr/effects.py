"""Taking the effects out of a program, so that its results can be computed again."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import Jaxpr, JaxprEqn, jaxpr_as_fun, jaxprs_in_params

from xlaops._compat.versions import open_jaxpr
from xlaops._core.jaxprs import equations
from xlaops._jaxpr.calls import CALLS, CONTROL_FLOW, traced_at, with_programs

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
    """A callback may give another result the next time, and a custom derivative may write to its ref."""
    if _takes_ref(eqn):
        return eqn.primitive.name in (*_ON_REFS, *CONTROL_FLOW)
    return not eqn.effects or _only_reports(eqn) or eqn.primitive.name in (*_ON_REFS, *CONTROL_FLOW, *CALLS)


def writes(program: Any) -> bool:
    """Tells whether it writes to a ref, such as a Variable's."""
    return any(eqn.primitive.name in _WRITES for eqn in equations(open_jaxpr(program)))


def only_reads(program: Any) -> bool:
    """Tells whether it has no effect but to read refs."""
    return not writes(program) and not any(map(_only_reports, equations(open_jaxpr(program))))


def _silenced(gone: set[Any], program: Any) -> Any:
    """Drops the reports from a program. `gone` has their effects."""
    if gone.isdisjoint(program.effects):
        return program
    if not isinstance(program, Jaxpr):
        return program.replace(jaxpr=_silenced(gone, program.jaxpr))
    eqns = [
        with_programs(functools.partial(_silenced, gone), eqn).replace(effects=eqn.effects - gone)
        for eqn in program.eqns
        if not _only_reports(eqn)
    ]
    return program.replace(eqns=eqns, effects=program.effects - gone)


def without_effects(program: Any, inputs: Sequence[Any]) -> tuple[Any, list[jax.Array]] | None:
    """Returns a program with the same results that reports nothing and works on copies of the refs.

    Its inputs are returned too: in place of each ref, what that holds now. Returns None if the results may
    depend on another effect.
    """
    eqns = list(equations(open_jaxpr(program)))
    if not all(map(_can_repeat, eqns)):
        return None
    silent = _silenced({effect for eqn in eqns if _only_reports(eqn) for effect in eqn.effects}, program)
    avals = program.in_avals

    def on_copies(*values: jax.Array) -> list[jax.Array]:
        pairs = zip(avals, values, strict=True)
        return jaxpr_as_fun(silent)(*(jax.new_ref(x, kind=a.kind) if _is_ref(a) else x for a, x in pairs))

    values = [x[...] if _is_ref(aval) else x for aval, x in zip(avals, inputs, strict=True)]
    return traced_at(on_copies, [x.inner_aval if _is_ref(x) else x for x in avals]), values
