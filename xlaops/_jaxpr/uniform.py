"""Finding the arrays of a program that hold one known number."""

import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
from jax.extend.core import JaxprEqn, Literal, Var

_KEEP_ELEMENTS = {
    *("broadcast_in_dim", "reshape", "squeeze", "transpose", "slice", "copy", "pvary", "stage", "name"),
    *("stop_gradient", "reduce_max", "reduce_min", "reduce_and", "reduce_or"),
}
_KEEP_ZERO = {
    *("neg", "abs", "square", "sqrt", "sign", "tanh", "conj", "real", "imag", "complex"),
    *("add", "add_any", "sub", "min", "max", "or", "reduce_sum", "convert_element_type"),
}
_TESTS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    "is_finite": np.isfinite,
}


def _number(eqn: JaxprEqn, operands: list[Any]) -> Any:
    name = eqn.primitive.name
    if name in _KEEP_ELEMENTS:
        return operands[0]
    if name in ("mul", "dot_general", "and"):
        return 0 if 0 in operands else None
    if name == "div" or (name == "integer_pow" and eqn.params["y"] > 0):
        return 0 if operands[0] == 0 else None
    if name == "select_n":
        which, *cases = operands
        return cases[int(which)] if which is not None else cases[0] if len(set(cases)) == 1 else None
    if name in _TESTS and all(isinstance(x, bool | int | float) for x in operands):
        return bool(_TESTS[name](*operands))
    if name == "not" and isinstance(operands[0], bool):
        return not operands[0]
    return 0 if name in _KEEP_ZERO and all(x == 0 for x in operands) else None


def number_of(atom: Any, numbers: Mapping[Var, Any]) -> Any:
    """Returns the number that fills a literal or one of `numbers`, or None."""
    if isinstance(atom, Literal):
        return np.asarray(atom.val).item() if not atom.aval.shape else None
    return numbers.get(atom)


def uniform_numbers(eqns: Iterable[JaxprEqn], known: Mapping[Var, Any]) -> dict[Var, Any]:
    """Adds to `known` the results that follow from it and from literals. Zero times anything is zero."""
    numbers = dict(known)
    for eqn in eqns:
        if (number := _number(eqn, [number_of(atom, numbers) for atom in eqn.invars])) is not None:
            numbers.setdefault(eqn.outvars[0], number)
    return numbers
