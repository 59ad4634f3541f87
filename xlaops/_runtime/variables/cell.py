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

from xlaops._compat import probes
from xlaops._core.arrays import is_traced, strings_under_jit, wait_for
from xlaops._core.interrupts import HeldSignals
from xlaops._core.meshes import replicated
from xlaops._core.placement import is_staging
from xlaops._runtime.variables import guards
from xlaops._runtime.variables.buffers import Operation, new_ref, on_array, on_ref, own_copy
from xlaops._runtime.variables.context import (
    REDIRECTION,
    VariableAggregation,
    is_tracing,
    manual_axes,
    without_mesh,
)
from xlaops._xla.bits import to_bits

_BY_REF: "weakref.WeakValueDictionary[int, Cell]" = weakref.WeakValueDictionary()


class Traits(NamedTuple):
    """What a Variable is apart from its value."""

    name: str
    dtype: np.dtype
    trainable: bool
    aggregation: VariableAggregation


class Cell:
    """A mutable array: a committed `jax.Array` that nobody else holds, a ref, or a traced ref.

    Attributes:
        persistent: Whether the content is concrete.
        temporary: Whether a trace made it. One that is neither stands for an argument of a jit.
        escaped: Whether it is known to have outlived that trace.
    """

    escaped = False

    def __init__(self, traits: Traits, content: Any, *, temporary: bool = False) -> None:
        self.traits = traits
        self.shape, self.dtype = content.shape, traits.dtype
        self.persistent, self.temporary = not is_traced(content), temporary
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
        wait_for([probes.buffer_of(ref)])  # It is a copy, for which the memory may run out.
        with HeldSignals():
            _BY_REF.pop(id(self._content), None)
            self._content, self._in_ref = ref, True
            _BY_REF[id(ref)] = self

    def _array(self) -> Any:
        return probes.buffer_of(self._content) if self._in_ref else self._content

    def array(self) -> jax.Array:
        """Returns the stored array of a persistent cell, to pass to a program while the lock is held."""
        self._require_value()
        return self._array()

    def is_lost(self, *, wait: bool = False) -> bool:
        """Tells whether a computation that held the buffer has failed. `wait` includes running ones."""
        if not self.persistent:
            return False
        try:
            if (array := self._array()).is_deleted():
                return True
            if wait or array.is_ready():
                array.block_until_ready()
        except (RuntimeError, ValueError):
            return True
        return False

    def _require_value(self) -> None:
        if self.escaped:
            raise guards.kept(self.traits.name)
        if self.is_lost():
            raise guards.lost(self.traits.name)

    def restore(self, value: Any) -> None:
        """Gives a lost cell a new buffer."""
        with self.lock, jax.core.eval_context(), HeldSignals():
            array = to_bits(own_copy(value, self.sharding))
            if self._in_ref:
                self._move_into_ref(array)
                REDIRECTION.set_global(object())  # Functions that captured the lost ref are traced again.
            else:
                self._content = array

    def _near(self, x: Any) -> Any:
        """Moves an argument here from other devices. JAX also checks that all processes agree on it."""
        if isinstance(x, np.ndarray) or not x.committed:
            return x if self.sharding.is_fully_addressable else jax.device_put(x, replicated(self.sharding))
        same_devices = x.sharding is self.sharding or x.sharding.device_set == self.sharding.device_set
        return x if same_devices else jax.device_put(x, replicated(self.sharding))

    def _traced(self, operation: Operation, plan: Hashable, writes: bool, arrays: tuple[Any, ...]) -> Any:
        """Under an eager `grad` or `vmap` the access runs at once, and so needs the care of an eager one."""
        guards.check_capture(self.traits.name, self.axes)
        constants = (x.copy() if isinstance(x, np.ndarray) else x for x in arrays)
        with self.lock, guards.explained(self.traits.name):
            if not self.persistent or is_staging():
                return on_ref(operation, plan, self.dtype, writes, self.persistent)(self.ref(), *constants)
            if not writes:
                return on_array(operation, plan, self.dtype)(self.array(), *constants)
            with HeldSignals(), jax.debug_nans(False), jax.debug_infs(False):
                return on_ref(operation, plan, self.dtype, True, True)(self.ref(), *constants)

    def read(self, operation: Operation, plan: Hashable, *arrays: Any) -> Any:
        """Returns what `operation` computes from the value, without copying the rest."""
        if is_tracing() or not self.persistent:
            return self._traced(operation, plan, False, arrays)
        with self.lock, without_mesh():
            return on_array(operation, plan, self.dtype)(self.array(), *map(self._near, arrays))

    def write(self, operation: Operation, plan: Hashable, *arrays: Any) -> None:
        """Replaces the value, in place, with what `operation` computes from it."""
        if is_tracing() or not self.persistent:
            return self._traced(operation, plan, True, arrays)
        if jax.debug_nans.value or jax.debug_infs.value:  # They would fail after the buffer has been donated.
            with jax.debug_nans(False), jax.debug_infs(False):
                return self.write(operation, plan, *arrays)
        wait_for(arrays)
        with without_mesh(), HeldSignals(), self.lock:
            self._require_value()
            if self._in_ref:
                # The call is asynchronous and may borrow the memory of a host array that its owner reuses.
                arrays = tuple(self._near(x.copy() if isinstance(x, np.ndarray) else x) for x in arrays)
                on_ref(operation, plan, self.dtype, True, True)(self._content, *arrays)
                return None
            function = on_array(operation, plan, self.dtype, self.sharding)
            self._content = function(self._content, *map(self._near, arrays))
            if np.ndarray in map(type, arrays):
                self._content.block_until_ready()


class StringCell(Cell):
    """A NumPy object array of bytes, which no trace can reach."""

    def __init__(self, traits: Traits, content: np.ndarray) -> None:
        self.traits, self.shape, self.dtype = traits, content.shape, content.dtype
        self.persistent, self.temporary, self.sharding = True, False, None
        self.lock = threading.RLock()
        self._content = content.copy()

    def is_lost(self, *, wait: bool = False) -> bool:
        return False

    def read(self, operation: Operation, plan: Hashable, *arrays: Any) -> Any:
        if is_tracing():
            raise strings_under_jit()
        return operation(plan, self._content, *arrays)

    def write(self, operation: Operation, plan: Hashable, *arrays: Any) -> None:
        with self.lock:
            self._content = self.read(operation, plan, *arrays)


def cell_of(ref: Any) -> Cell | None:
    """Returns the cell that holds a ref, if one does."""
    return _BY_REF.get(id(ref))
