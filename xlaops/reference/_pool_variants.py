"""The generic pool, adaptive pools, and pooling with argmax and its inverse."""

import math
from typing import Any, NamedTuple

import numpy as np

from xlaops.reference._avg_pool import average
from xlaops.reference._base import Result, as_indices, in_bounds, reference_family, reference_op
from xlaops.reference._max_pool import first, matches, maximum
from xlaops.reference._windows import Layout, adaptive, sliding


class MaxPoolWithArgmax(NamedTuple):
    """The maximum of each window, and where in the input it is."""

    output: np.ndarray
    argmax: np.ndarray


def _unbatched_rank(ndim: int, data_format: str | None) -> int | None:
    """Returns the spatial rank of an input that its 1D or 3D format shows to be unbatched."""
    return ndim - 1 if ndim in (2, 4) and len(data_format or "") == ndim + 1 else None


@reference_op
def pool(
    input: Any,
    window_shape: Any,
    pooling_type: str,
    strides: Any = None,
    padding: Any = "VALID",
    data_format: str | None = None,
    dilations: Any = None,
    name: str | None = None,
    *,
    ceil_mode: bool = False,
    count_include_pad: bool = False,
    ties: str = "first",
) -> Result:
    """Takes the maximum (`"MAX"`) or the mean (`"AVG"`) of each window.

    Examples:
        >>> from xlaops import reference
        >>> reference.pool([[[4.0], [8.0], [12.0]]], [2], "AVG", padding="SAME").ravel().tolist()
        [6.0, 10.0, 12.0]
    """
    if pooling_type.upper() not in ("MAX", "AVG"):
        raise ValueError(f"pooling_type must be MAX or AVG, but got {pooling_type!r}.")
    windows = sliding(
        np.shape(input), None, data_format, window_shape, strides, padding, dilations, ceil_mode
    )
    if pooling_type.upper() == "MAX":
        return maximum(input, windows, ties)
    return average(input, windows, count_include_pad)


@reference_family("adaptive_{}_pool")
def _to_size(
    how: str, input: Any, output_size: Any, *, data_format: str | None = None, name: str | None = None
) -> Result:
    """Pools to a given size.

    Examples:
        >>> from xlaops import reference
        >>> reference.{name}([[[2.0], [4.0], [8.0]]], 2).ravel().tolist()
        {0}
    """
    return (maximum if how == "max" else average)(input, adaptive(np.shape(input), data_format, output_size))


adaptive_max_pool = _to_size("max", [4.0, 8.0])
adaptive_avg_pool = _to_size("avg", [3.0, 6.0])


@reference_op
def max_pool_with_argmax(
    input: Any,
    ksize: Any,
    strides: Any,
    padding: Any,
    data_format: str = "NHWC",
    output_dtype: Any = np.int64,
    include_batch_in_index: bool = False,
    name: str | None = None,
    *,
    dilations: Any = None,
    ceil_mode: bool = False,
) -> Result:
    """Returns each window's maximum and its flat, channels-last position; -1 if the window is all padding.

    Examples:
        >>> from xlaops import reference
        >>> output, argmax = reference.max_pool_with_argmax([[[2], [9], [4], [1]]], 2, 2, "VALID")
        >>> output.ravel().tolist(), argmax.ravel().tolist()
        ([9, 4], [1, 2])
    """
    rank = _unbatched_rank(np.ndim(input), data_format)
    windows = sliding(np.shape(input), rank, data_format, ksize, strides, padding, dilations, ceil_mode)
    output, backward = maximum(input, windows)
    winners = first(matches(input, output, windows))
    batch, channels = winners.shape[2:]
    cells = (winners * windows.table[..., None, None]).sum(axis=1)
    if include_batch_in_index:
        cells += np.arange(batch)[:, None] * math.prod(windows.input_sizes)
    positions = np.where(winners.any(axis=1), cells * channels + np.arange(channels), -1)
    return MaxPoolWithArgmax(output, windows.output(positions, output_dtype or np.int64)), backward


@reference_op
def max_unpool(
    input: Any,
    argmax: Any,
    output_shape: Any,
    *,
    data_format: str | None = None,
    include_batch_in_index: bool = False,
    bad_indices_policy: str = "",
    name: str | None = None,
) -> Result:
    """Writes each value at its position in zeros; the last duplicate wins.

    Examples:
        >>> from xlaops import reference
        >>> reference.max_unpool([[[9], [4]]], [[[1], [2]]], (1, 4, 1)).ravel().tolist()
        [0, 9, 4, 0]
    """
    input, shape = np.asarray(input), tuple(int(size) for size in output_shape)
    layout = Layout.of(input.shape, _unbatched_rank(input.ndim, data_format), data_format)

    def by_sample(array: np.ndarray) -> np.ndarray:
        return layout.flatten(array).swapaxes(0, 1).copy()

    values, positions, result = map(by_sample, (input, as_indices(argmax), np.zeros(shape, input.dtype)))
    sample_size = math.prod(result.shape[1:])
    good = in_bounds(positions, result.size if include_batch_in_index else sample_size, bad_indices_policy)
    if not include_batch_in_index:
        positions += np.arange(len(result))[:, None, None] * sample_size
    writers = {int(positions.flat[i]): i for i in np.flatnonzero(good).tolist()}
    targets, sources = list(writers), list(writers.values())
    result.flat[targets] = values.flat[sources]

    def backward(cotangent: np.ndarray) -> tuple[np.ndarray]:
        d_values = np.zeros_like(values)
        d_values.flat[sources] = by_sample(cotangent).flat[targets]
        return (layout.restore(d_values.swapaxes(0, 1), layout.spatial(input.shape), input.dtype),)

    return layout.restore(result.swapaxes(0, 1), layout.spatial(shape), input.dtype), backward
