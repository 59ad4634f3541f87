"""Which parts of a cell's state belong to one example each, and which are shared by the batch.

That decides what padding holds back. It follows from types and declarations, never from a size that happens
to equal the batch size.
"""

from typing import Any

import jax
import numpy as np

from xlaops._core.errors import InvalidArgumentError
from xlaops._core.limits import Size, show
from xlaops._runtime.functions.tensor_array import TensorArray
from xlaops._runtime.rnn.base import DeviceWrapper, MultiRNNCell, RNNCell


def runs_users_code(cell: RNNCell) -> bool:
    """Tells whether a cell, or one inside it, is of a class that is not ours."""
    if type(cell) is MultiRNNCell:
        return any(map(runs_users_code, cell.cells))
    if type(cell) is DeviceWrapper:
        return runs_users_code(cell.cell)
    return not type(cell).__module__.startswith("xlaops.")


def is_shared_by_type(node: Any) -> bool:
    """Tells whether a part of the state is a scalar or a `TensorArray`, which have no batch dimension."""
    return isinstance(node, TensorArray) or getattr(node, "shape", None) == ()


def _declared(size: Any, state: Any, batch: Size) -> list[bool | None]:
    """For each leaf: False if it is shared, True if `size` declares it for each example, and else None."""
    if is_shared_by_type(state):
        return [False] * len(jax.tree.leaves(state))
    if isinstance(state, jax.Array):
        shape = (size,) if isinstance(size, int | np.integer) else getattr(size, "shape", size)
        return [(isinstance(shape, tuple | list) and state.shape == (batch, *shape)) or None]
    parts, sizes = _children(state), _children(size)
    sizes = sizes if len(sizes) == len(parts) else [None] * len(parts)
    return [x for own, part in zip(sizes, parts, strict=True) for x in _declared(own, part, batch)]


def _children(node: Any) -> list[Any]:
    return jax.tree.leaves(node, is_leaf=lambda child: child is not node)


def _fits_batch(cell: RNNCell, inputs: Any, state: Any, batch: Size, resized: list[bool]) -> bool:
    """Tells whether the state keeps its shapes if the inputs and some leaves get another batch size."""

    def spec(x: jax.Array, resize: bool = True) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((batch, *x.shape[1:]) if resize else x.shape, x.dtype)

    leaves, structure = jax.tree.flatten(state)
    specs = list(map(spec, leaves, resized))
    try:
        new = jax.eval_shape(
            lambda *args: cell(*args)[1], jax.tree.map(spec, inputs), jax.tree.unflatten(structure, specs)
        )
    except Exception:  # A cell may refuse the shapes in any way.
        return False
    return [x.shape for x in jax.tree.leaves(new)] == [x.shape for x in specs]


def per_example(cell: RNNCell, inputs: Any, state: Any) -> list[bool]:
    """Tells, for each leaf of the state, whether it has a row for each example. `inputs` are one step.

    A leaf that `state_size` does not declare counts only if the cell forces it to follow the batch size.
    """
    batch = jax.tree.leaves(inputs)[0].shape[0]
    known = _declared(getattr(cell, "state_size", None), state, batch)
    own = [flag is not False for flag in known]
    if None not in known:
        return own
    other = batch + 2
    fits = _fits_batch(cell, inputs, state, other, own)
    for i, (path, x) in enumerate(jax.tree.leaves_with_path(state)):
        if known[i] is None and (
            x.shape[0] != batch
            or not fits
            or _fits_batch(cell, inputs, state, other, [*own[:i], False, *own[i + 1 :]])
        ):
            raise InvalidArgumentError(
                f"With sequence_length, each example's state stops at its own last step, but it is unclear "
                f"whether state{jax.tree_util.keystr(path)}, of shape {show(x.shape)}, has a row for each of "
                f"the {batch} examples. If it has, declare the shape of a row in {type(cell).__name__}."
                "state_size. If the batch shares it, keep it in a TensorArray."
            )
    return own
