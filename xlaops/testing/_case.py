"""The base class for tests."""

import contextlib
import re
import tempfile
import types
import unittest
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from absl.testing import absltest

from xlaops._core.arguments import require_default
from xlaops._core.arrays import PyTree
from xlaops._core.errors import InvalidArgumentError, OpError
from xlaops._core.ops import xla_mode
from xlaops._runtime.devices.device import device
from xlaops.testing import _compare, _expand
from xlaops.testing._assertions import ArrayAssertions
from xlaops.testing._devices import is_gpu_available
from xlaops.testing._gradients import assert_gradients_close

Expected = str | re.Pattern[str] | Callable[[Exception], Any]

_INCOMPATIBLE = "[Ii]ncompatible shapes|Dimensions must be equal|required broadcastable shapes|must match"


def _matches(expected: Expected, error: Exception) -> Any:
    if callable(expected):
        return expected(error)
    return re.search(expected, str(error)) or (
        isinstance(error, OpError) and re.search(expected, error.message)
    )


class Session:
    """What `TestCase.session` yields."""

    def run(self, fetches: PyTree, feed_dict: None = None) -> PyTree:
        """Returns `fetches` as NumPy arrays."""
        require_default(
            "Ops run when they are called, so pass them the values.", None, feed_dict=feed_dict or None
        )
        return _compare.to_host(fetches)


def main(argv: Sequence[str] | None = None) -> None:
    """Runs the tests of the main module, as `tf.test.main` does, and exits with their status.

    Args:
        argv: The command line; by default `sys.argv`.
    """
    absltest.main(**({} if argv is None else {"argv": list(argv)}))


class TestCase(ArrayAssertions):
    """absl's parameterized test case, with TensorFlow's sessions and assertions, and one for gradients.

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

    @contextlib.contextmanager
    def session(
        self, graph: None = None, config: None = None, use_gpu: bool = True, force_gpu: bool = False
    ) -> Iterator[Session]:
        """Runs the block's ops on a device, and yields an object whose `run` is `evaluate`.

        Args:
            graph: Must be None.
            config: Must be None.
            use_gpu: Whether to use the first GPU, if there is one. Otherwise the first CPU device is used.
            force_gpu: Whether a missing GPU is an `InvalidArgumentError`.
        """
        require_default("There are no graphs to configure.", None, graph=graph, config=config)
        with device("/gpu:0" if force_gpu or (use_gpu and is_gpu_available()) else "/cpu:0"):
            yield Session()

    def cached_session(
        self, graph: None = None, config: None = None, use_gpu: bool = True, force_gpu: bool = False
    ) -> contextlib.AbstractContextManager[Session]:
        """The same as `session`, which holds nothing to cache."""
        return self.session(graph, config, use_gpu, force_gpu)

    def __getattr__(self, name: str) -> Any:
        """TensorFlow's decorators call `session` as `test_session`, which as a method would run as a test."""
        return self.session if name == "test_session" else object.__getattribute__(self, name)

    def get_temp_dir(self) -> str:
        """Returns a folder of this test's own."""
        if "_temp_dir" not in vars(self):
            self._temp_dir = self.enterContext(tempfile.TemporaryDirectory())
        return self._temp_dir

    def assertRaisesWithPredicateMatch(  # type: ignore[override]
        self, exception_type: Any = None, expected_err_re_or_predicate: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        """Asserts that the block raises an exception of a type, or of a tuple of types, that matches.

        absl's form, with its own keywords or with a function to call, works too.

        Args:
            exception_type: Any other exception fails the test.
            expected_err_re_or_predicate: A pattern to find in the message, or a predicate on the exception.
            *args: A function and its arguments, to call in place of a block.
            **kwargs: Its keywords.
        """
        if args or kwargs:
            given = [x for x in (exception_type, expected_err_re_or_predicate) if x is not None]
            return super().assertRaisesWithPredicateMatch(*given, *args, **kwargs)
        return self._raising(exception_type, expected_err_re_or_predicate)

    @contextlib.contextmanager
    def _raising(self, kinds: Any, expected: Expected) -> Iterator[Any]:
        caught = types.SimpleNamespace(exception=None)
        try:
            yield caught
        except Exception as error:
            if not (isinstance(error, kinds) and _matches(expected, error)):
                self.fail(
                    f"Expected {kinds} that matches {expected!r}, but got {type(error).__name__}: {error}"
                )
            caught.exception = error
        else:
            self.fail(f"Nothing was raised; expected {kinds} that matches {expected!r}.")

    def assertRaisesIncompatibleShapesError(self, exception_type: Any = InvalidArgumentError) -> Any:
        """Asserts that the block fails on shapes that do not fit, in TensorFlow's, JAX's or our words."""
        return self._raising(exception_type, _INCOMPATIBLE)

    @contextlib.contextmanager
    def assertRaisesOpError(self, expected_err_re_or_predicate: Expected) -> Iterator[None]:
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
            if not _matches(expected, error):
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
        order: int = 1,
    ) -> None:
        """Asserts that the gradient of `f` agrees with finite differences; see `assert_gradients_close`."""
        assert_gradients_close(f, xs, delta, rtol=rtol, atol=atol, order=order)
