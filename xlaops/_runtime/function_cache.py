"""Compiling any Python callable once, for as long as it lives."""

import contextlib
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from xlaops._core.arrays import as_array
from xlaops._core.errors import InvalidArgumentError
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
    return static, *map(placed, leaves)


@contextlib.contextmanager
def explain_device_conflicts() -> Iterator[None]:
    """Rewords JAX's refusal to run one program on arrays that are on different devices."""
    try:
        yield
    except ValueError as error:
        if not str(error).startswith("Received incompatible devices"):
            raise
        raise InvalidArgumentError(
            "One compiled program cannot use several devices. An xlaops.device scope moves array arguments, "
            f"but a Variable stays where it was made: make it in the same scope. JAX says: {error}"
        ) from None
