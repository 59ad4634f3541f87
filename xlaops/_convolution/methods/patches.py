"""A filter's gradient as one matrix product of the input's patches and the output's.

Whole patches of the input would be many times its size, and the product would have few columns. So each axis
shares its taps between the two sides: a tap is a shift of the input plus a shift of the output. With few
channels, the last axis may instead take blocks of neighbouring outputs, and sum their product's diagonals.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np

from xlaops._convolution.methods import costs, pieces
from xlaops._convolution.methods.cells import stored, taken, unfolded
from xlaops._convolution.methods.grid import Appetite, cut_axis
from xlaops._convolution.methods.guards import guarded_filter
from xlaops._convolution.methods.positions import counting
from xlaops._convolution.methods.products import depth_of, is_narrow, summed_products
from xlaops._convolution.plan import FILTER, Plan
from xlaops._windows.geometry import Axis

_BLOCKS = (2, 4, 8, 16, 32)


class Share(NamedTuple):
    """How an axis is shared: the input takes `near` taps and the output the rest, or it has a `block`."""

    near: int
    block: int = 1

    def sides(self, axis: Axis) -> tuple[Axis, Axis]:
        """Returns the windows over the input and over the output. There are equally many."""
        if self.block > 1:
            count, step = -(-axis.out // self.block), math.gcd(axis.stride, axis.dilation)
            cells = ((self.block - 1) * axis.stride + axis.extent - 1) // step + 1
            inner = axis._replace(out=count, taps=cells, stride=self.block * axis.stride, dilation=step)
            return inner, Axis(axis.dim, axis.out, count, self.block, self.block)
        far = -(-axis.taps // self.near)
        shift = self.near * axis.dilation // axis.stride if far > 1 else 1
        reach = (far - 1) * shift
        # Windows that read only padding are left out.
        first = max(-(((self.near - 1) * axis.dilation - axis.before) // axis.stride), 0)
        count = max(min(axis.out + reach, (axis.size - 1 + axis.before) // axis.stride + 1) - first, 1)
        inner = axis._replace(out=count, taps=self.near, before=axis.before - first * axis.stride)
        return inner, Axis(axis.dim, axis.out, count, far, 1, shift, reach - first)

    def cells(self, axis: Axis, tap: jax.Array, output: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns the cells of the two sides whose product is a tap's, for one output of a block."""
        inner, outer = self.sides(axis)
        if self.block > 1:
            return (output * axis.stride + tap * axis.dilation) // inner.dilation, output
        return tap % self.near, outer.taps - 1 - tap // self.near


def _shares(plan: Plan, axis: Axis) -> Iterator[Share]:
    yield Share(axis.taps)
    nears = sorted({axis.stride * n for n in (1, 2, 3, 4, 8, 16, 32)} | {1})
    yield from (Share(n) for n in nears if n < axis.taps and n * axis.dilation % axis.stride == 0)
    if axis.dim == len(plan.axes) and plan.outs < 64:
        yield from (Share(axis.taps, block) for block in _BLOCKS if block <= axis.out)


def _width(axes: Sequence[Axis], channels: int) -> int:
    return channels * math.prod(axis.taps for axis in axes)


class Spelling(NamedTuple):
    """The groups in a bundle, and the share of each axis."""

    groups: int
    shares: tuple[Share, ...]

    def sides(self, plan: Plan) -> list[tuple[Sequence[Axis], int]]:
        """Returns the windows and the channels of a bundle's input and of its output."""
        inner, outer = zip(*map(Share.sides, self.shares, plan.axes), strict=True)
        return [(inner, plan.ins * self.groups), (outer, plan.outs * self.groups)]

    def estimate(self, plan: Plan, dtype: np.dtype) -> costs.Estimate:
        """Estimates its work on arrays of a dtype."""
        sides, count = self.sides(plan), plan.groups // self.groups
        rows = count * plan.batch * math.prod(axis.out for axis in sides[0][0])
        height, width = sorted(_width(*side) for side in sides)
        parts = costs.parts(plan, self.groups, rows * (height + width))
        times, copies = zip(*(costs.unfolding(*side, parts) for side in sides), strict=True)
        time, sums = costs.outer_product(height, width) + sum(times), height * width / depth_of(height, width)
        halved = costs.NARROW * time + costs.COPY * height  # The narrower side is then transposed.
        narrow = is_narrow(dtype) and halved < time
        stored = rows * (sums + ((sum(copies) + height) / 2 if narrow else sum(copies)))
        time = rows * ((halved if narrow else time) + costs.COPY * sums)
        return costs.Estimate(
            time,
            Appetite(stored, self.groups * parts, self.shares[cut_axis(plan).dim - 1].block, narrow),
            count * height * width,
        )


def _turned(plan: Plan) -> Plan:
    """Returns the convolution or its transpose, whichever has no spacing. Both have the same products."""
    return plan.transposed() if plan.spacing > 1 else plan


def options(plan: Plan, dtype: np.dtype) -> list[Spelling]:
    """Lists good spellings, the quickest first."""
    run = _turned(plan)
    shares = itertools.product(*(_shares(run, axis) for axis in run.axes))
    spellings = itertools.starmap(Spelling, itertools.product(costs.bundles(run), shares))
    return costs.ranked(
        plan, dtype, spellings, lambda spelling, plan: spelling.estimate(_turned(plan), dtype)
    )


def _of_bundles(spelling: Spelling, plan: Plan, x: jax.Array, y: jax.Array) -> jax.Array:
    ((inner, ins), (outer, outs)), parts = spelling.sides(plan), plan.groups // spelling.groups
    products = summed_products(unfolded(x, inner, parts), unfolded(y, outer, parts), plan.precision)
    products = products.reshape(parts, *(a.taps for a in inner), ins, *(a.taps for a in outer), outs)
    sums = (spelling.shares[-1].block, spelling.groups)
    output, group, *taps, channel, part = counting((*sums, *plan.shape(FILTER)[:-1], parts))
    near, far = zip(
        *(s.cells(a, tap, output) for s, a, tap in zip(spelling.shares, plan.axes, taps, strict=True)),
        strict=True,
    )
    rows = taken(products, part, *near, group * plan.ins + channel, *far)
    rows = stored(rows, group[..., None] == np.arange(outs, dtype=np.int32) // plan.outs)
    return rows.reshape(-1, *plan.shape(FILTER)).sum(0)


def filter_gradient(plan: Plan, x: jax.Array, y: jax.Array) -> jax.Array:
    """Multiplies patches of the input by patches of the output's gradient."""
    spelling, turns = options(plan, x.dtype)[0], plan.spacing > 1
    of_bundles = functools.partial(_of_bundles, spelling)

    def of_piece(plan: Plan, x: jax.Array, y: jax.Array) -> jax.Array:
        return plan.by_transposed(of_bundles, x, y) if turns else of_bundles(plan, x, y)

    pads_output = turns or spelling.shares != tuple(Share(axis.taps) for axis in plan.axes)
    appetite = spelling.estimate(_turned(plan), x.dtype).appetite
    return pieces.total(plan, x, y, appetite, guarded_filter(of_piece) if pads_output else of_piece)
