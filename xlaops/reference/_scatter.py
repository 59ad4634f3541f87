"""Scatters: each slot's old value and its updates are stacked in order, then reduced."""

import math
from typing import Any

import numpy as np

from xlaops.reference import _reductions
from xlaops.reference._base import (
    Result,
    as_array,
    as_indices,
    in_bounds,
    reference_family,
    reference_op,
    widen,
    zeros,
)


def _scatter(
    reduction: _reductions.Reduction, tensor: Any, indices: Any, updates: Any, policy: str
) -> Result:
    tensor, indices = as_array(tensor), as_indices(indices)
    updates = as_array(updates).astype(tensor.dtype)
    if indices.ndim == 1 and indices.size == 0 and updates.size == 0:
        return tensor.copy(), lambda cotangent: (cotangent.astype(tensor.dtype), np.zeros_like(updates))
    depth, count = indices.shape[-1], math.prod(indices.shape[:-1])
    if indices.ndim < 2 or updates.shape != indices.shape[:-1] + tensor.shape[depth:]:
        raise ValueError(f"Indices {indices.shape} and updates {updates.shape} do not fit {tensor.shape}.")

    slots = indices.reshape(count, depth)
    kept = in_bounds(slots, tensor.shape[:depth], policy).all(axis=1)
    members = _reductions.group(map(tuple, slots.tolist()), kept)
    old, rows = widen(tensor), widen(updates).reshape(count, *tensor.shape[depth:])
    stacks = {slot: np.concatenate([old[*slot, ...][None], rows[own]]) for slot, own in members.items()}

    new = old.copy()
    for slot, stack in stacks.items():
        new[slot] = reduction.value(stack)

    def backward(cotangent: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        d_old, d_rows = reduction.gradient(old[None], cotangent)[0], np.zeros_like(rows)
        for slot, stack in stacks.items():
            d_stack = reduction.gradient(stack, cotangent[slot])
            d_old[slot], d_rows[members[slot]] = d_stack[0], d_stack[1:]
        return d_old.astype(tensor.dtype), d_rows.reshape(updates.shape).astype(tensor.dtype)

    return new.astype(tensor.dtype), backward


@reference_op
def scatter_nd(
    indices: Any,
    updates: Any,
    shape: Any,
    bad_indices_policy: str = "",
    name: str | None = None,
    *,
    unique_indices: bool = False,
) -> Result:
    """Sums updates into zeros.

    Examples:
        >>> from xlaops import reference
        >>> reference.scatter_nd([[2], [0], [2]], [5, 6, 9], [3]).tolist()
        [6, 0, 14]
    """
    blank = zeros(tuple(int(size) for size in shape), as_array(updates).dtype)
    value, backward = _scatter(_reductions.SUM, blank, indices, updates, bad_indices_policy)
    return value, lambda cotangent: backward(cotangent)[1:]


@reference_op
def scatter_nd_non_aliasing_add(
    input: Any,
    indices: Any,
    updates: Any,
    bad_indices_policy: str = "",
    name: str | None = None,
    *,
    unique_indices: bool = False,
) -> Result:
    """Adds updates to a copy of `input`.

    Examples:
        >>> from xlaops import reference
        >>> reference.scatter_nd_non_aliasing_add([8, 8], [[1], [1]], [2, 3]).tolist()
        [8, 13]
    """
    return _scatter(_reductions.SUM, input, indices, updates, bad_indices_policy)


@reference_op
def tensor_scatter_nd_update(
    tensor: Any,
    indices: Any,
    updates: Any,
    name: str | None = None,
    *,
    bad_indices_policy: str = "",
    unique_indices: bool = False,
) -> Result:
    """Overwrites slots; the last duplicate wins.

    Examples:
        >>> from xlaops import reference
        >>> reference.tensor_scatter_nd_update([8, 8], [[1], [1]], [2, 3]).tolist()
        [8, 3]
    """
    return _scatter(_reductions.LAST, tensor, indices, updates, bad_indices_policy)


@reference_family("tensor_scatter_nd_{}")
def _tensor_scatter(
    how: str,
    tensor: Any,
    indices: Any,
    updates: Any,
    bad_indices_policy: str = "",
    name: str | None = None,
    *,
    unique_indices: bool = False,
) -> Result:
    """Stands for `xlaops.{name}`.

    Examples:
        >>> from xlaops import reference
        >>> reference.{name}([8, 8], [[1], [1]], [2, 3]).tolist()
        {0}
    """
    return _scatter(_reductions.NAMED[how], tensor, indices, updates, bad_indices_policy)


tensor_scatter_nd_add = _tensor_scatter("add", [8, 13])
tensor_scatter_nd_sub = _tensor_scatter("sub", [8, 3])
tensor_scatter_nd_mul = _tensor_scatter("mul", [8, 48])
tensor_scatter_nd_div = _tensor_scatter("div", [8, 1])
tensor_scatter_nd_min = _tensor_scatter("min", [8, 2])
tensor_scatter_nd_max = _tensor_scatter("max", [8, 8])
