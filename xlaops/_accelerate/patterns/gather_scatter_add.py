"""A gather of rows, their scaling and a scatter-add, as one sum along edges."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn

from xlaops._accelerate.edge_rows import EdgeRows
from xlaops._accelerate.ends import SPARE, End
from xlaops._accelerate.match import JaxOp, Match
from xlaops._accelerate.pattern import SMALL, Pattern
from xlaops._accelerate.terms import scattered_apart
from xlaops._choice.method import Rule
from xlaops._choice.thresholds import CPU
from xlaops._core.arrays import kind_of, widen
from xlaops._core.limits import INT32_MAX
from xlaops._core.meshes import vary_together
from xlaops._graph.methods.prepared import Prepared
from xlaops._graph.methods.scattered import SCATTERED
from xlaops._graph.route import Route
from xlaops._graph.scaled_sums import scaled_sums
from xlaops._indexing.of_jax import unreadable
from xlaops._jaxpr.dataflow import Atom, Dataflow, Ids

_MOST_SCALINGS = 6  # Either side of a product may be the rows, so the search doubles with each scaling.


def _prepare(flow: Dataflow, ends: tuple[End, End], known: list[Ids]) -> Route:
    """Lays out constant edges. Layers that share them, in either direction, share the work."""
    rows = [end.rows_of(np.asarray(ids())) for end, ids in zip(ends, known, strict=True)]
    sizes = [end.size + SPARE * int(x.max() >= end.size) for end, x in zip(ends, rows, strict=True)]

    def layout(senders: np.ndarray, receivers: np.ndarray, size: int) -> Prepared:
        key = senders.tobytes(), receivers.tobytes(), size
        if key not in flow.memo:
            flow.memo[key] = Prepared.of(senders, receivers, size, None)
        return flow.memo[key]

    inward, outward = layout(rows[0], rows[1], sizes[1]), layout(rows[1], rows[0], sizes[0])
    return Route(rows[0], rows[1], sizes[0], sizes[1], inward, outward)


@dataclasses.dataclass(frozen=True)
class _Chain:
    """JAX's steps, on `(operand, receivers, table, senders, *factors)`. Each scaling takes one factor."""

    source: End
    scalings: tuple[JaxOp, ...]
    target: End

    def __call__(self, operand: Any, receivers: Any, table: Any, senders: Any, *factors: Any) -> jax.Array:
        values = self.source.step(table, senders)
        for scale, factor in zip(self.scalings, factors, strict=True):
            values = scale(values, factor)
        return self.target.step(operand, receivers, values)


@dataclasses.dataclass(frozen=True)
class _Fused:
    """A `_Chain` as a sum along edges."""

    chain: _Chain
    prepare: Callable[[], Route] | None  # For constant ids. It sorts them, so only a rewrite calls it.
    by_heads: bool  # Whether some factor varies along the first dimension of a row.

    def _route(self, senders: jax.Array, receivers: jax.Array) -> Route:
        if self.prepare:  # XLA would take long to fold what is computed from constants.
            return jax.tree.map(lax.optimization_barrier, self.prepare())
        source, target = self.chain.source, self.chain.target
        sizes = source.size + SPARE, target.size + SPARE
        return Route(source.rows_of(senders), target.rows_of(receivers), *sizes, SCATTERED, SCATTERED)

    def _for_each_edge(self, factor: jax.Array) -> jax.Array:
        if not factor.ndim:
            return widen(factor)
        indexing = self.chain.source.indexing
        heads = [indexing.shape[dim] for dim in indexing.row_dims[: self.by_heads]]
        each = indexing.rows(factor)[(..., *[0] * (len(indexing.row_dims) - len(heads)))]
        return jnp.broadcast_to(widen(each), (*indexing.positions, *heads)).reshape(-1, *heads)

    def __call__(self, operand: Any, receivers: Any, table: Any, senders: Any, *factors: Any) -> jax.Array:
        source, target = self.chain.source, self.chain.target
        operand, receivers, table, senders, *varying = vary_together(
            operand, receivers, table, senders, *factors
        )
        route, table = self._route(senders, receivers), source.indexing.table(table)
        if route.num_senders > source.size:
            table = jnp.concatenate([table, source.at_bad_ids(table)])
        divides = tuple(scale.primitive.name == "div" for scale in self.chain.scalings)
        sums = scaled_sums(route, table, [*map(self._for_each_edge, varying)], divides, self.by_heads).astype(
            operand.dtype
        )
        total = target.indexing.table(operand) + sums[: target.size]
        if route.num_receivers > target.size:
            total = target.at_bad_ids(total, sums[target.size :])
        return target.indexing.operand(total)


def _is_one_for_each_edge(flow: Dataflow, factor: Atom, row_dims: list[int]) -> bool:
    shape, spread = factor.aval.shape, flow.producer(factor, "broadcast_in_dim")
    if spread:
        own = dict(zip(spread.params["broadcast_dimensions"], spread.invars[0].aval.shape, strict=True))
        shape = [own.get(dim, 1) for dim in range(len(shape))]
    return not shape or all(shape[dim] == 1 for dim in row_dims)


def _upstream(
    flow: Dataflow, values: Atom, row_dims: list[int], most: int = _MOST_SCALINGS
) -> tuple[list[JaxprEqn], list[Atom]] | None:
    """Returns the gather and the scalings that compute `values`, in their order, and the factors."""
    if gather := flow.producer(values, "gather"):
        return [gather], []
    eqn = flow.producer(values, "mul", "div")
    if eqn is None or not most or any(value is not None for value in eqn.params.values()):
        return None
    for rows, factor in [eqn.invars, eqn.invars[::-1]][: 1 + (eqn.primitive.name == "mul")]:
        scales = rows.aval.shape == values.aval.shape and _is_one_for_each_edge(flow, factor, row_dims)
        if scales and (found := _upstream(flow, rows, row_dims, most - 1)):
            return [*found[0], eqn], [*found[1], factor]
    return None


class _Facts(NamedTuple):
    rows: int  # Of both tables.
    traced: bool  # Whether the ids are.
    shared: bool  # Whether anything else reads the gathered rows.


def _find(flow: Dataflow, eqn: JaxprEqn) -> Match | None:
    if unreadable(eqn) or kind_of(eqn.invars[0].aval.dtype) != "float":
        return None
    target = End.of(eqn)
    row_dims = [dim for _, dim in target.indexing.offsets]
    found = _upstream(flow, eqn.invars[2], row_dims)
    if by_heads := found is None and len(row_dims) > 1:
        found = _upstream(flow, eqn.invars[2], row_dims[1:])
    if found is None or unreadable(found[0][0]):
        return None
    (gather, *scalings), factors = found
    source, site = End.of(gather), target.indexing.site(eqn, "add")
    alike = row_dims == [dim for _, dim in source.indexing.offsets]
    if not (alike and source.indexing.names_rows and target.indexing.names_rows):
        return None
    if site.sharded or source.indexing.site(gather).sharded:
        return None
    if min(source.size, target.size) < 2 or max(site.updates, source.size, target.size) > INT32_MAX - SPARE:
        return None
    known = [ids for ids in (flow.ids(gather.invars[1]), flow.ids(eqn.invars[1])) if ids]
    chain, constant = _Chain(source, tuple(map(JaxOp.of, scalings)), target), len(known) == 2
    rows = EdgeRows.of(flow)
    recomputed = rows.passing if rows.spared > CPU.elements_of_fresh_memory else ()
    shared = any(len(flow.readers(x := step.outvars[0])) > 1 and x not in recomputed for step in found[0])
    return Match(
        site,
        chain,
        _Fused(
            chain, functools.partial(_prepare, flow, (source, target), known) if constant else None, by_heads
        ),
        "constant ids, prepared as edges" if constant else "no array has a row for each edge",
        racy=True,
        facts=_Facts(source.size + target.size, not constant, shared),
        name="gather_scatter_add",
        operands=[*eqn.invars[:2], *gather.invars, *factors],
        holds_arrays=constant,
    )


_NO_GAIN = (
    Rule(
        "the ids are traced, and the gathered rows fit the cache",
        lambda m, t: m.facts.traced and m.site.elements < t.elements_to_fuse,
    ),
    SMALL,
    Rule("fewer edges than rows", lambda m, _: m.site.updates < m.facts.rows),
    Rule(
        "the ids are traced, and the gathered rows are needed elsewhere too",
        lambda m, _: m.facts.traced and m.facts.shared,
    ),
    Rule("the ids are traced, and the rows are short", lambda m, _: m.facts.traced and not m.site.wide),
)


def _with_terms_apart(jaxpr: Jaxpr, is_rewritten: Callable[[JaxprEqn], bool]) -> Jaxpr:
    return scattered_apart(Dataflow(jaxpr, None), jaxpr, is_rewritten)


PATTERN = Pattern(
    "gather_scatter_add",
    "JAX's gather of rows, their scaling and a scatter-add",
    _find,
    spans=("gather", "scatter-add"),
    prepare=[_with_terms_apart],
    cpu=_NO_GAIN,
)
