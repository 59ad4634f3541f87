"""Before JAX 0.12, a dense layer changes kernel unless XLA may join it to a reduction."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.rewrite.test_convolutions import arrays, both_ways, layer, slopes
from tests.support import assert_all_close
from xlaops import accelerate
from xlaops._accelerate.patterns import convolution
from xlaops._convolution.methods import kernels
from xlaops._jaxpr.walking import equations


@pytest.fixture(autouse=True)
def old_compiler(monkeypatch):
    monkeypatch.setattr(convolution, "OLD_CPU_COMPILER", True)
    monkeypatch.setattr(kernels, "OLD_CPU_COMPILER", True)
    monkeypatch.setattr(kernels, "SEVERAL_CORES", True)
    jax.clear_caches()
    yield
    jax.clear_caches()


def pool(x, window):
    return lax.reduce_window(x, -np.inf, lax.max, (1, window, window, 1), (1, 2, 2, 1), "VALID")


def wrapped(x):
    return jnp.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0)), "wrap")


# What follows a layer, and how many layers then change kernel.
TAILS = {
    "nothing": (lambda y, _: y, 0),
    "a pool": (lambda y, _: pool(y, 2), 0),
    "a mean after a reshape": (lambda y, _: y.reshape(len(y), -1, 32).mean(1), 0),
    "a mean in a call": (lambda y, _: jax.jit(lambda y: y.mean((1, 2)))(y), 0),
    "a residual layer and a mean": (lambda y, w: (y + layer()(y, w)).mean((1, 2)), 0),
    "a layer norm": (lambda y, _: wrapped(y - y.mean(-1, keepdims=True)), 0),
    "a batch norm": (lambda y, _: y - y.mean((0, 1, 2)), 1),
    "a pool of windows that overlap": (lambda y, _: pool(y, 3), 1),
    "a pool and a skip": (lambda y, _: jnp.concatenate([y[:, ::2, ::2], pool(y, 2)]), 1),
    "a layer and a padding": (lambda y, w: wrapped(layer()(y, w)), 2),
    "a matrix product": (lambda y, w: y @ w[0, 0], 1),
}
SHAPES = (4, 32, 32, 32), (3, 3, 32, 32)


def ending_in(name):
    return lambda x, w: TAILS[name][0](jax.nn.relu(layer()(x, w) + 1), w)


@pytest.mark.parametrize("name", TAILS)
def test_what_follows_a_layer_decides_its_kernel(name):
    f, args = ending_in(name), arrays(*SHAPES)
    ours = jax.jit(accelerate(f))
    program = ours.trace(*args).lojax.jaxpr  # Under `jax_custom_jvp3`, only this one shows inside our calls.
    spacings = [x.params.get("lhs_dilation") for x in equations(program)]
    assert spacings.count((2, 1)) == TAILS[name][1]
    assert_all_close(ours(*args), f(*args), rtol=1e-6, atol=1e-4)


@pytest.mark.parametrize("name", ["a pool", "a layer and a padding"])
def test_gradients_are_jaxs_with_either_kernel(name):
    f, args = ending_in(name), arrays(*SHAPES)
    expected = slopes(f)(*args)
    for ours in both_ways(f):
        for got, want in zip(jax.jit(ours)(*args), expected, strict=True):
            assert_all_close(got, want, atol=1e-5 * abs(want).max())
