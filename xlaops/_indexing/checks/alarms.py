"""Showing a user's traced indices to `checkify`, which sees none of the indices inside our kernels."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from xlaops._core.limits import Shape, is_empty, is_static
from xlaops._core.meshes import replicated_if_explicit
from xlaops._core.witness import witnessed
from xlaops._indexing import slots


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def xlaops_index_witness(indices: jax.Array, sizes: Shape, tuples: bool, padded: bool) -> jax.Array:
    """Gathers from an array of these sizes. The prefix of its name keeps `accelerate` out of it."""
    index = replicated_if_explicit(indices)
    index = jnp.maximum(index, 0) if padded else index
    index = slots.narrow(index if tuples else index[..., None], sizes)
    dims = tuple(range(len(sizes)))
    table, numbers = jnp.zeros(sizes, bool), lax.GatherDimensionNumbers((), dims, dims)
    return witnessed(indices, lax.gather(table, index, numbers, (1,) * len(dims), mode="clip"))


def shown_to_checkify(indices: Any, sizes: Shape, *, tuples: bool, padded: bool) -> jax.Array:
    """Returns the indices, with an alarm for any outside `sizes`. If `padded`, negative ones raise none."""
    every = (*indices.shape, *sizes)
    testable = is_static(*every) and not is_empty(every)
    return xlaops_index_witness(indices, sizes, tuples, padded) if testable else indices
