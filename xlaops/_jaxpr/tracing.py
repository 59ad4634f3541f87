"""Tracing a function into a program."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.extend.core import jaxpr_as_fun

from xlaops._compat.versions import open_jaxpr
from xlaops._core.arrays import is_our_variable, is_traced
from xlaops._core.trees import Static, split

T = TypeVar("T")
Run = Callable[[Callable[[], Any]], Any]  # Traces a call, and returns its result.


def _as_array(x: Any) -> Any:
    """Running a jaxpr gives its constants as Python's or NumPy's values, where the call had JAX's arrays."""
    if isinstance(x, jax.Array) or not isinstance(aval := jax.typeof(x), jax.core.ShapedArray):
        return x
    return x if aval.dtype == jax.dtypes.float0 else jnp.asarray(x)


def traced(call: Callable[..., T], *arrays: jax.Array) -> tuple[Any, Callable[[Sequence[Any]], T]]:
    """Returns the closed jaxpr of `call(*arrays)`, and what turns its results into those of the call.

    What the call returns but does not compute, such as a string or a Variable, is given back as it is.
    """
    rests: list[Static] = []

    def computed(*arrays: jax.Array) -> list[jax.Array]:
        rest, tracers = split(call(*arrays), is_traced, is_our_variable)
        rests.append(rest)
        return tracers

    return jax.make_jaxpr(computed)(*arrays), lambda results: rests[0].join(map(_as_array, results))


def run_edited(call: Callable[[], T], edit: Callable[[Any], Any]) -> T:
    """Returns `call()`, computed by the closed jaxpr that `edit` makes of its own."""
    program, rebuild = traced(call)
    return rebuild(jaxpr_as_fun(edit(program))())


def without_constants(function: Callable[..., Any], avals: Sequence[Any]) -> tuple[Any, list[Any], Any]:
    """Traces a function. Returns a jaxpr that takes its constants last, those constants, and its results."""
    closed, results = jax.make_jaxpr(function, return_shape=True)(*avals)
    jaxpr, consts = open_jaxpr(closed), list(closed.consts)

    def explicit(*operands: Any) -> list[jax.Array]:
        return jax.core.eval_jaxpr(jaxpr, operands[len(avals) :], *operands[: len(avals)])

    return jax.make_jaxpr(explicit)(*avals, *map(jax.typeof, consts)) if consts else closed, consts, results
