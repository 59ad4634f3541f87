"""Taking the effects out of a program, so that its results can be computed again."""

from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, jaxpr_as_fun, jaxprs_in_params

from xlaops._compat.versions import open_jaxpr
from xlaops._core.jaxprs import equations
from xlaops._jaxpr.calls import traced_at

_WRITES = ("swap", "addupdate")
_ON_REFS = ("get", "new_ref", "empty_ref", "freeze", "free_ref", *_WRITES)
_CALLS = ("jit", "closed_call", "eval_jaxpr", "remat2", "checkpoint", "scan", "while", "cond")
_CUSTOM = ("custom_jvp_call", "custom_vjp_call")


def _is_ref(aval: Any) -> bool:
    return isinstance(aval, jax.ref.AbstractRef)


def _takes_ref(eqn: JaxprEqn) -> bool:
    return any(_is_ref(x.aval) for x in eqn.invars)


def _only_reports(eqn: JaxprEqn) -> bool:
    """As a print, a debug callback and a check do."""
    return bool(eqn.effects) and not (eqn.outvars or _takes_ref(eqn) or list(jaxprs_in_params(eqn.params)))


def _can_repeat(eqn: JaxprEqn) -> bool:
    """A callback may give another result the next time, and a custom derivative may write to its ref."""
    if _takes_ref(eqn):
        return eqn.primitive.name in (*_ON_REFS, *_CALLS)
    return not eqn.effects or _only_reports(eqn) or eqn.primitive.name in (*_ON_REFS, *_CALLS, *_CUSTOM)


def writes(program: Any) -> bool:
    """Tells whether it writes to a ref, such as a Variable's."""
    return any(eqn.primitive.name in _WRITES for eqn in equations(open_jaxpr(program)))


def only_reads(program: Any) -> bool:
    """Tells whether it has no effect but to read refs."""
    return not writes(program) and not any(map(_only_reports, equations(open_jaxpr(program))))


def _silenced(item: Any, gone: set[Any]) -> Any:
    """Drops the reports from a program, or from those in a parameter. `gone` has their effects."""
    if type(item) is tuple:
        return tuple(_silenced(x, gone) for x in item)
    if not isinstance(item, Jaxpr | ClosedJaxpr) or gone.isdisjoint(item.effects):
        return item
    if not isinstance(item, Jaxpr):
        return item.replace(jaxpr=_silenced(item.jaxpr, gone))
    eqns = [
        eqn.replace(params={k: _silenced(x, gone) for k, x in eqn.params.items()}, effects=eqn.effects - gone)
        for eqn in item.eqns
        if not _only_reports(eqn)
    ]
    return item.replace(eqns=eqns, effects=item.effects - gone)


def without_effects(program: Any, inputs: Sequence[Any]) -> tuple[Any, list[jax.Array]] | None:
    """Returns a program with the same results that reports nothing and works on copies of the refs.

    Its inputs are returned too: in place of each ref, what that holds now. Returns None if the results may
    depend on another effect.
    """
    eqns = list(equations(open_jaxpr(program)))
    if not all(map(_can_repeat, eqns)):
        return None
    silent = _silenced(program, {effect for eqn in eqns if _only_reports(eqn) for effect in eqn.effects})
    avals = program.in_avals

    def on_copies(*values: jax.Array) -> list[jax.Array]:
        pairs = zip(avals, values, strict=True)
        return jaxpr_as_fun(silent)(*(jax.new_ref(x, kind=a.kind) if _is_ref(a) else x for a, x in pairs))

    values = [x[...] if _is_ref(aval) else x for aval, x in zip(avals, inputs, strict=True)]
    return traced_at(on_copies, [x.inner_aval if _is_ref(x) else x for x in avals]), values
