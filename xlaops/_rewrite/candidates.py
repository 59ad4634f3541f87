"""A step of a JAX program that we could run, and the choice of whether to."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import JaxprEqn, Primitive, primitives

from xlaops._choice import needs
from xlaops._choice.choice import LOG, Choice
from xlaops._choice.method import Method, Need, Rule, plain
from xlaops._choice.platforms import REACHING
from xlaops._core.limits import is_empty, is_static
from xlaops._core.ops import KERNEL_PREFIX, OP_SCOPE
from xlaops._core.settings import is_op_determinism_enabled
from xlaops._rewrite.alarms import checked_as
from xlaops._rewrite.editing import Patch, calling
from xlaops._rewrite.graph import Atom


@dataclasses.dataclass(frozen=True)
class Step:
    """One of JAX's primitives with its parameters, as a hashable function."""

    primitive: Primitive
    params: tuple[tuple[str, Any], ...]

    @classmethod
    def of(cls, eqn: JaxprEqn) -> "Step":
        """Describes an equation."""
        return cls(eqn.primitive, tuple(eqn.params.items()))

    def __call__(self, *operands: Any, **changes: Any) -> Any:
        return self.primitive.bind(*operands, **dict(self.params) | changes)


@dataclasses.dataclass(frozen=True)
class Candidate:
    """A step, as JAX has it and as we would run it.

    Attributes:
        name: What `explain` calls it.
        shapes: What `explain` shows of it.
        original: JAX's own.
        ours: The same function by our methods, if there is one.
        gains: Whether ours is the faster on a CPU.
        reason: Why it is, or is not.
        racy: Whether JAX's result or gradient can differ from run to run on some device.
    """

    name: str
    shapes: str
    original: Callable[..., Any]
    ours: Callable[..., Any] | None
    gains: bool
    reason: str
    racy: bool = False

    def __str__(self) -> str:
        return self.shapes


class Match(NamedTuple):
    """A candidate, and the values of the program that it takes."""

    candidate: Candidate
    operands: Sequence[Atom]
    holds_arrays: bool = False  # If so, no cache may keep it.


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


def shown(*atoms: Atom) -> str:
    """Describes some values."""
    return " ".join(atom.aval.str_short() for atom in atoms)


def refused(eqn: JaxprEqn, reason: str) -> Match:
    """Returns the match of an equation that cannot be rewritten."""
    name = eqn.primitive.name.replace("-", "_")
    return Match(Candidate(name, shown(*eqn.invars), Step.of(eqn), None, False, reason), eqn.invars)


def _typed(function: Callable[..., Any], aval: Any, *arrays: jax.Array) -> jax.Array:
    """Gives the result the type that the rest of the program expects."""
    mesh = aval.sharding.mesh
    if mesh.explicit_axes:
        with jax.sharding.use_abstract_mesh(mesh):
            result = jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=aval.sharding)(
                *arrays
            )
    else:
        result = function(*arrays)
    if jax.typeof(result).weak_type == aval.weak_type:
        return result
    convert = primitives.convert_element_type_p.bind
    return convert(result, new_dtype=aval.dtype, weak_type=aval.weak_type, sharding=None)


def _left_alone(candidate: Candidate, aval: Any, *arrays: jax.Array) -> jax.Array:
    """Runs JAX's own step."""
    return candidate.original(*arrays)


def _rewritten(candidate: Candidate, aval: Any, *arrays: jax.Array) -> jax.Array:
    """Runs it by our methods."""
    assert candidate.ours is not None
    return checked_as(candidate.original, functools.partial(_typed, candidate.ours, aval), *arrays)


def _only_for_order(candidate: Candidate, *args: Any) -> jax.Array:
    """Runs JAX's own step, unless determinism is on and that is not reproducible."""
    return (_rewritten if candidate.racy and is_op_determinism_enabled() else _left_alone)(candidate, *args)


_NOT_REPRODUCIBLE = "determinism is on, and JAX's is not reproducible"
_REPRODUCIBLE = Need(
    f"a reproducible step, or {needs.ANY_ORDER.text}",
    lambda s, platform: not s.racy or needs.ANY_ORDER.holds(s, platform),
    of_jaxlib=True,
)
_UNTIMED = "ours is not known to be faster on this platform"
_ACCELERATE = Choice(
    "accelerate",
    "A pool, scatter or gather of JAX's own, inside `accelerate`",
    lambda candidate, *_: candidate,
    Method(
        "left_alone",
        _left_alone,
        (_REPRODUCIBLE,),
        cpu=Rule("ours would be no faster", lambda s, _: not s.gains, lambda s: s.reason),
        everywhere=Rule(_UNTIMED, lambda s, _: True, lambda s: _UNTIMED if s.ours else s.reason),
    ),
    Method(
        "rewritten",
        _rewritten,
        (Need("a step that xlaops can run", lambda s, _: s.ours is not None),),
        cpu=Rule(
            f"ours is faster; or {_NOT_REPRODUCIBLE}",
            lambda s, _: s.gains or s.racy,
            lambda s: s.reason if s.gains else _NOT_REPRODUCIBLE,
        ),
        everywhere=Rule(_NOT_REPRODUCIBLE, lambda s, _: s.racy),
    ),
    plain(_only_for_order),
)


def _compile(candidate: Candidate, aval: Any) -> Callable[..., jax.Array]:
    def run(*arrays: jax.Array) -> jax.Array:
        with jax.named_scope(OP_SCOPE + candidate.name):
            return _ACCELERATE(candidate, aval, *arrays)

    run.__name__ = run.__qualname__ = KERNEL_PREFIX + candidate.name
    return jax.jit(run)


_compiled = functools.lru_cache(maxsize=256)(_compile)


def patch_for(match: Match, eqn: JaxprEqn) -> Patch | None:
    """Returns what replaces the last equation of a match, unless every platform would leave it alone."""
    methods = {_ACCELERATE.decide(match.candidate, platform).method.name for platform in REACHING.value}
    if methods == {"left_alone"} and LOG.value is None:
        return None
    jitted = (_compile if match.holds_arrays else _compiled)(match.candidate, eqn.outvars[0].aval)
    return calling(jitted, match.operands, eqn)
