"""Mutable arrays."""

import contextlib
import contextvars
import functools
import gc
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Self

import jax
import numpy as np

from xlaops._core.arguments import as_choice, as_dtype, as_flag
from xlaops._core.arrays import ArrayLike, DTypeLike, Stored, as_array, is_traced, kind_of
from xlaops._core.errors import InvalidArgumentError, UnimplementedError
from xlaops._core.ops import op
from xlaops._core.placement import CURRENT_DEVICE, is_staging
from xlaops._core.settings import setting
from xlaops._indexing.api import gather
from xlaops._indexing.checks.bounds import as_policy, read_indices
from xlaops._runtime.variables import access, guards
from xlaops._runtime.variables.buffers import new_ref, own_copy, whole
from xlaops._runtime.variables.cell import Cell, StringCell, Traits
from xlaops._runtime.variables.context import REPLICA, SCOPE, VariableAggregation, is_tracing, without_mesh
from xlaops._runtime.variables.readable import Readable
from xlaops._runtime.variables.scatters import Scatters
from xlaops._runtime.variables.tape import TAPES, ask_for_rows, counted, handles_of, tapped
from xlaops._runtime.variables.tree import register
from xlaops._xla.bits import to_bits

# The Variables made by the compiled function being traced. One that outlived it would lose every write.
_MADE: contextvars.ContextVar[Any] = contextvars.ContextVar("xlaops_made", default=None)


def _as_dtype(dtype: Any) -> np.dtype | None:
    if dtype is None:
        return None
    with contextlib.suppress(TypeError, ValueError, SyntaxError):
        if np.dtype(getattr(dtype, "as_numpy_dtype", dtype)).kind in "OSUT":
            return np.dtype(object)
    return as_dtype(dtype, "dtype")


def _as_aggregation(value: Any) -> VariableAggregation:
    if value is None:
        return VariableAggregation.NONE
    if isinstance(value, VariableAggregation):
        return value
    return VariableAggregation[as_choice(value, "aggregation", tuple(VariableAggregation.__members__))]


def _home(value: Any) -> Any:
    """Returns where the enclosing device scope or `jax.set_mesh` puts a new Variable, if anywhere."""
    device, mesh = CURRENT_DEVICE.get(), jax.sharding.get_mesh()
    if device is not None or mesh.empty or getattr(value, "committed", False):
        return device
    return jax.NamedSharding(mesh, jax.P())


@contextlib.contextmanager
def made_for_one_call() -> Iterator[None]:
    """Refuses a Variable that the trace in this block makes, if anything still holds it afterwards."""
    made: weakref.WeakSet[Cell] = weakref.WeakSet()
    with setting(_MADE, made):
        yield
    if made:
        gc.collect()
    for cell in (kept := list(made)):
        cell.escaped = True
    if kept:
        raise guards.kept(kept[0].traits.name)


def _temporary_cell(traits: Traits, value: Any) -> Cell:
    start = to_bits(jax.lax.stop_gradient(jax.numpy.asarray(value, value.dtype)))
    cell = Cell(traits, new_ref(start), temporary=True)
    if (made := _MADE.get()) is not None:
        made.add(cell)
    return cell


def _new_cell(traits: Traits, value: Any) -> Cell:
    if kind_of(value.dtype) == "string":
        return StringCell(traits, value)
    if is_traced(value) or (is_tracing() and is_staging()):
        return _temporary_cell(traits, value)
    strategy = SCOPE.get()
    with jax.core.eval_context():
        home = _home(value)
        with without_mesh():
            array = own_copy(value, home) if strategy is None else strategy._mirror(value)
            return Cell(traits, to_bits(array))


class Variable(Readable, Scatters, Stored):
    """An array of fixed shape and dtype that is updated in place, eagerly and inside `jax.jit`.

    It works in arithmetic and wherever xlaops or `jax.numpy` takes an array. A jitted function may close over
    it or take it as an argument; `xlaops.function` also keeps it safe from Ctrl-C. Writes carry no gradient.

    Args:
        initial_value: The value, which is copied and keeps its sharding, or a function that returns it.
        trainable: Whether `state.value_and_grad` differentiates against it; by default, if it is inexact.
        name: What errors call it.
        dtype: The dtype, if not that of the value. `bytes` means strings, which stay on the host.
        aggregation: How writes combine inside a strategy's `run`.
        synchronization: Only TensorFlow's "AUTO" and "ON_WRITE", which is how every Variable behaves.

    Examples:
        >>> import jax, xlaops
        >>> counts = xlaops.Variable([0, 0, 0])
        >>> @xlaops.function
        ... def count(ids):
        ...     xlaops.state.scatter_add(counts, ids, 1)
        >>> count(jax.numpy.array([2, 0, 2]))
        >>> counts.numpy().tolist()
        [1, 0, 2]
    """

    _handles: tuple[jax.Array, ...] = ()  # Set on the copy that a jit inside `value_and_grad` receives.

    @op
    def __init__(
        self,
        initial_value: ArrayLike | Callable[[], ArrayLike] | None = None,
        trainable: bool | None = None,
        *,
        name: str | None = None,
        dtype: DTypeLike | None = None,
        aggregation: VariableAggregation | str = VariableAggregation.NONE,
        synchronization: Any = None,
    ) -> None:
        if getattr(synchronization, "name", synchronization) not in (None, "AUTO", "ON_WRITE"):
            raise UnimplementedError(
                f"synchronization={synchronization!r} is not supported: all replicas hold one value, as "
                'under ON_WRITE. For a counter or a metric, pass aggregation="SUM" or "MEAN" instead.'
            )
        if REPLICA.get() is not None:
            raise UnimplementedError("A replica cannot create a Variable. Do that in scope(), before run().")
        if initial_value is None:
            raise InvalidArgumentError("initial_value must be an array or a function that returns one.")
        value = initial_value() if callable(initial_value) else initial_value
        value = as_array(value, "initial_value", _as_dtype(dtype))
        inexact = kind_of(value.dtype) in ("float", "complex")
        trainable = inexact if trainable is None else as_flag(trainable, "trainable")
        traits = Traits(name or "Variable", value.dtype, trainable, _as_aggregation(aggregation))
        self._cell = _new_cell(traits, value)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape, which never changes."""
        return self._cell.shape

    @property
    def dtype(self) -> np.dtype:
        """The dtype; `object` for strings."""
        return self._cell.dtype

    @property
    def name(self) -> str:
        """What errors call it."""
        return self._cell.traits.name

    @property
    def trainable(self) -> bool:
        """Whether `state.value_and_grad` differentiates against it."""
        return self._cell.traits.trainable

    @property
    def aggregation(self) -> VariableAggregation:
        """How writes combine inside a strategy's `run`."""
        return self._cell.traits.aggregation

    @property
    def sharding(self) -> jax.sharding.Sharding | None:
        """Where it lives; None for strings and for a Variable that a trace made or received."""
        return self._cell.sharding

    def _all_handles(self) -> tuple[jax.Array, ...]:
        return self._handles + handles_of(self._cell)

    def value(self) -> jax.Array:
        """Returns the present value, which later writes leave alone. Outside jit that takes a copy."""
        return tapped(access.reachable(self._cell).read(whole, None), self._all_handles())

    def read_value(self) -> jax.Array:
        """The same as `value`."""
        return self.value()

    @op
    def sparse_read(
        self, indices: ArrayLike, name: str | None = None, *, bad_indices_policy: str = ""
    ) -> jax.Array:
        """Returns the given rows, at the cost of those rows alone."""
        indices = read_indices(indices, "indices")
        return self._gather(
            (gather.axis_plan(self.shape, indices.shape, 0, 0), as_policy(bad_indices_policy)), indices
        )

    def _gather(self, options: tuple[gather.Gather, str], indices: Any, handles: Any = None) -> Any:
        """The gradient goes to `handles`: by default, to all."""
        plan, policy = options
        indices = access.check_indices(self._cell, policy, plan.bounds, indices)
        rows = access.reachable(self._cell).read(access.gathered, plan, indices)
        handles = self._all_handles() if handles is None else handles
        return tapped(rows, tuple(access.gathered(plan, handle, indices) for handle in handles))

    def _rows_with_sparse_gradient(self, options: tuple[gather.Gather, str], ids: Any) -> Any:
        ask_for_rows(self._cell, passed_in=bool(self._handles))
        return counted(self._cell, ids, self._gather(options, ids, ()), TAPES.get())

    @op
    def assign(
        self,
        value: ArrayLike,
        use_locking: bool = False,
        name: str | None = None,
        read_value: bool = True,
    ) -> Self | None:
        """Replaces the value. Returns the Variable, or None if `read_value` is false."""
        return self._assign("update", value, "value", read_value)

    @op
    def assign_add(
        self,
        delta: ArrayLike,
        use_locking: bool = False,
        name: str | None = None,
        read_value: bool = True,
    ) -> Self | None:
        """Adds an array of the same shape. Returns what `assign` does."""
        return self._assign("add", delta, "delta", read_value)

    @op
    def assign_sub(
        self,
        delta: ArrayLike,
        use_locking: bool = False,
        name: str | None = None,
        read_value: bool = True,
    ) -> Self | None:
        """Subtracts an array of the same shape. Returns what `assign` does."""
        return self._assign("sub", delta, "delta", read_value)

    def _assign(self, mode: str, value: ArrayLike, argument: str, read_value: bool) -> Self | None:
        result = self if as_flag(read_value, "read_value") else None
        access.assign(self._cell, mode, value, argument)
        return result

    def __reduce__(self) -> tuple[Any, ...]:
        options: dict[str, Any] = {
            "name": self.name,
            "dtype": self.dtype,
            "aggregation": self.aggregation.name,
        }
        return functools.partial(Variable, **options), (self.numpy(), self.trainable)

    def __deepcopy__(self, memo: Any) -> "Variable":
        return _rebuild(self.value(), self.name, self.trainable, self.aggregation.name)

    def __copy__(self) -> "Variable":
        return self.__deepcopy__({})

    def __repr__(self) -> str:
        cell = self._cell
        if not isinstance(cell, Cell):
            return f"<Variable holding {cell.leaf!r}>"
        known = cell.persistent and not is_tracing() and not cell.is_lost() and self.size <= 1000
        value = f" value={np.array2string(self.numpy(), separator=', ')}" if known else ""
        return f"<Variable {self.name!r} shape={self.shape} dtype={self.dtype}{value}>"


def _rebuild(value: Any, name: str, trainable: bool, aggregation: str) -> Variable:
    """Pickles of format version 1 name this function."""
    return Variable(value, trainable, name=name, dtype=value.dtype, aggregation=aggregation)


register(Variable)
