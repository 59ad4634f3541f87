"""Splitting global batches, and lists of values, over the replicas."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from xlaops._core.arrays import Array, as_array, kind_of, strings_under_jit
from xlaops._core.errors import InvalidArgumentError
from xlaops._core.limits import show
from xlaops._runtime.distribute.values import AXIS, PerReplica, is_whole
from xlaops._runtime.variables.context import is_tracing


def _as_numbers(x: Any, argument: str) -> Array:
    array = as_array(x, argument)
    if kind_of(array.dtype) == "string":
        raise strings_under_jit()
    return array


def _spread(rows: Array, mirrored: Any) -> PerReplica:
    """Shards rows over the replicas. The first is repeated as padding, which is as safe to compute on."""
    count = len(rows)
    if mirrored is None:
        return PerReplica(jnp.asarray(rows), count)
    order = np.concatenate([np.arange(count), np.zeros(-count % mirrored.mesh.size, int)])
    sharding = jax.NamedSharding(mirrored.mesh, jax.P(AXIS))
    if isinstance(rows, np.ndarray) and not is_tracing():
        shape = (len(order), *rows.shape[1:])

        def block(at: Any) -> Any:
            return rows[order[at[0]]]

        return PerReplica(jax.make_array_from_callback(shape, sharding, block), count)
    return PerReplica(jax.device_put(rows if len(order) == count else rows[order], sharding), count)


def stack_values(values: Sequence[Any], mirrored: Any) -> Any:
    """Turns equally shaped trees into one tree of `PerReplica` leaves."""

    def stacked(*items: Any) -> PerReplica:
        arrays = [_as_numbers(item, "values") for item in items]
        kinds = {f"{x.dtype}{show(x.shape)}" for x in arrays}
        if len(kinds) > 1:
            raise InvalidArgumentError(
                f"values must agree in shape and dtype, since one program handles them all, but they are "
                f"{', '.join(sorted(kinds))}. Pad or convert them."
            )
        on_host = all(isinstance(x, np.ndarray) for x in arrays)
        return _spread(np.stack(arrays) if on_host else jnp.stack(arrays), mirrored)

    if len({jax.tree.structure(value, is_whole) for value in values}) != 1:
        raise InvalidArgumentError(
            "values must hold at least one value, and all must have the same structure."
        )
    return jax.tree.map(stacked, *values, is_leaf=is_whole)


def _is_array_like(node: Any) -> bool:
    """A list of numbers is an array; a list of arrays is a container."""
    while isinstance(node, list) and node and isinstance(node[0], list):
        node = node[0]
    return is_whole(node) or (isinstance(node, list) and all(np.isscalar(x) for x in node))


class DistributedDataset:
    """Global batches, each split evenly over the replicas. It can be iterated as often as its source can.

    All replicas run one program, so their shares must have one size. A batch that does not divide by their
    number goes to the largest number of them that it does divide by, and the others sit that step out. No
    example is dropped, and no padding reaches a result.
    """

    def __init__(self, batches: Iterable[Any], mirrored: Any) -> None:
        self._batches, self._mirrored = batches, mirrored

    def __iter__(self) -> Iterator[Any]:
        return map(self._split, self._batches)

    def _split(self, batch: Any) -> Any:
        batch = jax.tree.map(lambda x: _as_numbers(x, "A batch"), batch, is_leaf=_is_array_like)
        shapes = [x.shape for x in jax.tree.leaves(batch)]
        if len({shape[:1] for shape in shapes}) != 1 or not shapes[0]:
            raise InvalidArgumentError(
                "The arrays of a batch must share their first dimension, but have shapes "
                f"{', '.join(map(show, shapes))}. Batch the dataset before distributing it.",
                "experimental_distribute_dataset",
            )
        if self._mirrored is None or self._mirrored.mesh.size == 1:
            return jax.tree.map(lambda x: jax.device_put(x.copy(), self._mirrored), batch)
        size = shapes[0][0]
        count = max(n for n in range(1, self._mirrored.mesh.size + 1) if size % n == 0)
        return jax.tree.map(
            lambda x: _spread(x.reshape(count, size // count, *x.shape[1:]), self._mirrored), batch
        )
