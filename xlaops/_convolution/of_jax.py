"""`lax.conv_general_dilated` as one of our steps, read from the parameters of its equation.

JAX writes both gradients of a convolution as convolutions. Each is run as the step that it is, so a program
that is already differentiated gets the methods that our own derivatives would.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from xlaops._convolution.plan import FILTER, INPUT, OUTPUT, Plan
from xlaops._convolution.steps import convolve
from xlaops._core.arrays import kind_of
from xlaops._core.limits import Shape
from xlaops._jaxpr.obstacles import first_reason, obstacle
from xlaops._windows.geometry import Axis

_PARAMS = (
    *("window_strides", "padding", "lhs_dilation", "rhs_dilation", "dimension_numbers"),
    *("feature_group_count", "batch_group_count", "precision", "preferred_element_type", "out_sharding"),
)
Order = tuple[int, ...]  # Where an array has its batch, its channels and each spatial axis.


def _types(eqn: JaxprEqn) -> list[Any]:
    return [atom.aval for atom in (*eqn.invars, *eqn.outvars)]


def unreadable(eqn: JaxprEqn) -> str:
    """Says why our methods have nothing to offer an equation, if that is so."""
    others = ((kind_of(aval.dtype) != "float", f"the dtype is {aval.dtype}") for aval in _types(eqn))
    return obstacle(eqn, _PARAMS) or first_reason(*others)


def _is_filter_gradient(shapes: Sequence[Shape], numbers: lax.ConvDimensionNumbers) -> bool:
    """JAX lets the channels of the input stand for its batch there, so they seem to come before it.

    One signal of one channel has no layout to tell by. Of its two short sides, the shorter is the filter.
    """
    batch, channel, *_ = numbers.lhs_spec
    if shapes[0][batch] * shapes[0][channel] > 1:
        return channel < batch
    taps, outputs = (math.prod(s[i] for i in o[2:]) for s, o in zip(shapes[1:], numbers[1:], strict=True))
    return taps > outputs


def _exchanged(order: Order) -> Order:
    return order[1], order[0], *order[2:]


class Convolution(NamedTuple):
    """An equation, as a function of its two operands.

    Attributes:
        plan: The convolution that the equation computes, or whose gradient it does.
        role: The array that it computes.
        orders: Those of its operands and its result. A filter has its outputs and inputs first.
        batch_groups: Into how many parts the input's batch is cut, each with its own outputs.
        dtype: Of the result.
    """

    plan: Plan
    role: int
    orders: tuple[Order, Order, Order]
    batch_groups: int
    dtype: np.dtype

    @classmethod
    def of(cls, eqn: JaxprEqn) -> "Convolution":
        """Reads an equation that is not `unreadable`."""
        params, avals = eqn.params, _types(eqn)
        numbers, shapes = params["dimension_numbers"], [aval.shape for aval in avals]
        steps = [params["window_strides"], params["rhs_dilation"]]
        counts = [params["feature_group_count"], params["batch_group_count"]]
        role, orders = OUTPUT, tuple(map(tuple, numbers))
        if _is_filter_gradient(shapes, numbers):
            role, orders, steps, counts = FILTER, tuple(map(_exchanged, orders)), steps[::-1], counts[::-1]
        sizes = [[shape[i] for i in order] for shape, order in zip(shapes, orders, strict=True)]
        x, w, y = sizes if role == OUTPUT else (sizes[0], sizes[2], sizes[1])
        befores = [before for before, _ in params["padding"]]
        lines = zip(x[2:], y[2:], w[2:], *steps, befores, params["lhs_dilation"], strict=True)
        axes = tuple(Axis(dim, *map(int, line)) for dim, line in enumerate(lines, 1))
        # JAX's convolutions pass over an algorithm that was named for matrix products.
        named = params["precision"] if isinstance(params["precision"], tuple) else [lax.Precision.DEFAULT]
        groups, first = math.prod(counts), orders[0][1] != len(x) - 1
        plan = Plan(y[0], groups, w[1], w[0] // groups, axes, first, max(named, key=lambda item: item.value))
        return cls(plan, role, orders, counts[1], avals[2].dtype)  # type: ignore[arg-type]

    def of_reversed(self) -> "Convolution":
        """Returns an `OUTPUT` step as a function of the filter that was reversed to give its own."""
        return self._replace(plan=self.plan.transposed(), role=INPUT)

    def by(self, run: Callable[..., jax.Array], lhs: jax.Array, rhs: jax.Array) -> jax.Array:
        """Returns the result, given a function like `convolve`."""
        roles = {OUTPUT: (INPUT, FILTER), INPUT: (OUTPUT, FILTER), FILTER: (INPUT, OUTPUT)}[self.role]
        dtype = max(lhs.dtype, self.dtype, key=lambda x: x.itemsize)
        a, b, orders = lhs.astype(dtype), rhs.astype(dtype), list(self.orders)
        if self.batch_groups > 1:  # Each part meets its own outputs, as a group of channels does.
            a, orders[0] = a.transpose(orders[0]), tuple(range(a.ndim))
            a = a.reshape(self.batch_groups, -1, *a.shape[1:]).swapaxes(0, 1)
            a = a.reshape(len(a), -1, *a.shape[3:])
        a, b = map(jnp.moveaxis, (a, b), orders, map(self.plan.order, roles))
        b = self.plan.transposed().swapped(b) if self.role == INPUT else b
        result = run(self.plan, self.role, a, b).astype(self.dtype)
        return jnp.moveaxis(result, self.plan.order(self.role), self.orders[2])

    def __call__(self, lhs: jax.Array, rhs: jax.Array) -> jax.Array:
        return self.by(convolve, lhs, rhs)
