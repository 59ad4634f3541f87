"""The programs nested in JAX's control flow and custom derivatives, and which operands they read."""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend import linear_util
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, jaxpr_as_fun

from xlaops._compat.versions import scan_operands
from xlaops._jaxpr.calls import PLAIN_CALLS
from xlaops._jaxpr.dataflow import Atom
from xlaops._jaxpr.tracing import run_edited

# `edit(program, operands)` returns the new program. `operands` are the outer values that its first inputs get
# every time that it runs, such as a loop's constants but not its carry, so ids can be followed inside.
Edit = Callable[[Any, Sequence[Atom]], Any]
Params = dict[str, Any]


def _call(eqn: JaxprEqn, edit: Edit) -> Params:
    return {key: edit(eqn.params[key], eqn.invars) for key in ("jaxpr", "call_jaxpr") if key in eqn.params}


def _scan(eqn: JaxprEqn, edit: Edit) -> Params:
    return {"jaxpr": edit(eqn.params["jaxpr"], scan_operands(eqn, eqn.invars)[0])}


def _while(eqn: JaxprEqn, edit: Edit) -> Params:
    params, middle = eqn.params, eqn.params["cond_nconsts"]
    return {
        "cond_jaxpr": edit(params["cond_jaxpr"], eqn.invars[:middle]),
        "body_jaxpr": edit(params["body_jaxpr"], eqn.invars[middle : middle + params["body_nconsts"]]),
    }


def _cond(eqn: JaxprEqn, edit: Edit) -> Params:
    return {"branches": tuple(edit(branch, eqn.invars[1:]) for branch in eqn.params["branches"])}


def _shard_map(eqn: JaxprEqn, edit: Edit) -> Params:
    """Edits inside a `shard_map` of its own, since only there can arrays of such types be traced."""
    params = eqn.params
    found: Params = {}
    axes = params.get("newly_manual_axes") or params.get("manual_axes") or frozenset()
    settings = {"mesh": params["mesh"], "axis_names": axes, "check_vma": params["check_vma"]}
    inside = jax.shard_map(
        lambda: found.update(jaxpr=edit(params["jaxpr"], ())), in_specs=(), out_specs=None, **settings
    )
    with eqn.ctx.manager:
        jax.eval_shape(inside)
    return found


def _solve(eqn: JaxprEqn, edit: Edit) -> Params:
    programs, lengths = eqn.params["jaxprs"], eqn.params["const_lengths"]
    fixed = [eqn.invars[sum(lengths[:i]) : sum(lengths[: i + 1])] for i in range(len(lengths))]
    return {"jaxprs": type(programs)(*(x and edit(x, y) for x, y in zip(programs, fixed, strict=True)))}


def _wrapped(rule: Any, around: Callable[[Callable[[], Any]], Any]) -> Any:
    return linear_util.wrap_init(
        lambda *args: around(lambda: rule.call_wrapped(*args)), debug_info=rule.debug_info
    )


def _edited_call(edit: Edit, call: Callable[[], Any]) -> Any:
    return run_edited(call, lambda program: edit(program, ()))


def _custom_derivative(eqn: JaxprEqn, edit: Edit) -> Params:
    """JAX traces the rules only if it differentiates, and they are edited only then."""

    def edited_rule(trace: Callable[[], Any]) -> Any:
        program, *rest = trace()
        return edit(program, ()), *rest

    edited_call = functools.partial(_edited_call, edit)
    arounds: dict[str, Any] = {
        "jvp_jaxpr_fun": edited_rule,
        "fwd_jaxpr_thunk": edited_rule,
        "bwd": edited_call,
    }
    rules = {
        key: x for key, x in eqn.params.items() if key in arounds and isinstance(x, linear_util.WrappedFun)
    }
    return _call(eqn, edit) | {key: _wrapped(rule, arounds[key]) for key, rule in rules.items()}


def _retraced(traced: Any, edit: Edit, operands: Sequence[Atom]) -> Any:
    """Edits what `jax.jit(f).trace` returns."""
    program = edit(traced.jaxpr, operands if len(operands) == len(traced.jaxpr.in_avals) else ())
    if program is traced.jaxpr:
        return traced

    def call(*args: Any) -> Any:
        return jax.tree.unflatten(traced.out_tree, jaxpr_as_fun(program)(*jax.tree.leaves(args)))

    call.__name__ = traced.fun_name
    return jax.jit(call).trace(*jax.tree.unflatten(traced.in_tree, traced.jaxpr.in_avals)[0])


# Under `jax_remat3`, `jax_custom_jvp3` and `jax_custom_vjp3`: each kind of object, and its rules.
_HIGH_LEVEL = {"RematTraced": (), "CustomJVPTraced": ("jvp_rule",), "CustomVJPTraced": ("fwd", "bwd")}


def _high_level(eqn: JaxprEqn, edit: Edit) -> Params:
    """Edits a copy of the one object that holds the program and the rules."""
    old = eqn.params["_prim"]
    if type(old).__name__ not in _HIGH_LEVEL:
        return {}

    def edited(rule: Any) -> Any:
        return functools.wraps(rule)(lambda *args: _edited_call(edit, lambda: rule(*args)))

    changes = {key: edited(x) for key, x in old.params.items() if key in _HIGH_LEVEL[type(old).__name__]}
    if "jaxpr" in old.params:
        changes["jaxpr"] = edit(old.params["jaxpr"], eqn.invars)
    if "traced" in old.params:
        with eqn.ctx.manager:
            changes["traced"] = _retraced(old.params["traced"], edit, eqn.invars)
    new = copy.copy(old)
    vars(new).update(changes, params=old.params | changes)
    return {"_prim": new}


# For each primitive: what edits it, and the parameters without which it is not the one that we know.
_NESTING: dict[str, tuple[Callable[[JaxprEqn, Edit], Params], tuple[str, ...]]] = {
    **dict.fromkeys(PLAIN_CALLS, (_call, ())),
    **dict.fromkeys(("custom_jvp_call", "custom_vjp_call"), (_custom_derivative, ())),
    "scan": (_scan, ("jaxpr",)),
    "while": (_while, ("cond_jaxpr", "body_jaxpr", "cond_nconsts", "body_nconsts")),
    "cond": (_cond, ("branches",)),
    "shard_map": (_shard_map, ("jaxpr", "mesh", "check_vma")),
    "custom_linear_solve": (_solve, ("jaxprs", "const_lengths")),
    "call_hi_primitive": (_high_level, ("_prim",)),
}
# JAX compiles the programs of these. Outside `jit`, it runs those of the others step by step.
COMPILED = ("jit", "scan", "while", "cond", "shard_map", "custom_linear_solve")


def edited_inside(eqn: JaxprEqn, edit: Edit) -> JaxprEqn | None:
    """Returns the equation with its programs edited, or None if that changes nothing."""
    visit, required = _NESTING.get(eqn.primitive.name, (None, ()))
    if visit is None or not all(key in eqn.params for key in required):
        return None
    changes = {key: value for key, value in visit(eqn, edit).items() if value != eqn.params[key]}
    return eqn.replace(params=eqn.params | changes) if changes else None


def with_programs(edit: Callable[[Any], Any], eqn: JaxprEqn) -> JaxprEqn:
    """As `edited_inside` for any primitive, but blind to operands and to the rules of custom derivatives."""

    def edited(item: Any) -> Any:
        if type(item) is tuple:
            return tuple(map(edited, item))
        return edit(item) if isinstance(item, Jaxpr | ClosedJaxpr) else item

    return eqn.replace(params={key: edited(item) for key, item in eqn.params.items()})
