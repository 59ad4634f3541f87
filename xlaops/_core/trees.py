"""Splitting a pytree into the arrays that JAX is to trace and the rest."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np

from xlaops._core.arrays import is_array, is_variable

_TAKEN = object()


def _key(leaf: object) -> object:
    """Compares by type and value where that is possible, and otherwise by identity."""
    if isinstance(leaf, float | complex | np.generic):
        return type(leaf), repr(leaf)  # NaN equals itself, and -0.0 is not 0.0.
    try:
        hash(leaf)
    except TypeError:
        return id(leaf)
    return id(leaf) if is_array(leaf) or is_variable(leaf) else (type(leaf), leaf)


class Static:
    """What `split` leaves of a pytree. It is hashable, so it can be the metadata of another."""

    def __init__(self, structure: Any, leaves: list[Any]) -> None:
        self.structure, self.leaves = structure, leaves

    def join(self, taken: Iterable[Any] = ()) -> Any:
        """Returns the pytree, with `taken` in the places of the leaves that were taken out."""
        rest = iter(taken)
        return self.structure.unflatten([next(rest) if leaf is _TAKEN else leaf for leaf in self.leaves])

    @functools.cached_property
    def _key(self) -> tuple[Any, ...]:
        return self.structure, *map(_key, self.leaves)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Static) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def __repr__(self) -> str:
        return f"Static({self.structure}, {self.leaves})"


def split(
    tree: Any, takes: Callable[[Any], bool] = is_array, is_leaf: Callable[[Any], bool] | None = None
) -> tuple[Static, list[Any]]:
    """Returns the rest of `tree`, and the leaves that `takes` accepts."""
    leaves, structure = jax.tree.flatten(tree, is_leaf)
    kept = [_TAKEN if takes(leaf) else leaf for leaf in leaves]
    return Static(structure, kept), [leaf for leaf, mark in zip(leaves, kept, strict=True) if mark is _TAKEN]
