"""Cutting a convolution into pieces: a few groups, a few samples, or a few rows of one sample.

XLA allocates a program's temporaries anew at each call, and above 32 MB each page of them is a fault. Pieces
keep them small and in the cache. All have one shape, so that one loop with one body runs them.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from xlaops._choice.thresholds import CPU
from xlaops._convolution.methods.positions import Index
from xlaops._convolution.plan import FILTER, INPUT, OUTPUT, Plan
from xlaops._core.limits import INT32_MAX
from xlaops._windows.geometry import Axis

_THICK = 8  # Along an axis with so many windows for each that covers a cell, pieces share few rows.
_REUSE = 64  # Pieces with fewer elements for each of a dense filter's slow a layer by up to a third.


def cut_axis(plan: Plan) -> Axis:
    """Returns the axis along which a sample is cut into rows: the first, unless the sample is flat there."""
    return max(plan.axes, key=lambda axis: min(axis.out / axis.overlap, _THICK))


def most_stored(plan: Plan) -> int:
    """Returns how many elements a piece may store, if it cannot be cut finer."""
    return 2 * max(CPU.piece_elements, plan.elements(INPUT) + plan.elements(OUTPUT))


def _room(plan: Plan, share: float) -> float:
    """Returns how many elements a piece should store, given its share of the groups."""
    weights, usual = plan.elements(FILTER), CPU.piece_elements
    # A small layer gets less, so as to add little to a small model's memory, unless it is wide.
    wanted = max(plan.elements(INPUT) + plan.elements(OUTPUT), _REUSE * weights * plan.groups, usual / 2)
    # Each piece pays for its whole filter, so a large one gets more.
    return min(max(min(wanted, usual), 2 * weights * share), 2 * usual)


class Appetite(NamedTuple):
    """What a method asks of its pieces.

    Attributes:
        stored: The elements that it would store for the whole convolution.
        groups: How many groups a piece has, or 0 for all. It divides their number.
        rows: What a piece's rows should be a multiple of.
        narrow: Whether it takes half precision as it is. Other methods get float32.
        channels_first: Whether it keeps that layout. Other methods get channels last.
    """

    stored: float
    groups: int = 0
    rows: int = 1
    narrow: bool = False
    channels_first: bool = False

    def is_modest(self, plan: Plan) -> bool:
        """Tells whether the smallest piece stores little."""
        axis, share = cut_axis(plan), (self.groups or plan.groups) / plan.groups / plan.batch
        least = self.stored * share * min((2 * axis.overlap - 1) / axis.out, 1)
        return least <= most_stored(plan)


class Spans(NamedTuple):
    """Spans that start `step` apart and cover `range(size)`. The last overlaps the one before if it must."""

    size: int
    step: int
    length: int

    @classmethod
    def of(cls, size: int, most: float, unit: int = 1, spacing: int = 1) -> "Spans":
        """Returns spans of about `most` that overlap little. Each starts at a multiple of `spacing`."""
        unit = math.lcm(unit if unit <= most else 1, spacing)
        units = -(-(size - size % spacing) // unit)
        if most >= size or units <= 1:
            return cls(size, size, size)
        fewest = min(math.ceil(size / most), units)
        counts = range(fewest, min(2 * fewest, units) + 1)
        count = min(counts, key=lambda n: n * (-(-units // n) + 0.1 * units / fewest))
        step = -(-units // count) * unit
        return cls(size, step, step + size % spacing)

    @property
    def many(self) -> int:
        """The number of spans."""
        return -(-(self.size - self.length) // self.step) + 1

    @property
    def overlap(self) -> bool:
        """Whether any position is in two spans."""
        return self.many * self.length > self.size

    def start(self, number: Index) -> Index:
        """Returns the first position of a span."""
        return jnp.minimum(number * self.step, self.size - self.length) if self.many > 1 else 0

    def is_new(self, number: Index, position: jax.Array) -> jax.Array:
        """Tells which positions of a span the one before did not cover."""
        return (number == 0) | (self.start(number) + position >= (number - 1) * self.step + self.length)


class Grid(NamedTuple):
    """The pieces of the convolution `whole`."""

    whole: Plan
    appetite: Appetite
    samples: Spans
    rows: Spans
    groups: Spans

    @classmethod
    def of(cls, plan: Plan, dtype: np.dtype, appetite: Appetite) -> "Grid":
        """Cuts a convolution no finer than a method needs."""
        axis, groups = cut_axis(plan), appetite.groups or plan.groups
        share, copies = groups / plan.groups, plan.elements(INPUT) + plan.elements(OUTPUT)
        widens = dtype.itemsize < 4 and not appetite.narrow
        converts = widens or share < 1 or plan.channels_first != appetite.channels_first
        room, samples, rows = _room(plan, share), math.inf, math.inf
        if (appetite.stored + copies * converts) * share > 1.5 * room or copies > INT32_MAX:
            samples = plan.batch * room / (appetite.stored + copies) / share
            if samples < 0.7:  # Too few rows would mostly read those of their neighbours.
                rows = max(samples * axis.out, (axis.overlap - 1) / axis.spacing, 1)
        spans = Spans.of(plan.batch, max(samples, 1)), Spans.of(axis.out, rows, appetite.rows, axis.spacing)
        return cls(plan, appetite, *spans, Spans(plan.groups, groups, groups))

    @property
    def counts(self) -> tuple[int, int, int]:
        """The number of spans of samples, of rows and of groups."""
        return self.samples.many, self.rows.many, self.groups.many

    @property
    def many(self) -> int:
        """The number of pieces."""
        return math.prod(self.counts)

    @property
    def plan(self) -> Plan:
        """The plan of a piece, whose input begins with the first row that it reads."""
        axis = cut_axis(self.whole)
        if self.rows.many > 1:
            axis = axis._replace(out=self.rows.length, before=axis.before % axis.spacing)
            axis = axis._replace(size=max((axis.span - 1 - axis.before) // axis.spacing + 1, 1))
        axes = tuple(axis if other.dim == axis.dim else other for other in self.whole.axes)
        plan = self.whole._replace(batch=self.samples.length, groups=self.groups.length, axes=axes)
        return plan._replace(channels_first=self.appetite.channels_first)

    def corner(self, role: int, sample: Index, row: Index, group: Index) -> list[Index]:
        """Returns where a piece's input or output begins. Its first row may lie outside the input."""
        whole, axis, first = self.whole, cut_axis(self.whole), self.rows.start(row)
        if role == INPUT and self.rows.many > 1:
            first = first // axis.spacing * axis.stride - axis.before // axis.spacing
        channel = self.groups.start(group) * (whole.ins if role == INPUT else whole.outs)
        cells = [first if other.dim == axis.dim else 0 for other in whole.axes]
        rest = [channel, *cells] if whole.channels_first else [*cells, channel]
        return [self.samples.start(sample), *rest]
