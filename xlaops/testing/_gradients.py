"""The gradient checker."""

import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from xlaops._core.arguments import as_positive
from xlaops._core.arrays import PyTree, is_variable
from xlaops._core.errors import InvalidArgumentError
from xlaops.testing import _jacobians, _verdicts


def _is_one_array(node: object) -> bool:
    """Lists and tuples of plain numbers are one array. Any that holds an array or a dict is a tree."""
    if isinstance(node, list | tuple) and not hasattr(node, "_fields"):
        return all(isinstance(x, numbers.Number) or (not is_variable(x) and _is_one_array(x)) for x in node)
    return is_variable(node)


class _Problem(NamedTuple):
    """A function of the float arrays in the arguments, those arrays, and what messages call them."""

    f: _jacobians.Function
    arrays: list[jax.Array]
    names: list[str]
    like_arguments: Callable[[Sequence[Any]], tuple[Any, ...]]


def _read(f: Callable[..., Any], xs: Sequence[Any], delta: float | None) -> _Problem:
    if not isinstance(xs, list | tuple) or not xs:
        raise InvalidArgumentError(
            f"`xs` must be a non-empty list or tuple of arguments, but got {xs!r}. Write [x] for one."
        )
    if delta is not None and not (isinstance(delta, numbers.Real) and 0 < float(delta) < math.inf):
        raise InvalidArgumentError(f"`delta` must be a positive number or None, but got {delta!r}.")
    whole = list(xs)
    structure: Any
    found, structure = jax.tree.flatten_with_path(
        whole, lambda node: node is not whole and _is_one_array(node)
    )
    leaves = [jnp.asarray(x.value() if is_variable(x) else x) for _, x in found]
    moving = [i for i, x in enumerate(leaves) if jnp.issubdtype(x.dtype, jnp.inexact)]
    for i in sorted(set(range(len(xs))) - {found[n][0][0].idx for n in moving}):
        dtypes = ", ".join(
            str(x.dtype) for (path, _), x in zip(found, leaves, strict=True) if path[0].idx == i
        )
        raise InvalidArgumentError(
            f"`xs[{i}]` must be floating-point or complex, but is {dtypes or 'empty'}. Let `f` close "
            "over indices."
        )

    def placed(values: Sequence[Any], others: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(
            structure.unflatten((dict(enumerate(others)) | dict(zip(moving, values, strict=True))).values())
        )

    return _Problem(
        _jacobians.float_outputs(lambda *arrays: f(*placed(arrays, leaves))),
        [leaves[i] for i in moving],
        ["xs" + jax.tree_util.keystr(found[i][0]) for i in moving],
        lambda values: placed(values, [None] * len(leaves)),
    )


def _both_jacobians(problem: _Problem, delta: float | None) -> tuple[list[np.ndarray], list[np.ndarray]]:
    slopes = _jacobians.numerical(problem.f, problem.arrays, delta)
    return _jacobians.theoretical(problem.f, problem.arrays), [own.central for own in slopes]


def _pulled_back(f: _jacobians.Function) -> _jacobians.Function:
    """Returns the gradient of `f` for random cotangents.

    They vary with the outputs, so that the VJP's dependence on its cotangent is checked too.
    """

    def gradient(*xs: jax.Array) -> list[jax.Array]:
        ys, pull_back = jax.vjp(f, *xs)
        rng = np.random.default_rng(0)
        mixes = [(rng.uniform(0.5, 1.5, y.shape).astype(y.dtype), y) for y in ys]
        return list(pull_back([mix * (1 + y / (1 + (y * y.conj()))) for mix, y in mixes]))

    return gradient


def compute_gradient(
    f: Callable[..., Any], xs: Sequence[Any], delta: float | None = None
) -> tuple[tuple[PyTree, ...], tuple[PyTree, ...]]:
    """Computes the Jacobians of `f` from its gradient and from central differences.

    As in `tf.test.compute_gradient`, each Jacobian has a row per output element and a column per element of
    one input, and a complex element counts as two: its real part, then its imaginary part. Several outputs
    follow one another down the rows, in pytree order; integer and boolean outputs are left out.

    Half-precision inputs are differenced in float32 if `f` accepts that, and otherwise with a longer step.

    Args:
        f: A function of `len(xs)` arguments that returns an array or a pytree of arrays.
        xs: A list of arguments: float or complex arrays, or pytrees of them, whose integers stay fixed.
        delta: The step. The default is 1/1024: more where rounding would swallow that, and less where `f`
            bends within it, as `log` does at a small input.

    Returns:
        `(theoretical, numerical)`, each a tuple with one NumPy matrix per input, in that input's real dtype.
        A pytree gets a pytree of matrices.

    Raises:
        InvalidArgumentError: If an argument or the result holds no floats, or `delta` is not a usable step.

    Examples:
        >>> import xlaops.testing
        >>> theoretical, numerical = xlaops.testing.compute_gradient(
        ...     lambda x: xlaops.gather(x, [1, 1, 0]), [[2.0, 3.0]]
        ... )
        >>> theoretical[0].tolist() == numerical[0].tolist() == [[0, 1], [0, 1], [1, 0]]
        True
    """
    problem = _read(f, xs, delta)
    theoretical, numerical = (
        problem.like_arguments(
            [m.astype(jnp.finfo(x.dtype).dtype) for m, x in zip(matrices, problem.arrays, strict=True)]
        )
        for matrices in _both_jacobians(problem, delta)
    )
    return theoretical, numerical


def compute_gradient_error(f: Callable[..., Any], xs: Sequence[Any], delta: float | None = None) -> float:
    """Returns the largest absolute difference between the Jacobians of `compute_gradient`.

    The result is NaN if either holds a NaN, so that `error < limit` fails.

    Args:
        f: The function.
        xs: Its arguments, as in `compute_gradient`.
        delta: The step of the finite differences.

    Returns:
        A Python float.

    Raises:
        InvalidArgumentError: As `compute_gradient` does.

    Examples:
        >>> import xlaops.testing
        >>> xlaops.testing.compute_gradient_error(lambda x, y: x * y, [2.0, 3.0]) < 1e-3
        True
    """
    pairs = zip(*_both_jacobians(_read(f, xs, delta), delta), strict=True)
    errors = [np.max(np.abs(theoretical - numerical), initial=0) for theoretical, numerical in pairs]
    return float(np.max(errors))


def assert_gradients_close(
    f: Callable[..., Any],
    xs: Sequence[Any],
    delta: float | None = None,
    *,
    rtol: float | None = None,
    atol: float | None = None,
    order: int = 1,
) -> None:
    """Asserts that the Jacobians of `compute_gradient` agree, and tells a wrong VJP from a kink.

    Args:
        f: A function of `len(xs)` arguments that returns an array or a pytree of arrays.
        xs: A list of arguments: float or complex arrays, or pytrees of them, whose integers stay fixed.
        delta: The step of the finite differences.
        rtol: The relative tolerance. The default follows each input's dtype: 3e-2 for bfloat16, 5e-3 for
            float16, 2e-3 for float32 and 1e-5 for float64.
        atol: The absolute tolerance. The default follows the size of the Jacobian's entries, however small
            they are, and allows for the error of the differences. To keep that error small, the check is
            repeated in double precision if `f` takes that.
        order: The highest derivative to check, from 1 to 4.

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
    function, arrays, names, _ = _read(f, xs, delta)
    for reached in range(1, as_positive(order, "order", 4) + 1):
        if failures := _verdicts.judge(function, dict(zip(names, arrays, strict=True)), delta, rtol, atol):
            raise AssertionError(f"At order {reached}: " * (reached > 1) + "\n".join(failures))
        function = _pulled_back(function)
