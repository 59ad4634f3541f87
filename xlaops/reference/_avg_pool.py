"""Average pools."""

from typing import Any

import numpy as np

from xlaops.reference._base import Result, reference_family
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


@reference_family("avg_pool{}")
def _avg_pool(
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
    count_include_pad: bool = False,
) -> Result:
    """Averages each window.

    Examples:
        >>> import numpy as np
        >>> from xlaops import reference
        >>> reference.{name}(np.reshape([4.0, 8.0, 12.0], {0}), 2, 2, "SAME").ravel().tolist()
        [6.0, 12.0]
    """
    rank = int(suffix[0]) if suffix else None
    windows = sliding(np.shape(input), rank, data_format, ksize, strides, padding, dilations, ceil_mode)
    return average(input, windows, count_include_pad)


avg_pool = _avg_pool("", (1, 3, 1))
avg_pool1d = _avg_pool("1d", (1, 3, 1), data_format="NWC")
avg_pool2d = _avg_pool("2d", (1, 1, 3, 1), data_format="NHWC")
avg_pool3d = _avg_pool("3d", (1, 1, 1, 3, 1), data_format="NDHWC")
