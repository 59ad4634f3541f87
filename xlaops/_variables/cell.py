"""The storage behind a Variable.

A cell starts as a plain array that each write donates, since JAX dispatches that far faster than
a call with a `jax.Ref`. The first time a trace needs it, it moves into a ref for good, so that compiled
functions and eager code share one buffer.
"""

import itertools
import threading
import weakref
from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import numpy as np

from xlaops._compat import probes
from xlaops._compat.bits import to_bits
from xlaops._core.arrays import is_traced, strings_under_jit
from xlaops._core.failure import Keepsake, failure_count
from xlaops._core.meshes import replicated
from xlaops._variables import guards
from xlaops._variables.buffers import Access, new_ref, nothing, on_array, on_ref, own_copy, whole
from xlaops._variables.context import VariableAggregation, is_tracing, manual_axes, without_mesh
from xlaops._variables.rescue import Rescue

# Part of jit's cache key, so that functions which captured a lost ref are traced again.
_GENERATION = jax.make_user_context(None)
_BY_REF: "weakref.WeakValueDictionary[int, Cell]" = weakref.WeakValueDictionary()
_BY_SERIAL: "weakref.WeakValueDictionary[int, Cell]" = weakref.WeakValueDictionary()
_SERIALS = itertools.count()
_GUARDED: set["Traits"] = set()  # Those of the cells that some program may refuse indices for.


class Traits(NamedTuple):
    """What a Variable is apart from its value."""

    name: str
    dtype: np.dtype
    trainable: bool
    aggregation: VariableAggregation


class Origin(NamedTuple):
    """Which Variable a cell stands for: a number that no other has, which may be traced, and its sharding."""

    serial: Any
    sharding: Any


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
        self.origin: Origin | None = None
        self._failures_seen = failure_count()
        if self.persistent:
            serial = next(_SERIALS) % 2**31
            self.origin = Origin(np.int32(serial), self.sharding)
            self.rescue = Rescue(self.shape, self.sharding)
            _BY_SERIAL[serial] = self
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

    def keepsake(self) -> Keepsake | None:
        """Returns what a failing program must send to the host for this cell to outlive it.

        None if the trace cannot know whose cell this is, as for an argument of a plain `jax.jit`.
        """
        if self.origin is None:
            return None
        _GUARDED.add(self.traits)
        spec = getattr(self.origin.sharding, "spec", jax.P())
        return Keepsake(_save, spec, self.origin.serial, self.read(whole, None))

    def is_lost(self, *, wait: bool = False) -> bool:
        """Tells whether a computation that held the buffer has failed. `wait` includes running ones."""
        if not self.persistent:
            return False
        if not self._in_ref:
            return self._content.is_deleted()
        if probes.is_deleted(self._content):
            return True
        return (wait or self._failures_seen != failure_count()) and self._is_spoilt()

    def _is_spoilt(self) -> bool:
        """Waits for the value. A program that fails after its call has returned leaves its error there."""
        failures = failure_count()
        try:
            with jax.core.eval_context(), without_mesh():
                on_ref(nothing, None, self.dtype, False)(self._content).block_until_ready()
        except (RuntimeError, ValueError):
            return True
        self._failures_seen = failures
        return False

    def _require_value(self, *, wait: bool = False) -> None:
        if self.is_lost(wait=wait):
            if (value := self.rescue.take()) is None:
                raise guards.lost(self.traits.name)
            self.restore(value)

    def restore(self, value: Any) -> None:
        """Gives a lost cell a new buffer."""
        with self.lock, jax.core.eval_context():
            array = to_bits(own_copy(value, self.sharding))
            self.rescue.clear()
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

    def _traced(self, rule: Access, plan: Hashable, writes: bool, arrays: tuple[Any, ...]) -> Any:
        guards.check_capture(self.traits.name, self.axes, self.persistent)
        constants = (x.copy() if isinstance(x, np.ndarray) else x for x in arrays)
        with self.lock, guards.explained(self.traits.name):
            return on_ref(rule, plan, self.dtype, writes)(self.ref(), *constants)

    def read(self, rule: Access, plan: Hashable, *arrays: Any) -> Any:
        """Returns what `rule` computes from the value, without copying the rest."""
        if is_tracing() or not self.persistent:
            return self._traced(rule, plan, False, arrays)
        with self.lock, without_mesh():
            self._require_value()
            function = (
                on_ref(rule, plan, self.dtype, False) if self._in_ref else on_array(rule, plan, self.dtype)
            )
            return function(self._content, *map(self._near, arrays))

    def write(self, rule: Access, plan: Hashable, *arrays: Any) -> None:
        """Replaces the value, in place, with what `rule` computes from it."""
        if is_tracing() or not self.persistent:
            return self._traced(rule, plan, True, arrays)
        if jax.debug_nans.value or jax.debug_infs.value:  # They would fail after the buffer has been donated.
            with jax.debug_nans(False), jax.debug_infs(False):
                return self.write(rule, plan, *arrays)
        with self.lock, without_mesh():
            # A write queued behind a refusal would be dropped, and the rescued value would then hide that.
            self._require_value(wait=self.traits in _GUARDED)
            if self._in_ref:
                # The call is asynchronous and may borrow the memory of a host array that its owner reuses.
                arrays = tuple(self._near(x.copy() if isinstance(x, np.ndarray) else x) for x in arrays)
                on_ref(rule, plan, self.dtype, True)(self._content, *arrays)
                return None
            function = on_array(rule, plan, self.dtype, self.sharding)
            self._content = function(self._content, *map(self._near, arrays))
            if np.ndarray in map(type, arrays):
                self._content.block_until_ready()


class StringCell(Cell):
    """A NumPy object array of bytes, which no trace can reach."""

    def __init__(self, traits: Traits, content: np.ndarray) -> None:
        self.traits, self.shape, self.dtype = traits, content.shape, content.dtype
        self.persistent, self.sharding, self.origin = True, None, None
        self.lock = threading.RLock()
        self._content = content.copy()

    def is_lost(self, *, wait: bool = False) -> bool:
        return False

    def read(self, rule: Access, plan: Hashable, *arrays: Any) -> Any:
        if is_tracing():
            raise strings_under_jit()
        return rule(plan, self._content, *arrays)

    def write(self, rule: Access, plan: Hashable, *arrays: Any) -> None:
        with self.lock:
            self._content = self.read(rule, plan, *arrays)


def _save(serial: int, position: int, block: np.ndarray) -> None:
    """Keeps a block of a cell whose program is about to fail."""
    if (cell := _BY_SERIAL.get(serial)) is not None:
        cell.rescue.add(position, block)
        _GENERATION.set_global(object())


def cell_of(ref: Any) -> Cell | None:
    """Returns the cell that holds a ref, if one does."""
    return _BY_REF.get(id(ref))
