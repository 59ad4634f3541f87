"""A pattern: what it finds in a program, and the choice on each platform of whether to replace that."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from jax.extend.core import Jaxpr, JaxprEqn, Var, primitives

from xlaops._accelerate.alarms import checked_as
from xlaops._accelerate.match import JaxOp, Match
from xlaops._choice import needs
from xlaops._choice.choice import Choice, platform_in_view
from xlaops._choice.method import Method, Need, Rule, plain
from xlaops._choice.platforms import REACHING
from xlaops._choice.thresholds import PLATFORMS, THRESHOLDS
from xlaops._core.ops import KERNEL_PREFIX, LOG, OP_SCOPE
from xlaops._core.settings import is_op_determinism_enabled
from xlaops._jaxpr.dataflow import Dataflow, Ids
from xlaops._jaxpr.editing import Patch, calling

SHARDED = Rule("an array is sharded", lambda m, _: m.site.sharded)
SMALL = Rule("under {elements_to_rewrite} elements", lambda m, t: m.site.elements < t.elements_to_rewrite)
_UNTIMED = Rule("ours is not known to be faster on this platform", lambda *_: True)
_NOT_REPRODUCIBLE = "determinism is on, and JAX's is not reproducible"
_REPRODUCIBLE = Need(
    f"a reproducible step, or {needs.ANY_ORDER.text}",
    lambda m, platform: not m.racy or needs.ANY_ORDER.holds(m, platform),
    of_jaxlib=True,
)
_REPLACEABLE = Need("a step that xlaops can run", lambda m, _: m.ours is not None)


def _as_typed(x: jax.Array, aval: Any) -> jax.Array:
    if jax.typeof(x).weak_type == aval.weak_type:
        return x
    return primitives.convert_element_type_p.bind(
        x, new_dtype=aval.dtype, weak_type=aval.weak_type, sharding=None
    )


def _typed(function: Any, avals: Sequence[Any], *arrays: jax.Array) -> list[jax.Array]:
    """Gives the results the types that the rest of the program expects."""

    def listed(*arrays: jax.Array) -> list[jax.Array]:
        return jax.tree.leaves(function(*arrays))

    if not (mesh := avals[0].sharding.mesh).explicit_axes:
        return list(map(_as_typed, listed(*arrays), avals))
    with jax.sharding.use_abstract_mesh(mesh):
        split = [aval.sharding for aval in avals]
        results = jax.sharding.auto_axes(listed, axes=mesh.explicit_axes, out_sharding=split)(*arrays)
    return list(map(_as_typed, results, avals))


def _left_alone(match: Match, avals: Any, *arrays: jax.Array) -> list[jax.Array]:
    """Runs JAX's own step."""
    return jax.tree.leaves(match.original(*arrays))


def _rewritten(match: Match, avals: Any, *arrays: jax.Array) -> list[jax.Array]:
    """Runs it by our methods."""
    return checked_as(match.original, functools.partial(_typed, match.ours, avals), *arrays)


def _only_for_order(match: Match, *args: Any) -> list[jax.Array]:
    """Runs JAX's own step, unless determinism is on and that is not reproducible."""
    return (_rewritten if match.racy and is_op_determinism_enabled() else _left_alone)(match, *args)


def _rules(platform: str, objections: Sequence[Rule]) -> tuple[Rule, Rule]:
    """Returns a platform's rules for leaving a step alone, and for rewriting it."""

    def objection(m: Match) -> str:
        holding = (rule.worded(platform) for rule in objections if rule.holds(m, THRESHOLDS[platform]))
        return next(holding, "") if m.ours else m.reason

    return (
        Rule("; or ".join(rule.text for rule in objections), lambda m, _: bool(objection(m)), objection),
        Rule(
            f"the rest; or {_NOT_REPRODUCIBLE}",
            lambda m, _: m.racy or not objection(m),
            lambda m: _NOT_REPRODUCIBLE if objection(m) else m.reason,
        ),
    )


def _compile(choice: Choice, match: Match, avals: Any) -> Callable[..., Any]:
    def run(*arrays: jax.Array) -> list[jax.Array]:
        with jax.named_scope(OP_SCOPE + match.name):
            return choice(match, avals, *arrays)

    run.__name__ = run.__qualname__ = KERNEL_PREFIX + match.name
    return jax.jit(run)


_compiled = functools.lru_cache(maxsize=256)(_compile)


class Pattern:
    """One kind of step that `accelerate` can replace. It is the choice `accelerate.<name>`.

    Args:
        name: What users call it.
        purpose: What it finds, for the manual.
        find: Reads an equation. It returns a `Match`, or why the step cannot be replaced, or None if the
            equation is not of this pattern.
        spans: The primitives that a match follows from one equation to the next. A short `jit` that holds
            one, such as `jnp.take`, is opened first.
        prepare: Each `(jaxpr, is_rewritten)` returns an equal program that suits our steps better, before
            any is matched. `is_rewritten(eqn)` answers for the present platform.
        objections: For "cpu", "gpu" or "tpu", rules on a match that each say where ours would not pay. A
            platform that is not named has not been timed, and keeps JAX's step.
    """

    def __init__(
        self,
        name: str,
        purpose: str,
        find: Callable[[Dataflow, JaxprEqn], Match | str | None],
        spans: Sequence[str] = (),
        prepare: Sequence[Callable[[Jaxpr, Callable[[JaxprEqn], bool]], Jaxpr]] = (),
        **objections: Sequence[Rule],
    ) -> None:
        self.find, self.spans, self._prepare = find, spans, prepare
        leave, rewrite = zip(
            *(_rules(key, objections.get(key, [_UNTIMED])) for key in PLATFORMS), strict=True
        )
        self._choice = Choice(
            f"accelerate.{name}",
            purpose,
            lambda match, *_: match,
            Method("left_alone", _left_alone, (_REPRODUCIBLE,), *leave),
            Method("rewritten", _rewritten, (_REPLACEABLE,), *rewrite),
            plain(_only_for_order),
        )

    def prepared(self, jaxpr: Jaxpr, known: Mapping[Var, Ids]) -> Jaxpr:
        """Returns the program in which to look for matches. `known` has its inputs that are constant ids."""
        platform = platform_in_view()
        flow = functools.cache(lambda: Dataflow(jaxpr, known))

        def is_rewritten(eqn: JaxprEqn) -> bool:
            found = self.find(flow(), eqn)
            return (
                isinstance(found, Match) and self._choice.decide(found, platform).method.name == "rewritten"
            )

        return functools.reduce(lambda x, prepare: prepare(x, is_rewritten), self._prepare, jaxpr)

    def patch(self, found: Match | str, eqn: JaxprEqn, is_final: bool) -> Patch | None:
        """Returns what replaces the step that `find` gave, unless every platform would leave it alone.

        `explain` needs a call even then. It gets none unless this `is_final`, or later patterns would miss
        the step.
        """
        if isinstance(found, str):
            found = Match(" ".join(x.aval.str_short() for x in eqn.invars), JaxOp.of(eqn), None, found)
        operands, results = found.operands or eqn.invars, found.results or eqn.outvars
        # Without the values of this program, equal steps are equal matches, and share one compiled function.
        match = found._replace(
            name=found.name or eqn.primitive.name.replace("-", "_"), operands=(), results=()
        )
        methods = {self._choice.decide(match, platform).method.name for platform in REACHING.value}
        if methods == {"left_alone"} and (LOG.value is None or not is_final):
            return None
        compile = _compile if match.holds_arrays else _compiled
        return calling(compile(self._choice, match, tuple(x.aval for x in results)), operands, results, eqn)
