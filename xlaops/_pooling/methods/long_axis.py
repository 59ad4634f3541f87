"""Long and uneven windows along one axis, in programs whose size does not depend on the window."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from xlaops._indexing import slots
from xlaops._methods import needs, rules
from xlaops._methods.method import Method
from xlaops._pooling.geometry import AnyAxis, Axis
from xlaops._pooling.methods.taps import extend, strided

Arrays = tuple[jax.Array, ...]


def by_blocks(function: Callable[..., Any]) -> Method:
    """Returns the method for a function that stands on `blocks`."""
    return Method(
        "blocks", function, (needs.ONE_AXIS,), cpu=rules.FEW_WINDOWS, gpu=rules.FEW_WINDOWS, tpu=rules.UNEVEN
    )


def by_doubling(function: Callable[..., Any]) -> Method:
    """Returns the method for a function that stands on `doubling`."""
    return Method("doubling", function, (needs.ONE_AXIS, needs.REGULAR), cpu=rules.ALWAYS, gpu=rules.ALWAYS)


def _cells_of(axis: AnyAxis) -> jax.Array:
    """The cell of each window's every tap, or -1."""
    taps = lax.iota(np.int32, axis.taps)[None]
    first, stop = (edge[:, None] for edge in axis.real_taps())
    return jnp.where((taps >= first) & (taps < stop), axis.starts()[:, None] + taps * axis.dilation, -1)


def blocks(x: jax.Array, axis: AnyAxis, fill: Any, take: Callable[..., jax.Array] = slots.take) -> jax.Array:
    """Lays the windows out with their taps in a new dimension after `axis.dim`."""
    if isinstance(axis, Axis) and axis.tiled:
        cells = extend(x, [axis], [(-axis.before, axis.span)], fill)
        return cells.reshape(*x.shape[: axis.dim], axis.out, axis.taps, *x.shape[axis.dim + 1 :])
    index = _cells_of(axis)
    read: Callable[[jax.Array], jax.Array] = functools.partial(take, index=index[..., None])
    for _ in range(axis.dim):
        read = jax.vmap(read)
    cells = read(x)
    real = lax.broadcast_in_dim(index >= 0, cells.shape, (axis.dim, axis.dim + 1))
    return lax.select(real, cells, lax.full_like(cells, fill))


def doubling(
    axis: Axis, merge: Callable[[Arrays, Arrays], Arrays], arrays: Arrays, fills: tuple[Any, ...]
) -> Arrays:
    """Reduces every window with an associative `merge(left, right)` in O(n log taps).

    Step j holds the reduction of 2**j taps from every cell, and appends it to the result if the window's
    length has bit j. The pieces never overlap, so sums are exact too. `fills` are the identities of `merge`.
    """

    def ahead(parts: Arrays, taps: jax.Array) -> Arrays:
        padded = (
            extend(x, [axis], [(0, axis.span + axis.extent)], f) for x, f in zip(parts, fills, strict=True)
        )
        return tuple(lax.dynamic_slice_in_dim(x, taps * axis.dilation, axis.span, axis.dim) for x in padded)

    def step(state: tuple[Arrays, Arrays], length: jax.Array) -> tuple[tuple[Arrays, Arrays], None]:
        result, power = state
        longer = merge(result, ahead(power, axis.taps & (length - 1)))
        result = tuple(
            lax.select(axis.taps & length != 0, new, old) for new, old in zip(longer, result, strict=True)
        )
        return (result, merge(power, ahead(power, jnp.minimum(length, axis.taps - 1)))), None

    cells = tuple(
        extend(x, [axis], [(-axis.before, axis.span)], f) for x, f in zip(arrays, fills, strict=True)
    )
    nothing = tuple(lax.full_like(x, fill) for x, fill in zip(cells, fills, strict=True))
    lengths = 1 << jnp.arange(axis.taps.bit_length(), dtype=np.int32)
    (result, _), _ = lax.scan(step, (nothing, cells), lengths)
    return tuple(strided(x, [axis], [0], [axis.out]) for x in result)
