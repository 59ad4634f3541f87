"""Picking a method for a call. The platform is known only when the program is lowered."""

import dataclasses
import functools
import types
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from xlaops._choice.forcing import CHOICES, FORCING, family_of
from xlaops._choice.method import Method, Rule
from xlaops._choice.platforms import REACHING, by_platform, platform_of
from xlaops._choice.thresholds import THRESHOLDS
from xlaops._compat import versions
from xlaops._core.errors import InvalidArgumentError
from xlaops._core.ops import LOG
from xlaops._core.placement import present_device

NOTE = "xlaops.note."  # The scope that ties the equations of a method to its entry in a `DecisionLog`.


class Decision(NamedTuple):
    """The method that a call gets, and why."""

    choice: Any  # A `Choice`, or only a `name` with no `methods`.
    site: Any
    method: Method
    reason: str

    def rivals(self, platform: str) -> list[str]:
        """Names the other methods that are correct for the call."""
        others = (method for method in self.choice.methods.values() if method is not self.method)
        return [method.name for method in others if not method.unmet(self.site, platform)]


@dataclasses.dataclass(eq=False)
class DecisionLog:
    """The decisions of one trace, made for one platform."""

    platform: str
    decisions: list[Decision] = dataclasses.field(default_factory=list)

    def add(self, decision: Decision) -> str:
        """Keeps a decision, and returns the mark of its equations."""
        self.decisions.append(decision)
        return f"{NOTE}{len(self.decisions) - 1}"


def platform_in_view() -> str:
    """Returns the platform that `explain` was asked about, or else the present device's."""
    return LOG.value.platform if LOG.value else platform_of(present_device())


def _held_back(method: Method, rule: Rule, site: Any, platform: str) -> bool:
    """Tells whether a method would run here and now if the jaxlib were a tested one."""
    others_hold = all(need.of_jaxlib or need.holds(site, platform) for need in method.needs)
    return (
        others_hold
        and method.cpu is rule
        and platform == platform_of(present_device()) == "cpu"
        and rule.holds(site, THRESHOLDS[platform])
    )


@functools.cache
def _warn_of_jaxlib() -> None:
    newest = ".".join(map(str, versions.NEWEST_TESTED))
    warnings.warn(
        f"xlaops has been tested with jaxlib up to {newest}, and this one is newer. Results are the same, "
        "but updates, minima, maxima and sums with determinism on may take up to three times as long. "
        "Upgrade xlaops for full speed.",
        stacklevel=2,
    )


class Choice:
    """A step and its methods. Calling it runs the first that is both correct and preferred.

    Args:
        name: What users call it.
        purpose: What the step does, for the manual.
        describe: Takes the arguments of a call and returns its site: the shapes and dtypes that rules read.
        methods: In the order to try them, ending in `plain`.
    """

    def __init__(self, name: str, purpose: str, describe: Callable[..., Any], *methods: Method) -> None:
        self.name, self.purpose, self._describe = name, purpose, describe
        self.methods = {method.name: method for method in methods}
        self._names = name, family_of(name)
        CHOICES[name] = self

    def _overrides(self, site: Any, platform: str) -> list[tuple[str | None, str]]:
        forcing = FORCING.value
        named = dict(forcing.named).get(self.name)
        if named and (need := self.methods[named].unmet(site, platform)) and platform == platform_in_view():
            raise InvalidArgumentError(
                f"The method {named!r} of {self.name!r} was forced, but it would be wrong for {site} on "
                f"a {platform.upper()}: it needs {need.text}. Force another, or narrow the scope."
            )
        tuned = forcing.profile.methods if forcing.profile else {}
        return [
            (named or dict(forcing.preferred).get(self.name), "forced"),
            *((tuned.get((key, str(site))), "the profile names it") for key in self._names if tuned),
            ("plain" if forcing.rules == "plain" else None, "forced"),
        ]

    def decide(self, site: Any, platform: str) -> Decision:
        """Returns the method that a call gets on a platform."""
        for name, reason in self._overrides(site, platform):
            if name in self.methods and not self.methods[name].unmet(site, platform):
                return Decision(self, site, self.methods[name], reason)
        rules = FORCING.value.rules or platform
        for method in self.methods.values():
            rule, need = method.rule(rules), method.unmet(site, platform)
            if rule and not need and rule.holds(site, THRESHOLDS[rules]):
                if (self.name, method.name) not in FORCING.value.off:
                    return Decision(self, site, method, rule.detail(site) or rule.worded(rules))
            elif rule and need and not versions.TESTED and _held_back(method, rule, site, platform):
                _warn_of_jaxlib()
        raise AssertionError(f"{self.name!r} does not end in a plain method.")

    def _decisions(self, args: tuple[Any, ...]) -> dict[str, Decision]:
        site = self._describe(*args)
        return {platform: self.decide(site, platform) for platform in REACHING.value}

    def __call__(self, *args: Any) -> Any:
        decisions = self._decisions(args)
        if (log := LOG.value) is not None:
            return _noted(log, decisions[log.platform], args)
        return by_platform({key: decision.method.function for key, decision in decisions.items()}, args)

    def parameters(self, *args: Any) -> dict[str, Any]:
        """Picks the methods for a primitive that runs one when it is lowered, and returns its parameters.

        `methods` pairs each platform with the name of its method, and `explain` finds the step by `note`.
        """
        decisions, log = self._decisions(args), LOG.value
        methods = tuple((platform, decision.method.name) for platform, decision in decisions.items())
        return {"methods": methods, "note": "" if log is None else log.add(decisions[log.platform])}


def noted(choice: str, site: str, method: str, reason: str, x: jax.Array) -> jax.Array:
    """Returns `x`, and gives `explain` a row for a decision about it that cannot be forced."""
    if (log := LOG.value) is None:
        return x
    return _noted(
        log,
        Decision(types.SimpleNamespace(name=choice, methods={}), site, Method(method, jnp.copy), reason),
        (x,),
    )


def _noted(log: DecisionLog, decision: Decision, args: tuple[Any, ...]) -> Any:
    """The copy gives even a method that does nothing an equation to be found by."""
    with jax.named_scope(log.add(decision)):
        return jax.tree.map(jnp.copy, decision.method.function(*args))
