"""The public loops, and the reading of their arguments."""

import contextlib
import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from xlaops._core.arguments import as_dtype, as_flag, as_positive
from xlaops._core.arrays import (
    Array,
    ArrayLike,
    DTypeLike,
    PyTree,
    as_array,
    as_indices,
    is_variable,
    kind_of,
    require_kind,
)
from xlaops._core.errors import InvalidArgumentError
from xlaops._core.limits import INT32_MAX, Size, show
from xlaops._core.ops import op
from xlaops._runtime.functions.compiled import explained_refusals
from xlaops._runtime.rnn import devices
from xlaops._runtime.rnn.base import RNNCell, require_cell
from xlaops._runtime.rnn.steps import Walk, reversed_within


def _is_one_array(node: Any) -> bool:
    """A Variable or a nested list of numbers is one array. Other lists, and tuples and dicts, are nests."""
    first = node
    while isinstance(first, list) and first:
        first = first[0]
    return is_variable(node) or isinstance(first, numbers.Number)


def _read_nest(nest: Any, argument: str, dtype: np.dtype | None) -> Any:
    """Converts the arrays of a nest. Floats from the host take `dtype`; integers may be ids, and stay."""

    def read(path: Any, value: Any) -> Any:
        if isinstance(value, jax.Array):
            return value
        label = argument + jax.tree_util.keystr(path)
        array = as_array(value, label)
        require_kind(array.dtype, label, ("bool", "integer", "float", "complex"))
        adopts = isinstance(array, np.ndarray) and kind_of(array.dtype) == kind_of(dtype) == "float"
        return as_array(value, label, dtype) if adopts else array

    return jax.tree.map_with_path(read, nest, is_leaf=_is_one_array)


def _batch_size(inputs: Any, time_axis: int) -> Size:
    shapes = [x.shape for x in jax.tree.leaves(inputs)]
    if not shapes or any(len(shape) < 2 or shape[:2] != shapes[0][:2] for shape in shapes):
        layout = "[batch, time]" if time_axis else "[time, batch]"
        raise InvalidArgumentError(
            f"inputs must be arrays that start with the same {layout} dimensions, but got "
            f"{', '.join(map(show, shapes)) or 'none'}."
        )
    return shapes[0][1 - time_axis]


def _read_lengths(value: ArrayLike, batch: Size) -> Array | None:
    if value is None:
        return None
    lengths = as_indices(value, "sequence_length")
    if lengths.shape != (batch,):
        raise InvalidArgumentError(
            f"sequence_length must have shape [{batch}], a length for each example, but has shape "
            f"{show(lengths.shape)}. Check time_major."
        )
    xp: Any = np if isinstance(lengths, np.ndarray) else jnp
    longest = INT32_MAX if lengths.dtype == object else min(INT32_MAX, np.iinfo(lengths.dtype).max)
    return xp.clip(lengths, 0, longest).astype(np.int32)


def _run(
    plan: Walk, cell: RNNCell, suffix: str, inputs: Any, lengths: Any, state: Any, dtype: Any, scope: Any
) -> tuple[Any, Any]:
    require_cell(cell, f"cell{suffix}")
    if not isinstance(scope, str | None):
        raise InvalidArgumentError(f"scope must be a string or None, but got {scope!r}.")
    if state is None and dtype is None:
        raise InvalidArgumentError(
            f"Pass initial_state{suffix}, or the dtype of the zero state to start from."
        )
    dtype = None if dtype is None else as_dtype(dtype, "dtype")
    inputs = _read_nest(inputs, "inputs", dtype)
    batch = _batch_size(inputs, plan.time_axis)
    if state is None:
        state = cell.zero_state(batch, dtype)
    else:
        like = jax.tree.leaves(inputs)[0].dtype if dtype is None else dtype
        state = _read_nest(state, f"initial_state{suffix}", like)
    lengths = _read_lengths(lengths, batch)
    with jax.named_scope(scope) if scope else contextlib.nullcontext(), explained_refusals():
        if lengths is None or not plan.reverse:
            return devices.run(plan, cell, inputs, state, lengths)
        inputs = reversed_within(plan.time_axis, inputs, lengths)
        outputs, state = devices.run(plan._replace(reverse=False), cell, inputs, state, lengths)
        return reversed_within(plan.time_axis, outputs, lengths), state


def _plan(time_major: bool, chunk_size: int | None) -> Walk:
    steps = None if chunk_size is None else as_positive(chunk_size, "chunk_size", INT32_MAX)
    return Walk(0 if as_flag(time_major, "time_major") else 1, False, steps)


@op
def dynamic_rnn(
    cell: RNNCell,
    inputs: PyTree,
    sequence_length: ArrayLike | None = None,
    initial_state: PyTree = None,
    dtype: DTypeLike | None = None,
    parallel_iterations: int | None = None,
    swap_memory: bool = False,
    time_major: bool = False,
    scope: str | None = None,
    *,
    chunk_size: int | None = None,
) -> tuple[PyTree, PyTree]:
    """Runs a cell over a batch of sequences, as one compiled loop.

    The inputs and results are on the device of the `xlaops.device` scope, or else on that of the inputs. A
    `DeviceWrapper` runs its cell elsewhere, and the sequence then crosses in chunks.

    Args:
        cell: An `RNNCell`.
        inputs: An array of shape `[batch, time, ...]`, or a nest of such arrays.
        sequence_length: A length for each example, clipped to `[0, time]`. Past it, outputs are zero and the
            state is held; what the inputs hold there, even NaN, reaches no value and no gradient.
        initial_state: By default, `cell.zero_state(batch, dtype)`.
        dtype: The dtype of that zero state. Floats that come from the host take it too.
        parallel_iterations: Has no effect.
        swap_memory: Has no effect.
        time_major: Whether inputs and outputs are `[time, batch, ...]`, which saves two transposes.
        scope: A named scope for profiles.
        chunk_size: How many steps cross devices at a time; by default, about 16 MiB of them.

    Returns:
        `(outputs, state)`: the output of every step, and the state after each example's last step.

    Raises:
        InvalidArgumentError: If the inputs, the lengths and the state do not fit one another or the cell, or
            there is neither an initial state nor a dtype.

    Examples:
        >>> import jax, xlaops
        >>> cell = xlaops.nn.rnn_cell.BasicRNNCell(1, jax.nn.relu, weights=[[[1.0], [1.0]], [0.0]])
        >>> outputs, state = xlaops.nn.dynamic_rnn(cell, [[[1.0], [2.0], [50.0]]], [2], dtype="float32")
        >>> outputs.tolist(), state.tolist()
        ([[[1.0], [3.0], [0.0]]], [[3.0]])
    """
    return _run(_plan(time_major, chunk_size), cell, "", inputs, sequence_length, initial_state, dtype, scope)


@op
def bidirectional_dynamic_rnn(
    cell_fw: RNNCell,
    cell_bw: RNNCell,
    inputs: PyTree,
    sequence_length: ArrayLike | None = None,
    initial_state_fw: PyTree = None,
    initial_state_bw: PyTree = None,
    dtype: DTypeLike | None = None,
    parallel_iterations: int | None = None,
    swap_memory: bool = False,
    time_major: bool = False,
    scope: str | None = None,
    *,
    chunk_size: int | None = None,
) -> tuple[tuple[PyTree, PyTree], tuple[PyTree, PyTree]]:
    """Runs one cell forward, and another backward from each example's last step.

    Args:
        cell_fw: The cell that runs forward.
        cell_bw: The cell that runs backward.
        inputs: As in `dynamic_rnn`.
        sequence_length: The length of each example; all steps by default.
        initial_state_fw: The first state of `cell_fw`.
        initial_state_bw: The first state of `cell_bw`.
        dtype: The dtype of the zero states that stand in for those.
        parallel_iterations: Has no effect.
        swap_memory: Has no effect.
        time_major: Whether time is the first dimension, and the batch the second.
        scope: As in `dynamic_rnn`.
        chunk_size: As in `dynamic_rnn`.

    Returns:
        `((outputs_fw, outputs_bw), (state_fw, state_bw))`. Both outputs are in the order of the inputs.

    Raises:
        InvalidArgumentError: As `dynamic_rnn` does.

    Examples:
        >>> import jax, xlaops
        >>> cell = xlaops.nn.rnn_cell.BasicRNNCell(1, jax.nn.relu, weights=[[[1.0], [1.0]], [0.0]])
        >>> x = [[[1.0], [2.0], [50.0]]]
        >>> (_, backward), _ = xlaops.nn.bidirectional_dynamic_rnn(cell, cell, x, [2], dtype="float32")
        >>> backward.tolist()
        [[[3.0], [2.0], [0.0]]]
    """
    plan = _plan(time_major, chunk_size)
    forward = _run(plan, cell_fw, "_fw", inputs, sequence_length, initial_state_fw, dtype, scope)
    plan = plan._replace(reverse=True)
    backward = _run(plan, cell_bw, "_bw", inputs, sequence_length, initial_state_bw, dtype, scope)
    return (forward[0], backward[0]), (forward[1], backward[1])
