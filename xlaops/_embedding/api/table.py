"""The table of a bag op: an array, a Variable or a list of parts, and how its rows reach the kernel."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from xlaops._core.arrays import Array
from xlaops._core.limits import Shape, check_result_size, index_dtype
from xlaops._core.ops import kernel
from xlaops._embedding.bags import Bagging, reduce_bags
from xlaops._graph.arguments import require_rows
from xlaops._graph.route import is_row
from xlaops._indexing import slots
from xlaops._indexing.api import embedding, gather
from xlaops._indexing.checks.bounds import Bounds, as_policy
from xlaops._runtime.variables import access
from xlaops._runtime.variables.variable import Variable


@kernel(lambda sizes, ids, bag: ids)
def _kept_ids(sizes: Shape, ids: jax.Array, bag: jax.Array) -> jax.Array:
    ids, bag = slots.narrow(ids, sizes[:1]), slots.narrow(bag, sizes[1:])
    return jnp.where(is_row(ids, sizes[0]) & is_row(bag, sizes[1]), ids, -1)


class BagSource:
    """The arguments of a bag op that say where its rows come from."""

    def __init__(
        self,
        value: Any,
        argument: str,
        how: str,
        policy: str,
        sparse_gradient: bool,
        max_norm: Any = None,
        *,
        in_parts: bool = True,
    ) -> None:
        self._parts = (
            embedding.read_parts(value, argument) if in_parts else [gather.read_params(value, argument)]
        )
        require_rows(self._parts[0], argument, how)
        self.shape, self.dtype = embedding.shape_of(self._parts), self._parts[0].dtype
        index_dtype(self.shape[0])
        self._policy = as_policy(policy)
        self._sparse = embedding.read_sparse_gradient(sparse_gradient, self._parts, argument)
        self._max_norm = None if max_norm is None else embedding.read_max_norm(max_norm, self.dtype)
        self._variable = self._parts[0] if isinstance(self._parts[0], Variable) else None

    def check_sizes(self, ids: Shape, bags: Shape) -> None:
        """Refuses what is above a limit, before any array is converted or looked at."""
        index_dtype(math.prod(ids), math.prod(bags))
        for rows in (ids, bags):
            check_result_size((*rows, *self.shape[1:]))

    def check(self, bounds: Bounds, indices: Array) -> Array:
        """Applies the bad-index policy."""
        cell = None if self._variable is None else self._variable._cell
        return access.check_indices(cell, self._policy, bounds, indices)

    def reduce(self, plan: Bagging, ids: Array, bag: Array, *weights: Array) -> jax.Array:
        """Runs the kernel on checked ids."""
        variable = self._variable
        if self._sparse or self._max_norm is not None or len(self._parts) > 1:
            ids = _kept_ids((self.shape[0], plan.size), ids, bag)
            rows = embedding.rows_of(self._parts, ids, "IGNORE", self._sparse)
            if self._max_norm is not None:
                rows = embedding.clip_norms(ids.ndim, rows, self._max_norm)
            return reduce_bags(plan._replace(gathered=True), rows, ids, bag, *weights)
        if variable is None:
            return reduce_bags(plan, self._parts[0], ids, bag, *weights)
        if variable._all_handles():
            return reduce_bags(plan, variable.value(), ids, bag, *weights)
        return access.reachable(variable._cell).read(reduce_bags, plan, ids, bag, *weights)
