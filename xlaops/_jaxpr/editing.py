"""Editing a program: putting other equations in place of some, and dropping those that nothing reads."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Var
from jax.interpreters.partial_eval import dce_jaxpr

from xlaops._compat.versions import open_jaxpr
from xlaops._jaxpr.dataflow import Atom


class Patch(NamedTuple):
    """New equations, and for each value that they replace, the one that stands for it."""

    eqns: list[JaxprEqn]
    replaced: dict[Var, Atom]


def with_jaxpr(program: Any, jaxpr: Jaxpr) -> Any:
    """Returns `jaxpr` with the constants of `program`, if that has any."""
    return jaxpr if isinstance(program, Jaxpr) else ClosedJaxpr(jaxpr, program.consts)


def pruned(jaxpr: Jaxpr, results: Sequence[Atom]) -> Jaxpr:
    """Returns a program with the same inputs that computes only `results`, and keeps its effects."""
    return dce_jaxpr(jaxpr.replace(outvars=results), [True] * len(results), instantiate=True)[0]


def _renamed(atoms: Sequence[Atom], names: dict[Var, Atom]) -> list[Atom]:
    return [names.get(atom, atom) if isinstance(atom, Var) else atom for atom in atoms]


def inlined(jaxpr: Jaxpr, operands: Sequence[Atom], results: Sequence[Var], at: JaxprEqn) -> Patch:
    """Copies a program without constants or effects, to compute `results` where the equation `at` stands."""
    names: dict[Var, Atom] = dict(zip(jaxpr.invars, operands, strict=True))
    eqns = []
    for eqn in jaxpr.eqns:
        outvars = [Var(var.aval) for var in eqn.outvars]
        source = at.source_info.replace(name_stack=at.source_info.name_stack + eqn.source_info.name_stack)
        eqns.append(eqn.replace(invars=_renamed(eqn.invars, names), outvars=outvars, source_info=source))
        names.update(zip(eqn.outvars, outvars, strict=True))
    return Patch(eqns, dict(zip(results, _renamed(jaxpr.outvars, names), strict=True)))


def _like(aval: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(
        aval.shape,
        aval.dtype,
        sharding=None if aval.sharding.mesh.empty else aval.sharding,
        weak_type=aval.weak_type,
        manual_axis_type=aval.manual_axis_type,
    )


def calling(function: Any, operands: Sequence[Atom], results: Sequence[Var], at: JaxprEqn) -> Patch:
    """As `inlined`, for a call of a function."""
    with at.ctx.manager, jax.disable_jit(False):
        closed = jax.make_jaxpr(lambda *arrays: function(*arrays))(*(_like(atom.aval) for atom in operands))
    return inlined(open_jaxpr(closed), operands, results, at)


def _computing(eqns: list[JaxprEqn], results: Sequence[Atom]) -> list[JaxprEqn]:
    """JAX's pruning also goes inside calls, so `checkify` would miss a bad index in an unread step."""
    live, kept = {atom for atom in results if isinstance(atom, Var)}, []
    for eqn in reversed(eqns):
        if eqn.effects or not live.isdisjoint(eqn.outvars):
            kept.append(eqn)
            live.update(atom for atom in eqn.invars if isinstance(atom, Var))
    return kept[::-1]


def _is_high(eqn: JaxprEqn) -> bool:
    """Tells whether JAX must expand an equation to lower it, as with `jax_custom_jvp3` it must ours."""
    return eqn.primitive.is_high(*(atom.aval for atom in eqn.invars), **eqn.params)


def patched(jaxpr: Jaxpr, patch_for: Callable[[JaxprEqn], Patch | None]) -> Jaxpr:
    """Applies each equation's patch. With none, returns `jaxpr` itself.

    A patch replaces all the results of its equation, and may also replace all those of later ones, which are
    then dropped. It may read any earlier value.
    """
    names: dict[Var, Atom] = {}
    eqns, changed = [], False
    for eqn in jaxpr.eqns:
        if eqn.outvars and eqn.outvars[0] in names:
            continue
        patch = patch_for(eqn)
        changed |= patch is not None
        eqns += [new.replace(invars=_renamed(new.invars, names)) for new in (patch.eqns if patch else [eqn])]
        if patch:
            names.update(zip(patch.replaced, _renamed([*patch.replaced.values()], names), strict=True))
    if not changed:
        return jaxpr
    results = _renamed(jaxpr.outvars, names)
    # What was dead before any patch stays, or `checkify` would lose the alarms that it raises there.
    read = {x for eqn in (*jaxpr.eqns, *eqns) for x in _renamed(eqn.invars, names) if isinstance(x, Var)}
    unread = [var for eqn in eqns for var in eqn.outvars if var not in read]
    eqns = _computing(eqns, [*results, *unread])
    is_high = jaxpr.is_high or any(map(_is_high, eqns))
    return jaxpr.replace(eqns=eqns, outvars=results, debug_info=jaxpr.debug_info, is_high=is_high)
