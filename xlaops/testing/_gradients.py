"""The gradient checker."""

import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from xlaops._core.errors import InvalidArgumentError
from xlaops.testing import _jacobians, _verdicts


def _read(
    f: Callable[..., Any], xs: Sequence[Any], delta: float | None
) -> tuple[_jacobians.Function, list[Any]]:
    if not isinstance(xs, list | tuple) or not xs:
        raise InvalidArgumentError(
            f"`xs` must be a non-empty list or tuple of arguments, but got {xs!r}. Write [x] for one."
        )
    if delta is not None and not (isinstance(delta, numbers.Real) and 0 < float(delta) < math.inf):
        raise InvalidArgumentError(f"`delta` must be a positive number or None, but got {delta!r}.")
    arrays = [jnp.asarray(x) for x in xs]
    for i, x in enumerate(arrays):
        if not jnp.issubdtype(x.dtype, jnp.inexact):
            raise InvalidArgumentError(
                f"`xs[{i}]` must be floating-point or complex, but is {x.dtype}. Let `f` close over indices."
            )
    return _jacobians.float_outputs(f), arrays


def _compute(
    f: Callable[..., Any], xs: Sequence[Any], delta: float | None
) -> list[tuple[np.ndarray, _jacobians.Slopes, np.dtype]]:
    """Returns, for each input, its two Jacobians in float64 and its own real dtype."""
    flat, arrays = _read(f, xs, delta)
    dtypes = [jnp.finfo(x.dtype).dtype for x in arrays]
    exact, slopes = _jacobians.theoretical(flat, arrays), _jacobians.numerical(flat, arrays, delta)
    return list(zip(exact, slopes, dtypes, strict=True))


def compute_gradient(
    f: Callable[..., Any], xs: Sequence[Any], delta: float | None = None
) -> tuple[tuple[np.ndarray, ...], tuple[np.ndarray, ...]]:
    """Computes the Jacobians of `f` from its gradient rule and from central differences.

    As in `tf.test.compute_gradient`, each Jacobian has a row per output element and a column per element of
    one input, and a complex element counts as two: its real part, then its imaginary part. Several outputs
    follow one another down the rows, in pytree order; integer and boolean outputs are left out.

    Half-precision inputs are differenced in float32 if `f` accepts that, and otherwise with a longer step.

    Args:
        f: A function of `len(xs)` arrays that returns an array or a pytree of arrays.
        xs: A list of floating-point or complex arguments.
        delta: The step. The default is 1/1024, or more where rounding would swallow that.

    Returns:
        `(theoretical, numerical)`, each a tuple with one NumPy matrix per input, in that input's real dtype.

    Examples:
        >>> import xlaops.testing
        >>> theoretical, numerical = xlaops.testing.compute_gradient(
        ...     lambda x: xlaops.gather(x, [1, 1, 0]), [[2.0, 3.0]]
        ... )
        >>> theoretical[0].tolist() == numerical[0].tolist() == [[0, 1], [0, 1], [1, 0]]
        True
    """
    found = _compute(f, xs, delta)
    return (
        tuple(exact.astype(dtype) for exact, _, dtype in found),
        tuple(slopes.central.astype(dtype) for _, slopes, dtype in found),
    )


def compute_gradient_error(f: Callable[..., Any], xs: Sequence[Any], delta: float | None = None) -> float:
    """Returns the largest absolute difference between the Jacobians of `compute_gradient`.

    The result is NaN if either holds a NaN, so that `error < limit` fails.

    Examples:
        >>> import xlaops.testing
        >>> xlaops.testing.compute_gradient_error(lambda x, y: x * y, [2.0, 3.0]) < 1e-3
        True
    """
    errors = [
        np.max(np.abs(exact - slopes.central), initial=0) for exact, slopes, _ in _compute(f, xs, delta)
    ]
    return float(np.max(errors))


def assert_gradients_close(
    f: Callable[..., Any],
    xs: Sequence[Any],
    delta: float | None = None,
    *,
    rtol: float | None = None,
    atol: float | None = None,
) -> None:
    """Asserts that the Jacobians of `compute_gradient` agree, and tells a wrong rule from a kink.

    Args:
        f: A function of `len(xs)` arrays that returns an array or a pytree of arrays.
        xs: A list of floating-point or complex arguments.
        delta: The step of the finite differences.
        rtol: The relative tolerance. The default follows each input's dtype: 3e-2 for bfloat16, 5e-3 for
            float16, 2e-3 for float32 and 1e-5 for float64.
        atol: The absolute tolerance. The default follows the size of the Jacobian's entries, however small
            they are, and allows for the error of the differences. To keep that error small, the check is
            repeated in double precision if `f` takes that.

    Raises:
        AssertionError: If they disagree. Where the slopes to the left and to the right differ, as at a tied
            maximum, the message says that the input sits on a kink.

    Examples:
        >>> import jax.numpy as jnp
        >>> import xlaops.testing
        >>> xlaops.testing.assert_gradients_close(jnp.max, [[1.0, 2.0, 3.0]])
        >>> try:
        ...     xlaops.testing.assert_gradients_close(jnp.max, [[2.0, 2.0, 2.0]])
        ... except AssertionError as error:
        ...     print("sits on a kink" in str(error))
        True
    """
    if failures := _verdicts.judge(*_read(f, xs, delta), delta, rtol, atol):
        raise AssertionError("\n".join(failures))
