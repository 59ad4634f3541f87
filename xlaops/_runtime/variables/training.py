"""Trees of Variables as trees of arrays, for Optax, Orbax and gradients."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from xlaops._core.arrays import ArrayLike, PyTree, is_our_variable, require_kind
from xlaops._core.errors import InvalidArgumentError
from xlaops._core.interrupts import HeldSignals
from xlaops._core.ops import op
from xlaops._core.settings import setting
from xlaops._indexing.api import gather
from xlaops._indexing.checks.bounds import as_policy, read_indices
from xlaops._runtime.variables import access
from xlaops._runtime.variables.context import REDIRECTION
from xlaops._runtime.variables.indexed_slices import IndexedSlices
from xlaops._runtime.variables.readable import Readable
from xlaops._runtime.variables.tape import TAPES, Tape, counted, handles_of, tapped
from xlaops._runtime.variables.variable import Variable

_UNUSED_TOKENS: list[object] = []


class Lookup(Readable):
    """Rows of a Variable, usable as an array, whose gradient is an `IndexedSlices`.

    Give it to `value_and_grad` in place of the table, and a step costs the rows touched. The rows are read
    once, when it is made. Its uses also count towards the gradient of the table itself.

    Args:
        table: The Variable.
        ids: Row numbers, of any shape.
        bad_indices_policy: As in `xlaops.gather`.

    Examples:
        >>> import xlaops
        >>> table = xlaops.Variable([1.0, 2.0, 3.0])
        >>> rows = xlaops.state.Lookup(table, [2, 0])
        >>> _, gradient = xlaops.state.value_and_grad(lambda: (rows * rows).sum(), rows)()
        >>> table.scatter_sub(0.25 * gradient).numpy().tolist()
        [0.5, 2.0, 1.5]
    """

    @op
    def __init__(self, table: Variable, ids: ArrayLike, *, bad_indices_policy: str = "") -> None:
        if not isinstance(table, Variable):
            raise InvalidArgumentError(f"table must be an xlaops.Variable, but got {type(table).__name__}.")
        ids = read_indices(ids, "ids")
        self.table = table
        self.ids = ids.copy() if isinstance(ids, np.ndarray) else ids
        options = gather.axis_plan(table.shape, ids.shape, 0, 0, "ids"), as_policy(bad_indices_policy)
        self._tapes = TAPES.get()
        self._rows = counted(
            table._cell, self.ids, table._gather(options, self.ids, table._handles), self._tapes
        )

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the ids, then that of a row."""
        return self._rows.shape

    @property
    def dtype(self) -> np.dtype:
        """The dtype of the table."""
        return self._rows.dtype

    def value(self) -> Any:
        """Returns the rows."""
        later = (tape for tape in TAPES.get() if tape not in self._tapes)
        return tapped(counted(self.table._cell, self.ids, self._rows, later), handles_of(self))


# Jitted functions, those of `jax.numpy` among them, receive a Lookup as its rows.
jax.tree_util.register_pytree_node(Lookup, lambda lookup: ((lookup.value(),), None), lambda _, rows: rows[0])


def read(tree: PyTree) -> PyTree:
    """Returns a tree with each Variable replaced by its present value. Other leaves stay as they are.

    Args:
        tree: Variables in any nest of tuples, lists and dicts.

    Returns:
        A tree of the same structure.

    Examples:
        >>> import xlaops
        >>> xlaops.state.read({"bias": xlaops.Variable([1, 2])})["bias"].tolist()
        [1, 2]
    """
    return jax.tree.map(lambda x: x.value() if is_our_variable(x) else x, tree, is_leaf=is_our_variable)


def _children(node: PyTree) -> tuple[list[tuple[Any, Any]], Any]:
    return jax.tree.flatten_with_path(node, is_leaf=lambda child: child is not node)


def _paired(tree: PyTree, values: PyTree, at: str) -> Iterator[tuple[Any, Any, str]]:
    """Yields each leaf of `tree`, the value at its place, and the name of that place.

    Two objects with the same attributes match whatever their settings are, such as a learning rate.
    """
    if is_our_variable(tree) or jax.tree_util.all_leaves([tree]):
        yield tree, values, at
        return
    children, structure = _children(tree)
    others, keys = _children(values)[0] if type(values) is type(tree) else [], [path for path, _ in children]
    named = all(isinstance(key, jax.tree_util.GetAttrKey) for (key,) in keys)
    try:
        same = named and keys and keys == [path for path, _ in others]
        given = [value for _, value in others] if same else structure.flatten_up_to(values)
    except (ValueError, TypeError) as error:
        raise InvalidArgumentError(f"values must have the structure of tree, but at {at}: {error}") from None
    for (path, child), value in zip(children, given, strict=True):
        yield from _paired(child, value, at + jax.tree_util.keystr(path))


@op
def assign(tree: PyTree, values: PyTree) -> None:
    """Assigns to each Variable of a tree the value at the same place in `values`.

    Every value is checked before any is written. Leaves that are not Variables are passed over, so
    `assign(tree, read(tree))` always works. An optimiser or a cell keeps its own settings.

    Args:
        tree: Variables in any nest of tuples, lists and dicts.
        values: A tree of the same structure, with an array for each Variable.

    Raises:
        InvalidArgumentError: If the structures, a shape or a dtype differ. Nothing is written then.

    Examples:
        >>> import xlaops
        >>> model = {"bias": xlaops.Variable([1, 2])}
        >>> xlaops.state.assign(model, {"bias": [3, 4]})
        >>> model["bias"].numpy().tolist()
        [3, 4]
    """
    leaves = list(_paired(tree, values, "values"))
    writes = [
        (x, access.ready_to_assign(x._cell, value, at)) for x, value, at in leaves if is_our_variable(x)
    ]
    if leaves and not writes:
        raise InvalidArgumentError(
            "tree holds no Variable, so nothing would be written. Pass the Variables first and the values "
            "second, in containers that JAX knows as pytrees."
        )
    with HeldSignals():
        for variable, value in writes:
            variable.assign(value)


def _is_trainable(source: Variable | Lookup) -> bool:
    variable = source.table if isinstance(source, Lookup) else source
    if variable.trainable:
        require_kind(variable.dtype, f"The trainable Variable {variable.name!r}", ("float", "complex"))
    return variable.trainable


def _owner(source: Variable | Lookup) -> int:
    return id(source if isinstance(source, Lookup) else source._cell)


def _on_tape(fn: Callable[[], Any], tapes: list[Tape], handles: dict[int, jax.Array]) -> Any:
    """Calls `fn` with reads tied to `handles`, under a cache key that holds no earlier capture."""
    tapes.append(tape := Tape(handles))
    try:
        token = _UNUSED_TOKENS.pop()
    except IndexError:
        token = object()
    try:
        with setting(TAPES, (*TAPES.get(), tape)), REDIRECTION((REDIRECTION.value, token)):
            return fn()
    finally:
        if not tape.captured:
            _UNUSED_TOKENS.append(token)


def value_and_grad(
    fn: Callable[..., Any], variables: PyTree, *, has_aux: bool = False
) -> Callable[..., PyTree]:
    """Makes a function that returns the value of `fn` and its gradient against Variables that it reads.

    Args:
        fn: Returns a real scalar. It reaches the Variables in any way, and may write to them.
        variables: A tree of Variables and `Lookup`s.
        has_aux: Whether `fn` returns `(scalar, anything)`, as in `jax.value_and_grad`.

    Returns:
        A function with the arguments of `fn` that returns `(value, gradients)`. The gradients have the
        structure of `variables`: an array for a Variable, zeros if it is not trainable, and `IndexedSlices`
        for a `Lookup` and for a Variable that `fn` reads with `sparse_gradient=True`, and otherwise only
        through Lookups.

    Raises:
        InvalidArgumentError: If `variables` holds anything but numeric Variables and Lookups.

    Examples:
        >>> import xlaops
        >>> w = xlaops.Variable([1.0, 2.0])
        >>> loss, gradient = xlaops.state.value_and_grad(lambda x: (w * w * x).sum(), w)(3.0)
        >>> loss.tolist(), gradient.tolist()
        (15.0, [6.0, 12.0])
    """
    sources, structure = jax.tree.flatten(variables, is_leaf=lambda node: isinstance(node, Readable))
    for source in sources:
        if not isinstance(source, Variable | Lookup) or source.dtype == object:
            raise InvalidArgumentError(
                f"variables must hold only numeric Variables and Lookups, but holds {source!r}. For arrays, "
                "use jax.value_and_grad.",
                "value_and_grad",
            )

    @functools.wraps(fn)
    def differentiated(*args: Any, **kwargs: Any) -> tuple[PyTree, PyTree]:
        values = {_owner(source): source.value() for source in sources if _is_trainable(source)}
        tapes: list[Tape] = []
        call = functools.partial(_on_tape, lambda: fn(*args, **kwargs), tapes)
        value, found = jax.value_and_grad(call, has_aux=has_aux)(jax.lax.stop_gradient(values))
        found = {owner: tapes[0].gradient(owner, dense) for owner, dense in found.items()}
        gradients = []
        for source in sources:
            gradient = (
                found[_owner(source)] if _owner(source) in found else jnp.zeros(source.shape, source.dtype)
            )
            sparse = isinstance(source, Lookup)
            gradients.append(IndexedSlices(gradient, source.ids, source.table.shape) if sparse else gradient)
        return value, jax.tree.unflatten(structure, gradients)

    return differentiated
