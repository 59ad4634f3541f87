"""Float16 sums beside a rewritten step, which XLA's CPU compiler would add in float16."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.rewrite.test_convolutions import layer
from tests.support import put
from xlaops import accelerate

SHAPE, CHANNELS = (16, 32, 32, 16), 16
STEPS = {
    "convolution": lambda y: layer(feature_group_count=CHANNELS)(y, jnp.ones((1, 1, 1, CHANNELS), y.dtype)),
    "pool": lambda y: lax.reduce_window(y, -np.inf, lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID"),
}
# Each has a slope of 1 for each element of `b` where x = b = 1.
USES = {
    "add": lambda x, b: x + b,
    "sub": lambda x, b: -(x - b),
    "mul": lambda x, b: x * b,
    "div": lambda x, b: -(x / b),
    "broadcast": lambda x, b: x + b.__array_namespace__().broadcast_to(b, x.shape),
    "in a call": jax.jit(lambda x, b: jax.checkpoint(jnp.add)(x, b)),
}


@pytest.mark.parametrize("inside", [False, True], ids=["round the step", "round the model"])
@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("step", STEPS)
def test_the_gradient_of_a_bias_rounds_once(step, use, inside):
    def loss(b, x):
        return STEPS[step](USES[use](x, b)).astype(np.float32).sum()

    x, b = jnp.ones(SHAPE, np.float16), jnp.ones(CHANNELS, np.float16)
    slope = jax.grad(accelerate(loss)) if inside else accelerate(jax.grad(loss))
    found, outputs = jax.jit(slope)(b, x), jax.eval_shape(STEPS[step], x).size // CHANNELS
    assert found.dtype == np.float16 and outputs > 2048  # At which a float16 sum of ones stops.
    np.testing.assert_array_equal(found, np.full(CHANNELS, outputs))


@pytest.mark.parametrize("use", USES)
def test_a_broadcast_keeps_its_values(use):
    rng = np.random.default_rng(0)
    x, b = (rng.uniform(0.5, 2, shape).astype(np.float16) for shape in (SHAPE, CHANNELS))

    def f(x, b):
        return STEPS["convolution"](x), USES[use](x, b)

    np.testing.assert_array_equal(jax.jit(accelerate(f))(x, b)[1], USES[use](x, b))


@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit], ids=str)
def test_each_shard_of_a_batch_adds_in_float32(kind):
    mesh = jax.make_mesh((2,), ("batch",), (kind,), devices=jax.devices()[:2])

    @jax.shard_map(mesh=mesh, in_specs=(jax.P(), jax.P("batch")), out_specs=jax.P())
    def slope(b, x):
        return jax.grad(accelerate(lambda b: STEPS["convolution"](x + b).astype(np.float32).sum()))(b)

    x, b = np.ones(SHAPE, np.float16), np.ones(CHANNELS, np.float16)
    found = jax.jit(slope)(put(mesh, b, jax.P()), put(mesh, x, jax.P("batch")))
    np.testing.assert_array_equal(found, np.full(CHANNELS, x.size // CHANNELS))


def test_a_program_with_no_step_of_ours_keeps_its_float16():
    def f(x, b):
        return jax.nn.relu(x + b)  # Its custom derivative is always wrapped.

    x, b = np.ones(SHAPE, np.float16), np.ones(CHANNELS, np.float16)
    assert "f32" not in jax.jit(accelerate(f)).lower(x, b).as_text()
