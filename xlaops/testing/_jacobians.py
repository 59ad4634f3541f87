"""Jacobians as real float64 matrices: a row per output element and a column per input element.

A complex element takes two rows or columns, its real part and then its imaginary part.
"""

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from xlaops._core.errors import InvalidArgumentError
from xlaops.testing import _steps

Function = Callable[..., list[jax.Array]]

# Powers of two, so that most steps are exact. Half precision needs long ones to rise above its rounding.
_DELTAS = {"bfloat16": 2.0**-2, "float16": 2.0**-4}
DELTA = 2.0**-10


class Slopes(NamedTuple):
    """The finite differences for one input, and how much of them may be rounding."""

    central: np.ndarray
    left: np.ndarray
    right: np.ndarray
    noise: np.ndarray


def float_outputs(f: Callable[..., Any]) -> Function:
    """Makes `f` return the list of its floating-point and complex outputs."""

    def flat(*xs: jax.Array) -> list[jax.Array]:
        leaves = [jnp.asarray(leaf) for leaf in jax.tree.leaves(f(*xs))]
        if outputs := [leaf for leaf in leaves if jnp.issubdtype(leaf.dtype, jnp.inexact)]:
            return outputs
        raise InvalidArgumentError(
            f"`f` must return a floating-point or complex array, but gave {[str(y.dtype) for y in leaves]}."
        )

    return flat


def _is_complex(x: Any) -> bool:
    return bool(jnp.issubdtype(x.dtype, jnp.complexfloating))


def _reals(*arrays: Any) -> np.ndarray:
    wide = [np.array(x, np.complex128 if _is_complex(x) else np.float64).ravel() for x in arrays]
    return np.concatenate([x.view(np.float64) for x in wide])


def _like(reals: np.ndarray, x: jax.Array) -> jax.Array:
    values = reals.view(np.complex128) if _is_complex(x) else reals
    return jnp.asarray(values.reshape(x.shape).astype(x.dtype))


def theoretical(f: Function, xs: Sequence[jax.Array]) -> list[np.ndarray]:
    """Returns the Jacobian for each input from the VJP of `f`, one row at a time."""
    ys, pullback = jax.vjp(f, *xs)
    zeros = [_like(np.zeros_like(_reals(y)), y) for y in ys]
    rows: list[list[np.ndarray]] = [[] for _ in xs]
    for i, y in enumerate(ys):
        size = _reals(y).size
        for position in range(size):
            # JAX pairs a cotangent with a tangent as Re(ct * t), hence the conjugates on the way in and out.
            seed = np.zeros(size)
            seed[position] = -1.0 if _is_complex(y) and position % 2 else 1.0
            for found, gradient in zip(
                rows, pullback([*zeros[:i], _like(seed, y), *zeros[i + 1 :]]), strict=True
            ):
                found.append(_reals(np.conj(gradient) if _is_complex(gradient) else gradient))
    return [np.array(found).reshape(len(found), _reals(x).size) for found, x in zip(rows, xs, strict=True)]


def widened(f: Function, xs: Sequence[jax.Array]) -> Sequence[jax.Array]:
    """Returns the inputs with half precision raised to float32, if `f` takes that."""
    if all(x.dtype.itemsize >= 4 for x in xs):
        return xs
    wide = [x if x.dtype.itemsize >= 4 else x.astype(jnp.float32) for x in xs]
    try:
        f(*wide)
    except (TypeError, ValueError):  # `f` mixes its inputs with half-precision arrays of its own.
        return xs
    return wide


def doubled(f: Function, xs: Sequence[jax.Array]) -> Sequence[jax.Array] | None:
    """Returns the inputs in double precision, if `f` then computes the same with no narrower step."""
    before = _reals(*f(*xs))
    with jax.enable_x64(True):
        wide = [
            jnp.asarray(np.asarray(x).astype(np.complex128 if _is_complex(x) else np.float64)) for x in xs
        ]
        try:
            after = _reals(*f(*wide))
            program = str(jax.make_jaxpr(lambda *xs: jax.vjp(f, *xs)[1](f(*xs)))(*wide))
        except Exception:  # `f` was not written for this, and may refuse in any way.
            return None
    close = np.allclose(after, before, 0.05, 0.05 * np.abs(before[np.isfinite(before)]).max(initial=0), True)
    return wide if close and not re.search(r"new_dtype=(b?float(16|32)|complex64)", program) else None


def numerical(f: Function, xs: Sequence[jax.Array], delta: float | None, shrink: float = 1) -> list[Slopes]:
    """Returns the finite differences of `f` for each input, with steps of `delta / shrink`."""
    xs = widened(f, xs)
    ys = f(*xs)
    return [_slopes(f, xs, i, ys, delta, shrink) for i in range(len(xs))]


def _slopes(
    f: Function, xs: Sequence[jax.Array], i: int, ys: list[jax.Array], delta: float | None, shrink: float
) -> Slopes:
    x, point, value = xs[i], _reals(xs[i]), _reals(*ys)
    coarsest = max((jnp.finfo(array.dtype) for array in (x, *ys)), key=lambda limits: float(limits.eps))
    eps = float(coarsest.eps)
    slopes = Slopes(*(np.zeros((value.size, point.size)) for _ in Slopes._fields))

    def move(column: int, whole: float, divisor: float) -> tuple[np.ndarray, float]:
        """Returns the change in the outputs, and the step as rounded to the input's dtype."""
        moved, step = point.copy(), whole / divisor
        moved[column] += step
        argument = _like(moved, x)
        if np.isfinite(point[column]):
            step = _reals(argument)[column] - point[column]
        if step == 0 and divisor > 1:
            return move(column, whole, 1)
        if step == 0:
            raise InvalidArgumentError(
                f"`delta` = {delta} is lost when added to {point[column]} in {x.dtype}. Pass a larger one."
            )
        result = _reals(*f(*xs[:i], argument, *xs[i + 1 :]))
        return np.subtract(result, value, out=np.zeros_like(value), where=result != value), step

    def differences(column: int, step: float) -> np.ndarray:
        (rise, forward), (fall, backward) = move(column, step, shrink), move(column, -step, shrink)
        return np.array([(rise - fall) / (forward - backward), fall / backward, rise / forward])

    sizes, rounding = magnitudes(point), np.zeros_like(slopes.noise)
    for column, size in enumerate(sizes):
        shortest = max(8 * eps * size, float(jnp.finfo(x.dtype).tiny) * 8)
        step = delta or max(_DELTAS.get(coarsest.dtype.name, DELTA), shortest)
        # A step of the caller's is never shortened. Nor is one at 0, which has no scale to follow.
        steps = _steps.shortening(step, step if delta or not size else shortest)
        found = _steps.settled(functools.partial(differences, column), steps, value, size, eps * shrink)
        slopes.central[:, column], slopes.left[:, column], slopes.right[:, column] = found.slopes
        rounding[:, column], slopes.noise[:, column] = eps * shrink / found.steps, found.hidden
    # An output is rounded at its own size, or at that of the terms which cancel in it.
    slopes.noise[:] += rounding * (magnitudes(value) + magnitudes(slopes.central) @ sizes)[:, None]
    return slopes


def magnitudes(x: np.ndarray) -> np.ndarray:
    """Returns the absolute values, with 0 for infinities and NaN."""
    return np.abs(np.where(np.isfinite(x), x, 0))
