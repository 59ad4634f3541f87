"""What every strategy does, and the default one."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from xlaops._core.arrays import ArrayLike, PyTree, as_array, is_traced
from xlaops._core.errors import InvalidArgumentError
from xlaops._core.meshes import replicated
from xlaops._core.ops import op
from xlaops._core.settings import setting
from xlaops._runtime.devices.device import Device, find_device
from xlaops._runtime.distribute import reductions
from xlaops._runtime.distribute.datasets import DistributedDataset, stack_values
from xlaops._runtime.distribute.replica import ReplicaContext
from xlaops._runtime.distribute.values import PerReplica, ReduceOp, as_reduction, is_reducible, is_whole
from xlaops._runtime.variables.context import REPLICA, SCOPE, is_tracing
from xlaops._runtime.variables.variable import Variable


class Strategy:
    """Runs a function on replicas and combines their results. This base class, the default, has one replica.

    Examples:
        >>> import xlaops
        >>> strategy = xlaops.distribute.get_strategy()
        >>> strategy.reduce("sum", strategy.map(range(10), lambda x, y: x * y, 2)).tolist()
        90
    """

    _mirrored: Any = None  # The sharding that puts a copy on each replica's device.

    @property
    def _size(self) -> int:
        return 1 if self._mirrored is None else self._mirrored.mesh.size

    @property
    def num_replicas_in_sync(self) -> int:
        """The number of replicas; inside `run`, the number that take part in this step."""
        replica: Any = REPLICA.get()
        return replica.num_replicas_in_sync if replica and replica.strategy is self else self._size

    def _require_outside(self) -> None:
        if REPLICA.get() is not None:
            raise InvalidArgumentError(
                "This works on all replicas at once, so it cannot be called inside run(). There, use "
                "get_replica_context().all_reduce or all_gather."
            )
        if SCOPE.get() not in (None, self):
            raise InvalidArgumentError("The scope of another strategy is open. Leave it first.")
        if self._mirrored is not None and not jax.sharding.get_abstract_mesh().empty:
            raise InvalidArgumentError(
                "A strategy has a mesh of its own, so it cannot work inside jax.set_mesh or jax.shard_map."
            )

    @op
    def scope(self) -> contextlib.AbstractContextManager[None]:
        """Returns a block in which this is the current strategy, and new Variables are mirrored."""
        if SCOPE.get() is not self:
            self._require_outside()
        return setting(SCOPE, None if self._mirrored is None else self)

    def _run(self, fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        return fn(*args, **kwargs)

    def _map(self, fn: Callable[..., Any], values: Sequence[Any], args: Any, kwargs: Any) -> Any:
        return stack_values([fn(value, *args, **kwargs) for value in values], None)

    @op
    def run(
        self, fn: Callable[..., Any], args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> PyTree:
        """Calls `fn(*args, **kwargs)` on every replica, as one compiled program.

        Each replica gets its own part of a `PerReplica` argument and the whole of any other. As under
        `jax.jit`, arrays and numbers are traced, and `fn` is traced once for each set of shapes and other
        arguments.

        Returns:
            What `fn` returns, with a `PerReplica` for each array if there are several replicas.
        """
        self._require_outside()
        if not callable(fn) or not isinstance(args, tuple | list) or not isinstance(kwargs, Mapping | None):
            raise InvalidArgumentError(
                f"fn, args and kwargs must be a function, a tuple and a dict, but got {type(fn).__name__}, "
                f"{type(args).__name__} and {type(kwargs).__name__}. Write one argument as args=(x,)."
            )
        return self._run(fn, tuple(args), dict(kwargs or {}))

    @op
    def map(self, values: Iterable[Any], fn: Callable[..., Any], *args: Any, **kwargs: Any) -> PyTree:
        """Shares out the calls `fn(value, *args, **kwargs)`, and returns their results as a `PerReplica`."""
        self._require_outside()
        if not isinstance(values, Iterable) or not callable(fn):
            raise InvalidArgumentError(
                f"values must be iterable and fn a function, but got {type(values).__name__} and "
                f"{type(fn).__name__}."
            )
        return self._map(fn, list(values), args, kwargs)

    def _send(self, value: Any, destinations: Any) -> Any:
        if destinations is None:
            return value
        if isinstance(destinations, Variable | jax.Array):
            where = None if is_traced(destinations) else replicated(destinations.sharding)
        else:
            where = find_device(destinations)
        return value if where is None else jax.device_put(value, where)

    @op
    def reduce(
        self,
        reduce_op: ReduceOp | str,
        value: PyTree,
        axis: int | None = None,
        destinations: Device | str | Variable | None = None,
    ) -> PyTree:
        """Combines a tree of per-replica arrays or `IndexedSlices` into one of ordinary ones.

        Args:
            reduce_op: A `ReduceOp`, a `VariableAggregation` other than NONE, or the name of one in any case.
            value: A result of `run` or `map`.
            axis: An axis of each replica's array to reduce too, such as the batch.
            destinations: A Variable, array or device where the result goes; by default, every replica's
                device.
        """
        self._require_outside()
        one = functools.partial(
            reductions.reduce,
            how=as_reduction(reduce_op),
            axis=axis,
            replicas=self._size,
            sharding=self._mirrored,
        )
        return self._send(jax.tree.map(one, value, is_leaf=is_reducible), destinations)

    @op
    def gather(self, value: PyTree, axis: int) -> PyTree:
        """Concatenates each per-replica array of a tree along `axis`, in the order of the replicas."""
        self._require_outside()
        return jax.tree.map(
            lambda x: reductions.gather(x, axis, self._size, self._mirrored), value, is_leaf=is_whole
        )

    @op
    def broadcast(self, tensor: ArrayLike, destinations: Device | str | Variable | None = None) -> jax.Array:
        """Copies an array to every replica's device, or to `destinations` as in `reduce`."""
        self._require_outside()
        array = jnp.array(as_array(tensor, "tensor"))
        return (
            jax.device_put(array, self._mirrored) if destinations is None else self._send(array, destinations)
        )

    @op
    def update(self, var: Variable, fn: Callable[..., Any], *args: Any, **kwargs: Any) -> PyTree:
        """Calls `fn(var, *args, **kwargs)`, whose writes reach every copy, and returns its result."""
        self._require_outside()
        _require_variable(var)
        if any(isinstance(x, PerReplica) for x in jax.tree.leaves((args, kwargs), is_whole)):
            raise InvalidArgumentError(
                "An argument differs between the replicas, so the copies of var would diverge. Pass it "
                "through reduce() first."
            )
        return fn(var, *args, **kwargs)

    @op
    def read_var(self, var: Variable) -> jax.Array:
        """Returns the present value of a Variable."""
        _require_variable(var)
        return var.value()

    def _components(self, x: Any) -> tuple[Any, ...]:
        if isinstance(x, PerReplica):
            return x.values
        x = x.value() if isinstance(x, Variable) else x
        if not isinstance(x, jax.Array) or is_tracing() or self._size == 1:
            return (x,)
        if not x.sharding.is_equivalent_to(self._mirrored, x.ndim):
            return (x,)
        return tuple(shard.data for shard in x.addressable_shards)

    @op
    def unwrap(self, value: PyTree) -> tuple[PyTree, ...]:
        """Returns a tree's value on each replica of this process. What is not distributed appears once."""
        self._require_outside()
        leaves, structure = jax.tree.flatten(value, is_whole)
        parts = [self._components(x) for x in leaves]
        counts = [len(part) for x, part in zip(leaves, parts, strict=True) if isinstance(x, PerReplica)]
        count = min(counts) if counts else max(map(len, parts), default=1)
        return tuple(
            jax.tree.unflatten(structure, [part[i % len(part)] for part in parts]) for i in range(count)
        )

    experimental_local_results = unwrap

    @op
    def experimental_distribute_dataset(self, dataset: Iterable[Any]) -> DistributedDataset:
        """Splits each global batch over the replicas. Every process supplies the same batches."""
        if not isinstance(dataset, Iterable) and not hasattr(dataset, "__getitem__"):
            raise InvalidArgumentError(
                f"dataset must be an iterable of batches, but got {type(dataset).__name__}."
            )
        return DistributedDataset(dataset, self._mirrored)


def _require_variable(var: Any) -> None:
    if not isinstance(var, Variable):
        raise InvalidArgumentError(f"var must be an xlaops.Variable, but got {type(var).__name__}.")


_DEFAULT = Strategy()


def get_strategy() -> Strategy:
    """Returns the strategy whose scope or `run` encloses the call, or else the default one.

    Returns:
        A strategy.

    Examples:
        >>> import xlaops
        >>> xlaops.distribute.get_strategy().num_replicas_in_sync
        1
    """
    return SCOPE.get() or _DEFAULT


def get_replica_context() -> ReplicaContext | None:
    """Returns the replica inside `run`, None elsewhere in a scope, and a lone replica outside both.

    Returns:
        A `ReplicaContext`, or None.

    Examples:
        >>> import xlaops
        >>> xlaops.distribute.get_replica_context().replica_id_in_sync_group.tolist()
        0
    """
    replica = REPLICA.get()
    if isinstance(replica, ReplicaContext):
        return replica
    return ReplicaContext(_DEFAULT) if SCOPE.get() is None else None
