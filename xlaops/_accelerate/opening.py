"""Putting the equations of short `jit` calls in their place, so that a match can reach across them."""

from collections.abc import Collection

from jax.extend.core import Jaxpr, JaxprEqn

from xlaops._compat.versions import open_jaxpr
from xlaops._core.ops import KERNEL_PREFIX
from xlaops._jaxpr.calls import is_plain_call
from xlaops._jaxpr.editing import Patch, inlined, patched
from xlaops._jaxpr.walking import inside_if_few

_SHORT_CALL = 64  # Equations.


def is_ours(eqn: JaxprEqn) -> bool:
    """Tells whether an equation is one of our own ops, or a derivative of one."""
    return eqn.primitive.name == "jit" and str(eqn.params.get("name")).startswith(KERNEL_PREFIX)


def opened(jaxpr: Jaxpr, holding: Collection[str] | None = None) -> Jaxpr:
    """Opens the calls that are `holding` one of some primitives, or with None all of them."""

    def patch(eqn: JaxprEqn) -> Patch | None:
        inner = inside_if_few(eqn, _SHORT_CALL) if is_plain_call(eqn) and not is_ours(eqn) else None
        if not any(holding is None or x.primitive.name in holding for x in inner or ()):
            return None
        return inlined(opened(open_jaxpr(eqn.params["jaxpr"]), holding), eqn.invars, eqn.outvars, eqn)

    return patched(jaxpr, patch)
