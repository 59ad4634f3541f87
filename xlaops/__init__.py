"""TensorFlow's scatter, gather, segment and pooling ops, with their gradients, in `jax.lax`."""

from xlaops import config, distribute, errors, math, nn, profiler, state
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
from xlaops._runtime.call import partitioned_call, stateful_partitioned_call
from xlaops._runtime.device import device
from xlaops._runtime.function import function
from xlaops._runtime.indexed_slices import IndexedSlices
from xlaops._runtime.library import FunctionLibrary
from xlaops._runtime.tensor_array import TensorArray
from xlaops._runtime.variable import Variable
from xlaops._runtime.variable_context import VariableAggregation

__version__ = "0.1.0"

__all__ = [
    "FunctionLibrary",
    "IndexedSlices",
    "TensorArray",
    "Variable",
    "VariableAggregation",
    "config",
    "device",
    "distribute",
    "errors",
    "function",
    "gather",
    "gather_nd",
    "math",
    "nn",
    "partitioned_call",
    "profiler",
    "scatter_nd",
    "scatter_nd_non_aliasing_add",
    "state",
    "stateful_partitioned_call",
    "tensor_scatter_nd_add",
    "tensor_scatter_nd_div",
    "tensor_scatter_nd_max",
    "tensor_scatter_nd_min",
    "tensor_scatter_nd_mul",
    "tensor_scatter_nd_sub",
    "tensor_scatter_nd_update",
]
