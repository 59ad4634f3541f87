"""A Variable as a pytree. Its one leaf is its ref; inside `state.value_and_grad` its handles follow."""

import functools
from typing import Any

import jax

from xlaops._runtime.variables import guards
from xlaops._runtime.variables.cell import Cell, StringCell, Traits
from xlaops._runtime.variables.context import REPLICA

# JAX and Orbax refuse a ref that is returned or saved, and quote its path. So the path tells the way out.
_REF = "<an xlaops.Variable: close over it, and return or save its value() or xlaops.state.read(variables)>"


class _Placeholder:
    """What a Variable holds while JAX passes something other than a ref through its tree structure."""

    def __init__(self, traits: Traits, leaf: object) -> None:
        self.traits, self.leaf = traits, leaf


def _flatten(variable: Any) -> tuple[tuple[Any, ...], Any]:
    cell: Any = variable._cell
    if isinstance(cell, StringCell):
        return (), cell
    if isinstance(cell, _Placeholder):
        return (cell.leaf, *variable._handles), cell.traits
    replica = REPLICA.get()
    return ((cell if replica is None else replica.lend(cell)).ref(), *variable._all_handles()), cell.traits


def _flatten_with_keys(variable: Any) -> tuple[list[tuple[Any, Any]], Any]:
    leaves, traits = _flatten(variable)
    return [(jax.tree_util.GetAttrKey("handle" if i else _REF), x) for i, x in enumerate(leaves)], traits


def _unflatten(cls: type, traits: Any, leaves: Any) -> Any:
    variable: Any = object.__new__(cls)
    if isinstance(traits, StringCell):
        variable._cell = traits
        return variable
    ref, *handles = leaves
    guards.check_leaf(traits.name, ref)
    cell: Any = Cell.around(traits, ref) if isinstance(ref, jax.Ref) else _Placeholder(traits, ref)
    variable._cell, variable._handles = cell, tuple(handles)
    return variable


def register(cls: type) -> None:
    """Makes the Variable class a pytree."""
    jax.tree_util.register_pytree_with_keys(
        cls, _flatten_with_keys, functools.partial(_unflatten, cls), _flatten
    )
