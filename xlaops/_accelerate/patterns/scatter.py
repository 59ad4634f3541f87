"""A scatter that overwrites, adds, subtracts, multiplies, or takes minima or maxima."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn

from xlaops._accelerate.match import Bound, JaxOp, Match
from xlaops._accelerate.pattern import SHARDED, SMALL, Pattern
from xlaops._choice.method import Rule
from xlaops._core.arrays import kind_of
from xlaops._core.derivatives import linear_map
from xlaops._indexing import modes, slots, writes
from xlaops._indexing.of_jax import Indexing, unreadable
from xlaops._jaxpr.dataflow import Dataflow
from xlaops._jaxpr.obstacles import first_reason


def _add(
    original: JaxOp, how: str, indexing: Indexing, operand: Any, indices: Any, updates: Any
) -> jax.Array:
    """An "add" or a "sub" that stays linear, so that JAX can transpose it."""

    def plain(updates: jax.Array) -> jax.Array:
        return original(lax.full_like(updates, 0, shape=operand.shape), indices, updates)

    def quick(updates: jax.Array) -> jax.Array:
        return indexing.summed(indices, updates if how == "add" else -updates)

    def transposed(grad: jax.Array) -> jax.Array:
        return jax.vjp(plain, jnp.zeros_like(updates))[1](grad)[0]

    return operand + linear_map(plain, quick, transposed, updates)


def _passing_nan(scatter: Any, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    """In JAX, a NaN that no index names has a derivative. In our minima and maxima, no NaN has."""
    index, table, _ = primals
    result, tangent = jax.jvp(functools.partial(scatter, index), primals[1:], tangents[1:])
    named = writes.count(slots.sizes_of(table, index), slots.narrow(index, table.shape)) > 0
    named = slots.like(named, table)
    # The result is selected too, since a derivative of this derivative goes through it.
    return lax.select(named, result, table), lax.select(named, tangent, tangents[1])


def _combine(how: str, indexing: Indexing, unique: bool, may_hold_nan: bool, *arrays: Any) -> jax.Array:
    """An "update", "mul", "min" or "max". `may_hold_nan` is said of the operand."""

    def scatter(index: jax.Array, table: jax.Array, rows: jax.Array) -> jax.Array:
        return modes.scatter(how, table, index, rows, unique=unique)

    run: Any = scatter
    if how in ("min", "max") and may_hold_nan:
        run = jax.custom_jvp(scatter)
        run.defjvp(functools.partial(_passing_nan, scatter))
    operand, indices, updates = arrays
    return indexing.operand(run(indexing.index(indices), indexing.table(operand), indexing.rows(updates)))


def _find(flow: Dataflow, eqn: JaxprEqn) -> Match | str:
    how, dtype = eqn.primitive.name.partition("-")[2] or "update", eqn.invars[0].aval.dtype
    if reason := unreadable(eqn) or first_reason(
        (how == "update" and eqn.params["update_jaxpr"] is not None, "it applies a function"),
        (kind_of(dtype) not in modes.KINDS[how], f"the dtype is {dtype}"),
        (how != "update" and kind_of(dtype) not in ("float", "complex"), "XLA's own is exact and as fast"),
    ):
        return reason
    indexing, original, unique = Indexing.of(eqn), JaxOp.of(eqn), eqn.params["unique_indices"]
    if how in ("add", "sub"):
        ours = Bound(_add, (original, how, indexing))
    else:
        filler = flow.uniform(eqn.invars[0])
        ours = Bound(_combine, (how, indexing, unique, filler is None or bool(filler != filler)))
    reason = "winners are found once, for the value and the gradient"
    return Match(indexing.site(eqn, how), original, ours, reason, racy=not unique, facts=indexing)


_NO_GAIN = (
    SHARDED,
    Rule("it sums no gathered rows, and XLA's own is as fast", lambda m, _: m.site.how in ("add", "sub")),
    Rule("it multiplies, or moves no floats", lambda m, _: m.site.how == "mul" or not m.site.floats),
    Rule("no index of an update repeats", lambda m, _: m.site.how == "update" and not m.racy),
    SMALL,
    Rule("under {ids_to_rewrite} indices", lambda m, t: m.site.updates < t.ids_to_rewrite),
    Rule("the operand would have to be transposed", lambda m, _: not m.facts.in_order),
)
PATTERN = Pattern("scatter", "JAX's scatters and segment reductions", _find, cpu=_NO_GAIN)
