"""Making a rewritten step raise the alarms of JAX's own under `checkify`, and no others."""

from collections.abc import Callable
from typing import Any

import jax

from xlaops._compat.versions import open_jaxpr
from xlaops._core.unchecked import TWINS
from xlaops._core.witness import for_witness, witnessed
from xlaops._jaxpr.editing import with_jaxpr
from xlaops._jaxpr.nesting import edited_inside
from xlaops._jaxpr.tracing import run_edited


def _with_twins(program: Any, _: Any = ()) -> Any:
    """Returns a jaxpr in which `checkify` finds nothing to test, at any depth."""
    jaxpr = open_jaxpr(program)
    eqns = [edited_inside(eqn, _with_twins) or eqn for eqn in jaxpr.eqns]
    eqns = [eqn.replace(primitive=TWINS[eqn.primitive]) if eqn.primitive in TWINS else eqn for eqn in eqns]
    return program if eqns == jaxpr.eqns else with_jaxpr(program, jaxpr.replace(eqns=eqns))


def checked_as(original: Callable[..., Any], ours: Callable[..., Any], *arrays: jax.Array) -> list[jax.Array]:
    """Returns the list `ours(*arrays)`. `checkify` tests `original(*arrays)` in its place."""
    witnesses = jax.tree.leaves(original(*map(for_witness, arrays)))
    return list(map(witnessed, run_edited(lambda: ours(*arrays), _with_twins), witnesses))
