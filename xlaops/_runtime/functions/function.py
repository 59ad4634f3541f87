"""The `function` decorator."""

import functools
import types
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from xlaops._core.arguments import as_dtype, as_flag, require_callable
from xlaops._core.arrays import as_array, is_array
from xlaops._core.errors import InvalidArgumentError
from xlaops._core.limits import Shape, show
from xlaops._core.ops import op, xla_mode
from xlaops._runtime.functions.compiled import call_in_scope, explained_refusals, placed

Signature = Sequence[tuple[Shape | None, Any]]


def _read_signature(specs: Any) -> Signature:
    if not isinstance(specs, list | tuple) or not all(
        hasattr(s, "shape") and hasattr(s, "dtype") for s in specs
    ):
        raise InvalidArgumentError(
            f"input_signature must be a list of jax.ShapeDtypeStruct or tf.TensorSpec, but got {specs!r}."
        )
    return [
        (
            None if getattr(s.shape, "rank", 0) is None else tuple(s.shape),
            as_dtype(s.dtype, "input_signature"),
        )
        for s in specs
    ]


def _conform(signature: Signature, args: Sequence[Any]) -> list[Any]:
    if len(args) != len(signature):
        raise InvalidArgumentError(
            f"input_signature describes {len(signature)} positional arguments, but the call has {len(args)}."
        )
    arrays = []
    for i, (value, (shape, dtype)) in enumerate(zip(args, signature, strict=True)):
        arrays.append(x := as_array(value, f"Argument {i}", dtype))
        if shape is not None and (
            len(shape) != x.ndim or any(n is not None and n != m for n, m in zip(shape, x.shape, strict=True))
        ):
            raise InvalidArgumentError(
                f"Argument {i} has shape {show(x.shape)}, but input_signature asks for {show(shape)}."
            )
    return arrays


class Function:
    """What `function` returns.

    Attributes:
        python_function: The function that was wrapped.
    """

    def __init__(self, func: Callable[..., Any], signature: Signature | None, jit_compile: bool) -> None:
        functools.update_wrapper(self, func, updated=())
        self.python_function, self._signature, self._jit_compile = func, signature, jit_compile

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        if instance is None:
            return self
        return Function(types.MethodType(self.python_function, instance), self._signature, self._jit_compile)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        func: Any = self.python_function
        if self._signature is not None:
            args = tuple(_conform(self._signature, args))
        if isinstance(func, types.MethodType) and not jax.tree_util.all_leaves([func.__self__]):
            args, func = (func.__self__, *args), func.__func__  # A pytree's arrays are arguments too.
        if self._jit_compile:
            with explained_refusals():
                return call_in_scope(func, args, kwargs).run()
        with xla_mode(False):
            return func(*map(_eager, args), **{key: _eager(value) for key, value in kwargs.items()})


def _eager(argument: Any) -> Any:
    """Gives an array the type and device that it has in a compiled call. Other arguments stay themselves."""
    if is_array(argument) and not isinstance(argument, jax.Ref):
        return jnp.asarray(placed(argument))
    return argument


@op
def function(
    func: Callable[..., Any] | None = None,
    input_signature: Sequence[jax.ShapeDtypeStruct] | None = None,
    *,
    jit_compile: bool | None = True,
) -> Any:
    """Compiles a function or method with XLA. It is also a decorator, with or without arguments.

    Arrays and Variables in the arguments are traced. Anything else, Python numbers included, is static, and
    a new value compiles again. A Variable in the result is read. The call follows the `device` scope.

    Args:
        func: The function. Control flow that depends on arrays must use `jax.lax.cond` and its kin.
        input_signature: A shape and dtype for each positional argument, as `jax.ShapeDtypeStruct` or
            `tf.TensorSpec`. Arguments are converted to arrays and checked. A size of None matches any.
        jit_compile: False runs `func` in eager mode, where ops check index values and take strings.

    Returns:
        The compiled function, or a decorator if `func` is left out.

    Raises:
        InvalidArgumentError: If `func` is not callable, or an option is not valid.

    Examples:
        >>> import xlaops
        >>> @xlaops.function
        ... def histogram(ids, bins):
        ...     return xlaops.scatter_nd([[i] for i in ids], [1] * len(ids), [bins])
        >>> histogram([2, 0, 2], 3).tolist()
        [1, 0, 2]
    """
    signature = None if input_signature is None else _read_signature(input_signature)
    compile_it = jit_compile is None or as_flag(jit_compile, "jit_compile")
    if func is None:
        return functools.partial(function, input_signature=input_signature, jit_compile=compile_it)
    require_callable(func, "func")
    return Function(func, signature, compile_it)
