"""Values that differ between replicas, and the ways to combine them."""

import enum
from typing import Any

import jax
import jax.numpy as jnp

from xlaops._core.arguments import as_choice, as_int
from xlaops._core.arrays import is_traced, require_kind, widen
from xlaops._core.errors import InvalidArgumentError
from xlaops._runtime.variables.context import VariableAggregation
from xlaops._runtime.variables.indexed_slices import IndexedSlices
from xlaops._runtime.variables.variable import Variable

AXIS = "replica"


class ReduceOp(enum.Enum):
    """How to combine the values of the replicas.

    Examples:
        >>> import xlaops
        >>> strategy = xlaops.distribute.get_strategy()
        >>> strategy.reduce(xlaops.distribute.ReduceOp.MEAN, strategy.broadcast([1.0, 3.0]), axis=0).tolist()
        2.0
    """

    SUM = "SUM"
    MEAN = "MEAN"


def as_reduction(value: Any) -> str:
    """Reads a `ReduceOp`, a `VariableAggregation` or the name of one."""
    name = value.name if isinstance(value, ReduceOp | VariableAggregation) else value
    return as_choice(name, "reduce_op", ("SUM", "MEAN", "ONLY_FIRST_REPLICA"))


def as_axis(axis: Any, rank: int) -> int:
    """Reads an axis of each replica's value."""
    axis = as_int(axis, "axis")
    if not -rank <= axis < rank:
        raise InvalidArgumentError(
            f"axis must be in [{-rank}, {rank}) for a value of rank {rank} on each replica, but got {axis}."
        )
    return axis % rank


@jax.tree_util.register_pytree_node_class
class PerReplica:
    """One array for each replica, held as a single array that is sharded along a new first axis.

    It comes from a strategy's `run`, `map` and datasets, and goes to `run`, `reduce`, `gather` and `unwrap`.
    It is a pytree, so it can enter and leave `jax.jit`.

    Examples:
        >>> import xlaops
        >>> squares = xlaops.distribute.MirroredStrategy().map([1, 2, 3], lambda x: x * x)
        >>> [x.tolist() for x in squares.values]
        [1, 4, 9]
    """

    def __init__(self, stacked: Any, count: int) -> None:
        self.stacked = stacked
        self.count = count  # Rows beyond it are padding.

    def tree_flatten(self) -> tuple[tuple[Any], int]:
        return (self.stacked,), self.count

    @classmethod
    def tree_unflatten(cls, count: int, children: Any) -> "PerReplica":
        return cls(children[0], count)

    @property
    def values(self) -> tuple[jax.Array, ...]:
        """The arrays of this process's replicas, each on its own device."""
        if is_traced(self.stacked):
            return tuple(self.stacked[i] for i in range(self.count))
        rows = {
            (shard.index[0].start or 0) + i: row
            for shard in self.stacked.addressable_shards
            for i, row in enumerate(shard.data)
        }
        return tuple(rows[i] for i in sorted(rows) if i < self.count)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        raise InvalidArgumentError(
            "A PerReplica holds one array for each replica. Use it inside run(), or combine it with the "
            "strategy's reduce() or gather()."
        )

    def __repr__(self) -> str:
        return f"PerReplica(count={self.count}, stacked={self.stacked!r})"


def is_whole(node: object) -> bool:
    """The `is_leaf` that looks into containers and `IndexedSlices`, but not into values."""
    return isinstance(node, PerReplica | Variable)


def is_reducible(node: object) -> bool:
    """The `is_leaf` that keeps `IndexedSlices` whole too."""
    return isinstance(node, PerReplica | Variable | IndexedSlices)


def finish(how: str, total: jax.Array, count: int, dtype: Any) -> jax.Array:
    """Turns a sum, taken in the accumulation dtype, into the result. A mean of integers is a float."""
    if how == "MEAN":
        total = total / count
    return total if jnp.issubdtype(dtype, jnp.integer) else total.astype(dtype)


def summable(x: jax.Array) -> jax.Array:
    """Returns `x` in the dtype that it is summed in."""
    require_kind(x.dtype, "A value to sum or average", ("integer", "float", "complex"))
    return widen(x)


def joined(stacked: jax.Array, axis: int) -> jax.Array:
    """Concatenates the rows of `stacked` along their own `axis`."""
    moved = jnp.moveaxis(stacked, 0, axis)
    shape = moved.shape
    return moved.reshape(*shape[:axis], shape[axis] * shape[axis + 1], *shape[axis + 2 :])


def combined_slices(how: str, stacked: IndexedSlices, count: int) -> IndexedSlices:
    """Combines slices whose leaves have one row for each replica, by keeping all the rows that count."""
    kept = 1 if how == "ONLY_FIRST_REPLICA" else count
    values, indices = (joined(x[:kept], 0) for x in jax.vmap(IndexedSlices._flat)(stacked))
    if how == "MEAN":
        values = finish(how, summable(values), count, values.dtype)
    return IndexedSlices.tree_unflatten(stacked.dense_shape, (values, indices))
