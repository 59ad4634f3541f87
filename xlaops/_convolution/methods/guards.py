"""Keeping NaN and infinity inside their windows, for methods that are right only for finite numbers.

Such a method multiplies cells by zeros that it has put in, or adds terms that later cancel. Each piece that
it might spoil is computed directly instead.
"""

import jax
import jax.numpy as jnp
from jax import lax

from xlaops._convolution.methods import taps
from xlaops._convolution.methods.direct import native
from xlaops._convolution.methods.pieces import OfPiece, filter_part
from xlaops._convolution.methods.positions import Index
from xlaops._convolution.plan import Plan
from xlaops._core.arrays import widen


def _squares(x: jax.Array) -> jax.Array:
    return jnp.sum(widen(x) * widen(x))


def guarded_value(w: jax.Array, of_piece: OfPiece) -> OfPiece:
    """Tests the operands, since a branch would copy a result that it only passes on.

    If the product of their sums of squares is finite, no sum of terms comes near overflow.
    """
    size = _squares(w)

    def run(plan: Plan, x: jax.Array, group: Index) -> jax.Array:
        def directly() -> jax.Array:
            direct = native if plan.spacing == 1 else taps.value  # XLA would multiply the holes.
            return direct(plan, widen(x), widen(filter_part(plan, w, group))).astype(x.dtype)

        return lax.cond(jnp.isfinite(_squares(x) * size), lambda: of_piece(plan, x, group), directly)

    return run


def guarded_filter(of_piece: OfPiece) -> OfPiece:
    """Tests the result, which is small."""

    def run(plan: Plan, x: jax.Array, y: jax.Array) -> jax.Array:
        w = of_piece(plan, x, y)
        return lax.cond(
            jnp.isfinite(jnp.sum(w)), lambda: w, lambda: taps.filter_gradient(plan, widen(x), widen(y))
        )

    return run
