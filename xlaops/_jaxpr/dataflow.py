"""Reading a jaxpr: what computes a value, who reads it, and whether it is a constant."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

from xlaops._compat.versions import open_jaxpr
from xlaops._jaxpr.calls import apply
from xlaops._jaxpr.walking import inside_if_few

Atom = Var | Literal
Ids = Callable[[], Any]  # Computes an array of integers that no argument of the program affects.

_LONGEST_ID_CALL = 1024  # A call of more equations is not searched for constant ids.
_KEEP_ELEMENTS = frozenset({"broadcast_in_dim", "reshape", "copy", "pvary"})
_INDEX_ARITHMETIC = {
    *_KEEP_ELEMENTS,
    *("add", "sub", "mul", "div", "rem", "neg", "sign", "min", "max", "clamp", "cumsum", "reduce_sum"),
    *("eq", "ne", "lt", "le", "gt", "ge", "and", "or", "not", "select_n"),
    *("iota", "concatenate", "pad", "rev", "slice", "split", "squeeze", "stack", "tile", "transpose"),
    *("unstack", "dynamic_slice", "gather", "scatter", "scatter-add", "sort"),
    *("convert_element_type", "device_put", "jit", "stop_gradient"),
}


def _holds_ids(atom: Atom) -> bool:
    """Tells whether a value is a plain array of integers or booleans, on no mesh."""
    aval = atom.aval
    if not isinstance(aval, jax.core.ShapedArray) or not isinstance(aval.dtype, np.dtype):
        return False
    return aval.dtype.kind in "iub" and aval.sharding.mesh.empty and all(type(n) is int for n in aval.shape)


def constant_ids(program: Any, inputs: Sequence[Ids | None]) -> dict[Var, Ids]:
    """Returns the ids among a program's constants, and those that `inputs` gives for its first inputs."""
    jaxpr = open_jaxpr(program)
    known = {var: ids for var, ids in zip(jaxpr.invars, inputs, strict=False) if ids}
    for var, value in zip(jaxpr.constvars, getattr(program, "consts", ()), strict=False):
        if _holds_ids(var) and not isinstance(value, jax.core.Tracer):
            known[var] = functools.partial(lambda x: x, value)
    return known


def _is_index_arithmetic(eqn: JaxprEqn) -> bool:
    def listed(eqn: JaxprEqn) -> bool:
        return (
            eqn.primitive.name in _INDEX_ARITHMETIC and not eqn.effects and all(map(_holds_ids, eqn.outvars))
        )

    return (
        listed(eqn)
        and (inner := inside_if_few(eqn, _LONGEST_ID_CALL)) is not None
        and all(map(listed, inner))
    )


@dataclasses.dataclass(frozen=True)
class _Number:
    """The `Ids` of a literal. Equal numbers compare equal, so that calls which pass them share a rewrite."""

    number: int
    aval: Any
    value: Any = dataclasses.field(compare=False)

    def __call__(self) -> Any:
        return self.value


class Dataflow:
    """The equations of one jaxpr, without those nested in them.

    Args:
        jaxpr: The program.
        known: The inputs that hold constant ids. None is for a program that is not staged, but run step by
            step. No value then counts as constant ids.
    """

    def __init__(self, jaxpr: Jaxpr, known: Mapping[Var, Ids] | None) -> None:
        self.memo: dict[Any, Any] = {}  # For work that several matches in this program can share.
        self.eqns, self.results = jaxpr.eqns, jaxpr.outvars
        self._producers = {var: eqn for eqn in jaxpr.eqns for var in eqn.outvars}
        self._readers: dict[Var, list[JaxprEqn | None]] = collections.defaultdict(list)
        for reader in (*jaxpr.eqns, None):
            for atom in reader.invars if reader else jaxpr.outvars:
                if isinstance(atom, Var):
                    self._readers[atom].append(reader)
        self.is_staged, self._known = known is not None, dict(known or {})
        self._computed: dict[Var, Any] = {}
        self._uniform: dict[Var, Any] = {}
        for eqn in jaxpr.eqns:
            if self.is_staged and all(map(self.ids, eqn.invars)) and _is_index_arithmetic(eqn):
                self._known.update((var, functools.partial(self._compute, var)) for var in eqn.outvars)
            if eqn.primitive.name in _KEEP_ELEMENTS:
                self._uniform[eqn.outvars[0]] = self.uniform(eqn.invars[0])

    def _compute(self, wanted: Var) -> Any:
        """Keeps a stack of its own, since ids can pass through more steps than Python's stack can hold."""
        values, waiting = self._computed, [wanted]
        while waiting:
            var = waiting.pop()
            if var in values:
                continue
            if (eqn := self.producer(var)) is None:
                values[var] = self._known[var]()
            elif missing := [atom for atom in eqn.invars if isinstance(atom, Var) and atom not in values]:
                waiting += [var, *missing]
            else:
                operands = [values[atom] if isinstance(atom, Var) else atom.val for atom in eqn.invars]
                with jax.ensure_compile_time_eval():
                    values.update(zip(eqn.outvars, apply(eqn, *operands), strict=True))
        return values[wanted]

    def producer(self, atom: Atom, *names: str) -> JaxprEqn | None:
        """Returns the equation that computes a value, if its primitive has one of the names given, if any."""
        eqn = self._producers.get(atom) if isinstance(atom, Var) else None
        return eqn if eqn and (not names or eqn.primitive.name in names) else None

    def readers(self, var: Var) -> list[JaxprEqn | None]:
        """Lists an equation for each use of a value, in order. None stands for the program's results."""
        return self._readers[var]

    def ids(self, atom: Atom) -> Ids | None:
        """Returns what computes a value, if it holds constant ids."""
        if isinstance(atom, Var):
            return self._known.get(atom)
        if not (self.is_staged and _holds_ids(atom)):
            return None
        return (lambda: atom.val) if atom.aval.shape else _Number(int(atom.val), atom.aval, atom.val)

    def uniform(self, atom: Atom) -> Any:
        """Returns the one number that fills an array, or None."""
        if isinstance(atom, Literal):
            return atom.val if np.ndim(atom.val) == 0 else None
        return self._uniform.get(atom)


@dataclasses.dataclass(frozen=True)
class Term:
    """A value with what computes it, for `match` statements: `case Term("neg", (x,))`."""

    __match_args__ = ("name", "operands")
    flow: Dataflow
    atom: Atom

    @property
    def name(self) -> str:
        """The name of the primitive, or nothing for an input or a literal."""
        eqn = self.flow.producer(self.atom)
        return eqn.primitive.name if eqn else ""

    @property
    def operands(self) -> tuple["Term", ...]:
        """What the primitive takes."""
        eqn = self.flow.producer(self.atom)
        return tuple(Term(self.flow, atom) for atom in eqn.invars) if eqn else ()

    @property
    def number(self) -> Any:
        """The one number that fills it, or None."""
        return self.flow.uniform(self.atom)
