"""The view from inside `run`: a replica's id, its collectives, and its copies of the Variables."""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import set_current_trace, take_current_trace

from xlaops._core.arrays import PyTree, as_array, kind_of
from xlaops._core.errors import InvalidArgumentError, UnimplementedError
from xlaops._core.ops import op
from xlaops._core.settings import setting
from xlaops._runtime.distribute import values as v
from xlaops._runtime.distribute.values import ReduceOp
from xlaops._runtime.variables.buffers import new_ref
from xlaops._runtime.variables.cell import Cell, StringCell
from xlaops._runtime.variables.context import REDIRECTION, REPLICA, SCOPE
from xlaops._runtime.variables.indexed_slices import IndexedSlices


class ReplicaContext:
    """What `get_replica_context` returns. This base class is the lone replica of the default strategy.

    Attributes:
        strategy: The strategy that runs the replica.
        num_replicas_in_sync: How many replicas take part in this step.

    Examples:
        >>> import xlaops
        >>> strategy = xlaops.distribute.MirroredStrategy(["CPU:0"])
        >>> def step():
        ...     context = xlaops.distribute.get_replica_context()
        ...     return context.all_reduce("sum", context.replica_id_in_sync_group + 5)
        >>> strategy.run(step).tolist()
        5
    """

    def __init__(self, strategy: Any, count: int = 1) -> None:
        self.strategy = strategy
        self.num_replicas_in_sync = count

    @property
    def replica_id_in_sync_group(self) -> jax.Array:
        """This replica's number. It is an array, since all replicas run one program."""
        return jnp.zeros((), np.int32)

    def _sum(self, x: jax.Array, count: int) -> jax.Array:
        """Adds the values of the first `count` replicas."""
        return x

    def _stack(self, x: jax.Array) -> jax.Array:
        """Returns the value of each replica in this step."""
        return x[None]

    def _reduce(self, how: str, x: Any) -> Any:
        if isinstance(x, IndexedSlices):
            stacked = IndexedSlices.tree_unflatten(x.dense_shape, [*map(self._stack, x._flat())])
            return v.combined_slices(how, stacked, self.num_replicas_in_sync)
        x = jnp.asarray(as_array(x, "value"))
        if how == "ONLY_FIRST_REPLICA":
            return self._sum(x.astype(np.int8) if x.dtype == bool else x, 1).astype(x.dtype)
        count = self.num_replicas_in_sync
        return v.finish(how, self._sum(v.summable(x), count), count, x.dtype)

    @op
    def all_reduce(self, reduce_op: ReduceOp | str, value: PyTree) -> PyTree:
        """Combines a tree of arrays or `IndexedSlices` across the replicas, and gives each the result."""
        how = v.as_reduction(reduce_op)
        return jax.tree.map(lambda x: self._reduce(how, x), value, is_leaf=v.is_reducible)

    @op
    def all_gather(self, value: PyTree, axis: int) -> PyTree:
        """Concatenates each array of a tree along `axis`, in the order of the replicas, for all of them."""

        def gathered(x: Any) -> jax.Array:
            x = jnp.asarray(as_array(x, "value"))
            return v.joined(self._stack(x), v.as_axis(axis, x.ndim))

        return jax.tree.map(gathered, value, is_leaf=v.is_whole)


class TracePoint:
    """A point in a trace, to which code that is traced deeper down can add operations."""

    def __init__(self) -> None:
        with take_current_trace() as trace:
            self._trace = trace
        self._mesh = jax.sharding.get_abstract_mesh()

    @contextlib.contextmanager
    def resumed(self) -> Iterator[None]:
        """Sends operations to this level for a block."""
        with set_current_trace(self._trace), jax.sharding.use_abstract_mesh(self._mesh):
            yield


class MeshReplica(ReplicaContext):
    """A replica while the body of its `shard_map` is traced.

    `shard_map` cannot close over a ref. So the first use of a Variable reads it in the enclosing program and
    makes a ref of that value at the top of the body. Every write is combined across the replicas before it is
    applied, which keeps those copies equal; the program stores the written ones when the body ends.
    """

    def __init__(self, strategy: Any, count: int, outside: TracePoint, mapping: bool) -> None:
        super().__init__(strategy, count)
        self._outside, self._body = outside, TracePoint()
        self._mapping = mapping
        self.copies: dict[Cell, Cell] = {}
        self.written: dict[Cell, Cell] = {}

    @property
    def replica_id_in_sync_group(self) -> jax.Array:
        return jnp.where(self._takes_part(), lax.axis_index(v.AXIS), 0)

    def _takes_part(self) -> jax.Array:
        """An idle replica repeats replica 0, id and all, so it computes nothing that 0 would not."""
        return lax.axis_index(v.AXIS) < self.num_replicas_in_sync

    def _unless_idle(self, x: jax.Array) -> jax.Array:
        """Returns the result of a collective. An idle replica sends no gradient back into it."""
        if self.num_replicas_in_sync == lax.axis_size(v.AXIS):
            return x
        return jnp.where(self._takes_part(), x, lax.stop_gradient(x))

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        """Makes this the current replica for a block, in which every jitted function is traced afresh."""
        with setting(REPLICA, self), setting(SCOPE, self.strategy), REDIRECTION(object()):
            yield

    def _require_lockstep(self) -> None:
        if self._mapping:
            raise UnimplementedError(
                "The function given to map() handles each value on its own, so it cannot write to a "
                "Variable or use a collective. Reduce its results, or use run()."
            )

    def _sum(self, x: jax.Array, count: int) -> jax.Array:
        self._require_lockstep()
        if count < lax.axis_size(v.AXIS):
            x = jnp.where(lax.axis_index(v.AXIS) < count, x, jnp.zeros_like(x))
        return self._unless_idle(lax.psum(x, v.AXIS))

    def _stack(self, x: jax.Array) -> jax.Array:
        self._require_lockstep()
        return self._unless_idle(lax.all_gather(x, v.AXIS)[: self.num_replicas_in_sync])

    def local(self, cell: Cell) -> Cell:
        """Returns this replica's copy of a Variable's storage."""
        if isinstance(cell, StringCell) or v.AXIS in cell.axes:
            return cell
        if cell not in self.copies:
            if cell.persistent and not cell.sharding.is_equivalent_to(
                self.strategy._mirrored, len(cell.shape)
            ):
                raise InvalidArgumentError(
                    f"{cell.traits.name!r} is not mirrored on this strategy's devices: it has "
                    f"{cell.sharding}. "
                    "Create it inside `with strategy.scope():`, or pass its value() to run()."
                )
            ref = cell.ref()
            with self._outside.resumed():
                value = ref[...]
            with self._body.resumed():
                self.copies[cell] = Cell(cell.traits, new_ref(lax.stop_gradient(value)))
        return self.copies[cell]

    def lend(self, cell: Cell) -> Cell:
        """Returns the copy for an inner jit to take as an argument, through which it may write."""
        copy = self.local(cell)
        if copy is not cell:
            self.written[cell] = copy
        return copy

    def combine(self, cell: Cell, mode: str, value: Any, indices: Any = None) -> tuple[Any, Any]:
        """Returns the value and the indices that every replica must write."""
        self._require_lockstep()
        if isinstance(self.lend(cell), StringCell) or not self.strategy._aggregates:
            return value, indices
        how = _aggregation(cell, mode, scatter=indices is not None)
        if indices is None:
            return self._reduce(how, lax.stop_gradient(value)), None
        if how == "ONLY_FIRST_REPLICA":
            return self._reduce(how, lax.stop_gradient(value)), self._reduce(how, indices)
        value = self._stack(lax.stop_gradient(value))
        if how == "MEAN":
            value = v.finish(how, v.summable(value), self.num_replicas_in_sync, value.dtype)
        return value, self._stack(jnp.asarray(indices))


def _aggregation(cell: Cell, mode: str, scatter: bool) -> str:
    name, how = cell.traits.name, cell.traits.aggregation.name
    if how == "NONE":
        raise InvalidArgumentError(
            f"{name!r} has aggregation NONE, so the writes of several replicas have no meaning. Create it "
            "with aggregation SUM, MEAN or ONLY_FIRST_REPLICA, or return the value from run() and write it "
            "outside."
        )
    if how == "MEAN" and kind_of(cell.dtype) not in ("float", "complex"):
        raise InvalidArgumentError(
            f"{name!r} has dtype {cell.dtype}, which cannot hold a MEAN. Use SUM or ONLY_FIRST_REPLICA."
        )
    defined = {"SUM": ("add", "sub", "mul", "div"), "MEAN": ("add", "sub")}
    if scatter and how in defined and mode not in defined[how]:
        raise UnimplementedError(
            f"The {how} of scatters that {mode} different rows is not defined. Give {name!r} aggregation "
            "ONLY_FIRST_REPLICA; to apply the rows of every replica, all_gather the indices and updates "
            "first."
        )
    return how
