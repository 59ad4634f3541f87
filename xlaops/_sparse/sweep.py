"""A *sweep*: read some rows for each edge, apply a program, and sum its results.

Each input and output has a place: the senders, the receivers, the edges, or shared by all. The derivative
of a sweep is a sweep of the program's derivative, and its transpose swaps what is read and what is summed.
So no order of derivative stores a row for each edge. Each is proved anew, as a custom derivative may mix
edges that its function keeps apart.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir

from xlaops._core.arrays import kind_of
from xlaops._core.meshes import whole_beside
from xlaops._core.placement import is_staging
from xlaops._core.witness import witnessed
from xlaops._sparse.messages import Work, without_constants
from xlaops._sparse.route import Route
from xlaops._sparse.sweep_methods import SWEEP
from xlaops._sparse.whole_messages import witnesses

_sweep_p = Primitive("xlaops_sweep")
_sweep_p.multiple_results = True


@dataclasses.dataclass(frozen=True, eq=False)
class _Plan:
    """A sweep, whose operands are the inputs and then the leaves of a route.

    Attributes:
        work: What it does.
        route: The structure of the route.
        mapped: For each `vmap` around it, from the outside in, the `in_axes` of the operands: 0 or None.
        moving: For a tangent, the inputs of its origin that it has tangents of, which follow those inputs.
        floats: For a tangent, the results of its origin that it gives tangents of.
    """

    work: Work
    route: Any
    mapped: tuple[tuple[int | None, ...], ...] = ()
    moving: tuple[int, ...] = ()
    floats: tuple[int, ...] = ()

    def each(self, function: Callable[..., Any], *operands: jax.Array) -> Any:
        def one(*operands: jax.Array) -> Any:
            count = len(self.work.reads)
            return function(self.work, jax.tree.unflatten(self.route, operands[count:]), operands[:count])

        return functools.reduce(jax.vmap, reversed(self.mapped), one)(*operands)

    def bind(self, operands: Sequence[Any]) -> list[jax.Array]:
        program = jax.make_jaxpr(functools.partial(self.each, SWEEP))(*operands)
        return _sweep_p.bind(*operands, plan=self, program=program)

    def checked(self, operands: Sequence[Any]) -> list[jax.Array]:
        if not is_staging():  # Then `checkify` is not tracing.
            return self.bind(operands)
        shown = self.each(witnesses, *operands)
        return list(map(witnessed, self.bind(operands), shown))

    def derived(
        self,
        function: Any,
        inputs: Sequence[tuple[Any, Any, str, int | None]],
        sums: Any,
        source: Work,
        route: Any,
    ) -> tuple["_Plan", list[Any]]:
        """Returns a derivative's sweep and its operands.

        Each input has a value, a type, a place, and the number of the operand that it is mapped like. One
        with no such number is mapped like a result.
        """
        values, avals, reads, like = zip(*inputs, strict=True)
        program, consts, _ = without_constants(function, avals)
        mapped = tuple(
            (
                *(0 if i is None else axes[i] for i in like),
                *[None] * len(consts),
                *axes[len(self.work.reads) :],
            )
            for axes in self.mapped
        )
        doubt = source.stages if isinstance(source.stages, str) else ""
        work = Work(program, (*reads, *["shared"] * len(consts)), tuple(sums), source, doubt)
        return _Plan(work, self.route, mapped), [*values, *consts, *route]


def _run(*operands: jax.Array, plan: _Plan, program: Any) -> list[jax.Array]:
    return jaxpr_as_fun(program)(*operands)


def _pick(items: Sequence[Any], places: Sequence[int]) -> tuple[Any, ...]:
    return tuple(items[i] for i in places)


def _with(items: Sequence[Any], places: Sequence[int], others: Sequence[Any]) -> list[Any]:
    replaced = dict(zip(places, others, strict=True))
    return [replaced.get(i, x) for i, x in enumerate(items)]


def _restricted(work: Work, arguments: Sequence[Any], inputs: Sequence[int], results: Sequence[int]) -> Any:
    """Returns the program as a function of some of its inputs, for some of its results."""
    return lambda *some: _pick(jaxpr_as_fun(work.program)(*_with(arguments, inputs, some)), results)


def _jvp(primals: Any, tangents: Any, *, plan: _Plan, program: Any) -> tuple[Any, Any]:
    work, count, avals = plan.work, len(plan.work.reads), plan.work.program.in_avals
    results = _sweep_p.bind(*primals, plan=plan, program=program)
    moving = tuple(i for i in range(count) if not isinstance(tangents[i], ad.Zero))
    floats = tuple(i for i, x in enumerate(results) if kind_of(x.dtype) in ("float", "complex"))

    def pushed(*rows: jax.Array) -> Any:
        return jax.jvp(_restricted(work, rows[:count], moving, floats), _pick(rows, moving), rows[count:])[1]

    inputs = [
        *zip(primals[:count], avals, work.reads, range(count), strict=True),
        *((tangents[i], avals[i].to_tangent_aval(), work.reads[i], i) for i in moving),
    ]
    tangent, operands = plan.derived(pushed, inputs, _pick(work.sums, floats), work, primals[count:])
    found = dataclasses.replace(tangent, moving=moving, floats=floats).bind(operands) if floats else ()
    return results, _with([ad.Zero(jax.typeof(x).to_tangent_aval()) for x in results], floats, found)


def _transpose(cotangents: Any, *operands: Any, plan: _Plan, program: Any) -> list[Any]:
    work, count = plan.work, len(plan.work.reads)
    linear = [i for i in range(count) if ad.is_undefined_primal(operands[i])]
    given = [i for i, x in enumerate(cotangents) if not isinstance(x, ad.Zero)]
    if not given:
        return [None] * len(operands)
    source, at, results = work, linear, given
    if plan.moving and work.origin and min(linear) >= (own := len(work.origin.reads)):
        # The gradient of the origin is the same, and can be taken even through a `custom_vjp`.
        source, at, results = (
            work.origin,
            [plan.moving[i - own] for i in linear],
            list(_pick(plan.floats, given)),
        )
    fixed, avals = [i for i in range(len(source.reads)) if i not in linear], source.program.in_avals

    def pulled(*rows: jax.Array) -> Any:
        known = dict(zip(fixed, rows, strict=False))
        arguments = [known[i] if i in known else ad.zeros_like_aval(x) for i, x in enumerate(avals)]
        return jax.vjp(_restricted(source, arguments, at, results), *_pick(arguments, at))[1](
            rows[len(fixed) :]
        )

    inputs = [
        *((operands[i], avals[i], work.reads[i], i) for i in fixed),
        *((cotangents[i], work.program.out_avals[i].to_tangent_aval(), work.sums[i], None) for i in given),
    ]
    transposed, arrays = plan.derived(pulled, inputs, _pick(work.reads, linear), source, operands[count:])
    if min(linear) < len(source.message.reads):  # A linear message: its inputs are not all there any more.
        transposed = dataclasses.replace(transposed, work=dataclasses.replace(transposed.work, origin=None))
    sums = [
        _summed(x, [level for level, axes in enumerate(plan.mapped) if axes[i] is None])
        for i, x in zip(linear, transposed.checked(arrays), strict=True)
    ]
    # A weight on a mesh can split the gradient of an array that is on none.
    sums = [
        whole_beside(x, x) if operands[i].aval.sharding.mesh.empty else x
        for i, x in zip(linear, sums, strict=True)
    ]
    return _with([None] * len(operands), linear, sums)


def _summed(x: jax.Array, axes: list[int]) -> jax.Array:
    return x.sum(axes) if axes else x


def _batched(operands: Any, dims: Any, *, plan: _Plan, program: Any) -> tuple[Any, list[Any]]:
    operands = [x if dim is None else jnp.moveaxis(x, dim, 0) for x, dim in zip(operands, dims, strict=True)]
    axes = tuple(None if dim is None else 0 for dim in dims)
    return dataclasses.replace(plan, mapped=(axes, *plan.mapped)).bind(operands), [0] * len(plan.work.sums)


_sweep_p.def_impl(lambda *operands, **params: jax.jit(functools.partial(_run, **params))(*operands))
_sweep_p.def_abstract_eval(lambda *_, plan, program: program.out_avals)
mlir.register_lowering(_sweep_p, mlir.lower_fun(_run, multiple_results=True))
_sweep_p.is_high = lambda *_, **__: False  # type: ignore[method-assign]  # Its lowering expands it.
ad.primitive_jvps[_sweep_p] = _jvp
ad.primitive_transposes[_sweep_p] = _transpose
batching.primitive_batchers[_sweep_p] = _batched


def sweep(work: Work, route: Route, inputs: Sequence[jax.Array]) -> list[jax.Array]:
    """Returns the sums, in the dtypes of the program's results. On a mesh, none may be at an edge's end."""
    leaves, structure = jax.tree.flatten(route)
    return _Plan(work, structure).checked([*inputs, *leaves])
