"""The buffers that hold Variables, and the compiled functions that read and write them.

The CPU compiler of JAX 0.10 copies a whole bfloat16 array to write any part of it, so that dtype is stored as
its bits. XLA cancels the casts around an operation that writes bits.
"""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from xlaops._compat.versions import NO_GRADIENT
from xlaops._core.errors import UnimplementedError
from xlaops._xla.bits import from_bits, to_bits

Operation = Callable[..., Any]  # A pure function of a hashable plan, the table and arrays.


def new_ref(stored: Any) -> Any:
    """Makes a ref whose writes carry no gradient and are not repeated by `jax.checkpoint`."""
    return jax.new_ref(stored, **NO_GRADIENT)


@functools.lru_cache(maxsize=1024)
def on_array(
    operation: Operation, plan: Hashable, dtype: np.dtype, written: Any = None
) -> Callable[..., Any]:
    """Compiles a read, or a write that consumes an array whose sharding is `written` and returns the next."""

    def read_variable(stored: jax.Array, *arrays: Any) -> Any:
        # XLA makes this copy only if a gradient keeps it, which must outlast the next write.
        return operation(plan, from_bits(jnp.copy(stored), dtype), *arrays)

    def write_variable(stored: jax.Array, *arrays: Any) -> Any:
        return to_bits(operation(plan, from_bits(stored, dtype), *arrays))

    if written is None:
        return jax.jit(read_variable)
    return jax.jit(write_variable, donate_argnums=0, out_shardings=written, keep_unused=True)


def _unless_exported(context: Any, x: Any) -> list[Any]:
    if context.module_context.lowering_parameters.for_export:
        raise UnimplementedError(
            "A Variable is mutable state, which jax.export cannot hold. Export a function of arrays, and "
            "take those from xlaops.state.read(variables)."
        )
    return [x]


# The identity on what a lasting Variable holds. Only a lowering knows whether it is for an export.
_LASTING = Primitive("xlaops_lasting")
_LASTING.def_impl(lambda x: x)
_LASTING.def_abstract_eval(lambda x: x)
ad.deflinear2(_LASTING, lambda cotangent, _: [cotangent])
batching.defvectorized(_LASTING)
mlir.register_lowering(_LASTING, _unless_exported)


@functools.lru_cache(maxsize=1024)
def on_ref(operation: Operation, plan: Hashable, dtype: np.dtype, writes: bool, lasting: bool) -> Any:
    """Compiles a read of a ref, or a write to it, which XLA does in place."""
    marked = _LASTING.bind if lasting else lambda x: x

    def read_variable(ref: Any, *arrays: Any) -> Any:
        return operation(plan, from_bits(marked(ref[...]), dtype), *arrays)

    def write_variable(ref: Any, *arrays: Any) -> None:
        ref[...] = marked(to_bits(read_variable(ref, *lax.stop_gradient(arrays))))

    return jax.jit(write_variable if writes else read_variable)


def whole(plan: None, table: Any) -> Any:
    """The operation that reads everything."""
    return table.copy() if isinstance(table, np.ndarray) else jnp.copy(table)


def own_copy(value: Any, where: Any = None) -> jax.Array:
    """Returns a committed, strongly typed array that shares no memory with `value`."""
    if isinstance(value, np.ndarray):
        array = jax.device_put(value.copy(), where)
    else:
        array = jnp.copy(lax.convert_element_type(jax.device_put(value, where), value.dtype))
    return jax.device_put(array, array.sharding)
