"""Adding float16 in float32, in a program that we have changed.

XLA's CPU compiler adds float16 in float16, in an order that depends on what it fuses with the sum. Beside one
of our steps it fuses less, and the gradient of a bias could be wrong by 40% where JAX's is by 5%.
"""

import functools
import weakref
from typing import Any

import numpy as np
from jax.extend.core import JaxprEqn, Var, jaxprs_in_params

from xlaops._accelerate.match import JaxOp
from xlaops._accelerate.opening import is_ours
from xlaops._compat.versions import open_jaxpr
from xlaops._core.arrays import widen
from xlaops._jaxpr.editing import Patch, calling, patched, with_jaxpr
from xlaops._jaxpr.nesting import edited_inside

# A sum, and the steps whose gradient is one where they broadcast.
_SUMMING = ("reduce_sum", "broadcast_in_dim", "add", "sub", "mul", "div")
# What each program became, or None. Calls share their programs, which may hold tracers.
_WIDENED = weakref.WeakKeyDictionary[Any, Any]()


def _sums_halves(eqn: JaxprEqn) -> bool:
    avals = [x.aval for x in (*eqn.outvars, *eqn.invars) if isinstance(x, Var)]
    return (
        eqn.primitive.name in _SUMMING
        and all(x.dtype == np.float16 for x in avals)
        and not avals[0].weak_type
        and any(x.size != avals[0].size for x in avals)
    )


def _patch(eqn: JaxprEqn) -> Patch | None:
    if _sums_halves(eqn):
        op = JaxOp.of(eqn)
        return calling(lambda *xs: op(*map(widen, xs)).astype(np.float16), eqn.invars, eqn.outvars, eqn)
    new = None if is_ours(eqn) else edited_inside(eqn, lambda inner, _: _widened(inner))
    return Patch([new], {}) if new else None


def _widened(program: Any) -> Any:
    if program not in _WIDENED:
        result = patched(start := open_jaxpr(program), _patch)
        _WIDENED[program] = None if result is start else with_jaxpr(program, result)
    return _WIDENED[program] or program


def with_wide_sums(program: Any) -> Any:
    """Returns a program whose float16 sums, and those of its gradient, round only once.

    One that holds none of our steps stays as it is.
    """

    @functools.cache
    def holds_ours(program: Any) -> bool:
        eqns = open_jaxpr(program).eqns
        return any(is_ours(eqn) or any(map(holds_ours, jaxprs_in_params(eqn.params))) for eqn in eqns)

    return _widened(program) if holds_ours(program) else program
