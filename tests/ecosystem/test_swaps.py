"""Models keep their values and gradients when our pools replace their own."""

import inspect

import jax
import numpy as np
import pytest

import xlaops
import xlaops.reference
from tests.support import assert_all_close
from xlaops import errors
from xlaops.nn import dynamic_rnn, rnn_cell

RNG = np.random.default_rng(0)


@pytest.fixture(autouse=True)
def _standard_promotion():
    with jax.numpy_dtype_promotion("standard"):
        yield


@pytest.fixture
def linen():
    return pytest.importorskip("flax.linen")


@pytest.mark.parametrize(
    ("shape", "window"),
    [
        ((2, 5, 4, 3), ((3, 2), (2, 1), "SAME")),
        ((5, 4, 3), ((2, 2),)),
        ((2, 2, 6, 1), ((3,), (2,), "SAME_LOWER")),
        ((1, 4, 2), ((3,), None, ((1, 2),))),
        ((1, 4, 2), ((2,), (2,), ((0, 3),))),
        ((1, 2, 3, 1), ((7, 2),)),
    ],
)
def test_flax_pools(linen, shape, window):
    x = RNG.standard_normal(shape, np.float32)
    for name, options in [
        ("max_pool", {}),
        ("min_pool", {}),
        ("avg_pool", {}),
        ("avg_pool", {"count_include_pad": False}),
    ]:
        ours, theirs = getattr(xlaops.flax, name), getattr(linen.pooling, name)
        assert_all_close(ours(x, *window, **options), theirs(x, *window, **options))
        defaults = [
            [(p.name, p.default) for p in inspect.signature(f).parameters.values()] for f in (ours, theirs)
        ]
        assert defaults[0] == defaults[1]


def test_a_flax_model(linen):
    def model(pools):
        class Net(linen.Module):
            @linen.compact
            def __call__(self, x):
                x = pools.max_pool(linen.relu(linen.Conv(4, (3, 3))(x)), (3, 3), (2, 2), "SAME")
                return (pools.avg_pool(linen.Conv(2, (1, 1))(x), (2, 2), padding="SAME") ** 2).mean()

        return Net()

    x = RNG.standard_normal((2, 7, 6, 1), np.float32)
    params = model(linen).init(jax.random.key(0), x)
    assert_all_close(*(jax.value_and_grad(model(pools).apply)(params, x) for pools in (xlaops.flax, linen)))


def test_a_keras_model_of_unknown_spatial_size():
    keras = pytest.importorskip("keras")

    class Pools(keras.Layer):
        def call(self, x):
            return xlaops.nn.avg_pool3d(xlaops.nn.max_pool3d(x, 2, 2, "VALID"), 3, 2, "SAME")

    volumes = keras.Input((None, None, None, 1))
    features = keras.layers.Conv3D(2, 1)(volumes)
    own = keras.layers.AveragePooling3D(3, 2, "same")(keras.layers.MaxPooling3D(2)(features))
    models = keras.Model(volumes, Pools()(features)), keras.Model(volumes, own)
    assert models[0].output_shape == models[1].output_shape
    weights, x = (
        [v.value for v in models[0].trainable_variables],
        RNG.standard_normal((1, 7, 6, 9, 1), np.float32),
    )
    losses = (lambda w, m=m: (m.stateless_call(w, [], x)[0] ** 2).mean() for m in models)
    assert_all_close(*(jax.value_and_grad(loss)(weights) for loss in losses))


def test_a_keras_model_with_an_adaptive_pool_on_unknown_sizes():
    keras = pytest.importorskip("keras")

    class Pool(keras.Layer):
        def call(self, x):
            return xlaops.nn.adaptive_avg_pool(x, 1)

    images, x = keras.Input((None, None, 1)), RNG.standard_normal((2, 5, 3, 1), np.float32)
    model = keras.Model(images, Pool()(images))
    assert model.output_shape == (None, 1, 1, 1)
    assert_all_close(model(x), x.mean((1, 2), keepdims=True))


@pytest.mark.slow
@pytest.mark.parametrize("size", [1, (3, None), (2, 9)])
@pytest.mark.parametrize("name", ["adaptive_avg_pool", "adaptive_max_pool"])
def test_adaptive_pools_export_for_every_size(name, size):
    def value_and_gradient(x):
        value, pull_back = jax.vjp(lambda x: getattr(xlaops.nn, name)(x, size), x)
        return value, pull_back(jax.numpy.ones_like(value))[0]

    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("2, h, w, 2"), np.float32)
    x = RNG.choice(np.float32([-np.inf, -np.inf, 0, 1, 1, 2, np.nan]), (2, 7, 4, 2))
    value, pool = getattr(xlaops.reference, name)(x, size), getattr(xlaops.reference, name)
    expected = value, xlaops.reference.vjp(pool, np.ones_like(value), x, size)[0]
    assert_all_close(jax.export.export(jax.jit(value_and_gradient))(shape).call(x), expected)


@pytest.mark.parametrize("dtype", [jax.numpy.bfloat16, np.float16])
def test_float32_weights_meet_half_precision_inputs(dtype):
    cell, x = rnn_cell.LSTMCell(3, dtype="float32", seed=0), RNG.standard_normal((2, 4, 2), np.float32)

    def run(x):
        loss = lambda: dynamic_rnn(cell, x, dtype=x.dtype)[0].sum()  # noqa: E731
        loss()
        return xlaops.state.value_and_grad(loss, cell.trainable_variables)()

    (value, gradients), expected = run(jax.numpy.asarray(x, dtype)), run(x)
    assert value.dtype == dtype and {g.dtype for g in gradients} == {np.dtype(np.float32)}
    assert_all_close((value, gradients), expected, 0.05, 0.05)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: xlaops.Variable([1.0]).scatter_sub([1.0]), r"^Variable\.scatter_sub: "),
        (lambda: xlaops.sparse.Adam(xlaops.Variable([1.0]), 1).apply(3), r"^Adam\.apply: "),
        (lambda: xlaops.math.segment_sum([1.0], [0], 4), "^segment_sum: .*num_segments="),
        (lambda: xlaops.Variable(0, synchronization="ON_READ"), "^Variable: synchronization=.*aggregation="),
    ],
)
def test_errors_name_the_public_call_and_the_cure(call, words):
    with pytest.raises(errors.OpError, match=words):
        call()
