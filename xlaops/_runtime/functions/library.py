"""Functions by name, with dtype attributes and custom gradients."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from xlaops._core.arguments import as_dtype, require_callable
from xlaops._core.errors import InvalidArgumentError, UnimplementedError
from xlaops._runtime.devices.device import on_device
from xlaops._runtime.functions.library_function import Definition, LibraryFunction

_PLATFORMS = ("cpu", "cuda", "rocm", "tpu")


def _read_attrs(attrs: Any) -> dict[str, tuple[np.dtype, ...] | None]:
    if not isinstance(attrs, Mapping) or not all(
        isinstance(key, str) and isinstance(allowed, list | tuple | None) for key, allowed in attrs.items()
    ):
        raise InvalidArgumentError(
            f"attrs must map names to lists of dtypes or None, as in {{'T': ['float32']}}, but got {attrs!r}."
        )
    return {
        key: None if allowed is None else tuple(as_dtype(dtype, f"attrs[{key!r}]") for dtype in allowed)
        for key, allowed in attrs.items()
    }


def _read_types(types: Any, argument: str, attrs: Mapping[str, Any]) -> tuple[str | np.dtype, ...] | None:
    if types is None:
        return None
    if not isinstance(types, list | tuple):
        raise InvalidArgumentError(f"{argument} must be a list such as ['T', 'int32'], but got {types!r}.")
    label = f"An entry of {argument} that is not among the attrs {list(attrs)}"
    return tuple(t if isinstance(t, str) and t in attrs else as_dtype(t, label) for t in types)


class FunctionLibrary:
    """A set of named functions from arrays to arrays. It supports `in`, `len`, iteration and `library[name]`.

    Examples:
        >>> import xlaops
        >>> library = xlaops.FunctionLibrary()
        >>> _ = library.add("Double", lambda x: x * 2, inputs=["T"], outputs=["T"], attrs={"T": None})
        >>> xlaops.partitioned_call([[1, 2]], library.get("Double", T="float32"))[0].tolist()
        [2.0, 4.0]
    """

    def __init__(self) -> None:
        self._definitions: dict[str, Definition] = {}
        self._functions: dict[tuple[str, frozenset[Any]], LibraryFunction] = {}

    def add(
        self,
        name: str,
        func: Callable[..., Any],
        *,
        inputs: Sequence[Any] | None = None,
        outputs: Sequence[Any] | None = None,
        attrs: Mapping[str, Sequence[Any] | None] | None = None,
        gradient: Callable[..., Any] | None = None,
    ) -> LibraryFunction:
        """Defines a function and returns it.

        Args:
            name: A name that the library does not have yet.
            func: Takes arrays and returns an array or a sequence of arrays. If it has keyword-only
                parameters named after attributes, it gets their dtypes.
            inputs: A dtype or the name of an attribute for each argument. None leaves them unchecked.
            outputs: The same for each result.
            attrs: The dtypes that each attribute allows, or None for any.
            gradient: `gradient(*inputs, *output_gradients)` returns a gradient, or None, for each input.
                It replaces differentiation of `func`, in reverse mode; forward mode is then refused.
        """
        if not isinstance(name, str) or not name or name in self._definitions:
            raise InvalidArgumentError(
                f"name must be a new, non-empty string, but got {name!r}. {self._has()}"
            )
        require_callable(func, "func")
        if gradient is not None:
            require_callable(gradient, "gradient")
        allowed = _read_attrs({} if attrs is None else attrs)
        types = _read_types(inputs, "inputs", allowed), _read_types(outputs, "outputs", allowed)
        self._definitions[name] = Definition(name, func, *types, allowed, gradient)
        return self.get(name)

    def get(self, name: str, /, **attrs: Any) -> LibraryFunction:
        """Returns a function, with attributes such as `T="float32"` fixed. Others follow the arguments."""
        if name not in self:
            raise InvalidArgumentError(f"There is no function named {name!r}. {self._has()}")
        definition = self._definitions[name]
        fixed = {key: definition.read_attr(key, value) for key, value in attrs.items()}
        key = (name, frozenset(fixed.items()))
        return self._functions.setdefault(key, LibraryFunction(definition, fixed))

    def export(
        self, name: str, /, *specs: Any, platforms: Sequence[str] = ("cpu", "cuda", "tpu"), **attrs: Any
    ) -> jax.export.Exported:
        """Lowers a function for several platforms, none of which has to be present.

        The result is differentiable. So is its saved form, if made by `serialize(vjp_order=1)` or higher.

        Args:
            name: The function.
            *specs: An array or a `jax.ShapeDtypeStruct` for each argument. Shapes may be symbolic.
            platforms: Any of "cpu", "cuda", "rocm" and "tpu".
            **attrs: As in `get`.
        """
        function = self.get(name, **attrs)
        if (
            not isinstance(platforms, list | tuple)
            or not platforms
            or any(p not in _PLATFORMS for p in platforms)
        ):
            raise InvalidArgumentError(
                f"platforms must be a list out of {_PLATFORMS}, but got {platforms!r}."
            )
        if not all(hasattr(spec, "shape") and hasattr(spec, "dtype") for spec in specs):
            raise InvalidArgumentError(f"specs must be arrays or jax.ShapeDtypeStruct, but got {specs!r}.")
        shapes = [jax.ShapeDtypeStruct(s.shape, as_dtype(s.dtype, "The dtype of a spec")) for s in specs]
        jitted = jax.jit(function)
        with on_device(None):
            if jitted.trace(*shapes).jaxpr.effects:
                raise UnimplementedError(
                    f'{name} uses a Variable or a callback, such as that of bad_indices_policy="ERROR", and '
                    "neither can be exported. Pass a Variable's value as an argument."
                )
            return jax.export.export(jitted, platforms=tuple(dict.fromkeys(platforms)))(*shapes)

    def __getitem__(self, name: str) -> LibraryFunction:
        return self.get(name)

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and name in self._definitions

    def __iter__(self) -> Iterator[str]:
        return iter(self._definitions)

    def __len__(self) -> int:
        return len(self._definitions)

    def _has(self) -> str:
        return f"The library has {'; '.join(map(str, self._definitions.values())) or 'no functions'}."
