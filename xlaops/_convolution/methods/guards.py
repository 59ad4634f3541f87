"""Keeping NaN and infinity inside their windows, for methods that are right only for finite numbers.

Such a method multiplies cells by zeros that it has put in, or adds terms that later cancel. Each piece that
it might spoil is computed directly instead.
"""

import jax
from jax import lax

from xlaops._convolution.methods import taps
from xlaops._convolution.methods.direct import MOST_EXCHANGED, exchanged, native
from xlaops._convolution.methods.pieces import OfPiece, filter_part
from xlaops._convolution.methods.positions import Index
from xlaops._convolution.plan import Plan
from xlaops._core.arrays import widen


def _total(x: jax.Array) -> jax.Array:
    return lax.reduce_sum(x, range(x.ndim))


def _squares(x: jax.Array) -> jax.Array:
    return _total(lax.square(widen(x)))


def guarded_value(w: jax.Array, of_piece: OfPiece) -> OfPiece:
    """Tests the operands, since a branch would copy a result that it only passes on.

    If the product of their sums of squares is finite, no sum of terms comes near overflow.
    """
    size = _squares(w)

    def run(plan: Plan, x: jax.Array, group: Index) -> jax.Array:
        def directly() -> jax.Array:
            direct = native if plan.spacing == 1 else taps.value  # XLA would multiply the holes.
            return direct(plan, widen(x), widen(filter_part(plan, w, group))).astype(x.dtype)

        return lax.cond(lax.is_finite(_squares(x) * size), lambda: of_piece(plan, x, group), directly)

    return run


def _filter_directly(plan: Plan, x: jax.Array, y: jax.Array) -> jax.Array:
    """Prefers XLA's kernel, which compiles in half the time that the loop over taps does."""
    if plan.spacing > plan.strides:
        return plan.by_transposed(_filter_directly, x, y)
    fits = plan.groups == plan.spacing == 1 and len(plan.axes) <= 3 and plan.positions <= MOST_EXCHANGED
    return (exchanged if fits else taps.filter_gradient)(plan, x, y)


def guarded_filter(of_piece: OfPiece) -> OfPiece:
    """Tests the result, which is small."""

    def run(plan: Plan, x: jax.Array, y: jax.Array) -> jax.Array:
        w = of_piece(plan, x, y)
        return lax.cond(
            lax.is_finite(_total(w)), lambda: w, lambda: _filter_directly(plan, widen(x), widen(y))
        )

    return run
