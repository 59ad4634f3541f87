"""Max pools."""

from typing import Any

import numpy as np

from xlaops.reference._base import Result, is_float, reference_op
from xlaops.reference._windows import Windows, sliding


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
    lowest = -np.inf if is_float(input.dtype) else np.iinfo(input.dtype).min
    output = windows.output(windows.read(input).max(axis=1, where=windows.real, initial=lowest), input.dtype)

    def backward(cotangent: np.ndarray) -> tuple[np.ndarray]:
        winners = matches(input, output, windows)
        winners = winners if ties == "split" else first(winners)
        weights = winners / np.maximum(winners.sum(axis=1, keepdims=True), 1)
        return (windows.spread(cotangent, weights, input.dtype),)

    return output, backward


@reference_op
def max_pool(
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
    """Takes the maximum of each window, at any rank.

    Examples:
        >>> import numpy as np
        >>> from xlaops import reference
        >>> x = np.reshape([2.0, 9.0, 4.0, 1.0], (1, 4, 1))
        >>> reference.max_pool(x, 2, 2, "VALID").ravel().tolist()
        [9.0, 4.0]
    """
    windows = sliding(np.shape(input), None, data_format, ksize, strides, padding, dilations, ceil_mode)
    return maximum(input, windows, ties)


@reference_op
def max_pool1d(
    input: Any,
    ksize: Any,
    strides: Any,
    padding: Any,
    data_format: str = "NWC",
    name: str | None = None,
    *,
    dilations: Any = None,
    ceil_mode: bool = False,
    ties: str = "first",
) -> Result:
    """Takes the maximum of each window of a 1D input.

    Examples:
        >>> import numpy as np
        >>> from xlaops import reference
        >>> x = np.reshape([2.0, 9.0, 4.0, 1.0], (1, 4, 1))
        >>> reference.max_pool1d(x, 2, 2, "VALID").ravel().tolist()
        [9.0, 4.0]
    """
    windows = sliding(np.shape(input), 1, data_format, ksize, strides, padding, dilations, ceil_mode)
    return maximum(input, windows, ties)


@reference_op
def max_pool2d(
    input: Any,
    ksize: Any,
    strides: Any,
    padding: Any,
    data_format: str = "NHWC",
    name: str | None = None,
    *,
    dilations: Any = None,
    ceil_mode: bool = False,
    ties: str = "first",
) -> Result:
    """Takes the maximum of each window of a 2D input.

    Examples:
        >>> import numpy as np
        >>> from xlaops import reference
        >>> x = np.reshape([2.0, 9.0, 4.0, 1.0], (1, 1, 4, 1))
        >>> reference.max_pool2d(x, [1, 2], 2, "VALID").ravel().tolist()
        [9.0, 4.0]
    """
    windows = sliding(np.shape(input), 2, data_format, ksize, strides, padding, dilations, ceil_mode)
    return maximum(input, windows, ties)


@reference_op
def max_pool3d(
    input: Any,
    ksize: Any,
    strides: Any,
    padding: Any,
    data_format: str = "NDHWC",
    name: str | None = None,
    *,
    dilations: Any = None,
    ceil_mode: bool = False,
    ties: str = "first",
) -> Result:
    """Takes the maximum of each window of a 3D input.

    Examples:
        >>> import numpy as np
        >>> from xlaops import reference
        >>> x = np.reshape([2.0, 9.0, 4.0, 1.0], (1, 1, 1, 4, 1))
        >>> reference.max_pool3d(x, [1, 1, 2], 2, "VALID").ravel().tolist()
        [9.0, 4.0]
    """
    windows = sliding(np.shape(input), 3, data_format, ksize, strides, padding, dilations, ceil_mode)
    return maximum(input, windows, ties)
