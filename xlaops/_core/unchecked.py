"""Gathers and scatters whose indices `checkify` does not test.

Our kernels send padding, and updates that lose to a duplicate, to indices out of range on purpose. `checkify`
would report each as the user's mistake. It finds its tests by a primitive's identity, so we bind a twin: a
primitive with the same name and parameters, whose rules run JAX's own and bind twins again. Code that reads a
jaxpr by its primitives' names sees no difference, and nor does XLA.
"""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
from jax import lax
from jax.extend.core import Primitive, set_current_trace, take_current_trace
from jax.interpreters import ad, batching, mlir

P = ParamSpec("P")
T = TypeVar("T")


class _Swapping(jax.core.Trace):
    """Hands each primitive on to another trace, as its twin if it has one."""

    def __init__(self, parent: Any) -> None:
        super().__init__()
        self._parent, self.requires_low = parent, parent.requires_low

    def stage_value(self, value: Any) -> Any:
        return self._parent.stage_value(value)

    def process_primitive(self, primitive: Primitive, operands: Any, params: Any, /) -> Any:
        with set_current_trace(self._parent):
            return _TWINS.get(primitive, primitive).bind(*operands, **params)


def unchecked(function: Callable[P, T]) -> Callable[P, T]:
    """Returns a function of `lax`, such as `lax.gather`, with indices that `checkify` does not test.

    That holds for its derivatives too. It does not reach into a `jit` or a loop that `function` calls.
    """

    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        with take_current_trace() as parent, set_current_trace(_Swapping(parent)):
            return function(*args, **kwargs)

    return call


def _batch(primitive: Primitive, axis: Any, operands: Any, dims: Any, **params: Any) -> Any:
    return batching.fancy_primitive_batchers[primitive](axis, operands, dims, **params)


def _transpose(primitive: Primitive, cotangent: Any, *operands: Any, **params: Any) -> list[Any]:
    """JAX does not export every primitive's transpose rule, so this goes through `linear_transpose`."""
    linear = {i: x.aval for i, x in enumerate(operands) if ad.is_undefined_primal(x)}
    if isinstance(cotangent, ad.Zero):
        return [None] * len(operands)

    def apply(given: dict[int, Any]) -> jax.Array:
        return primitive.bind(*(given.get(i, x) for i, x in enumerate(operands)), **params)

    (found,) = jax.linear_transpose(apply, linear)(cotangent)
    return [found.get(i) for i in range(len(operands))]


def _twin(primitive: Primitive) -> Primitive:
    twin = Primitive(primitive.name)
    twin.def_impl(primitive.bind)
    twin.def_effectful_abstract_eval(primitive.abstract_eval)
    mlir.register_lowering(twin, mlir.lower_fun(primitive.bind, multiple_results=False))
    ad.primitive_jvps[twin] = unchecked(ad.primitive_jvps[primitive])
    ad.primitive_transposes[twin] = unchecked(functools.partial(_transpose, primitive))
    batching.fancy_primitive_batchers[twin] = unchecked(functools.partial(_batch, primitive))
    return twin


_SCATTERS = (
    lax.scatter_p,
    lax.scatter_add_p,
    lax.scatter_sub_p,
    lax.scatter_mul_p,
    lax.scatter_min_p,
    lax.scatter_max_p,
)
_TWINS = {p: _twin(p) for p in (lax.gather_p, lax.dynamic_slice_p, lax.dynamic_update_slice_p, *_SCATTERS)}
