"""Tying the reads of Variables to the values that `state.value_and_grad` differentiates against."""

import contextvars
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import get_opaque_trace_state

from xlaops._core.errors import UnimplementedError
from xlaops._indexing.api import gather
from xlaops._indexing.checks.bounds import saturated
from xlaops._runtime.variables.cell import Cell
from xlaops._runtime.variables.indexed_slices import IndexedSlices
from xlaops._runtime.variables.row_gradients import RowGradients


class Tape:
    """One gradient. `handles` has a differentiable stand-in for each cell or Lookup, by that owner's id."""

    def __init__(self, handles: dict[int, Any]) -> None:
        self.handles, self._trace = handles, get_opaque_trace_state()
        # Whether an inner jit or scan has a handle in its cache, for no later call to find.
        self.captured = False
        self.rows = RowGradients()
        self.asked: set[int] = set()  # The owners that were read with `sparse_gradient=True`.

    def is_innermost(self) -> bool:
        """Tells whether no other transformation has begun since this one."""
        return get_opaque_trace_state() == self._trace

    def handle(self, owner: object) -> Any:
        """Returns the stand-in for the whole of `owner`, or None."""
        self.captured = self.captured or not self.is_innermost()
        self.rows.whole[id(owner)] = "a read"
        return self.handles.get(id(owner))

    def gradient(self, owner: int, dense: jax.Array) -> jax.Array | IndexedSlices:
        """Joins JAX's gradient to that of the rows. It is sparse if that was asked, and can be."""
        if owner in self.asked and owner not in self.rows.whole:
            return self.rows.joined(owner, dense)
        return dense + self.rows.joined(owner, dense).to_dense() if owner in self.rows else dense


# A loss reaches its Variables in any way, so only the read itself can tie them to the gradients under way.
TAPES: contextvars.ContextVar[tuple[Tape, ...]] = contextvars.ContextVar("xlaops_tapes", default=())


@jax.custom_jvp
def _tap(value: jax.Array, handle: jax.Array) -> jax.Array:
    """Returns `value`, and sends its gradient to `handle`."""
    return value


_tap.defjvp(lambda primals, tangents: (_tap(*primals), tangents[0] + tangents[1]))


def tapped(value: Any, handles: tuple[jax.Array, ...]) -> Any:
    """Makes a value that was read from storage differentiable against each of `handles`."""
    for handle in handles:
        value = _tap(value, handle)
    return value


def handles_of(owner: object) -> tuple[jax.Array, ...]:
    """Returns the stand-ins for `owner` in the enclosing `state.value_and_grad` calls."""
    return tuple(handle for tape in TAPES.get() if (handle := tape.handle(owner)) is not None)


def counted(cell: Cell, ids: Any, rows: jax.Array, tapes: Iterable[Tape]) -> jax.Array:
    """Makes rows that were read from a cell count towards its gradient: as rows, on a tape that allows it."""
    for tape in (tape for tape in tapes if id(cell) in tape.handles):
        if tape.is_innermost():
            rows = tape.rows.counted(id(cell), tape.handles[id(cell)], jnp.asarray(saturated(ids)), rows)
        else:
            options = gather.axis_plan(cell.shape, ids.shape, 0, 0), "IGNORE"
            rows = tapped(rows, (gather.run(options, tape.handle(cell), ids),))
    return rows


def ask_for_rows(cell: Cell, *, passed_in: bool) -> None:
    """Notes `sparse_gradient=True`. `passed_in` says that the Variable is the argument of an inner jit."""
    tapes = [tape for tape in TAPES.get() if id(cell) in tape.handles]
    if passed_in or not all(tape.is_innermost() for tape in tapes):
        raise UnimplementedError(
            "sparse_gradient=True cannot reach state.value_and_grad through a jit, scan, vmap, checkpoint or "
            "grad that lies between them. Put the jit around value_and_grad, or use state.Lookup."
        )
    for tape in tapes:
        tape.asked.add(id(cell))
