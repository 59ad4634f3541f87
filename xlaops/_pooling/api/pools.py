"""Running a windowed pool of either kind: convert the input, plan, and launch a kernel."""

from typing import Any

import jax

from xlaops._core.arguments import as_choice, as_flag
from xlaops._core.arrays import Array, ArrayLike, as_array, require_kind
from xlaops._core.errors import InvalidArgumentError
from xlaops._core.ops import kernel, op, staged
from xlaops._pooling import average_rule, max_rule
from xlaops._pooling.api.arguments import Padding, Window, fixed_layout, geometry, inferred_layout
from xlaops._pooling.geometry import Geometry


@kernel(lambda plan, x: plan[0].pooled_dims(x))
def _max_pool(plan: tuple[Geometry, str], x: jax.Array) -> jax.Array:
    return max_rule.max_pool(plan[0], x, plan[1])


@kernel(Geometry.pooled_dims)
def _avg_pool(plan: Geometry, x: jax.Array) -> jax.Array:
    return average_rule.avg_pool(plan, x)


run_max = staged(_max_pool)
run_avg = staged(_avg_pool)


def read_input(value: ArrayLike, *, integers: bool, argument: str = "input") -> Array:
    """Converts the array to pool."""
    x = as_array(value, argument)
    require_kind(x.dtype, argument, ("float", "integer") if integers else ("float",))
    return x


def _plan(x: Array, rank: int | None, data_format: Any, window: tuple[Any, ...]) -> Geometry:
    layout = (
        inferred_layout(x.shape, data_format) if rank is None else fixed_layout(x.shape, rank, data_format)
    )
    return geometry(x.shape, layout, *window)


def max_pool(value: ArrayLike, rank: int | None, data_format: Any, ties: Any, *window: Any) -> jax.Array:
    """Runs a max pool. `window` holds the arguments of `geometry` from `ksize` on."""
    x = read_input(value, integers=True)
    return run_max((_plan(x, rank, data_format, window), as_choice(ties, "ties", max_rule.TIES)), x)


def avg_pool(
    value: ArrayLike, rank: int | None, data_format: Any, include_pad: Any, *window: Any
) -> jax.Array:
    """Runs an average pool. `window` holds the arguments of `geometry` from `ksize` on."""
    x = read_input(value, integers=False)
    plan = _plan(x, rank, data_format, window)
    return run_avg(plan if as_flag(include_pad, "count_include_pad") else Geometry(plan.axes), x)


@op
def pool(
    input: ArrayLike,
    window_shape: Window,
    pooling_type: str,
    strides: Window | None = None,
    padding: Padding = "VALID",
    data_format: str | None = None,
    dilations: Window | None = None,
    name: str | None = None,
    *,
    ceil_mode: bool = False,
    count_include_pad: bool = False,
    ties: str = "first",
) -> jax.Array:
    """Runs `max_pool` if `pooling_type` is "MAX" and `avg_pool` if it is "AVG". Strides default to 1.

    Examples:
        >>> import xlaops
        >>> xlaops.nn.pool([[[1], [5], [3], [2]]], [2], "MAX", dilations=[2]).ravel().tolist()
        [3, 5]
    """
    window = (window_shape, strides, padding, dilations, ceil_mode, "window_shape")
    if as_choice(pooling_type, "pooling_type", ("MAX", "AVG")) == "MAX":
        if as_flag(count_include_pad, "count_include_pad"):
            raise InvalidArgumentError("count_include_pad applies only to pooling_type 'AVG'. Leave it out.")
        return max_pool(input, None, data_format, ties, *window)
    if as_choice(ties, "ties", max_rule.TIES) != "first":
        raise InvalidArgumentError("ties applies only to pooling_type 'MAX'. Leave it out.")
    return avg_pool(input, None, data_format, count_include_pad, *window)
