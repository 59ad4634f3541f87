"""Estimates of time on a CPU, by which a method picks among its own shapes.

The unit is one multiply-add of a matrix product in wide vectors.
"""

import heapq
import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from xlaops._choice.thresholds import CPU
from xlaops._compat.processor import WIDE_VECTORS
from xlaops._compat.versions import OLD_CPU_COMPILER
from xlaops._convolution.methods.cells import moves, run_length
from xlaops._convolution.methods.grid import Appetite, Grid
from xlaops._convolution.plan import INPUT, OUTPUT, Plan
from xlaops._windows.geometry import Axis

T = TypeVar("T")

MULTIPLY = 1 if WIDE_VECTORS else 1.7  # One multiply-add on this CPU.
COPY = 24  # Storing an element and reading it back.
UNFOLD = 13  # The same for an element of a patch, whose source is in the cache.
RUN = 100  # Starting to copy a run of elements.
ROW = 40_000  # Starting on a row of a convolution's outputs.
CALL = 3_000_000  # Starting a kernel on every core.
GUARD = 6  # Testing that an element is finite.
NARROW = 0.6  # What is left of the time of unfolding and multiplying in bfloat16.

_THIN = 1.6  # How much longer a convolution of few channels takes, unless its outputs fill a kernel.
_ONE_CORE = 1.4 if OLD_CPU_COMPILER else 1  # Its convolution of up to 64 outputs often leaves a core idle.
_OLD_KERNEL = 1.55 if OLD_CPU_COMPILER else 1  # With wide vectors, its convolution lags at any width.
_RAGGED = 6 if OLD_CPU_COMPILER else 20  # Multiply-adds lost in a row with 9 to 15 columns left over.
_FINALISTS = 24
_LINE = 16  # The elements of a cache line, which a narrower bundle reads all the same.
_WIDEST = 64  # Channels in a bundle of several groups. A matrix product is no quicker for more.


def _ragged(depth: int, columns: int) -> float:
    """The time that columns lose by not filling their last vector."""
    left = columns % (2 * CPU.vector)
    return MULTIPLY * depth * (_RAGGED if left > CPU.vector else 4 * (4 < left < CPU.vector))


def filled(depth: int, columns: int) -> int:
    """Returns how many columns to compute: whole vectors, if that repays a copy without the spare ones."""
    repays = not WIDE_VECTORS and _ragged(depth, columns) > 2 * COPY * columns
    return columns + -columns % CPU.vector * repays


def product(depth: int, columns: int) -> float:
    """The time of one output of a convolution. Its wide kernels are made for 32 and 64 columns."""
    if not WIDE_VECTORS:
        lost = COPY * columns if filled(depth, columns) > columns else _ragged(depth, columns)
        return MULTIPLY * (depth + 16) * (3 + 8 * -(-columns // 8)) + lost
    vectors = -(-columns // 16)
    return (depth + 24) * (17 * vectors if vectors > 4 else (30, 38, 85, 68)[vectors - 1])


def convolution(depth: int, ins: int, columns: int) -> float:
    """As `product`, in XLA's 2D convolution, which has slower kernels for few channels."""
    time = product(depth, columns)
    thin = max(ins, columns) <= CPU.long_row
    if WIDE_VECTORS:
        return time * _THIN ** (thin or (ins < CPU.vector and columns % 32 > 0)) * _OLD_KERNEL
    if thin:
        return time + MULTIPLY * (500 + depth * (75 if ins < CPU.vector else 22 if ins % CPU.vector else 9))
    if ins <= CPU.vector:
        return max(MULTIPLY * depth * 85 * (columns < 32), time + MULTIPLY * depth * 8)
    return time * _ONE_CORE ** (columns <= 64)


def outer_product(height: int, width: int) -> float:
    """The time that one row of both operands adds to `a.mT @ b`."""
    start = 38 if WIDE_VECTORS else 14
    return MULTIPLY * (min(height, width) + 4) * (start + 16 * -(-max(height, width) // 16))


def largest_divisor(number: int, most: float) -> int:
    """Returns the largest up to `most`, or 1."""
    return max((n for n in range(1, int(min(number, most)) + 1) if number % n == 0), default=1)


def bundles(plan: Plan) -> list[int]:
    """Lists how many groups may run as one dense convolution, with zeros between them."""
    most = max(_WIDEST // min(plan.ins, plan.outs), 1)
    return [size for size in range(1, most + 1) if plan.groups % size == 0]


def parts(plan: Plan, groups: int, stored: float) -> int:
    """Returns how many bundles a piece unfolds at once, if all of them store so many elements.

    A very narrow one is alone, and so can join its cells. Others leave room for a whole sample if they can.
    """
    count, width = plan.groups // groups, groups * min(plan.ins, plan.outs)
    most = max(count * plan.batch * CPU.piece_elements / max(stored, 1), _WIDEST / width)
    return largest_divisor(count, most) if width >= CPU.vector else 1


def unfolding(axes: Sequence[Axis], channels: int, parts: int) -> tuple[float, int]:
    """Returns the time and the elements of one row of `unfolded`."""
    width = channels * math.prod(axis.taps for axis in axes) * moves(axes, parts)
    return width * (UNFOLD + RUN / run_length(axes, channels, parts)), width


class Estimate(NamedTuple):
    """The time of a method's own work, what it asks of its pieces, and the elements of its dense filters."""

    time: float
    appetite: Appetite
    weights: int

    def whole(self, plan: Plan, count: float) -> float:
        """Adds the time of cutting so many pieces."""
        bundles, width = plan.groups // self.appetite.groups, self.appetite.groups * min(plan.ins, plan.outs)
        each = COPY * (1 + min(1 + _LINE / width * (not plan.channels_first), (bundles - 1) / 2))
        cuts = (plan.elements(INPUT) + plan.elements(OUTPUT)) * each * (count > 1)
        return self.time + cuts + COPY * self.weights * (3 + count / bundles) + 3 * CALL * count


def ranked(
    plan: Plan, dtype: np.dtype, spellings: Iterable[T], estimate: Callable[[T, Plan], Estimate]
) -> list[T]:
    """Returns the quickest few spellings in order. Those are judged by their real pieces."""

    def roughly(spelling: T) -> tuple[bool, float]:
        own = estimate(spelling, plan)
        count = max(plan.groups / own.appetite.groups, own.appetite.stored / CPU.piece_elements)
        return not own.appetite.is_modest(plan), own.whole(plan, count)

    def closely(spelling: T) -> tuple[bool, float]:
        own = estimate(spelling, plan)
        grid = Grid.of(plan, dtype, own.appetite)
        own = own._replace(time=grid.many * estimate(spelling, grid.plan).time)
        return not own.appetite.is_modest(plan), own.whole(plan, grid.many)

    return sorted(heapq.nsmallest(_FINALISTS, spellings, roughly), key=closely)
