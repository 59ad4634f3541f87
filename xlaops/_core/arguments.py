"""Reading the arguments that are not arrays: integers, shapes, flags and named choices."""

import operator
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from xlaops._core.arrays import is_extended, is_traced, kind_of
from xlaops._core.errors import InvalidArgumentError, UnimplementedError
from xlaops._core.limits import Shape, Size, check_result_size


def _refuse_tracer(value: object, argument: str) -> None:
    if is_traced(value):
        raise InvalidArgumentError(
            f"{argument} must be known when the op is compiled, but it is traced. Pass Python integers such "
            "as x.shape, or mark it static in jax.jit."
        )


def as_int(value: Any, argument: str) -> int:
    """Reads a concrete integer."""
    if type(value) is int:
        return value
    _refuse_tracer(value, argument)
    if not isinstance(value, bool):
        try:
            return operator.index(value)
        except TypeError:
            pass
    raise InvalidArgumentError(f"{argument} takes integers, but got {value!r}.")


def as_size(value: Any, argument: str) -> Size:
    """Reads the size of a dimension, which may be symbolic."""
    if type(value) is not int and jax.export.is_symbolic_dim(value):
        return value
    size = as_int(value, argument)
    if size < 0:
        raise InvalidArgumentError(f"{argument} must not be negative, but got {size}.")
    return size


def as_items(value: Any, argument: str) -> Sequence[Any] | None:
    """Returns the items of a sequence or concrete array, and None for a scalar."""
    if isinstance(value, tuple | list):
        return value
    _refuse_tracer(value, argument)
    if isinstance(value, str | bytes | dict | set) or not hasattr(value, "__len__"):
        return None
    items = np.asarray(value).tolist()
    return items if isinstance(items, list) else None


def as_shape(value: Any, argument: str) -> Shape:
    """Reads the shape of a result."""
    items = as_items(value, argument)
    if items is None:
        raise InvalidArgumentError(
            f"{argument} must be a sequence of sizes such as [4, 3], but got {value!r}."
        )
    shape = tuple(as_size(size, argument) for size in items)
    check_result_size(shape)
    return shape


def as_positive(value: Any, argument: str, limit: int) -> int:
    """Reads an integer from 1 to `limit`."""
    number = as_int(value, argument)
    if not 1 <= number <= limit:
        raise InvalidArgumentError(f"{argument} must be positive and at most {limit}, but got {number}.")
    return number


def as_flag(value: Any, argument: str) -> bool:
    """Reads a concrete bool. None is False, as in TensorFlow."""
    if value is None:
        return False
    _refuse_tracer(value, argument)
    if isinstance(value, int | np.bool_ | np.integer) and value in (0, 1):
        return bool(value)
    raise InvalidArgumentError(f"{argument} must be True or False, but got {value!r}.")


def as_choice(value: Any, argument: str, choices: tuple[str, ...]) -> str:
    """Reads one of several names, in any letter case."""
    if isinstance(value, str):
        if value in choices:
            return value
        for choice in choices:
            if choice.lower() == value.lower():
                return choice
    raise InvalidArgumentError(
        f"{argument} must be one of {', '.join(map(repr, choices))}, but got {value!r}."
    )


def read_dtype(value: Any) -> np.dtype:
    """Reads a dtype of NumPy, JAX or TensorFlow. Anything else gives `object`, for the caller to refuse."""
    try:
        return np.dtype(getattr(value, "as_numpy_dtype", value))
    except (TypeError, ValueError, SyntaxError):
        return np.dtype(object)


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
