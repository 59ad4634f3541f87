"""The compiled loop over time steps, on one device."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from xlaops._core.errors import InvalidArgumentError
from xlaops._core.limits import show
from xlaops._core.meshes import vary_together
from xlaops._rnn.base import RNNCell


class Plan(NamedTuple):
    """How to walk a sequence.

    Attributes:
        time_axis: 0 or 1; the batch is the other.
        reverse: Whether to start from the end.
        chunk_size: How many steps cross devices at a time, or None to choose by their size.
    """

    time_axis: int
    reverse: bool
    chunk_size: int | None = None


class Padding(NamedTuple):
    """Where sequences end.

    Attributes:
        lengths: For each example, how many of the steps from here on count.
        filler: What the cell gets in place of padding.
    """

    lengths: Any
    filler: Any


def _where(active: jax.Array, new: jax.Array, old: Any) -> jax.Array:
    if new.shape[:1] != active.shape:
        if new.ndim == 0:  # Shared by the batch, such as a step counter.
            return new
        raise InvalidArgumentError(
            f"With sequence_length, the cell's outputs and states must start with the batch size "
            f"{active.shape[0]}, but one has shape {show(new.shape)}."
        )
    return jnp.where(lax.expand_dims(active, range(1, new.ndim)), new, old)


def first_step(inputs: Any, time_axis: int) -> Any:
    """Returns the inputs at time 0, or zeros if there are none."""
    return jax.tree.map(
        lambda x: lax.slice_in_dim(x, 0, jax.core.min_dim(1, x.shape[time_axis]), axis=time_axis).sum(
            time_axis, x.dtype
        ),
        inputs,
    )


@functools.partial(jax.jit, static_argnums=0)
def rnn_padding(time_axis: int, inputs: Any, lengths: jax.Array) -> Padding:
    """Fills with each example's first step: zeros could make a cell's derivative NaN, as a norm's is."""
    first = lax.stop_gradient(first_step(inputs, time_axis))
    return Padding(lengths, jax.tree.map(lambda x: _where(lengths > 0, x, jnp.zeros_like(x)), first))


def _describe(leaves: list[Any]) -> str:
    return ", ".join(f"{jnp.result_type(x)}{show(jnp.shape(x))}" for x in leaves) or "nothing"


def _call_cell(cell: RNNCell, inputs: Any, state: Any) -> tuple[Any, Any]:
    result = cell(inputs, state)
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise InvalidArgumentError(
            f"{type(cell).__name__} must return a pair (output, new_state), but returned "
            f"{jax.tree.structure(result)}."
        )
    before, after = _describe(jax.tree.leaves(state)), _describe(jax.tree.leaves(result[1]))
    if before != after:
        raise InvalidArgumentError(
            f"{type(cell).__name__} must keep the shapes and dtypes of its state, but turned {before} into "
            f"{after}. Check state_size, dtype and initial_state."
        )
    return jax.tree.map(jnp.asarray, tuple(result))


def _like_result(cell: RNNCell, inputs: Any, state: Any, padding: Padding | None) -> Any:
    """Splits the first state over a mesh as the later ones will be, since a loop's carry keeps its type."""
    arrays = [x for x in jax.tree.leaves((inputs, padding, cell)) if isinstance(x, jax.Array)]
    state = jax.tree.map(lambda x: vary_together(x, *arrays)[0], state)
    sharding = jax.typeof(arrays[0]).sharding
    if not sharding.mesh.explicit_axes:
        return state
    rows = sharding.update(spec=jax.P(*sharding.spec[1:2]))

    def split(x: jax.Array) -> jax.Array:
        fresh = x.shape[:1] == arrays[0].shape[1:2] and not any(jax.typeof(x).sharding.spec)
        return jax.sharding.reshard(x, rows) if fresh else x

    return jax.tree.map(split, state)


@functools.partial(jax.jit, static_argnums=0)
def rnn_cell_steps(plan: Plan, cell: RNNCell, inputs: Any, state: Any, padding: Padding | None) -> Any:
    """Runs the cell over `inputs`, and returns its outputs and last state.

    In reverse, padding comes first and holds the initial state, so each example starts at its own end.
    """
    inputs = jax.tree.map(lambda x: jnp.moveaxis(x, plan.time_axis, 0), inputs)
    carry, given = jax.tree.flatten(_like_result(cell, inputs, state, padding))
    returned = given  # The cell may return a named tuple for a plain one.

    def step(carry: list[jax.Array], now: Any) -> tuple[list[jax.Array], Any]:
        nonlocal returned
        x, time = now
        if padding is not None:
            keep = functools.partial(_where, time < padding.lengths)
            x = jax.tree.map(keep, x, padding.filler)
        output, state = _call_cell(cell, x, jax.tree.unflatten(given, carry))
        new, returned = jax.tree.flatten(state)
        if padding is None:
            return new, output
        return list(map(keep, new, carry)), jax.tree.map(lambda y: keep(y, jnp.zeros_like(y)), output)

    steps = jax.tree.leaves(inputs)[0].shape[0]
    times = None if padding is None else jnp.arange(steps, dtype=np.int32)
    carry, outputs = lax.scan(step, carry, (inputs, times), reverse=plan.reverse)
    outputs = jax.tree.map(lambda y: jnp.moveaxis(y, 0, min(plan.time_axis, y.ndim - 1)), outputs)
    return outputs, jax.tree.unflatten(returned, carry)
