"""Any convolution as dense ones with many channels, which run as `planar` ones or as a product of patches.

Few outputs become many in `bands`, and small groups go several to a *bundle*, with zeros between them.
"""

import functools
import itertools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from xlaops._convolution.methods import bands, costs, pieces, planar
from xlaops._convolution.methods.cells import unfolded
from xlaops._convolution.methods.grid import Appetite, cut_axis
from xlaops._convolution.methods.guards import guarded_value
from xlaops._convolution.methods.positions import Index
from xlaops._convolution.methods.products import is_narrow, product
from xlaops._convolution.plan import FILTER, INPUT, OUTPUT, Plan
from xlaops._core.arrays import widen
from xlaops._windows.geometry import Axis
from xlaops._xla.fusion import fence

_LENGTHS = (1, 2, 3, 4, 5, 8, 10, 16, 32, 64)  # Of a block, in the last two axes.
_MOST_COLUMNS = 128  # Longer blocks would only add zeros.
_WIDEST_DILATION = 16  # The band of a wider one would be nearly all zeros.


class Spelling(NamedTuple):
    """The groups in a bundle, the length of a block along each axis, and whether it stores patches."""

    groups: int
    lengths: tuple[int, ...]
    unfolds: bool

    def bands(self, plan: Plan) -> list[bands.Band]:
        """Returns the band of each axis."""
        return list(map(bands.band, plan.axes, self.lengths))

    def dense(self, plan: Plan) -> Plan:
        """Returns the convolution of one bundle, whose channels are blocks."""
        ins, outs = plan.ins * self.groups, plan.outs * self.groups * math.prod(self.lengths)
        return plan._replace(groups=1, ins=ins, outs=outs, axes=tuple(b.windows for b in self.bands(plan)))

    def has_zeros(self, plan: Plan) -> bool:
        """Tells whether the filter has zeros that the user's has not."""
        return self.groups > 1 or any((band.taps < 0).any() for band in self.bands(plan))

    def estimate(self, plan: Plan, dtype: np.dtype) -> costs.Estimate:
        """Estimates its work on arrays of a dtype."""
        run, count = self.dense(plan), plan.groups // self.groups
        narrow, depth = self.unfolds and is_narrow(dtype), run.taps * run.ins
        time, parts = costs.product(depth, run.outs), 1
        if self.unfolds:
            parts = costs.parts(plan, self.groups, count * run.positions * depth)
            copying, width = costs.unfolding(run.axes, run.ins, parts)
            time, stored = (time + copying) * costs.NARROW**narrow, width * run.positions / (1 + narrow)
        else:
            folding = planar.Folding.of(run)
            if not folding.flat:
                time = costs.convolution(depth, folding.ins, run.outs) + costs.ROW / run.axes[-1].out
            time, stored = time + costs.COPY * folding.copied / run.positions, folding.copied
        uneven = run.axes[-1].out * self.lengths[-1] != plan.axes[-1].out
        moved = run.elements(OUTPUT) * (1 if parts > 1 else uneven + (max(self.lengths[:-1], default=1) > 1))
        time = count * (run.positions * time + costs.COPY * moved)
        time += costs.GUARD * plan.elements(INPUT) * self.has_zeros(plan)
        appetite = Appetite(
            count * (stored + moved), self.groups * parts, self.lengths[cut_axis(plan).dim - 1], narrow
        )
        return costs.Estimate(time, appetite, count * run.elements(FILTER))


def options(plan: Plan, dtype: np.dtype) -> list[Spelling]:
    """Lists good spellings, the quickest first."""

    def lengths(axis: Axis) -> list[int]:
        least = axis.spacing // math.gcd(axis.spacing, axis.stride)
        free = axis.dim >= len(plan.axes) - 1 and axis.dilation <= _WIDEST_DILATION
        return [least * n for n in _LENGTHS if n == 1 or (free and least * n <= axis.out)]

    each = list(map(lengths, plan.axes))
    most = max(math.prod(own[0] for own in each), _MOST_COLUMNS // plan.outs)
    blocks = [block for block in itertools.product(*each) if math.prod(block) <= most]
    spellings = itertools.starmap(Spelling, itertools.product(costs.bundles(plan), blocks, (True, False)))
    return costs.ranked(plan, dtype, spellings, functools.partial(Spelling.estimate, dtype=dtype))


def _filters(plan: Plan, spelling: Spelling, columns: int, w: jax.Array) -> jax.Array:
    """Returns the matrix of each bundle, with zeros in its spare columns."""
    dense = spelling.dense(plan)
    folding = planar.Folding.of(dense._replace(outs=columns))
    order = range(len(plan.axes)) if spelling.unfolds else folding.order
    filters = bands.filters(plan, spelling.groups, spelling.bands(plan), order, w)
    filters, spare = filters.reshape(len(filters), -1, dense.outs), columns - dense.outs
    return jnp.pad(filters, ((0, 0), (0, 0), (0, spare))) if spare else filters


def value(plan: Plan, x: jax.Array, w: jax.Array) -> jax.Array:
    """Respells it as dense 2D convolutions or matrix products with many channels, which XLA runs well."""
    spelling = options(plan, x.dtype)[0]
    appetite, dense = spelling.estimate(plan, x.dtype).appetite, spelling.dense(plan)
    columns = costs.filled(dense.taps * dense.ins, dense.outs)
    filters = _filters(plan, spelling, columns, w if appetite.narrow else widen(w))

    def of_piece(plan: Plan, x: jax.Array, group: Index) -> jax.Array:
        run, parts = spelling.dense(plan), plan.groups // spelling.groups
        own = lax.dynamic_slice_in_dim(filters, group * parts, parts)
        if spelling.unfolds:
            y = product(unfolded(x, run.axes, parts), own, plan.precision)
            y = fence(y.astype(x.dtype)) if appetite.narrow else y
        else:
            y = planar.convolved(run._replace(outs=columns), x, own)
        y = fence(y[..., : run.outs]) if columns > run.outs else y
        return bands.outputs(plan, spelling.bands(plan), y.reshape(parts, *run.shape(OUTPUT)))

    run = guarded_value(w, of_piece) if spelling.has_zeros(plan) else of_piece
    return pieces.value(plan, x, w, appetite, run)
