"""The bad-index policies: looking at index values on the host, at once or from a compiled program."""

import functools
import math
import operator
import struct
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from xlaops._core import shortcuts
from xlaops._core.arguments import as_choice
from xlaops._core.arrays import Array, ArrayLike, as_indices, is_traced, to_host
from xlaops._core.errors import InvalidArgumentError, UnimplementedError
from xlaops._core.failure import fail_if, first_where
from xlaops._core.limits import Shape, is_empty, is_static, show
from xlaops._core.meshes import replicated_if_explicit
from xlaops._core.ops import CURRENT_OP, in_xla_mode
from xlaops._indexing.checks.alarms import shown_to_checkify

_FEW = 64
_UNSIGNED = {1: "B", 2: "H", 4: "I", 8: "Q"}
_WORDING = {
    "scatter": "{name}{at} = {index} does not index into shape {shape}",
    "gather": "{name}{at} = {index} does not index into param shape {shape}",
    "row": "{name}{at} = {index} is not in [0, {size})",
    "segment": "{name}{at} = {index} is out of range [0, {size})",
    "sorted": "{name}{at} = {index} is out of range [0, {size})",
}


class Bounds(NamedTuple):
    """What indices must satisfy.

    Attributes:
        style: "scatter" and "gather" for index tuples; "row" for single indices; "segment" for ids, which may
            be negative; "sorted" for ids that must not decrease.
        sizes: The size of each indexed dimension.
        shape: The shape to quote in errors about index tuples.
        name: The argument to blame.
        cure: What an error about a bad index advises.
    """

    style: str
    sizes: Shape
    shape: Shape = ()
    name: str = "indices"
    cure: str = 'Correct them, or pass bad_indices_policy="IGNORE" to drop the bad ones.'

    @property
    def tuples(self) -> bool:
        """Whether indices are tuples along their last dimension."""
        return self.style in ("scatter", "gather")


def as_policy(value: Any) -> str:
    """Reads `bad_indices_policy`."""
    if value is None:
        return "DEFAULT"
    return as_choice(value, "bad_indices_policy", ("", "DEFAULT", "IGNORE", "ERROR")) or "DEFAULT"


def read_indices(value: ArrayLike, argument: str) -> Array:
    """Converts indices that are about to enter the `staged` part of an op."""
    indices = as_indices(value, argument)
    return saturated(indices) if in_xla_mode() else indices


def saturated(indices: Array) -> Array:
    """Narrows host indices to what JAX can hold. One that does not fit stays bad instead of wrapping."""
    if not isinstance(indices, np.ndarray) or (indices.dtype != object and indices.dtype.itemsize <= 4):
        return indices
    info = np.iinfo(jax.dtypes.canonicalize_dtype(np.int64))
    low = 0 if indices.dtype.kind == "u" else info.min
    return np.asarray(np.clip(indices, low, info.max), info.dtype)


def _out_of_range(
    bounds: Bounds, op: str | None, shape: Shape, count: Any, position: Any, *index: Any
) -> InvalidArgumentError:
    at = np.unravel_index(position, shape)
    first = _WORDING[bounds.style].format(
        name=bounds.name,
        at=show(at) if at else "",
        index=list(map(int, index)) if bounds.tuples else index[0],
        shape=show(bounds.shape),
        size=bounds.sizes[0],
    )
    return InvalidArgumentError(
        f"{first} ({count} bad {'index' if count == 1 else 'indices'} of {math.prod(shape)}). Indices count "
        f"from 0 and do not wrap. {bounds.cure}",
        op,
    )


def _unsorted(
    bounds: Bounds, op: str | None, position: Any, earlier: Any, later: Any
) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"{bounds.name} must be sorted, but {bounds.name}[{position + 1}] = {later} follows {earlier}: "
        "segment ids are not increasing. Sort them, or use the unsorted_segment op.",
        op,
    )


def _outside(bounds: Bounds, indices: Any) -> tuple[Any, list[Any]]:
    """Tells which indices are bad, for NumPy and JAX alike. Also returns each of their coordinates."""
    columns = [indices[..., k] for k in range(len(bounds.sizes))] if bounds.tuples else [indices]
    most = math.inf if indices.dtype == object else np.iinfo(indices.dtype).max
    bad = columns[0] != columns[0]
    for column, size in zip(columns, bounds.sizes, strict=True):
        if bounds.style != "segment":
            bad = bad | (column < 0)
        if is_static(size) and size <= most:
            bad = bad | (column >= (size if most == math.inf else indices.dtype.type(size)))
    return bad, columns


def _check_now(bounds: Bounds, host: np.ndarray) -> None:
    """Raises if any index is bad."""
    if bounds.style == "sorted" and (falls := host[1:] < host[:-1]).any():
        i = np.argmax(falls)
        raise _unsorted(bounds, None, i, host[i], host[i + 1])
    smallest = min(size if is_static(size) else 2**63 for size in bounds.sizes)
    if (bounds.style == "segment" or host.min() >= 0) and host.max() < smallest:
        return
    bad, columns = _outside(bounds, host)
    if count := np.count_nonzero(bad):
        i = np.argmax(bad)
        raise _out_of_range(bounds, None, np.shape(bad), count, i, *(x.flat[i] for x in columns))


def _check_when_run(bounds: Bounds, indices: Any) -> None:
    """Fails the running program if any index is bad, with the words of a check on the host."""
    if not bounds.sizes or is_empty(indices.shape):
        return
    if not is_static(*indices.shape, *bounds.sizes):
        raise UnimplementedError(
            'bad_indices_policy="ERROR" calls the host, so it cannot be exported. Use "IGNORE".'
        )
    op, (bad, columns) = CURRENT_OP.get(), _outside(bounds, indices)
    count = bad.sum(dtype=int)
    failed, facts = count > 0, [count, *first_where(bad, *columns)]
    if bounds.style == "sorted":
        ids = replicated_if_explicit(indices)
        falls = ids[1:] < ids[:-1]
        failed |= falls.any()
        facts += [falls.sum(dtype=int), *first_where(falls, ids[:-1], ids[1:])]

    def explain(*facts: Any) -> InvalidArgumentError:
        if bounds.style == "sorted" and facts[3]:
            return _unsorted(bounds, op, *facts[4:])
        return _out_of_range(bounds, op, shape, *facts[: 2 + len(bounds.sizes)])

    shape = bad.shape
    fail_if(failed, explain, *facts)


@functools.lru_cache(maxsize=1024)
def _quick_test(bounds: Bounds, count: int, dtype: np.dtype) -> Callable[[Any], bool]:
    """Returns a test for a few indices, for which Python is quicker than NumPy. Any negative one fails."""
    order = ">" if dtype.str[0] == ">" else "<"
    unpack = struct.Struct(f"{order}{count}{_UNSIGNED[dtype.itemsize]}").unpack
    # Read as unsigned, a negative index is above every value of its dtype.
    limits = [min(size, jnp.iinfo(dtype).max + 1) for size in bounds.sizes] * (count // len(bounds.sizes))
    any_order = bounds.style != "sorted"

    def are_good(indices: Any) -> bool:
        try:
            values = unpack(memoryview(indices))
        except (BufferError, ValueError):  # They are not one row-major block in the host's memory.
            values = unpack(np.asarray(indices).tobytes())
        return all(map(operator.lt, values, limits)) and (any_order or list(values) == sorted(values))

    return are_good


def _are_few(bounds: Bounds, indices: Array) -> bool:
    local = indices.dtype != object if isinstance(indices, np.ndarray) else indices.is_fully_addressable
    return local and 0 < indices.size <= _FEW and is_static(*bounds.sizes)


def enforce(policy: str, bounds: Bounds, indices: Array) -> Array:
    """Applies a policy, and returns indices that are safe to hand to JAX."""
    if policy == "IGNORE" or not bounds.sizes:
        return saturated(indices)
    if not is_traced(indices):
        if _are_few(bounds, indices) and (test := _quick_test(bounds, indices.size, indices.dtype))(indices):
            shortcuts.note_test(test, indices)
            return indices
        if indices.size:
            _check_now(bounds, to_host(indices))
        unproven = bounds.style == "segment" or indices.dtype == object or not is_static(*bounds.sizes)
        return saturated(indices) if unproven else indices
    if policy == "ERROR":
        _check_when_run(bounds, indices)
    return shown_to_checkify(indices, bounds.sizes, tuples=bounds.tuples, padded=bounds.style == "segment")


def allowing_padding(policy: str, shape: Shape, indices: Any) -> tuple[str, Any]:
    """Returns the policy and the row numbers for a scatter of `IndexedSlices`.

    Traced ones may hold the -1 of `merge_duplicates`, which `checkify` would otherwise report.
    """
    if not is_traced(indices) or as_policy(policy) != "DEFAULT":
        return policy, indices
    return "IGNORE", enforce("DEFAULT", Bounds("segment", shape[:1]), as_indices(indices, "indices"))
