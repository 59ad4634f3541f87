"""Flax NNX's objects, which a function may change in place, but only under the trace that made them."""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

import jax

from xlaops._core.errors import InvalidArgumentError
from xlaops._rewrite.tracing import Run
from xlaops._variables.variable import Variable


def _is_node(nnx: Any, x: Any) -> bool:
    return isinstance(x, nnx.Pytree | nnx.Variable)


def _nodes_in(nnx: Any, tree: Any) -> list[Any]:
    return [x for x in jax.tree.leaves(tree, functools.partial(_is_node, nnx)) if _is_node(nnx, x)]


def _with_copies(nnx: Any, run: Run, nodes: list[Any], fn: Any, args: Any, kwargs: Any) -> Any:
    graph, state = nnx.split(nodes)
    before = dict(nnx.to_flat_state(state))
    returned: dict[int, Any] = {}

    def on_copies() -> Any:
        copies = nnx.merge(graph, state, copy=True)
        copy_of = {id(node): copy for node, copy in zip(nodes, copies, strict=True)}

        def copied(tree: Any) -> Any:
            """An argument without nodes is passed itself, since the function may change it in place."""
            if not _nodes_in(nnx, tree):
                return tree
            return jax.tree.map(lambda x: copy_of.get(id(x), x), tree, is_leaf=lambda x: id(x) in copy_of)

        at = dict(nnx.iter_graph(nodes))
        original_of = {id(x): at[path] for path, x in nnx.iter_graph(copies) if _is_node(nnx, x)}
        result = copied(fn)(*map(copied, args), **{key: copied(x) for key, x in kwargs.items()})
        leaves, structure = jax.tree.flatten(
            result, lambda x: id(x) in original_of or isinstance(x, Variable)
        )
        returned.update({i: original_of[id(x)] for i, x in enumerate(leaves) if id(x) in original_of})
        graph_after, after = nnx.split(copies)
        if graph_after != graph:
            raise InvalidArgumentError(
                "The function added, removed or replaced an attribute of a Flax NNX object, but only the "
                "values of Variables can be carried out of it. Make that change before the call, or wrap a "
                "part of the function that does not make it."
            )
        changed = [
            (path, variable)
            for path, variable in nnx.to_flat_state(after)
            if list(map(id, jax.tree.leaves(variable))) != list(map(id, jax.tree.leaves(before[path])))
        ]
        return (
            [None if i in returned else x for i, x in enumerate(leaves)],
            structure,
            nnx.from_flat_state(changed),
        )

    leaves, structure, changed = run(on_copies)
    nnx.update(nodes, changed)
    return jax.tree.unflatten(structure, [returned.get(i, x) for i, x in enumerate(leaves)])


def call_by(run: Run, fn: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Returns `run(lambda: fn(*args, **kwargs))`, with any changes to NNX objects among them carried out."""
    if (nnx := sys.modules.get("flax.nnx")) is None:
        return run(lambda: fn(*args, **kwargs))
    while type(fn) is functools.partial:
        fn, args, kwargs = fn.func, (*fn.args, *args), fn.keywords | kwargs
    if inspect.ismethod(fn) and _is_node(nnx, fn.__self__):
        fn, args = fn.__func__, (fn.__self__, *args)
    try:
        if nodes := _nodes_in(nnx, (fn, args, kwargs)):
            return _with_copies(nnx, run, nodes, fn, args, kwargs)
        return run(lambda: fn(*args, **kwargs))
    except sys.modules["flax.errors"].TraceContextError as error:
        raise InvalidArgumentError(
            "accelerate: the function changes a Flax NNX object that is not among its arguments. Pass the "
            "object in, as in xlaops.accelerate(lambda model, x: model(x))(model, x)."
        ) from error
