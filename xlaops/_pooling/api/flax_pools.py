"""Pools with the arguments, defaults and values of Flax's."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from xlaops._core.arguments import as_choice, as_flag, as_items, as_positive, as_size
from xlaops._core.arrays import ArrayLike, as_array, extreme, kind_of, widen
from xlaops._core.errors import InvalidArgumentError
from xlaops._core.limits import INT32_MAX, is_static, show
from xlaops._core.ops import op, op_family
from xlaops._pooling.api import pools

Pairs = Sequence[Sequence[int]]


def _sizes(value: Any, argument: str, count: int | None = None) -> list[int]:
    items = as_items(value, argument)
    if not items or count not in (None, len(items)):
        raise InvalidArgumentError(
            f"{argument} must have an entry for each spatial axis, like {(2,) * (count or 2)}, but got "
            f"{value!r}."
        )
    return [as_positive(item, argument, INT32_MAX) for item in items]


def _pairs(padding: Any, sizes: Sequence[Any], window: list[int], steps: list[int]) -> Any:
    if isinstance(padding, str):
        name = as_choice(padding, "padding", ("VALID", "SAME", "SAME_LOWER"))
        return name if name != "SAME_LOWER" else lax.padtype_to_pads(sizes, window, steps, name)
    pairs: list[Any] = [as_items(pair, "padding") for pair in as_items(padding, "padding") or ()]
    if len(pairs) != len(window) or any(pair is None or len(pair) != 2 for pair in pairs):
        raise InvalidArgumentError(
            f"padding must be 'VALID', 'SAME' or {len(window)} (before, after) pairs, but got {padding!r}."
        )
    return [[as_size(n, "padding") for n in pair] for pair in pairs]


def _as_flax(
    pool: Callable[..., jax.Array], x: Any, fill: Any, window_shape: Any, strides: Any, padding: Any
) -> jax.Array:
    """Flax takes any number of batch dimensions, pads of any size, and windows larger than the input."""
    window = _sizes(window_shape, "window_shape")
    steps = [1] * len(window) if strides is None else _sizes(strides, "strides", len(window))
    if (lead := x.ndim - len(window) - 1) < 0:
        raise InvalidArgumentError(
            f"inputs must end in {len(window)} spatial dimensions and the channels, but has shape "
            f"{show(x.shape)}."
        )
    batch, pads = x.shape[:lead], _pairs(padding, x.shape[lead:-1], window, steps)
    x = x if lead == 1 else x.reshape(math.prod(batch), *x.shape[lead:])
    if pads != "SAME":
        pads = [(0, 0)] * len(window) if pads == "VALID" else pads
        room = [n + sum(pad) - k for n, pad, k in zip(x.shape[1:-1], pads, window, strict=True)]
        if is_static(*room) and min(room) < 0:
            sizes = (max(n // step + 1, 0) for n, step in zip(room, steps, strict=True))
            return jnp.zeros((*batch, *sizes, x.shape[-1]), x.dtype)
        if any(max(pad) >= k for pad, k in zip(pads, window, strict=True)):
            x, pads = jnp.pad(x, [(0, 0), *pads, (0, 0)], constant_values=fill), "VALID"
    pooled = pool(x, window, steps, pads)
    return pooled if lead == 1 else pooled.reshape(*batch, *pooled.shape[1:])


@op_family("{}_pool")
def _extreme(
    how: str,
    inputs: ArrayLike,
    window_shape: Sequence[int],
    strides: Sequence[int] | None = None,
    padding: str | Pairs = "VALID",
) -> jax.Array:
    """Takes the {0} of each window, as `flax.linen.{name}` does.

    Args:
        inputs: Any number of batch dimensions, the spatial ones, and then the channels.
        window_shape: The window's size along each spatial dimension.
        strides: The step between windows along each; 1 by default.
        padding: "VALID", "SAME", "SAME_LOWER", or a `(before, after)` pair for each.

    Returns:
        An array like `inputs`, with the number of windows in place of each spatial size.

    Raises:
        InvalidArgumentError: If the window, the strides or the padding do not fit the input's rank.

    Examples:
        >>> import xlaops
        >>> xlaops.flax.{name}([[4.0], [8.0], [6.0]], (2,)).ravel().tolist()
        {1}
    """
    smallest = how == "min"
    x = pools.read_input(inputs, integers=True, argument="inputs", bools=True)
    fill = smallest if x.dtype == bool else extreme(x.dtype, highest=smallest)
    return _as_flax(
        lambda x, *rest: pools.max_pool(x, None, None, "first", *rest, smallest=smallest),
        x,
        fill,
        window_shape,
        strides,
        padding,
    )


max_pool = _extreme("max", "maximum", [8.0, 8.0])
min_pool = _extreme("min", "minimum", [4.0, 6.0])


@op
def avg_pool(
    inputs: ArrayLike,
    window_shape: Sequence[int],
    strides: Sequence[int] | None = None,
    padding: str | Pairs = "VALID",
    count_include_pad: bool = True,
) -> jax.Array:
    """Averages each window, as `flax.linen.avg_pool` does. Unlike `xlaops.nn`, it counts padding by default.

    Args:
        inputs: Any number of batch dimensions, the spatial ones, and then the channels.
        window_shape: The window's size along each spatial dimension.
        strides: The step between windows along each; 1 by default.
        padding: As in `max_pool`.
        count_include_pad: Whether padding counts as zeros.

    Returns:
        An array like `inputs`, with the number of windows in place of each spatial size.

    Raises:
        InvalidArgumentError: If the window, the strides or the padding do not fit the input's rank.

    Examples:
        >>> import xlaops
        >>> xlaops.flax.avg_pool([[4.0], [8.0]], (2,), padding="SAME").ravel().tolist()
        [6.0, 4.0]
    """
    x, counted = as_array(inputs, "inputs"), as_flag(count_include_pad, "count_include_pad")
    x = x.astype(jax.dtypes.canonicalize_dtype(np.float64)) if kind_of(x.dtype) in ("integer", "bool") else x

    def mean(x: Any, counted: bool) -> jax.Array:
        return _as_flax(
            lambda x, *rest: pools.avg_pool(x, None, None, counted, *rest),
            x,
            0,
            window_shape,
            strides,
            padding,
        )

    if counted or isinstance(padding, str):
        return mean(x, counted)
    wide = widen(jnp.asarray(x))  # A pad may be so wide that it is written out, so ones count the real cells.
    return (mean(wide, True) / mean(jnp.ones_like(wide[..., :1]), True)).astype(x.dtype)
