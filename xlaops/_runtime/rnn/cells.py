"""The basic, LSTM and GRU cells, with TensorFlow's weights and gate order."""

import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from xlaops._core.arguments import as_flag, as_positive, require_default
from xlaops._core.arrays import ArrayLike, DTypeLike
from xlaops._core.errors import InvalidArgumentError
from xlaops._core.limits import INT32_MAX
from xlaops._core.ops import op
from xlaops._runtime.rnn.base import require_tuple_state
from xlaops._runtime.rnn.weighted import Initializer, Layout, WeightedCell, optional_callable

Activation = Callable[[jax.Array], jax.Array] | None


class LSTMStateTuple(NamedTuple):
    """The state of an LSTM: its memory `c` and its last output `h`.

    Examples:
        >>> import xlaops
        >>> xlaops.nn.rnn_cell.LSTMCell(4, num_proj=2).state_size
        LSTMStateTuple(c=4, h=2)
    """

    c: Any
    h: Any


def _affine(inputs: jax.Array, state: jax.Array, kernel: jax.Array, bias: jax.Array) -> jax.Array:
    return jnp.concatenate([inputs, state], axis=1) @ kernel + bias[None]


def _as_number(value: Any, argument: str, lowest: float = -math.inf) -> float:
    if not isinstance(value, numbers.Real) or not lowest <= float(value):
        bound = "" if lowest == -math.inf else f" of at least {lowest}"
        raise InvalidArgumentError(f"{argument} must be a number{bound}, but got {value!r}.")
    return float(value)


def _clip(x: jax.Array, limit: float | None) -> jax.Array:
    return x if limit is None else jnp.where(x > limit, limit, jnp.where(x < -limit, -limit, x))


class BasicRNNCell(WeightedCell):
    """`output = new_state = activation([inputs, state] @ kernel + bias)`.

    Args:
        num_units: The width of the state and the output.
        activation: A JAX function; tanh by default.
        reuse: Must be None.
        name: A named scope for profiles, and the prefix of the Variables' names.
        dtype: That of the weights; by default, that of the first inputs.
        weights: `[kernel, bias]`, as arrays or Variables. Without them, the first call makes Variables.
        seed: Makes those initial values repeatable.

    Examples:
        >>> import jax, xlaops
        >>> cell = xlaops.nn.rnn_cell.BasicRNNCell(1, jax.nn.relu, weights=[[[2.0], [1.0]], [0.5]])
        >>> cell([[3.0]], [[1.0]])[0].tolist()
        [[7.5]]
    """

    @op
    def __init__(
        self,
        num_units: int,
        activation: Activation = None,
        reuse: None = None,
        name: str | None = None,
        dtype: DTypeLike | None = None,
        *,
        weights: Sequence[ArrayLike] | None = None,
        seed: int | None = None,
    ) -> None:
        super().__init__(num_units, activation, reuse, name, dtype, weights, seed)

    def _layout(self, depth: int) -> Layout:
        return {"kernel": ((depth + self.num_units, self.num_units), None), "bias": ((self.num_units,), 0.0)}

    def _step(self, inputs: jax.Array, state: Any, weights: dict[str, jax.Array]) -> tuple[jax.Array, Any]:
        state = self._read_state(state, "state", inputs, self.num_units)
        output = self.activation(_affine(inputs, state, weights["kernel"], weights["bias"]))
        return output, output


class LSTMCell(WeightedCell):
    """A long short-term memory, with the gates in the order input, candidate, forget, output.

    The arguments that are not listed are those of `BasicRNNCell`.

    Args:
        use_peepholes: Whether the gates see the memory.
        cell_clip: A bound on the magnitude of the memory.
        initializer: `initializer(key, shape, dtype)` for all weights but the bias; Glorot uniform by default.
        num_proj: The width that the output is projected to.
        proj_clip: A bound on the magnitude of the projected output.
        num_unit_shards: Must be None.
        num_proj_shards: Must be None.
        forget_bias: Added to the forget gate.
        state_is_tuple: Must be True.
        weights: `[kernel, bias]`, then `[w_f_diag, w_i_diag, w_o_diag]` with peepholes, then the projection.

    Examples:
        >>> import xlaops
        >>> cell = xlaops.nn.rnn_cell.LSTMCell(4, num_proj=2)
        >>> cell.build([8, 3])
        >>> [weight.shape for weight in cell.weights]
        [(5, 16), (16,), (4, 2)]
    """

    @op
    def __init__(
        self,
        num_units: int,
        use_peepholes: bool = False,
        cell_clip: float | None = None,
        initializer: Initializer | None = None,
        num_proj: int | None = None,
        proj_clip: float | None = None,
        num_unit_shards: None = None,
        num_proj_shards: None = None,
        forget_bias: float = 1.0,
        state_is_tuple: bool = True,
        activation: Activation = None,
        reuse: None = None,
        name: str | None = None,
        dtype: DTypeLike | None = None,
        *,
        weights: Sequence[ArrayLike] | None = None,
        seed: int | None = None,
    ) -> None:
        super().__init__(num_units, activation, reuse, name, dtype, weights, seed)
        why = "To split weights over devices, pass sharded arrays as weights."
        require_default(why, None, num_unit_shards=num_unit_shards, num_proj_shards=num_proj_shards)
        require_tuple_state(state_is_tuple)
        if proj_clip is not None and num_proj is None:
            raise InvalidArgumentError("proj_clip bounds the projected output, so it needs num_proj.")
        self._peepholes = as_flag(use_peepholes, "use_peepholes")
        self._cell_clip = None if cell_clip is None else _as_number(cell_clip, "cell_clip", 0)
        self._proj_clip = None if proj_clip is None else _as_number(proj_clip, "proj_clip", 0)
        self._initializer = optional_callable(initializer, "initializer")
        self._forget_bias = _as_number(forget_bias, "forget_bias")
        self._projects = num_proj is not None
        self.output_size = as_positive(num_proj, "num_proj", INT32_MAX) if self._projects else self.num_units
        self.state_size = LSTMStateTuple(self.num_units, self.output_size)

    def _layout(self, depth: int) -> Layout:
        units, how = self.num_units, self._initializer
        layout: Layout = {"kernel": ((depth + self.output_size, 4 * units), how), "bias": ((4 * units,), 0.0)}
        if self._peepholes:
            layout |= dict.fromkeys(("w_f_diag", "w_i_diag", "w_o_diag"), ((units,), how))
        if self._projects:
            layout["projection/kernel"] = ((units, self.output_size), how)
        return layout

    def _step(self, inputs: jax.Array, state: Any, weights: dict[str, jax.Array]) -> tuple[jax.Array, Any]:
        if not isinstance(state, list | tuple) or len(state) != 2:
            raise InvalidArgumentError(
                f"state must be a pair (c, h), but got {jax.tree.structure(state)}. zero_state() makes one."
            )
        c = self._read_state(state[0], "state.c", inputs, self.num_units)
        h = self._read_state(state[1], "state.h", inputs, self.output_size)
        i, j, f, o = jnp.split(_affine(inputs, h, weights["kernel"], weights["bias"]), 4, axis=1)
        if self._peepholes:
            f, i = f + weights["w_f_diag"][None] * c, i + weights["w_i_diag"][None] * c
        c = jax.nn.sigmoid(f + self._forget_bias) * c + jax.nn.sigmoid(i) * self.activation(j)
        c = _clip(c, self._cell_clip)
        if self._peepholes:
            o = o + weights["w_o_diag"][None] * c
        h = jax.nn.sigmoid(o) * self.activation(c)
        if self._projects:
            h = _clip(h @ weights["projection/kernel"], self._proj_clip)
        return h, LSTMStateTuple(c, h)


class BasicLSTMCell(LSTMCell):
    """An `LSTMCell` without peepholes, clipping or projection.

    Examples:
        >>> import xlaops
        >>> cell = xlaops.nn.rnn_cell.BasicLSTMCell(2)
        >>> cell([[0.0]], cell.zero_state(1, "float32"))[1].c.tolist()
        [[0.0, 0.0]]
    """

    @op
    def __init__(
        self,
        num_units: int,
        forget_bias: float = 1.0,
        state_is_tuple: bool = True,
        activation: Activation = None,
        reuse: None = None,
        name: str | None = None,
        dtype: DTypeLike | None = None,
        *,
        weights: Sequence[ArrayLike] | None = None,
        seed: int | None = None,
    ) -> None:
        super().__init__(
            num_units,
            forget_bias=forget_bias,
            state_is_tuple=state_is_tuple,
            activation=activation,
            reuse=reuse,
            name=name,
            dtype=dtype,
            weights=weights,
            seed=seed,
        )


class GRUCell(WeightedCell):
    """A gated recurrent unit, with the gates in the order reset, update. The reset comes before the kernel.

    The arguments that are not listed are those of `BasicRNNCell`.

    Args:
        kernel_initializer: `initializer(key, shape, dtype)`; Glorot uniform by default.
        bias_initializer: The same; by default 1 for the gates and 0 for the candidate.
        weights: `[gates_kernel, gates_bias, candidate_kernel, candidate_bias]`.

    Examples:
        >>> import xlaops
        >>> cell = xlaops.nn.rnn_cell.GRUCell(4)
        >>> cell.build([8, 3])
        >>> [weight.shape for weight in cell.weights]
        [(7, 8), (8,), (7, 4), (4,)]
    """

    @op
    def __init__(
        self,
        num_units: int,
        activation: Activation = None,
        reuse: None = None,
        kernel_initializer: Initializer | None = None,
        bias_initializer: Initializer | None = None,
        name: str | None = None,
        dtype: DTypeLike | None = None,
        *,
        weights: Sequence[ArrayLike] | None = None,
        seed: int | None = None,
    ) -> None:
        super().__init__(num_units, activation, reuse, name, dtype, weights, seed)
        self._kernel_initializer = optional_callable(kernel_initializer, "kernel_initializer")
        self._bias_initializer = optional_callable(bias_initializer, "bias_initializer")

    def _layout(self, depth: int) -> Layout:
        units, kernel, bias = self.num_units, self._kernel_initializer, self._bias_initializer
        return {
            "gates/kernel": ((depth + units, 2 * units), kernel),
            "gates/bias": ((2 * units,), bias or 1.0),
            "candidate/kernel": ((depth + units, units), kernel),
            "candidate/bias": ((units,), bias or 0.0),
        }

    def _step(self, inputs: jax.Array, state: Any, weights: dict[str, jax.Array]) -> tuple[jax.Array, Any]:
        state = self._read_state(state, "state", inputs, self.num_units)
        gates = jax.nn.sigmoid(_affine(inputs, state, weights["gates/kernel"], weights["gates/bias"]))
        reset, update = jnp.split(gates, 2, axis=1)
        candidate = _affine(inputs, reset * state, weights["candidate/kernel"], weights["candidate/bias"])
        output = update * state + (1 - update) * self.activation(candidate)
        return output, output
