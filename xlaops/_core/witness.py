"""Steps that only `checkify` runs, so that it reports what it would for the plain spelling of an op.

It tests every equation of a program. A *witness* is an equation whose result the lowered program never reads,
so XLA drops it.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from xlaops._core.meshes import is_sharded

_WITNESSED, _FOR_WITNESS = Primitive("xlaops_witnessed"), Primitive("xlaops_for_witness")


def witnessed(value: jax.Array, witness: jax.Array) -> jax.Array:
    """Returns `value`, and keeps what computes `witness` in the jaxpr for as long as `value` is used.

    JAX drops unread equations when it differentiates a call or a loop, before `checkify` could see them.
    """
    return _WITNESSED.bind(value, witness)


def for_witness(x: jax.Array) -> jax.Array:
    """Returns `x` without a derivative, or a gradient would store arrays for the witness that reads it.

    Unlike `lax.stop_gradient`, it leaves a linear function transposable.
    """
    return _FOR_WITNESS.bind(x)


def with_nan_alarm(x: jax.Array) -> jax.Array:
    """Returns `x`, in which `checkify` then looks for NaN. It does not in the result of an `unchecked` step.

    A sharded array gets no alarm: `checkify` fails to join a test inside `auto_axes` to those outside.
    """
    return witnessed(x, lax.add(x, x)) if jnp.issubdtype(x.dtype, jnp.inexact) and not is_sharded(x) else x


def _jvp(primals: Any, tangents: Any) -> tuple[jax.Array, Any]:
    moved = not any(isinstance(x, ad.Zero) for x in tangents)
    return witnessed(*primals), witnessed(*tangents) if moved else tangents[0]


for _identity in (_WITNESSED, _FOR_WITNESS):
    _identity.def_impl(lambda value, *_: value)
    _identity.def_abstract_eval(lambda value, *_: value)
    mlir.register_lowering(_identity, lambda _, value, *__: [value])

ad.primitive_jvps[_WITNESSED] = _jvp
ad.primitive_transposes[_WITNESSED] = lambda cotangent, *_: [cotangent, None]
batching.primitive_batchers[_WITNESSED] = lambda arrays, dims: (witnessed(*arrays), dims[0])
ad.defjvp(_FOR_WITNESS, None)
ad.primitive_transposes[_FOR_WITNESS] = lambda *_: [None]
batching.defvectorized(_FOR_WITNESS)
