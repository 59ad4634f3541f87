"""Max pools."""

from typing import Any

import numpy as np

from xlaops.reference._base import Result, is_float, reference_family, reference_op, widen
from xlaops.reference._windows import Layout, Windows, sliding


def matches(input: Any, output: Any, windows: Windows) -> np.ndarray:
    """Marks the cells of each window that equal its output. NaN equals NaN; padding equals nothing."""
    cells, peaks = windows.read(input), windows.layout.flatten(output)[:, None]
    return windows.real & ((cells == peaks) | (np.isnan(cells) & np.isnan(peaks)))


def first(marks: np.ndarray) -> np.ndarray:
    """Keeps the first mark of each window."""
    return marks & (marks.cumsum(axis=1) == 1)


def maximum(input: Any, windows: Windows, ties: str = "first") -> Result:
    """Takes the maximum of each window."""
    input = np.asarray(input)
    lowest = -np.inf if is_float(input.dtype) else input.dtype != bool and np.iinfo(input.dtype).min
    output = windows.output(windows.read(input).max(axis=1, where=windows.real, initial=lowest), input.dtype)

    def backward(cotangent: np.ndarray) -> tuple[np.ndarray]:
        winners = matches(input, output, windows)
        winners = winners if ties == "split" else first(winners)
        weights = winners / np.maximum(winners.sum(axis=1, keepdims=True), 1)
        return (windows.spread(cotangent, weights, input.dtype),)

    return output, backward


def _pool(
    input: Any, rank: int | None, data_format: str | None, ties: str, ksize: Any, *window: Any
) -> Result:
    """A window over the channels pools a 1-D array for each position."""
    input = np.asarray(input)
    layout = Layout.of(input.shape, rank, data_format)
    taps = 1 if np.size(ksize) != layout.rank + 2 else ksize[1 if layout.channels_first else -1]
    if taps == 1:
        return maximum(input, sliding(input.shape, rank, data_format, ksize, *window), ties)
    axis = int(layout.batched) if layout.channels_first else -1
    moved = np.moveaxis(input, axis, -1)
    lines = moved.reshape(-1, moved.shape[-1], 1)
    output, to_lines = maximum(lines, sliding(lines.shape, 1, None, taps, taps, "VALID"), ties)

    def backward(cotangent: np.ndarray) -> tuple[np.ndarray]:
        (d_lines,) = to_lines(np.moveaxis(cotangent, axis, -1).reshape(output.shape))
        return (np.moveaxis(d_lines.reshape(moved.shape), -1, axis),)

    return np.moveaxis(output.reshape(*moved.shape[:-1], output.shape[1]), -1, axis), backward


@reference_family("max_pool{}")
def _max_pool(
    suffix: str,
    input: Any,
    ksize: Any,
    strides: Any,
    padding: Any,
    data_format: str | None = None,
    name: str | None = None,
    *,
    dilations: Any = None,
    ceil_mode: bool = False,
    ties: str = "first",
) -> Result:
    """Takes the maximum of each window.

    Examples:
        >>> import numpy as np
        >>> from xlaops import reference
        >>> reference.{name}(np.reshape([4.0, 8.0, 12.0], {0}), 2, 2, "SAME").ravel().tolist()
        [8.0, 12.0]
    """
    rank = int(suffix[0]) if suffix else None
    return _pool(input, rank, data_format, ties, ksize, strides, padding, dilations, ceil_mode)


max_pool = _max_pool("", (1, 3, 1))
max_pool1d = _max_pool("1d", (1, 3, 1), data_format="NWC")
max_pool2d = _max_pool("2d", (1, 1, 3, 1), data_format="NHWC")
max_pool3d = _max_pool("3d", (1, 1, 1, 3, 1), data_format="NDHWC")


@reference_op
def min_pool(
    input: Any,
    ksize: Any,
    strides: Any,
    padding: Any,
    data_format: str | None = None,
    name: str | None = None,
    *,
    dilations: Any = None,
    ceil_mode: bool = False,
    ties: str = "first",
) -> Result:
    """Takes the minimum of each window, as the maximum of the values' places in falling order.

    Examples:
        >>> import numpy as np
        >>> from xlaops import reference
        >>> reference.min_pool(np.uint8([[[0], [9], [4]]]), 2, 1, "VALID").ravel().tolist()
        [0, 4]
    """
    input = np.asarray(input)
    highest = np.inf if is_float(input.dtype) else input.dtype == bool or np.iinfo(input.dtype).max
    values, places = np.unique(
        np.append(widen(input), np.array(highest, widen(input).dtype)), return_inverse=True
    )
    falling = np.where(np.isnan(widen(input)), np.nan, -1.0 * places[:-1].reshape(input.shape))
    best, backward = _pool(falling, None, data_format, ties, ksize, strides, padding, dilations, ceil_mode)
    at = np.nan_to_num(-best, nan=len(values) - 1, posinf=places[-1]).astype(int)
    return values[at].astype(input.dtype), lambda cotangent: (backward(cotangent)[0].astype(input.dtype),)
