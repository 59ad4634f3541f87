"""Pools that take the result's size instead of a window."""

from collections.abc import Sequence
from typing import Any

import jax

from xlaops._core.arguments import as_items, as_positive
from xlaops._core.arrays import ArrayLike
from xlaops._core.errors import InvalidArgumentError
from xlaops._core.limits import INT32_MAX, Shape, check_result_size, show
from xlaops._core.ops import op
from xlaops._pooling.api.arguments import inferred_layout, spatial_sizes
from xlaops._pooling.api.pools import read_input, run_avg, run_max
from xlaops._pooling.geometry import AnyAxis, Axis, Geometry, UnevenAxis, pooled_shape


def _geometry(shape: Shape, output_size: Any, data_format: Any) -> Geometry:
    layout = inferred_layout(shape, data_format)
    items = as_items(output_size, "output_size")
    wanted = [output_size] * layout.rank if items is None else items
    if len(wanted) != layout.rank:
        raise InvalidArgumentError(
            f"output_size must be an int or have one entry for each of the {layout.rank} spatial dimensions "
            f"of input[shape={show(shape)}], but got {output_size!r}."
        )
    axes: list[AnyAxis] = []
    for dim, size, item in zip(layout.spatial, spatial_sizes(shape, layout), wanted, strict=True):
        if size == 0:
            raise InvalidArgumentError(
                f"input must have cells on every spatial axis, but has shape {show(shape)}."
            )
        out = size if item is None else as_positive(item, "output_size", INT32_MAX)
        axes.append(
            UnevenAxis(dim, size, out) if size % out else Axis(dim, size, out, size // out, size // out)
        )
    check_result_size(pooled_shape(shape, axes))
    return Geometry(tuple(axes))


@op
def adaptive_max_pool(
    input: ArrayLike,
    output_size: int | Sequence[int | None],
    *,
    data_format: str | None = None,
    name: str | None = None,
) -> jax.Array:
    """Takes maxima over the windows of `adaptive_avg_pool`. The gradient goes to each first maximum.

    Args:
        input: A batch with one or more spatial dimensions and channels.
        output_size: An int, or one for each spatial axis; None keeps an axis as it is.
        data_format: Such as "NCHW"; channels last by default.
        name: A named scope for profiles.

    Returns:
        An array like `input`, with `output_size` in place of its spatial sizes.

    Raises:
        InvalidArgumentError: If `output_size` does not fit the input's rank, or a spatial axis is empty.

    Examples:
        >>> import xlaops
        >>> xlaops.nn.adaptive_max_pool([[[2], [4], [6], [8], [10]]], 3).ravel().tolist()
        [4, 8, 10]
    """
    x = read_input(input, integers=True, bools=True)
    return run_max((_geometry(x.shape, output_size, data_format), "first"), x)


@op
def adaptive_avg_pool(
    input: ArrayLike,
    output_size: int | Sequence[int | None],
    *,
    data_format: str | None = None,
    name: str | None = None,
) -> jax.Array:
    """Averages down (or up) to a given size, with PyTorch's windows.

    From `n` cells to `m`, window `i` covers `floor(i * n / m)` up to `ceil((i + 1) * n / m)`.

    Args:
        input: A batched array with one or more spatial dimensions.
        output_size: An int, or one for each spatial axis; None keeps an axis as it is.
        data_format: Such as "NCHW"; channels last by default.
        name: A named scope for profiles.

    Returns:
        An array like `input`, with `output_size` in place of its spatial sizes.

    Raises:
        InvalidArgumentError: If `output_size` does not fit the input's rank, or a spatial axis is empty.

    Examples:
        >>> import xlaops
        >>> xlaops.nn.adaptive_avg_pool([[[2.0], [4.0], [6.0], [8.0], [10.0]]], 3).ravel().tolist()
        [3.0, 6.0, 9.0]
    """
    x = read_input(input, integers=False)
    return run_avg(_geometry(x.shape, output_size, data_format), x)
