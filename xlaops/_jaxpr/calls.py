"""Running a program or one equation, and finding the program that a call stands for."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import jax
from jax import lax
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn, Literal, jaxpr_as_fun

from xlaops._compat.versions import open_jaxpr
from xlaops._jaxpr.walking import inside

PLAIN_CALLS = ("jit", "closed_call", "eval_jaxpr", "remat2", "checkpoint")
CONTROL_FLOW = (*PLAIN_CALLS, "scan", "while", "cond")
CALLS = (*PLAIN_CALLS, "custom_jvp_call", "custom_vjp_call")


def apply(eqn: JaxprEqn, *operands: Any) -> list[Any]:
    """Runs an equation on other operands."""
    with eqn.ctx.manager:
        results = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params))
    return results if eqn.primitive.multiple_results else [results]


def where_written(eqn: JaxprEqn) -> AbstractContextManager[Any]:
    """Gives what is traced inside it the source line and the named scopes of an equation."""
    scope = source_info_util.current_name_stack() + eqn.source_info.name_stack
    return source_info_util.user_context(eqn.source_info.traceback, name_stack=scope)


def evaluate(program: Any, inputs: Sequence[Any], step: Callable[..., Sequence[Any]]) -> list[Any]:
    """Runs a program, with `step(eqn, *operands)` giving the results of each equation."""
    jaxpr = open_jaxpr(program)
    values = dict(zip(jaxpr.constvars, getattr(program, "consts", ()), strict=True))
    values.update(zip(jaxpr.invars, inputs, strict=True))

    def value_of(atom: Any) -> Any:
        return atom.val if isinstance(atom, Literal) else values[atom]

    for eqn in jaxpr.eqns:
        with where_written(eqn):
            values.update(zip(eqn.outvars, step(eqn, *map(value_of, eqn.invars)), strict=True))
    return list(map(value_of, jaxpr.outvars))


def _is_placed(eqn: JaxprEqn) -> bool:
    shardings = (*eqn.params.get("in_shardings", ()), *eqn.params.get("out_shardings", ()))
    return any(isinstance(x, jax.sharding.Sharding) for x in shardings)


def is_plain_call(eqn: JaxprEqn) -> bool:
    """Tells whether an equation is a `jit` whose body can stand in its place."""
    params = eqn.params
    if eqn.primitive.name != "jit" or eqn.effects or open_jaxpr(params["jaxpr"]).constvars:
        return False
    layouts = (*params.get("in_layouts", ()), *params.get("out_layouts", ()))
    return not (_is_placed(eqn) or any(layouts) or params.get("compiler_options_kvs"))


def high_primitive(eqn: JaxprEqn) -> Any:
    """Returns what a custom derivative or a checkpoint is under JAX's announced switches, or else None."""
    return eqn.params.get("_prim") if eqn.primitive.name == "call_hi_primitive" else None


def _can_run_every_branch(eqn: JaxprEqn) -> bool:
    """A branch that is not taken may be for another platform, or may never end."""
    endless = any(x.primitive.name == "while" for x in inside(eqn))
    return not (endless or eqn.effects or eqn.params.get("branches_platforms"))


def body_of(eqn: JaxprEqn) -> Any:
    """Returns a program with the operands and the values of a call, or None. It has no custom derivative."""
    name, params = eqn.primitive.name, eqn.params

    def selected(index: jax.Array, *operands: jax.Array) -> list[jax.Array]:
        results = [jaxpr_as_fun(branch)(*operands) for branch in params["branches"]]
        return [lax.select_n(index, *cases) for cases in zip(*results, strict=True)]

    def expanded(*operands: jax.Array) -> list[jax.Array]:
        primitive = high_primitive(eqn)
        return jax.tree.leaves(primitive.expand(*jax.tree.unflatten(primitive.in_tree, operands)))

    if name in CALLS:
        return None if _is_placed(eqn) else params.get("call_jaxpr", params.get("jaxpr"))
    if name == "cond" and _can_run_every_branch(eqn):
        function: Any = selected
    elif high_primitive(eqn):
        function = expanded
    elif name == "optimization_barrier":
        function = lambda *operands: operands  # noqa: E731
    else:
        return None
    with eqn.ctx.manager:
        return jax.make_jaxpr(function)(*(atom.aval for atom in eqn.invars))
