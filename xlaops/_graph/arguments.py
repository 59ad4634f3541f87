"""Reading the tables and the weights of edges and of bags."""

from typing import Any

import jax
import numpy as np

from xlaops._core.arrays import Array, ArrayLike, as_array, is_half, kind_of, read, require_kind
from xlaops._core.errors import InvalidArgumentError
from xlaops._core.limits import Shape, show
from xlaops._indexing.meanings import REDUCTIONS


def read_weights(weights: ArrayLike, argument: str, shape: Shape, dtype: Any) -> Array:
    """Reads one weight for each id, in the dtype that sums of a table of `dtype` accumulate in."""
    weights, wide = read(weights, argument), np.dtype(np.float32) if is_half(dtype) else dtype
    castable = kind_of(weights.dtype) == "float" and kind_of(dtype) in ("float", "complex")
    weights = (
        weights.astype(wide)
        if castable and isinstance(weights, jax.Array)
        else as_array(weights, argument, wide)
    )
    if weights.shape != shape:
        raise InvalidArgumentError(
            f"{argument} must hold one number for each id, in shape {show(shape)}, but has shape "
            f"{show(weights.shape)}."
        )
    return weights


def require_rows(table: Any, argument: str, how: str) -> None:
    """Refuses a table that has no rows for `how` to reduce."""
    require_kind(table.dtype, argument, REDUCTIONS[how].kinds)
    if not table.shape:
        raise InvalidArgumentError(
            f"{argument} must be at least 1-D, with a row for each id, but is a scalar."
        )
