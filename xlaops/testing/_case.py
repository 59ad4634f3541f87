"""The base class for tests."""

import contextlib
import re
import unittest
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from absl.testing import parameterized

from xlaops._core.arrays import PyTree
from xlaops._core.errors import OpError
from xlaops._core.ops import xla_mode
from xlaops.testing import _compare, _expand
from xlaops.testing._gradients import assert_gradients_close


class TestCase(parameterized.TestCase):
    """absl's parameterized test case, with assertions for arrays, op errors and gradients.

    `setUp` and `tearDown` run in the same mode as their test.

    Examples:
        >>> import xlaops.testing
        >>> case = xlaops.testing.TestCase()
        >>> case.assertAllClose(xlaops.scatter_nd([[1], [1]], [0.1, 0.2], [2]), [0.0, 0.3])
        >>> with case.assertRaisesOpError("does not index into shape"):
        ...     xlaops.scatter_nd([[2]], [1.0], [2])
    """

    def run(self, result: unittest.TestResult | None = None) -> unittest.TestResult | None:
        """Runs the test, with its fixtures, in its mode."""
        test = getattr(type(self), self._testMethodName, None)
        if test is None or getattr(test, _expand.MODE, None) != "xla":
            return super().run(result)
        if reason := _expand.reason_to_skip(test, self):  # Skip before the fixtures, which may not suit XLA.
            self.setUp = lambda: _expand.skip(reason)  # type: ignore[method-assign]
        with xla_mode(True):
            return super().run(result)

    def evaluate(self, tensors: PyTree) -> PyTree:
        """Waits for a pytree of arrays and Variables, and returns the same structure of NumPy arrays."""
        return _compare.to_host(tensors)

    def assertAllClose(
        self,
        a: PyTree,
        b: PyTree,
        rtol: float | None = None,
        atol: float | None = None,
        msg: str | None = None,
    ) -> None:
        """Asserts that shapes are equal and that `|a - b| <= atol + rtol * |b|` everywhere. NaN equals NaN.

        Args:
            a: An array-like, or a list, tuple or dict of arrays.
            b: The same.
            rtol: The relative tolerance. The default follows the less precise dtype of each pair: 1e-2 for
                bfloat16, 1e-3 for float16, 1e-6 for float32, 1e-12 for float64, 0 for integers.
            atol: The absolute tolerance, with the same default.
            msg: Added to the failure message.
        """
        if found := list(_compare.differences(self.evaluate(a), self.evaluate(b), rtol, atol)):
            self.fail("\n".join([*found, msg] if msg else found))

    def assertAllEqual(self, a: PyTree, b: PyTree, msg: str | None = None) -> None:
        """Asserts that shapes and values are equal. NaN equals NaN, and a str equals its UTF-8 bytes."""
        self.assertAllClose(a, b, rtol=0, atol=0, msg=msg)

    @contextlib.contextmanager
    def assertRaisesOpError(
        self, expected_err_re_or_predicate: str | re.Pattern[str] | Callable[[Exception], bool]
    ) -> Iterator[None]:
        """Asserts that the block raises an `OpError`.

        Under jit, `bad_indices_policy="ERROR"` reports through JAX's own exception, which counts too. Call
        `evaluate` on the result inside the block, because JAX may raise only when the result is read.

        Args:
            expected_err_re_or_predicate: A pattern to find in the message, or a predicate on the exception.
        """
        expected = expected_err_re_or_predicate
        try:
            yield
        except (OpError, jax.errors.JaxRuntimeError, ValueError) as error:
            if not isinstance(error, OpError) and "xlaops" not in str(error):
                raise
            if not (expected(error) if callable(expected) else re.search(expected, str(error))):
                self.fail(f"The op error does not match {expected!r}: {error}")
        else:
            self.fail(f"No op error was raised; expected one matching {expected!r}.")

    def assertGradientsClose(
        self,
        f: Callable[..., Any],
        xs: Sequence[Any],
        delta: float | None = None,
        *,
        rtol: float | None = None,
        atol: float | None = None,
    ) -> None:
        """Asserts that the gradient of `f` agrees with finite differences; see `assert_gradients_close`."""
        assert_gradients_close(f, xs, delta, rtol=rtol, atol=atol)
