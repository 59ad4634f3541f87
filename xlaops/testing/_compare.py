"""Compares arrays, and nests of them, on the host."""

from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from xlaops._runtime.variables.indexed_slices import IndexedSlices
from xlaops._tools.closeness import too_far

_TOLERANCES = {"bfloat16": 1e-2, "float16": 1e-3, "float32": 1e-6, "float64": 1e-12}
_MISMATCHES_SHOWN = 5


def to_host(values: Any) -> Any:
    """Replaces each array or Variable of a pytree by a NumPy array."""

    def convert(leaf: Any) -> Any:
        if isinstance(leaf, IndexedSlices):
            return leaf.tree_unflatten(leaf.dense_shape, to_host((leaf.values, leaf.indices)))
        if hasattr(leaf, "numpy"):
            return np.asarray(leaf.numpy())
        return np.asarray(leaf) if isinstance(leaf, jax.Array) else leaf

    return jax.tree.map(
        convert, values, is_leaf=lambda node: hasattr(node, "numpy") or isinstance(node, IndexedSlices)
    )


def _default_tolerance(dtype: np.dtype) -> float:
    if not jnp.issubdtype(dtype, jnp.inexact):
        return 0.0
    limits = jnp.finfo(dtype)
    return _TOLERANCES.get(limits.dtype.name, float(limits.eps))


def _is_nest(value: Any) -> bool:
    """Whether this is a sequence to compare item by item, rather than one array written as lists."""
    if not isinstance(value, list | tuple):
        return False
    if any(isinstance(item, np.ndarray) or _fields(item) is not None or _is_nest(item) for item in value):
        return True
    return len({np.shape(item) for item in value}) > 1


def _fields(value: Any) -> Mapping[Any, Any] | None:
    """Returns the parts of a mapping, a named tuple or any other pytree node but a sequence, by name."""
    if isinstance(value, Mapping):
        return value
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        return value._asdict()
    if value is None or isinstance(value, list | tuple) or jax.tree_util.all_leaves([value]):
        return None
    if hasattr(value, "dense_shape"):
        return {name: getattr(value, name) for name in ("values", "indices", "dense_shape")}
    children = jax.tree.leaves_with_path(value, is_leaf=lambda child: child is not value)
    return {jax.tree_util.keystr(path, simple=True): child for path, child in children}


def _as_array(value: Any) -> np.ndarray:
    array = np.asarray(value)
    if array.dtype.kind not in "OSU":
        return array
    # From `value` again, because NumPy's fixed-width strings lose trailing NULs.
    encode = np.frompyfunc(lambda item: item.encode() if isinstance(item, str) else item, 1, 1)
    return np.asarray(encode(np.asarray(value, object)), object)


def _mismatches(
    a: np.ndarray, b: np.ndarray, rtol: float | None, atol: float | None
) -> tuple[np.ndarray, str]:
    """Returns where two arrays of one shape differ, and in what way."""
    default = max(_default_tolerance(a.dtype), _default_tolerance(b.dtype))
    rtol, atol = (default if tolerance is None else tolerance for tolerance in (rtol, atol))
    if object in (a.dtype, b.dtype) or not (default or rtol or atol):
        return np.asarray(a != b), "are not equal"
    return too_far(
        a, b, rtol, atol
    ), f"are not close (rtol={rtol:g}, atol={atol:g})" if rtol or atol else "are not equal"


def differences(a: Any, b: Any, rtol: float | None, atol: float | None, path: str = "") -> Iterator[str]:
    """Yields a description of each place where two nests of host values differ."""
    where = f" at {path}" if path else ""
    named = _fields(a), _fields(b)
    by_position = (
        isinstance(a, list | tuple | np.ndarray)
        and isinstance(b, list | tuple | np.ndarray)
        and None in named
    )
    if named != (None, None) and not by_position:
        if named[0] is None or named[1] is None or named[0].keys() != named[1].keys():
            yield f"The keys differ{where}: {a!r} against {b!r}."
            return
        for key in named[0]:
            yield from differences(named[0][key], named[1][key], rtol, atol, f"{path}[{key!r}]")
        return
    if _is_nest(a) or _is_nest(b):
        lengths = [len(x) if isinstance(x, list | tuple) or np.ndim(x) else None for x in (a, b)]
        if lengths[0] != lengths[1]:
            yield f"The lengths differ{where}: {lengths[0]} against {lengths[1]}."
            return
        for i, (item_a, item_b) in enumerate(zip(a, b, strict=True)):
            yield from differences(item_a, item_b, rtol, atol, f"{path}[{i}]")
        return
    a, b = _as_array(a), _as_array(b)
    if a.shape != b.shape:
        yield f"The shapes differ{where}: {a.shape} against {b.shape}."
        return
    wrong, how = _mismatches(a, b, rtol, atol)
    if wrong.any():
        heading = f"{wrong.sum()} of {wrong.size} elements{where} {how}; {a.dtype} against {b.dtype}:"
        yield heading + listed(wrong, a, b)


def compare(a: Any, b: Any, rtol: float | None, atol: float | None) -> list[str]:
    """Describes each place where two nests of arrays differ."""
    return list(differences(to_host(a), to_host(b), rtol, atol))


def listed(wrong: np.ndarray, *arrays: np.ndarray) -> str:
    """Shows the first wrong elements. Two dtypes may print unequal values alike, so they get all digits."""
    exact = len({x.dtype for x in arrays}) > 1
    lines = []
    for place in np.argwhere(wrong)[:_MISMATCHES_SHOWN].tolist():
        values = (x.item(*place) if exact else x[tuple(place)] for x in arrays)
        lines.append(f"\n  {place}: {' against '.join(map(str, values))}")
    return "".join(lines)
