"""A *sweep*: read some rows for each edge, apply a program, and sum its results.

Each input and output has a place: the senders, the receivers, the edges, or shared by all. The derivative
of a sweep is a sweep of the program's derivative, and its transpose swaps what is read and what is summed.
So no order of derivative stores a row for each edge. Each is proved anew, as a custom derivative may mix
edges that its function keeps apart.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
from jax.extend.core import jaxpr_as_fun
from jax.interpreters import ad

from xlaops._core.arrays import kind_of
from xlaops._core.meshes import whole_beside
from xlaops._core.placement import is_staging
from xlaops._core.witness import witnessed
from xlaops._graph.messages import Work
from xlaops._graph.route import Route
from xlaops._graph.sweep_methods import SWEEP
from xlaops._graph.whole_messages import witnesses
from xlaops._jaxpr.primitives import ByPosition, Operand, Operands, PlanPrimitive, under_vmaps
from xlaops._jaxpr.tracing import without_constants


@dataclasses.dataclass(frozen=True, eq=False)
class _Plan:
    """A sweep, whose operands are the inputs and then the leaves of a route.

    Attributes:
        work: What it does.
        route: The structure of the route.
        moving: For a tangent, the inputs of its origin that it has tangents of, which follow those inputs.
        floats: For a tangent, the results of its origin that it gives tangents of.
    """

    work: Work
    route: Any
    moving: tuple[int, ...] = ()
    floats: tuple[int, ...] = ()

    @property
    def content(self) -> Hashable:
        return self.work.content, self.route

    def apply(self, function: Callable[..., Any], *arrays: jax.Array) -> Any:
        count = len(self.work.reads)
        return function(self.work, jax.tree.unflatten(self.route, arrays[count:]), arrays[:count])

    def __call__(self, *arrays: jax.Array) -> list[jax.Array]:
        return self.apply(SWEEP, *arrays)


def _checked(plan: _Plan, operands: Operands) -> list[jax.Array]:
    if not is_staging():  # Then `checkify` is not tracing.
        return _SWEEP(plan, operands)
    shown = under_vmaps(functools.partial(plan.apply, witnesses), operands)
    return list(map(witnessed, _SWEEP(plan, operands), shown))


def _derived(function: Any, inputs: Sequence[Any], sums: Any, source: Work) -> tuple[Work, list[Operand]]:
    """Returns a derivative's work and inputs. Each of `inputs` is an operand, a type and a place."""
    operands, avals, reads = zip(*inputs, strict=True)
    program, consts, _ = without_constants(function, avals)
    doubt = source.stages if isinstance(source.stages, str) else ""
    work = Work(program, (*reads, *["shared"] * len(consts)), tuple(sums), source, doubt, source.is_large)
    return work, [*operands, *(Operand(x, (False,) * len(operands[0].mapped)) for x in consts)]


def _pick(items: Sequence[Any], places: Sequence[int]) -> tuple[Any, ...]:
    return tuple(items[i] for i in places)


def _with(items: Sequence[Any], places: Sequence[int], others: Sequence[Any]) -> list[Any]:
    replaced = dict(zip(places, others, strict=True))
    return [replaced.get(i, x) for i, x in enumerate(items)]


def _restricted(work: Work, arguments: Sequence[Any], inputs: Sequence[int], results: Sequence[int]) -> Any:
    """Returns the program as a function of some of its inputs, for some of its results."""
    return lambda *some: _pick(jaxpr_as_fun(work.program)(*_with(arguments, inputs, some)), results)


def _jvp(plan: _Plan, operands: Operands, tangents: ByPosition) -> ByPosition:
    work, count, avals = plan.work, len(plan.work.reads), plan.work.program.in_avals
    moving = tuple(i for i in tangents if i < count)
    floats = tuple(
        i for i, x in enumerate(work.program.out_avals) if kind_of(x.dtype) in ("float", "complex")
    )
    if not floats:
        return {}

    def pushed(*rows: jax.Array) -> Any:
        return jax.jvp(_restricted(work, rows[:count], moving, floats), _pick(rows, moving), rows[count:])[1]

    inputs = [
        *zip(operands[:count], avals, work.reads, strict=True),
        *((tangents[i], avals[i].to_tangent_aval(), work.reads[i]) for i in moving),
    ]
    tangent, own = _derived(pushed, inputs, _pick(work.sums, floats), work)
    found = _SWEEP(_Plan(tangent, plan.route, moving, floats), [*own, *operands[count:]])
    return dict(zip(floats, found, strict=True))


def _transpose(plan: _Plan, operands: Operands, cotangents: ByPosition) -> ByPosition:
    work, count = plan.work, len(plan.work.reads)
    linear = [i for i in range(count) if ad.is_undefined_primal(operands[i].array)]
    source, at, results = work, linear, tuple(cotangents)
    if plan.moving and work.origin and min(linear) >= (first := len(work.origin.reads)):
        # The gradient of the origin is the same, and can be taken even through a `custom_vjp`.
        source, at, results = (
            work.origin,
            [plan.moving[i - first] for i in linear],
            _pick(plan.floats, results),
        )
    fixed, avals = [i for i in range(len(source.reads)) if i not in linear], source.program.in_avals

    def pulled(*rows: jax.Array) -> Any:
        known = dict(zip(fixed, rows, strict=False))
        arguments = [known[i] if i in known else ad.zeros_like_aval(x) for i, x in enumerate(avals)]
        _, pull_back = jax.vjp(_restricted(source, arguments, at, results), *_pick(arguments, at))
        return pull_back(rows[len(fixed) :])

    inputs = [
        *((operands[i], avals[i], work.reads[i]) for i in fixed),
        *((x, work.program.out_avals[i].to_tangent_aval(), work.sums[i]) for i, x in cotangents.items()),
    ]
    transposed, own = _derived(pulled, inputs, _pick(work.reads, linear), source)
    if min(linear) < len(source.message.reads):  # A linear message: its inputs are not all there any more.
        transposed = dataclasses.replace(transposed, origin=None)
    sums = zip(linear, _checked(_Plan(transposed, plan.route), [*own, *operands[count:]]), strict=True)
    # A weight on a mesh can split the gradient of an array that is on none.
    return {i: whole_beside(x, x) if operands[i].array.aval.sharding.mesh.empty else x for i, x in sums}


_SWEEP = PlanPrimitive("xlaops_sweep", _jvp, _transpose)


def sweep(work: Work, route: Route, inputs: Sequence[jax.Array]) -> list[jax.Array]:
    """Returns the sums, in the dtypes of the program's results. On a mesh, none may be at an edge's end."""
    leaves, structure = jax.tree.flatten(route)
    return _checked(_Plan(work, structure), list(map(Operand, (*inputs, *leaves))))
