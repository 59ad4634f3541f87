"""Compiling any Python callable once, for as long as it lives."""

import contextlib
import re
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from xlaops._core.arrays import as_array, strings_under_jit
from xlaops._core.errors import InvalidArgumentError, UnimplementedError
from xlaops._core.placement import place
from xlaops._runtime.call_arguments import Static, is_variable

_COMPILED: dict[tuple[int, ...], Any] = {}


def _refer(part: object, on_death: Callable[[Any], Any]) -> Callable[[], Any]:
    try:
        return weakref.ref(part, on_death)
    except TypeError:  # It cannot be referred to weakly, so it has to stay.
        return lambda: part


def _jit(name: str, parts: list[Callable[[], Any]]) -> Any:
    def run(static: Static, *arrays: Any) -> Any:
        args, kwargs = static.join(arrays)
        function, *instance = (part() for part in parts)
        result = function(*instance, *args, **kwargs)
        return jax.tree.map(lambda x: x.__jax_array__() if is_variable(x) else x, result, is_leaf=is_variable)

    run.__name__ = run.__qualname__ = name
    return jax.jit(run, static_argnums=0)


def compiled(function: Callable[..., Any]) -> Any:
    """Returns `function` jitted, to be called on what `flatten_call` returns. It keeps no object alive."""
    parts = (function.__func__, function.__self__) if isinstance(function, types.MethodType) else (function,)
    key = tuple(map(id, parts))
    if key not in _COMPILED:
        name, cache = getattr(function, "__name__", type(function).__name__), _COMPILED
        _COMPILED[key] = _jit(name, [_refer(part, lambda _: cache.pop(key, None)) for part in parts])
    return _COMPILED[key]


def placed(leaf: Any) -> Any:
    """Moves an array to the device of the scope. A Variable cannot move."""
    if isinstance(leaf, np.ndarray | np.generic):
        leaf = as_array(leaf, "An argument")
    return leaf if isinstance(leaf, jax.Ref) else place([leaf])[0]


def flatten_call(args: Any, kwargs: Any) -> tuple[Any, ...]:
    """Returns what is static in a call, then its arrays, on the device of the scope."""
    static, leaves = Static.split((args, kwargs))
    if any(isinstance(leaf, np.ndarray) for leaf in static.leaves):
        raise strings_under_jit()
    return static, *map(placed, leaves)


@contextlib.contextmanager
def explained_refusals() -> Iterator[None]:
    """Rewords JAX's refusals to run a program on several devices, or to reach a ref in two ways."""
    try:
        yield
    except Exception as error:
        kind, text = type(error).__name__, str(error)
        if kind == "DeviceAssignmentMismatchError" or text.startswith("Received incompatible devices"):
            raise InvalidArgumentError(
                "One compiled program cannot use several devices. Array arguments and the weights of a cell "
                "are moved, but a Variable or an array that is closed over stays where it was made: make it "
                f"in the same xlaops.device scope. JAX says: {text}"
            ) from None
        if kind == "ValueError" and re.search("only one reference to a mutable|both closed over and", text):
            raise UnimplementedError(
                "JAX cannot pass a Variable to a compiled function twice, or to one that also closes over "
                "it. Pass it once, or only close over it."
            ) from None
        raise
