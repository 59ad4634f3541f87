"""Max pooling as a chain of passes, with a gradient that goes to the first maximum or is split among ties."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax

from xlaops._compat.fusion import fence
from xlaops._core.arrays import widen
from xlaops._core.derivatives import Differentiable
from xlaops._pooling.geometry import Geometry, has_nothing_to_pool, pooled_shape
from xlaops._pooling.methods.passes import IN_RECORDED_PASSES, POOL_INPUT, WITH_CHANNELS, planned
from xlaops._pooling.methods.spread import MAX_GRADIENT
from xlaops._pooling.methods.taps import lowest
from xlaops._pooling.methods.window_max import WINDOW_MAX, WINDOW_WINNERS
from xlaops._pooling.methods.window_ties import WINDOW_TIES


def _maxima(geometry: Geometry, x: jax.Array) -> jax.Array:
    for i, axes in enumerate(geometry.passes):
        x = WINDOW_MAX(axes, fence(x) if i else x)
    return x


def _maxima_and_winners(geometry: Geometry, x: jax.Array) -> tuple[jax.Array, list[jax.Array]]:
    winners = []
    for axes in geometry.passes:
        x, winner = WINDOW_WINNERS(axes, x)
        winners.append(winner)
    return x, winners


def _to_winners(geometry: Geometry, grad: jax.Array, *winners: jax.Array) -> jax.Array:
    total = widen(grad)
    for axes, winner in reversed(list(zip(geometry.passes, winners, strict=True))):
        total = MAX_GRADIENT(axes, total, winner)
    return total.astype(grad.dtype)


def _among_ties(geometry: Geometry, grad: jax.Array, x: jax.Array) -> jax.Array:
    def sum_over_ties(weights: jax.Array) -> jax.Array:
        cells = lax.stop_gradient(x)
        for axes in geometry.passes:
            cells, weights = WINDOW_TIES(axes, cells, weights)
            weights = fence(weights)
        return weights

    ones = jnp.ones_like(widen(x))
    shares = widen(grad) / jnp.maximum(sum_over_ties(ones), 1)
    return jax.linear_transpose(sum_over_ties, ones)(shares)[0].astype(grad.dtype)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Record:
    """The passes of a max pool, and the number of the tap that won each window in each."""

    geometry: Geometry = dataclasses.field(metadata={"static": True})
    winners: list[jax.Array]


def _recorded(geometry: Geometry, x: jax.Array) -> tuple[jax.Array, Record]:
    best, winners = WITH_CHANNELS(_maxima_and_winners, geometry, x)
    return best, Record(geometry, winners)


def _value(geometry: Geometry, _: None, x: jax.Array) -> jax.Array:
    return planned(_maxima, geometry, POOL_INPUT(geometry, x))


_BY_TIES = {
    "first": Differentiable(
        _value,
        lambda _, point, grad: (
            WITH_CHANNELS(_to_winners, point.saved.geometry, grad, *point.saved.winners),
        ),
        lambda geometry, _, x: IN_RECORDED_PASSES(_recorded, geometry, POOL_INPUT(geometry, x)),
    ),
    "split": Differentiable(
        _value, lambda geometry, point, grad: (planned(_among_ties, geometry, grad, *point.inputs),)
    ),
}
TIES = tuple(_BY_TIES)


def max_pool(geometry: Geometry, x: jax.Array, ties: str = "first") -> jax.Array:
    """Returns the maximum of each window."""
    if has_nothing_to_pool(x.shape, geometry.axes):
        return lax.full_like(x, lowest(x), shape=pooled_shape(x.shape, geometry.axes))
    return _BY_TIES[ties](Geometry(geometry.axes), None, x)


def max_pool_with_winners(geometry: Geometry, x: jax.Array) -> tuple[jax.Array, Record]:
    """Also returns the winners. `x` must not be empty."""
    return _BY_TIES["first"].with_saved(Geometry(geometry.axes), None, x)
