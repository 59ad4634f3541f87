"""Making a rewritten step raise the alarms of JAX's own under `checkify`, and no others."""

from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr

from xlaops._compat.versions import open_jaxpr
from xlaops._core.unchecked import TWINS
from xlaops._core.witness import for_witness, witnessed
from xlaops._rewrite.nesting import edited_inside
from xlaops._rewrite.tracing import run_edited


def _with_twins(program: Any, _: Any = ()) -> Any:
    """Returns a jaxpr in which `checkify` finds nothing to test, at any depth."""
    jaxpr = open_jaxpr(program)
    eqns = [edited_inside(eqn, _with_twins) or eqn for eqn in jaxpr.eqns]
    eqns = [eqn.replace(primitive=TWINS[eqn.primitive]) if eqn.primitive in TWINS else eqn for eqn in eqns]
    if eqns == jaxpr.eqns:
        return program
    return (
        jaxpr.replace(eqns=eqns)
        if jaxpr is program
        else ClosedJaxpr(jaxpr.replace(eqns=eqns), program.consts)
    )


def checked_as(original: Callable[..., Any], ours: Callable[..., Any], *arrays: jax.Array) -> jax.Array:
    """Returns `ours(*arrays)`. `checkify` tests `original(*arrays)` in its place."""
    witness = original(*map(for_witness, arrays))
    return witnessed(run_edited(lambda: ours(*arrays), _with_twins), witness)
