"""Edges that the host has sorted by receiver, so that reducing them takes gathers alone.

Each receiver reads its first few edges itself: the *head*. The rest are cut into blocks. The totals of the
blocks are reduced in the same way, level by level, so a receiver of a million edges costs no more for each
than any other. -1 marks padding in every array.
"""

import dataclasses
import functools
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from xlaops._graph.methods.lanes import fold
from xlaops._graph.route import OPERATORS, EdgeRows, Ends, Route, by_halving, masked, rows_at
from xlaops._xla.fusion import fence
from xlaops._xla.short_rows import vectorised

_BLOCK = 8
_LONGEST_HEAD = 32  # Each lane is a gather for XLA to compile.
_FEW_GROUPS = 512  # The rows of up to this many are read by one gather and stored, which compiles faster.
_STORED_ROW = 6  # Writing a block's total and reading it back costs about as much as this many empty lanes.


class Level(NamedTuple):
    """Groups of items, by their numbers.

    Attributes:
        head: The first items of each group, `[groups, lanes]`.
        blocks: The other items, `[blocks, _BLOCK]`.
        rest: For each group, its number among the groups that have blocks. Those form the next level, whose
            items are the blocks.
    """

    head: Any
    blocks: Any
    rest: Any


def _head_length(sizes: np.ndarray) -> int:
    """The length that costs the fewest reads and writes of a row."""
    size, groups = np.unique(sizes, return_counts=True)
    lanes = np.arange(1, _LONGEST_HEAD + 1)[:, None]
    blocks = -(np.minimum(lanes - size, 0) // _BLOCK)
    return int(np.argmin((lanes + blocks * (_BLOCK + _STORED_ROW) + (blocks > 0) * _STORED_ROW) @ groups)) + 1


def _upper_head_length(sizes: np.ndarray) -> int:
    """A few groups are padded to the longest, since every further level has kernels to compile."""
    is_last = len(sizes) <= _FEW_GROUPS and sizes.max() <= _LONGEST_HEAD
    return int(sizes.max()) if is_last else min(_head_length(sizes), _BLOCK)


def _runs(starts: np.ndarray, stops: np.ndarray, lanes: int) -> np.ndarray:
    items = starts.astype(np.int32)[:, None] + np.arange(lanes, dtype=np.int32)
    return np.where(items < stops[:, None], items, np.int32(-1))


def _padded(x: np.ndarray, length: int) -> np.ndarray:
    return np.pad(x, [(0, length - len(x))] + [(0, 0)] * (x.ndim - 1), constant_values=-1)


def _levels(sizes: np.ndarray, room: tuple[int, int] | None, lanes: int) -> list[Level]:
    """Lays out consecutive groups. The shapes follow from `room` alone: the most groups and items."""
    stops = np.cumsum(sizes)
    starts, counts = stops - sizes, -(np.minimum(lanes - sizes, 0) // _BLOCK)
    owners, long = np.repeat(np.arange(len(sizes)), counts), counts > 0
    within = np.arange(len(owners)) - (np.cumsum(counts) - counts)[owners]
    level = Level(
        _runs(starts, stops, lanes),
        _runs(starts[owners] + lanes + within * _BLOCK, stops[owners], _BLOCK),
        np.where(long, np.cumsum(long) - 1, -1).astype(np.int32),
    )
    if room is not None:
        groups, items = room
        most_long = min(groups, items // (lanes + 1))
        room = most_long, most_long and (items + most_long * max(_BLOCK - 1 - lanes, 0)) // _BLOCK
        level = Level(*map(_padded, level, (groups, room[1], groups)))
    if not len(level.blocks):
        return [level]
    return [level, *_levels(counts[long], room, _BLOCK if room else _upper_head_length(counts[long]))]


def _sorting_order(ids: np.ndarray) -> np.ndarray:
    """The positions of the ids that are not negative, in stable order. Sorting pairs beats `argsort`."""
    keys = np.sort(ids.astype(np.int64) << 32 | np.arange(len(ids)))
    return keys[np.searchsorted(keys, 0) :].astype(np.int32)


def _lane(x: jax.Array, lane: jax.Array) -> jax.Array:
    return lax.dynamic_index_in_dim(x, lane, 1, False, allow_negative_indices=False)


@functools.partial(jax.jit, static_argnums=0)
def _read(how: str, items: jax.Array, numbers: jax.Array) -> jax.Array:
    return masked(how, numbers >= 0, rows_at(items, numbers))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _above(how: str, by_lanes: bool, totals: jax.Array, level: Level, *upper: Level) -> jax.Array:
    """Reduces the totals of a level's blocks, by the levels above it."""
    items = fence(vectorised(totals))

    def total(groups: jax.Array) -> jax.Array:
        if by_lanes and len(groups) > _FEW_GROUPS:
            return fold(how, [_read(how, items, lane) for lane in jnp.unstack(groups, axis=1)])
        return by_halving(how, _read(how, items, groups))

    result = total(level.head)
    if upper:
        rest = _above(how, by_lanes, total(level.blocks), *upper)
        result = OPERATORS[how](result, _read(how, rest, level.rest))
    return fence(result)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Prepared:
    """The `Layout` of edges that are known on the host.

    Attributes:
        levels: The items of the first are edge numbers.
        senders: The senders of the edges in the first level's head and blocks, or None to use their numbers.
        degrees: The number of edges of each receiver.
    """

    name: ClassVar[str] = "prepared"

    levels: list[Level]
    senders: tuple[Any, Any] | None
    degrees: Any

    @classmethod
    def of(cls, senders: np.ndarray, receivers: np.ndarray, size: int, most: int | None) -> "Prepared":
        """Prepares edges for `size` receivers. Graphs of up to `most` edges share their shapes."""
        order = _sorting_order(receivers)
        degrees = np.bincount(receivers[order], minlength=size)
        lanes = (
            _head_length(degrees) if most is None else min(max(-(-most // max(size, 1)), 1), _LONGEST_HEAD)
        )
        first, *upper = _levels(degrees, None if most is None else (size, most), lanes)
        edges, sent = (
            [np.append(x, np.int32(-1))[items] for items in first[:2]] for x in (order, senders[order])
        )
        return cls(
            [Level(edges[0], edges[1], first.rest), *upper], (sent[0], sent[1]), degrees.astype(np.int32)
        )

    @property
    def most_edges(self) -> int:
        """The most edges that one receiver can have, as far as the shapes tell."""
        return sum(level.head.shape[1] * _BLOCK**depth for depth, level in enumerate(self.levels))

    def _of_edges(self, route: Route, how: str, rows_of: EdgeRows, part: int) -> list[jax.Array]:
        """The messages in each lane of the first level's head (0) or blocks (1)."""
        edges = self.levels[0][part]
        senders = edges if self.senders is None else self.senders[part]
        # XLA would store the gathers that a sum and a maximum of one table share.
        senders = lax.optimization_barrier((senders, [*OPERATORS].index(how)))[0]
        picked: dict[int, jax.Array] = {id(route.receivers): route.receivers}

        def noting(x: jax.Array) -> jax.Array:
            return rows_at(picked.setdefault(id(x), x), edges[:, 0])

        jax.eval_shape(lambda: rows_of(Ends(senders[:, 0], edges[:, 0], noting)))
        laid_out = {key: fence(rows_at(x, edges)) for key, x in picked.items()}

        @jax.jit  # All the lanes share one trace.
        def term(lane: jax.Array) -> jax.Array:
            def pick(x: jax.Array) -> jax.Array:
                return _lane(laid_out[id(x)], lane)

            own = _lane(senders, lane)
            return masked(how, own >= 0, rows_of(Ends(own, pick(route.receivers), pick)))

        return [term(np.int32(lane)) for lane in range(edges.shape[1])]

    def _all_lanes(self, route: Route, how: str, rows_of: EdgeRows, part: int) -> list[jax.Array]:
        """As `_of_edges`, read by one gather and reduced at once."""
        edges = self.levels[0][part]
        senders = (edges if self.senders is None else self.senders[part]).ravel()

        def pick(x: jax.Array) -> jax.Array:
            return rows_at(x, edges.ravel())

        rows = fence(masked(how, senders >= 0, rows_of(Ends(senders, pick(route.receivers), pick))))
        return [by_halving(how, rows.reshape(*edges.shape, *rows.shape[1:]))]

    def reduce(self, route: Route, how: str, rows_of: EdgeRows, by_lanes: bool) -> jax.Array:
        """Reduces each receiver's messages. Unless it goes `by_lanes`, it stores them first."""
        of_edges = self._of_edges if by_lanes else self._all_lanes
        first, *upper = self.levels
        terms = of_edges(route, how, rows_of, 0)
        if upper:
            rest = _above(how, by_lanes, fold(how, of_edges(route, how, rows_of, 1)), *upper)
            terms.append(_read(how, rest, first.rest))
        return fence(vectorised(fold(how, terms)))
