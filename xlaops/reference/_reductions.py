"""How the values that meet in one slot combine. Each reduction reduces axis 0 of a stack of those values."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np


class Reduction(NamedTuple):
    """`value(stack)` is the result; `slopes(stack)[i]` is its derivative with respect to `stack[i]`."""

    value: Callable[[np.ndarray], np.ndarray]
    slopes: Callable[[np.ndarray], np.ndarray]

    def gradient(self, stack: np.ndarray, cotangent: np.ndarray) -> np.ndarray:
        """Returns the gradient of each value. One that has no effect gets 0, whatever the cotangent."""
        slopes = self.slopes(stack)
        return np.where(slopes == 0, 0, slopes * cotangent)


def group(slots: Iterable[Any], kept: Any) -> dict[Any, list[int]]:
    """Maps each slot to the positions, in order, that name it and are kept."""
    members = defaultdict(list)
    for position, slot in enumerate(slots):
        if kept[position]:
            members[slot].append(position)
    return members


def _sum(stack: np.ndarray) -> np.ndarray:
    return np.add.reduce(stack, axis=0, dtype=stack.dtype)  # OR for bools, concatenation for strings.


def _product(stack: np.ndarray) -> np.ndarray:
    return np.multiply.reduce(stack, axis=0, dtype=stack.dtype)


def _divide(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    if a.dtype.kind not in "iu":
        return a / b
    if np.any(b == 0):
        raise ValueError("Integer division by zero.")
    return (a - np.fmod(a, b)) // b


def _mean(stack: np.ndarray) -> np.ndarray:
    total = stack.sum(axis=0)
    return _divide(total, np.asarray(len(stack), total.dtype))


def _last_slopes(stack: np.ndarray) -> np.ndarray:
    slopes = np.zeros_like(stack)
    slopes[-1] = 1
    return slopes


def _difference_slopes(stack: np.ndarray) -> np.ndarray:
    slopes = -np.ones_like(stack)
    slopes[0] = 1
    return slopes


def _product_slopes(stack: np.ndarray) -> np.ndarray:
    return np.stack([_product(np.delete(stack, i, axis=0)) for i in range(len(stack))])


def _quotient_slopes(stack: np.ndarray) -> np.ndarray:
    slopes = -functools.reduce(_divide, stack) / stack
    slopes[0] = 1 / _product(stack[1:])
    return slopes


def _even_shares(stack: np.ndarray, extreme: np.ndarray) -> np.ndarray:
    ties = stack == extreme  # Nothing ties with NaN.
    return ties / np.maximum(ties.sum(axis=0), 1)


LAST = Reduction(lambda stack: stack[-1], _last_slopes)
SUM = Reduction(_sum, np.ones_like)
DIFFERENCE = Reduction(lambda stack: stack[0] - _sum(stack[1:]), _difference_slopes)
PRODUCT = Reduction(_product, _product_slopes)
QUOTIENT = Reduction(lambda stack: functools.reduce(_divide, stack), _quotient_slopes)
MINIMUM = Reduction(lambda stack: stack.min(axis=0), lambda stack: _even_shares(stack, stack.min(axis=0)))
MAXIMUM = Reduction(lambda stack: stack.max(axis=0), lambda stack: _even_shares(stack, stack.max(axis=0)))
MEAN = Reduction(_mean, lambda stack: np.ones_like(stack) / len(stack))
SQRT_N = Reduction(
    lambda stack: _sum(stack) / np.sqrt(len(stack)), lambda stack: np.ones_like(stack) / np.sqrt(len(stack))
)


def _softmax(stack: np.ndarray) -> np.ndarray:
    total = np.logaddexp.reduce(stack, axis=0)
    return np.where(np.isfinite(total), np.exp(stack - total), 0)


def _variance_slopes(stack: np.ndarray) -> np.ndarray:
    return 2 * (stack - stack.mean(axis=0)) / len(stack)


def _deviation_slopes(stack: np.ndarray) -> np.ndarray:
    return np.where(np.ptp(stack, axis=0) == 0, 0, _variance_slopes(stack) / (2 * stack.std(axis=0)))


LOGSUMEXP = Reduction(lambda stack: np.logaddexp.reduce(stack, axis=0), _softmax)
VARIANCE = Reduction(lambda stack: stack.var(axis=0), _variance_slopes)
DEVIATION = Reduction(lambda stack: stack.std(axis=0), _deviation_slopes)

# By the word in an op's name.
NAMED = {"sum": SUM, "mean": MEAN, "sqrt_n": SQRT_N, "prod": PRODUCT, "min": MINIMUM, "max": MAXIMUM}
NAMED |= {"add": SUM, "sub": DIFFERENCE, "mul": PRODUCT, "div": QUOTIENT}
NAMED |= {"variance": VARIANCE, "std": DEVIATION, "logsumexp": LOGSUMEXP}
