"""Making a `pad` of zeros part of the convolution that reads it, as XLA does for its own kernel."""

from collections.abc import Callable

import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn

from xlaops._accelerate.opening import opened
from xlaops._jaxpr.dataflow import Atom, Dataflow
from xlaops._jaxpr.editing import Patch, patched


def _is_zero(flow: Dataflow, x: Atom) -> bool:
    conversion = flow.producer(x, "convert_element_type")
    return bool(flow.uniform(conversion.invars[0] if conversion else x) == 0)


def _joined(flow: Dataflow, eqn: JaxprEqn) -> JaxprEqn | None:
    pad, params = flow.producer(eqn.invars[0], "pad"), eqn.params
    if not pad or not _is_zero(flow, pad.invars[1]) or set(params["lhs_dilation"]) != {1}:
        return None
    x, order = pad.invars[0], list(params["dimension_numbers"].lhs_spec)
    sizes = np.array(pad.params["padding_config"])[order]
    # Only zeros at the ends of the spatial axes are a convolution's padding. Symbolic sizes are objects.
    if sizes.dtype == object or not x.aval.size or sizes[:2].any() or sizes[:, 2].any() or sizes.min() < 0:
        return None
    padding = tuple(map(tuple, (sizes[2:, :2] + params["padding"]).tolist()))
    return eqn.replace(invars=[x, eqn.invars[1]], params=params | {"padding": padding})


def with_pads_joined(jaxpr: Jaxpr, is_rewritten: Callable[[JaxprEqn], bool]) -> Jaxpr:
    """Returns a program with the same inputs and results, or `jaxpr` itself if it has no such pad."""
    if not any(eqn.primitive.name == "conv_general_dilated" for eqn in jaxpr.eqns):
        return jaxpr
    flow = Dataflow(flat := opened(jaxpr, ["pad"]), None)

    def patch(eqn: JaxprEqn) -> Patch | None:
        new = _joined(flow, eqn) if eqn.primitive.name == "conv_general_dilated" else None
        return Patch([new], {}) if new and is_rewritten(eqn) else None

    result = patched(flat, patch)
    return jaxpr if result is flat else result
