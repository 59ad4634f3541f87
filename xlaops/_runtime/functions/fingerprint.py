"""Cache keys for Python objects, which keep none of them alive."""

import collections
import enum
import functools
import hashlib
import logging
import sys
import sysconfig
import types
import weakref
from typing import Any

import jax
import numpy as np

from xlaops._core.arrays import is_variable
from xlaops._core.objects import filled_slots, names_in

_PLAIN = frozenset([type(None), bool, int, str, bytes, types.CodeType])
_LIBRARIES = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})


@functools.lru_cache(maxsize=1024)
def _is_users(module: str | None) -> bool:
    """Tells whether a module is the user's own, whose globals and classes may change between calls."""
    if module is None or module.partition(".")[0] in ("xlaops", *sys.stdlib_module_names):
        return module == "__main__"
    return not (getattr(sys.modules.get(module), "__file__", None) or "").startswith(_LIBRARIES)


def _attributes(value: object) -> list[Any]:
    """Returns the names and values of an object's attributes, whether it has a dict or slots."""
    found = dict(getattr(value, "__dict__", ())) | {slot.__name__: x for slot, x in filled_slots(value)}
    return [part for item in found.items() for part in item]


def _contents(value: object) -> list[Any]:
    """Returns what a container, a partial or any other object holds."""
    items: list[Any] = []
    if isinstance(value, dict | types.MappingProxyType):
        items = [part for item in value.items() for part in item]
    elif isinstance(value, tuple | list | set | frozenset | collections.deque | bytearray):
        items = list(value)
    elif isinstance(value, functools.partial):
        items = [value.func, value.args, value.keywords]
    elif isinstance(value, property):
        items = [value.fget]
    elif isinstance(value, staticmethod | classmethod):
        items = [value.__func__]
    return items + _attributes(value)


def _surroundings(function: types.FunctionType) -> list[Any]:
    """Returns a function's code and what it closes over; for the user's own, also the globals it names."""
    found: list[Any] = [function.__code__, function.__defaults__, function.__kwdefaults__]
    found += [x for cell in function.__closure__ or () for _, x in filled_slots(cell)]
    if _is_users(function.__globals__.get("__name__")):
        names = list(dict.fromkeys(names_in(function.__code__)))
        found += [function.__globals__[name] for name in names if name in function.__globals__]
        for module in [x for x in found if isinstance(x, types.ModuleType) and _is_users(x.__name__)]:
            found += [vars(module)[name] for name in names if name in vars(module)]
    return found


def _is_hashable(value: object) -> bool:
    try:
        hash(value)
    except TypeError:
        return False
    return True


class Fingerprint:
    """What a traced program may depend on in a Python object, as a hashable key.

    Numbers, strings and other values count by equality, and other objects by identity. The key is valid for
    as long as its `anchors` live. An object that cannot be referred to weakly counts by its contents.

    Args:
        value: The object.
        deep: Whether every object counts by its present contents, so that a change anywhere inside shows.
    """

    def __init__(self, value: object, *, deep: bool = False) -> None:
        self.anchors: list[Any] = []
        self._tokens: list[Any] = []
        seen: dict[int, tuple[int, object]] = {}
        pending = [value]
        while pending:
            value = pending.pop()
            if type(value) in _PLAIN or isinstance(value, np.dtype | enum.Enum):
                self._tokens.append((type(value), value))
            elif isinstance(value, float | complex | np.generic):
                self._tokens.append((type(value), repr(value)))  # NaN equals itself, and -0.0 is not 0.0.
            elif id(value) in seen:
                self._tokens.append(seen[id(value)][0])
            else:
                if not isinstance(value, tuple):  # Equal tuples are one object or several by chance.
                    seen[id(value)] = len(seen), value
                parts = self._look_into(value) if deep else self._look_at(value)
                self._tokens.append(len(parts))
                pending += parts
        self.key = tuple(self._tokens)

    def _by_identity(self, value: object) -> list[Any]:
        self.anchors.append(value)
        self._tokens.append((object, id(value)))
        return []

    def _by_value(self, value: object) -> list[Any]:
        if not _is_hashable(value):
            return self._by_identity(value)
        self._tokens.append((type(value), value))
        return []

    def _look_at(self, value: Any) -> list[Any]:
        if isinstance(value, types.MethodType):
            return [value.__func__, value.__self__]
        if isinstance(value, tuple | list | dict | set | frozenset):
            return [type(value), *_contents(value)]
        if type(value).__eq__ is not object.__eq__ and not is_variable(value) and _is_hashable(value):
            if not any(map(is_variable, Fingerprint(value, deep=True).anchors)):
                return self._by_value(value)
        elif can_refer_weakly(value):
            return self._by_identity(value)
        parts = _contents(value)
        return [type(value), *parts] if parts else self._by_identity(value)

    def _look_into(self, value: Any) -> list[Any]:
        if isinstance(value, types.MethodType):
            return [value.__func__, value.__self__]
        if isinstance(value, types.FunctionType):
            return _surroundings(value)
        if isinstance(value, type):
            self._by_identity(value)
            own = (vars(kind) for kind in value.__mro__ if _is_users(kind.__module__))
            return [x for names in own for name, x in names.items() if callable(x) or name[:2] != "__"]
        if isinstance(value, np.ndarray):
            if value.dtype.hasobject:
                return [value.shape, *value.flat]
            return [value.shape, value.dtype, hashlib.blake2b(value.tobytes()).digest()]
        if is_variable(value) or isinstance(value, jax.Array | jax.Ref | types.ModuleType | logging.Logger):
            return self._by_identity(value)
        parts = _contents(value)
        if not parts and not isinstance(value, tuple | list | dict | set) and not hasattr(value, "__dict__"):
            return self._by_value(value)
        return [type(value), *parts]


def can_refer_weakly(value: object) -> bool:
    """Tells whether `weakref.ref` takes an object."""
    try:
        weakref.ref(value)
    except TypeError:
        return False
    return True
