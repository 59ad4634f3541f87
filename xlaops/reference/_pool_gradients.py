"""The gradients of the 2D and 3D pools as ops of their own."""

from typing import Any

import numpy as np

from xlaops.reference._avg_pool import equal_weights
from xlaops.reference._base import Result, reference_family
from xlaops.reference._max_pool import first, matches, max_pool2d
from xlaops.reference._windows import sliding


def _winners(rank: int, x: np.ndarray, y: np.ndarray, windows: Any, window: tuple[Any, ...]) -> Any:
    data_format, ksize, strides, padding = window
    return first(matches(x, y if rank == 3 else max_pool2d(x, ksize, strides, padding, data_format), windows))


@reference_family("max_pool{}_grad")
def _max_grad(
    suffix: str,
    orig_input: Any,
    orig_output: Any,
    grad: Any,
    ksize: Any,
    strides: Any,
    padding: Any,
    data_format: str = "NDHWC",
    name: str | None = None,
) -> Result:
    """Sends each entry of `grad` to the first maximum of its window.

    The 3D op takes the first cell that equals `orig_output`, and with none gives 0. The 2D op reads only the
    shape of `orig_output`.

    Examples:
        >>> import numpy as np
        >>> from xlaops import reference
        >>> x, y = np.reshape([2.0, 9.0, 9.0], (1, 3, {0})), np.full((1, 1, {0}), 9.0)
        >>> reference.{name}(x, y, np.ones_like(y), [1, 3, {0}], 1, "VALID").ravel().tolist()
        {1}
    """
    rank = 3 if suffix else 2
    x, y = np.asarray(orig_input), np.asarray(orig_output)
    windows = sliding(x.shape, rank, data_format, ksize, strides, padding)
    winners = _winners(rank, x, y, windows, (data_format, ksize, strides, padding))

    def backward(cotangent: np.ndarray) -> tuple[np.ndarray, ...]:
        return np.zeros_like(x), np.zeros_like(y), windows.combine(cotangent, winners, x.dtype)

    return windows.spread(grad, winners, x.dtype), backward


max_pool3d_grad = _max_grad("3d", "1, 1, 1", [0.0, 1.0, 0.0])
max_pool_grad = _max_grad("", "1, 1", [0.0, 1.0, 0.0], data_format="NHWC")


@reference_family("max_pool{}_grad_grad")
def _max_grad_grad(
    suffix: str,
    orig_input: Any,
    orig_output: Any,
    grad: Any,
    ksize: Any,
    strides: Any,
    padding: Any,
    data_format: str = "NDHWC",
    name: str | None = None,
) -> Result:
    """Reads `grad`, shaped like the input, at the first maximum of each window.

    The 3D op takes the first cell that equals `orig_output`, and with none gives 0. The 2D op reads only the
    shape of `orig_output`.

    Examples:
        >>> import numpy as np
        >>> from xlaops import reference
        >>> x, y = np.reshape([2.0, 9.0, 9.0], (1, 3, {0})), np.full((1, 1, {0}), 9.0)
        >>> grad = np.reshape([5.0, 6.0, 7.0], x.shape)
        >>> reference.{name}(x, y, grad, [1, 3, {0}], 1, "VALID").ravel().tolist()
        {1}
    """
    rank = 3 if suffix else 2
    x, y = np.asarray(orig_input), np.asarray(orig_output)
    windows = sliding(x.shape, rank, data_format, ksize, strides, padding)
    winners = _winners(rank, x, y, windows, (data_format, ksize, strides, padding))

    def backward(cotangent: np.ndarray) -> tuple[np.ndarray, ...]:
        return np.zeros_like(x), np.zeros_like(y), windows.spread(cotangent, winners, x.dtype)

    return windows.combine(grad, winners, x.dtype), backward


max_pool3d_grad_grad = _max_grad_grad("3d", "1, 1, 1", [6.0])
max_pool_grad_grad = _max_grad_grad("", "1, 1", [6.0], data_format="NHWC")


@reference_family("avg_pool{}_grad")
def _avg_grad(
    suffix: str,
    orig_input_shape: Any,
    grad: Any,
    ksize: Any,
    strides: Any,
    padding: Any,
    data_format: str = "NDHWC",
    name: str | None = None,
) -> Result:
    """Shares each entry of `grad` evenly among the cells of its window.

    Examples:
        >>> import numpy as np
        >>> from xlaops import reference
        >>> reference.{name}((1, 2, {0}), np.full((1, 1, {0}), 6.0), 2, 2, "SAME").ravel().tolist()
        {1}
    """
    rank = 3 if suffix else 2
    windows = sliding([int(size) for size in orig_input_shape], rank, data_format, ksize, strides, padding)
    dtype, weights = np.asarray(grad).dtype, equal_weights(windows)
    return windows.spread(grad, weights, dtype), lambda cotangent: (
        windows.combine(cotangent, weights, dtype),
    )


avg_pool3d_grad = _avg_grad("3d", "1, 1, 1", [3.0, 3.0])
avg_pool_grad = _avg_grad("", "1, 1", [3.0, 3.0], data_format="NHWC")
