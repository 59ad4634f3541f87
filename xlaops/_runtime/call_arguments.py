"""Reading the arguments of functions: dtypes, options that have no meaning here, and what is static."""

from typing import Any

import jax
import numpy as np

from xlaops._core.arguments import read_dtype
from xlaops._core.arrays import as_array, is_extended, kind_of
from xlaops._core.errors import InvalidArgumentError, UnimplementedError


def as_dtype(value: Any, argument: str) -> np.dtype:
    """Reads a numeric dtype of NumPy, JAX or TensorFlow. 64-bit ones follow `jax_enable_x64`."""
    dtype = read_dtype(value)
    if value is None or kind_of(dtype) in ("string", "other") or is_extended(dtype):
        raise InvalidArgumentError(
            f"{argument} must be a bool, integer, float or complex dtype, like 'float32', but got {value!r}."
        )
    return jax.dtypes.canonicalize_dtype(dtype.newbyteorder("="))


def require_default(why: str, default: object, **options: object) -> None:
    """Refuses options that are there only to keep TensorFlow's argument order."""
    for argument, value in options.items():
        if value is not default:
            raise UnimplementedError(f"{argument}={value!r} is not supported. {why} Leave the argument out.")


def require_callable(value: object, argument: str) -> None:
    """Refuses what cannot be called."""
    if not callable(value):
        raise InvalidArgumentError(f"{argument} must be callable, but got {value!r}.")


def is_array(leaf: object) -> bool:
    """Tells whether a leaf of a pytree is data that `jax.jit` can trace."""
    if isinstance(leaf, np.ndarray | np.generic):
        return leaf.dtype.kind not in "OSUT"
    return isinstance(leaf, jax.Array | jax.Ref | jax.core.Tracer)


def is_variable(node: object) -> bool:
    """Tells whether a node of a pytree stands for the array that it holds."""
    return hasattr(node, "__jax_array__") and not isinstance(node, jax.Array)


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
