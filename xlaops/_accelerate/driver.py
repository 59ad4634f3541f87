"""Trying the patterns on each equation of a program, at any depth."""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from jax.extend.core import Jaxpr, JaxprEqn

from xlaops._accelerate.opening import is_ours, opened
from xlaops._accelerate.pattern import Pattern
from xlaops._accelerate.sums import with_wide_sums
from xlaops._accelerate.table import EARLY_PATTERNS, PATTERNS
from xlaops._choice.forcing import FORCING
from xlaops._choice.platforms import REACHING
from xlaops._compat.versions import open_jaxpr
from xlaops._core.ops import LOG
from xlaops._core.placement import is_staging, present_device
from xlaops._core.settings import is_op_determinism_enabled
from xlaops._jaxpr.dataflow import Atom, Dataflow, Ids, constant_ids
from xlaops._jaxpr.editing import Patch, patched, with_jaxpr
from xlaops._jaxpr.nesting import COMPILED, edited_inside
from xlaops._jaxpr.tracing import run_edited

T = TypeVar("T")

Table = dict[str, list[Pattern]]


def _each(table: Table) -> list[Pattern]:
    return list(dict.fromkeys(pattern for patterns in table.values() for pattern in patterns))


def _prepared(table: Table, jaxpr: Jaxpr, known: Any) -> Jaxpr:
    return functools.reduce(lambda x, pattern: pattern.prepared(x, known), _each(table), jaxpr)


def _first_found(table: Table, flow: Dataflow, eqn: JaxprEqn) -> Patch | None:
    for pattern in table.get(eqn.primitive.name, ()):
        if found := pattern.find(flow, eqn):
            return pattern.patch(found, eqn, table is PATTERNS)
    return None


_SPANNED = {name for pattern in _each(PATTERNS) for name in pattern.spans}

# What each nested program became under each setting, or None. JAX compiles once for each program object.
_Results = weakref.WeakKeyDictionary[Any, dict[Any, Any]]
_REWRITTEN = _Results()


def _rewrite(program: Any, inputs: Sequence[Ids | None], staged: bool, recent: _Results) -> Any:
    """Returns the program with its patches. `inputs` has the constant ids among its first inputs.

    Unless it is `staged`, JAX runs it one equation at a time. No call is opened then, which would slow it,
    and no ids count as constant, since a step that held them would be compiled again at every call.
    """
    start, changed = open_jaxpr(program), False
    known = constant_ids(program, inputs) if staged else None
    if staged:
        early = _prepared(EARLY_PATTERNS, opened(start, _SPANNED), known)
        start = patched(early, functools.partial(_first_found, EARLY_PATTERNS, Dataflow(early, None)))
        start, changed = _prepared(PATTERNS, start, known), start is not early
    flow = Dataflow(start, known)

    def edit(compiled: bool, inner: Any, operands: Sequence[Atom]) -> Any:
        return _rewrite_once(inner, tuple(map(flow.ids, operands)), staged or compiled, recent)

    def patch(eqn: JaxprEqn) -> Patch | None:
        if eqn.primitive.name in PATTERNS or is_ours(eqn):
            return _first_found(PATTERNS, flow, eqn)
        new = edited_inside(eqn, functools.partial(edit, eqn.primitive.name in COMPILED))
        return Patch([new], {}) if new else None

    result = patched(start, patch)
    if result is start and not changed:
        return program
    return with_jaxpr(program, with_wide_sums(result) if staged else result)


def _rewrite_once(program: Any, inputs: tuple[Ids | None, ...], staged: bool, recent: _Results) -> Any:
    """A result that holds a caller's ids, or notes for `explain`, is kept in `recent`, for one call only."""
    lasting = not any(inputs) and LOG.value is None
    settings = FORCING.value, REACHING.value, is_op_determinism_enabled(), present_device(), LOG.value
    results = (_REWRITTEN if lasting else recent).setdefault(program, {})
    if (key := (settings, staged, inputs)) not in results:
        result = _rewrite(program, inputs, staged, _Results() if lasting else recent)
        results[key] = None if result is program else result
    return results[key] or program


def run_rewritten(call: Callable[[], T]) -> T:
    """Returns `call()`, computed by its rewritten program."""
    staged = is_staging()
    return run_edited(call, lambda program: _rewrite(program, (), staged, _Results()))
