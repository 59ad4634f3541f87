"""What a pattern returns: a step of a program, as JAX has it and as we would run it."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from jax.extend.core import JaxprEqn, Primitive, Var

from xlaops._jaxpr.dataflow import Atom


@dataclasses.dataclass(frozen=True)
class JaxOp:
    """One of JAX's primitives with its parameters, as a hashable function."""

    primitive: Primitive
    params: tuple[tuple[str, Any], ...]

    @classmethod
    def of(cls, eqn: JaxprEqn) -> "JaxOp":
        """Describes an equation."""
        return cls(eqn.primitive, tuple(eqn.params.items()))

    def __call__(self, *operands: Any, **changes: Any) -> Any:
        return self.primitive.bind(*operands, **dict(self.params) | changes)


@dataclasses.dataclass(frozen=True)
class Bound:
    """A function with its first arguments. Unlike a `functools.partial`, it equals another of the same."""

    function: Callable[..., Any]
    args: tuple[Any, ...]

    def __call__(self, *arrays: Any) -> Any:
        return self.function(*self.args, *arrays)


class Match(NamedTuple):
    """A step. Its two functions take the `operands`, and return an array, or one for each of the `results`.

    Attributes:
        site: Its shapes and dtypes, which rules read and `explain` shows.
        original: JAX's own. Like `ours`, it must compare by value, or an eager call compiles every time.
        ours: The same function by our methods.
        reason: Why ours is faster.
        racy: Whether JAX's result or gradient can differ from run to run on some device.
        facts: What else the pattern's rules need to know.
        name: What `explain` calls it, if not by the primitive's name.
        operands: The earlier values that it reads, if not the equation's own.
        results: The values that it gives, if not only the equation's: also all those of some later equations.
        holds_arrays: Whether `ours` does, so that no cache may keep it.
    """

    site: Any
    original: Callable[..., Any]
    ours: Callable[..., Any] | None
    reason: str
    racy: bool = False
    facts: Any = None
    name: str = ""
    operands: Sequence[Atom] = ()
    results: Sequence[Var] = ()
    holds_arrays: bool = False

    def __str__(self) -> str:
        return str(self.site)
