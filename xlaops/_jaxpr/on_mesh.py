"""Tracing a program again for arrays that have joined a mesh."""

from collections.abc import Sequence
from typing import Any

import jax

from xlaops._compat.versions import open_jaxpr
from xlaops._jaxpr.calls import CONTROL_FLOW
from xlaops._jaxpr.nesting import with_programs


def traced_on(mesh: Any, program: Any, avals: Sequence[Any]) -> Any:
    """Returns it for inputs of these types. In its loops and calls too, what had no mesh joins `mesh`."""

    def placed(aval: Any) -> Any:
        if not isinstance(aval, jax.core.ShapedArray) or not aval.sharding.mesh.empty:
            return aval
        return aval.update(sharding=jax.NamedSharding(mesh, jax.P()))

    def retraced(inner: Any) -> Any:
        jaxpr = open_jaxpr(inner)
        closed = traced_on(mesh, inner, [placed(x.aval) for x in jaxpr.invars])
        return open_jaxpr(closed) if jaxpr is inner else closed

    jaxpr, consts = open_jaxpr(program), getattr(program, "consts", ())
    if mesh.explicit_axes:
        eqns = [with_programs(retraced, x) if x.primitive.name in CONTROL_FLOW else x for x in jaxpr.eqns]
        jaxpr = jaxpr.replace(eqns=eqns)
    return jax.make_jaxpr(lambda *inputs: jax.core.eval_jaxpr(jaxpr, consts, *inputs))(*avals)
