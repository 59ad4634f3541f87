"""A key that two programs share only if they compute the same values."""

import hashlib
from collections.abc import Hashable
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal

from xlaops._compat.versions import open_jaxpr
from xlaops._jaxpr.calls import CALLS, body_of, high_primitive

_CUSTOM_DERIVATIVES = [name for name in CALLS if name.startswith("custom")]


class _Same:
    """Stands for an object by its identity, and keeps it alive so that no other can take that over."""

    def __init__(self, value: object) -> None:
        self._value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other._value is self._value

    def __hash__(self) -> int:
        return id(self._value)


class _Keys:
    def __init__(self) -> None:
        self._numbers: dict[_Same, int] = {}  # Calls share their programs, so each is read once.
        self.programs: list[Hashable] = []

    def of(self, value: Any) -> Any:
        if isinstance(value, Jaxpr | ClosedJaxpr):
            if (same := _Same(value)) not in self._numbers:
                self.programs.append(self._of_program(value))
                self._numbers[same] = len(self.programs)
            return Jaxpr, self._numbers[same]
        if isinstance(value, tuple | list):
            return type(value), *map(self.of, value)
        if isinstance(value, int | float | complex | np.generic | np.ndarray):
            x = np.asarray(value)  # By its bits: 1 is not True, 0.0 is not -0.0, and NaN equals itself.
            return type(value), x.dtype, x.shape, hashlib.blake2b(x.tobytes()).digest()
        try:
            hash(value)
        except TypeError:
            return _Same(value)
        return type(value), value

    def _of_params(self, eqn: JaxprEqn) -> Hashable:
        """The rules of a custom derivative are new objects in each trace, and do not affect a value."""
        if eqn.primitive.name == "custom_lin":  # The tangent of a `custom_vjp`, which has no value.
            return ()
        if (eqn.primitive.name in _CUSTOM_DERIVATIVES or high_primitive(eqn)) and (body := body_of(eqn)):
            return self.of(body)
        return self.of(sorted(eqn.params.items()))

    def _of_program(self, program: Any) -> Hashable:
        jaxpr = open_jaxpr(program)
        given = (*jaxpr.constvars, *jaxpr.invars)
        numbers = {x: i for i, x in enumerate((*given, *(x for eqn in jaxpr.eqns for x in eqn.outvars)))}

        def named(atoms: Any) -> Hashable:
            return tuple((x.aval, self.of(x.val)) if isinstance(x, Literal) else numbers[x] for x in atoms)

        eqns = [(x.primitive, named(x.invars), self._of_params(x), x.ctx) for x in jaxpr.eqns]
        consts = [
            _Same(x) if isinstance(x, jax.Array) else self.of(x) for x in getattr(program, "consts", ())
        ]
        return *(x.aval for x in numbers), *consts, *eqns, named(jaxpr.outvars)


def content_of(program: Any) -> Hashable:
    """Returns the key of a program. It says nothing of derivatives."""
    keys = _Keys()
    keys.of(program)
    return tuple(keys.programs)
