"""`sparse.lazy`: any Optax transformation, on the touched rows alone."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from xlaops._core.arrays import is_half, is_variable, require_kind, widen
from xlaops._core.errors import InvalidArgumentError
from xlaops._core.limits import show
from xlaops._core.meshes import resharded_if_explicit
from xlaops._core.ops import op
from xlaops._embedding.row_state import prove
from xlaops._embedding.row_update import RowUpdate, read_gradient, rounded
from xlaops._indexing.checks.bounds import enforce
from xlaops._jaxpr.by_rows.replay import Replay, Selection
from xlaops._runtime.variables.indexed_slices import IndexedSlices


def _may_be_rounded(leaf: Any) -> bool:
    return np.ndim(leaf) > 0 and is_half(leaf.dtype)


def _widened(leaves: Sequence[Any]) -> list[Any]:
    return [widen(x) if _may_be_rounded(x) else x for x in leaves]


def _names(params: Any) -> list[str]:
    return [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(params)]


def _read_params(params: Any) -> tuple[list[Any], Any]:
    leaves, structure = jax.tree.flatten(params)
    for name, leaf in zip(_names(params), leaves, strict=True):
        if is_variable(leaf) or not (hasattr(leaf, "dtype") or isinstance(leaf, float | complex)):
            raise InvalidArgumentError(
                f"params{name} must be an array, but is {type(leaf).__name__}. Pass the tree that "
                "sparse.value_and_grad gets."
            )
    return [jnp.asarray(x) for x in leaves], structure


def _read_gradient(name: str, leaf: jax.Array, gradient: Any) -> Any:
    if isinstance(gradient, IndexedSlices):
        require_kind(leaf.dtype, f"params{name}", ("float", "complex"))
        values, bounds, ids = read_gradient(gradient, f"gradients{name}", leaf, f"params{name}")
        return IndexedSlices(values, enforce("DEFAULT", bounds, ids), leaf.shape)
    if not (hasattr(gradient, "shape") or isinstance(gradient, float)) or np.shape(gradient) != leaf.shape:
        found = (
            f"has shape {show(gradient.shape)}"
            if hasattr(gradient, "shape")
            else f"is {type(gradient).__name__}"
        )
        raise InvalidArgumentError(
            f"gradients{name} must be an IndexedSlices, or have the shape {show(leaf.shape)} of "
            f"params{name}, but {found}."
        )
    return gradient


def _wide_type(x: jax.Array) -> Any:
    return jax.typeof(x).update(dtype=np.dtype(np.float32)) if _may_be_rounded(x) else jax.typeof(x)


def _split_like(rows: jax.Array, table: jax.Array) -> jax.Array:
    """On an explicit mesh, gives some rows the table's split of its columns."""
    sharding = jax.typeof(table).sharding
    return resharded_if_explicit(rows, sharding.update(spec=(None, *sharding.spec[1:])))


def _touched(update: RowUpdate) -> Selection:
    return Selection(update.ids, update.ids >= 0, lambda x: _split_like(update.read(jnp.asarray(x)), x))


def _as_rows(gradient: IndexedSlices, leaf: jax.Array) -> Any:
    """A table with no rows, or a batch with no ids, has no rows to follow."""
    if not len(leaf):
        return jnp.zeros_like(leaf)
    if not gradient.indices.size:
        gradient = IndexedSlices(jnp.zeros((1, *leaf.shape[1:]), leaf.dtype), [-1], leaf.shape)
    return RowUpdate(gradient)


class Lazy:
    """What `sparse.lazy` returns."""

    def __init__(self, transformation: Any) -> None:
        self._transformation = transformation
        self._compiled = jax.jit(self._step, static_argnums=0)

    @op
    def init(self, params: Any) -> Any:
        """Returns the transformation's state for a pytree of arrays.

        If an array has half precision, it is `{"steps": count, "state": state}`, with that state in float32.
        """
        leaves, structure = _read_params(params)
        state = self._transformation.init(jax.tree.unflatten(structure, _widened(leaves)))
        return (
            {"steps": jnp.zeros((), np.uint32), "state": state}
            if any(map(_may_be_rounded, leaves))
            else state
        )

    def _require_state(self, params: Any, state: Any) -> None:
        expected, found = (
            {
                f"state{jax.tree_util.keystr(path)}": show(np.shape(x))
                for path, x in jax.tree.leaves_with_path(tree)
            }
            for tree in (jax.eval_shape(self.init, params), state)
        )
        if wrong := [name for name in expected | found if expected.get(name) != found.get(name)]:
            raise InvalidArgumentError(
                f"state must be what init(params) or the last step gave, but {wrong[0]} is "
                f"{found.get(wrong[0], 'missing')} and should be {expected.get(wrong[0], 'absent')}."
            )

    def _update(self, structure: Any, leaves: list[Any], gradients: list[Any], state: Any, extra: Any) -> Any:
        """Returns the new leaves, or their touched rows, unrounded; and the new state."""
        count, (named, layout) = len(leaves), jax.tree.flatten_with_path(state)
        old = [jnp.asarray(x) for _, x in named]

        def update(*arrays: jax.Array) -> list[jax.Array]:
            gradients, params = (jax.tree.unflatten(structure, arrays[i : i + count]) for i in (0, count))
            state = jax.tree.unflatten(layout, arrays[2 * count :])
            changes, state = self._transformation.update(gradients, state, params, **extra)
            return [*structure.flatten_up_to(changes), *jax.tree.leaves(state)]

        tables = {i: _touched(x) for i, x in enumerate(gradients) if isinstance(x, RowUpdate)}
        dense = [leaves[i] if i in tables else jnp.asarray(x) for i, x in enumerate(gradients)]
        program = jax.make_jaxpr(update)(*map(_wide_type, dense + leaves), *map(jax.typeof, old))
        names = [f"state{jax.tree_util.keystr(path)}" for path, _ in named]
        params = [f"params{name}" for name in _names(jax.tree.unflatten(structure, leaves))]
        flow, tasks, places = prove(program, tables, params, names)

        slopes = [_split_like(gradients[i].gradient, x) if i in tables else x for i, x in enumerate(dense)]
        seen = _widened([tables[i].read(x) if i in tables else x for i, x in enumerate(leaves)])
        replay = Replay(flow, dict(enumerate([*_widened(slopes), *seen, *old])), tables)
        replay.run(tasks)
        results = [jnp.asarray(x) for x in map(replay.value, flow.outputs, places)]
        new = [
            x if x.dtype == y.dtype else x.astype(y.dtype) for x, y in zip(results[count:], old, strict=True)
        ]
        new = [
            gradients[place.table].write(whole, x) if place else x
            for whole, x, place in zip(old, new, places[count:], strict=True)
        ]
        return list(map(jnp.add, seen, results[:count])), jax.tree.unflatten(layout, new)

    def _step(self, structure: Any, leaves: list[Any], gradients: list[Any], state: Any, extra: Any) -> Any:
        self._require_state(jax.tree.unflatten(structure, leaves), state)
        steps, state = (
            (state["steps"], state["state"]) if any(map(_may_be_rounded, leaves)) else (None, state)
        )
        gradients = [
            _as_rows(x, leaf) if isinstance(x, IndexedSlices) else x
            for x, leaf in zip(gradients, leaves, strict=True)
        ]

        def stored(leaf: jax.Array, gradient: Any, x: jax.Array) -> jax.Array:
            if isinstance(gradient, RowUpdate):
                return gradient.write(leaf, gradient.fitted(leaf, x, steps))
            return rounded(x, leaf.dtype, steps, jnp.arange(len(x))) if x.ndim else x.astype(leaf.dtype)

        moved, state = self._update(structure, leaves, gradients, state, extra)
        params = jax.tree.unflatten(structure, list(map(stored, leaves, gradients, moved)))
        return params, state if steps is None else {"steps": steps + 1, "state": state}

    @op
    def step(self, params: Any, gradients: Any, state: Any, **extra: Any) -> tuple[Any, Any]:
        """Returns the next parameters and state. Under `jax.jit`, donate both, or the tables are copied.

        Args:
            params: A pytree of arrays.
            gradients: An array or an `IndexedSlices` for each. Duplicates are summed, and negative indices
                are padding.
            state: What `init` or the last step gave.
            extra: Arrays for the transformation's `update`, such as `value=`.

        Raises:
            InvalidArgumentError: If the three do not fit, or the transformation cannot work by rows.
        """
        leaves, structure = _read_params(params)
        try:
            found = structure.flatten_up_to(gradients)
        except (ValueError, TypeError) as error:
            raise InvalidArgumentError(
                f"gradients must have the structure of params, and come after them. JAX says: {error}"
            ) from None
        found = [_read_gradient(*each) for each in zip(_names(params), leaves, found, strict=True)]
        return self._compiled(structure, leaves, found, state, extra)


@op
def lazy(transformation: Any) -> Lazy:
    """Returns an optimiser with `init(params)` and `step(params, gradients, state)`, from an Optax one.

    For a leaf whose gradient is an `IndexedSlices`, each touched row changes as in a dense step in which
    the other rows' gradients and updates are zero. No other row moves or decays. A transformation that needs
    the rest of the table is refused at the first step. Every half-precision array has float32 state, and its
    steps are rounded stochastically.

    Args:
        transformation: An `optax.GradientTransformation`.

    Returns:
        The optimiser. It holds no state itself.

    Raises:
        InvalidArgumentError: If it has no `init` and `update`.

    Examples:
        >>> import jax.numpy as jnp, optax, xlaops
        >>> optimiser, table = xlaops.sparse.lazy(optax.sgd(0.5, momentum=0.9)), jnp.ones(3)
        >>> rows = xlaops.IndexedSlices([1.0, 3.0], [2, 2])
        >>> table, state = optimiser.step(table, rows, optimiser.init(table))
        >>> table.tolist()
        [1.0, 1.0, -1.0]
    """
    if not all(callable(getattr(transformation, name, None)) for name in ("init", "update")):
        raise InvalidArgumentError(
            f"transformation must have init and update, as optax.adam(1e-3) has, but got {transformation!r}."
        )
    return Lazy(transformation)
