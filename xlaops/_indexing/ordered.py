"""Sums and products in a fixed order, free of atomics: sort, scan each run, write the run ends.

The cost is O(n log n) however the indices collide. XLA's CPU scatter is one sequential loop, which is ordered
already, so only accelerators take this route for determinism.

The functions for backward rules move values with gathers alone. JAX transposes such a rule twice, and the
transpose of a scatter forgets `unique_indices`, so a scatter would come back with atomics.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from xlaops._core.arrays import kind_of
from xlaops._core.limits import Size, is_empty, is_static
from xlaops._core.platforms import on_platform
from xlaops._core.settings import is_op_determinism_enabled
from xlaops._indexing import slots

_OPERATORS = {"add": (lax.add, 0), "mul": (lax.mul, 1)}
_NO_KEY = -2  # Differs from every key, the -1 of bad indices included.


def _shift(x: jax.Array, distance: jax.Array | int, fill: int, reverse: bool = False) -> jax.Array:
    """Moves rows down (or up) by `distance`, which may be traced."""
    n = x.shape[0]
    padding = [(0, n, 0) if reverse else (n, 0, 0)] + [(0, 0, 0)] * (x.ndim - 1)
    padded = lax.pad(x, jnp.array(fill, x.dtype), padding)
    return lax.dynamic_slice_in_dim(padded, distance if reverse else jnp.maximum(n - distance, 0), n)


class Runs(NamedTuple):
    """Index tuples in stable sorted order, so that the writers of each slot form a run.

    Attributes:
        keys: The sorted tuples, `[n, K]`. Bad ones are all -1 and come first.
        order: The original position of each, `[n, 1]`.
    """

    keys: jax.Array
    order: jax.Array

    @classmethod
    def of(cls, index: jax.Array, sizes: Sequence[Size]) -> "Runs":
        """Sorts an `[n, K]` index into a table whose leading sizes are `sizes`."""
        index = slots.drop_unless(slots.in_range(index, sizes), index)
        depth = index.shape[-1]
        columns = [index[:, k] for k in range(depth)]
        *columns, order = lax.sort((*columns, slots.positions_of(index)), num_keys=depth, is_stable=True)
        return cls(jnp.stack(columns, -1), order[:, None])

    def sort(self, values: jax.Array) -> jax.Array:
        """Puts values into sorted order."""
        return slots.take(values, self.order, unique=True)

    def unsort(self, values: jax.Array) -> jax.Array:
        """Puts sorted values back into their original order."""
        positions = slots.positions_of(self.order)
        ranks = slots.put("update", jnp.zeros_like(positions), self.order, positions, unique=True)
        return slots.take(values, ranks[:, None], unique=True)

    def same_run(self, distance: jax.Array | int, reverse: bool = False) -> jax.Array:
        """Tells where the row `distance` earlier (or later) is in the same run."""
        return (self.keys == _shift(self.keys, distance, _NO_KEY, reverse)).all(-1)

    def ends(self) -> jax.Array:
        """Returns the keys, made bad everywhere but at the last row of each run."""
        return slots.drop_unless(~self.same_run(1, reverse=True), self.keys)

    def neighbour(self, how: str, values: jax.Array, distance: jax.Array | int, reverse: bool) -> jax.Array:
        """Returns the value `distance` rows earlier (or later) in the run, or the identity of `how`."""
        identity = _OPERATORS[how][1]
        same = slots.like(self.same_run(distance, reverse), values)
        return lax.select(same, _shift(values, distance, identity, reverse), lax.full_like(values, identity))

    def scan(self, how: str, values: jax.Array, reverse: bool = False) -> jax.Array:
        """Returns the running sum or product of sorted values within each run, by doubling."""
        n = values.shape[0]

        def double(partial: jax.Array, distance: jax.Array) -> tuple[jax.Array, None]:
            return _OPERATORS[how][0](self.neighbour(how, partial, distance, reverse), partial), None

        steps = max(n - 1, 0).bit_length() if is_static(n) else 31
        return lax.scan(double, values, 1 << jnp.arange(steps, dtype=self.order.dtype))[0]


def _combine_in_order(how: str, table: jax.Array, index: jax.Array, values: jax.Array) -> jax.Array:
    index, values = slots.flatten(index, values)
    runs = Runs.of(index, table.shape)
    totals = runs.scan("mul" if how == "mul" else "add", runs.sort(values))
    return slots.put(how, table, runs.ends(), totals, unique=True)


def _order_matters(values: jax.Array) -> bool:
    inexact = kind_of(values.dtype) in ("float", "complex")
    return inexact and is_op_determinism_enabled() and not is_empty(values.shape)


def combine(
    how: str, table: jax.Array, index: jax.Array, values: jax.Array, *, unique: bool = False
) -> jax.Array:
    """Adds, subtracts or multiplies values into slots, in a fixed order if determinism is on."""
    if unique or not _order_matters(values):
        return slots.put(how, table, index, values, unique=unique)
    return on_platform(
        table,
        index,
        values,
        cpu=functools.partial(slots.put, how),
        accelerator=functools.partial(_combine_in_order, how),
    )


def _sum_by_gathers(sizes: Sequence[Size], index: jax.Array, values: jax.Array) -> jax.Array:
    index, values = slots.flatten(index, values)
    runs, positions = Runs.of(index, sizes), slots.positions_of(index)
    ends = slots.put("update", jnp.full(sizes, -1, positions.dtype), runs.ends(), positions, unique=True)
    return slots.take(runs.scan("add", runs.sort(values)), ends[..., None], unique=True)


def sum_linear(zeros: jax.Array, index: jax.Array, values: jax.Array) -> jax.Array:
    """Adds values into a table of zeros, inside a backward rule."""
    if not _order_matters(values) or is_empty(zeros.shape):
        return slots.put("add", zeros, index, values)
    return on_platform(
        index,
        values,
        cpu=functools.partial(slots.put, "add", zeros),
        accelerator=functools.partial(_sum_by_gathers, slots.sizes_of(zeros, index)),
    )


def _take_each_slot_once(table: jax.Array, index: jax.Array) -> jax.Array:
    """Reads a slot into the end of its run, and copies it along the run."""
    runs = Runs.of(index.reshape(-1, index.shape[-1]), table.shape)
    values = runs.unsort(runs.scan("add", slots.take(table, runs.ends(), unique=True), reverse=True))
    return values.reshape(*index.shape[:-1], *values.shape[1:])


def take_linear(table: jax.Array, index: jax.Array) -> jax.Array:
    """Reads slots inside a backward rule, such that the transpose, a sum, follows the determinism switch."""
    if not _order_matters(table) or is_empty(index.shape):
        return slots.take(table, index)
    return on_platform(table, index, cpu=slots.take, accelerator=_take_each_slot_once)


def product_of_others(sizes: Sequence[Size], index: jax.Array, values: jax.Array) -> jax.Array:
    """Returns, for each value, the product of the other values that go to its slot.

    It multiplies a prefix by a suffix and never divides, so zeros and infinities are exact to any order.
    """
    if is_empty(values.shape):
        return values
    flat_index, flat = slots.flatten(index, values)
    runs = Runs.of(flat_index, sizes)
    in_order = runs.sort(flat)
    before, after = (
        runs.neighbour("mul", runs.scan("mul", in_order, back), 1, back) for back in (False, True)
    )
    return runs.unsort(before * after).reshape(values.shape)
