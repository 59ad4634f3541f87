"""A short cut for small eager calls, whose Python costs more than their kernel.

A call with only concrete JAX arrays and plain constants is watched. If all it did was to test some indices
and hand its arrays, unchanged, to one kernel, the next call with the same signature does just that. Whatever
else looks at an array's values must call `forbid`.
"""

import contextvars
from collections.abc import Callable, Hashable, Iterable, Sequence
from operator import itemgetter
from typing import Any

import jax

_MAX_SIGNATURES = 1024
_PLAIN = frozenset([int, bool, str, type(None)])
_INT = frozenset([int])


class _Recording:
    def __init__(self) -> None:
        self.allowed = True
        self.tests: list[tuple[Callable[[Any], bool], Any]] = []
        self.launches: list[tuple[Callable[..., Any], Sequence[Any], Any]] = []


_RECORDING: contextvars.ContextVar[_Recording | None] = contextvars.ContextVar(
    "xlaops_recording", default=None
)


def forbid() -> None:
    """Notes that the present call depends on the values in an array."""
    if (recording := _RECORDING.get()) is not None:
        recording.allowed = False


def note_test(test: Callable[[Any], bool], array: Any) -> None:
    """Notes that the present call may be replayed only for arrays that pass `test`."""
    if (recording := _RECORDING.get()) is not None:
        recording.tests.append((test, array))


def note_launch(compiled: Callable[..., Any], arrays: Sequence[Any], result: Any) -> None:
    """Notes that the present call has run a kernel."""
    if (recording := _RECORDING.get()) is not None:
        recording.launches.append((compiled, arrays, result))


_ARRAY_TYPES: set[type] = set()  # JAX has no public name for the class of its concrete arrays.


def _signature(values: Sequence[Any], names: Iterable[str]) -> Hashable | None:
    key: list[Any] = [jax.enable_x64.value, *names]
    for value in values:
        kind = type(value)
        if kind in _ARRAY_TYPES:
            key.append(value.aval)
        elif kind in _PLAIN:
            key.append((kind, value))
        elif (kind is tuple or kind is list) and _INT.issuperset(map(type, value)):
            key.append((kind, *value))
        elif isinstance(value, jax.Array) and not isinstance(value, jax.core.Tracer):
            _ARRAY_TYPES.add(kind)
            key.append(value.aval)
        else:
            return None
    return tuple(key)


def _recipe(recording: _Recording, values: Sequence[Any], result: Any) -> Any:
    """Returns the tests, the kernel, and where its arrays come from; None if the call did anything else."""
    if not recording.allowed or len(recording.launches) != 1:
        return None
    compiled, arrays, launched = recording.launches[0]
    given = [(id(value), i) for i, value in enumerate(values) if type(value) in _ARRAY_TYPES]
    if launched is not result or sorted(map(id, arrays)) != sorted({identity for identity, _ in given}):
        return None
    position = dict(given)
    if len(position) != len(given) or any(id(array) not in position for _, array in recording.tests):
        return None
    tests = [(test, position[id(array)]) for test, array in recording.tests]
    first, *rest = (position[id(array)] for array in arrays)
    return tests, compiled, itemgetter(first, *rest) if rest else itemgetter(slice(first, first + 1))


class Shortcuts:
    """Calls a function, or replays what it did for the same signature."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._recipes: dict[Hashable, Any] = {}

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Returns `function(*args, **kwargs)`."""
        values = (*args, *kwargs.values()) if kwargs else args
        key = _signature(values, kwargs)
        if key is None:
            return self._function(*args, **kwargs)
        if (recipe := self._recipes.get(key)) is not None:
            tests, compiled, arrays_among = recipe
            for test, i in tests:
                if not test(values[i]):
                    return self._function(*args, **kwargs)
            return compiled(*arrays_among(values))
        forbid()  # An enclosing call would not see what a later replay of this one does.
        recording = _Recording()
        token = _RECORDING.set(recording)
        try:
            result = self._function(*args, **kwargs)
        finally:
            _RECORDING.reset(token)
        if (recipe := _recipe(recording, values, result)) is not None:
            if len(self._recipes) >= _MAX_SIGNATURES:
                self._recipes.clear()
            self._recipes[key] = recipe
        return result
