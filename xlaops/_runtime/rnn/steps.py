"""The compiled loop over time steps, on one device."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from xlaops._core.errors import InvalidArgumentError
from xlaops._core.limits import show
from xlaops._core.meshes import replicated_if_explicit, vary_together
from xlaops._core.ops import kernel
from xlaops._indexing import reads
from xlaops._jaxpr.walking import written_refs
from xlaops._runtime.devices.device import beside
from xlaops._runtime.functions.compiled import CompiledCall
from xlaops._runtime.rnn.base import RNNCell
from xlaops._runtime.rnn.ownership import is_shared_by_type, per_example, runs_users_code
from xlaops._runtime.variables.context import manual_axes


class Walk(NamedTuple):
    """How to walk a sequence.

    Attributes:
        time_axis: 0 or 1; the batch is the other.
        reverse: Whether to start from the end. Padded sequences are turned round beforehand instead.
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


def _by_example(active: jax.Array, new: jax.Array, old: Any) -> jax.Array:
    return jnp.where(lax.expand_dims(active, range(1, new.ndim)), new, old)


def _masked_output(active: jax.Array, y: jax.Array) -> jax.Array:
    if y.ndim == 0:
        return jnp.where(active.any(), y, jnp.zeros_like(y))
    if y.shape[0] != active.shape[0]:
        raise InvalidArgumentError(
            f"With sequence_length, the cell's outputs must start with the batch size {active.shape[0]}, but "
            f"one has shape {show(y.shape)}."
        )
    return _by_example(active, y, jnp.zeros_like(y))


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
    """Fills with real steps: zeros could make a cell's derivative NaN, as a norm's is.

    An example gets its own first step, or if it has none, that of the first example that has one.
    """
    real = lengths > 0
    lender = real & (lax.cumsum(replicated_if_explicit(real).astype(np.int32)) == 1)

    def filler(x: jax.Array) -> jax.Array:
        return _by_example(real, x, _by_example(lender, x, jnp.zeros_like(x)).sum(0, x.dtype, keepdims=True))

    return Padding(lengths, jax.tree.map(filler, lax.stop_gradient(first_step(inputs, time_axis))))


@kernel(lambda time_axis, x, lengths: x)
def _reverse_each(time_axis: int, x: jax.Array, lengths: jax.Array) -> jax.Array:
    def reverse(steps: jax.Array, length: jax.Array) -> jax.Array:
        time = lax.iota(np.int32, steps.shape[0])
        length = jnp.minimum(length, steps.shape[0])
        return reads.take(steps, jnp.where(time < length, length - 1 - time, time)[:, None], unique=True)

    return jax.vmap(reverse, (1 - time_axis, 0), 1 - time_axis)(x, lengths)


def reversed_within(time_axis: int, sequences: Any, lengths: Any) -> Any:
    """Reverses each example's own steps, and leaves its padding where it is."""

    def reverse(x: Any) -> jax.Array:
        if x.ndim < 2:
            raise InvalidArgumentError(
                "With sequence_length, each example of the backward direction has its own time, so the "
                "cell's outputs must start with the batch size, but one is a scalar. Broadcast it."
            )
        return _reverse_each(time_axis, x, beside(x, lengths))

    return jax.tree.map(reverse, sequences)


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

    def split(x: Any) -> Any:
        if is_shared_by_type(x) or x.shape[0] != arrays[0].shape[1] or any(jax.typeof(x).sharding.spec):
            return x
        return jax.sharding.reshard(x, rows)

    return jax.tree.map(split, state, is_leaf=is_shared_by_type)


def _unless_finished(cell: RNNCell, active: jax.Array, inputs: Any, state: Any) -> tuple[Any, Any]:
    """Calls the cell. One that writes Variables is skipped once every example of every replica has ended."""
    call = functools.partial(_call_cell, cell, inputs, state)
    if not runs_users_code(cell):
        return call()
    program, shapes = jax.make_jaxpr(call, return_shape=True)()
    if not written_refs(program):
        return call()
    wanted = lax.pmax(active.any().astype(np.int32), tuple(manual_axes())) > 0
    outputs = jax.tree.map(jnp.zeros_like, shapes[0])
    held = jax.tree.unflatten(jax.tree.structure(shapes[1]), jax.tree.leaves(state))
    return lax.cond(wanted, call, lambda: (outputs, held))


def rnn_cell_steps(plan: Walk, cell: RNNCell, inputs: Any, state: Any, padding: Padding | None) -> Any:
    """Runs the cell over `inputs`, and returns its outputs and last state.

    An example's own state stops at its last step, and shared state at that of the longest example.
    """
    inputs = jax.tree.map(lambda x: jnp.moveaxis(x, plan.time_axis, 0), inputs)
    own = [] if padding is None else per_example(cell, padding.filler, state)
    carry, given = jax.tree.flatten(_like_result(cell, inputs, state, padding))
    returned = given  # The cell may return a named tuple for a plain one.

    def step(carry: list[jax.Array], now: Any) -> tuple[list[jax.Array], Any]:
        nonlocal returned
        (x, time), state = now, jax.tree.unflatten(given, carry)
        if padding is None:
            output, state = _call_cell(cell, x, state)
            new, returned = jax.tree.flatten(state)
            return new, output
        active = time < padding.lengths
        x = jax.tree.map(functools.partial(_by_example, active), x, padding.filler)
        output, state = _unless_finished(cell, active, x, state)
        new, returned = jax.tree.flatten(state)
        kept: list[Any] = [
            _by_example(active, *pair) if is_own else jnp.where(active.any(), *pair)
            for is_own, *pair in zip(own, new, carry, strict=True)
        ]
        return kept, jax.tree.map(functools.partial(_masked_output, active), output)

    steps = jax.tree.leaves(inputs)[0].shape[0]
    times = None if padding is None else jnp.arange(steps, dtype=np.int32)
    carry, outputs = lax.scan(step, carry, (inputs, times), reverse=plan.reverse)
    outputs = jax.tree.map(lambda y: jnp.moveaxis(y, 0, min(plan.time_axis, y.ndim - 1)), outputs)
    return outputs, jax.tree.unflatten(returned, carry)


def run_steps(plan: Walk, cell: RNNCell, inputs: Any, state: Any, padding: Padding | None) -> Any:
    """Runs `rnn_cell_steps`, compiled once for everything that the cell holds now."""
    return CompiledCall(rnn_cell_steps, (plan, cell, inputs, state, padding), {}, deep=True).run()
