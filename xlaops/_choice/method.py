"""A method: a function, where it is correct, and where each platform prefers it."""

import dataclasses
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from xlaops._choice.thresholds import THRESHOLDS


class Need(NamedTuple):
    """What a method needs to be correct: `holds(site, platform)`, and the same in words."""

    text: str
    holds: Callable[[Any, str], bool]
    of_jaxlib: bool = False  # Whether an untested jaxlib can be why it does not hold.


class Rule(NamedTuple):
    """When a method is the fastest: `holds(site, thresholds)`, and words that may name `{thresholds}`."""

    text: str
    holds: Callable[[Any, Any], bool]
    detail: Callable[[Any], str] = lambda site: ""  # Words for one call, if it has its own.

    def worded(self, platform: str) -> str:
        """Returns the words, with the numbers of a platform."""
        return re.sub(r"\{(\w+)\}", lambda name: f"{getattr(THRESHOLDS[platform], name[1]):,}", self.text)


@dataclasses.dataclass(frozen=True)
class Method:
    """One way to compute a step. It changes speed and rounding, never which cell or update wins.

    Attributes:
        name: What users call it.
        function: It takes the arguments of its choice. The manual quotes the first line of its docstring.
        needs: Where it is correct.
        cpu: Where a CPU prefers it, if anywhere. `gpu` and `tpu` are alike.
        everywhere: The rule of the platforms that have none of their own.
    """

    name: str
    function: Callable[..., Any]
    needs: tuple[Need, ...] = ()
    cpu: Rule | None = None
    gpu: Rule | None = None
    tpu: Rule | None = None
    everywhere: Rule | None = None

    def unmet(self, site: Any, platform: str) -> Need | None:
        """Returns the first need that the call does not meet."""
        return next((need for need in self.needs if not need.holds(site, platform)), None)

    def rule(self, platform: str) -> Rule | None:
        """Returns a platform's rule."""
        return getattr(self, platform) or self.everywhere


def plain(function: Callable[..., Any]) -> Method:
    """Returns the method that ends a choice: the simplest that is correct for every call and platform."""
    return Method(
        "plain", function, everywhere=Rule("no other method is preferred", lambda site, thresholds: True)
    )
