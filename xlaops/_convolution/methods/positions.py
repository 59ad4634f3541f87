"""Arithmetic on positions, done in NumPy while tracing wherever its tables stay small.

Left in the program, it would be most of what JAX traces and XLA compiles for a convolution.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from xlaops._core.limits import Shape, is_static
from xlaops._windows.geometry import Axis

Index = Any  # An int, or an array of them in NumPy or JAX.
_LONGEST_TABLE = 512


def _is_known(*values: Index) -> bool:
    return not any(isinstance(x, jax.Array) for x in values)


def as_int32(positions: Sequence[Index]) -> list[Index]:
    """Gives positions one dtype."""
    return [(np if _is_known(at) else jnp).asarray(at, np.int32) for at in positions]


def counting(shape: Shape) -> list[Index]:
    """Returns the positions along each dimension, in arrays that broadcast to `shape`."""

    def along(dim: int, size: int) -> Index:
        own = (1,) * dim + (size,) + (1,) * (len(shape) - dim - 1)
        if is_static(size) and size <= _LONGEST_TABLE:
            return np.arange(size, dtype=np.int32).reshape(own)
        return lax.broadcasted_iota(np.int32, own, dim)

    return list(map(along, range(len(shape)), shape))


def where(condition: Index, chosen: Index, other: Index) -> Index:
    """As `jnp.where`."""
    if _is_known(condition, chosen, other):
        return np.asarray(np.where(condition, chosen, other), np.int32)
    return jnp.where(condition, chosen, other)


def digits(number: Index, sizes: Sequence[int]) -> list[Index]:
    """Unravels a row-major position that is not negative. The first digit may exceed its size."""
    found = []
    for size in sizes[:0:-1]:
        if size == 1 or (_is_known(number) and is_static(size)):
            number, digit = (number, 0) if size == 1 else divmod(number, size)
        else:
            number, digit = (split(number, jnp.asarray(size, number.dtype)) for split in (lax.div, lax.rem))
        found.append(digit)
    return [number, *found[::-1]]


def cell(axis: Axis, window: Index, tap: Index) -> Index:
    """Returns the cell that a tap of a window reads, or -1 if it falls between two."""
    at = window * axis.stride + (tap * axis.dilation - axis.before)
    if axis.spacing == 1:
        return at
    whole, part = digits(at, (0, axis.spacing))
    return where(part == 0, whole, -1)


@functools.lru_cache(maxsize=4096)
def _shared(cells: bytes, dtype: np.dtype, shape: tuple[int, ...]) -> np.ndarray:
    """A program holds one constant for each object, so equal tables should be the same one."""
    return np.frombuffer(cells, dtype).reshape(shape)


def merged(combine: Callable[[Any, Any], Any], neutral: Any, values: Iterable[Index]) -> list[Index]:
    """Combines small tables among values that broadcast, and drops those that are all `neutral`."""
    parts: list[Index] = []
    for value in values:
        if _is_known(value) and np.all(value == neutral):
            continue
        for i, part in enumerate(parts):
            if _is_known(part, value) and np.broadcast(part, value).size <= max(
                _LONGEST_TABLE, np.size(part), np.size(value)
            ):
                parts[i] = combine(part, value)
                break
        else:
            parts.append(value)
    return [_shared(x.tobytes(), x.dtype, x.shape) if isinstance(x, np.ndarray) else x for x in parts]


def joined(combine: Callable[[Any, Any], Any], parts: Sequence[Index], shape: Shape) -> jax.Array:
    """Combines arrays by a function of `lax`, and broadcasts the result."""
    whole = functools.reduce(combine, (lax.broadcast_to_rank(x, len(shape)) for x in parts))
    return lax.broadcast_in_dim(whole, shape, range(len(shape)))


def _with_rows(at: Index) -> Index:
    return np.expand_dims(at, -1) if _is_known(at) else lax.expand_dims(at, [-1])


def located(sizes: Shape, positions: Sequence[Index]) -> list[Index]:
    """Returns terms that add up to row-major positions, with one more dimension."""
    places = (math.prod(sizes[dim + 1 :]) for dim in range(len(sizes)))
    each = zip(as_int32(positions), places, strict=True)
    terms = (_with_rows(at if place == 1 else at * place) for at, place in each)
    return merged(operator.add, 0, terms) or [np.zeros(1, np.int32)]


def inside(sizes: Shape, positions: Sequence[Index]) -> list[Index]:
    """Returns masks, with one more dimension, that are all set where the positions are in range."""
    return [_with_rows((at >= 0) & (at < size)) for at, size in zip(positions, sizes, strict=False)]
