"""The base class of cells, and the cells that wrap others."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from xlaops._core.arguments import as_dtype, as_flag, as_shape, as_size, require_default
from xlaops._core.arrays import ArrayLike, DTypeLike, PyTree, is_array, is_variable
from xlaops._core.errors import InvalidArgumentError, UnimplementedError
from xlaops._core.ops import op
from xlaops._core.trees import split
from xlaops._runtime.devices.device import Device, find_device, on_device
from xlaops._runtime.functions.compiled import placed


def _holds_only_arrays(value: Any) -> bool:
    return all(is_array(x) or is_variable(x) for x in jax.tree.leaves(value, is_leaf=is_variable))


def _flatten(cell: "RNNCell") -> tuple[list[tuple[Any, Any]], Any]:
    attributes = dict(vars(cell))
    names = attributes.pop("_children", None)
    if names is None:
        names = tuple(name for name, value in attributes.items() if _holds_only_arrays(value))
    children = [(jax.tree_util.GetAttrKey(name), attributes.pop(name)) for name in names]
    return children, (type(cell), names, split(attributes, lambda _: False, is_variable)[0])


def _unflatten(static: Any, children: Any) -> "RNNCell":
    kind, names, attributes = static
    cell = object.__new__(kind)
    vars(cell).update(attributes.join(), **dict(zip(names, children, strict=True)), _children=names)
    return cell


class RNNCell:
    """One step of an RNN. A subclass sets `state_size` and `output_size`, and defines `__call__`.

    Every cell is a pytree. Its leaves are the attributes that hold only arrays, Variables or other cells. The
    other attributes are static: a loop compiles again when one changes.

    Attributes:
        state_size: The width of the state, or a nest of widths. Give a `jax.ShapeDtypeStruct` for a state
            that is not one vector for each example.
        output_size: The same for the output.

    Examples:
        >>> import xlaops
        >>> class RunningSum(xlaops.nn.rnn_cell.RNNCell):
        ...     state_size = output_size = 1
        ...     def __call__(self, inputs, state):
        ...         return state + inputs, state + inputs
        >>> xlaops.nn.dynamic_rnn(RunningSum(), [[[1], [2], [3]]], dtype="int32")[0].tolist()
        [[[1], [3], [6]]]
    """

    state_size: Any
    output_size: Any
    # On a copy that JAX has rebuilt: which attributes are leaves, whatever JAX has put into them.
    _children: tuple[str, ...] | None = None

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        jax.tree_util.register_pytree_with_keys(cls, _flatten, _unflatten)

    def __call__(self, inputs: PyTree, state: PyTree) -> tuple[PyTree, PyTree]:
        """Returns `(output, new_state)` for a batch of inputs at one time step."""
        raise UnimplementedError(f"{type(self).__name__} must define __call__(self, inputs, state).")

    @property
    def weights(self) -> list[Any]:
        """The arrays and Variables of this cell and of those inside it, in the order they were made."""
        return jax.tree.leaves(self, is_leaf=is_variable)

    @property
    def trainable_variables(self) -> list[Any]:
        """The weights that are trainable Variables."""
        return [weight for weight in self.weights if getattr(weight, "trainable", False)]

    @op
    def zero_state(self, batch_size: ArrayLike, dtype: DTypeLike) -> PyTree:
        """Returns a zero state, nested like `state_size`. A `jax.ShapeDtypeStruct` keeps its own dtype."""
        batch_size, dtype = as_size(batch_size, "batch_size"), as_dtype(dtype, "dtype")

        def zeros(size: Any) -> jax.Array:
            if isinstance(size, jax.ShapeDtypeStruct):
                return jnp.zeros(as_shape((batch_size, *size.shape), "state_size"), size.dtype)
            return jnp.zeros(as_shape((batch_size, size), "state_size"), dtype)

        if not hasattr(self, "state_size"):
            raise UnimplementedError(f"{type(self).__name__} must set state_size, or get an initial_state.")
        return jax.tree.map(zeros, self.state_size)


def require_cell(cell: object, argument: str) -> None:
    """Refuses what is not a cell."""
    if not isinstance(cell, RNNCell) or type(cell) is RNNCell:
        raise InvalidArgumentError(
            f"{argument} must be an instance of a subclass of xlaops.nn.rnn_cell.RNNCell, but got {cell!r}."
        )


def require_tuple_state(state_is_tuple: bool) -> None:
    """Refuses TensorFlow's deprecated concatenated state."""
    flag = as_flag(state_is_tuple, "state_is_tuple")
    require_default("States are tuples, never concatenated.", True, state_is_tuple=flag)


class MultiRNNCell(RNNCell):
    """A stack of cells, each fed the output of the one before. Its state is a tuple of theirs.

    Examples:
        >>> import xlaops
        >>> cells = xlaops.nn.rnn_cell
        >>> cells.MultiRNNCell([cells.GRUCell(4), cells.GRUCell(2)]).state_size
        (4, 2)
    """

    @op
    def __init__(self, cells: Sequence[RNNCell], state_is_tuple: bool = True) -> None:
        if not isinstance(cells, list | tuple) or not cells:
            raise InvalidArgumentError(f"cells must be a non-empty list of cells, but got {cells!r}.")
        for i, cell in enumerate(cells):
            require_cell(cell, f"cells[{i}]")
        require_tuple_state(state_is_tuple)
        self.cells = tuple(cells)
        self.state_size = tuple(getattr(cell, "state_size", None) for cell in cells)
        self.output_size = getattr(cells[-1], "output_size", None)

    def zero_state(self, batch_size: ArrayLike, dtype: DTypeLike) -> PyTree:
        """Returns a tuple of each cell's zero state."""
        return tuple(cell.zero_state(batch_size, dtype) for cell in self.cells)

    def layers(self, state: PyTree) -> list[tuple[RNNCell, Any]]:
        """Pairs each cell with its part of `state`."""
        if not isinstance(state, list | tuple) or len(state) != len(self.cells):
            raise InvalidArgumentError(
                f"The state of a MultiRNNCell must be a tuple with a state for each of its {len(self.cells)} "
                f"cells, but got {jax.tree.structure(state)}. zero_state() makes one."
            )
        return list(zip(self.cells, state, strict=True))

    def __call__(self, inputs: PyTree, state: PyTree) -> tuple[PyTree, PyTree]:
        states = []
        for cell, own in self.layers(state):
            inputs, own = cell(inputs, own)
            states.append(own)
        return inputs, tuple(states)


class DeviceWrapper(RNNCell):
    """Runs a cell on a device, which is named as in `xlaops.device`.

    Examples:
        >>> import xlaops
        >>> cell = xlaops.nn.rnn_cell.DeviceWrapper(xlaops.nn.rnn_cell.GRUCell(2), "/cpu:0")
        >>> xlaops.nn.dynamic_rnn(cell, [[[1.0], [2.0]]], dtype="float32")[0].shape
        (1, 2, 2)
    """

    @op
    def __init__(self, cell: RNNCell, device: str | Device) -> None:
        require_cell(cell, "cell")
        self.cell, self.device = cell, find_device(device)
        self.state_size, self.output_size = (
            getattr(cell, "state_size", None),
            getattr(cell, "output_size", None),
        )

    def zero_state(self, batch_size: ArrayLike, dtype: DTypeLike) -> PyTree:
        """Returns the zero state of the cell, on its device."""
        with on_device(self.device):
            return self.cell.zero_state(batch_size, dtype)

    def __call__(self, inputs: PyTree, state: PyTree) -> tuple[PyTree, PyTree]:
        with on_device(self.device):
            inputs, state = jax.tree.map(lambda x: placed(x) if is_array(x) else x, (inputs, state))
            return self.cell(inputs, state)
