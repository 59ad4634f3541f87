"""`sparse.keras_train_step` against Keras's own `fit`."""

import jax
import numpy as np
import pytest

import xlaops
from tests.ecosystem.test_accelerated_layers import library
from tests.support import assert_all_close, slow_unless
from xlaops.errors import InvalidArgumentError

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
RNG = np.random.default_rng(0)
IDS, RATINGS = RNG.integers(20, size=(16, 2), dtype=np.int32), RNG.random((16, 1), np.float32)


@pytest.fixture
def keras(_standard_promotion):
    return library("keras")


@pytest.fixture
def _standard_promotion():
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


def recommender(keras, optimiser, sparse=True, **options):
    keras.utils.set_random_seed(0)
    layers = keras.layers
    model = keras.Sequential(
        [
            keras.Input((2,), dtype="int32"),
            layers.Embedding(500, 4),
            layers.Flatten(),
            layers.BatchNormalization(),
            layers.Dense(1),
        ]
    )
    model.compile(optimiser, "mse", metrics=["mae"], **options)
    if sparse:
        model.train_step = xlaops.sparse.keras_train_step(model)
    return model


def fit(model, ids=IDS, epochs=3):
    return model.fit(ids, RATINGS, batch_size=16, epochs=epochs, shuffle=False, verbose=0).history


@pytest.mark.parametrize(
    ("name", "options", "compiled"),
    [
        ("Adam", {"global_clipnorm": 0.1}, {}),
        slow_unless(False, "Adagrad", {"clipnorm": 0.1}, {"steps_per_execution": 2}),
        slow_unless(False, "SGD", {"momentum": 0.9}, {"run_eagerly": True}),
        slow_unless(False, "RMSprop", {}, {}),
    ],
)
def test_steps_on_the_same_rows_are_those_of_keras(keras, name, options, compiled):
    ours, theirs = (
        recommender(keras, getattr(keras.optimizers, name)(0.01, **options), sparse, **compiled)
        for sparse in (True, False)
    )
    assert_all_close(fit(ours), fit(theirs), atol=1e-5)
    for found, expected in ((ours, theirs), (ours.optimizer, theirs.optimizer)):
        assert_all_close(*([x.numpy() for x in y.variables] for y in (found, expected)), atol=1e-4)


@pytest.mark.slow
def test_rows_that_are_not_read_stand_still_and_a_saved_model_resumes(keras, tmp_path):
    model = recommender(keras, keras.optimizers.AdamW(0.01), sparse=False)
    fit(model)
    model.train_step = xlaops.sparse.keras_train_step(model)  # After a dense `fit`.
    before = model.get_weights()[0]
    fit(model, IDS + 100)
    assert set(np.flatnonzero((model.get_weights()[0] != before).any(1))) == set((IDS + 100).ravel())
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    loaded.train_step = xlaops.accelerate(xlaops.sparse.keras_train_step(loaded))
    assert_all_close(fit(loaded), fit(model))
    assert_all_close(loaded.get_weights(), model.get_weights())


def test_what_would_go_wrong_is_refused(keras):
    class Own(keras.Model):
        def train_step(self, state, data):
            return super().train_step(state, data)

    for model, words in (Own(), "train_step of its own"), (keras.layers.Dense(1), "must be a keras.Model"):
        with pytest.raises(InvalidArgumentError, match=words):
            xlaops.sparse.keras_train_step(model)


@pytest.mark.parametrize(
    ("name", "options", "words"),
    [("Adam", {"use_ema": True}, "use_ema"), slow_unless(False, "Lamb", {}, "cannot work by rows")],
)
def test_an_optimiser_that_needs_every_row_gets_them(keras, name, options, words):
    ours, theirs = (recommender(keras, getattr(keras.optimizers, name)(**options), x) for x in (True, False))
    with pytest.warns(UserWarning, match=words):
        fit(ours)
    fit(theirs)
    assert_all_close(ours.get_weights(), theirs.get_weights(), atol=1e-6)
