"""Scatter min and max, with a gradient that is split evenly among ties."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from xlaops._core.arrays import kind_of, widen
from xlaops._core.derivatives import Differentiable, Point
from xlaops._core.limits import is_static, surely_at_most
from xlaops._core.loops import vectorised
from xlaops._core.meshes import is_sharded, vary_together
from xlaops._core.platforms import OLD_CPU_COMPILER, fence, on_known_scatter
from xlaops._indexing import ordered, slots, strips
from xlaops._indexing.ties import count_ties
from xlaops._indexing.widening import has_many_halves, put_widened
from xlaops._indexing.writers import last_writers

_QUIET_NAN = np.int32(0x7FC00000)


class _Plan(NamedTuple):
    how: str
    unique: bool
    table_competes: bool
    in_place: bool


def _by_bits(how: str, a: jax.Array, b: jax.Array) -> jax.Array:
    """The float32 "min" or "max", in a form that LLVM vectorises. The two picks differ only for 0 and -0."""
    beats, join = (lax.gt, lax.bitwise_and) if how == "max" else (lax.lt, lax.bitwise_or)
    picks = (lax.bitcast_convert_type(lax.select(beats(x, y), x, y), np.int32) for x, y in ((a, b), (b, a)))
    nan = lax.select((a != a) | (b != b), _QUIET_NAN, np.int32(0))
    return lax.bitcast_convert_type(join(*picks) | nan, np.float32)


def _in_two_steps(how: str, a: jax.Array, b: jax.Array) -> jax.Array:
    """The "min" or "max", in a form that XLA simplifies only after it has split the program."""
    pick = lax.max if how == "max" else lax.min
    return pick(pick(a, b), b)


def _scatter_with(
    combine: Callable[..., jax.Array],
    how: str,
    table: jax.Array,
    index: jax.Array,
    updates: jax.Array,
    dims: lax.ScatterDimensionNumbers,
) -> jax.Array:
    """The scatter behind `lax.scatter_apply`, with `combine(how, a, b)` to combine its elements."""
    scatter = jax.make_jaxpr(slots.scatter_of("update"), static_argnums=3)(table, index, updates, dims).eqns[
        -1
    ]
    element = np.zeros((), table.dtype)
    combiner = jax.make_jaxpr(functools.partial(combine, how))(element, element).jaxpr
    arrays = vary_together(table, index, updates)
    return scatter.primitive.bind(*arrays, **scatter.params | {"update_jaxpr": combiner})


def _by_own_combiner(plan: _Plan, table: jax.Array, index: jax.Array, updates: jax.Array) -> jax.Array:
    """XLA joins devices with an all-reduce only for a combiner that it knows, so this one keeps NaN.

    The old CPU compiler makes scalar code of a float min or max, three times slower than `_by_bits`.
    """

    def put(table: jax.Array, index: jax.Array, updates: jax.Array) -> jax.Array:
        width = math.prod(table.shape[index.shape[-1] :])
        vectorises = slots.is_wide(table, index) and (width % 4 != 2 or strips.halve(table, index, updates))
        combine = _by_bits if OLD_CPU_COMPILER and table.dtype == np.float32 and vectorises else _in_two_steps
        return slots.put_with(functools.partial(_scatter_with, combine, plan.how), table, index, updates)

    small_table = surely_at_most(4 * table.size, updates.size)  # Widening it then costs little.
    # Newer compilers compare halves where they lie; older ones would widen all of the updates first.
    if OLD_CPU_COMPILER and small_table and slots.is_wide(table, index) and has_many_halves(index, updates):
        return put_widened(put, widen(table), index, updates).astype(table.dtype)
    return put(table, index, updates)


def _by_integer_keys(plan: _Plan, table: jax.Array, index: jax.Array, updates: jax.Array) -> jax.Array:
    """Compares integers that are ordered as the floats are, with NaN beyond the end that wins."""
    info = np.iinfo(f"i{table.dtype.itemsize}")

    def mirror_negatives(bits: jax.Array) -> jax.Array:
        return jnp.where(bits < 0, bits ^ info.dtype.type(info.max), bits)

    def keys(x: jax.Array) -> jax.Array:
        nan = info.dtype.type(info.max if plan.how == "max" else info.min)
        return jnp.where(x != x, nan, mirror_negatives(lax.bitcast_convert_type(x, info.dtype)))

    best = slots.put(plan.how, keys(table), index, keys(updates), unique=plan.unique)
    return lax.bitcast_convert_type(mirror_negatives(best), table.dtype)


def _value(plan: _Plan, index: jax.Array, table: jax.Array, updates: jax.Array) -> jax.Array:
    """An all-reduce of floats loses NaN, and `jit(in_shardings=)` can split any program without a sign."""
    plain, keys = (
        functools.partial(slots.put, plan.how, unique=plan.unique),
        functools.partial(_by_integer_keys, plan),
    )
    if kind_of(table.dtype) != "float":
        return plain(table, index, updates)
    if is_sharded(table, index, updates):
        return keys(table, index, updates)
    cpu = functools.partial(_by_own_combiner, plan)
    return on_known_scatter(table, index, updates, cpu=cpu, otherwise=plain if plan.in_place else keys)


class _Contest(NamedTuple):
    """Who reached the result. `won` is laid out as the updates, and may hold anything at a bad index.

    `kept` (the table's own value reached it) and `ties` are laid out as the table. If there are `writers`,
    they are laid out as the updates instead, and a slot's entry is at the position of its last writer.
    """

    won: jax.Array
    kept: jax.Array
    ties: jax.Array
    writers: jax.Array | None = None


def _is_sparse(table: jax.Array, index: jax.Array) -> bool:
    """Tells whether ties are best counted in an array as large as the updates, and not as the table."""
    count = math.prod(index.shape[:-1])
    static = is_static(*table.shape, *index.shape) and not is_sharded(table, index)
    return static and slots.is_wide(table, index) and slots.slot_count(table, index) > 2 * count


def _forward(
    plan: _Plan, index: jax.Array, table: jax.Array, updates: jax.Array
) -> tuple[jax.Array, _Contest]:
    output = _value(plan, index, table, updates)

    def equals(values: jax.Array) -> jax.Array:
        return fence((slots.take(output, index, None) == values).astype(np.uint8))

    won = equals(updates)
    if _is_sparse(table, index):
        writers = last_writers(slots.sizes_of(table, index), index)
        kept = (equals(slots.take(table, index, None)) != 0) & plan.table_competes
        ties = count_ties(slots.take(writers, index, -1)[:, None], won, kept, kept)
        return output, _Contest(won, kept, ties, writers)
    kept = (output == table) & plan.table_competes
    decided = ~jnp.isnan(output) & (plan.table_competes | (output != table))
    return output, _Contest(won, kept, count_ties(index, won, kept, decided))


def _divided(grad: jax.Array, ties: jax.Array) -> jax.Array:
    wide = widen(grad)
    return (wide / jnp.maximum(ties, 1).astype(wide.dtype)).astype(grad.dtype)


def _backward(plan: _Plan, point: Point, grad: jax.Array) -> tuple[jax.Array, jax.Array]:
    index, (won, kept, ties, writers) = point.fixed, point.saved
    entries, table_ties = index, ties
    if writers is not None:
        entries, own = slots.take(writers, index, -1)[:, None], writers[..., None]
        table_ties = slots.take(fence(jnp.where(kept, ties, 0)), own, 1)
        kept = (table_ties > 0) & ~jnp.isnan(point.output) & plan.table_competes
    shares = _divided(grad, table_ties)
    if slots.is_crowded(grad, index):
        taken = ordered.take_linear(shares, index)
    else:  # Two small reads spare storing the shares of the whole table.
        taken = _divided(ordered.take_linear(grad, index), slots.take(ties, entries))
    return vectorised(jnp.where(kept, shares, 0)), jnp.where(won != 0, taken, 0)


_extremum = Differentiable(_value, _backward, _forward)


def extremum(
    how: str,
    table: jax.Array,
    index: jax.Array,
    updates: jax.Array,
    *,
    unique: bool = False,
    table_competes: bool = True,
    in_place: bool = False,
) -> jax.Array:
    """Takes the "min" or "max" into slots. The table's own value counts as a tie if `table_competes`.

    `in_place` is for a Variable, whose type shows its sharding and whose table must not be passed over.
    """
    if _is_sparse(table, index):
        index, updates = slots.flatten(index, updates)
    return _extremum(_Plan(how, unique, table_competes, in_place), index, table, updates)
