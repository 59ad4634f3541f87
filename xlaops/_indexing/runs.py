"""Index tuples in sorted order, and running sums and products within each slot's run of them.

A scan does the same arithmetic however the indices collide, with no atomics. It is unrolled rather than left
to XLA's reductions, whose order may change with autotuning.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from xlaops._core.limits import Size, is_static, surely_at_most
from xlaops._core.unchecked import unchecked
from xlaops._indexing import reads, slots, writes
from xlaops._xla.fusion import fence

_OPERATORS = {"add": (lax.add, 0), "mul": (lax.mul, 1)}
_NO_KEY = -2  # Differs from every key, the -1 of bad indices included.
_BLOCK = 8  # Rows that one unrolled pass combines.


def _padded(x: jax.Array, before: Size, after: Size, fill: int) -> jax.Array:
    return lax.pad(x, jnp.array(fill, x.dtype), [(before, after, 0)] + [(0, 0, 0)] * (x.ndim - 1))


def _shift(x: jax.Array, distance: jax.Array | int, fill: int, reverse: bool = False) -> jax.Array:
    """Moves rows down (or up) by `distance`, which may be traced."""
    n = x.shape[0]
    padded = _padded(x, 0, n, fill) if reverse else _padded(x, n, 0, fill)
    return unchecked(lax.dynamic_slice_in_dim)(
        padded, distance if reverse else jnp.maximum(n - distance, 0), n
    )


def _or_identity(how: str, keep: jax.Array, values: jax.Array) -> jax.Array:
    return lax.select(slots.like(keep, values), values, lax.full_like(values, _OPERATORS[how][1]))


def _scan_by_blocks(how: str, keys: jax.Array, values: jax.Array) -> jax.Array:
    """Scans within blocks, and joins them by scanning what each block's last run holds. It is O(n)."""
    n, (operator, identity) = len(keys), _OPERATORS[how]
    width = min(n, _BLOCK)
    keys, values = (
        _padded(x, 0, -n % width, fill).reshape(-(-n // width), width, *x.shape[1:])
        for x, fill in ((keys, _NO_KEY), (values, identity))
    )
    lanes = [(keys[:, lane], values[:, lane]) for lane in range(width)]

    def along_run(key: jax.Array, value: jax.Array, first: int) -> jax.Array:
        reached = (keys == key[:, None]).all(-1) & (jnp.arange(width)[None] >= first)
        return _or_identity(how, reached, jnp.broadcast_to(value[:, None], values.shape))

    terms = [along_run(key, value, lane) for lane, (key, value) in enumerate(lanes)]
    if n > width:
        last = lanes[-1][0]
        tails = [_or_identity(how, (key == last).all(-1), value) for key, value in lanes]
        carried = fence(_scan_by_blocks(how, fence(last), fence(functools.reduce(operator, tails))))
        terms.append(along_run(_padded(last, 1, -1, _NO_KEY), _padded(carried, 1, -1, identity), 0))
    return functools.reduce(operator, terms).reshape(len(keys) * width, *values.shape[2:])[:n]


def _key_dtype(size: Size, dtype: Any) -> Any:
    """A GPU sorts unsigned keys by radix, in a pass for each byte."""
    return next((f"uint{n}" for n in (8, 16) if surely_at_most(size, 2**n - 1)), f"uint{8 * dtype.itemsize}")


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
        dtypes = [_key_dtype(size, index.dtype) for size in sizes[:depth]]
        columns = [(index[:, k] + 1).astype(dtype) for k, dtype in enumerate(dtypes)]
        *columns, order = lax.sort((*columns, slots.positions_of(index)), num_keys=depth, is_stable=True)
        return cls(jnp.stack([column.astype(index.dtype) - 1 for column in columns], -1), order[:, None])

    def sort(self, values: jax.Array) -> jax.Array:
        """Puts values into sorted order."""
        return reads.take(values, self.order, unique=True)

    def unsort(self, values: jax.Array) -> jax.Array:
        """Puts sorted values back into their original order."""
        positions = slots.positions_of(self.order)
        ranks = writes.put("update", jnp.zeros_like(positions), self.order, positions, unique=True)
        return reads.take(values, ranks[:, None], unique=True)

    def same_run(self, distance: jax.Array | int, reverse: bool = False) -> jax.Array:
        """Tells where the row `distance` earlier (or later) is in the same run."""
        return (self.keys == _shift(self.keys, distance, _NO_KEY, reverse)).all(-1)

    def ends(self) -> jax.Array:
        """Returns the keys, made bad everywhere but at the last row of each run."""
        return slots.drop_unless(~self.same_run(1, reverse=True), self.keys)

    def last_rows(self) -> jax.Array:
        """Returns, for each row, the position at which its run ends."""
        inner = self.same_run(1, reverse=True)
        return lax.cummin(jnp.where(inner, self.keys.shape[0], slots.positions_of(self.keys)), reverse=True)

    def neighbour(self, how: str, values: jax.Array, distance: jax.Array | int, reverse: bool) -> jax.Array:
        """Returns the value `distance` rows earlier (or later) in the run, or the identity of `how`."""
        moved = _shift(values, distance, _OPERATORS[how][1], reverse)
        return _or_identity(how, self.same_run(distance, reverse), moved)

    def scan(self, how: str, values: jax.Array, reverse: bool = False) -> jax.Array:
        """Returns the running sum or product of sorted values within each run."""
        return (_in_blocks if is_static(values.shape[0]) else _by_doubling)(self, how, values, reverse)


def _in_blocks(runs: Runs, how: str, values: jax.Array, reverse: bool) -> jax.Array:
    """Scans unrolled blocks of 8 rows, and then their totals."""
    step = -1 if reverse else 1
    return _scan_by_blocks(how, runs.keys[::step], values[::step])[::step]


def _by_doubling(runs: Runs, how: str, values: jax.Array, reverse: bool) -> jax.Array:
    """Takes in the rows 1, 2, 4 and so on before each, in a loop."""

    def double(partial: jax.Array, distance: jax.Array) -> tuple[jax.Array, None]:
        return _OPERATORS[how][0](runs.neighbour(how, partial, distance, reverse), partial), None

    steps = len(values).bit_length() if is_static(values.shape[0]) else 31
    return lax.scan(double, values, 1 << jnp.arange(steps, dtype=runs.order.dtype))[0]
