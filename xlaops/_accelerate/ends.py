"""JAX's gathers and scatters of rows, restated so that every id names a row."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from xlaops._accelerate.match import JaxOp
from xlaops._core.meshes import vary_together
from xlaops._indexing.of_jax import Indexing

SPARE = 2  # Rows after a table's last, which stand for the ids below its range and for those above.


@dataclasses.dataclass(frozen=True)
class End:
    """A gather or a scatter whose ids name rows."""

    step: JaxOp
    indexing: Indexing

    @classmethod
    def of(cls, eqn: JaxprEqn) -> "End":
        """Reads an equation."""
        return cls(JaxOp.of(eqn), Indexing.of(eqn))

    @property
    def size(self) -> int:
        """The number of rows."""
        return self.indexing.shape[self.indexing.indexed[0]]

    def at_bad_ids(self, operand: jax.Array, *rows: jax.Array) -> jax.Array:
        """Runs JAX's step at the ids -1 and `size`, so that the spare rows follow its mode for bad ids.

        Every mode treats all ids below the range alike, and all ids above it alike.
        """
        dims: Any = lax.ScatterDimensionNumbers if rows else lax.GatherDimensionNumbers
        changes = {"dimension_numbers": dims(tuple(range(1, operand.ndim)), (0,), (0,))}
        changes["unique_indices"] = True  # In a table of two rows or more they are, and need no atomic sum.
        if not rows:
            changes["slice_sizes"] = (1, *operand.shape[1:])
        arrays = vary_together(operand, jnp.array([[-1], [self.size]], np.int32), *rows)
        return self.step(*arrays, **changes)

    def rows_of(self, ids: Any) -> Any:
        """Turns ids into row numbers, with the spare rows for the bad ones."""
        xp = np if isinstance(ids, np.ndarray) else jnp
        ids = ids.ravel()
        beyond = ids > min(self.size - 1, np.iinfo(ids.dtype).max)
        rows = xp.where(beyond, self.size + 1, xp.where(ids < 0, self.size, ids.astype(np.int32)))
        return rows.astype(np.int32)
