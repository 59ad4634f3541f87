"""Finding the steps of a program that we run faster, at any depth."""

import functools
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Var

from xlaops._choice.choice import LOG
from xlaops._choice.forcing import FORCING
from xlaops._choice.platforms import REACHING
from xlaops._compat.versions import open_jaxpr
from xlaops._core.placement import is_staging, present_device
from xlaops._core.settings import is_op_determinism_enabled
from xlaops._rewrite import chains, scatters, ties, windows
from xlaops._rewrite.candidates import Match, patch_for
from xlaops._rewrite.editing import Patch, inlined, is_kernel, is_plain_call, patched
from xlaops._rewrite.graph import Atom, Graph, Ids, holds_ids, nested_in
from xlaops._rewrite.nesting import COMPILED, edited_inside
from xlaops._rewrite.tracing import run_edited

T = TypeVar("T")

# A call of up to this many equations in all, such as `jnp.take`, may be one link of a chain.
_LINK_LENGTH = 64

# What each nested program became under each setting, or None. JAX compiles once for each program object.
_Results = weakref.WeakKeyDictionary[Any, dict[Any, Any]]
_REWRITTEN = _Results()


def _match(graph: Graph, eqn: JaxprEqn) -> Match | None:
    name = eqn.primitive.name
    if name in windows.PRIMITIVES:
        return windows.match(graph, eqn)
    if name == "scatter-add":
        chain = chains.match(graph, eqn)
        return scatters.match_scatter(graph, eqn, chain) if isinstance(chain, str) else chain
    if name == "mul":
        return ties.match(graph, eqn)
    if name in scatters.HOW:
        return scatters.match_scatter(graph, eqn)
    return scatters.match_gather(eqn) if name == "gather" and is_op_determinism_enabled() else None


def _opened_link(eqn: JaxprEqn) -> Patch | None:
    if not is_plain_call(eqn) or is_kernel(eqn):
        return None
    if not any(x.primitive.name in ("gather", "scatter-add") for x in nested_in(eqn, _LINK_LENGTH) or ()):
        return None
    return inlined(patched(open_jaxpr(eqn.params["jaxpr"]), _opened_link), eqn.invars, eqn)


def _rewrite(jaxpr: Jaxpr, known: Mapping[Var, Ids], staged: bool, recent: _Results) -> Jaxpr:
    opened = patched(jaxpr, _opened_link) if staged else jaxpr
    # Constant ids are compiled into their step. One that runs by itself would be compiled at every call.
    graph = Graph(opened, known if staged else None)

    def edit(compiled: bool, program: Any, operands: Sequence[Atom]) -> Any:
        return _nested(program, tuple(map(graph.ids, operands)), staged or compiled, recent)

    def patch(eqn: JaxprEqn) -> Patch | None:
        if match := _match(graph, eqn):
            return patch_for(match, eqn)
        inside = functools.partial(edit, eqn.primitive.name in COMPILED)
        new = None if is_kernel(eqn) else edited_inside(eqn, inside)
        return Patch([new], new.outvars) if new else None

    result = patched(opened, patch)
    return jaxpr if result is opened else result


def _rewrite_closed(program: Any, inputs: Sequence[Ids | None], staged: bool, recent: _Results) -> Any:
    """Takes a jaxpr with or without its constants. Unless it is `staged`, each step is run by itself."""
    jaxpr = open_jaxpr(program)
    known = {var: ids for var, ids in zip(jaxpr.invars, inputs, strict=False) if ids}
    for var, value in zip(jaxpr.constvars, getattr(program, "consts", ()), strict=False):
        if holds_ids(var) and not isinstance(value, jax.core.Tracer):
            known[var] = functools.partial(lambda x: x, value)
    result = _rewrite(jaxpr, known, staged, recent)
    if result is jaxpr:
        return program
    return result if jaxpr is program else ClosedJaxpr(result, program.consts)


def _nested(program: Any, inputs: tuple[Ids | None, ...], staged: bool, recent: _Results) -> Any:
    """A result that holds a caller's ids, or notes for `explain`, is kept in `recent`, for one call only."""
    lasting = not any(inputs) and LOG.value is None
    settings = FORCING.value, REACHING.value, is_op_determinism_enabled(), present_device(), LOG.value
    results = (_REWRITTEN if lasting else recent).setdefault(program, {})
    if (key := (settings, staged, inputs)) not in results:
        result = _rewrite_closed(program, inputs, staged, _Results() if lasting else recent)
        results[key] = None if result is program else result
    return results[key] or program


def run_rewritten(call: Callable[[], T]) -> T:
    """Returns `call()`, computed by its rewritten program."""
    staged = is_staging()
    return run_edited(call, lambda program: _rewrite_closed(program, (), staged, _Results()))
