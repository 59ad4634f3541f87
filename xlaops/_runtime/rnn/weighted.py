"""What the built-in cells share: weights that are given, or made on first use."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from xlaops._core.arguments import as_dtype, as_items, as_positive, as_size, require_callable, require_default
from xlaops._core.arrays import ArrayLike, DTypeLike, PyTree, as_array, is_half, is_variable, require_kind
from xlaops._core.errors import InvalidArgumentError, OpError
from xlaops._core.limits import INT32_MAX, Shape, check_result_size, show
from xlaops._core.placement import place
from xlaops._runtime.devices.device import beside
from xlaops._runtime.rnn.base import RNNCell
from xlaops._runtime.variables.variable import Variable

Initializer = Callable[..., Any]
# The shape of each weight by name, and how it starts: an initializer, a constant, or None for Glorot uniform.
Layout = dict[str, tuple[Shape, Initializer | float | None]]


def optional_callable(value: PyTree, argument: str) -> PyTree:
    """Reads a function or None."""
    if value is not None:
        require_callable(value, argument)
    return value


def _is_mixed(weights: Any, inputs: Any) -> bool:
    """Tells whether float32 weights meet half-precision inputs, and so are cast to their dtype."""
    return weights == np.float32 and isinstance(inputs, np.dtype) and is_half(inputs)


def _initial(shape: Shape, how: Initializer | float | None, dtype: Any, rng: np.random.Generator) -> Any:
    check_result_size(shape)
    if how is None:
        limit = math.sqrt(6 / (shape[0] + shape[-1]))
        return rng.uniform(-limit, limit, shape)
    return (
        how(jax.random.key(rng.integers(INT32_MAX)), shape, dtype) if callable(how) else np.full(shape, how)
    )


class WeightedCell(RNNCell):
    """A cell whose subclass lists its weights in `_layout` and computes a step in `_step`."""

    def __init__(
        self,
        num_units: int,
        activation: Callable[[jax.Array], jax.Array] | None,
        reuse: None,
        name: str | None,
        dtype: DTypeLike | None,
        weights: Sequence[ArrayLike] | None,
        seed: int | None,
    ) -> None:
        require_default("To share weights, use one cell object twice.", None, reuse=reuse)
        if not isinstance(name, str | None):
            raise InvalidArgumentError(f"name must be a string or None, but got {name!r}.")
        if weights is not None and (not isinstance(weights, list | tuple) or not weights):
            raise InvalidArgumentError(f"weights must be a non-empty list of arrays, but got {weights!r}.")
        self.num_units = self.state_size = self.output_size = as_positive(num_units, "num_units", INT32_MAX)
        self._activation = optional_callable(activation, "activation")
        self.name = name
        self.dtype = None if dtype is None else as_dtype(dtype, "dtype")
        self._seed = None if seed is None else as_size(seed, "seed")
        self._weights = [
            w if is_variable(w) else as_array(w, f"weights[{i}]", self.dtype)
            for i, w in enumerate(weights or ())
        ]
        # Real host values take the dtype of the inputs, even after jit has made them JAX arrays.
        self._adapts = tuple(
            isinstance(w, np.ndarray) and self.dtype is None and w.dtype.kind != "c" for w in self._weights
        )

    def activation(self, x: jax.Array) -> jax.Array:
        """Applies the cell's activation."""
        return jnp.tanh(x) if self._activation is None else self._activation(x)

    def _layout(self, depth: int) -> Layout:
        raise NotImplementedError

    def _step(self, inputs: jax.Array, state: Any, weights: dict[str, jax.Array]) -> tuple[jax.Array, Any]:
        raise NotImplementedError

    @property
    def built(self) -> bool:
        """Whether the cell has its weights."""
        return bool(self._weights)

    def build(self, inputs_shape: Sequence[int | None]) -> None:
        """Makes the weights as Variables, for inputs of shape `[..., depth]`, unless the cell has them."""
        sizes = as_items(inputs_shape, "inputs_shape")
        if not sizes:
            raise InvalidArgumentError(
                f"inputs_shape must be a shape such as [8, 3], but got {inputs_shape!r}."
            )
        self._build(as_size(sizes[-1], "inputs_shape"), np.dtype(self.dtype or np.float32))

    def _build(self, depth: int, dtype: np.dtype) -> None:
        if self.built:
            return
        if self._children is not None:
            raise InvalidArgumentError(
                "This cell has no weights yet, and is a copy made by jit or a tree function, so new weights "
                "would be lost with it. Call build(inputs_shape) on the original first."
            )
        require_kind(dtype, "inputs", ("float", "complex"))
        rng, prefix = np.random.default_rng(self._seed), self.name or type(self).__name__
        with jax.core.eval_context():  # The weights outlive any trace that is running.
            self._weights = [
                Variable(_initial(shape, how, dtype, rng), name=f"{prefix}/{key}", dtype=dtype)
                for key, (shape, how) in self._layout(depth).items()
            ]

    def _each_weight(self) -> Iterator[tuple[Any, bool]]:
        return itertools.zip_longest(self._weights, self._adapts, fillvalue=False)

    def _read_weights(self, inputs: Any) -> dict[str, jax.Array]:
        layout = self._layout(inputs.shape[1])
        if [w.shape for w in self._weights] != [shape for shape, _ in layout.values()]:
            expected = ", ".join(f"{key} {show(shape)}" for key, (shape, _) in layout.items())
            raise InvalidArgumentError(
                f"Inputs of depth {inputs.shape[1]} need the weights {expected}, but the cell's have shapes "
                f"{', '.join(show(w.shape) for w in self._weights)}. Use one cell for each depth."
            )
        arrays = []
        for key, (w, adapts) in zip(layout, self._each_weight(), strict=True):
            dtype = w.dtype if adapts or _is_mixed(w.dtype, inputs.dtype) else inputs.dtype
            arrays.append(as_array(w, f"The weight {key}", dtype).astype(inputs.dtype))
        return dict(zip(layout, map(jnp.asarray, beside(inputs, arrays)), strict=True))

    def _read_state(self, state: Any, argument: str, inputs: Any, width: int) -> jax.Array:
        array = as_array(state, argument, inputs.dtype)
        if array.shape != (inputs.shape[0], width):
            raise InvalidArgumentError(
                f"{argument} must have shape {show((inputs.shape[0], width))}, but got {show(array.shape)}."
            )
        return jnp.asarray(beside(inputs, [array])[0])

    def __call__(self, inputs: ArrayLike, state: PyTree) -> tuple[jax.Array, PyTree]:
        """Returns `(output, new_state)` for inputs of shape `[batch, depth]`."""
        try:
            known = next((w.dtype for w, adapts in self._each_weight() if not adapts), self.dtype)
            placed = [x for x in jax.tree.leaves((inputs, state)) if isinstance(x, jax.Array)]
            mixed = any(
                _is_mixed(known, x.dtype) for x in placed
            )  # Host values alone take the weights' dtype.
            (x,) = place([as_array(inputs, "inputs", None if mixed else known)])
            require_kind(x.dtype, "inputs", ("float", "complex"))
            if x.ndim != 2:
                raise InvalidArgumentError(
                    f"One step of inputs must have shape [batch, depth], but has shape {show(x.shape)}."
                )
            self._build(x.shape[1], x.dtype if self.dtype is None else self.dtype)
            with jax.named_scope(self.name) if self.name else contextlib.nullcontext():
                return self._step(jnp.asarray(x), state, self._read_weights(x))
        except OpError as error:
            error.op = error.op or type(self).__name__
            raise
