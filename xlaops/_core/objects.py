"""Looking into Python's functions and objects without running their code."""

import types
from collections.abc import Iterator
from typing import Any


def names_in(code: types.CodeType) -> Iterator[str]:
    """Yields the globals and attributes that a function names, in its inner functions too."""
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from names_in(inner)


def filled_slots(x: object) -> Iterator[tuple[Any, Any]]:
    """Yields the descriptor and the value of each of an object's `__slots__`, or of a closure's cell."""
    members = [
        member for base in type(x).__mro__ if "__slots__" in vars(base) for member in vars(base).values()
    ]
    slots = [member for member in members if type(member) is types.MemberDescriptorType]
    for slot in [vars(types.CellType)["cell_contents"]] if type(x) is types.CellType else slots:
        try:
            yield slot, slot.__get__(x)
        except (AttributeError, ValueError):  # It is empty.
            continue
