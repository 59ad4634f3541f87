"""Making Ctrl-C wait while a buffer has been donated and its successor is not yet stored.

JAX stores that successor from Python code, where a signal's handler may raise, so the handlers are set aside
for that long. Blocking the signal would not do: one of XLA's threads would take it, and Python would still
run the handler. Nor would a worker thread, which lacks the caller's JAX settings and its order of prints.
"""

import _signal  # type: ignore[import-not-found,unused-ignore]  # `signal` wraps it in enums, at ten times the cost.
import contextlib
import ctypes
import functools
import itertools
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any

Handler = Callable[[int, Any], Any]

_SIGNALS = sorted(_signal.valid_signals())
_SIGACTION = ctypes.PyDLL(None).sigaction if os.name == "posix" else lambda *_: 0
_Action = ctypes.c_void_p * 64  # Room for any system's `struct sigaction`, whose fields are never read here.


def _set_python_handler(number: int, handler: Handler) -> None:
    """Changes what Python calls for a signal, and keeps what the operating system calls.

    `signal.signal` resets both, which would undo `faulthandler.register`, `signal.siginterrupt` and the
    handler of any C library.
    """
    action = _Action()
    _SIGACTION(number, None, action)
    try:
        _signal.signal(number, handler)
    finally:
        _SIGACTION(number, action, None)


def _runs_handlers() -> bool:
    return threading.current_thread() is threading.main_thread()


class HeldSignals:
    """A block in which Python's signal handlers do not run. Those that were due run when it ends."""

    active: "HeldSignals | None" = None

    def __init__(self) -> None:
        self._aside: list[tuple[int, Handler, Handler]] = []  # A signal, its handler and the stand-in.
        self._due: list[Callable[[], Any]] = []

    def _postpone(self, handler: Handler, number: int, frame: Any) -> None:
        if HeldSignals.active is self:
            self._due.append(functools.partial(handler, number, frame))
        else:  # Code inside the block, such as a callback, has saved this stand-in and installed it again.
            handler(number, frame)

    def _hold(self) -> None:
        HeldSignals.active = self
        for number in itertools.compress(_SIGNALS, map(callable, map(_signal.getsignal, _SIGNALS))):
            handler = _signal.getsignal(number)
            stand_in = functools.partial(self._postpone, handler)
            self._aside.append((number, handler, stand_in))
            _set_python_handler(number, stand_in)

    def _release(self) -> None:
        try:
            while self._aside:
                number, handler, stand_in = self._aside[-1]
                if _signal.getsignal(number) is stand_in:  # A handler that the block has set stays.
                    _set_python_handler(number, handler)
                self._aside.pop()
            HeldSignals.active = None
            while self._due:
                self._due.pop(0)()
        except BaseException:  # One handler has raised. The others must still be put back, and run.
            self._release()
            raise

    def __enter__(self) -> None:
        if HeldSignals.active is None and _runs_handlers():
            try:
                self._hold()
            except BaseException:
                self._release()
                raise

    def __exit__(self, *_: object) -> None:
        if HeldSignals.active is self:
            self._release()


@contextlib.contextmanager
def interruptible() -> Iterator[None]:
    """Lifts `HeldSignals` for a block that has donated nothing, such as the tracing of a user's function."""
    if (held := HeldSignals.active) is None or not _runs_handlers():
        yield
        return
    try:
        held._release()
        yield
    finally:
        held._hold()
