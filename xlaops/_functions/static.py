"""The arguments of a compiled function: which are traced and which are static."""

from typing import Any

import jax
import numpy as np

from xlaops._core.arrays import as_array, is_array, is_variable


def as_argument(value: Any, argument: str, dtype: Any = None) -> Any:
    """Like `as_array`, but a Variable stays writable and a random key passes."""
    ready = is_variable(value) or isinstance(value, jax.Array)
    return value if ready and (dtype is None or value.dtype == dtype) else as_array(value, argument, dtype)


def _key(leaf: object) -> object:
    """Compares by type and value where that is possible, and otherwise by identity."""
    if isinstance(leaf, float | complex | np.generic):
        return type(leaf), repr(leaf)  # NaN equals itself, and -0.0 is not 0.0.
    try:
        hash(leaf)
    except TypeError:
        return id(leaf)
    return id(leaf) if is_array(leaf) or is_variable(leaf) else (type(leaf), leaf)


_TAKEN = object()


class Static:
    """A hashable snapshot of a pytree, less the leaves that are taken out of it to be traced."""

    def __init__(self, structure: Any, leaves: list[Any]) -> None:
        self.structure, self.leaves = structure, leaves
        self._key = (structure, *map(_key, leaves))

    @classmethod
    def whole(cls, tree: Any) -> "Static":
        """Takes nothing out. Arrays and Variables count by their identity."""
        leaves, structure = jax.tree.flatten(tree, is_leaf=is_variable)
        return cls(structure, leaves)

    @classmethod
    def split(cls, tree: Any) -> tuple["Static", list[Any]]:
        """Returns what is static in `tree`, and its arrays."""
        leaves, structure = jax.tree.flatten(tree)
        kept = [_TAKEN if is_array(leaf) else leaf for leaf in leaves]
        return cls(structure, kept), [leaf for leaf, mark in zip(leaves, kept, strict=True) if mark is _TAKEN]

    def join(self, taken: Any) -> Any:
        """Undoes `split`."""
        rest = iter(taken)
        return self.structure.unflatten([next(rest) if leaf is _TAKEN else leaf for leaf in self.leaves])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Static) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def __repr__(self) -> str:
        return f"Static({self.structure}, {self.leaves})"
