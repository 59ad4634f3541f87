"""Saying why an equation cannot be replaced."""

from collections.abc import Collection

from jax.extend.core import JaxprEqn

from xlaops._core.limits import is_empty, is_static


def first_reason(*checks: tuple[object, str]) -> str:
    """Returns the words of the first check that holds, or none."""
    return next((words for holds, words in checks if holds), "")


def obstacle(eqn: JaxprEqn, known_params: Collection[str]) -> str:
    """Says why no equation like this can be rewritten, if that is so."""
    shapes = [atom.aval.shape for atom in (*eqn.invars, *eqn.outvars)]
    strange = sorted(set(eqn.params).difference(known_params))
    types = [atom.aval.manual_axis_type for atom in eqn.invars]
    return first_reason(
        (strange, f"it has parameters that xlaops does not know: {', '.join(strange)}"),
        (not all(is_static(*shape) for shape in shapes), "a size is symbolic"),
        (any(map(is_empty, shapes)), "an array is empty"),
        (any(x.unreduced or x.reduced for x in types), "an array is unreduced"),
    )
