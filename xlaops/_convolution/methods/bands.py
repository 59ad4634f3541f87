"""Turning a *block* of neighbouring outputs into the channels of one output.

The filter then holds a shifted copy of itself for each output of the block, with zeros around it. That gives
a thin convolution enough channels for a matrix product, and rids a transposed one of its spacing.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from xlaops._convolution.methods.cells import rows_at, stored
from xlaops._convolution.methods.positions import counting, digits
from xlaops._convolution.plan import OUTPUT, Plan
from xlaops._windows.geometry import Axis
from xlaops._xla.fusion import fence


class Band(NamedTuple):
    """An axis with `length` outputs in each of `windows`. The first `skipped` lie before the real ones.

    `taps[j, r]` is the tap by which output `r` of a block reads cell `j` of its window, or -1.
    """

    windows: Axis
    length: int
    skipped: int
    taps: np.ndarray


def _starting(axis: Axis, length: int, skipped: int) -> Band:
    at = np.add.outer(np.arange(axis.taps) * axis.dilation, (np.arange(length) - skipped) * axis.stride)
    cells, between = np.divmod(at - axis.before, axis.spacing)
    tap, output = np.nonzero(between == 0)
    cells = cells[tap, output]
    first = int(cells.min()) if cells.size else 0
    dilation = int(np.gcd.reduce(cells - first)) or 1
    taps = np.full((int(cells.max(initial=first) - first) // dilation + 1, length), -1, np.int32)
    taps[(cells - first) // dilation, output] = tap
    out, stride = -(-(axis.out + skipped) // length), length * axis.stride // axis.spacing
    return Band(Axis(axis.dim, axis.size, out, len(taps), stride, dilation, -first), length, skipped, taps)


@functools.lru_cache(maxsize=256)
def band(axis: Axis, length: int) -> Band:
    """Starts the blocks where their outputs read the fewest cells, which only a spacing can change."""
    options = (_starting(axis, length, skipped) for skipped in range(min(length, axis.spacing)))
    return min(options, key=lambda band: len(band.taps))


def filters(plan: Plan, groups: int, bands: Sequence[Band], order: Sequence[int], w: jax.Array) -> jax.Array:
    """Returns the dense filter of each bundle of `groups`, with its window's cells in an order of axes."""
    rank, width = len(bands), groups * plan.outs
    same = all(np.array_equal(b.taps, np.arange(n)[:, None]) for b, n in zip(bands, w.shape, strict=False))
    if same and plan.groups == 1 and list(order) == sorted(order):
        return w[None]
    cells, lengths = (len(bands[i].taps) for i in order), (b.length for b in bands)
    shape = (plan.groups // groups, *cells, groups, plan.ins, *lengths)
    bundle, *at = counting(shape)
    taps = [
        np.expand_dims(b.taps, tuple(set(range(len(shape))) - {1 + order.index(i), rank + 3 + i}))
        for i, b in enumerate(bands)
    ]
    own_group = at[rank][..., None] == np.arange(width, dtype=np.int32) // plan.outs
    return stored(*rows_at(w.reshape(*w.shape[:-1], -1, width), *taps, at[rank + 1], bundle), own_group)


def outputs(plan: Plan, bands: Sequence[Band], y: jax.Array) -> jax.Array:
    """Moves the outputs from `[bundles, batch, *windows, channels]` to their places."""
    shape = plan.shape(OUTPUT)
    moved = bands if len(y) > 1 else bands[:-1]  # In one bundle, the last axis is in order already.
    if len(y) > 1 or any(b.length > 1 for b in moved):
        rank = len(moved)
        sample, *at, bundle = counting((*shape[: rank + 1], *y.shape[rank + 2 : -1], len(y)))
        pairs = [digits(output + b.skipped, (0, b.length)) for output, b in zip(at, moved, strict=False)]
        blocks, places = ([pair[i] for pair in pairs] for i in range(2))
        y = y.reshape(*y.shape[:-1], *(b.length for b in moved), -1)
        y = stored(*rows_at(y, bundle, sample, *blocks, *at[rank:], *places))
    y = y.reshape(*shape[:-2], -1)
    length, first = shape[-2] * shape[-1], bands[-1].skipped * shape[-1]
    return (y if length == y.shape[-1] else fence(y[..., first : first + length])).reshape(shape)
