"""Whether XLA may join a chain of layers to the reduction that ends it. A wrong guess costs only speed."""

from collections.abc import Callable, Iterator

from jax.extend.core import JaxprEqn, Var

from xlaops._jaxpr.dataflow import Dataflow
from xlaops._jaxpr.walking import inside_if_few

_FOLLOWED = 64  # Steps. What lies beyond them may be a reduction.


def _ends(flow: Dataflow, start: Var, joins: Callable[[JaxprEqn], bool]) -> Iterator[JaxprEqn | None]:
    """Yields what reads a value after any layers, and any steps that keep its size, as activations do."""

    def continues(eqn: JaxprEqn, value: Var) -> bool:
        if eqn.primitive.name == "conv_general_dilated":
            return joins(eqn)
        sizes = [getattr(x.aval, "size", None) for x in eqn.outvars]
        return sizes == [value.aval.size] and not eqn.primitive.name.startswith(("dot_", "reduce_window"))

    values = [start]
    for value in values:
        for eqn in flow.readers(value):
            if eqn is None or not continues(eqn, value):
                yield eqn
            elif eqn.outvars[0] not in values and len(values) < _FOLLOWED:
                values.append(eqn.outvars[0])


def _reduces(eqn: JaxprEqn) -> bool:
    """Windows must lie end to end. The statistics of a batch norm are not joined."""
    if eqn.primitive.name.startswith("reduce_window"):
        return bool(eqn.params["window_dimensions"] == eqn.params["window_strides"])
    axes = eqn.params.get("axes") if eqn.primitive.name.startswith("reduce_") else None
    return bool(axes and (0 not in axes or len(axes) == eqn.invars[0].aval.ndim))


def _may_reduce(eqn: JaxprEqn | None) -> bool:
    """The program's caller may reduce its results, and a long call is not searched."""
    if eqn is None or (inner := inside_if_few(eqn, _FOLLOWED)) is None:
        return True
    return any(map(_reduces, (eqn, *inner)))


def is_reduced(flow: Dataflow, value: Var, channels: int, joins: Callable[[JaxprEqn], bool]) -> bool:
    """Tells whether only reductions follow a value, or one over its channels does, as in a layer norm.

    `joins` tells whether XLA may join a convolution to the steps before it.
    """
    ends = list(_ends(flow, value, joins))
    return all(map(_may_reduce, ends)) or any(x and x.params.get("axes") == (channels,) for x in ends)
