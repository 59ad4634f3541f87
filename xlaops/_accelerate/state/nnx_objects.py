"""Flax NNX's objects, which a function may change in place, but only under the trace that made them."""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

import jax

from xlaops._core.arrays import is_our_variable
from xlaops._core.errors import InvalidArgumentError
from xlaops._core.trees import split
from xlaops._jaxpr.tracing import Run


def _is_node(nnx: Any, x: Any) -> bool:
    return isinstance(x, nnx.Pytree | nnx.Variable)


def _nodes_in(nnx: Any, tree: Any) -> list[Any]:
    return [x for x in jax.tree.leaves(tree, functools.partial(_is_node, nnx)) if _is_node(nnx, x)]


def _with_copies(nnx: Any, run: Run, nodes: list[Any], fn: Any, args: Any, kwargs: Any) -> Any:
    graph, state = nnx.split(nodes)
    before = dict(nnx.to_flat_state(state))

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
        rest, others = split(
            result, lambda x: id(x) not in original_of, lambda x: id(x) in original_of or is_our_variable(x)
        )
        rest.leaves = [original_of.get(id(x), x) for x in rest.leaves]  # A copy comes back as its original.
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
        return rest, others, nnx.from_flat_state(changed)

    rest, others, changed = run(on_copies)
    nnx.update(nodes, changed)
    return rest.join(others)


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
