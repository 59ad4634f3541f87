"""Winograd's F(2, 3) along each axis with three taps: a tile of two outputs takes four products, not six.

Component `c` of a tile multiplies a sum of two of its four cells by a sum of taps. Each output is a sum of
three components, and reads only its own window's cells. A larger tile would mix in other windows' cells, and
lose digits to them.
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence

import jax
import numpy as np
from jax import lax

from xlaops._choice.thresholds import CPU
from xlaops._convolution.methods import costs, pieces
from xlaops._convolution.methods.cells import read, taken
from xlaops._convolution.methods.grid import Appetite, Grid, cut_axis, most_stored
from xlaops._convolution.methods.guards import guarded_filter, guarded_value
from xlaops._convolution.methods.positions import Index, cell, counting, digits, merged, where
from xlaops._convolution.methods.products import product, summed_products
from xlaops._convolution.plan import OUTPUT, Plan
from xlaops._core.arrays import widen
from xlaops._windows.geometry import Axis
from xlaops._xla.fusion import fence

_TAPS_TO_COMPONENTS = np.array([[1, 0, 0], [0.5, 0.5, 0.5], [0.5, -0.5, 0.5], [0, 0, 1]])
_TRANSFORM = 14  # Making or reading an element of a component takes as long as so many multiply-adds.

Term = tuple[Sequence[Index], Index]  # Positions to read, and a factor.


def fits(axis: Axis) -> bool:
    """Tells whether an axis can be tiled, or needs no tiles."""
    return axis.stride == axis.spacing == 1 and axis.taps in (1, 3)


def _components(axis: Axis) -> int:
    return 4 if axis.taps == 3 else 1


def _tiles(axis: Axis) -> int:
    """The two outputs of a tile are a dilation apart."""
    whole, rest = divmod(axis.out, 2 * axis.dilation)
    return whole * axis.dilation + min(rest, axis.dilation) if axis.taps == 3 else axis.out


def _first_output(axis: Axis, tile: jax.Array) -> jax.Array:
    run, offset = digits(tile, (0, axis.dilation))
    return 2 * axis.dilation * run + offset


def _of_cells(axis: Axis, component: jax.Array, tile: jax.Array) -> list[Term]:
    """Gives `d0 - d2`, `d1 + d2`, `d2 - d1` and `d1 - d3`."""
    if axis.taps == 1:
        return [([cell(axis, tile, 0)], 1)]
    at = functools.partial(cell, axis, _first_output(axis, tile))
    second = where(component < 2, 2, 2 * component - 3)
    return [
        ([at(where(component == 3, 1, component))], 1),
        ([at(second)], where(component == 1, 1, -1)),
    ]


def _of_outputs(axis: Axis, component: jax.Array, tile: jax.Array) -> list[Term]:
    """Gives `y0`, `y0 + y1`, `y0 - y1` and `-y1`. XLA would store a term that all components read alike."""
    if axis.taps == 1:
        return [([tile], 1)]
    first, last = _first_output(axis, tile), where(component == 3, 1, 0)
    return [
        ([first + last * axis.dilation], 1 - 2 * last),
        ([first + (1 - last) * axis.dilation], where(component < 2, component, component - 3)),
    ]


def _of_components(axis: Axis, output: jax.Array) -> list[Term]:
    """Gives `m0 + m1 + m2` and `m1 - m2 - m3`."""
    if axis.taps == 1:
        return [([0, output], 1)]
    run, second, offset = digits(output, (0, 2, axis.dilation))
    return [([second + i, run * axis.dilation + offset], 1 - 2 * second if i else 1) for i in range(3)]


@jax.jit
def _scaled(rows: jax.Array, factors: Sequence[Index]) -> jax.Array:
    return rows * functools.reduce(operator.mul, factors).astype(rows.dtype)[..., None]


def _combined(terms: Sequence[list[Term]], at: Callable[..., jax.Array]) -> jax.Array:
    """Sums over every choice of one term from each axis."""

    def term(choice: Sequence[Term]) -> jax.Array:
        positions, factors = zip(*choice, strict=True)
        rows = at(*itertools.chain(*zip(*positions, strict=True)))
        tables = merged(operator.mul, 1, factors)
        return _scaled(rows, tables) if tables else rows

    return functools.reduce(lax.add, map(term, itertools.product(*terms)))


def _tiled(plan: Plan, terms: Callable[..., list[Term]], x: jax.Array) -> jax.Array:
    """Returns `[components, tiles, channels]`."""
    rank, components = len(plan.axes), list(map(_components, plan.axes))
    at = counting((*components, plan.batch, *map(_tiles, plan.axes)))
    sums = _combined(
        list(map(terms, plan.axes, at[:rank], at[rank + 1 :])), functools.partial(read, x, at[rank])
    )
    return fence(sums).reshape(math.prod(components), -1, x.shape[-1])


def _along_taps(plan: Plan, matrix: np.ndarray, w: jax.Array) -> jax.Array:
    for dim, axis in enumerate(plan.axes):
        if axis.taps == 3:
            w = fence(w)  # Or each axis would repeat the work of those before it.
            columns = matrix.T.astype(w.dtype).reshape(
                matrix.shape[1], *[1] * dim, -1, *[1] * (w.ndim - dim - 1)
            )
            terms = (lax.mul(lax.slice_in_dim(w, i, i + 1, 1, dim), c) for i, c in enumerate(columns))
            w = functools.reduce(lax.add, terms)
    return w


def _count(plan: Plan) -> int:
    return plan.batch * math.prod(_components(a) * _tiles(a) for a in plan.axes)


def _appetite(plan: Plan) -> Appetite:
    return Appetite(_count(plan) * (plan.ins + plan.outs), rows=2 * cut_axis(plan).dilation)


def share_of_time(plan: Plan, dtype: np.dtype) -> float:
    """Estimates its time, as a share of what the direct products take. It is infinite if it stores much."""
    components, pairs = math.prod(map(_components, plan.axes)), plan.ins * plan.outs
    grid = Grid.of(plan, dtype, _appetite(plan))
    if components * pairs > 2 * CPU.piece_elements or _appetite(grid.plan).stored > most_stored(plan):
        return math.inf
    copy = costs.COPY / costs.MULTIPLY
    each = pairs + _TRANSFORM * (plan.ins + plan.outs) * (1.5 if components > 16 else 1)
    time = grid.many * _count(grid.plan) * each + (7 + grid.many) * copy * components * pairs
    return time / (plan.positions * plan.taps * pairs)


def value(plan: Plan, x: jax.Array, w: jax.Array) -> jax.Array:
    """Uses Winograd's F(2, 3), which needs two thirds of the products for each axis of three taps."""
    w = widen(w)
    matrices = fence(_along_taps(plan, _TAPS_TO_COMPONENTS, w)).reshape(-1, plan.ins, plan.outs)

    def of_piece(plan: Plan, x: jax.Array, _: Index) -> jax.Array:
        rank = len(plan.axes)
        products = product(_tiled(plan, _of_cells, x), matrices, plan.precision)
        products = products.reshape(*map(_components, plan.axes), plan.batch, *map(_tiles, plan.axes), -1)
        sample, *outputs = counting(plan.shape(OUTPUT)[:-1])
        terms = list(map(_of_components, plan.axes, outputs))
        return _combined(terms, lambda *at: taken(products, *at[:rank], sample, *at[rank:]))

    return pieces.value(plan, x, w, _appetite(plan), guarded_value(w, of_piece))


def filter_gradient(plan: Plan, x: jax.Array, y: jax.Array) -> jax.Array:
    """Uses the transpose of Winograd's F(2, 3), which needs as few products."""

    def of_piece(plan: Plan, x: jax.Array, y: jax.Array) -> jax.Array:
        w = summed_products(_tiled(plan, _of_cells, x), _tiled(plan, _of_outputs, y), plan.precision)
        w = w.reshape(*map(_components, plan.axes), plan.ins, plan.outs)
        return _along_taps(plan, _TAPS_TO_COMPONENTS.T, w)

    return pieces.total(plan, x, y, _appetite(plan), guarded_filter(of_piece))
