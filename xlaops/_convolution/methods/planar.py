"""A dense convolution of any rank as the one that XLA's CPU compiler runs well: 2D, with channels last.

The windows of all other, *early* axes join the batch, and their taps join the rows or the channels. The quick
kernel wants over 16 input or output channels, and no output or filter that is larger than its input.
The 1D kernel is quicker for many channels, and above all for a filter beyond the cache.
"""

import math
from typing import NamedTuple

import jax

from xlaops._choice.thresholds import CPU
from xlaops._compat.versions import OLD_CPU_COMPILER
from xlaops._convolution.methods import kernels
from xlaops._convolution.methods.cells import changes, padded, rows_at, stored
from xlaops._convolution.methods.direct import pads
from xlaops._convolution.methods.positions import cell, counting
from xlaops._convolution.plan import FILTER, INPUT, Plan
from xlaops._windows.geometry import Axis

_NO_ROWS = Axis(0, 1, 1, 1, 1)
_CACHED = 2**17  # The elements of a filter that stays in a core's cache.


class Folding(NamedTuple):
    """The axes of a plan by their part, and whether the taps of the early ones become channels."""

    plan: Plan
    early: tuple[Axis, ...]
    rows: Axis
    columns: Axis
    to_channels: bool
    flat: bool = False  # Whether the 1D kernel runs it.

    @classmethod
    def of(cls, plan: Plan) -> "Folding":
        """Prefers rows, which are copied more quickly. But dilated ones can take no others between them."""
        wide = min(plan.outs, plan.ins * plan.taps // plan.axes[-1].taps) >= 2 * CPU.long_row
        if OLD_CPU_COMPILER and len(plan.axes) == 1:  # Its 2D kernel would leave a core idle.
            wide = plan.outs > CPU.long_row and plan.ins >= CPU.long_row
        if wide and (len(plan.axes) == 1 or plan.elements(FILTER) > _CACHED):
            return cls(plan, plan.axes[:-1], _NO_ROWS, plan.axes[-1], True, True)
        *early, rows, columns = plan.axes if len(plan.axes) > 1 else (_NO_ROWS, *plan.axes)
        thin = max(plan.ins, plan.outs) <= CPU.long_row
        if thin and not early and plan.ins * rows.taps > CPU.long_row:
            early, rows = [rows], _NO_ROWS
        return cls(plan, tuple(early), rows, columns, thin or rows.dilation > 1)

    @property
    def taps(self) -> int:
        """Those of the early axes."""
        return math.prod(axis.taps for axis in self.early)

    @property
    def ins(self) -> int:
        """The channels that the kernel reads."""
        return self.plan.ins * (self.taps if self.to_channels else 1)

    @property
    def copied(self) -> float:
        """The elements that it stores."""
        if self.taps == 1 and not any(map(changes, self.early)):
            return 0
        return self.plan.elements(INPUT) * self.taps * math.prod(axis.out / axis.size for axis in self.early)

    @property
    def order(self) -> list[int]:
        """The order of axes in which the filter must hold a window's cells."""
        later = (self.columns, *self.early) if self.to_channels else (*self.early, self.columns)
        return [axis.dim - 1 for axis in (self.rows, *later) if axis.dim]


def _folded(plan: Plan, x: jax.Array) -> tuple[Plan, jax.Array]:
    _, early, rows, columns, to_channels, flat = folding = Folding.of(plan)
    rows, columns, ins, count = rows._replace(dim=1), columns._replace(dim=2), folding.ins, len(early)
    if folding.copied:
        later = (rows.size, columns.size) if to_channels else (rows.size,)
        sample, *at = counting((plan.batch, *(a.out for a in early), *later, *(a.taps for a in early)))
        x = x.reshape(*x.shape[: 1 + count], *later, -1)
        x = stored(*rows_at(x, sample, *map(cell, early, at[:count], at[-count:]), *at[count:-count]))
        rows = rows if to_channels else kernels.scaled(rows, folding.taps, "size", "taps")
    axes = (columns._replace(dim=1),) if flat else (rows, columns)
    plan = plan._replace(batch=plan.batch * math.prod(a.out for a in early), ins=ins, axes=axes)
    return plan, x.reshape(plan.shape(INPUT))


def convolved(plan: Plan, x: jax.Array, w: jax.Array) -> jax.Array:
    """Returns the outputs in row-major order, for a plan with one group and no spacing."""
    plan, x = _folded(plan, x)
    if any(min(pads(axis)) < 0 or max(axis.taps, axis.out) > axis.size for axis in plan.axes):
        x = padded(x, plan.axes)
        plan = plan._replace(axes=tuple(axis._replace(size=axis.span, before=0) for axis in plan.axes))
    return kernels.convolved(plan, x, w.reshape(plan.shape(FILTER)))
