"""Gathers of rows, what is computed from them, and the sums of that, run a chunk of edges at a time."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Var

from xlaops._accelerate.edge_rows import EdgeRows, by_levels
from xlaops._accelerate.match import Match
from xlaops._accelerate.pattern import Pattern
from xlaops._choice.method import Rule
from xlaops._compat.versions import open_jaxpr
from xlaops._core.settings import is_op_determinism_enabled
from xlaops._graph.messages import Work
from xlaops._graph.route import UNPADDED, Route
from xlaops._graph.sweep import sweep
from xlaops._jaxpr.calls import apply, where_written
from xlaops._jaxpr.dataflow import Dataflow
from xlaops._jaxpr.editing import with_jaxpr
from xlaops._jaxpr.products import without_joined_operands

Dims = Sequence[int | None]  # Where the edges lie in each of some arrays, if they have any.


def _edges_first(arrays: Sequence[Any], dims: Dims, undo: bool = False) -> list[jax.Array]:
    pairs = zip(arrays, dims, strict=True)
    return [jnp.moveaxis(x, *((0, dim) if undo else (dim, 0))) if dim else x for x, dim in pairs]


def _places(dims: Dims) -> tuple[str, ...]:
    return tuple("shared" if dim is None else "edges" for dim in dims)


@dataclasses.dataclass(frozen=True, eq=False)
class _Steps:
    """JAX's own steps. Their gathers and scatters stay as they are, so bad ids keep JAX's meaning."""

    eqns: Sequence[JaxprEqn]
    inputs: Sequence[Var]
    results: Sequence[Var]

    def __call__(self, *arrays: jax.Array) -> list[jax.Array]:
        values = dict(zip(self.inputs, arrays, strict=True))
        for eqn in self.eqns:
            with where_written(eqn):
                found = apply(eqn, *(values[x] if isinstance(x, Var) else x.val for x in eqn.invars))
            values.update(zip(eqn.outvars, found, strict=True))
        return [values[x] for x in self.results]


@dataclasses.dataclass(frozen=True, eq=False)
class _Swept:
    """The same, as a sweep over edges whose ids are among its inputs."""

    work: Work
    count: int
    before: Dims
    after: Dims

    @classmethod
    def of(cls, steps: _Steps, before: Dims, after: Dims) -> "_Swept":
        def message(*arrays: jax.Array) -> list[jax.Array]:
            return _edges_first(steps(*_edges_first(arrays, before, undo=True)), after)

        avals = jax.make_jaxpr(lambda *x: _edges_first(x, before))(*(x.aval for x in steps.inputs)).out_avals
        count = next(x.shape[0] for x, dim in zip(avals, before, strict=True) if dim is not None)
        program = jax.make_jaxpr(message)(*avals)
        program = with_jaxpr(program, without_joined_operands(open_jaxpr(program)))
        work = Work(program, _places(before), _places(after), is_large=True)
        return cls(work, count, before, after)

    def __call__(self, *arrays: jax.Array) -> list[jax.Array]:
        real = jnp.zeros(self.count, np.int32)
        found = sweep(
            self.work, Route(real, real, 1, 1, UNPADDED, UNPADDED), _edges_first(arrays, self.before)
        )
        return _edges_first(found, self.after, undo=True)


def _find(flow: Dataflow, eqn: JaxprEqn) -> Match | None:
    # With determinism on, each gather and scatter must reach the pattern that puts its sum in order.
    if not flow.is_staged or is_op_determinism_enabled() or not (rows := EdgeRows.of(flow)).is_sink(eqn):
        return None
    sinks = rows.group(eqn)
    eqns = [*rows.behind(sinks), *sinks]
    own = {x for step in eqns for x in step.outvars}
    inputs = list(
        dict.fromkeys(x for step in eqns for x in step.invars if isinstance(x, Var) and x not in own)
    )
    steps = _Steps(eqns, inputs, [sink.outvars[0] for sink in sinks])
    before, after = (list(map(rows.dim, x)) for x in (inputs, steps.results))
    if len({x.aval.shape[dim] for x, dim in zip(inputs, before, strict=True) if dim is not None}) != 1:
        return None
    with eqn.ctx.manager:
        ours = _Swept.of(steps, before, after)
    if isinstance(stages := ours.work.stages, str):
        return None
    return Match(
        f"{ours.count:,} edges of up to {stages.width:,} elements",
        steps,
        ours,
        "its rows are computed a chunk of edges at a time, and not stored",
        facts=rows.spared,
        name="messages",
        operands=inputs,
        results=steps.results,
        holds_arrays=True,
    )


_NO_GAIN = Rule(
    "the program's rows for edges have up to {elements_of_fresh_memory} elements",
    lambda m, t: m.facts <= t.elements_of_fresh_memory,
)
PATTERN = Pattern(
    "messages",
    "JAX's gathers of rows, a computation on each edge, and its sums",
    _find,
    prepare=[by_levels],
    cpu=[_NO_GAIN],
)
