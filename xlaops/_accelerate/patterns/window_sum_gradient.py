"""The gradient that JAX has already written out for a sum over windows.

JAX spreads zeros among the cells of the result's gradient, and sums windows of that with stride 1.
"""

import jax
from jax import lax
from jax.extend.core import JaxprEqn

from xlaops._accelerate.match import Bound, JaxOp, Match
from xlaops._accelerate.pattern import Pattern
from xlaops._accelerate.windows import NO_GAIN, Pool, read_pool
from xlaops._choice.sites import Windows
from xlaops._jaxpr.dataflow import Dataflow
from xlaops._jaxpr.obstacles import obstacle
from xlaops._pooling import averages


def _pad_then_sum(pad: JaxOp, sum_windows: JaxOp, grad: jax.Array) -> jax.Array:
    return sum_windows(pad(grad, lax.full_like(grad, 0, shape=())))


def _find(flow: Dataflow, eqn: JaxprEqn) -> Match | None:
    if (pad := flow.producer(eqn.invars[0], "pad")) is None or isinstance(
        summed := read_pool(eqn, "add"), str
    ):
        return None
    if obstacle(pad, ("padding_config",)) or flow.uniform(pad.invars[1]) != 0:
        return None
    if any(map(any, eqn.params["padding"])) or set(eqn.params["window_strides"]) != {1}:
        return None
    grad, config, axes = pad.invars[0], pad.params["padding_config"], []
    if any(any(config[dim]) for dim in set(range(len(config))).difference(a.dim for a in summed.axes)):
        return None
    for axis in summed.axes:
        before, after, gaps = map(int, config[axis.dim])
        if not (0 <= before < axis.extent and after >= 0):
            return None
        out = grad.aval.shape[axis.dim]
        axes.append(axis._replace(size=axis.out, out=out, stride=gaps + 1, before=axis.extent - 1 - before))
    return Match(
        Windows.of(axes, grad.aval),
        Bound(_pad_then_sum, (JaxOp.of(pad), JaxOp.of(eqn))),
        Bound(averages.avg_pool_grad, (Pool("add", tuple(axes), ()).geometry,)),
        "each cell reads only its own windows",
        name="window_sum_gradient",
        operands=[grad],
    )


PATTERN = Pattern("window_sum_gradient", "JAX's gradient of a sum over windows", _find, cpu=NO_GAIN)
