"""Steering what XLA fuses into one loop, on every supported JAX."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from xlaops._choice import needs, rules
from xlaops._choice.choice import Choice
from xlaops._choice.method import Method, Need, plain
from xlaops._choice.platforms import REACHING
from xlaops._compat.versions import OLD_CPU_COMPILER
from xlaops._core.arrays import kind_of


@jax.jit
def _identity(x: jax.Array) -> jax.Array:
    return x


def _opaque_call(x: jax.Array) -> jax.Array:
    """Passes it through a call that may not be inlined, which costs no copy."""
    with set_xla_metadata(inlineable="false"):
        return _identity(x)


def _barrier(x: Any) -> Any:
    """Uses `optimization_barrier`."""
    return lax.optimization_barrier(x)


def _call_and_barrier(x: jax.Array) -> jax.Array:
    """Uses both."""
    return _barrier(_opaque_call(x))


def _anywhere(*_: Any) -> str:
    return "any array"


_KEEPS_BARRIERS = Need(
    "any compiler but the CPU's before JAX 0.12, which drops barriers before it fuses",
    lambda _, platform: platform != "cpu" or not OLD_CPU_COMPILER,
)
_FENCE = Choice(
    "fence",
    "Storing an array, so that XLA does not compute it again in each reader",
    _anywhere,
    Method("call", _opaque_call, (needs.ON_CPU,), cpu=rules.ALWAYS),
    Method("barrier", _barrier, (_KEEPS_BARRIERS,), everywhere=rules.ALWAYS),
    plain(_call_and_barrier),
)


def _store(platform: str, x: jax.Array, *, methods: Any, **_: Any) -> jax.Array:
    return _FENCE.methods[dict(methods).get(platform, "plain")].function(x)


# The call is made only in the lowering. JAX would drop one that a derivative rule had traced.
_STORE = Primitive("xlaops_fence")
_STORE.def_impl(lambda x, **_: x)
_STORE.def_abstract_eval(lambda x, **_: x)
ad.deflinear2(_STORE, lambda cotangent, _, **params: [_STORE.bind(cotangent, **params)])
batching.defvectorized(_STORE)
for _platform, _rules in ((None, "gpu"), ("cpu", "cpu"), ("tpu", "tpu")):
    mlir.register_lowering(_STORE, mlir.lower_fun(functools.partial(_store, _rules), False), _platform)


def fence(x: jax.Array) -> jax.Array:
    """Returns `x`, stored to memory: XLA may not fuse its producer into its consumers and recompute it."""
    return _STORE.bind(x, **_FENCE.parameters(x))


def apart(function: Callable[[jax.Array], jax.Array], x: jax.Array) -> jax.Array:
    """Returns `function(x)` from a call of its own: a CPU fuses nothing into it, and moves nothing out."""

    @jax.jit
    def called(x: jax.Array) -> jax.Array:
        with set_xla_metadata(inlineable="true"):  # Or the calls inside would inherit the mark.
            return function(x)

    with set_xla_metadata(inlineable="false"):
        return called(x)


def _confuses_names() -> bool:
    return OLD_CPU_COMPILER and "cpu" in REACHING.value


def sealed(x: jax.Array, *, may_be_input: bool = False) -> jax.Array:
    """Returns the result of a loop that reads another array through a `fence`.

    A fence gives one buffer two names. Before JAX 0.12, a CPU loop that reads both may write its result over
    cells that it has yet to read. So there the loop is kept apart from what follows, as in `x - pool(x)`.

    Where XLA may reduce the loop to nothing, as for a window of one cell, the result would itself be a second
    name of the caller's array. `may_be_input` copies it, by a selection that XLA cannot see through.
    """
    if not _confuses_names():
        return x
    return fence(jnp.where(_unknown_zero(bool), np.zeros((), x.dtype), x) if may_be_input else x)


# The identity. Each transposition turns it into a CPU's fence, or back.
_SEAL = Primitive("xlaops_seal")
_SEAL.def_impl(lambda x, closed: x)
_SEAL.def_abstract_eval(lambda x, closed: x)
ad.deflinear2(_SEAL, lambda cotangent, _, closed: [_SEAL.bind(cotangent, closed=not closed)])
batching.defvectorized(_SEAL)
mlir.register_lowering(_SEAL, lambda _, x, closed: [x])
mlir.register_lowering(
    _SEAL, mlir.lower_fun(lambda x, closed: _opaque_call(x) if closed else x, multiple_results=False), "cpu"
)


def sealed_if_transposed(x: jax.Array) -> jax.Array:
    """Marks the argument of a backward function, which forward mode turns into a result that needs sealing.

    `sealed` would store it in reverse mode too, and slow the gradient of a small window by a fifth or more.
    """
    return _SEAL.bind(x, closed=False) if _confuses_names() else x


def pinned(x: jax.Array) -> jax.Array:
    """Returns `x` with one rounding for all its readers, as a test for equality with their results needs.

    XLA otherwise computes it again in each loop, and may fuse a multiply-add or skip a cast in only one.
    Whatever is computed from it must be `sealed` before the caller gets it.
    """
    return fence(x) if kind_of(x.dtype) == "float" else x


def _unknown_zero(dtype: Any) -> jax.Array:
    """Keeps XLA from folding a reduction of several constant arrays, which takes it ten seconds a million."""
    return lax.optimization_barrier(np.zeros((), dtype))


def _add_pairs(left: tuple[jax.Array, ...], right: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
    return tuple(map(lax.add, left, right))


def _reduce_beside_zeros(arrays: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
    """Sums each element with a zero, since the only CPU loop with several outputs is a reduction."""
    rank, zeros = arrays[0].ndim, [np.array(-0.0, x.dtype) for x in arrays]  # Adding -0.0 keeps every sign.
    padding = [(0, 0, 0)] * rank + [(1, 0, 0)]
    pairs = [lax.pad(x[..., None], zero, padding) for x, zero in zip(arrays, zeros, strict=True)]
    return tuple(
        lax.reduce(tuple(pairs), (*zeros[:-1], _unknown_zero(arrays[-1].dtype)), _add_pairs, (rank,))
    )


_ONE_LOOP = Choice(
    "one_loop",
    "Storing the values and the winners of a pool from one loop",
    _anywhere,
    Method("reduction", _reduce_beside_zeros, cpu=rules.ALWAYS),
    plain(_barrier),
)


def in_one_loop(*arrays: jax.Array) -> tuple[jax.Array, ...]:
    """Returns numeric arrays of one shape, the last of integers, stored by one loop, which shares work."""
    return _ONE_LOOP(arrays)


def count_true(mask: jax.Array, dtype: Any) -> jax.Array:
    """Sums a mask on the CPU. XLA stores the widened mask to sum it alone, and not to sum it as a pair."""
    wide = mask.astype(dtype)
    up, down = lax.reduce(
        (wide, -wide), (np.zeros((), dtype), _unknown_zero(dtype)), _add_pairs, range(mask.ndim)
    )
    return lax.max(up, -down)
