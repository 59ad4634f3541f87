"""Editing a jaxpr: putting other equations in place of one, and dropping those that nothing then reads."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import Jaxpr, JaxprEqn, Var

from xlaops._compat.versions import open_jaxpr
from xlaops._core.ops import KERNEL_PREFIX
from xlaops._rewrite.graph import Atom


class Patch(NamedTuple):
    """Equations, and the values that stand for the results of the equation that they replace."""

    eqns: list[JaxprEqn]
    results: Sequence[Atom]


def _renamed(atoms: Sequence[Atom], names: dict[Var, Atom]) -> list[Atom]:
    return [names.get(atom, atom) if isinstance(atom, Var) else atom for atom in atoms]


def inlined(jaxpr: Jaxpr, operands: Sequence[Atom], site: JaxprEqn) -> Patch:
    """Copies a program without constants or effects, to stand in place of the equation `site`."""
    names: dict[Var, Atom] = dict(zip(jaxpr.invars, operands, strict=True))
    eqns = []
    for eqn in jaxpr.eqns:
        results = [Var(var.aval) for var in eqn.outvars]
        source = site.source_info.replace(name_stack=site.source_info.name_stack + eqn.source_info.name_stack)
        eqns.append(eqn.replace(invars=_renamed(eqn.invars, names), outvars=results, source_info=source))
        names.update(zip(eqn.outvars, results, strict=True))
    return Patch(eqns, _renamed(jaxpr.outvars, names))


def _like(aval: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(
        aval.shape,
        aval.dtype,
        sharding=None if aval.sharding.mesh.empty else aval.sharding,
        weak_type=aval.weak_type,
        manual_axis_type=aval.manual_axis_type,
    )


def calling(jitted: Callable[..., Any], operands: Sequence[Atom], site: JaxprEqn) -> Patch:
    """Returns a call of a jitted function, to stand in place of the equation `site`."""
    with site.ctx.manager, jax.disable_jit(False):
        closed = jax.make_jaxpr(lambda *arrays: jitted(*arrays))(*(_like(atom.aval) for atom in operands))
    return inlined(open_jaxpr(closed), operands, site)


def is_kernel(eqn: JaxprEqn) -> bool:
    """Tells whether an equation is one of our own ops, or a derivative of one."""
    return eqn.primitive.name == "jit" and str(eqn.params.get("name")).startswith(KERNEL_PREFIX)


def is_plain_call(eqn: JaxprEqn) -> bool:
    """Tells whether an equation is a `jit` whose body can stand in its place."""
    params = eqn.params
    if eqn.primitive.name != "jit" or eqn.effects or open_jaxpr(params["jaxpr"]).constvars:
        return False
    shardings = (*params.get("in_shardings", ()), *params.get("out_shardings", ()))
    layouts = (*params.get("in_layouts", ()), *params.get("out_layouts", ()))
    placed = any(isinstance(x, jax.sharding.Sharding) for x in shardings) or any(layouts)
    return not placed and not params.get("compiler_options_kvs")


def _without_dead_code(eqns: list[JaxprEqn], results: Sequence[Atom]) -> list[JaxprEqn]:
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
    """Applies each equation's patch, which may read any earlier value. With none, returns `jaxpr` itself."""
    names: dict[Var, Atom] = {}
    eqns, changed = [], False
    for eqn in jaxpr.eqns:
        patch = patch_for(eqn)
        changed |= patch is not None
        for new in patch.eqns if patch else [eqn]:
            eqns.append(new.replace(invars=_renamed(new.invars, names)))
        if patch:
            names.update(zip(eqn.outvars, _renamed(patch.results, names), strict=True))
    if not changed:
        return jaxpr
    results = _renamed(jaxpr.outvars, names)
    # What was dead before any patch stays, or `checkify` would lose the alarms that it raises there.
    read = {x for eqn in (*jaxpr.eqns, *eqns) for x in _renamed(eqn.invars, names) if isinstance(x, Var)}
    unread = [var for eqn in eqns for var in eqn.outvars if var not in read]
    eqns = _without_dead_code(eqns, [*results, *unread])
    return jaxpr.replace(
        eqns=eqns,
        outvars=results,
        debug_info=jaxpr.debug_info,
        is_high=jaxpr.is_high or any(map(_is_high, eqns)),
    )
