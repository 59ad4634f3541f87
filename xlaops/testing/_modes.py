"""The decorators that choose the modes in which a test runs."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, cast

from xlaops._core.errors import InvalidArgumentError
from xlaops._core.ops import in_xla_mode
from xlaops.testing import _expand

T = TypeVar("T")


def is_xla_enabled() -> bool:
    """Returns whether the running test is in XLA mode, where every op gets tracers.

    Returns:
        True in XLA mode.

    Examples:
        >>> import xlaops.testing
        >>> xlaops.testing.is_xla_enabled()
        False
    """
    return in_xla_mode()


def run_in_eager_and_xla_modes(test: T) -> T:
    """Runs a test, or every test of a class and its subclasses, once in each mode.

    In eager mode ops see concrete arguments. In XLA mode each op call passes its arrays through `jax.jit`,
    so the op sees tracers, while the test itself stays ordinary Python with concrete results.

    A `TestCase` method `test_x` is reported as `test_x_eager` and `test_x_xla`, and a plain pytest test as
    `test_x[eager]` and `test_x[xla]`. This decorator goes above or below absl's `parameterized` ones.

    Args:
        test: A test function, a test method or a test class.

    Returns:
        The decorated test or class.

    Examples:
        >>> import unittest
        >>> import xlaops.testing
        >>> class GatherTest(xlaops.testing.TestCase):
        ...     @xlaops.testing.run_in_eager_and_xla_modes
        ...     def test_rows(self):
        ...         self.assertAllEqual(xlaops.gather([5, 6], [1]), [6])
        >>> unittest.TestLoader().getTestCaseNames(GatherTest)
        ['test_rows_eager', 'test_rows_xla']
    """
    if isinstance(test, type):
        setattr(test, _expand.BOTH, True)
        _expand.expand_class(test)
        return cast(T, test)
    _expand.expand_class_being_defined()
    return _decorate(test, _expand.with_mode_parameter)


def disable_xla(reason: str) -> Callable[[T], T]:
    """Skips a test, or every test of a class, in XLA mode only.

    `@pytest.mark.disable_xla(reason)` does the same.

    Args:
        reason: Why the modes differ. The runner shows it.

    Returns:
        A decorator for a test function, a test method or a test class.

    Raises:
        InvalidArgumentError: If the reason is empty or missing.

    Examples:
        >>> import xlaops.testing
        >>> @xlaops.testing.run_in_eager_and_xla_modes
        ... class BoundsTest(xlaops.testing.TestCase):
        ...     @xlaops.testing.disable_xla("A traced index is dropped, not reported.")
        ...     def test_bad_index(self):
        ...         with self.assertRaisesOpError("is not in"):
        ...             xlaops.gather([5, 6], [2])
    """
    if not isinstance(reason, str) or not reason:
        raise InvalidArgumentError(
            f'`reason` must be a non-empty string, but got {reason!r}. Write @disable_xla("why").',
            "disable_xla",
        )

    def disable_function(test: _expand.Test) -> _expand.Test:
        @functools.wraps(test)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if in_xla_mode() or kwargs.get(_expand.PARAMETER) == "xla":
                _expand.skip(reason)
            return test(*args, **kwargs)

        setattr(wrapper, _expand.REASON, reason)
        return wrapper

    def disable(test: T) -> T:
        if isinstance(test, type):
            setattr(test, _expand.REASON, reason)
            return cast(T, test)
        return _decorate(test, disable_function)

    return disable


def _decorate(test: T, decorator: Callable[[_expand.Test], _expand.Test]) -> T:
    if isinstance(test, Iterable):  # What a `parameterized` decorator returns.
        return cast(T, _expand.EachTest(test, decorator))
    return cast(T, decorator(cast(_expand.Test, test)))
