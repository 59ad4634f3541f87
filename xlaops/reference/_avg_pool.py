"""Average pools."""

from typing import Any

import numpy as np

from xlaops.reference._base import Result, reference_op
from xlaops.reference._windows import OUTSIDE, Windows, sliding


def equal_weights(windows: Windows, count_include_pad: bool = False) -> np.ndarray:
    """Returns the weight of each cell in the mean of its window."""
    counted = (windows.table != OUTSIDE)[..., None, None] if count_include_pad else windows.real
    return windows.real / np.maximum(counted.sum(axis=1, keepdims=True), 1)


def average(input: Any, windows: Windows, count_include_pad: bool = False) -> Result:
    """Takes the mean of each window."""
    dtype, weights = np.asarray(input).dtype, equal_weights(windows, count_include_pad)
    return windows.combine(input, weights, dtype), lambda cotangent: (
        windows.spread(cotangent, weights, dtype),
    )


@reference_op
def avg_pool(
    input: Any,
    ksize: Any,
    strides: Any,
    padding: Any,
    data_format: str | None = None,
    name: str | None = None,
    *,
    dilations: Any = None,
    ceil_mode: bool = False,
    count_include_pad: bool = False,
) -> Result:
    """Takes the mean of each window, at any rank.

    Examples:
        >>> import numpy as np
        >>> from xlaops import reference
        >>> x = np.reshape([2.0, 9.0, 4.0, 1.0], (1, 4, 1))
        >>> reference.avg_pool(x, 2, 2, "VALID").ravel().tolist()
        [5.5, 2.5]
    """
    windows = sliding(np.shape(input), None, data_format, ksize, strides, padding, dilations, ceil_mode)
    return average(input, windows, count_include_pad)


@reference_op
def avg_pool1d(
    input: Any,
    ksize: Any,
    strides: Any,
    padding: Any,
    data_format: str = "NWC",
    name: str | None = None,
    *,
    dilations: Any = None,
    ceil_mode: bool = False,
    count_include_pad: bool = False,
) -> Result:
    """Takes the mean of each window of a 1D input.

    Examples:
        >>> import numpy as np
        >>> from xlaops import reference
        >>> x = np.reshape([2.0, 9.0, 4.0, 1.0], (1, 4, 1))
        >>> reference.avg_pool1d(x, 2, 2, "VALID").ravel().tolist()
        [5.5, 2.5]
    """
    windows = sliding(np.shape(input), 1, data_format, ksize, strides, padding, dilations, ceil_mode)
    return average(input, windows, count_include_pad)


@reference_op
def avg_pool2d(
    input: Any,
    ksize: Any,
    strides: Any,
    padding: Any,
    data_format: str = "NHWC",
    name: str | None = None,
    *,
    dilations: Any = None,
    ceil_mode: bool = False,
    count_include_pad: bool = False,
) -> Result:
    """Takes the mean of each window of a 2D input.

    Examples:
        >>> import numpy as np
        >>> from xlaops import reference
        >>> x = np.reshape([2.0, 9.0, 4.0, 1.0], (1, 1, 4, 1))
        >>> reference.avg_pool2d(x, [1, 2], 2, "VALID").ravel().tolist()
        [5.5, 2.5]
    """
    windows = sliding(np.shape(input), 2, data_format, ksize, strides, padding, dilations, ceil_mode)
    return average(input, windows, count_include_pad)


@reference_op
def avg_pool3d(
    input: Any,
    ksize: Any,
    strides: Any,
    padding: Any,
    data_format: str = "NDHWC",
    name: str | None = None,
    *,
    dilations: Any = None,
    ceil_mode: bool = False,
    count_include_pad: bool = False,
) -> Result:
    """Takes the mean of each window of a 3D input.

    Examples:
        >>> import numpy as np
        >>> from xlaops import reference
        >>> x = np.reshape([2.0, 9.0, 4.0, 1.0], (1, 1, 1, 4, 1))
        >>> reference.avg_pool3d(x, [1, 1, 2], 2, "VALID").ravel().tolist()
        [5.5, 2.5]
    """
    windows = sliding(np.shape(input), 3, data_format, ksize, strides, padding, dilations, ceil_mode)
    return average(input, windows, count_include_pad)
