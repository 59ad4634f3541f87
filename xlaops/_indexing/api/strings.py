"""Scatter and gather for strings, with NumPy on the host. Results are object arrays of bytes."""

from typing import Any

import numpy as np

from xlaops._core.arrays import is_traced, strings_under_jit


def _locate(sizes: tuple[int, ...], index: Any) -> tuple[np.ndarray, tuple[np.ndarray, ...]]:
    """Returns which index tuples are good, and the coordinates of those."""
    if is_traced(index):
        raise strings_under_jit()
    index = np.asarray(index)
    good = np.asarray(((index >= 0) & (index < sizes[: index.shape[-1]])).all(-1))
    return good, tuple(index[good].astype(np.intp).T)


def scatter(table: np.ndarray, index: Any, updates: Any, *, concatenate: bool = False) -> np.ndarray:
    """Returns a copy of the table with slots replaced, or with the updates appended to them in order."""
    result = table.copy()
    if updates.size:
        good, coordinates = _locate(table.shape, index)
        for slot, update in zip(zip(*coordinates, strict=True), updates[good], strict=True):
            result[slot] = result[slot] + update if concatenate else update
    return result


def gather(table: np.ndarray, index: Any, batch_dims: int, axis: int) -> np.ndarray:
    """Reads the slots that start at dimension `axis`; a bad index reads b""."""
    if is_traced(index):
        raise strings_under_jit()
    index = np.asarray(index)
    shape = table.shape[:axis] + index.shape[batch_dims:-1] + table.shape[axis + index.shape[-1] :]
    result = np.full(shape, b"", object)
    for outer in np.ndindex(table.shape[:axis]):
        part = table[(*outer, ...)]
        good, coordinates = _locate(part.shape, index[outer[:batch_dims]])
        result[(*outer, ...)][good] = part[coordinates]
    return result
