"""One object of each public type. `pickles_v<n>.pkl` is `samples()` in format version n, as it was then."""

import functools
import operator

import jax
import jax.numpy as jnp
import numpy as np

import xlaops
from xlaops.nn import rnn_cell

INPUTS = np.linspace(-1, 1, 24, dtype=np.float32).reshape(2, 4, 3)


def run(cell):
    return np.asarray(xlaops.nn.dynamic_rnn(cell, INPUTS, dtype="float32")[0])


def trained(kind):
    optimiser = kind(xlaops.Variable([1.0, 2.0, 3.0]), 0.5)
    optimiser.apply(xlaops.IndexedSlices([4.0], [2]))
    return optimiser


def samples():
    cells = [
        rnn_cell.BasicRNNCell(2, seed=1),
        rnn_cell.BasicLSTMCell(2, seed=2),
        rnn_cell.LSTMCell(3, use_peepholes=True, num_proj=2, seed=3),
        rnn_cell.GRUCell(2, seed=4),
        rnn_cell.MultiRNNCell([rnn_cell.GRUCell(3, seed=5), rnn_cell.BasicLSTMCell(2, seed=6)]),
    ]
    modules = (
        xlaops,
        xlaops.math,
        xlaops.nn,
        xlaops.state,
        xlaops.config,
        xlaops.distribute,
        xlaops.profiler,
    )
    named = {
        f"{module.__name__}.{name}": getattr(module, name) for module in modules for name in module.__all__
    }
    return {
        "variables": [
            xlaops.Variable([1.5, 2.5], False, name="table", aggregation="MEAN"),
            xlaops.Variable(jnp.array([1.5, 2.5], jnp.bfloat16)),
            xlaops.Variable(["a", "b"]),
        ],
        "cells": [(cell, run(cell)) for cell in cells],
        "unbuilt": rnn_cell.GRUCell(2, seed=4),
        "state": rnn_cell.LSTMStateTuple(np.ones(2), np.zeros(2)),
        "slices": xlaops.IndexedSlices(np.float32([[1], [2]]), np.int32([2, 0]), (3, 1)),
        "array": xlaops.TensorArray("int32", size=2).write(1, [5, 6]),
        "errors": [
            xlaops.errors.InvalidArgumentError("bad", "gather"),
            xlaops.errors.UnimplementedError("no"),
        ],
        "enums": [xlaops.VariableAggregation.SUM, xlaops.distribute.ReduceOp.MEAN],
        "per replica": xlaops.distribute.PerReplica(np.float32([1, 2]), 2),
        "argmax": xlaops.nn.max_pool_with_argmax(np.float32([[[1], [7]]]), 2, 2, "VALID"),
        "layer": functools.partial(xlaops.nn.max_pool, ksize=2, strides=2, padding="VALID"),
        "edges": [xlaops.sparse.Edges([0, 2, 1], [1, 1, 0], 3, 2, max_edges=most) for most in (None, 5)],
        "optimisers": [trained(xlaops.sparse.Adagrad), trained(xlaops.sparse.Adam)],
        "sparse": xlaops.SparseTensor([[0, 1], [1, 0]], [2, 0], [2, 2]),
        "profile": xlaops.methods.Profile({("update", "float32[3] at [2,1]"): "sorted"}, "cpu", "0.10.2"),
        "names": {path: value for path, value in named.items() if callable(value)},
    }


def with_private_parts():
    """What names private modules in any version. `pickles_v<n>_private.pkl` holds it."""
    library, cell = xlaops.FunctionLibrary(), rnn_cell.GRUCell(2, seed=4)
    library.add("Negate", operator.neg, inputs=["T"], outputs=["T"], attrs={"T": None})
    cell.build([None, 3])
    trees = [cell, xlaops.sparse.Edges([0, 2, 1], [1, 1, 0], 3, 2)]
    return library, xlaops.function(operator.neg), list(map(jax.tree.structure, trees))


def lazily_trained(dtype):
    """Returns an optimiser, and its parameters and state after two steps."""
    import optax

    optimiser = xlaops.sparse.lazy(optax.adam(0.25))
    params = {"table": jnp.ones((4, 2), dtype), "bias": jnp.ones(2, dtype)}
    state = optimiser.init(params)
    for row in (1, 3):
        rows = xlaops.IndexedSlices(jnp.ones((2, 2), dtype), [row, 0], (4, 2))
        params, state = optimiser.step(params, {"table": rows, "bias": jnp.ones(2, dtype)}, state)
    return optimiser, params, state
