"""TensorFlow's scatter, gather, segment and pooling ops, with their gradients, in `jax.lax`."""

from xlaops import config, distribute, errors, math, nn, state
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
from xlaops._runtime.indexed_slices import IndexedSlices
from xlaops._runtime.variable import Variable
from xlaops._runtime.variable_context import VariableAggregation

__version__ = "0.1.0"

__all__ = [
    "IndexedSlices",
    "Variable",
    "VariableAggregation",
    "config",
    "distribute",
    "errors",
    "gather",
    "gather_nd",
    "math",
    "nn",
    "scatter_nd",
    "scatter_nd_non_aliasing_add",
    "state",
    "tensor_scatter_nd_add",
    "tensor_scatter_nd_div",
    "tensor_scatter_nd_max",
    "tensor_scatter_nd_min",
    "tensor_scatter_nd_mul",
    "tensor_scatter_nd_sub",
    "tensor_scatter_nd_update",
]
