"""The shape and dtype rules of scatters. Each is cached, holds no array, and returns the index bounds."""

import functools
import math
from typing import Any

from xlaops._core.arrays import Array, is_traced, kind_of, to_host
from xlaops._core.errors import InvalidArgumentError
from xlaops._core.limits import Shape, index_dtype, is_empty, show
from xlaops._indexing.checks.bounds import Bounds


def _require_dimensions(shape: Shape) -> None:
    if not shape:
        raise InvalidArgumentError(
            "Output must be at least 1-D, but it is a scalar, which has nothing to index. Give it shape [1]."
        )


def is_nothing(indices: Shape, updates: Shape) -> bool:
    """Tells whether the indices are `[]` and the updates are empty, which is legal for any table."""
    return indices == (0,) and is_empty(updates)


@functools.lru_cache(maxsize=1024)
def tuple_bounds(shape: Shape, indices: Shape, updates: Shape) -> Bounds:
    """Checks a scatter whose indices are tuples along their last dimension."""
    _require_dimensions(shape)
    if is_nothing(indices, updates):
        return Bounds("scatter", ())
    if len(indices) < 2:
        raise InvalidArgumentError(
            f"indices must have at least 2 dimensions, [..., K] for tuples of K coordinates, but has shape "
            f"{show(indices)}. For positions along one axis pass indices[:, None], such as [[0], [2]]."
        )
    *positions, depth = indices
    if not isinstance(depth, int) or not 1 <= depth <= len(shape):
        raise InvalidArgumentError(
            f"The last dimension of indices[shape={show(indices)}] holds the coordinates, so it must be from "
            f"1 to {len(shape)}, the rank of input[shape={show(shape)}], but it is {depth}."
        )
    if is_empty(shape) and not is_empty(positions):
        raise InvalidArgumentError(
            f"Indices and updates specified for empty output shape {show(shape)}. Pass empty indices and "
            "updates, or a shape without a 0."
        )
    n = len(positions)
    cure = f"updates must have shape {show((*positions, *shape[depth:]))}."
    if updates[:n] != tuple(positions):
        raise InvalidArgumentError(
            f"Dimensions [0,{n}) of indices[shape={show(indices)}] must match dimensions [0,{n}) of "
            f"updates[shape={show(updates)}]: {cure}"
        )
    if updates[n:] != shape[depth:]:
        raise InvalidArgumentError(
            f"Dimensions [{depth},{len(shape)}) of input[shape={show(shape)}] must match dimensions "
            f"[{n},{len(updates)}) of updates[shape={show(updates)}]: {cure}"
        )
    index_dtype(math.prod(positions), *shape[:depth])
    return Bounds("scatter", shape[:depth], shape)


@functools.lru_cache(maxsize=1024)
def row_bounds(shape: Shape, indices: Shape, updates: Shape) -> Bounds:
    """Checks a scatter whose indices are row numbers. A scalar update goes to every element of those rows."""
    _require_dimensions(shape)
    if updates not in ((), indices + shape[1:]) and not is_nothing(indices, updates):
        raise InvalidArgumentError(
            f"updates must be a scalar or have shape indices.shape + ref.shape[1:] = "
            f"{show(indices + shape[1:])}, but has shape {show(updates)}."
        )
    index_dtype(math.prod(indices), shape[0])
    return Bounds("row", shape[:1])


def check_divisors(mode: str, dtype: Any, updates: Array) -> None:
    """Refuses an integer division by a known zero."""
    if (
        mode == "div"
        and kind_of(dtype) == "integer"
        and not is_traced(updates)
        and not to_host(updates).all()
    ):
        raise InvalidArgumentError(
            "updates holds a 0, and integer division by zero has no result. Remove it, or use a float dtype."
        )
