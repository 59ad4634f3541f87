"""Optimisers for one embedding table, whose steps cost only the rows that a gradient names."""

import functools
import math
import numbers
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np

from xlaops._core.arguments import as_flag
from xlaops._core.arrays import (
    ArrayLike,
    as_scalar,
    is_traced,
    require_kind,
    wait_for,
    widen,
)
from xlaops._core.errors import InvalidArgumentError, UnimplementedError
from xlaops._core.interrupts import HeldSignals
from xlaops._core.limits import Shape
from xlaops._core.ops import op
from xlaops._core.placement import is_staging
from xlaops._embedding.row_update import RowUpdate, read_gradient, wide_dtype
from xlaops._indexing.checks.bounds import as_policy
from xlaops._runtime.variables import access
from xlaops._runtime.variables.context import REPLICA
from xlaops._runtime.variables.indexed_slices import IndexedSlices
from xlaops._runtime.variables.variable import Variable

Arrays = tuple[jax.Array, ...]


def _number(value: Any, argument: str, below: float = math.inf) -> float:
    scalar = value if isinstance(value, numbers.Real) else None
    if isinstance(value, np.ndarray | jax.Array) and not is_traced(value) and not value.ndim:
        scalar = value.item()
    if not isinstance(scalar, numbers.Real) or not 0 <= float(scalar) < below:
        raise InvalidArgumentError(
            f"{argument} must be a known number in [0, {below}), but got {value!r}."
            + " For a schedule, pass each step's rate to apply." * (argument == "learning_rate")
        )
    return float(scalar)


def _state(table: Variable, name: str, shape: Shape, value: float, dtype: Any = None) -> Variable:
    """Makes a Variable that is split over devices as the table is."""
    where: Any = table.sharding
    if isinstance(where, jax.NamedSharding):
        where = where.update(spec=jax.P(*where.spec[: len(shape)]))
    start = jnp.full(shape, value, dtype or wide_dtype(table), device=where)
    return Variable(start, False, name=f"{table.name}/{name}")


class _Optimiser:
    """A pytree of its Variables. `_SLOTS` name those with an entry for each row of the table."""

    _SLOTS: ClassVar[tuple[str, ...]]
    _advance: Any  # Returns the direction of a step, for a learning rate of 1, and the new rows of each slot.

    def __init__(self, table: Variable, learning_rate: float, *settings: float) -> None:
        if not isinstance(table, Variable) or not table.shape:
            found = "a scalar" if isinstance(table, Variable) else type(table).__name__
            raise InvalidArgumentError(f"table must be an xlaops.Variable with rows, but got {found}.")
        require_kind(table.dtype, "table", ("float",))
        if not table._cell.temporary and is_staging():
            raise UnimplementedError(
                f"An optimiser of {table.name!r} that is made inside a compiled function would start "
                "afresh at every call. Create it beside the table, before the first call."
            )
        self._settings = _number(learning_rate, "learning_rate"), *settings
        self.table, self.step = table, _state(table, "step", (), 0, np.int32)

    def tree_flatten_with_keys(self) -> tuple[Any, Any]:
        names = ("table", "step", *self._SLOTS)
        return [(jax.tree_util.GetAttrKey(name), getattr(self, name)) for name in names], self._settings

    @classmethod
    def tree_unflatten(cls, settings: Any, children: Any) -> Self:
        optimiser = object.__new__(cls)
        vars(optimiser).update(zip(("table", "step", *cls._SLOTS), children, strict=True), _settings=settings)
        return optimiser

    def _read(self, gradient: IndexedSlices, policy: str) -> IndexedSlices:
        """Checks all that could refuse the step."""
        shape = self.table.shape
        if not isinstance(gradient, IndexedSlices):
            raise InvalidArgumentError(
                f"gradient must be an IndexedSlices, but got {type(gradient).__name__}. Read the table only "
                "with sparse_gradient=True, or through state.Lookup."
            )
        if REPLICA.get() is not None:
            raise UnimplementedError("A replica sees only part of the gradient. Call apply outside run().")
        values, bounds, ids = read_gradient(gradient, "gradient", self.table, repr(self.table.name))
        ids = access.check_indices(self.table._cell, as_policy(policy), bounds, ids)
        return IndexedSlices(values, ids, shape)

    @op
    def apply(
        self, gradient: IndexedSlices, *, learning_rate: ArrayLike | None = None, bad_indices_policy: str = ""
    ) -> None:
        """Takes one step, in place, on the rows that `gradient` names. Duplicates are summed first.

        Args:
            gradient: Rows of the table's gradient, in its dtype or in that of the state. Negative indices are
                padding.
            learning_rate: The rate of this step, if not the usual one. It may be traced.
            bad_indices_policy: As in `xlaops.scatter_nd`, for indices that are too large.

        Raises:
            InvalidArgumentError: If the gradient does not fit the table. Nothing is written then.
        """
        rate = self._settings[0] if learning_rate is None else learning_rate
        rate = as_scalar(rate, "learning_rate", wide_dtype(self.table))
        update, step = RowUpdate(self._read(gradient, bad_indices_policy)), self.step.value()
        variables = [self.table, *(getattr(self, name) for name in self._SLOTS)]
        new = _next_rows(
            self._advance, self._settings[1:], rate, step, update.gradient, *map(update.read, variables)
        )
        new[0] = update.fitted(self.table, new[0], step)
        wait_for(new)
        with HeldSignals():
            for variable, rows in zip(variables, new, strict=True):
                update.write(variable, rows)
            self.step.assign_add(1)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _next_rows(advance: Any, settings: Any, rate: Any, step: Any, grad: Any, rows: Any, *slots: Any) -> Any:
    direction, *new = advance(settings, (step + 1).astype(rate.dtype), grad, *slots)
    return [widen(rows) - rate * direction, *new]


@jax.tree_util.register_pytree_with_keys_class
class Adagrad(_Optimiser):
    """PyTorch's Adagrad, for the rows of one table.

    It is a pytree of the Variables `table`, `step` and `accumulator`, so `state.read` and `state.assign` save
    and restore it. A half-precision table gets float32 state, and its steps are rounded stochastically.

    Args:
        table: The Variable to train.
        learning_rate: The size of a step.
        lr_decay: Step `n`, counted from 0, divides the rate by `1 + n * lr_decay`.
        initial_accumulator_value: Where the sums of squared gradients start.
        eps: Added to their square roots.
        rowwise: Whether to keep one accumulator for each row, of its mean squared gradient.

    Raises:
        InvalidArgumentError: If `table` is not a float Variable with rows, or a number is negative.

    Examples:
        >>> import xlaops
        >>> table = xlaops.Variable([1.0, 2.0, 3.0])
        >>> xlaops.sparse.Adagrad(table, 0.5).apply(xlaops.IndexedSlices([3.0, 1.0], [2, 2]))
        >>> table.numpy().tolist()
        [1.0, 2.0, 2.5]
    """

    _SLOTS = ("accumulator",)

    @op
    def __init__(
        self,
        table: Variable,
        learning_rate: float,
        *,
        lr_decay: float = 0.0,
        initial_accumulator_value: float = 0.0,
        eps: float = 1e-10,
        rowwise: bool = False,
    ) -> None:
        super().__init__(table, learning_rate, _number(lr_decay, "lr_decay"), _number(eps, "eps"))
        shape = table.shape[:1] if as_flag(rowwise, "rowwise") else table.shape
        start = _number(initial_accumulator_value, "initial_accumulator_value")
        self.accumulator = _state(table, "accumulator", shape, start)

    @staticmethod
    def _advance(settings: Any, step: jax.Array, grad: jax.Array, *slots: jax.Array) -> Arrays:
        (decay, eps), shared = settings, range(slots[0].ndim, grad.ndim)
        total = slots[0] + (grad * grad).mean(shared)
        return grad / (jnp.expand_dims(jnp.sqrt(total), shared) + eps) / (1 + (step - 1) * decay), total


@jax.tree_util.register_pytree_with_keys_class
class Adam(_Optimiser):
    """PyTorch's SparseAdam, for the rows of one table. The moments of a row decay only when it is touched.

    It is a pytree of the Variables `table`, `step`, `mean` and `square`, so `state.read` and `state.assign`
    save and restore it. A half-precision table gets float32 state, and its steps are rounded
    stochastically.

    Args:
        table: The Variable to train.
        learning_rate: The size of a step.
        betas: How much of the running mean of the gradient, and of its square, each step keeps.
        eps: Added to the square root of the latter.

    Raises:
        InvalidArgumentError: If `table` is not a float Variable with rows, or a number is out of range.

    Examples:
        >>> import xlaops
        >>> table = xlaops.Variable([1.0, 2.0, 3.0])
        >>> xlaops.sparse.Adam(table, 0.5).apply(xlaops.IndexedSlices([-4.0], [0]))
        >>> table.numpy().round(3).tolist()
        [1.5, 2.0, 3.0]
    """

    _SLOTS = ("mean", "square")

    @op
    def __init__(
        self,
        table: Variable,
        learning_rate: float,
        *,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
    ) -> None:
        if not isinstance(betas, tuple | list) or len(betas) != 2:
            raise InvalidArgumentError(f"betas must be two numbers, like (0.9, 0.999), but got {betas!r}.")
        super().__init__(table, learning_rate, *(_number(x, "betas", 1) for x in betas), _number(eps, "eps"))
        self.mean, self.square = (_state(table, name, table.shape, 0) for name in self._SLOTS)

    @staticmethod
    def _advance(settings: Any, step: jax.Array, grad: jax.Array, *slots: jax.Array) -> Arrays:
        *betas, eps = settings
        mean, square = (
            old + (x - old) * (1 - beta)
            for old, x, beta in zip(slots, (grad, grad * grad), betas, strict=True)
        )
        first, second = (-jnp.expm1(step * math.log(beta)) if beta else 1.0 for beta in betas)
        return jnp.sqrt(second) / first * mean / (jnp.sqrt(square) + eps), mean, square
