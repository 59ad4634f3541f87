"""Going through the equations of a program, at any depth."""

import itertools
from collections.abc import Iterator
from typing import Any

from jax.extend.core import JaxprEqn, jaxprs_in_params

from xlaops._compat.versions import open_jaxpr


def equations(program: Any) -> Iterator[JaxprEqn]:
    """Yields each equation, followed by those inside it."""
    for eqn in open_jaxpr(program).eqns:
        yield eqn
        yield from inside(eqn)


def inside(eqn: JaxprEqn) -> Iterator[JaxprEqn]:
    """Yields the equations in the programs of a call, a loop or the like."""
    return itertools.chain.from_iterable(map(equations, jaxprs_in_params(eqn.params)))


def inside_if_few(eqn: JaxprEqn, most: int) -> list[JaxprEqn] | None:
    """Lists them, unless there are over `most`. Calls share bodies, so there can be exponentially many."""
    found = list(itertools.islice(inside(eqn), most + 1))
    return found if len(found) <= most else None


def written_refs(program: Any) -> set[Any]:
    """Returns the inputs and constants that it writes to. JAX exports no classes for these effects."""
    return {e.input for e in program.effects if type(e).__name__ in ("WriteEffect", "AccumEffect")}
