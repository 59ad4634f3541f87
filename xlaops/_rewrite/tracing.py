"""Tracing a call as it stands, and running an edited program in its place."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.extend.core import jaxpr_as_fun

from xlaops._variables.variable import Variable

T = TypeVar("T")
Run = Callable[[Callable[[], Any]], Any]  # Traces a call, and returns its result.


def flattened(result: Any) -> tuple[list[Any], Any]:
    """Flattens what a call returns. A Variable is a leaf, so that the same one is given back."""
    return jax.tree.flatten(result, is_leaf=lambda x: isinstance(x, Variable))


def _as_array(x: Any) -> Any:
    """Running a jaxpr gives its constants as Python's or NumPy's values, where the call had JAX's arrays."""
    if isinstance(x, jax.Array) or not isinstance(aval := jax.typeof(x), jax.core.ShapedArray):
        return x
    return x if aval.dtype == jax.dtypes.float0 else jnp.asarray(x)


def traced(call: Callable[..., T], *arrays: jax.Array) -> tuple[Any, Callable[[Sequence[Any]], T]]:
    """Returns the closed jaxpr of `call(*arrays)`, and what turns its results into those of the call.

    The call closes over its other arguments, so none needs to be an array, and what it does not compute is
    returned as it is.
    """
    returned: list[Any] = []

    def computed(*arrays: jax.Array) -> list[jax.Array]:
        leaves, structure = flattened(call(*arrays))
        tracers = {i: x for i, x in enumerate(leaves) if isinstance(x, jax.core.Tracer)}
        returned.extend(
            [structure, [None if i in tracers else x for i, x in enumerate(leaves)], list(tracers)]
        )
        return list(tracers.values())

    def rebuild(results: Sequence[Any]) -> T:
        structure, leaves, places = returned
        found = dict(zip(places, map(_as_array, results), strict=True))
        return jax.tree.unflatten(structure, [found.get(i, x) for i, x in enumerate(leaves)])

    return jax.make_jaxpr(computed)(*arrays), rebuild


def run_edited(call: Callable[[], T], edit: Callable[[Any], Any]) -> T:
    """Returns `call()`, computed by the closed jaxpr that `edit` makes of its own."""
    program, rebuild = traced(call)
    return rebuild(jaxpr_as_fun(edit(program))())
