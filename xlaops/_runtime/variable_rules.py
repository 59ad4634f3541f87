"""The reads and writes of a Variable: checked on the host, then run on its cell as pure rules."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from xlaops._core.arrays import ArrayLike, as_array, is_traced, require_kind
from xlaops._core.errors import InvalidArgumentError
from xlaops._core.limits import is_empty, show
from xlaops._core.ops import CURRENT_OP, staged
from xlaops._indexing import gather, inplace, slots
from xlaops._indexing.bounds import Bounds, as_policy, enforce, read_indices
from xlaops._indexing.plan import row_bounds, tuple_bounds
from xlaops._runtime.variable_cell import Cell, Traits, rescue
from xlaops._runtime.variable_context import REPLICA, is_tracing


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
    if value.shape != cell.shape:
        raise InvalidArgumentError(
            f"{argument} must have the shape {show(cell.shape)} of {cell.traits.name!r}, but has shape "
            f"{show(value.shape)}. A Variable keeps its shape and does not broadcast; use jnp.broadcast_to."
        )
    return value


def assign(cell: Cell, mode: str, value: ArrayLike, argument: str) -> None:
    """Replaces, adds to or subtracts from the whole value."""
    value = check_assignment(cell, mode, value, argument)
    if (replica := REPLICA.get()) is not None:
        value, _ = replica.combine(cell, mode, value)
    elif mode == "update" and not is_tracing():
        with cell.lock:
            if cell.is_lost():
                cell.restore(value)
        if isinstance(value, jax.Array) and value.sharding != cell.sharding:
            value = jax.device_put(value, cell.sharding)
    reachable(cell).write(_assigned, mode, value)


def _check(bounds: Bounds, op: str | None, indices: Any) -> None:
    try:
        enforce("DEFAULT", bounds, np.asarray(indices))
    except InvalidArgumentError as error:
        error.op = op
        raise


def _refuse(check: Any, cell: Cell | None, traits: Traits, indices: Any, table: Any) -> None:
    try:
        check(indices)
    except InvalidArgumentError:
        rescue(cell, traits, table)
        raise


def _fail_if_bad(options: tuple[Any, Bounds], table: jax.Array, indices: jax.Array) -> None:
    """Fails a compiled function. That takes its buffers with it, so the table goes to the host first."""
    refuse, bounds = options
    index = indices if bounds.style == "scatter" else indices[..., None]
    good = slots.in_range(slots.narrow(index, bounds.sizes), bounds.sizes).all()
    lax.cond(good, lambda: None, lambda: jax.debug.callback(refuse, indices, table))


def _check_when_run(cell: Cell, bounds: Bounds, indices: Any) -> None:
    """The "ERROR" policy for traced indices."""
    check = functools.partial(_check, bounds, CURRENT_OP.get())
    if (replica := REPLICA.get()) is not None:
        replica.report(check, indices)
    else:
        refuse = functools.partial(_refuse, check, cell if cell.persistent else None, cell.traits)
        cell.read(_fail_if_bad, (refuse, bounds), indices)


def _fails_late(policy: str, indices: Any) -> bool:
    return bool(policy) and is_tracing() and is_traced(indices) and as_policy(policy) == "ERROR"


def scatter(cell: Cell, mode: str, indices: ArrayLike, updates: ArrayLike, policy: str, nd: bool) -> None:
    """Combines updates into the slots that `indices` name, or changes nothing."""
    indices = read_indices(indices, "indices")
    late = _fails_late(policy, indices)
    plan, indices, updates = inplace.prepare(
        mode, cell.shape, cell.dtype, indices, updates, "IGNORE" if late else policy, nd=nd
    )
    if is_empty(indices.shape):
        return
    if late:
        bounds = (tuple_bounds if nd else row_bounds)(cell.shape, indices.shape, updates.shape)
        _check_when_run(cell, bounds, indices)
        plan = plan._replace(all_or_nothing=True)
    elif plan.all_or_nothing:
        jax.block_until_ready(indices)  # In XLA mode the check is a program of its own, and must fail first.
    if (replica := REPLICA.get()) is not None:
        positions = indices.shape[: indices.ndim - nd]
        updates = jnp.broadcast_to(updates, positions + cell.shape[indices.shape[-1] if nd else 1 :])
        updates, indices = replica.combine(cell, mode, updates, indices)
    reachable(cell).write(inplace.apply, plan, indices, updates)


@staged
def check_indices(options: tuple[str, Bounds], indices: Any) -> Any:
    """Applies a bad-index policy before a read."""
    return enforce(*options, indices)


def gathered(plan: gather.Plan, table: Any, indices: Any) -> Any:
    """The rule that gathers checked indices."""
    return gather.run((plan, "IGNORE"), table, indices)
