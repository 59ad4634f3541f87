"""The arrays that a traced function stores outside itself, such as a layer's new parameters or statistics.

Tracing would leave tracers there. They become further results of the program, and are then put in place.
"""

import collections
import functools
import itertools
import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import find_top_trace

from xlaops._compat import probes
from xlaops._core.objects import filled_slots, names_in
from xlaops._jaxpr.tracing import Run
from xlaops._runtime.variables.variable import Variable

_PLAIN = frozenset({int, float, bool, str, bytes, type(None)})
_CONTAINERS = (dict, list, collections.deque)


class _Place(NamedTuple):
    """An item of a container, or a slot whose descriptor is `key`, with what it holds."""

    holder: Any
    key: Any
    value: Any

    def put(self, value: Any) -> None:
        """Goes round the holder's own methods, which may refuse a write or keep a record of it."""
        kind = next((kind for kind in _CONTAINERS if issubclass(type(self.holder), kind)), None)
        (kind.__setitem__(self.holder, self.key, value) if kind else self.key.__set__(self.holder, value))


def _is_jax(module: Any) -> bool:
    return str(module).partition(".")[0] in ("jax", "jaxlib", "numpy")


def _contents(x: Any) -> tuple[Sequence[_Place], Sequence[Any]]:
    """Returns the places in an object, and what else it refers to. It runs none of the object's own code."""
    kind = type(x)
    if issubclass(kind, dict):
        return [_Place(x, key, item) for key, item in list(dict.items(x)) if type(item) not in _PLAIN], ()
    if issubclass(kind, list | collections.deque):
        items = list((list if issubclass(kind, list) else collections.deque).__iter__(x))
        return [_Place(x, i, item) for i, item in enumerate(items) if type(item) not in _PLAIN], ()
    if issubclass(kind, tuple):
        return (), list(tuple.__iter__(x))
    if issubclass(kind, functools.partial):
        return (), (x.func, x.args, x.keywords)
    if kind is types.MethodType:
        return (), (x.__self__, x.__func__)
    if kind is types.FunctionType:
        scope = x.__globals__
        names = () if _is_jax(scope.get("__name__")) else set(names_in(x.__code__))
        named = [_Place(scope, name, scope[name]) for name in sorted(names) if name in scope]
        return named, (x.__closure__, x.__defaults__)
    if issubclass(kind, type | types.ModuleType | Variable) or _is_jax(kind.__module__):
        return (), ()
    slots = [_Place(x, *item) for item in filled_slots(x)]
    calls = [call for base in kind.__mro__ if type(call := vars(base).get("__call__")) is types.FunctionType]
    try:
        return slots, [*calls, object.__getattribute__(x, "__dict__")]
    except AttributeError:
        return slots, calls


def _places(roots: Sequence[Any]) -> list[_Place]:
    """Lists each place that holds JAX's arrays, among all that can be reached from the roots."""
    found, seen, waiting = [], {}, list(roots)
    may_hold: Any = functools.cache(lambda kind: issubclass(kind, tuple) or _is_jax(kind.__module__))
    while waiting:
        if type(x := waiting.pop()) in _PLAIN or id(x) in seen:
            continue
        seen[id(x)] = x
        places, others = _contents(x)
        for place in places:
            if may_hold(type(place.value)) and _arrays(place.value):
                found.append(place)
            waiting.append(place.value)
        waiting += others
    return found


def _arrays(value: Any) -> list[jax.Array]:
    """A tuple cannot change, so its arrays count as those of the place that holds it."""
    kind = type(value)
    if issubclass(kind, tuple):
        return list(itertools.chain.from_iterable(map(_arrays, tuple.__iter__(value))))
    return [value] if _is_jax(kind.__module__) and isinstance(value, jax.Array) else []


def _replaced(value: Any, new: dict[int, jax.Array]) -> Any:
    if issubclass(type(value), tuple) and _arrays(value):
        return tuple.__new__(type(value), [_replaced(item, new) for item in value])
    return new.get(id(value), value)


def keeping_stores(run: Run, roots: Sequence[Any], call: Callable[[], Any]) -> Any:
    """Returns `run(call)`, and leaves arrays wherever `call` stored them, as far as `roots` lead.

    If it fails or is interrupted, each place that held an array holds that one again.
    """
    before = _places(roots)
    stored: list[_Place] = []
    tracers: dict[int, jax.Array] = {}

    def with_stored() -> Any:
        trace = find_top_trace(())
        try:
            result = call()
        finally:
            for place in _places(roots):
                if own := {id(x): x for x in _arrays(place.value) if probes.is_tracer_of(x, trace)}:
                    stored.append(place)
                    tracers.update(own)
        return result, list(tracers.values())

    try:
        result, arrays = run(with_stored)
    except BaseException:
        changed = {(id(place.holder), place.key) for place in stored}
        for place in before:
            if (id(place.holder), place.key) in changed:
                place.put(place.value)
        raise
    new = dict(zip(tracers, arrays, strict=True))
    for place in stored:
        place.put(_replaced(place.value, new))
    return result
