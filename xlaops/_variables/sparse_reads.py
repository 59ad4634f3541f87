"""Reading rows of a Variable so that `state.value_and_grad` gives its gradient as `IndexedSlices`.

A cotangent must have the shape of its table, so the rows' gradient goes round JAX: their backward rule leaves
it on the tape. That works only if the rule runs in the trace that called `value_and_grad`.
"""

import functools
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from xlaops._core.errors import UnimplementedError
from xlaops._indexing.api import gather
from xlaops._variables import rules
from xlaops._variables.context import TAPES, Tape
from xlaops._variables.indexed_slices import IndexedSlices
from xlaops._variables.variable import Variable


def _leaving_gradient_in(pieces: list[Any], rows: jax.Array, handle: jax.Array, ids: jax.Array) -> jax.Array:
    def backward(ids: jax.Array, grad: jax.Array) -> tuple[Any, ...]:
        pieces.append(IndexedSlices(grad, ids, handle.shape))
        return grad, None, None

    tap = jax.custom_vjp(lambda rows, handle, ids: rows)
    tap.defvjp(lambda rows, handle, ids: (rows, ids), backward)
    return tap(rows, handle, ids)


def read_rows(table: Variable, ids: jax.Array) -> jax.Array:
    """Reads rows. A bad id reads 0."""
    cell = table._cell
    tapes = [tape for tape in TAPES.get() if tape.peek(cell) is not None]
    if table._handles or not all(tape.is_innermost() for tape in tapes):
        raise UnimplementedError(
            "sparse_gradient=True cannot reach state.value_and_grad through a jit, scan, vmap, checkpoint or "
            "grad that lies between them. Put the jit around value_and_grad, or use state.Lookup."
        )
    rows = rules.reachable(cell).read(rules.gathered, gather.axis_plan(table.shape, ids.shape, 0, 0), ids)
    for tape in tapes:
        rows = _leaving_gradient_in(tape.sparse.setdefault(id(cell), []), rows, tape.peek(cell), ids)
    return rows


def whole_gradient(tape: Tape, owner: int, dense: jax.Array) -> jax.Array | IndexedSlices:
    """Joins the gradient that JAX found to those on the tape. It is sparse if every read was."""
    if owner not in tape.sparse:
        return dense
    none = IndexedSlices(jnp.zeros((0, *dense.shape[1:]), dense.dtype), np.zeros(0, np.int32), dense.shape)
    rows = functools.reduce(operator.add, tape.sparse[owner] or [none])
    return dense + rows.to_dense() if owner in tape.dense else rows
