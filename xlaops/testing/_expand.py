"""Turns one test into two, one for each mode.

A unittest method becomes two methods, `<name>_eager` and `<name>_xla`. A plain pytest test gets a parameter.
State lives in function attributes, which `functools.wraps` carries through other decorators.
"""

import functools
import inspect
import sys
import unittest
from collections.abc import Callable, Iterator
from typing import Any

from xlaops._core.ops import XLA_MODE, xla_mode

MODES = ("eager", "xla")
PARAMETER = "xlaops_mode"  # The pytest parameter that holds a plain test's mode.
BOTH = "_xlaops_both_modes"  # Set on a test or class that is to run in both modes.
MODE = "_xlaops_mode"  # Set on a generated unittest method: its one mode.
REASON = "_xlaops_xla_disabled"  # Set on a test or class that skips XLA mode: why.

Test = Callable[..., Any]


def reason_to_skip(test: Test, instance: object = None) -> str | None:
    """Returns why the test, its class or its module is disabled in XLA mode, or None."""
    classes = type(instance).__mro__ if instance is not None else ()
    for holder in (test, *classes, sys.modules.get(test.__module__)):
        attributes = getattr(holder, "__dict__", {})
        if REASON in attributes:
            return attributes[REASON]
        marks = attributes.get("pytestmark", [])
        for mark in marks if isinstance(marks, list | tuple) else [marks]:
            if mark.name == "disable_xla":
                return mark.args[0] if mark.args else mark.kwargs.get("reason", "no reason given")
    return None


def skip(reason: str) -> None:
    raise unittest.SkipTest(f"Disabled in XLA mode: {reason}")


def _run(mode: str, test: Test, wrapper: Test, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    # Runners pass everything but `self` by keyword.
    if mode == "xla" and (reason := reason_to_skip(wrapper, args[0] if args else None)):
        skip(reason)
    with xla_mode(mode == "xla"):
        return test(*args, **kwargs)


def with_mode_parameter(test: Test) -> Test:
    """Flags a function for both modes, and parametrizes it in case pytest runs it as a plain test."""
    if getattr(test, BOTH, False):
        return test

    @functools.wraps(test)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if mode := kwargs.pop(PARAMETER, None):
            return _run(mode, test, wrapper, args, kwargs)
        if XLA_MODE.get() is None:
            raise TypeError(
                f"{test.__qualname__} runs in both modes, but its runner chose neither. Run it with pytest, "
                "or make it a method of a TestCase."
            )
        return test(*args, **kwargs)

    setattr(wrapper, BOTH, True)
    pytest = sys.modules.get("pytest")
    if pytest is None:
        return wrapper
    signature = inspect.signature(test)
    parameters = [
        *signature.parameters.values(),
        inspect.Parameter(PARAMETER, inspect.Parameter.KEYWORD_ONLY),
    ]
    wrapper.__dict__["__signature__"] = signature.replace(parameters=sorted(parameters, key=lambda p: p.kind))
    return pytest.mark.parametrize(PARAMETER, MODES)(wrapper)


def _in_mode(test: Test, name: str, mode: str) -> Test:
    @functools.wraps(test)
    def method(*args: Any, **kwargs: Any) -> Any:
        return _run(mode, test, method, args, kwargs)

    method.__name__ = name
    setattr(method, MODE, mode)
    return method


class _Replaced:
    """Hides a method from test loaders, which look at the class, while `super().test_x()` still finds it."""

    def __init__(self, test: Test) -> None:
        self._test = test

    def __get__(self, instance: object, owner: type | None = None) -> Test | None:
        return None if instance is None else functools.partial(self._test, instance)


def _expand(cls: type) -> None:
    every_test = getattr(cls, BOTH, False)
    descriptions = getattr(
        cls, "_test_params_reprs", {}
    )  # What absl prints after a parameterized test's name.
    for name in [name for name in dir(cls) if name.startswith("test")]:
        test = inspect.getattr_static(cls, name)
        variants = {mode: f"{name}_{mode}" for mode in MODES}
        if isinstance(test, _Replaced) or hasattr(test, MODE):
            continue
        if not inspect.isfunction(test) or not (every_test or hasattr(test, BOTH)):
            # An override, or `test_x = None`, also retires the two methods inherited under that name.
            for variant in variants.values():
                if hasattr(getattr(cls, variant, None), MODE):
                    setattr(cls, variant, None)
        elif not issubclass(cls, unittest.TestCase):
            setattr(cls, name, with_mode_parameter(test))
        else:
            setattr(cls, name, _Replaced(test))
            for mode, variant in variants.items():
                setattr(cls, variant, _in_mode(test, variant, mode))
                if name in descriptions:
                    descriptions[variant] = descriptions[name]


def expand_class(cls: type) -> None:
    """Doubles the flagged tests of a class, and of every class later derived from it."""
    _expand(cls)
    own_hook = cls.__dict__.get("__init_subclass__")

    def init_subclass(subclass: type, **kwargs: Any) -> None:
        if own_hook is None:
            super(cls, subclass).__init_subclass__(**kwargs)  # type: ignore[arg-type]
        else:
            own_hook.__get__(None, subclass)(**kwargs)
        _expand(subclass)

    cls.__init_subclass__ = classmethod(init_subclass)  # type: ignore[assignment, method-assign]


class _ExpandOwner:
    def __set_name__(self, owner: type, name: str) -> None:
        delattr(owner, name)
        expand_class(owner)


def expand_class_being_defined() -> None:
    """Arranges for `expand_class` to run on the class whose body is executing, if there is one.

    A decorated method cannot do this with a `__set_name__` of its own, because `parameterized` may wrap it.
    """
    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_flags & inspect.CO_OPTIMIZED:  # That is, a function's frame.
        frame = frame.f_back
    if frame is not None and "__qualname__" in frame.f_locals:
        frame.f_locals["_xlaops_expand_owner"] = _ExpandOwner()


class EachTest:
    """Applies a decorator to each test that absl's `parameterized` generates."""

    def __init__(self, tests: Any, decorator: Callable[[Test], Test]) -> None:
        self._tests = tests
        self._decorator = decorator

    def __iter__(self) -> Iterator[Test]:
        return map(self._decorator, self._tests)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._tests(*args, **kwargs)  # absl's own error about a class that is not parameterized.
