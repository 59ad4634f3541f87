"""Scatter min and max, with a gradient that is split evenly among ties."""

import jax
import jax.numpy as jnp

from xlaops._core.arrays import kind_of
from xlaops._core.derivatives import Differentiable, Point
from xlaops._indexing import reads
from xlaops._indexing.extrema.methods import EXTREMUM, Extremum, natively, or_table
from xlaops._indexing.extrema.ties import FIND_TIES, TIE_SHARES, Contest, divided
from xlaops._xla.fusion import fence, pinned, sealed
from xlaops._xla.short_rows import vectorised


def _value(plan: Extremum, index: jax.Array, table: jax.Array, updates: jax.Array) -> jax.Array:
    if plan.table_fills:
        return or_table(plan, table, index, updates)
    return (EXTREMUM if kind_of(table.dtype) == "float" else natively)(plan, table, index, updates)


def _forward(
    plan: Extremum, index: jax.Array, table: jax.Array, updates: jax.Array
) -> tuple[jax.Array, Contest]:
    table, updates = pinned(table) if plan.table_competes else table, pinned(updates)
    output = _value(plan, index, table, updates)
    return sealed(output), FIND_TIES(plan, table, index, updates, output)


def _backward(plan: Extremum, point: Point, grad: jax.Array) -> tuple[jax.Array, jax.Array]:
    index, (won, kept, ties, writers) = point.fixed, point.saved
    entries, slot_ties, table_ties = index, ties, ties
    if writers is not None:
        entries, own = reads.take(writers, index, -1)[..., None], writers[..., None]
        slot_ties, table_ties = (reads.take(x, own, 1) for x in (ties, fence(jnp.where(kept, ties, 0))))
        kept = (table_ties > 0) & ~jnp.isnan(point.output) & plan.table_competes
    shares = divided(grad, table_ties)
    taken = TIE_SHARES(grad, index, shares if writers is None else divided(grad, slot_ties), ties, entries)
    return vectorised(jnp.where(kept, shares, 0)), jnp.where(won != 0, taken, 0)


_extremum = Differentiable(_value, _backward, _forward)


def extremum(plan: Extremum, table: jax.Array, index: jax.Array, updates: jax.Array) -> jax.Array:
    """Takes the minimum or maximum into slots."""
    return _extremum(plan, index, table, updates)
