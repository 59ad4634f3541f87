"""JAX's scatters as ours, and the gathers whose gradients are scatters."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn

from xlaops._choice.sites import Slots
from xlaops._choice.thresholds import CPU
from xlaops._core.arrays import kind_of, widen
from xlaops._core.derivatives import linear_map
from xlaops._indexing import modes, slots, writes
from xlaops._indexing.add import ordered
from xlaops._rewrite.candidates import Candidate, Match, Step, first_reason, refused
from xlaops._rewrite.graph import Graph
from xlaops._rewrite.indexing import Indexing, unreadable

HOW = {"scatter": "update"} | {f"scatter-{how}": how for how in ("add", "sub", "mul", "min", "max")}


def _sum(indexing: Indexing, indices: jax.Array, values: jax.Array) -> jax.Array:
    """Adds values into an operand of zeros, in order if determinism is on."""
    rows = widen(indexing.rows(values))
    table = indexing.table(lax.full_like(rows, 0, shape=indexing.shape))
    sums = ordered.sum_linear(*slots.fold(table, indexing.index(indices)), rows)
    return indexing.operand(sums.reshape(table.shape)).astype(values.dtype)


@dataclasses.dataclass(frozen=True)
class _Add:
    """A scatter "add" or "sub" that stays linear, so that JAX can transpose it."""

    step: Step
    how: str
    indexing: Indexing

    def __call__(self, operand: jax.Array, indices: jax.Array, updates: jax.Array) -> jax.Array:
        def plain(updates: jax.Array) -> jax.Array:
            return self.step(lax.full_like(updates, 0, shape=operand.shape), indices, updates)

        def quick(updates: jax.Array) -> jax.Array:
            return _sum(self.indexing, indices, updates if self.how == "add" else -updates)

        def transposed(grad: jax.Array) -> jax.Array:
            return jax.vjp(plain, jnp.zeros_like(updates))[1](grad)[0]

        return operand + linear_map(plain, quick, transposed, updates)


@dataclasses.dataclass(frozen=True)
class _Gather:
    """JAX's gather, with our sum for its transpose."""

    step: Step
    indexing: Indexing

    def __call__(self, operand: jax.Array, indices: jax.Array) -> jax.Array:
        def read(operand: jax.Array) -> jax.Array:
            return self.step(operand, indices, fill_value=0)

        values = linear_map(read, read, functools.partial(_sum, self.indexing, indices), operand)
        fill = dict(self.step.params)["fill_value"]
        if self.indexing.mode != "drop" or fill == 0:
            return values
        inside = self.step(lax.full_like(operand, True, bool), indices, fill_value=False)
        return lax.select(inside, values, lax.full_like(values, fill))


@dataclasses.dataclass(frozen=True)
class _Combine:
    """A scatter "update", "mul", "min" or "max". `may_hold_nan` is said of the operand."""

    how: str
    indexing: Indexing
    unique: bool
    may_hold_nan: bool

    def _scatter(self, index: jax.Array, table: jax.Array, rows: jax.Array) -> jax.Array:
        return modes.scatter(self.how, table, index, rows, unique=self.unique)

    def _passing_nan(self, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
        """In JAX, a NaN that no index names has a derivative. In our minima and maxima, no NaN has."""
        index, table, _ = primals
        result, tangent = jax.jvp(functools.partial(self._scatter, index), primals[1:], tangents[1:])
        named = writes.count(slots.sizes_of(table, index), slots.narrow(index, table.shape)) > 0
        named = slots.like(named, table)
        # The result is selected too, since a derivative of this derivative goes through it.
        return lax.select(named, result, table), lax.select(named, tangent, tangents[1])

    def __call__(self, operand: jax.Array, indices: jax.Array, updates: jax.Array) -> jax.Array:
        scatter: Any = self._scatter
        if self.how in ("min", "max") and self.may_hold_nan:
            scatter = jax.custom_jvp(scatter)
            scatter.defjvp(self._passing_nan)
        indexing = self.indexing
        return indexing.operand(
            scatter(indexing.index(indices), indexing.table(operand), indexing.rows(updates))
        )


def _no_gain(site: Slots, indexing: Indexing, unique: bool) -> str:
    return first_reason(
        (site.sharded, "an array is sharded"),
        (site.how == "update" and unique, "no index repeats"),
        (site.how not in ("update", "min", "max") or not site.floats, "XLA's own is as fast"),
        (site.elements < CPU.elements_to_rewrite, f"under {CPU.elements_to_rewrite:,} elements"),
        (site.updates < CPU.ids_to_rewrite, f"under {CPU.ids_to_rewrite:,} indices"),
        (not indexing.in_order, "the operand would have to be transposed"),
    )


def match_scatter(graph: Graph, eqn: JaxprEqn, unfused: str = "") -> Match:
    """Reads one of `HOW`. `unfused` says why a sum is no part of a chain."""
    how, kind = HOW[eqn.primitive.name], kind_of(eqn.invars[0].aval.dtype)
    inexact = kind in ("float", "complex")
    if reason := unreadable(eqn) or first_reason(
        (how == "update" and eqn.params["update_jaxpr"] is not None, "it applies a function"),
        (kind not in modes.KINDS[how], f"the dtype is {eqn.invars[0].aval.dtype}"),
        (how != "update" and not inexact, "XLA's own is exact and as fast"),
        (eqn.invars[1].aval.shape[-1] == 0, "the indices are empty"),
    ):
        return refused(eqn, reason)
    indexing, step, unique = Indexing.of(eqn), Step.of(eqn), eqn.params["unique_indices"]
    filler, site = graph.uniform(eqn.invars[0]), indexing.site(eqn, how)
    ours = (
        _Add(step, how, indexing)
        if how in ("add", "sub")
        else _Combine(how, indexing, unique, filler is None or bool(filler != filler))
    )
    reason = unfused or _no_gain(site, indexing, unique)
    words = reason or "winners are found once, for the value and the gradient"
    name = eqn.primitive.name.replace("-", "_")
    return Match(Candidate(name, str(site), step, ours, not reason, words, not unique), eqn.invars)


def match_gather(eqn: JaxprEqn) -> Match | None:
    """Reads a gather, if its gradient is a sum whose order matters."""
    if kind_of(eqn.invars[0].aval.dtype) not in ("float", "complex") or eqn.params["unique_indices"]:
        return None
    if reason := unreadable(eqn) or first_reason(
        (eqn.invars[1].aval.shape[-1] == 0, "the indices are empty")
    ):
        return refused(eqn, reason)
    indexing, step = Indexing.of(eqn), Step.of(eqn)
    site, words = str(indexing.site(eqn)), "XLA's own is as fast, and its gradient is in order"
    return Match(Candidate("gather", site, step, _Gather(step, indexing), False, words, True), eqn.invars)
