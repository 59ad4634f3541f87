"""Settings that hold for a block.

The determinism switch is part of `jax.jit`'s cache key, so functions jitted earlier follow it.
"""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import TypeVar

import jax

T = TypeVar("T")

_DETERMINISM = jax.make_user_context(False)


@contextlib.contextmanager
def setting(variable: contextvars.ContextVar[T], value: T) -> Iterator[None]:
    """Sets a context variable for a block."""
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def enable_op_determinism() -> None:
    """Makes every value and gradient reproducible to the bit on a given backend, in all threads.

    Examples:
        >>> import xlaops
        >>> xlaops.config.enable_op_determinism()
        >>> xlaops.config.is_op_determinism_enabled()
        True
        >>> xlaops.config.disable_op_determinism()
    """
    _DETERMINISM.set_global(True)


def disable_op_determinism() -> None:
    """Lets accelerators add in any order again, which is the default.

    Examples:
        >>> import xlaops
        >>> xlaops.config.disable_op_determinism()
        >>> xlaops.config.is_op_determinism_enabled()
        False
    """
    _DETERMINISM.set_global(False)


def is_op_determinism_enabled() -> bool:
    """Tells whether ops called from this thread use ordered sums.

    Returns:
        True if determinism is on.

    Examples:
        >>> import xlaops
        >>> xlaops.config.is_op_determinism_enabled()
        False
    """
    return bool(_DETERMINISM.value)


@contextlib.contextmanager
def op_determinism(enabled: bool = True) -> Iterator[None]:
    """Sets the switch for a block in this thread. Inside, it overrides the global setting.

    Args:
        enabled: Whether determinism is on inside the block.

    Returns:
        A context manager, which is also a decorator.

    Examples:
        >>> import xlaops
        >>> with xlaops.config.op_determinism():
        ...     xlaops.scatter_nd([[0], [0]], [1.0, 2.0], [1]).tolist()
        [3.0]
    """
    with _DETERMINISM(bool(enabled)):
        yield
