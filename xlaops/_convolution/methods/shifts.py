"""Sums of shifted copies, in which a CPU loop keeps a vector of channels in a register.

That suits a depthwise convolution, which has no matrix product in it, and groups of a few channels.
"""

import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from xlaops._convolution.methods import pieces, terms
from xlaops._convolution.methods.cells import evenly, in_order, masked, rows_at, stored
from xlaops._convolution.methods.grid import Appetite
from xlaops._convolution.methods.positions import Index, cell, counting, digits, inside
from xlaops._convolution.plan import FILTER, INPUT, OUTPUT, Plan
from xlaops._core.arrays import widen
from xlaops._windows.geometry import Axis
from xlaops._xla.fusion import fence

# A loop reads about so many rows of an array. More run out of registers, and long ones evict each other from
# the cache, which halves the speed.
_ROWS = 8
_LONG_ROW = 64
_ACCUMULATED = 200_000  # So many partial sums of a filter's gradient stay in the cache, and take later ones.
_REUSED = 32  # A piece has up to this many times its room in partial sums, so that few are added in a row.


def _period(axis: Axis) -> int:
    """Returns the step between the taps of a window that meet cells."""
    return axis.spacing // math.gcd(axis.spacing, axis.dilation)


def _tap(axis: Axis, window: jax.Array, term: Index) -> Index:
    """Returns a window's first, second... tap that may meet a cell."""
    if (period := _period(axis)) == 1:
        return term
    common = axis.spacing // period
    offset = (axis.before % axis.spacing + window % axis.spacing * (-axis.stride % axis.spacing)) // common
    return offset % period * pow(axis.dilation // common, -1, period) % period + term * period


def _window_sums(plan: Plan, like: jax.Array, inner: int, term: Callable[..., jax.Array]) -> jax.Array:
    """Returns, for each window, the sum of `term(sample, cells, taps, i)` over its taps and `range(inner)`.

    `term` must give 0 where a position is out of range.
    """
    sizes = [*(-(-axis.taps // _period(axis)) for axis in plan.axes), inner]

    def numbered(*at: Index) -> jax.Array:
        sample, *windows = counting(plan.shape(OUTPUT)[:-1])
        taps = list(map(_tap, plan.axes, windows, at))
        if plan.spacing > 1:  # XLA would store the taps of every window if all samples read the same ones.
            taps[0] += jnp.minimum(sample, 0)
        return term(sample, list(map(cell, plan.axes, windows, taps)), taps, at[-1])

    strided = plan.strides > plan.spacing  # Each loop would pass over the larger array again.
    return terms.summed(sizes, numbered, like, terms.UNROLLED if strided else _ROWS + 1)


def _spread(plan: Plan, x: jax.Array) -> jax.Array:
    """Returns `[..., ins, channels]`: for each output channel, the input channels of its group."""
    if plan.ins == plan.outs == 1:
        return x[..., None, :]
    cells = x.shape[:-1]
    x = x.reshape(*cells, plan.groups, plan.ins, 1).swapaxes(-2, -3)
    return in_order(jnp.broadcast_to(x, (*x.shape[:-1], plan.outs))).reshape(*cells, plan.ins, -1)


def _spread_size(plan: Plan) -> int:
    return plan.elements(INPUT) * plan.outs if plan.ins * plan.outs > 1 else 0


def value(plan: Plan, x: jax.Array, w: jax.Array) -> jax.Array:
    """Adds a shifted copy of the input for each tap, with no matrix product."""
    w = in_order(widen(w))

    def of_piece(plan: Plan, x: jax.Array, _: Index) -> jax.Array:
        x = _spread(plan, x)

        def term(sample: Index, cells: Sequence[Index], taps: Sequence[Index], i: Index) -> jax.Array:
            (a, *a_inside), (b, *b_inside) = rows_at(x, sample, *cells, i), rows_at(w, *taps, i)
            return masked(a * b, *a_inside, *b_inside)

        return _window_sums(plan, x, plan.ins, term)

    return pieces.value(plan, x, w, Appetite(_spread_size(plan)), of_piece)


def _summed(plan: Plan) -> tuple[int, int]:
    """Returns a dimension of the output, and how many positions along it one loop sums."""
    *sizes, channels = plan.shape(OUTPUT)
    most = _ROWS if channels >= _LONG_ROW else 2 * _ROWS
    lengths = [evenly(size, most)[1] for size in sizes]
    return max(enumerate(lengths), key=lambda pair: (min(pair[1], most * 3 // 4), pair[0]))


def _filter_of_piece(plan: Plan, x: jax.Array, y: jax.Array) -> jax.Array:
    x, (dim, length), sizes = _spread(plan, x), _summed(plan), list(y.shape[:-1])
    sizes[dim] = -(-sizes[dim] // length)
    turns, count = evenly(math.prod(sizes), max(_ACCUMULATED // plan.elements(FILTER), 1))

    def of_turn(turn: Index) -> jax.Array:
        number, *taps, channel = counting((count, *plan.shape(FILTER)[:-1]))
        at = digits(turn * count + number, sizes)

        def along(i: Index) -> list[Index]:
            return [*at[:dim], at[dim] * length + i, *at[dim + 1 :]]

        # XLA stores what it gathers for all taps. One gather is then one kernel to compile, not `length`.
        outputs = stored(*rows_at(y, *along(counting((length, *number.shape))[0])))

        def term(i: int) -> jax.Array:
            sample, *windows = there = along(i)
            rows, *tests = rows_at(x, sample, *map(cell, plan.axes, windows, taps), channel)
            return masked(rows * lax.index_in_dim(outputs, i, 0, False), *tests, *inside(y.shape, there))

        return functools.reduce(lax.add, map(term, range(length)))

    # XLA would otherwise hand the products to its library for reductions, and store each of them.
    sums = fence(terms.summed([turns], of_turn, x, 1))
    return fence(fence(sums.reshape(-1, plan.elements(FILTER))).sum(0)).reshape(plan.shape(FILTER))


def filter_gradient(plan: Plan, x: jax.Array, y: jax.Array) -> jax.Array:
    """Sums the products of a few positions at a time for every tap, and then those sums."""

    def of_piece(plan: Plan, x: jax.Array, y: jax.Array) -> jax.Array:
        if plan.spacing == 1:
            return _filter_of_piece(plan, x, y)
        return plan.by_transposed(_filter_of_piece, x, y)

    run = (plan if plan.spacing == 1 else plan.transposed())._replace(channels_first=False)
    size = _spread_size(run) + run.positions * run.elements(FILTER) / _summed(run)[1] / _REUSED
    return pieces.total(plan, x, y, Appetite(size), of_piece)


def appetite_of_overlap_add(plan: Plan) -> Appetite:
    """Returns what `overlap_add` asks of its pieces."""
    return Appetite(plan.elements(INPUT) * plan.taps * plan.outs / plan.ins)


def overlap_add(plan: Plan, x: jax.Array, w: jax.Array) -> jax.Array:
    """Multiplies each cell by the whole filter, and sums the products that land on each output."""
    matrix = in_order(jnp.moveaxis(widen(w), -2, 0)).reshape(plan.ins, -1)

    def of_piece(plan: Plan, x: jax.Array, _: Index) -> jax.Array:
        products = jnp.dot(x.reshape(-1, plan.ins), matrix, precision=plan.precision)
        products = products.reshape(*x.shape[:-1], *w.shape[:-2], plan.outs)
        return _window_sums(
            plan, x, 1, lambda sample, cells, taps, _: masked(*rows_at(products, sample, *cells, *taps))
        )

    return pieces.value(plan, x, w, appetite_of_overlap_add(plan), of_piece)
