"""Any gather or scatter of JAX's, restated as index tuples that name the slots of a table."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from xlaops._choice.sites import Slots
from xlaops._core.arrays import widen
from xlaops._core.meshes import is_sharded
from xlaops._indexing import slots
from xlaops._indexing.add import ordered
from xlaops._jaxpr.obstacles import first_reason, obstacle

_MODES = {"CLIP": "clip", "FILL_OR_DROP": "drop", "PROMISE_IN_BOUNDS": "promise"}
_PARAMS = (
    *("dimension_numbers", "indices_are_sorted", "unique_indices", "mode", "out_sharding"),
    *("slice_sizes", "fill_value", "update_jaxpr", "update_consts"),
)


def _inverse(order: Sequence[int]) -> list[int]:
    return np.argsort(order).tolist()


def unreadable(eqn: JaxprEqn) -> str:
    """Says why a gather or scatter has no `Indexing`, if that is so."""
    return obstacle(eqn, _PARAMS) or first_reason(
        (eqn.params["mode"].name not in _MODES, f"the mode is {eqn.params['mode'].name}"),
        (len(eqn.params["dimension_numbers"]) != 5, "it has dimension numbers that xlaops does not know"),
        (not isinstance(eqn.invars[0].aval.dtype, np.dtype), f"the dtype is {eqn.invars[0].aval.dtype}"),
    )


@dataclasses.dataclass(frozen=True)
class Indexing:
    """How indices pair the elements of an operand with values: a gather's result, or a scatter's updates.

    Attributes:
        shape: The operand's.
        window: The size of what one index names, along each of the operand's dimensions.
        indexed: The dimension that each component of an index runs along.
        batched: Pairs of a dimension of the operand and one of the indices that run together.
        offsets: Pairs of a dimension of the operand and the one of the values that runs along its window.
        positions: The shape of the indices, without their last dimension.
        mode: What a bad index does. "drop": nothing, or reads a fill. "clip": moves inside. "promise": as
            "clip" when it reads, and as "drop" when it writes.
    """

    shape: tuple[int, ...]
    window: tuple[int, ...]
    indexed: tuple[int, ...]
    batched: tuple[tuple[int, int], ...]
    offsets: tuple[tuple[int, int], ...]
    positions: tuple[int, ...]
    mode: str

    @classmethod
    def of(cls, eqn: JaxprEqn) -> "Indexing":
        """Reads a gather or a scatter."""
        shape, indices = (atom.aval.shape for atom in eqn.invars[:2])
        values = (eqn.outvars[0] if eqn.primitive.name == "gather" else eqn.invars[2]).aval.shape
        offsets, collapsed, indexed, batched, batched_indices = eqn.params["dimension_numbers"]
        kept = [dim for dim in range(len(shape)) if dim not in (*collapsed, *batched)]
        along = dict(zip(kept, map(int, offsets), strict=True))
        return cls(
            shape,
            tuple(values[along[dim]] if dim in along else 1 for dim in range(len(shape))),
            tuple(map(int, indexed)),
            tuple(zip(map(int, batched), map(int, batched_indices), strict=True)),
            tuple(along.items()),
            indices[:-1],
            _MODES[eqn.params["mode"].name],
        )

    @property
    def row_dims(self) -> list[int]:
        """The operand's dimensions that every window covers whole."""
        return [d for d, _ in self.offsets if d not in self.indexed and self.window[d] == self.shape[d]]

    @property
    def slot_dims(self) -> list[int]:
        """The operand's other dimensions."""
        return [dim for dim in range(len(self.shape)) if dim not in self.row_dims]

    @property
    def _partial_dims(self) -> list[int]:
        return [dim for dim, _ in self.offsets if dim not in self.row_dims]

    @property
    def _values_order(self) -> list[int]:
        along = dict(self.offsets)
        outer = [dim for dim in range(len(self.positions) + len(along)) if dim not in along.values()]
        return outer + [along[dim] for dim in (*self._partial_dims, *self.row_dims)]

    @property
    def names_rows(self) -> bool:
        """Whether each index is one number that names a whole row."""
        return len(self.slot_dims) == len(self.indexed) == 1 and not self._partial_dims

    @property
    def in_order(self) -> bool:
        """Whether the operand is a table as it stands, with no transposition."""
        return self.slot_dims == list(range(len(self.slot_dims)))

    def site(self, eqn: JaxprEqn, how: str = "") -> Slots:
        """Describes the table and its index tuples."""
        table = tuple(self.shape[dim] for dim in (*self.slot_dims, *self.row_dims))
        index = (*self.positions, *(self.window[dim] for dim in self._partial_dims), len(self.slot_dims))
        avals = [atom.aval for atom in eqn.invars]
        return Slots(table, index, avals[0].dtype, is_sharded(*avals), how)

    def table(self, operand: jax.Array) -> jax.Array:
        """Puts the slots first."""
        return lax.transpose(operand, self.slot_dims + self.row_dims)

    def operand(self, table: jax.Array) -> jax.Array:
        """Undoes `table`."""
        return lax.transpose(table, _inverse(self.slot_dims + self.row_dims))

    def rows(self, values: jax.Array) -> jax.Array:
        """Lays the values out with a slot's worth for each index tuple."""
        return lax.transpose(values, self._values_order)

    def values(self, rows: jax.Array) -> jax.Array:
        """Undoes `rows`."""
        return lax.transpose(rows, _inverse(self._values_order))

    def index(self, indices: jax.Array) -> jax.Array:
        """Returns the index tuples that a write goes to. All of a window's are bad if any part of it is."""
        choices = [self.shape[dim] - self.window[dim] + 1 for dim in self.indexed]
        if self.mode == "clip":
            most = np.minimum(np.array(choices, np.uint64) - 1, np.iinfo(indices.dtype).max)
            indices = jnp.clip(indices, 0, lax.broadcast(most.astype(indices.dtype), self.positions))
        starts = slots.narrow(indices, self.shape)
        if self.names_rows:
            return starts
        shape = (*self.positions, *(self.window[dim] for dim in self._partial_dims))
        outer, batched = range(len(self.positions)), dict(self.batched)
        counted = batched | {dim: len(outer) + i for i, dim in enumerate(self._partial_dims)}

        def coordinate(dim: int) -> jax.Array:
            total = lax.full_like(starts, 0, shape=shape)
            if dim in self.indexed:
                total += lax.broadcast_in_dim(starts[..., self.indexed.index(dim)], shape, outer)
            return (
                total + lax.broadcasted_iota(starts.dtype, shape, counted[dim]) if dim in counted else total
            )

        fits = lax.broadcast_in_dim(slots.in_range(starts, choices), shape, outer)
        return slots.drop_unless(fits, jnp.stack([coordinate(dim) for dim in self.slot_dims], -1))

    def summed(self, indices: jax.Array, values: jax.Array) -> jax.Array:
        """Adds values into an operand of zeros, in order if determinism is on."""
        rows = widen(self.rows(values))
        table = self.table(lax.full_like(rows, 0, shape=self.shape))
        sums = ordered.sum_linear(*slots.fold(table, self.index(indices)), rows)
        return self.operand(sums.reshape(table.shape)).astype(values.dtype)
