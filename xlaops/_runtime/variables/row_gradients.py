"""The gradient of a table that is read by rows, for `sparse.value_and_grad` and `state.value_and_grad`.

A cotangent must have the shape of its table. So each read of rows gets a gradient of its own, and these are
joined here into an `IndexedSlices`.
"""

import collections
import functools
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from xlaops._core.meshes import varying_axes, whole_beside
from xlaops._indexing import slots
from xlaops._runtime.variables.indexed_slices import IndexedSlices


def _of_all_shards(table: jax.Array, x: jax.Array) -> jax.Array:
    """Devices that share a table in `shard_map` pool the rows, or the ids, that they have read."""
    axes = varying_axes(x := whole_beside(table, x), but=varying_axes(table))
    return lax.all_gather(x, axes, tiled=True, to="invarying") if axes else x


@functools.partial(jax.jit, inline=True)
def _joined(table: jax.Array, reads: Any) -> tuple[jax.Array, jax.Array]:
    parts = ([_of_all_shards(table, x) for x in part] for part in zip(*reads, strict=True))
    ids, rows = map(jnp.concatenate, parts)
    return lax.select(slots.like(ids >= 0, rows), rows, jnp.zeros_like(rows)), ids


class RowGradients:
    """The ids and the gradient of each read, by table.

    Attributes:
        whole: For each table that is also used in another way, what does so.
    """

    def __init__(self) -> None:
        self.whole: dict[Hashable, str] = {}
        self._reads: dict[Hashable, list[tuple[jax.Array, jax.Array]]] = collections.defaultdict(list)

    def __contains__(self, table: Hashable) -> bool:
        return table in self._reads

    def add(self, table: Hashable, ids: jax.Array, gradient: jax.Array) -> None:
        """Takes the gradient of the rows at `ids`. A negative id is padding."""
        self._reads[table].append((ids.ravel(), gradient.reshape(ids.size, *gradient.shape[ids.ndim :])))

    def counted(self, table: Hashable, handle: jax.Array, ids: jax.Array, rows: jax.Array) -> jax.Array:
        """Returns `rows`, whose gradient is added when a backward pass towards `handle` reaches them.

        This serves a function that cannot be traced first, as it may branch on values or check known ids.
        The backward pass must run in the trace that asked for the gradient.
        """

        def backward(ids: jax.Array, gradient: jax.Array) -> tuple[Any, ...]:
            self.add(table, ids, gradient)
            return gradient, None, None

        tap = jax.custom_vjp(lambda rows, handle, ids: rows)
        tap.defvjp(lambda rows, handle, ids: (rows, ids), backward)
        return tap(rows, handle, ids)

    def joined(self, table: Hashable, like: jax.Array) -> IndexedSlices:
        """Returns the gradient of all the reads of a table, which has the type of `like`."""
        reads = self._reads.get(table) or [(jnp.zeros(0, np.int32), like[:0])]
        rows, ids = _joined(like, reads)
        return IndexedSlices(rows, ids, like.shape)
