"""TensorFlow's scatter, gather, segment and pooling ops, with their gradients, in `jax.lax`."""

from xlaops import config, errors, math, nn
from xlaops._indexing.gather import gather, gather_nd
from xlaops._indexing.scatter import (
    scatter_nd,
    scatter_nd_non_aliasing_add,
    tensor_scatter_nd_add,
    tensor_scatter_nd_div,
    tensor_scatter_nd_max,
    tensor_scatter_nd_min,
    tensor_scatter_nd_mul,
    tensor_scatter_nd_sub,
    tensor_scatter_nd_update,
)

__version__ = "0.1.0"

__all__ = [
    "config",
    "errors",
    "gather",
    "gather_nd",
    "math",
    "nn",
    "scatter_nd",
    "scatter_nd_non_aliasing_add",
    "tensor_scatter_nd_add",
    "tensor_scatter_nd_div",
    "tensor_scatter_nd_max",
    "tensor_scatter_nd_min",
    "tensor_scatter_nd_mul",
    "tensor_scatter_nd_sub",
    "tensor_scatter_nd_update",
]
