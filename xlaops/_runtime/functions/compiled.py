"""Compiling any Python callable once, for as long as it and its static arguments live."""

import contextlib
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import Any, Generic, TypeVar

import jax
import numpy as np

from xlaops._compat import probes
from xlaops._core.arrays import as_array, read_variables, strings_under_jit
from xlaops._core.errors import InvalidArgumentError
from xlaops._core.placement import place
from xlaops._core.trees import split
from xlaops._runtime.functions.fingerprint import Fingerprint, can_refer_weakly
from xlaops._runtime.functions.program import Program
from xlaops._runtime.variables import guards
from xlaops._runtime.variables.variable import made_for_one_call

T = TypeVar("T")

_MOST_PROGRAMS = 4096  # As many as JAX itself keeps.


class WeakCache(Generic[T]):
    """Values by fingerprint. Each goes when one of its anchors dies, or when it is the oldest of too many."""

    def __init__(self) -> None:
        self._entries: dict[Hashable, tuple[T, list[Any]]] = {}
        self._lock = threading.RLock()

    def get(self, fingerprint: Fingerprint, extra: Hashable, make: Callable[[], T]) -> T:
        """Returns the value for a fingerprint and a further key, which `make` makes if there is none."""
        key, entries = (fingerprint.key, extra), self._entries
        if (entry := entries.get(key)) is not None:
            return entry[0]
        with self._lock:
            if len(entries) >= _MOST_PROGRAMS:
                entries.pop(next(iter(list(entries))), None)
            anchors = [
                weakref.ref(x, lambda _: entries.pop(key, None)) if can_refer_weakly(x) else x
                for x in fingerprint.anchors
            ]
            return entries.setdefault(key, (make(), anchors))[0]

    def discard(self, fingerprint: Fingerprint, extra: Hashable) -> None:
        """Removes a value, if it is there."""
        self._entries.pop((fingerprint.key, extra), None)


_PROGRAMS: WeakCache[Program] = WeakCache()


class CompiledCall:
    """A call of `function(*args, **kwargs)` as one program, with its arrays traced and the rest static.

    Args:
        function: Any callable.
        args: Its positional arguments.
        kwargs: Its keyword arguments.
        deep: Whether a change inside a static object compiles the function again.
    """

    def __init__(self, function: Callable[..., Any], args: Any, kwargs: Any, *, deep: bool = False) -> None:
        self._function, self._deep = function, deep
        self._static, self.arrays = split((args, kwargs))
        if any(isinstance(leaf, np.ndarray) for leaf in self._static.leaves):
            raise strings_under_jit()
        self._was_traced = False
        name = getattr(function, "__name__", type(function).__name__)
        self._key = self._describe()
        self._program = _PROGRAMS.get(*self._key, lambda: Program(name))

    def _describe(self) -> tuple[Fingerprint, Hashable]:
        if self._deep:
            skeleton = self._static.join([None] * len(self.arrays))
            return Fingerprint([self._function, skeleton], deep=True), None
        return Fingerprint([self._function, *self._static.leaves]), self._static.structure

    def _body(self, *arrays: Any) -> Any:
        self._was_traced = True
        args, kwargs = self._static.join(arrays)
        with made_for_one_call():
            return read_variables(self._function(*args, **kwargs))

    def trace(self) -> tuple[Any, Any]:
        """Returns the jaxpr and the shapes of its result, and runs nothing."""
        return self._program.trace(self._body, *self.arrays)

    def run(self) -> Any:
        """Returns the function's result, in which each Variable has been read."""
        result = self._program.run(self._body, *self.arrays)
        if self._deep and self._was_traced:  # Tracing may have changed what it logs to, or counts in.
            _PROGRAMS.discard(*self._key)
            _PROGRAMS.get(*self._describe(), lambda: self._program)
        return result


def placed(leaf: Any) -> Any:
    """Moves an array to the device of the scope. A Variable cannot move."""
    if isinstance(leaf, np.ndarray | np.generic):
        leaf = as_array(leaf, "An argument")
    return leaf if isinstance(leaf, jax.Ref) else place([leaf])[0]


def call_in_scope(function: Callable[..., Any], args: Any, kwargs: Any) -> CompiledCall:
    """Prepares a call, with its arrays on the device of the scope."""
    call = CompiledCall(function, args, kwargs)
    call.arrays = list(map(placed, call.arrays))
    return call


@contextlib.contextmanager
def explained_refusals() -> Iterator[None]:
    """Rewords JAX's refusals to run a program on several devices, or to reach a ref in two ways."""
    try:
        yield
    except Exception as error:
        if probes.is_refusal(error, "several devices"):
            raise InvalidArgumentError(
                "One compiled program cannot use several devices. Array arguments and the weights of a cell "
                "are moved, but a Variable or an array that is closed over stays where it was made: make it "
                f"in the same xlaops.device scope. JAX says: {error}"
            ) from None
        if probes.is_refusal(error, "ref reached twice"):
            raise guards.reached_twice() from None
        raise
