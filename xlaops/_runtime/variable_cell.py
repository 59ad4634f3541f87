"""The storage behind a Variable.

A cell starts as a plain array that each write donates, since JAX dispatches that far faster than
a call with a `jax.Ref`. The first time a trace needs it, it moves into a ref for good, so that compiled
functions and eager code share one buffer.
"""

import threading
import weakref
from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import numpy as np

from xlaops._core.arrays import is_traced, strings_under_jit, to_bits
from xlaops._runtime import variable_guards as guards
from xlaops._runtime.variable_buffers import Rule, new_ref, on_array, on_ref, own_copy, replicated
from xlaops._runtime.variable_context import VariableAggregation, is_tracing, manual_axes, without_mesh

# Part of jit's cache key, so that functions which captured a lost ref are traced again.
_GENERATION = jax.make_user_context(None)
_BY_REF: "weakref.WeakValueDictionary[int, Cell]" = weakref.WeakValueDictionary()
_RESCUED: list[tuple["Cell | None", "Traits", np.ndarray]] = []


class Traits(NamedTuple):
    """What a Variable is apart from its value."""

    name: str
    dtype: np.dtype
    trainable: bool
    aggregation: VariableAggregation


class Cell:
    """A mutable array: a committed `jax.Array` that nobody else holds, a ref, or a traced ref."""

    def __init__(self, traits: Traits, content: Any) -> None:
        self.traits = traits
        self.shape, self.dtype = content.shape, traits.dtype
        self.persistent = not is_traced(content)
        self.sharding: Any = content.sharding if self.persistent else None
        self.axes = frozenset() if self.persistent else manual_axes()
        self.lock = threading.RLock()
        self._content = content
        self._in_ref = isinstance(content, jax.Ref)
        if self._in_ref:
            _BY_REF[id(content)] = self

    @staticmethod
    def around(traits: Traits, ref: Any) -> "Cell":
        """Returns the one cell of a ref."""
        return _BY_REF.get(id(ref)) or Cell(traits, ref)

    def ref(self) -> Any:
        """Returns the ref, for a trace to capture."""
        with self.lock:
            self._require_value()
            if not self._in_ref:
                self._move_into_ref(self._content)
            return self._content

    def _move_into_ref(self, array: jax.Array) -> None:
        with jax.core.eval_context(), jax.sharding.use_abstract_mesh(jax.typeof(array).sharding.mesh):
            ref = new_ref(array)
        _BY_REF.pop(id(self._content), None)
        self._content, self._in_ref = ref, True
        _BY_REF[id(ref)] = self

    def is_lost(self) -> bool:
        """Tells whether a computation that held the buffer has failed."""
        if not self.persistent:
            return False
        if not self._in_ref:
            return self._content.is_deleted()
        try:
            self._content.unsafe_buffer_pointer()
        except (RuntimeError, ValueError) as error:  # An array on several devices has no one pointer.
            return "deleted" in str(error)
        return False

    def _require_value(self) -> None:
        if _RESCUED:
            _revive()
        if self.is_lost():
            raise guards.lost(self.traits.name)

    def restore(self, value: Any) -> None:
        """Gives a lost cell a new buffer."""
        with self.lock, jax.core.eval_context():
            array = to_bits(own_copy(value, self.sharding))
            if self._in_ref:
                self._move_into_ref(array)
                _GENERATION.set_global(object())
            else:
                self._content = array

    def _near(self, x: Any) -> Any:
        """Moves an argument here from other devices. JAX also checks that all processes agree on it."""
        if isinstance(x, np.ndarray) or not x.committed:
            return x if self.sharding.is_fully_addressable else jax.device_put(x, replicated(self.sharding))
        same_devices = x.sharding is self.sharding or x.sharding.device_set == self.sharding.device_set
        return x if same_devices else jax.device_put(x, replicated(self.sharding))

    def _traced(self, rule: Rule, plan: Hashable, writes: bool, arrays: tuple[Any, ...]) -> Any:
        guards.check_capture(self.traits.name, self.axes, self.persistent)
        constants = (x.copy() if isinstance(x, np.ndarray) else x for x in arrays)
        with self.lock, guards.explained(self.traits.name):
            return on_ref(rule, plan, self.dtype, writes)(self.ref(), *constants)

    def read(self, rule: Rule, plan: Hashable, *arrays: Any) -> Any:
        """Returns what `rule` computes from the value, without copying the rest."""
        if is_tracing() or not self.persistent:
            return self._traced(rule, plan, False, arrays)
        with self.lock, without_mesh():
            self._require_value()
            function = (
                on_ref(rule, plan, self.dtype, False) if self._in_ref else on_array(rule, plan, self.dtype)
            )
            return function(self._content, *map(self._near, arrays))

    def write(self, rule: Rule, plan: Hashable, *arrays: Any) -> None:
        """Replaces the value, in place, with what `rule` computes from it."""
        if is_tracing() or not self.persistent:
            return self._traced(rule, plan, True, arrays)
        # A debugging check would fail after the buffer has been donated.
        with self.lock, without_mesh(), jax.debug_nans(False), jax.debug_infs(False):
            self._require_value()
            if self._in_ref:
                # The call is asynchronous and may borrow the memory of a host array that its owner reuses.
                arrays = tuple(self._near(x.copy() if isinstance(x, np.ndarray) else x) for x in arrays)
                on_ref(rule, plan, self.dtype, True)(self._content, *arrays)
                return
            function = on_array(rule, plan, self.dtype, self.sharding)
            self._content = function(self._content, *map(self._near, arrays))
            if np.ndarray in map(type, arrays):
                self._content.block_until_ready()


class StringCell(Cell):
    """A NumPy object array of bytes, which no trace can reach."""

    def __init__(self, traits: Traits, content: np.ndarray) -> None:
        self.traits, self.shape, self.dtype = traits, content.shape, content.dtype
        self.persistent, self.sharding = True, None
        self.lock = threading.RLock()
        self._content = content.copy()

    def is_lost(self) -> bool:
        return False

    def read(self, rule: Rule, plan: Hashable, *arrays: Any) -> Any:
        if is_tracing():
            raise strings_under_jit()
        return rule(plan, self._content, *arrays)

    def write(self, rule: Rule, plan: Hashable, *arrays: Any) -> None:
        with self.lock:
            self._content = self.read(rule, plan, *arrays)


def rescue(cell: Cell | None, traits: Traits, value: Any) -> None:
    """Keeps the value of a cell whose computation is about to fail. None stands for a jit's argument."""
    _RESCUED.append((cell, traits, np.array(value)))
    _GENERATION.set_global(object())


def _revive() -> None:
    while _RESCUED:
        cell, traits, value = _RESCUED.pop()
        candidates = list(_BY_REF.values()) if cell is None else [cell]
        owners = [c for c in candidates if (c.traits, c.shape) == (traits, value.shape) and c.is_lost()]
        if len(owners) == 1:
            owners[0].restore(value)
