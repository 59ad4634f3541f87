"""Running a program so that each row that it reads from a table has a derivative of its own.

A read of a table becomes a read of a small one, which has a row for each index. A zero is added to that, and
the gradient of the zero is that of the rows.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Var

from xlaops._compat.versions import open_jaxpr
from xlaops._core.arrays import kind_of
from xlaops._core.limits import index_dtype, is_empty, is_static
from xlaops._core.meshes import replicated_if_explicit, vary_together, whole_beside
from xlaops._core.placement import is_staging
from xlaops._embedding.row_update import read_rows
from xlaops._indexing import slots
from xlaops._indexing.add.lookup import ROW_READ
from xlaops._indexing.of_jax import Indexing, unreadable
from xlaops._jaxpr.calls import apply, body_of, evaluate, high_primitive
from xlaops._runtime.variables.row_gradients import RowGradients

_KEEP_VALUES = ("copy", "name", "sharding_constraint", "reshard", "mesh_cast", "pvary", "stage")


@dataclasses.dataclass(frozen=True)
class Parameter:
    """Leaf number `leaf` of the parameters. Its `casts` wait, to be applied to the rows that are read."""

    leaf: int
    array: jax.Array
    casts: tuple[Any, ...] = ()

    def cast(self, x: jax.Array) -> jax.Array:
        """Applies the casts."""
        return functools.reduce(lax.convert_element_type, self.casts, x)


class Read(NamedTuple):
    """One read of a table: the leaf, and the type of the zero that is added to its rows."""

    leaf: int
    zero: jax.core.ShapedArray


def _has_derivative(atom: Any) -> bool:
    return kind_of(getattr(atom.aval, "dtype", float)) in ("float", "float8", "complex")


def _on_the_way(jaxpr: Any, wanted: Sequence[bool]) -> set[Any]:
    """Returns the values that a gradient of the wanted results can reach. One may come out of any ref."""
    found = {x for x, keep in zip(jaxpr.outvars, wanted, strict=True) if keep and isinstance(x, Var)}
    for eqn in reversed(jaxpr.eqns):
        if _passes_gradient(eqn, found):
            found.update(atom for atom in eqn.invars if isinstance(atom, Var) and _has_derivative(atom))
    return found


def _passes_gradient(eqn: JaxprEqn, reached: set[Any]) -> bool:
    return _has_ref(eqn) or (eqn.primitive.name != "stop_gradient" and not reached.isdisjoint(eqn.outvars))


def _has_ref(eqn: JaxprEqn) -> bool:
    return any(hasattr(atom.aval, "inner_aval") for atom in eqn.invars)


def _name_of(eqn: JaxprEqn) -> str:
    """Under JAX's announced switches, every custom derivative has one primitive."""
    kinds = {"CustomJVPTraced": "custom_jvp_call", "CustomVJPTraced": "custom_vjp_call"}
    return kinds.get(type(high_primitive(eqn)).__name__, eqn.primitive.name)


def _checkpoint_of(eqn: JaxprEqn) -> dict[str, Any] | None:
    """Returns the parameters of a `jax.checkpoint`, if the equation is one."""
    high = high_primitive(eqn)
    known = type(high).__name__ == "RematTraced" or eqn.primitive.name in ("remat2", "checkpoint")
    params = high.params if high else eqn.params
    return params if known and {"jaxpr", "policy", "prevent_cse"} <= set(params) else None


def _reads_rows(eqn: JaxprEqn) -> bool:
    shape = eqn.invars[0].aval.shape
    if eqn.primitive.name == "dynamic_slice":
        return is_static(*shape) and not is_empty(shape) and eqn.params["slice_sizes"][0] == 1
    if eqn.primitive.name != "gather" or unreadable(eqn):
        return False
    indexing = Indexing.of(eqn)
    # Single elements of many rows would take more room as rows than the table does.
    compact = indexing.window[1:] == shape[1:] or math.prod(indexing.positions) <= shape[0]
    return 0 in indexing.indexed and indexing.window[0] == 1 and compact


def _as_gathered(eqn: JaxprEqn, rows: jax.Array, good: jax.Array) -> jax.Array:
    """Lays out whole rows as the result of a gather."""
    indexing, rank = Indexing.of(eqn), eqn.outvars[0].aval.ndim
    rows = rows.reshape((*indexing.positions, *(indexing.window[dim] for dim, _ in indexing.offsets)))
    if indexing.mode == "drop":
        rows = lax.select(slots.like(good, rows), rows, lax.full_like(rows, eqn.params["fill_value"]))
    return jnp.moveaxis(rows, range(good.ndim, rank), [dim for _, dim in indexing.offsets])


class Reader:
    """One run of a program.

    Attributes:
        reads: Each read of rows, in order.
        ids: The row numbers of each, with -1 where JAX drops the gradient.
        gradients: Where the uses of a whole leaf are noted.
    """

    def __init__(self, zeros: Sequence[jax.Array] | None = None) -> None:
        self._zeros = zeros
        self.reads: list[Read] = []
        self.ids: list[jax.Array] = []
        self.gradients = RowGradients()

    def array(self, x: Any, user: str | None) -> Any:
        """Returns a value as an array. `user` names what takes it, if a gradient may come back from that."""
        if not isinstance(x, Parameter):
            return x
        if user:
            self.gradients.whole.setdefault(x.leaf, user)
        return x.cast(x.array)

    def _rows(self, table: Parameter, ids: jax.Array, counts: Any) -> jax.Array:
        """Reads the nearest row to each id. Only those that `counts` marks get a gradient."""
        size = len(table.array)
        ids = jnp.clip(ids, 0, np.array(min(size - 1, np.iinfo(ids.dtype).max), ids.dtype))
        ids = ids.astype(index_dtype(size))
        rows = read_rows(table.array, ids.ravel())
        if self._zeros is not None:
            rows += whole_beside(rows, self._zeros[len(self.reads)])
        self.reads.append(Read(table.leaf, jax.typeof(rows)))
        self.ids.append(vary_together(jnp.where(counts, ids, -1).ravel(), rows)[0])
        return table.cast(rows)

    def _gather(self, eqn: JaxprEqn, table: Parameter, indices: jax.Array) -> list[jax.Array]:
        indexing = Indexing.of(eqn)
        indices = replicated_if_explicit(
            jnp.asarray(indices, np.int32 if indices.dtype.itemsize < 4 else None)
        )
        last = [
            min(indexing.shape[d] - indexing.window[d], np.iinfo(indices.dtype).max) for d in indexing.indexed
        ]
        inside = (indices >= 0) & (
            indices <= lax.broadcast(np.array(last, indices.dtype), indexing.positions)
        )
        component, counts = indexing.indexed.index(0), inside.all(-1) | (indexing.mode == "clip")
        rows = self._rows(table, indices[..., component], counts)
        if indexing.window[1:] == indexing.shape[1:] and not eqn.outvars[0].aval.sharding.mesh.explicit_axes:
            return [_as_gathered(eqn, rows, counts)]
        places = lax.iota(indices.dtype, len(rows)).reshape(indexing.positions)
        places = jnp.where(counts | (indexing.mode != "drop"), places, len(rows))
        is_row = lax.broadcasted_iota(np.int32, indices.shape, places.ndim) == component
        small = eqn.replace(params=eqn.params | {"indices_are_sorted": False})
        return apply(small, rows, jnp.where(is_row, places[..., None], indices))

    def _checkpoint(self, params: Any, operands: list[Any], wanted: list[bool]) -> list[jax.Array]:
        first = len(self.ids)

        def body() -> tuple[list[jax.Array], list[jax.Array]]:
            results = zip(self.run(params["jaxpr"], operands, wanted), wanted, strict=True)
            arrays = [self.array(x, "the result of a checkpoint" if keep else None) for x, keep in results]
            ids, self.ids = self.ids[first:], self.ids[:first]  # They may leave only as results.
            return arrays, ids

        options = {"policy": params["policy"], "prevent_cse": bool(np.any(params["prevent_cse"]))}
        results, ids = jax.checkpoint(body, **options)()
        self.ids += ids
        return results

    def _step(self, eqn: JaxprEqn, operands: list[Any], reached: set[Any], ours: bool) -> list[Any]:
        name, params, (table, *rest) = eqn.primitive.name, eqn.params, operands
        wanted = [var in reached for var in eqn.outvars]
        if name == "jit":
            return self.run(params["jaxpr"], operands, wanted, ours or params["name"] == ROW_READ)
        if ours and (body := body_of(eqn)) is not None:
            return self.run(body, operands, wanted, ours)
        if checkpoint := _checkpoint_of(eqn):
            return self._checkpoint(checkpoint, operands, wanted)
        if isinstance(table, Parameter):
            if name in _KEEP_VALUES:
                return [dataclasses.replace(table, array=apply(eqn, table.array)[0])]
            if (
                name == "convert_element_type"
                and _has_derivative(eqn.outvars[0])
                and not params.get("sharding")
            ):
                return [dataclasses.replace(table, casts=(*table.casts, params["new_dtype"]))]
            if name in ("gather", "dynamic_slice") and _reads_rows(eqn):
                if is_staging():  # For `checkify` to see the ids as they came. XLA drops it.
                    apply(eqn, lax.stop_gradient(table.array), *rest)
                if name == "gather":
                    return self._gather(eqn, table, *rest)
                row = jnp.asarray(rest[0])
                return apply(eqn, self._rows(table, row, True), jnp.zeros_like(row), *rest[1:])
        user = _name_of(eqn) if _passes_gradient(eqn, reached) else None
        return apply(eqn, *(self.array(x, user) for x in operands))

    def run(
        self, program: Any, operands: Sequence[Any], wanted: Sequence[bool], ours: bool = False
    ) -> list[Any]:
        """Evaluates a jaxpr on arrays and tables, for a gradient of the results that are `wanted`.

        `ours` says that it lies in one of our own lookups. Their custom derivatives only sum more exactly, so
        they are opened to find the gather. A user's may mean anything, and makes the gradient dense.
        """
        reached = _on_the_way(open_jaxpr(program), wanted)

        def step(eqn: JaxprEqn, *inputs: Any) -> Sequence[Any]:
            with eqn.ctx.manager:
                has_table = any(isinstance(x, Parameter) for x in inputs)
                return self._step(eqn, list(inputs), reached, ours) if has_table else apply(eqn, *inputs)

        return evaluate(program, operands, step)
