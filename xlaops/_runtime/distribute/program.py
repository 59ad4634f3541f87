"""A replica function as one compiled program over all the devices."""

import functools
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from xlaops._core.arrays import as_array
from xlaops._core.errors import InvalidArgumentError
from xlaops._core.limits import is_empty
from xlaops._core.placement import CURRENT_DEVICE
from xlaops._core.settings import setting
from xlaops._core.trees import split
from xlaops._runtime.distribute.replica import MeshReplica, TracePoint
from xlaops._runtime.distribute.values import AXIS, PerReplica, is_whole
from xlaops._runtime.functions.compiled import WeakCache
from xlaops._runtime.functions.fingerprint import Fingerprint
from xlaops._runtime.functions.program import Program
from xlaops._runtime.variables import training
from xlaops._runtime.variables.cell import Cell
from xlaops._runtime.variables.context import is_tracing
from xlaops._runtime.variables.variable import Variable


def _is_data(x: Any) -> bool:
    if isinstance(x, PerReplica | jax.Array | np.ndarray | np.number):
        return True
    if isinstance(x, Variable | bool):
        return False
    return type(x) in (int, float, complex) or (hasattr(x, "__array__") and not isinstance(x, numbers.Number))


def _as_data(x: Any) -> Any:
    return (
        x
        if isinstance(x, PerReplica | jax.Array) or type(x) in (int, float, complex)
        else as_array(x, "An argument")
    )


class ReplicaProgram:
    """`fn` on every replica, for one structure of arguments. It keeps neither `fn` nor static arguments."""

    def __init__(self, mapping: bool) -> None:
        self._mapping, self._program = mapping, Program("run_replicas")

    def _trace(self, strategy: Any, call: Callable[[Sequence[Any]], Any], *data: Any) -> Any:
        mesh = strategy._mirrored.mesh
        splits = [isinstance(x, PerReplica) for x in data]
        count = next((x.count for x in data if isinstance(x, PerReplica)), mesh.size)
        outside = TracePoint()
        written: list[Cell] = []

        arrays = [x.stacked if is_split else x for x, is_split in zip(data, splits, strict=True)]

        def own_block(block: Any, x: Any, is_split: bool) -> Any:
            if block is not None:
                return block
            return jnp.zeros((len(x) // mesh.size, *x.shape[1:]) if is_split else x.shape, x.dtype)

        def body(*given: Any) -> Any:
            blocks = list(map(own_block, given, arrays, splits))

            def one(rows: Any) -> Any:
                return call([block if row is None else row for row, block in zip(rows, blocks, strict=True)])

            replica = MeshReplica(strategy, mesh.size if self._mapping else count, outside, self._mapping)
            own = [block if is_split else None for block, is_split in zip(blocks, splits, strict=True)]
            with replica.entered():
                if self._mapping:
                    results = lax.map(one, own)
                else:
                    results = jax.tree.map(lambda x: x[None], one(jax.tree.map(lambda x: x[0], own)))
            written.extend(replica.written)
            return results, [copy.ref()[...] for copy in replica.written.values()]

        mapped = jax.shard_map(
            body,
            mesh=mesh,
            in_specs=tuple(jax.P(AXIS) if is_split else jax.P() for is_split in splits),
            out_specs=(jax.P(AXIS), jax.P()),
            check_vma=False,  # Or the gradient of what the replicas share would arrive already summed.
        )
        # An empty argument can crash JAX 0.11's compiler.
        results, values = mapped(*(None if is_empty(np.shape(x)) else x for x in arrays))
        for cell, value in zip(written, values, strict=True):
            cell.ref()[...] = lax.stop_gradient(value)
        lone = mesh.size == 1 and not self._mapping
        return jax.tree.map(lambda x: x[0] if lone else PerReplica(x, count), results)

    def __call__(self, strategy: Any, call: Callable[[Sequence[Any]], Any], *data: Any) -> Any:
        return self._program.run(functools.partial(self._trace, strategy, call), *data)


def _check_split(data: Sequence[Any], replicas: int) -> None:
    parts = [x for x in data if isinstance(x, PerReplica)]
    if any(len(x.stacked) != replicas or x.count != parts[0].count for x in parts):
        raise InvalidArgumentError(
            f"The PerReplica arguments must come from the same step of a strategy with {replicas} replicas, "
            f"but hold {[x.count for x in parts]} values. Reduce or gather those that come from elsewhere."
        )


class Programs:
    """A strategy's compiled functions."""

    def __init__(self, strategy: Any) -> None:
        self._strategy = strategy
        self._steps: WeakCache[ReplicaProgram] = WeakCache()

    def _on_mesh(self, x: Any) -> Any:
        mirrored = self._strategy._mirrored
        elsewhere = (
            isinstance(x, jax.Array) and not is_tracing() and x.sharding.device_set != mirrored.device_set
        )
        return jax.device_put(x, mirrored) if elsewhere else x

    def run(self, fn: Callable[..., Any], args: Any, kwargs: Any, *, mapping: bool = False) -> Any:
        """Runs `fn` once on each replica or, if `mapping`, on each row of its `PerReplica` arguments."""
        static, given = split((args, kwargs), _is_data, is_whole)
        data = [self._on_mesh(_as_data(x)) for x in given]
        if not mapping:
            _check_split(data, self._strategy._mirrored.mesh.size)

        def call(data: Sequence[Any]) -> Any:
            args, kwargs = static.join(data)
            return jax.tree.map(jnp.asarray, training.read(fn(*args, **kwargs)))

        parts, fn_structure = jax.tree.flatten(fn, is_leaf=is_whole)
        signature = tuple((np.shape(x), getattr(x, "dtype", None)) for x in jax.tree.leaves(data))
        key = signature, fn_structure, static.structure, mapping
        step = self._steps.get(Fingerprint([parts, static.leaves]), key, lambda: ReplicaProgram(mapping))
        with setting(CURRENT_DEVICE, None), jax.disable_jit(False):  # An eager shard_map has no refs.
            return step(self._strategy, call, *data)
