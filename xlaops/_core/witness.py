"""Steps that only `checkify` runs, so that it reports what it would for the plain spelling of an op.

It tests every equation of a program, even one whose result nobody reads. Such a *witness* costs nothing in a
compiled program, from which JAX or XLA drops it.
"""

from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

_WITNESSED = Primitive("xlaops_witnessed")


def witnessed(value: jax.Array, witness: jax.Array) -> jax.Array:
    """Returns `value`, and keeps what computes `witness` in the jaxpr for as long as `value` is used.

    JAX drops unread equations when it differentiates a `scan` or a `checkpoint`, before `checkify` sees them.
    """
    return _WITNESSED.bind(value, witness)


def _lower(_: Any, value: Any, witness: Any) -> list[Any]:
    return [value]


_WITNESSED.def_impl(lambda value, witness: value)
_WITNESSED.def_abstract_eval(lambda value, witness: value)
mlir.register_lowering(_WITNESSED, _lower)
ad.primitive_jvps[_WITNESSED] = lambda primals, tangents: (witnessed(*primals), tangents[0])
ad.primitive_transposes[_WITNESSED] = lambda cotangent, value, witness: [cotangent, None]
batching.primitive_batchers[_WITNESSED] = lambda arrays, dims: (witnessed(*arrays), dims[0])


@jax.jit
def xlaops_nan_witness(table: jax.Array) -> None:
    """Scatters nothing into the result of an `unchecked` scatter, for `checkify` to look for NaN in it."""
    dims = lax.ScatterDimensionNumbers(tuple(range(table.ndim)), (), (0,))
    nothing = lax.full_like(table, 0, shape=(0,) * table.ndim)
    lax.scatter(lax.stop_gradient(table), lax.full((1,), 0, np.int32), nothing, dims)
