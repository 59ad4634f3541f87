"""The catalogue's cases as test parameters, each with inputs and the reference's answers."""

import inspect
from typing import Any, NamedTuple

import jax
import numpy as np
import pytest

import xlaops
from tests.oracles.calls import METHODS
from tests.support import IS_SLOW, slow_unless
from xlaops._catalogue import cases as catalogue
from xlaops._cli.check import largest_error, tolerance

NOT_OPS = {
    *(
        "accelerate",
        "device",
        "function",
        "partitioned_call",
        "stateful_partitioned_call",
        "clip_by_global_norm",
    ),
    *("nn.dynamic_rnn", "nn.bidirectional_dynamic_rnn"),
    *("state.read", "state.assign", "state.value_and_grad", "sparse.value_and_grad", "sparse.lazy"),
    "sparse.keras_train_step",
}
"""Public functions that run the caller's code or work on trees, and so have no NumPy counterpart."""


def public_ops():
    """Returns the path of every public op."""
    modules = {
        "": xlaops,
        "math.": xlaops.math,
        "nn.": xlaops.nn,
        "sparse.": xlaops.sparse,
        "state.": xlaops.state,
    }
    return {
        prefix + name
        for prefix, module in modules.items()
        for name in module.__all__
        if callable(getattr(module, name)) and not inspect.isclass(getattr(module, name))
    } - NOT_OPS


def label(case):
    return f"{case.name}-{case.label}"


ALIASES = {
    *("scatter_nd_non_aliasing_add", "tensor_scatter_nd_sub", "tensor_scatter_nd_min", "gather_nd"),
    *(f"nn.{how}_pool{rank}" for how in ("max", "avg") for rank in ("", "1d", "2d")),
    *("nn.conv1d", "nn.conv3d", "nn.conv_transpose", "nn.conv1d_transpose", "nn.conv3d_transpose"),
    *(f"math.segment_{how}" for how in ("sum", "mean", "prod", "min")),
    *(f"math.unsorted_segment_{how}" for how in ("sum", "sqrt_n", "min", "argmin", "variance")),
    *(f"sparse.segment_{how}" for how in ("sum", "sqrt_n", "min")),
    *(
        "nn.embedding_lookup_sparse",
        "nn.min_pool",
        "nn.max_pool_grad",
        "nn.max_pool_grad_grad",
        "nn.avg_pool_grad",
    ),
}
"""Ops that hand their work to the kernel of another op."""


def _params(position, case):
    """A basic case runs by the CPU's rules and, in the slow tests, by others. A hard one is slow."""
    if case in catalogue.BASIC:
        runs = [] if case.op in ALIASES else [("cpu", True), (METHODS[1 + position % 2], False)]
    else:
        runs = [(METHODS[position % 3], False)]
    return [slow_unless(quick, (case, method), id=f"{label(case)}-{method}") for method, quick in runs]


PURE = [param for i, case in enumerate(catalogue.CASES) if not case.stateful for param in _params(i, case)]
every_pure_op = pytest.mark.parametrize("case", PURE, indirect=True)


class Problem(NamedTuple):
    """`case.value_and_gradient(*inputs)` must give `answer`."""

    inputs: tuple[Any, Any, Any]
    answer: tuple[Any, Any]


def solve(case, data, indices, seed=0):
    value = case.expected(data, indices)
    cotangent = case.cotangent(value, seed)
    return Problem((data, indices, cotangent), (value, case.expected_gradient(data, indices, cotangent)))


def problem(case, seed=0, n=8):
    return solve(case, *case.draw(case.dtypes[0], seed, n), seed)


def stack(trees):
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)


def quick_jit(function):
    """`jax.jit`, without LLVM's optimisations unless the test is a slow one."""
    return jax.jit(function, compiler_options={} if IS_SLOW.get() else {"xla_backend_optimization_level": 0})


def assert_matches(actual, expected, what="result"):
    error = largest_error(actual, expected)
    assert error <= max(tolerance(x.dtype) for x in jax.tree.leaves(expected)), (
        f"{what} is off by {error}:\n{actual}\nexpected\n{expected}"
    )
