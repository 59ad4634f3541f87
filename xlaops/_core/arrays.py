"""Turning what users pass into arrays, without losing or wrapping a value.

Host data stays a NumPy array until the kernel is launched, so that it can be checked even inside `jax.jit`.
"""

import functools
import numbers
from collections.abc import Iterable, Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from xlaops._core import shortcuts
from xlaops._core.errors import InvalidArgumentError, UnimplementedError
from xlaops._core.limits import show

Array = jax.Array | np.ndarray


class Convertible(Protocol):
    """A Variable, a tensor of another library, or anything else that NumPy can convert."""

    def __array__(self) -> np.ndarray: ...


class Stored:
    """The base of `Variable`, by which the code below it knows one. Its value as an array would be a copy."""

    _gather: Any


ArrayLike = jax.typing.ArrayLike | Convertible | Sequence[Any] | bytes
DTypeLike = jax.typing.DTypeLike
Sizes = Sequence[int] | Array
PyTree = Any  # Arrays in any nest of tuples, lists, dicts and registered classes.

_KINDS = {"b": "bool", "i": "integer", "u": "integer", "f": "float", "c": "complex", "O": "string"}


@functools.cache
def kind_of(dtype: Any) -> str:
    """Returns "bool", "integer", "float", "float8", "complex", "string" or "other"."""
    if getattr(dtype, "name", "").startswith("float8"):  # They can be moved, but have no arithmetic.
        return "float8" if hasattr(jnp, dtype.name) else "other"
    return "float" if dtype == jnp.bfloat16 else _KINDS.get(getattr(dtype, "kind", ""), "other")


def is_extended(dtype: Any) -> bool:
    """Tells whether `dtype` is NumPy's long double, real or complex, which JAX lacks."""
    return dtype.type in (np.longdouble, np.clongdouble)


def is_half(dtype: Any) -> bool:
    """Tells whether `dtype` is float16 or bfloat16."""
    return kind_of(dtype) == "float" and dtype.itemsize < 4


def widen(x: jax.Array) -> jax.Array:
    """Returns `x` in the dtype that sums accumulate in."""
    return x.astype(np.float32) if is_half(x.dtype) or kind_of(x.dtype) == "float8" else x


def extreme(dtype: Any, *, highest: bool, finite: bool = False) -> np.ndarray:
    """Returns the highest or lowest value of a real dtype."""
    if kind_of(dtype) == "integer":
        return np.array(np.iinfo(dtype).max if highest else np.iinfo(dtype).min, dtype)
    limit = float(jnp.finfo(dtype).max) if finite else np.inf
    return np.array(limit if highest else -limit, dtype)


def is_traced(x: object) -> bool:
    """Tells whether the values of `x` are unknown."""
    return isinstance(x, jax.core.Tracer)


def require_kind(dtype: Any, argument: str, kinds: tuple[str, ...]) -> None:
    """Refuses a dtype that is of none of `kinds`."""
    kind = kind_of(dtype)
    if kind not in kinds:
        raise InvalidArgumentError(
            f"{argument} must have a dtype of kind {' or '.join(kinds)}, but got "
            f"{kind if kind == 'string' else dtype}. Convert it first, for example with .astype()."
        )


def require_alive(x: Array, argument: str) -> None:
    """Refuses an array whose memory is gone."""
    if isinstance(x, jax.Array) and not is_traced(x) and x.is_deleted():
        raise InvalidArgumentError(
            f"{argument} has been deleted, by delete() or by a call that it was donated to. Pass that call's "
            "result, or a copy made before it."
        )


def read(value: Any, argument: str) -> Array:
    """Returns a JAX array as it is, and anything else as a NumPy array of its own dtype."""
    if isinstance(value, jax.Array):
        return value
    if type(value) is not np.ndarray:
        if isinstance(value, jax.Ref):
            return value[...]
        if hasattr(value, "__jax_array__"):  # A Variable; one of strings has no JAX form.
            return value.value() if getattr(value, "dtype", None) == np.object_ else value.__jax_array__()
        value = _to_numpy(value, argument)
    if isinstance(value, np.ndarray) and not value.dtype.isnative:
        return value.astype(value.dtype.newbyteorder("="))
    return value


def _to_numpy(value: Any, argument: str) -> Array:
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        raise InvalidArgumentError(f"{argument} has masked entries, which have no value. Call .filled().")
    try:
        try:
            host = np.asarray(value)
        except jax.errors.TracerArrayConversionError:
            return jnp.asarray(value)
        # NumPy's fixed-width strings drop trailing NULs, and it turns huge integers beside others to floats.
        lossy = host.dtype.kind in "SU" or (host.dtype == np.float64 and _has_huge_integers(value, host))
        return np.array(value, object) if lossy else host
    except (TypeError, ValueError, RuntimeError, OverflowError) as error:
        raise InvalidArgumentError(
            f"{argument} must be an array or a rectangular nest of numbers, but this "
            f"{type(value).__name__} cannot be converted to one: {error}"
        ) from None


def _has_huge_integers(value: object, host: np.ndarray) -> bool:
    return (
        isinstance(value, list | tuple)
        and host.size > 0
        and np.abs(host).max() >= 2.0**63
        and all(isinstance(item, int) for item in np.array(value, object).flat)
    )


def _from_objects(host: np.ndarray, argument: str) -> np.ndarray:
    """Returns strings as an object array of bytes, and numbers held as objects as a numeric array."""
    items = host.ravel().tolist()
    if all(isinstance(item, str | bytes) for item in items):
        encoded = [item.encode(errors="surrogatepass") if isinstance(item, str) else item for item in items]
        return np.array(encoded, object).reshape(host.shape)
    if all(isinstance(item, numbers.Number) for item in items):
        numeric = np.array(items).reshape(host.shape)
        if numeric.dtype != object and not _has_huge_integers(items, numeric):
            return numeric
    types = ", ".join(sorted({type(item).__name__ for item in items}))
    raise InvalidArgumentError(
        f"{argument} must hold only numbers that fit in 64 bits, or only strings, but it holds {types}. "
        "Convert it to a numeric array first."
    )


def _cast(host: np.ndarray, dtype: np.dtype, argument: str) -> np.ndarray:
    source, target = kind_of(host.dtype), kind_of(dtype)
    if host.size == 0:
        return np.empty(host.shape, dtype)
    if "string" in (source, target):
        raise InvalidArgumentError(
            f"{argument} holds {source} values, but {target} values are expected. Convert one side."
        )
    if source == "float8":
        host, source = host.astype(np.float32), "float"
    if source == "complex" and target != "complex":
        if host.imag.any():
            raise InvalidArgumentError(f"{argument} is complex, but must fit {dtype}. Take its real part.")
        host, source = host.real, "float"
    if target in ("integer", "bool") and source != "bool":
        if source == "float" and not (np.isfinite(host) & (np.floor(host) == host)).all():
            raise InvalidArgumentError(
                f"{argument} has fractions or non-finite values, which do not fit {dtype}. Round it, or "
                "use a float dtype."
            )
        low, high = (0, 1) if target == "bool" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        for value in (int(host.min()), int(host.max())):
            if not low <= value <= high:
                raise InvalidArgumentError(
                    f"{argument} holds {value}, which does not fit {dtype}. Use a wider dtype; 64-bit "
                    "ones need jax_enable_x64."
                )
    with np.errstate(over="ignore", invalid="ignore"):
        return host.astype(dtype)


def as_array(value: ArrayLike, argument: str, dtype: Any = None) -> Array:
    """Converts an argument to an array, of `dtype` if that is given.

    Host values take that dtype where they fit it. A JAX array must have it already, unless it stands for a
    Python scalar. Strings become an object array of bytes.
    """
    array = read(value, argument)
    if isinstance(array, np.ndarray) and array.dtype.kind in "OSUT":
        array = _from_objects(array, argument)
    kind = kind_of(array.dtype)
    if kind == "other" or (is_extended(array.dtype) and dtype is None):
        raise InvalidArgumentError(
            f"{argument} has dtype {array.dtype}, which is not supported. Convert it to a bool, integer, "
            "float or complex dtype of 8 to 64 bits."
        )
    if isinstance(array, np.ndarray):
        if dtype is None:
            dtype = array.dtype if kind == "string" else jax.dtypes.canonicalize_dtype(array.dtype)
        return array if array.dtype == dtype else _cast(array, np.dtype(dtype), argument)
    if dtype is None or array.dtype == dtype:
        return array
    if array.weak_type and kind_of(np.dtype(dtype)) != "string":
        if not is_traced(array):
            return _cast(np.asarray(array), np.dtype(dtype), argument)
        order = ("bool", "integer", "float", "float8", "complex")
        if order.index(kind) <= order.index(kind_of(np.dtype(dtype))):
            return array.astype(dtype)
    raise InvalidArgumentError(
        f"{argument} has dtype {array.dtype}, but {np.dtype(dtype)} is expected. Convert it with .astype()."
    )


def as_scalar(value: ArrayLike, argument: str, dtype: Any) -> Array:
    """As `as_array`, for one value."""
    scalar = as_array(value, argument, dtype)
    if scalar.ndim:
        raise InvalidArgumentError(f"{argument} must be a scalar, but has shape {show(scalar.shape)}.")
    return scalar


def as_indices(value: ArrayLike, argument: str) -> Array:
    """Converts an argument to integers. Host values keep their width, so that errors can quote them."""
    array = read(value, argument)
    if kind_of(array.dtype) == "integer":
        return array
    if isinstance(array, np.ndarray):
        if array.size == 0:
            return np.zeros(array.shape, np.int32)
        if array.dtype == object and all(type(i) is int or isinstance(i, np.integer) for i in array.flat):
            return array
    raise InvalidArgumentError(
        f"{argument} must be integers, but got dtype {array.dtype}. Convert with .astype(int), or turn a "
        "boolean mask into indices with argwhere."
    )


def to_host(x: Array) -> np.ndarray:
    """Returns the values of a concrete array, even one that is spread over several processes."""
    shortcuts.forbid()
    try:
        return np.asarray(x)
    except RuntimeError:
        if not isinstance(x, jax.Array) or x.is_fully_addressable:
            raise
    with jax.core.eval_context():
        return np.asarray(jax.device_put(x, jax.NamedSharding(x.sharding.mesh, jax.P())))  # type: ignore[attr-defined]


def strings_under_jit() -> UnimplementedError:
    """Returns the error for strings that meet a tracer."""
    return UnimplementedError(
        "Strings are handled by NumPy on the host, so they cannot be used under jit or with traced "
        "arguments. Call the op outside jit, or map the strings to integer ids first."
    )


def is_array(leaf: object) -> bool:
    """Tells whether a leaf of a pytree is data that `jax.jit` can trace."""
    if isinstance(leaf, np.ndarray | np.generic):
        return leaf.dtype.kind not in "OSUT"
    return isinstance(leaf, jax.Array | jax.Ref | jax.core.Tracer)


def is_variable(node: object) -> bool:
    """Tells whether a node of a pytree stands for the array that it holds."""
    return hasattr(node, "__jax_array__") and not isinstance(node, jax.Array)


def is_our_variable(node: object) -> bool:
    """As `is_variable`, but not for another library's, whose arrays are leaves like any others."""
    return isinstance(node, Stored)


def read_variables(tree: PyTree) -> PyTree:
    """Replaces each node that `is_variable` by its array."""
    return jax.tree.map(lambda x: x.__jax_array__() if is_variable(x) else x, tree, is_leaf=is_variable)


def wait_for(values: Iterable[Any]) -> None:
    """Raises the error of any concrete array whose computation fails, before it can spoil a Variable."""
    for x in values:
        if not is_traced(x) and isinstance(x, jax.Array):
            x.block_until_ready()
