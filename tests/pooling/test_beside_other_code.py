"""An op's result is right when the same loop also reads its input, whose buffer XLA may then reuse."""

import functools
import re

import jax
import numpy as np
import pytest
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata

import xlaops
from tests.support import assert_all_close, slow_unless, small_integers
from xlaops import nn
from xlaops._compat.versions import OLD_CPU_COMPILER

IDS = np.arange(8) % 3
OPS = {
    "max_pool": functools.partial(nn.max_pool, ksize=3, strides=1, padding="SAME"),
    "avg_pool": functools.partial(nn.avg_pool, ksize=3, strides=1, padding="SAME"),
    "split ties": functools.partial(nn.max_pool, ksize=3, strides=1, padding="SAME", ties="split"),
    "one axis": functools.partial(nn.avg_pool, ksize=[3, 1], strides=1, padding="SAME"),
    "tiled": lambda x: nn.max_pool(x, 2, 2, "VALID").repeat(2, 1).repeat(2, 2),
    "segment_max": lambda x: xlaops.math.unsorted_segment_max(x, IDS, 3)[IDS],
    "softmax": lambda x: xlaops.math.unsorted_segment_softmax(x, IDS, 3),
}


@pytest.mark.parametrize("channels", [slow_unless(n == 32, n) for n in (1, 4, 32)])
@pytest.mark.parametrize("gradient", [False, True])
@pytest.mark.parametrize("name", OPS)
def test_a_residual_connection(name, gradient, channels):
    def residual(x):
        for _ in range(2):
            stored = lax.sort(x, 1)  # Like a convolution, XLA cannot compute it again inside another loop.
            result = jax.vjp(OPS[name], stored)[1](stored)[0] if gradient else OPS[name](stored)
            x = x + result / 4 - stored
        return x.mean((1, 2))

    x = jax.numpy.asarray(small_integers((8, 12, 12, channels)))
    if name in ("split ties", "softmax", "segment_max") or not gradient:
        x += np.random.default_rng(0).random(x.shape, np.float32)
    assert_all_close(jax.jit(residual)(x), residual(x), rtol=1e-5, atol=1e-5)


UNCHANGED = {
    "max": lambda x: nn.max_pool1d(x, 1, 1, "VALID"),
    "average": lambda x: nn.avg_pool1d(x, 1, 1, "VALID"),
    "adaptive": lambda x: nn.adaptive_max_pool(x, [2]),
    "split ties": lambda x: nn.max_pool1d(x, 1, 1, "VALID", ties="split"),
    "argmax": lambda x: nn.max_pool_with_argmax(x, 1, 1, "VALID")[0],
    "one cell": lambda x: nn.avg_pool2d(x[:, None], [3, 1], 1, "SAME")[:, 0],
    "dilated": lambda x: nn.max_pool1d(x, 3, 1, "SAME", dilations=2),
    "gradient": lambda x: nn.avg_pool_grad((1, 1, 2, 1), x[None], 1, 1, "VALID")[0],
    "tangent": lambda x: jax.jvp(UNCHANGED["max"], (x,), (x,))[1],
}


@pytest.mark.parametrize("name", UNCHANGED)
def test_a_pool_that_changes_nothing(name):
    def twice(x):
        for _ in range(2):
            stored = lax.sort(x, 1)
            x = x + stored - UNCHANGED[name](stored)[:, ::-1]
        return x.mean()

    assert jax.jit(twice)(np.float32([0, 1]).reshape(1, 2, 1)) == 0.5


def read_under_two_names(program):
    """Returns the arrays that one loop of a compiled program reads both directly and through a fence."""
    sources, found = {}, []
    for name, kind, operands in re.findall(r"%(\S+) = \S+ (call|bitcast|fusion)\((.*?)\)", program):
        operands = re.findall(r"%([\w.-]+)", operands)
        if kind == "fusion":
            found += [sources[x] for x in operands if sources.get(x) in operands]
        elif kind == "call" or operands[0] in sources:
            sources[name] = sources.get(operands[0], operands[0])
    return found


@pytest.mark.skipif(not OLD_CPU_COMPILER, reason="Newer compilers know that both names are one buffer.")
def test_the_reader_sees_a_fenced_name_on_plain_jax():
    def step(x):
        with set_xla_metadata(inlineable="false"):
            fenced = jax.jit(lambda x: x)(x)
        return x - fenced[::-1]

    x = jax.device_put(small_integers((8,)), jax.devices("cpu")[0])
    assert read_under_two_names(jax.jit(step).lower(x).compile().as_text())


BAGS = np.stack([IDS, np.arange(8)], 1)
FENCING = {
    "tiled max": lambda x: nn.max_pool1d(x, 2, 2, "VALID"),
    "tiled average": lambda x: nn.avg_pool1d(x, 2, 2, "VALID"),
    "tiled ties": lambda x: nn.max_pool1d(x, 2, 2, "VALID", ties="split"),
    "bag": lambda x: nn.embedding_bag(x, BAGS, combiner="max"),
    "strided max": lambda x: nn.max_pool1d(x, 3, 2, "SAME"),
    "global average": lambda x: nn.avg_pool1d(x, 8, 1, "VALID"),
    "uneven": lambda x: nn.adaptive_max_pool(x, [3]),
    "matches": lambda x: nn.max_pool3d_grad(*[x[:, None, None]] * 3, [1, 1, 3], 1, "SAME")[:, 0, 0],
    "scatter": lambda x: xlaops.tensor_scatter_nd_max(x, [[1]], np.ones((1, 8, 1), np.float32)),
}


@pytest.mark.skipif(not OLD_CPU_COMPILER, reason="Newer compilers know that both names are one buffer.")
@pytest.mark.parametrize("name", [slow_unless(i < 4, name) for i, name in enumerate(FENCING)])
@pytest.mark.parametrize("mode", ["value", "tangent", "gradient"])
@pytest.mark.parametrize("moved", [slow_unless(how == "reversed", how) for how in ("reversed", "transposed")])
def test_no_fenced_name_reaches_the_callers_loop(name, mode, moved):
    """Whether such a loop overwrites its input depends on the buffers round it, so this reads the HLO."""

    def step(x, other):
        if mode == "gradient":
            y, pull_back = jax.vjp(FENCING[name], x)
            (result,) = pull_back(other[:, : y.shape[1]])
        else:
            result = jax.jvp(FENCING[name], (x,), (other,))[mode == "tangent"]
        result = jax.numpy.pad(result, [(0, 0), (0, 8 - result.shape[1]), (0, 0)])
        return other * (x - (result[::-1] if moved == "reversed" else result.swapaxes(0, 1)))

    x = jax.device_put(small_integers((8, 8, 1)), jax.devices("cpu")[0])
    assert not read_under_two_names(jax.jit(step).lower(x, x).compile().as_text())
