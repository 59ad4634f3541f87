"""Shortening the step of a finite difference until it suits the scale of the input.

A step in proportion to the input would not do: at a small input of `exp(x) - 1` it gives only rounding.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

_BENT = 1 / 32  # A step is too long if the slopes on its two sides differ by this share of their mean.
_RATIO = 4  # Between one step and the next. A power of two keeps them exact.


class Settled(NamedTuple):
    """For each output: the central, left and right slopes, their step, and their hidden rounding."""

    slopes: np.ndarray
    steps: np.ndarray
    hidden: np.ndarray


def shortening(step: float, shortest: float) -> Iterator[float]:
    """Yields `step`, and then ever shorter ones."""
    yield step
    while (step := step / _RATIO) >= shortest:
        yield step


@np.errstate(invalid="ignore", over="ignore")
def settled(
    differences: Callable[[float], np.ndarray],
    steps: Iterator[float],
    value: np.ndarray,
    size: float,
    eps: float,
) -> Settled:
    """Returns each output's slopes at the first step or, where `f` bends within that, at a shorter one.

    Args:
        differences: Gives the central, left and right slopes at a step.
        steps: From the longest down.
        value: The outputs at the point itself.
        size: The magnitude of the input.
        eps: The relative rounding of `f`.
    """
    first = next(steps)
    found = Settled(differences(first), np.full(value.shape, first), np.zeros(value.shape))
    central, left, right = found.slopes
    bent = np.isfinite(value) & ~(np.isfinite(central) & (abs(right - left) <= _BENT * abs(central)))
    # Terms of about 1 may cancel unseen in an output, unless the edge of its domain sets a smaller scale.
    unseen = np.isfinite(central).astype(float)
    for step in steps if bent.any() else ():
        shorter, spread, hidden = differences(step), abs(right - left), eps * unseen / step
        change = abs(shorter[0] - central)
        rounding = eps * (abs(value) + abs(shorter[0]) * size) / step
        # A change is real if rounding cannot explain it, or if the two sides close in on the new slope.
        closing = (change <= spread / 2) & (abs(shorter[2] - shorter[1]) + rounding < spread / 2)
        better = bent & np.isfinite(shorter[0]) & (closing | ~(change <= 2 * (rounding + hidden)))
        found.slopes[:, better], found.steps[better] = shorter[:, better], step
        found.hidden[better] = np.fmin(hidden, spread)[better]
    return found
