"""The kernel of the bag ops: gather rows, weight them, and reduce them into bags."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from xlaops._core.arrays import kind_of, widen
from xlaops._core.limits import Shape, Size, is_empty, is_static
from xlaops._core.meshes import Dim, is_sharded
from xlaops._core.ops import kernel
from xlaops._graph.derivative import Weights, reduce_along
from xlaops._graph.methods.lanes import BAGS
from xlaops._graph.methods.scattered import SCATTERED
from xlaops._graph.route import Route, is_row, masked
from xlaops._indexing import reductions, slots
from xlaops._indexing.add.lookup import MARKING_READS, lookup
from xlaops._indexing.meanings import REDUCTIONS, accumulated
from xlaops._indexing.statistics import safe_sqrt


class Bagging(NamedTuple):
    """A bag op.

    Attributes:
        how: "sum", "mean", "sqrt_n", "min" or "max".
        bags: The leading dimensions of the result.
        by_weight: Whether "mean" and "sqrt_n" divide by the weights, rather than by the number of rows.
        dense: Whether the ids have shape `[*bags, length]`.
        gathered: Whether the table holds a row for each id already.
    """

    how: str
    bags: Shape
    by_weight: bool = False
    dense: bool = False
    gathered: bool = False

    @property
    def size(self) -> Size:
        """The number of bags."""
        return math.prod(self.bags)

    @property
    def operator(self) -> str:
        """How two rows combine."""
        return REDUCTIONS[self.how].operator


def _reduced(plan: Bagging, how: str, bag: jax.Array, rows: jax.Array) -> jax.Array:
    """Reduces rows that lie beside their bag numbers."""
    if plan.dense and how == "add":
        sums = masked(how, bag >= 0, rows).sum(bag.ndim - 1, rows.dtype)
        return sums.reshape(plan.size, *rows.shape[bag.ndim :])
    if how == "add":
        return reductions.total(plan.size, bag[..., None], rows)
    return reductions.best(how, plan.size, bag[..., None], rows)


def _unless_dropped(plan: Bagging, table: jax.Array, ids: jax.Array, weights: jax.Array) -> jax.Array:
    """A dropped id gives 0, even if its weight is NaN."""
    return masked("add", ids >= 0 if plan.gathered else is_row(ids, table.shape[0]), weights)


def _in_two_steps(
    plan: Bagging, table: jax.Array, ids: jax.Array, bag: jax.Array, weights: Weights
) -> jax.Array:
    """Gathers a row for each id, and reduces them. A sharded table stays where it is."""
    rows = masked("add", bag >= 0, widen(table)) if plan.gathered else lookup(widen(table), ids[..., None])
    if weights is not None:
        rows *= slots.like(_unless_dropped(plan, table, ids, weights), rows)
    return _reduced(plan, plan.operator, bag, rows)


def _fused(plan: Bagging, table: jax.Array, ids: jax.Array, bag: jax.Array, weights: Weights) -> jax.Array:
    """Reduces rows as it reads them, for the value and for the gradients."""
    if weights is not None and plan.operator != "add":  # A sum skips such an edge.
        weights = _unless_dropped(plan, table, ids, weights)
    route = Route(
        ids.ravel(), bag.ravel(), len(table), plan.size, BAGS if plan.dense else SCATTERED, SCATTERED
    )
    return reduce_along(plan.operator, route, table, None if weights is None else weights.ravel())


def _result_dims(plan: Bagging, table: list[Dim], ids: list[Dim], *_: list[Dim]) -> list[Dim]:
    return [*(ids[:-1] if plan.dense else map(Dim, plan.bags)), *table[len(ids) if plan.gathered else 1 :]]


@kernel(_result_dims)
def reduce_bags(
    plan: Bagging, table: jax.Array, ids: jax.Array, bag: jax.Array, *given: jax.Array
) -> jax.Array:
    """Reduces the rows at `ids`, times the weights if any are `given`. `bag` holds flat numbers, or -1."""
    tail, size = table.shape[ids.ndim if plan.gathered else 1 :], plan.size
    dtype, table = table.dtype, accumulated(plan.how, table)
    bag = slots.narrow(bag, (size,))
    bag = jnp.where(kept := is_row(bag, size), bag, -1)
    ids = jnp.where(kept, slots.narrow(ids, table.shape[:1]), -1)
    weights = masked("add", kept, given[0].astype(widen(table).dtype)) if given else None
    nothing = any(map(is_empty, (table.shape, ids.shape, plan.bags)))
    simple = nothing or plan.gathered or MARKING_READS.value or kind_of(table.dtype) == "integer"
    routable = is_static(*table.shape, *ids.shape, size) and not is_sharded(table, ids, bag)
    result = (_fused if routable and not simple else _in_two_steps)(plan, table, ids, bag, weights)
    if weights is not None and plan.by_weight and plan.how in ("mean", "sqrt_n"):
        totals = _reduced(plan, "add", bag, weights if plan.how == "mean" else weights * weights)
        totals = slots.like(totals if plan.how == "mean" else safe_sqrt(totals), result)
        result = jnp.where(totals == 0, 0, result / jnp.where(totals == 0, 1, totals))
    elif plan.how != "sum":
        result = REDUCTIONS[plan.how].finished(result, _reduced(plan, "add", bag, lax.full_like(bag, 1)), 0)
    return result.astype(dtype).reshape(*plan.bags, *tail)
