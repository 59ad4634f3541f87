"""Size limits, checked on shapes before anything is allocated."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from xlaops._core.errors import InvalidArgumentError

Size = Any  # An int, or a symbolic dimension under `jax.export`.
Shape = tuple[Size, ...]

MAX_ELEMENTS = 2**40
MAX_RANK = 32
INT32_MAX = 2**31 - 1
_INT_ONLY = frozenset([int])


def is_static(*sizes: Size) -> bool:
    """Tells whether none of the sizes is symbolic."""
    return _INT_ONLY.issuperset(map(type, sizes))


def is_empty(shape: Sequence[Size]) -> bool:
    """Tells whether a shape has no elements. Symbolic sizes are at least 1."""
    return any(is_static(size) and size == 0 for size in shape)


def surely_at_most(small: Size, large: Size) -> bool:
    """Compares two sizes; False if either is symbolic."""
    return is_static(small, large) and small <= large


def show(shape: Sequence[Size]) -> str:
    """Formats a shape or an index as TensorFlow does."""
    return "[" + ",".join(map(str, shape)) + "]"


def check_result_size(shape: Sequence[Size]) -> None:
    """Refuses a result that no machine could hold."""
    if len(shape) > MAX_RANK:
        raise InvalidArgumentError(
            f"The result would have {len(shape)} dimensions, and the limit is {MAX_RANK}. Merge some."
        )
    if math.prod(max(size, 1) for size in shape if is_static(size)) > MAX_ELEMENTS:
        raise InvalidArgumentError(
            f"The result would have shape {show(shape)}, above the limit of 2**40 elements. Check the "
            "sizes, or work in pieces."
        )


def index_dtype(*counts: Size) -> np.dtype:
    """Returns the narrowest of int32 and int64 that can count to each of `counts`."""
    largest = max((count for count in counts if is_static(count)), default=0)
    if largest <= INT32_MAX:
        return np.dtype(np.int32)
    if jax.dtypes.canonicalize_dtype(np.int64) != np.int64:
        raise InvalidArgumentError(
            f"{largest} positions are above the limit of {INT32_MAX} that int32 indices can address. Set "
            "jax_enable_x64, or split that dimension in two."
        )
    return np.dtype(np.int64)
