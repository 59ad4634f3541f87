"""Running the loop where the cell is, while the sequence stays where the RNN is."""

import contextlib
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from xlaops._compat.versions import only_on
from xlaops._core.arrays import is_variable, read_variables
from xlaops._core.placement import CURRENT_DEVICE, is_staging, place
from xlaops._runtime.devices.device import Device, beside, home_of, on_device
from xlaops._runtime.rnn.base import DeviceWrapper, MultiRNNCell, RNNCell
from xlaops._runtime.rnn.steps import Padding, Walk, first_step, rnn_padding, run_steps
from xlaops._runtime.rnn.weighted import WeightedCell

_CHUNK_BYTES = 2**24


def _parts(cell: RNNCell, kind: type) -> list[Any]:
    """Returns the outermost cells of a kind in `cell`, which may be one itself."""
    nodes = jax.tree.leaves(cell, is_leaf=lambda node: isinstance(node, kind) or is_variable(node))
    return [node for node in nodes if isinstance(node, kind)]


def _build(plan: Walk, cell: RNNCell, inputs: Any, state: Any) -> None:
    """Traces a step of the caller's own cell, since weights that the loop's copy made would be lost."""
    if not all(part.built for part in _parts(cell, WeightedCell)):
        jax.eval_shape(lambda: cell(first_step(inputs, plan.time_axis), state))


def _read_variables(cell: RNNCell, home: Any) -> RNNCell:
    """Reads the Variables of built-in cells, and any that are not at `home`. The rest stay writable."""

    def read(node: Any, always: bool = False) -> Any:
        if isinstance(node, WeightedCell):
            return jax.tree.map(functools.partial(read, always=True), node, is_leaf=is_variable)
        sharding = getattr(node, "sharding", None)
        away = home is not None and sharding is not None and sharding.device_set != home.device_set
        return node.__jax_array__() if is_variable(node) and (always or away) else node

    return jax.tree.map(read, cell, is_leaf=lambda node: isinstance(node, WeightedCell) or is_variable(node))


def _run_here(plan: Walk, cell: RNNCell, inputs: Any, state: Any, lengths: Any) -> Any:
    """Runs on the device of the scope, or else on that of the inputs."""
    (inputs,) = place([inputs])
    first = jax.tree.leaves(inputs)[0]
    home = home_of(first)
    alone = home is not None and len(home.device_set) == 1
    with jax.default_device(*home.device_set) if alone else contextlib.nullcontext():
        _build(plan, cell, inputs, state)
    cell, inputs, state, lengths = beside(first, [_read_variables(cell, home), inputs, state, lengths])
    padding = None if lengths is None else rnn_padding(plan.time_axis, inputs, lengths)
    return run_steps(plan, cell, inputs, state, padding)


@functools.partial(jax.jit, static_argnums=(0, 1))
def rnn_stage_input(time_axis: int, sizes: tuple[int, ...], inputs: Any) -> list[Any]:
    """Cuts a sequence into chunks."""
    leaves, structure = jax.tree.flatten(inputs)
    return [
        jax.tree.unflatten(structure, c)
        for c in zip(*(lax.split(x, sizes, time_axis) for x in leaves), strict=True)
    ]


@functools.partial(jax.jit, static_argnums=0)
def rnn_join_output(time_axis: int, chunks: list[Any]) -> Any:
    """Undoes `rnn_stage_input`."""
    return jax.tree.map(lambda *parts: jnp.concatenate(parts, min(time_axis, parts[0].ndim - 1)), *chunks)


def _chunk_starts(plan: Walk, inputs: Any, state: Any) -> range:
    """A state stands in for an output, whose size is not known yet."""
    leaves = jax.tree.leaves(inputs)
    steps = max(leaves[0].shape[plan.time_axis], 1)
    step_bytes = sum(x.nbytes for x in leaves) // steps + sum(x.nbytes for x in jax.tree.leaves(state))
    return range(0, steps, plan.chunk_size or max(_CHUNK_BYTES // max(step_bytes, 1), 1))


def _stream(
    plan: Walk, cell: RNNCell, target: Device, home: Any, inputs: Any, state: Any, lengths: Any
) -> Any:
    """Sends chunks from `home` to the cell's device, and their outputs back."""
    there = only_on(target)
    inputs, lengths = jax.device_put((inputs, lengths), home)
    starts, steps = _chunk_starts(plan, inputs, state), jax.tree.leaves(inputs)[0].shape[plan.time_axis]
    chunks = rnn_stage_input(plan.time_axis, tuple(min(starts.step, steps - t) for t in starts), inputs)
    padding = None if lengths is None else jax.device_put(rnn_padding(plan.time_axis, inputs, lengths), there)

    # The backward pass sends each chunk again and recomputes it, so the cell's device keeps only the
    # states between chunks.
    @jax.checkpoint
    def run(cell: RNNCell, chunk: Any, state: Any, padding: Padding | None) -> Any:
        return run_steps(plan, cell, jax.device_put(chunk, there, src=home), state, padding)

    outputs: list[Any] = []
    with on_device(target):
        _build(plan, cell, inputs, state)
        cell = read_variables(cell)
        cell, state = jax.device_put((cell, state), there)
        for start, chunk in list(zip(starts, chunks, strict=True))[:: -1 if plan.reverse else 1]:
            rest = None if padding is None else padding._replace(lengths=padding.lengths - np.int32(start))
            output, state = run(cell, chunk, state, rest)
            jax.block_until_ready(outputs[-1:])  # Stays one chunk ahead, so that transfers do not pile up.
            outputs.append(jax.device_put(output, home))
    return rnn_join_output(plan.time_axis, outputs[:: -1 if plan.reverse else 1]), jax.device_put(state, home)


def run(plan: Walk, cell: RNNCell, inputs: Any, state: Any, lengths: Any) -> Any:
    """Returns the outputs and the last state of a cell, each of whose layers may ask for a device."""
    if type(cell) is MultiRNNCell and _parts(cell, DeviceWrapper):
        states = []
        for layer, own in cell.layers(state):
            inputs, own = run(plan, layer, inputs, own, lengths)
            states.append(own)
        return inputs, tuple(states)
    if type(cell) is not DeviceWrapper:
        return _run_here(plan, cell, inputs, state, lengths)
    inner, target = cell.cell, cell.device
    if not is_staging():
        scope = CURRENT_DEVICE.get()
        home = home_of(jax.tree.leaves(inputs)[0]) if scope is None else only_on(scope)
        home = home or jnp.zeros(()).sharding
        if home.device_set != {target} and not _parts(inner, DeviceWrapper):
            return _stream(plan, inner, target, home, inputs, state, lengths)
    with on_device(target):
        return run(plan, inner, inputs, state, lengths)
