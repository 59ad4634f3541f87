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


def joined(combine: Callable[[Any, Any], Any], neutral: Any, values: Iterable[Index]) -> Index:
    """Combines values that broadcast, less those that are all `neutral`. It returns that if none is left."""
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
    return (
        functools.reduce(combine, map(jnp.asarray, parts)) if len(parts) > 1 else next(iter(parts), neutral)
    )


def located(sizes: Shape, positions: Sequence[Index], tested: int | None = None) -> tuple[jax.Array, Any]:
    """Returns row-major positions, and whether the first `tested` are in range, with one more dimension."""
    positions = [(np if _is_known(at) else jnp).asarray(at, np.int32)[..., None] for at in positions]
    places = (math.prod(sizes[dim + 1 :]) for dim in range(len(sizes)))
    flat = jnp.asarray(joined(operator.add, 0, map(operator.mul, positions, places)), np.int32)
    tests = ((at >= 0) & (at < size) for at, size in zip(positions[:tested], sizes, strict=False))
    shape = jnp.broadcast_shapes(*(at.shape for at in positions))
    return jnp.broadcast_to(flat, shape), joined(operator.and_, True, tests)
