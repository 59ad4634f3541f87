"""Putting back the Variables that a compiled function writes."""

from collections.abc import Iterable
from typing import Any, Self

import jax

from xlaops._runtime.variables import access
from xlaops._runtime.variables.buffers import whole
from xlaops._runtime.variables.cell import cell_of


class Snapshot:
    """The values of the refs among `leaves`, a Variable's or JAX's own. A `with` block restores them."""

    def __init__(self, leaves: Iterable[Any]) -> None:
        self._refs = [(cell_of(x), x) for x in leaves if isinstance(x, jax.Ref)]
        self._values = self.present()

    def present(self) -> list[jax.Array]:
        """Returns the values that they have now."""
        return [cell.read(whole, None) if cell else ref[...] for cell, ref in self._refs]

    def wait(self) -> None:
        """Waits for the writes that are under way."""
        jax.block_until_ready([cell.array() if cell else ref[...] for cell, ref in self._refs])

    def restore(self, *_: object) -> None:
        """Gives them the values that they had."""
        for (cell, ref), value in zip(self._refs, self._values, strict=True):
            if cell:
                access.assign(cell, "update", value, "value")
            else:
                ref[...] = value
        self.wait()

    def __enter__(self) -> Self:
        return self

    __exit__ = restore
