"""One backward function gives an op reverse mode, forward mode and every higher order.

`jax.custom_vjp` alone forbids `jvp`. Here it sits inside a `jax.custom_jvp` whose tangent is the transpose
of the VJP. The backward function must therefore be transposable: linear in the cotangent, with no
`while_loop` and no overwriting scatter that lacks `unique_indices`.
"""

import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
from jax.custom_derivatives import zero_from_primal

from xlaops._compat import probes
from xlaops._core.arrays import kind_of


class Point(NamedTuple):
    """Where a derivative is taken. Whatever the backward function leaves unread is not kept in memory."""

    fixed: Any
    inputs: tuple[jax.Array, ...]
    output: jax.Array
    saved: Any


def _push_forward(pull_back: Any, output: jax.Array, tangents: tuple[jax.Array, ...]) -> jax.Array:
    return jax.linear_transpose(pull_back, output)(tangents)[0]


class Differentiable:
    """A function `f(plan, fixed, *inputs)` with its own derivative in `inputs`.

    Args:
        value: Computes the output.
        backward: `backward(plan, point, cotangent)` returns a cotangent for each input.
        forward: Computes the output together with arrays for `point.saved`, which have no derivative. It
            replaces `value` under differentiation.
    """

    def __init__(
        self,
        value: Callable[..., jax.Array],
        backward: Callable[[Any, Point, jax.Array], tuple[jax.Array, ...]],
        forward: Callable[..., tuple[jax.Array, Any]] | None = None,
    ) -> None:
        self._plain = value
        self._plain_forward = forward or (lambda *args: (value(*args), ()))

        def keep(plan: Hashable, fixed: Any, *inputs: jax.Array) -> tuple[Any, Point]:
            # Going through the custom JVP again makes higher orders follow the same one.
            output, saved = self._forward(plan, fixed, *inputs)
            return (output, saved), Point(fixed, inputs, output, saved)

        reverse = jax.custom_vjp(self._plain_forward, nondiff_argnums=(0,))
        reverse.defvjp(keep, lambda plan, point, cotangents: (None, *backward(plan, point, cotangents[0])))

        def jvp(plan: Hashable, primals: Any, tangents: Any) -> tuple[Any, Any]:
            fixed, *inputs = primals
            output, pull_back, saved = jax.vjp(functools.partial(reverse, plan, fixed), *inputs, has_aux=True)
            # Without the checkpoint, JAX would store every mask that the backward function derives.
            kept = probes.transposes_checkpoints()
            push = jax.checkpoint(_push_forward, prevent_cse=False) if kept else _push_forward
            tangent = push(pull_back, output, tuple(tangents[1:]))
            return (output, saved), (tangent, zero_from_primal(saved))

        self._forward = jax.custom_jvp(self._plain_forward, nondiff_argnums=(0,))
        self._forward.defjvp(jvp)
        self._value = jax.custom_jvp(value, nondiff_argnums=(0,))
        self._value.defjvp(lambda *args: tuple(part[0] for part in jvp(*args)))

    def __call__(self, plan: Hashable, fixed: Any, *inputs: jax.Array) -> jax.Array:
        return (self._value if _is_inexact(inputs[0]) else self._plain)(plan, fixed, *inputs)

    def with_saved(self, plan: Hashable, fixed: Any, *inputs: jax.Array) -> tuple[jax.Array, Any]:
        """Returns the output together with what `forward` saves."""
        return (self._forward if _is_inexact(inputs[0]) else self._plain_forward)(plan, fixed, *inputs)


def _is_inexact(x: jax.Array) -> bool:
    return kind_of(x.dtype) in ("float", "float8", "complex")


Map = Callable[[jax.Array], jax.Array]


def linear_map(plain: Map, quick: Map, transposed: Map, x: jax.Array) -> jax.Array:
    """Returns `quick(x)`, whose transpose is `transposed`. Neither needs to be transposable itself.

    `plain` is the same linear function, written so that JAX can differentiate and transpose it. It runs only
    for derivatives in the arrays that it closes over. The one public primitive that takes its transpose from
    the caller and survives `vmap` is a linear solve, so this solves `(x, y - plain(x)) = (x, 0)` for `y`.
    """
    traced_once = jax.jit(lambda x: plain(x), inline=True)
    y = traced_once.eval_shape(x)

    def zeros(like: Any, source: jax.Array) -> jax.Array:
        """JAX transposes a solve only if both halves of the pair are linear in what it differentiates."""
        nothing = jax.lax.slice_in_dim(source[None], 0, 0)  # With symbolic sizes, `[:0]` gives a constant.
        return jax.lax.broadcast(nothing.sum(), like.shape).astype(like.dtype)

    def equations(pair: Any) -> tuple[jax.Array, jax.Array]:
        image = traced_once(pair[0] + zeros(x, pair[1]))
        return pair[0] + zeros(x, image), pair[1] - image

    same, result = jax.lax.custom_linear_solve(
        equations,
        (x, zeros(y, x)),
        lambda _, pair: (pair[0], pair[1] + quick(pair[0])),
        lambda _, pair: (pair[0] + transposed(pair[1]), pair[1]),
    )
    return result + zeros(y, same)
