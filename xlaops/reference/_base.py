"""What every reference op shares: its link to a gradient, its arithmetic dtype and its bounds check."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec

import numpy as np

from xlaops._families import member

P = ParamSpec("P")

Backward = Callable[[np.ndarray], tuple[Any, ...]]
Result = tuple[Any, Backward]
"""An op's value, and a function from a cotangent to the gradient of each differentiable argument."""

_DEFINITIONS: dict[Callable[..., Any], Callable[..., Result]] = {}


def reference_op(definition: Callable[P, Result]) -> Callable[P, Any]:
    """Turns a function that returns a `Result` into an op that returns the value and is known to `vjp`."""

    @functools.wraps(definition)
    def value(*args: P.args, **kwargs: P.kwargs) -> Any:
        with np.errstate(all="ignore"):
            return definition(*args, **kwargs)[0]

    signature = inspect.signature(definition).replace(return_annotation=Any)
    value.__signature__ = signature  # type: ignore[attr-defined]
    _DEFINITIONS[value] = definition
    return value


def reference_family(
    pattern: str,
) -> Callable[[Callable[Concatenate[str, P], Result]], Callable[..., Callable[P, Any]]]:
    """Turns the definition of several ops into what makes each, from the last arguments of `member`."""
    return lambda definition: lambda *args, **more: reference_op(member(definition, pattern, *args, **more))


def vjp(op: Callable[..., Any], cotangent: Any, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
    """Returns the gradient of `sum(cotangent * op(*args, **kwargs))`.

    Complex values follow `jax.vjp`: nothing is conjugated.

    Args:
        op: A function of `xlaops.reference`.
        cotangent: An array that broadcasts to the op's result (to the pooled values, for
            `max_pool_with_argmax`).
        *args: The op's arguments.
        **kwargs: The op's keyword arguments.

    Returns:
        One gradient for each argument that holds data (not indices, ids or shapes), in argument order.

    Examples:
        >>> from xlaops import reference
        >>> grads = reference.vjp(reference.tensor_scatter_nd_max, 1.0, [5.0, 0.0], [[0], [1]], [5.0, 7.0])
        >>> [grad.tolist() for grad in grads]
        [[0.5, 0.0], [0.5, 1.0]]
    """
    if op not in _DEFINITIONS:
        raise ValueError(f"vjp: op must be a function of xlaops.reference, but got {op!r}.")
    with np.errstate(all="ignore"):
        value, backward = _DEFINITIONS[op](*args, **kwargs)
        shape = (value[0] if isinstance(value, tuple) else value).shape
        return backward(np.broadcast_to(widen(np.asarray(cotangent)), shape))


def as_array(value: Any) -> np.ndarray:
    """Converts to NumPy; text becomes an object array of bytes."""
    array = np.asarray(value)
    if array.dtype.kind not in "OSU":
        return array
    items = np.asarray(value, dtype=object)
    encoded = [item.encode() if isinstance(item, str) else bytes(item) for item in items.flat]
    return np.array(encoded, dtype=object).reshape(items.shape)


def as_indices(value: Any) -> np.ndarray:
    """Converts indices to int64. A uint64 that wraps was out of range anyway."""
    return np.asarray(value).astype(np.int64)


def is_float(dtype: np.dtype) -> bool:
    """Tells whether a dtype is a real float, counting those that NumPy knows only as extensions."""
    return "float" in dtype.name


def widen(array: np.ndarray) -> np.ndarray:
    """Takes floats to double precision, so that a result is rounded once, at the end."""
    if is_float(array.dtype):
        return array.astype(np.float64)
    return array.astype(np.complex128) if array.dtype.kind == "c" else array


def zeros(shape: Any, dtype: np.dtype) -> np.ndarray:
    """Returns zeros, or empty strings."""
    return np.full(shape, b"", object) if dtype.kind == "O" else np.zeros(shape, dtype)


def in_bounds(indices: np.ndarray, sizes: Any, policy: str) -> np.ndarray:
    """Returns which indices lie in `[0, sizes)`. Any other is an error, unless the policy ignores it."""
    good = (indices >= 0) & (indices < np.asarray(sizes, np.int64))
    if (policy or "").upper() != "IGNORE" and not good.all():
        raise ValueError(f"Index {indices[~good][0]} is out of range for size {sizes}.")
    return good
