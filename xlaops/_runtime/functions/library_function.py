"""One function of a library: its types, and its custom gradient."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from xlaops._core.arguments import as_dtype
from xlaops._core.arrays import as_array, is_variable, kind_of
from xlaops._core.errors import InvalidArgumentError
from xlaops._core.limits import show

Types = tuple[str | np.dtype, ...] | None


def as_argument(value: Any, argument: str, dtype: Any = None) -> Any:
    """Like `as_array`, but a Variable stays writable and a random key passes."""
    ready = is_variable(value) or isinstance(value, jax.Array)
    return value if ready and (dtype is None or value.dtype == dtype) else as_array(value, argument, dtype)


def as_list(result: Any) -> list[Any]:
    """Returns the results of a function that returns nothing, one value or a sequence."""
    return [] if result is None else list(result) if isinstance(result, list | tuple) else [result]


@dataclasses.dataclass(frozen=True)
class Definition:
    """What `FunctionLibrary.add` was told."""

    name: str
    func: Callable[..., Any]
    inputs: Types
    outputs: Types
    attrs: Mapping[str, tuple[np.dtype, ...] | None]
    gradient: Callable[..., Any] | None

    def __str__(self) -> str:
        def listed(types: Types) -> str:
            return "..." if types is None else ", ".join(map(str, types))

        limits = "".join(f", {key} in {{{listed(dtypes)}}}" for key, dtypes in self.attrs.items() if dtypes)
        return f"{self.name}({listed(self.inputs)}) -> ({listed(self.outputs)}){limits}"

    def refuse(self, problem: str) -> InvalidArgumentError:
        """Returns an error that quotes the definition."""
        return InvalidArgumentError(f"{problem} The library has {self}.")

    def read_attr(self, key: str, value: Any) -> np.dtype:
        """Checks the value of an attribute."""
        if key not in self.attrs:
            raise self.refuse(f"{self.name} has no attribute {key!r}, only {list(self.attrs)}.")
        dtype, allowed = as_dtype(value, key), self.attrs[key]
        if allowed is not None and dtype not in allowed:
            raise self.refuse(f"{self.name} does not allow {key}={dtype}.")
        return dtype

    def conform(
        self, role: str, types: Types, values: Sequence[Any], attrs: dict[str, np.dtype]
    ) -> list[Any]:
        """Converts values to arrays of the declared types, and adds the attributes they settle to `attrs`."""
        if types is None:
            return [as_argument(value, f"{role} {i}") for i, value in enumerate(values)]
        if len(types) != len(values):
            raise self.refuse(f"{self.name} has {len(types)} {role.lower()}(s), but got {len(values)}.")
        arrays = list(values)
        # A host value or a Python scalar takes the dtype of a JAX array with the same attribute.
        for i in sorted(range(len(values)), key=lambda i: getattr(values[i], "weak_type", True)):
            declared = types[i]
            try:
                arrays[i] = as_argument(
                    values[i], f"{role} {i}", attrs.get(declared) if isinstance(declared, str) else declared
                )
            except InvalidArgumentError as error:
                raise self.refuse(error.message) from None
            if isinstance(declared, str):
                attrs[declared] = self.read_attr(declared, arrays[i].dtype)
        return arrays


class LibraryFunction:
    """A function of a `FunctionLibrary`. Call it directly, or pass it to `partitioned_call`."""

    def __init__(self, definition: Definition, attrs: Mapping[str, np.dtype]) -> None:
        self._definition, self._attrs, self.__name__ = definition, attrs, definition.name

    def __repr__(self) -> str:
        return f"<{self._definition}>"

    def convert(self, args: Sequence[Any]) -> list[Any]:
        """Returns the arguments as arrays of the declared types."""
        return self._definition.conform("Argument", self._definition.inputs, args, dict(self._attrs))

    def __call__(self, *args: Any) -> Any:
        definition, attrs = self._definition, dict(self._attrs)
        arrays = definition.conform("Argument", definition.inputs, args, attrs)
        func = functools.partial(definition.func, **self._keywords(attrs))

        def run(*arrays: jax.Array) -> Any:
            results = definition.conform("Result", definition.outputs, as_list(func(*arrays)), dict(attrs))
            return jnp.asarray(results[0]) if len(results) == 1 else tuple(map(jnp.asarray, results))

        if definition.gradient is None:
            return run(*(x if is_variable(x) else jnp.asarray(x) for x in arrays))
        return _with_gradient(definition, run)(*map(jnp.asarray, arrays))

    def _keywords(self, attrs: Mapping[str, np.dtype]) -> dict[str, np.dtype]:
        """Returns the attributes that the function asks for."""
        try:
            parameters = inspect.signature(self._definition.func).parameters.values()
        except (TypeError, ValueError):  # Some built-in functions have no signature.
            return {}
        keys = [p.name for p in parameters if p.kind is p.KEYWORD_ONLY and p.name in self._definition.attrs]
        for key in keys:
            if key not in attrs:
                raise self._definition.refuse(f"No argument settles {key}: set it with get(name, {key}=...).")
        return {key: attrs[key] for key in keys}


def _with_gradient(definition: Definition, run: Callable[..., Any]) -> Callable[..., Any]:
    custom = jax.custom_vjp(run)

    def backward(inputs: tuple[jax.Array, ...], grads: Any) -> tuple[Any, ...]:
        assert definition.gradient is not None
        result = definition.gradient(*inputs, *as_list(grads))
        results = [None] if result is None else as_list(result)
        if len(results) != len(inputs):
            raise definition.refuse(
                f"The gradient must return {len(inputs)} value(s), but gave {len(results)}."
            )
        for i, (x, grad) in enumerate(zip(inputs, results, strict=True)):
            if grad is None or kind_of(x.dtype) not in ("float", "complex"):
                results[i] = None
                continue
            label = f"The gradient for argument {i}"
            results[i] = grad = jnp.asarray(as_array(grad, label, x.dtype))
            if grad.shape != x.shape:
                raise definition.refuse(f"{label} must have shape {show(x.shape)}, not {show(grad.shape)}.")
        return tuple(results)

    # The forward pass calls the custom function again, so that higher orders use the custom gradient too.
    custom.defvjp(lambda *inputs: (custom(*inputs), inputs), backward)
    return custom
