"""A convolution, or one of the two gradients that JAX has already written out for it."""

import functools
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import JaxprEqn, Var

from xlaops._accelerate.channels_last import with_channels_last
from xlaops._accelerate.match import Bound, JaxOp, Match
from xlaops._accelerate.paddings import with_pads_joined
from xlaops._accelerate.pattern import SHARDED, Pattern
from xlaops._accelerate.reductions import is_reduced
from xlaops._choice.method import Rule
from xlaops._choice.thresholds import CPU, CpuThresholds
from xlaops._compat.versions import OLD_CPU_COMPILER
from xlaops._convolution.choices import CHOICES
from xlaops._convolution.methods import direct, kernels, products
from xlaops._convolution.of_jax import Convolution, unreadable
from xlaops._convolution.plan import FILTER, OUTPUT, Plan, Site
from xlaops._core.meshes import is_sharded
from xlaops._jaxpr.dataflow import Dataflow


def _expands(plan: Plan) -> bool:
    """Tells whether a 1x1 layer has a large output. The next step can overwrite XLA's, but not ours.

    Few inputs leave XLA's kernel little to lose, so a smaller output counts too.
    """
    least = CPU.piece_elements / (8 if plan.ins <= CPU.long_row else 1)
    plain = len(plan.axes) == 2 and plan.strides == plan.spacing == 1 and not plan.channels_first
    return plain and plan.outs > plan.ins and plan.elements(OUTPUT) >= least


def _suits_xla(plan: Plan, dtype: np.dtype) -> bool:
    """Tells whether XLA's CPU kernel is about as fast as ours, and so better: it joins the steps round it."""
    axes, thin, wide = plan.axes, *sorted((plan.ins, plan.outs))
    if plan.groups > 1 or (plan.taps == 1 and not _expands(plan)) or products.is_narrow(dtype):
        return False
    if any(min(direct.pads(a)) < 0 or max(a.taps, a.out) > a.size * a.spacing for a in axes):
        return False
    if len(axes) == 1:
        return plan.spacing == 1 and plan.ins >= CPU.long_row and plan.outs >= CPU.vector
    doubles = plan.strides == 1 and all(a.spacing <= 2 and a.dilation == 1 for a in axes)
    full = thin >= CPU.long_row or (wide > CPU.long_row and not plan.channels_first)
    return len(axes) == 2 and full and (plan.spacing == 1 or doubles)


def _joins(eqn: JaxprEqn) -> bool:
    """Tells whether a convolution gets the kernel that XLA joins to other steps."""
    if unreadable(eqn):
        return False
    step = Convolution.of(eqn)
    return step.role == OUTPUT and step.plan.spacing == 1 and _suits_xla(step.plan, step.dtype)


def _by_xla(step: Convolution, reduced: bool, x: jax.Array, w: jax.Array) -> jax.Array:
    """XLA moves the channels last by itself, but not inside a loop, where it then has no quick kernel."""
    last = step._replace(plan=step.plan._replace(channels_first=False))
    return last.by(lambda plan, _, x, w: kernels.convolved(plan, x, w, reduced), x, w)


def _with_our_derivative(step: Convolution, reduced: bool, x: jax.Array, w: jax.Array) -> jax.Array:
    """With channels first, the value is ours too once it is differentiated: it transposes for both."""
    value = jax.custom_jvp(functools.partial(_by_xla, step, reduced))

    def jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
        (x, w), (dx, dw) = primals, tangents
        pairs = [(dx, w)] * (type(dx) is not SymbolicZero) + [(x, dw)] * (type(dw) is not SymbolicZero)
        y = step(x, w) if step.plan.channels_first else _with_our_derivative(step, False, x, w)
        return y, functools.reduce(lax.add, (step(*pair) for pair in pairs))

    value.defjvp(jvp, symbolic_zeros=True)
    return value(x, w)


def _of_reversed(original: JaxOp, dims: tuple[int, ...], x: jax.Array, w: jax.Array) -> jax.Array:
    return original(x, lax.rev(w, dims))


def _is_differentiated(flow: Dataflow, eqn: JaxprEqn) -> bool:
    """Tells whether the program also has the gradient of a filter that met this input."""
    readers = flow.readers(eqn.invars[0]) if isinstance(eqn.invars[0], Var) else ()
    others = (x for x in readers if x and x.primitive is eqn.primitive and not unreadable(x))
    return any(Convolution.of(x).role == FILTER for x in others)


def _find(flow: Dataflow, eqn: JaxprEqn) -> Match | str:
    if reason := unreadable(eqn):
        return reason
    step, (x, w), reason = Convolution.of(eqn), eqn.invars, "our methods are quicker than XLA's kernel"
    original: Any = JaxOp.of(eqn)
    reversal = flow.producer(w, "rev") if step.role == OUTPUT else None
    if reversal and sorted(dims := reversal.params["dimensions"]) == sorted(step.orders[1][2:]):
        step, original, (w,) = step.of_reversed(), Bound(_of_reversed, (original, dims)), reversal.invars
    ours: Any = step
    shares = step.plan.channels_first and _is_differentiated(flow, eqn)
    if step.role == OUTPUT and _suits_xla(step.plan, step.dtype) and not shares:
        reduced = OLD_CPU_COMPILER and is_reduced(flow, eqn.outvars[0], step.orders[2][1], _joins)
        ours = Bound(_with_our_derivative, (step, reduced))
        reason = "only its gradients: XLA's own value is as fast"
    site = Site(step.plan, step.dtype, is_sharded(*(atom.aval for atom in eqn.invars)))
    return Match(site, original, ours, reason, name=CHOICES[step.role].name, operands=[x, w])


def _is_small(m: Match, t: CpuThresholds) -> bool:
    plan = m.site.plan
    least = t.products_of_stencil if plan.elements(FILTER) == plan.taps else t.products_to_respell
    return plan.positions * plan.elements(FILTER) < least


_SMALL = Rule(
    "under {products_to_respell} products, or before JAX 0.12 a small one-channel stencil", _is_small
)
PATTERN = Pattern(
    "convolution",
    "JAX's convolution, and its gradients",
    _find,
    prepare=[with_pads_joined, with_channels_last],
    cpu=[SHARDED, _SMALL],
)
