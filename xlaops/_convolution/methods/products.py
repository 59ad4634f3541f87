"""A filter of one cell as a matrix product in the arrays' own layout, with nothing transposed or widened."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from xlaops._choice.thresholds import CPU
from xlaops._compat.processor import BFLOAT16_PRODUCTS
from xlaops._compat.versions import OLD_CPU_COMPILER
from xlaops._convolution.methods import pieces
from xlaops._convolution.methods.cells import in_order
from xlaops._convolution.methods.grid import Appetite
from xlaops._convolution.plan import FILTER, INPUT, OUTPUT, Plan
from xlaops._core.arrays import is_half, widen
from xlaops._xla.fusion import fence, sealed

_COLUMNS = 128  # A product with fewer is quicker with its sides exchanged.


def fits(plan: Plan) -> bool:
    """Tells whether each output reads one cell at most, and the first reads the first."""
    return plan.taps == 1 and all(a.before == 0 and 1 in (a.stride, a.spacing) for a in plan.axes)


def elements_met(plan: Plan) -> int:
    """Counts the elements of the input and the output that meet one of the other."""
    return min(plan.positions, plan.transposed().positions) * (plan.ins + plan.outs)


def keeps_digits(plan: Plan) -> bool:
    """With channels first a product sums a whole sample, and XLA adds few channels term after term."""
    narrow, wide = sorted((plan.ins, plan.outs))
    longest = 2**16 if narrow == 1 else 2**13 if wide < CPU.vector else math.inf
    return not plan.channels_first or elements_met(plan) <= longest * plan.batch * (narrow + wide)


def _met(plan: Plan, role: int, x: jax.Array) -> jax.Array:
    """Returns the cells of the input or the output that meet one of the other."""
    for axis in plan.axes:
        step = axis.stride if role == INPUT else axis.spacing
        last = min((axis.out - 1) // axis.spacing, (axis.size - 1) // axis.stride)
        x = lax.slice_in_dim(x, 0, last * step + 1, step, axis.dim + plan.channels_first)
    return fence(x)  # Or each step would compute or slice the caller's array again, in its own shape.


def is_narrow(dtype: np.dtype) -> bool:
    """Tells whether to multiply a dtype without widening it, which some CPUs do at twice the speed.

    Before JAX 0.12, some such products compile and then fail.
    """
    return dtype == jnp.bfloat16 and BFLOAT16_PRODUCTS and not OLD_CPU_COMPILER


def product(a: jax.Array, b: jax.Array, precision: Any, over: tuple[int, int] = (-1, -2)) -> jax.Array:
    """Multiplies matrices or stacks of them, and sums `over` a dimension of each in float32 or wider."""
    stack = tuple(range(a.ndim - 2))
    numbers = ([over[0] % a.ndim], [over[1] % b.ndim]), (stack, stack)
    if not is_narrow(a.dtype):
        return lax.dot_general(widen(a), widen(b), numbers, precision)
    return lax.dot_general(a, b, numbers, precision, preferred_element_type=np.float32)


def depth_of(height: int, width: int) -> float:
    """Returns the rows of one product: few enough for a core's cache, but many beside its result."""
    return min(max(8 * height * width / (height + width), 256), 2048)


def summed_products(a: jax.Array, b: jax.Array, precision: Any) -> jax.Array:
    """Returns `a.mT @ b` for many rows, as a sum of products that the cores can share out."""
    *batch, rows, height = a.shape
    if height > b.shape[-1] and (b.shape[-1] < _COLUMNS or is_narrow(a.dtype)):
        return in_order(summed_products(b, a, precision).mT)
    wanted = depth_of(height, b.shape[-1]) * (1 + (math.prod(batch) > 1))
    divisors = {n for low in range(1, math.isqrt(rows) + 1) if rows % low == 0 for n in (low, rows // low)}
    depth = min(divisors, key=lambda n: max(2 * wanted / n, n / wanted / 2))
    a, b = (x.reshape(-1, depth, x.shape[-1]) for x in (a, b))
    a, dim = (in_order(a.mT), -1) if is_narrow(a.dtype) else (a, -2)  # XLA would widen it to transpose it.
    sums = product(a, b, precision, (dim, -2))
    return fence(sums).reshape(*batch, -1, *sums.shape[1:]).sum(-3)


def _value(plan: Plan, x: jax.Array, w: jax.Array) -> jax.Array:
    x, w, first = _met(plan, INPUT, x), w.reshape(plan.ins, plan.outs), plan.channels_first
    if first:
        each = jnp.broadcast_to(in_order(w.T), (plan.batch, plan.outs, plan.ins))
        y = product(each, x.reshape(plan.batch, plan.ins, -1), plan.precision)
    else:
        y = product(x.reshape(-1, plan.ins), w, plan.precision)
    y = y.astype(x.dtype).reshape((*y.shape[:2], *x.shape[2:]) if first else (*x.shape[:-1], plan.outs))
    y = sealed(y, may_be_input=plan.ins == plan.outs == 1)  # Of one channel, XLA makes a loop.
    pads = [(0, 0, 0)] * y.ndim
    for axis in plan.axes:
        spanned = (y.shape[axis.dim + first] - 1) * axis.spacing + 1
        pads[axis.dim + first] = (0, axis.out - spanned, axis.spacing - 1)
    return y if y.shape == plan.shape(OUTPUT) else lax.pad(fence(y), np.zeros((), y.dtype), pads)


def _filter_gradient(plan: Plan, x: jax.Array, y: jax.Array) -> jax.Array:
    x, y = _met(plan, INPUT, x), _met(plan, OUTPUT, y)
    if plan.channels_first:
        x, y = (side.reshape(*side.shape[:2], -1) for side in (x, y))
        swaps = plan.ins < plan.outs  # XLA transposes the second side.
        w = fence(product(*((y, x) if swaps else (x, y)), plan.precision, (-1, -1))).sum(0)
        w = in_order(w.T) if swaps else w
    else:
        w = summed_products(x.reshape(-1, plan.ins), y.reshape(-1, plan.outs), plan.precision)
    return w.reshape(plan.shape(FILTER))


def _widens_much(plan: Plan, dtype: np.dtype) -> bool:
    return is_half(dtype) and not is_narrow(dtype) and elements_met(plan) > 1.5 * CPU.piece_elements


def value(plan: Plan, x: jax.Array, w: jax.Array) -> jax.Array:
    """Takes one matrix product, in the input's own layout."""
    if not _widens_much(plan, x.dtype):
        return _value(plan, x, w)
    appetite = Appetite(0, channels_first=plan.channels_first)
    return pieces.value(plan, x, w, appetite, lambda plan, x, _: _value(plan, x, w))


def filter_gradient(plan: Plan, x: jax.Array, y: jax.Array) -> jax.Array:
    """Sums matrix products, in the input's own layout."""
    if not _widens_much(plan, x.dtype):
        return _filter_gradient(plan, x, y).astype(x.dtype)
    return pieces.total(plan, x, y, Appetite(0, channels_first=plan.channels_first), _filter_gradient)
