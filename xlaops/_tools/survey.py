"""Finding settings under which a function runs each method that it can reach."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from xlaops._choice.forcing import prefer
from xlaops._tools.explaining import decisions

Pair = tuple[str, str]  # A choice and one of its methods.


def each_method(
    fn: Callable[..., Any], args: Sequence[Any], platform: str, seen: set[Pair]
) -> Iterator[tuple[dict[str, str], list[Pair]]]:
    """Yields arguments for `prefer`, each with the methods that then run and that it has added to `seen`.

    It first changes every choice at once, so that few programs cover them all. One method may hide the steps
    of another, so whatever is left is then tried alone.
    """
    waiting: list[tuple[dict[str, str], list[Pair]]] = [({}, [("", "")])]
    while waiting:
        outer, wanted = waiting.pop(0)
        if not (wanted := [pair for pair in wanted if pair not in seen]):
            continue
        preferred = outer | {choice: method for choice, method in wanted if choice}
        with prefer(preferred):
            steps = [step for _, step in decisions(fn, args, platform)]
        new = sorted({(step.choice.name, step.method.name) for step in steps} - seen)
        if preferred and not new:
            continue
        seen.update(new)
        if new:
            yield preferred, new
        others = [(step.choice.name, name) for step in steps for name in step.rivals(platform)]
        waiting = [(preferred, others), *waiting, *((preferred, [pair]) for pair in others)]
