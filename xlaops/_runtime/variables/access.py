"""The reads and writes of a Variable: checked on the host, then run on its cell as pure operations."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from xlaops._core import failure
from xlaops._core.arrays import (
    ArrayLike,
    as_array,
    is_traced,
    require_alive,
    require_kind,
    strings_under_jit,
    wait_for,
)
from xlaops._core.errors import InvalidArgumentError
from xlaops._core.limits import is_empty, show
from xlaops._core.ops import staged
from xlaops._core.placement import is_staging
from xlaops._indexing.api import gather
from xlaops._indexing.checks.bounds import Bounds, as_policy, enforce, read_indices
from xlaops._indexing.inplace.plan import prepare
from xlaops._indexing.inplace.scatter import apply
from xlaops._runtime.variables import guards
from xlaops._runtime.variables.cell import Cell, StringCell
from xlaops._runtime.variables.context import REPLICA, is_tracing


def reachable(cell: Cell) -> Cell:
    """Returns the cell itself, or inside `Strategy.run` the replica's copy."""
    replica = REPLICA.get()
    return cell if replica is None else replica.local(cell)


def _assigned(mode: str, table: Any, value: Any) -> Any:
    if isinstance(table, np.ndarray):
        return value.copy()
    sharding = jax.typeof(table).sharding
    if sharding.mesh.explicit_axes:
        value = jax.sharding.reshard(value, sharding)
    if mode == "update":
        return jnp.copy(value)
    return table + value if mode == "add" else table - value


def check_assignment(cell: Cell, mode: str, value: ArrayLike, argument: str) -> Any:
    """Converts a value that is to replace, or be added to, the whole of a cell."""
    if mode != "update":
        require_kind(cell.dtype, "The Variable", ("integer", "float", "complex"))
    value = as_array(value, argument, cell.dtype)
    require_alive(value, argument)
    if value.shape != cell.shape:
        raise InvalidArgumentError(
            f"{argument} must have the shape {show(cell.shape)} of {cell.traits.name!r}, but has shape "
            f"{show(value.shape)}. A Variable keeps its shape and does not broadcast; use jnp.broadcast_to."
        )
    return value


def ready_to_assign(cell: Cell, value: ArrayLike, argument: str) -> Any:
    """Converts a value, and finds out whatever could still go wrong when it replaces that of a cell."""
    value = check_assignment(cell, "update", value, argument)
    if isinstance(cell, StringCell) and is_tracing():
        raise strings_under_jit()
    if not is_tracing() and (is_traced(value) or not cell.persistent):
        raise guards.outlived(cell.traits.name)
    if is_tracing() or not isinstance(value, jax.Array):
        return value
    try:
        return jax.device_put(value, cell.sharding).block_until_ready()
    except (RuntimeError, ValueError) as error:
        raise InvalidArgumentError(
            f"{argument} cannot be stored, so nothing was assigned. It comes from a computation that failed, "
            f"or cannot reach the devices of {cell.traits.name!r}. JAX says: {error}"
        ) from None


def assign(cell: Cell, mode: str, value: ArrayLike, argument: str) -> None:
    """Replaces, adds to or subtracts from the whole value."""
    value = check_assignment(cell, mode, value, argument)
    if (replica := REPLICA.get()) is not None:
        value, _ = replica.combine(cell, mode, value)
    elif mode == "update" and not is_tracing():
        with cell.lock:
            if cell.is_lost(wait=True):
                wait_for([value])
                cell.restore(value)
        if isinstance(value, jax.Array) and value.sharding != cell.sharding:
            value = jax.device_put(value, cell.sharding)
    reachable(cell).write(_assigned, mode, value)


def _require_safe_refusal(cell: Cell, policy: str, indices: Any) -> None:
    """Refuses, where it is written, a check that would fail a plain `jax.jit` with the cell in it."""
    late = bool(policy) and is_traced(indices) and as_policy(policy) == "ERROR"
    if late and not cell.temporary and not failure.REPORTING.value and is_staging():
        raise failure.would_lose_variables()


def scatter(cell: Cell, mode: str, indices: ArrayLike, updates: ArrayLike, policy: str, nd: bool) -> None:
    """Combines updates into the slots that `indices` name, or changes nothing."""
    indices = read_indices(indices, "indices")
    _require_safe_refusal(cell, policy, indices)
    plan, indices, updates = prepare(mode, cell.shape, cell.dtype, indices, updates, policy, nd=nd)
    if is_empty(indices.shape):
        return
    if (replica := REPLICA.get()) is not None:
        positions = indices.shape[: indices.ndim - nd]
        updates = jnp.broadcast_to(updates, positions + cell.shape[indices.shape[-1] if nd else 1 :])
        updates, indices = replica.combine(cell, mode, updates, indices)
    reachable(cell).write(apply, plan, indices, updates)


@staged
def _enforce(options: tuple[str, Bounds], indices: Any) -> Any:
    return enforce(*options, indices)


def check_indices(cell: Cell | None, policy: str, bounds: Bounds, indices: Any) -> Any:
    """Applies a bad-index policy to indices into a cell, or into an array."""
    if cell is not None:
        _require_safe_refusal(cell, policy, indices)
    return _enforce((policy, bounds), indices)


def gathered(plan: gather.Gather, table: Any, indices: Any) -> Any:
    """The operation that gathers checked indices."""
    return gather.run((plan, "IGNORE"), table, indices)
