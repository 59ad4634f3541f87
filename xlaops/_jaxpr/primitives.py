"""Primitives that run a traced function, and have derivatives of their own. `vmap` maps that function."""

import contextvars
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir

from xlaops._core.settings import setting

_REMEMBERED = 128
_PLAN: contextvars.ContextVar[Any] = contextvars.ContextVar("xlaops_plan")


class Operand(NamedTuple):
    """An array. It has a leading axis for each `vmap` that `mapped` marks, the outermost first."""

    array: Any
    mapped: tuple[bool, ...] = ()


Operands = Sequence[Operand]
ByPosition = dict[int, Any]  # The tangents or cotangents that are not zero.


def under_vmaps(function: Callable[..., Any], operands: Operands) -> Any:
    """Returns `function(*arrays)`, with a leading axis for each `vmap`."""
    for marks in reversed(list(zip(*(x.mapped for x in operands), strict=True))):
        function = jax.vmap(function, tuple(0 if mark else None for mark in marks))
    return function(*(x.array for x in operands))


def _run(*arrays: jax.Array, program: Any, **_: Any) -> list[jax.Array]:
    return jaxpr_as_fun(program)(*arrays)


@functools.lru_cache(maxsize=_REMEMBERED)
def _tracer(content: Hashable, mapped: Any) -> Any:
    """Equal plans share a trace. It holds no plan, since a user's derivative rule may hold tracers."""
    return jax.jit(lambda *arrays: under_vmaps(_PLAN.get(), list(map(Operand, arrays, mapped))))


@functools.lru_cache(maxsize=_REMEMBERED)
def _compiled(program: Any) -> Any:
    return jax.jit(functools.partial(_run, program=program))


def _nonzero(arrays: Sequence[Any], mapped: Sequence[Any]) -> ByPosition:
    return {i: Operand(x, mapped[i]) for i, x in enumerate(arrays) if not isinstance(x, ad.Zero)}


class PlanPrimitive:
    """Runs a plan, which is a function of arrays that returns a list.

    Plans of equal `content` must give equal values. They are traced and compiled once.

    Args:
        name: What a jaxpr calls it.
        jvp: `jvp(plan, operands, tangents)` returns the tangents of the results.
        transpose: `transpose(plan, operands, cotangents)` returns the cotangents of the linear operands, each
            with an axis for every `vmap`.
    """

    def __init__(
        self, name: str, jvp: Callable[..., ByPosition], transpose: Callable[..., ByPosition]
    ) -> None:
        self._tangents, self._cotangents = jvp, transpose
        self._primitive = primitive = Primitive(name)
        primitive.multiple_results = True
        primitive.def_impl(lambda *arrays, program, **_: _compiled(program)(*arrays))
        primitive.def_abstract_eval(lambda *_, program, **__: program.out_avals)
        primitive.is_high = lambda *_, **__: False  # type: ignore[method-assign]  # Its lowering expands it.
        mlir.register_lowering(primitive, mlir.lower_fun(_run, multiple_results=True))
        ad.primitive_jvps[primitive], ad.primitive_transposes[primitive] = self._jvp, self._transpose
        batching.primitive_batchers[primitive] = self._batched

    def __call__(self, plan: Any, operands: Operands) -> list[jax.Array]:
        arrays, mapped = zip(*operands, strict=True)
        with setting(_PLAN, plan):
            program = _tracer(plan.content, mapped).trace(*map(jax.typeof, arrays)).jaxpr
        return self._primitive.bind(*arrays, plan=plan, mapped=mapped, program=program)

    def _jvp(self, primals: Any, tangents: Any, *, plan: Any, mapped: Any, program: Any) -> Any:
        results = self._primitive.bind(*primals, plan=plan, mapped=mapped, program=program)
        found = self._tangents(plan, list(map(Operand, primals, mapped)), _nonzero(tangents, mapped))
        return results, [
            found.get(i, ad.Zero(jax.typeof(x).to_tangent_aval())) for i, x in enumerate(results)
        ]

    def _transpose(self, cotangents: Any, *arrays: Any, plan: Any, mapped: Any, program: Any) -> list[Any]:
        given = _nonzero(cotangents, [(True,) * len(mapped[0])] * len(cotangents))
        found = self._cotangents(plan, list(map(Operand, arrays, mapped)), given) if given else {}
        for i, x in found.items():
            shared = [level for level, mark in enumerate(mapped[i]) if not mark]
            found[i] = (x.sum(shared) if shared else x).astype(arrays[i].aval.dtype)
        return [found.get(i) for i in range(len(arrays))]

    def _batched(self, arrays: Any, dims: Any, *, plan: Any, mapped: Any, program: Any) -> Any:
        operands = [
            Operand(x if dim is None else jnp.moveaxis(x, dim, 0), (dim is not None, *inner))
            for x, dim, inner in zip(arrays, dims, mapped, strict=True)
        ]
        return self(plan, operands), [0] * len(program.out_avals)
