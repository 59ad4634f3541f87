"""Scatters for Variables. Cost follows the updates, not the table, and half precision rounds each time."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from xlaops._core.arrays import (
    Array,
    ArrayLike,
    as_array,
    from_bits,
    is_half,
    is_traced,
    kind_of,
    require_kind,
    to_bits,
)
from xlaops._core.limits import Shape, is_empty
from xlaops._core.meshes import call_partitioned, is_sharded
from xlaops._core.ops import in_xla_mode, staged
from xlaops._core.platforms import on_platform
from xlaops._core.settings import is_op_determinism_enabled
from xlaops._indexing import modes, slots, strings
from xlaops._indexing.bounds import Bounds, as_policy, enforce, read_indices
from xlaops._indexing.plan import check_divisors, row_bounds, tuple_bounds
from xlaops._indexing.runs import Runs

_OPERATORS: dict[str, Callable[[jax.Array, jax.Array], jax.Array]] = {
    "update": lambda old, new: new,
    "add": lax.add,
    "sub": lax.sub,
    "mul": lax.mul,
    "div": lax.div,
    "min": lax.min,
    "max": lax.max,
}


class Plan(NamedTuple):
    """An in-place scatter.

    Attributes:
        mode: How updates combine with the table.
        nd: Whether indices are tuples rather than row numbers.
        all_or_nothing: Whether one bad index drops every update.
    """

    mode: str
    nd: bool
    all_or_nothing: bool = False


@staged
def _check(options: tuple[str, Bounds, str], indices: Array, updates: Array) -> Array:
    mode, bounds, policy = options
    check_divisors(mode, updates.dtype, updates)
    return enforce(policy, bounds, indices)


def prepare(
    mode: str, shape: Shape, dtype: Any, indices: ArrayLike, updates: ArrayLike, policy: str, *, nd: bool
) -> tuple[Plan, Array, Array]:
    """Converts and checks the arguments of a scatter into a table of the given shape and dtype."""
    require_kind(dtype, "The Variable", modes.KINDS[mode])
    policy = as_policy(policy)
    indices, updates = read_indices(indices, "indices"), as_array(updates, "updates", dtype)
    bounds = (tuple_bounds if nd else row_bounds)(shape, indices.shape, updates.shape)
    plan = Plan(mode, nd, policy == "ERROR" and (is_traced(indices) or in_xla_mode()))
    return plan, _check((mode, bounds, policy), indices, updates), updates


def _in_bfloat16_bits(operator: Callable[..., jax.Array], *operands: jax.Array) -> jax.Array:
    """Computes in float32 and rounds to nearest even by hand: JAX 0.10's casts make the loop far slower."""
    result = operator(
        *(lax.bitcast_convert_type(bits.astype(np.uint32) << 16, np.float32) for bits in operands)
    )
    bits = lax.bitcast_convert_type(result, np.uint32)
    return jnp.where(jnp.isnan(result), 0x7FC0, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).astype(np.uint16)


def _one_at_a_time(mode: str, table: jax.Array, index: jax.Array, updates: jax.Array) -> jax.Array:
    """Applies the updates in a loop of slice writes, which XLA does in place for every dtype."""
    index, updates = slots.flatten(index, updates)
    depth, combine = index.shape[-1], _OPERATORS[mode]
    if table.dtype == jnp.bfloat16:
        combine = functools.partial(_in_bfloat16_bits, combine)

    def write(bits: jax.Array, step: tuple[jax.Array, ...]) -> tuple[jax.Array, None]:
        coordinates, good, update = step
        start = [*jnp.where(good, coordinates, 0), *np.zeros(table.ndim - depth, index.dtype)]
        old = lax.dynamic_slice(bits, start, (1,) * depth + update.shape, allow_negative_indices=False)
        new = lax.select(good, combine(old, update.reshape(old.shape)), old)
        return lax.dynamic_update_slice(bits, new, start, allow_negative_indices=False), None

    bits, _ = lax.scan(write, to_bits(table), (index, slots.in_range(index, table.shape), to_bits(updates)))
    return from_bits(bits, table.dtype)


def _on_touched_rows(
    method: Callable[..., jax.Array], table: jax.Array, index: jax.Array, updates: jax.Array
) -> jax.Array:
    """Applies a method that would pass over the whole table to a copy of the touched slots alone."""
    index, updates = slots.flatten(index, updates)
    runs = Runs.of(index, table.shape)
    position = slots.positions_of(index)
    run_end = lax.cummin(jnp.where(runs.same_run(1, reverse=True), index.shape[0], position), reverse=True)
    rows = method(
        from_bits(slots.take(to_bits(table), runs.keys), table.dtype), run_end[:, None], runs.sort(updates)
    )
    return from_bits(
        slots.put("update", to_bits(table), runs.ends(), to_bits(rows), unique=True), table.dtype
    )


def _half_precision(mode: str, table: jax.Array, index: jax.Array, updates: jax.Array) -> jax.Array:
    loop = functools.partial(_one_at_a_time, mode)
    if is_sharded(table):  # A slice at a traced position would gather the table.
        return _on_touched_rows(loop, table, index, updates)
    if mode in ("update", "min", "max"):
        accelerator = functools.partial(modes.scatter, mode, in_place=True)
    elif mode == "div" or is_op_determinism_enabled():
        accelerator = loop
    else:
        accelerator = functools.partial(slots.put, mode)
    # A scatter cannot add bit patterns, so on the CPU it would widen the whole table: see `to_bits`.
    return on_platform(table, index, updates, cpu=loop, accelerator=accelerator)


def _apply(plan: Plan, table: jax.Array, indices: jax.Array, updates: jax.Array) -> jax.Array:
    index = slots.narrow(indices, table.shape[: indices.shape[-1]])
    updates = jnp.broadcast_to(updates, index.shape[:-1] + table.shape[index.shape[-1] :])
    if plan.all_or_nothing:
        index = jnp.where(slots.in_range(index, table.shape).all(), index, -1)
    if is_half(table.dtype):
        return _half_precision(plan.mode, table, index, updates)
    if plan.mode == "div" or (plan.mode in ("min", "max") and is_sharded(table, index, updates)):
        return _on_touched_rows(functools.partial(modes.scatter, plan.mode), table, index, updates)
    return modes.scatter(plan.mode, table, index, updates, in_place=True)


def apply(plan: Plan, table: Any, indices: Any, updates: Any) -> Any:
    """Returns the updated table. Inside a jit that reads and writes a ref, XLA does this in place."""
    if is_empty(indices.shape) or is_empty(table.shape):
        return table
    index = indices if plan.nd else indices[..., None]
    if kind_of(table.dtype) == "string":
        shape = index.shape[:-1] + table.shape[index.shape[-1] :]
        return strings.scatter(table, index, np.broadcast_to(updates, shape))
    return call_partitioned(functools.partial(_apply, plan), lambda table, *_: table, (table, index, updates))
