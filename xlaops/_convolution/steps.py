"""The primitive that computes one of a convolution's input, filter and output from the other two.

The sum of `output * convolution(input, filter)` is linear in each of the three, and each step is its gradient
in one. So every derivative of a step is made of steps, and `vmap` of one is one with a larger plan. A method
is traced only when the program is lowered, and is never differentiated: it may hold loops and branches.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from xlaops._choice.platforms import REACHING, platform_of
from xlaops._convolution.choices import CHOICES
from xlaops._convolution.methods.cells import in_order
from xlaops._convolution.plan import FILTER, INPUT, OUTPUT, ROLES, Plan
from xlaops._core.limits import is_empty, is_static
from xlaops._core.meshes import vary_together
from xlaops._core.placement import present_device
from xlaops._core.witness import with_nan_alarm
from xlaops._windows.geometry import Axis

_STEP = Primitive("xlaops_convolution")
# What `jax_default_matmul_precision` may be, apart from algorithms for matrix products, which JAX's own
# convolutions pass over too.
_PRECISIONS = {name: lax.Precision(name) for name in ("high", "highest", "tensorfloat32", "float32")}


def _others(role: int) -> list[int]:
    return [other for other in ROLES if other != role]


def _as_run(plan: Plan, role: int) -> Plan:
    """An input gradient is the value of the transposed convolution, and has the same methods."""
    return plan.transposed() if role == INPUT else plan


def _bind(plan: Plan, role: int, *arrays: jax.Array) -> jax.Array:
    return _STEP.bind(*arrays, plan=plan, role=role, **CHOICES[role].parameters(_as_run(plan, role), *arrays))


def step(plan: Plan, role: int, a: jax.Array, b: jax.Array) -> jax.Array:
    """Returns the array of one role, given the other two in the order input, filter, output."""
    a, b = vary_together(a, b)
    if any(is_empty(plan.shape(role)) for role in ROLES):
        return lax.full_like(a, 0, shape=plan.shape(role))
    return with_nan_alarm(_bind(plan, role, a, b))


def _trimmed(plan: Plan) -> tuple[Plan, list[tuple[int, int]]]:
    """Drops the taps that read only padding, as most do where a dilation is as large as the input.

    It also returns the padding that gives the smaller filter the shape of the whole one.
    """
    axes, pads = list(plan.axes), [(0, 0)] * (len(plan.axes) + 2)
    for dim, axis in enumerate(plan.axes):
        if axis.spacing == 1 and is_static(*axis) and axis.size and axis.out:
            axes[dim] = less = axis.trimmed()._replace(stride=axis.stride if axis.out > 1 else 1)
            first = (axis.before - less.before) // axis.dilation
            pads[dim] = first, axis.taps - less.taps - first
    return plan._replace(axes=tuple(axes)), pads


def _squeezed(plan: Plan) -> Plan:
    """Drops axes of one cell, as of a signal that is held as an image. Methods suit the rank that is left."""
    axes = [axis for axis in plan.axes if (axis.size, axis.out, axis.taps, axis.before) != (1, 1, 1, 0)]
    return plan._replace(
        axes=tuple(a._replace(dim=i) for i, a in enumerate(axes or [Axis(1, 1, 1, 1, 1)], 1))
    )


def convolve(plan: Plan, role: int, x: jax.Array, other: jax.Array) -> jax.Array:
    """As `step`, for the simplest plan that is equal. The second array is the filter, or else the output."""
    default = _PRECISIONS.get(jax.default_matmul_precision.value, lax.Precision.DEFAULT)
    plan, pads = _trimmed(plan._replace(precision=plan.precision or default))
    for dim, (first, _) in enumerate(pads):
        if role != FILTER and any(pads[dim]):
            other = lax.slice_in_dim(other, first, first + plan.axes[dim].taps, 1, dim)
    run, given = _squeezed(plan), (other, x) if role == INPUT else (x, other)
    arrays = (a.reshape(run.shape(its)) for a, its in zip(given, _others(role), strict=True))
    result = step(run, role, *arrays).reshape(plan.shape(role))
    return jnp.pad(result, pads) if role == FILTER and any(map(any, pads)) else result


def _run(platform: str, a: jax.Array, b: jax.Array, *, plan: Plan, role: int, methods: Any, note: str) -> Any:
    name = dict(methods).get(platform, "plain")
    with REACHING((platform,)):
        if role == INPUT:  # A CPU transposes several times as slowly in a loop that also reverses.
            a, b = b, plan.turned(a, jnp.asarray if name in ("native", "plain", "product") else in_order)
        return CHOICES[role].methods[name].function(_as_run(plan, role), a, b)


def _result(a: Any, _: Any, *, plan: Plan, role: int, **__: Any) -> Any:
    return a.update(shape=plan.shape(role), weak_type=False, sharding=a.sharding.update(spec=jax.P()))


def _tangent(position: int, dot: jax.Array, *arrays: jax.Array, plan: Plan, role: int, **_: Any) -> jax.Array:
    return _bind(plan, role, *arrays[:position], dot, *arrays[position + 1 :])


def _transpose(cotangent: Any, *arrays: Any, plan: Plan, role: int, **_: Any) -> list[Any]:
    if isinstance(cotangent, ad.Zero):
        return [None, None]
    known = dict(zip(_others(role), arrays, strict=True)) | {role: cotangent}
    return [
        _bind(plan, wanted, *map(known.get, _others(wanted))) if ad.is_undefined_primal(x) else None  # type: ignore[arg-type]
        for wanted, x in zip(_others(role), arrays, strict=True)
    ]


def _batch(arrays: Any, dims: Any, *, plan: Plan, role: int, **_: Any) -> tuple[jax.Array, int]:
    """Merges the new dimension into the size that the mapped arrays share, and the unmapped one lacks."""
    given = dict(zip(_others(role), zip(arrays, dims, strict=True), strict=True))
    count = next(x.shape[dim] for x, dim in given.values() if dim is not None)
    unmapped = next((role for role, (_, dim) in given.items() if dim is None), None)
    field = {FILTER: "batch", INPUT: "outs", OUTPUT: "ins", None: "groups"}[unmapped]
    larger = plan._replace(**{field: count * getattr(plan, field)})

    def apart(role: int) -> tuple[list[Any], int]:
        """Returns a shape with the groups as a dimension of their own, and the position of `field` in it."""
        shape, own = list(plan.shape(role)), "ins" if role == INPUT else "outs"
        at = 1 if plan.channels_first and role != FILTER else len(shape) - 1
        shape[at : at + 1] = plan.groups, getattr(plan, own)
        return shape, {"batch": 0, "ins": at - 1, "groups": at, own: at + 1}[field]

    def merged(role: int, x: jax.Array, dim: int | None) -> jax.Array:
        if dim is None:
            return x
        shape, at = apart(role)
        return jnp.moveaxis(jnp.moveaxis(x, dim, 0).reshape(count, *shape), 0, at).reshape(larger.shape(role))

    shape, at = apart(role)
    result = step(larger, role, *(merged(role, *pair) for role, pair in given.items()))
    result = jnp.moveaxis(result.reshape(*shape[:at], count, *shape[at:]), at, 0)
    return result.reshape(count, *plan.shape(role)), 0


_STEP.def_impl(lambda *arrays, **params: _run(platform_of(present_device()), *arrays, **params))
_STEP.def_abstract_eval(_result)
ad.defjvp(_STEP, *(functools.partial(_tangent, position) for position in range(2)))
ad.primitive_transposes[_STEP] = _transpose
batching.primitive_batchers[_STEP] = _batch
for _platform, _rules in ((None, "gpu"), ("cpu", "cpu"), ("tpu", "tpu")):
    mlir.register_lowering(_STEP, mlir.lower_fun(functools.partial(_run, _rules), False), _platform)
