"""The storage behind a Variable.

A cell starts as a plain array that each write donates, since JAX dispatches that some fifteen times faster than
a call with a `jax.Ref`. The first time a trace needs it, it moves into a ref for good, so that compiled
functions and eager code share one buffer.
"""

import functools
import threading
import weakref
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from xlaops._core.arrays import is_traced, strings_under_jit
from xlaops._runtime import variable_guards as guards
from xlaops._runtime.variable_context import VariableAggregation, is_tracing, manual_axes

Rule = Callable[..., Any]  # `rule(plan, table, *arrays)`, pure and with a hashable plan.

# Part of jit's cache key, so that functions which captured a lost ref are traced again.
_GENERATION = jax.make_user_context(None)
_BY_REF: "weakref.WeakValueDictionary[int, Cell]" = weakref.WeakValueDictionary()
_RESCUED: list[tuple["Cell | None", "Traits", np.ndarray]] = []


class Traits(NamedTuple):
    """What a Variable is apart from its value."""

    name: str
    trainable: bool
    aggregation: VariableAggregation


def new_ref(value: Any) -> Any:
    """Makes a ref whose writes carry no gradient and are not repeated by `jax.checkpoint`."""
    return jax.new_ref(value, kind="no_grad_no_remat")


@functools.lru_cache(maxsize=1024)
def _on_array(rule: Rule, plan: Hashable, written: Any = None) -> Callable[..., Any]:
    """Compiles a read, or a write to an array whose sharding is `written`."""
    if written is None:
        return jax.jit(functools.partial(rule, plan))
    return jax.jit(functools.partial(rule, plan), donate_argnums=0, out_shardings=written, keep_unused=True)


@functools.lru_cache(maxsize=1024)
def _on_ref(rule: Rule, plan: Hashable, writes: bool) -> Callable[..., Any]:
    def read_variable(ref: Any, *arrays: Any) -> Any:
        return rule(plan, ref[...], *arrays)

    def write_variable(ref: Any, *arrays: Any) -> None:
        ref[...] = rule(plan, ref[...], *lax.stop_gradient(arrays))

    return jax.jit(write_variable if writes else read_variable)


def whole(plan: None, table: Any) -> Any:
    """The rule that reads everything."""
    return table.copy() if isinstance(table, np.ndarray) else jnp.copy(table)


class Cell:
    """A mutable array: a committed `jax.Array` that nobody else holds, a ref, or a traced ref."""

    def __init__(self, traits: Traits, content: Any) -> None:
        self.traits = traits
        self.shape, self.dtype = content.shape, content.dtype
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
        with jax.core.eval_context(), jax.sharding.use_abstract_mesh(_mesh_of(array)):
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
            array = own_copy(value, self.sharding)
            if self._in_ref:
                self._move_into_ref(array)
                _GENERATION.set_global(object())
            else:
                self._content = array

    def _near(self, x: Any) -> Any:
        """Moves an argument here from other devices. Across processes, JAX also checks that they agree on it."""
        if isinstance(x, np.ndarray) or not x.committed:
            return x if self.sharding.is_fully_addressable else jax.device_put(x, replicated(self.sharding))
        same_devices = x.sharding is self.sharding or x.sharding.device_set == self.sharding.device_set
        return x if same_devices else jax.device_put(x, replicated(self.sharding))

    def _traced(self, rule: Rule, plan: Hashable, writes: bool, arrays: tuple[Any, ...]) -> Any:
        guards.check_capture(self.traits.name, self.axes, self.persistent)
        constants = (x.copy() if isinstance(x, np.ndarray) else x for x in arrays)
        with self.lock, guards.explained(self.traits.name):
            return _on_ref(rule, plan, writes)(self.ref(), *constants)

    def read(self, rule: Rule, plan: Hashable, *arrays: Any) -> Any:
        """Returns what `rule` computes from the value, without copying the rest."""
        if is_tracing() or not self.persistent:
            return self._traced(rule, plan, False, arrays)
        with self.lock:
            self._require_value()
            function = _on_ref(rule, plan, False) if self._in_ref else _on_array(rule, plan)
            return function(self._content, *map(self._near, arrays))

    def write(self, rule: Rule, plan: Hashable, *arrays: Any) -> None:
        """Replaces the value, in place, with what `rule` computes from it."""
        if is_tracing() or not self.persistent:
            return self._traced(rule, plan, True, arrays)
        # A debugging check would fail after the buffer has been donated.
        with self.lock, jax.debug_nans(False), jax.debug_infs(False):
            self._require_value()
            if self._in_ref:
                # The call is asynchronous and may borrow the memory of a host array that its owner reuses.
                arrays = tuple(self._near(x.copy() if isinstance(x, np.ndarray) else x) for x in arrays)
                _on_ref(rule, plan, True)(self._content, *arrays)
                return
            self._content = _on_array(rule, plan, self.sharding)(self._content, *map(self._near, arrays))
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


def _mesh_of(array: jax.Array) -> Any:
    return jax.typeof(array).sharding.mesh


def replicated(sharding: Any) -> Any:
    """Returns the sharding that puts a whole copy on each device of `sharding`."""
    return jax.NamedSharding(sharding.mesh, jax.P()) if isinstance(sharding, jax.NamedSharding) else sharding


def own_copy(value: Any, where: Any = None) -> jax.Array:
    """Returns a committed, strongly typed array that shares no memory with `value`."""
    if isinstance(value, np.ndarray):
        array = jax.device_put(value.copy(), where)
    else:
        array = jnp.copy(lax.convert_element_type(jax.device_put(value, where), value.dtype))
    return jax.device_put(array, array.sharding)


def rescue(cell: Cell | None, traits: Traits, value: Any) -> None:
    """Keeps the value of a cell whose computation is about to fail. `cell` is None for an argument of a jit."""
    _RESCUED.append((cell, traits, np.array(value)))
    _GENERATION.set_global(object())


def _revive() -> None:
    while _RESCUED:
        cell, traits, value = _RESCUED.pop()
        candidates = list(_BY_REF.values()) if cell is None else [cell]
        wanted = (traits, value.shape, value.dtype)
        owners = [c for c in candidates if (c.traits, c.shape, c.dtype) == wanted and c.is_lost()]
        if len(owners) == 1:
            owners[0].restore(value)
