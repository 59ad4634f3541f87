"""Primitives that `checkify` does not test.

Our kernels send padding, and updates that lose to a duplicate, to indices out of range on purpose. `checkify`
would report each as the user's mistake. It finds its tests by a primitive's identity, so we bind a *twin*: a
primitive with the same name and parameters, whose rules run JAX's own and bind twins again. Code that reads a
jaxpr by the names of its primitives sees no difference, and nor does XLA.
"""

import functools
from collections.abc import Callable, Collection
from typing import Any, ParamSpec, TypeVar

import jax
from jax import lax
from jax.extend.core import Primitive, set_current_trace, take_current_trace
from jax.interpreters import ad, batching, mlir

from xlaops._core.witness import with_nan_alarm

P = ParamSpec("P")
T = TypeVar("T")

# Those whose indices it tests, and those of our methods in whose results it looks for NaN.
INDEXING = {lax.gather_p, lax.dynamic_slice_p, lax.dynamic_update_slice_p, lax.scatter_p, lax.scatter_add_p}
INDEXING |= {lax.scatter_sub_p, lax.scatter_mul_p, lax.scatter_min_p, lax.scatter_max_p}
ARITHMETIC = {lax.add_p, lax.sub_p, lax.mul_p, lax.div_p, lax.pad_p, lax.cumsum_p, lax.linear_solve_p}
ARITHMETIC |= {lax.reduce_p, lax.reduce_sum_p, lax.reduce_window_p, lax.reduce_window_sum_p, lax.exp_p}


class _Swapping(jax.core.Trace):
    """Hands everything on to another trace, with twins in place of some primitives."""

    def __init__(self, parent: Any, swapped: Collection[Primitive]) -> None:
        super().__init__()
        self._parent, self._swapped, self.requires_low = parent, swapped, parent.requires_low
        self.stage_value = parent.stage_value  # type: ignore[method-assign]
        self.process_custom_jvp_call = parent.process_custom_jvp_call  # type: ignore[method-assign]
        self.process_custom_vjp_call = parent.process_custom_vjp_call  # type: ignore[method-assign]

    def process_primitive(self, primitive: Primitive, operands: Any, params: Any, /) -> Any:
        with set_current_trace(self._parent):
            return (TWINS[primitive] if primitive in self._swapped else primitive).bind(*operands, **params)


def unchecked(function: Callable[P, T], swapped: Collection[Primitive] = INDEXING) -> Callable[P, T]:
    """Returns a function of `lax`, such as `lax.gather`, with indices that `checkify` does not test.

    That holds for its derivatives too. It does not reach into a `jit` or a loop that `function` calls.
    """

    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        with take_current_trace() as parent, set_current_trace(_Swapping(parent, swapped)):
            return function(*args, **kwargs)

    return call


def _transpose(primitive: Primitive, cotangent: Any, *operands: Any, **params: Any) -> Any:
    """JAX exports the transpose rules of only some primitives, and `linear_transpose` reaches the rest."""
    if rule := ad.primitive_transposes.get(primitive):
        return rule(cotangent, *operands, **params)
    linear = {i: x.aval for i, x in enumerate(operands) if ad.is_undefined_primal(x)}

    def apply(given: dict[int, Any]) -> Any:
        return primitive.bind(*(given.get(i, x) for i, x in enumerate(operands)), **params)

    found = {} if isinstance(cotangent, ad.Zero) else jax.linear_transpose(apply, linear)(cotangent)[0]
    return [found.get(i) for i in range(len(operands))]


def _transpose_gather(cotangent: Any, *operands: Any, **params: Any) -> Any:
    """The transpose is a scatter's twin, in whose sums `checkify` would not look for NaN."""
    table, indices = _transpose(lax.gather_p, cotangent, *operands, **params)
    return [table if table is None or isinstance(table, ad.Zero) else with_nan_alarm(table), indices]


def _twin(primitive: Primitive) -> Primitive:
    """The arithmetic of its transpose is tested, or a NaN that only a gradient makes would be missed."""
    twin, kind = Primitive(primitive.name), INDEXING if primitive in INDEXING else INDEXING | ARITHMETIC
    twin.multiple_results = primitive.multiple_results
    twin.def_impl(primitive.bind)
    twin.def_effectful_abstract_eval(primitive.abstract_eval)
    mlir.register_lowering(twin, mlir.lower_fun(primitive.bind, multiple_results=primitive.multiple_results))
    ad.primitive_transposes[twin] = unchecked(functools.partial(_transpose, primitive))
    for rules in (ad.primitive_jvps, batching.fancy_primitive_batchers):
        if primitive in rules:
            rules[twin] = unchecked(rules[primitive], kind)
    return twin


TWINS = {primitive: _twin(primitive) for primitive in INDEXING | ARITHMETIC}
ad.primitive_transposes[TWINS[lax.gather_p]] = unchecked(_transpose_gather)
