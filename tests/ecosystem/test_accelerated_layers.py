"""A layer or model of another library, wrapped in `accelerate`, trains as it did before."""

import copy
import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import xlaops
from tests.support import assert_all_close
from xlaops import accelerate
from xlaops._choice.forcing import prefer
from xlaops.errors import InvalidArgumentError

X, KEY = np.random.default_rng(0).normal(size=(4, 3)).astype(np.float32), jax.random.key(0)


@pytest.fixture(autouse=True)
def _settings():
    with prefer({"accelerate": "rewritten"}), jax.numpy_dtype_promotion("standard"):
        yield


def library(name):
    """Only NNX may be installed and yet fail to import, since it lags behind the newest JAX."""
    return pytest.importorskip(name, exc_type=ImportError if name == "flax.nnx" else ModuleNotFoundError)


def plain(fn):
    return fn


def pool(x):
    return lax.reduce_window(x, -np.inf, lax.max, (2,) * x.ndim, (1,) * x.ndim, "SAME")


def assert_same_leaves(got, want):
    leaves = jax.tree.leaves(want)
    assert leaves
    assert_all_close(jax.tree.leaves(got), leaves, rtol=1e-5, atol=1e-6)


def assert_rewrites(fn, *args):
    assert "rewritten" in [row.method for row in xlaops.methods.explain(fn, *args)]


class TestEquinox:
    @pytest.fixture
    def eqx(self):
        return library("equinox")

    def network(self, eqx, wrap, key=KEY):
        block = eqx.nn.Sequential([eqx.nn.Linear(3, 3, key=key), eqx.nn.Lambda(pool)])
        return eqx.nn.Sequential([wrap(block), eqx.nn.Linear(3, 1, key=key)])

    @pytest.mark.parametrize("what", ["layer", "method", "partial", "jitted", "model"])
    def test_it_has_gradients(self, eqx, what):
        class Holder(eqx.Module):
            layer: eqx.Module

            def encode(self, x, key):
                return self.layer(x)

        form = {"method": lambda f: Holder(f).encode, "partial": eqx.Partial, "jitted": eqx.filter_jit}
        ours = self.network(eqx, lambda f: f if what == "model" else accelerate(form.get(what, plain)(f)))
        ours = accelerate(ours) if what == "model" else ours
        slope = eqx.filter_jit(eqx.filter_grad(lambda model: jax.vmap(model)(X).sum()))
        assert_same_leaves(slope(ours), slope(self.network(eqx, plain)))
        assert_rewrites(jax.jit(ours) if what == "model" else lambda x: ours(x), X[0])

    def test_state_and_inference_mode_reach_the_layer(self, eqx):
        def run(wrap):
            layers = [wrap(eqx.nn.BatchNorm(3, "batch", mode="batch")), wrap(eqx.nn.Dropout())]
            model = eqx.nn.Sequential(layers)
            call = jax.vmap(lambda x, state: model(x, state, key=KEY), (0, None), (0, None), "batch")
            y, state = call(X, eqx.nn.State(model))
            return y, eqx.nn.inference_mode(model)(X[0], state)[0]

        assert_same_leaves(*(jax.jit(functools.partial(run, wrap))() for wrap in (accelerate, plain)))

    def test_it_is_saved_and_restored(self, eqx, tmp_path):
        ours = self.network(eqx, accelerate)
        eqx.tree_serialise_leaves(tmp_path / "model.eqx", ours)
        likes = [self.network(eqx, wrap, jax.random.key(1)) for wrap in (accelerate, plain)]
        restored = [eqx.tree_deserialise_leaves(tmp_path / "model.eqx", like) for like in likes]
        for model in [*restored, pickle.loads(pickle.dumps(ours)), copy.deepcopy(ours)]:
            assert_all_close(model(X[0]), ours(X[0]))
        assert ours.layers[0].layers[0].weight.shape == (3, 3)

    def test_a_jitted_method_gets_its_self(self, eqx):
        class Layer(eqx.Module):
            scale: jax.Array

            @accelerate
            @eqx.filter_jit
            def __call__(self, x):
                return pool(self.scale * x)

        assert_all_close(Layer(jnp.float32(2))(X), pool(2 * X))


class TestNnx:
    @pytest.fixture
    def nnx(self):
        return library("flax.nnx")

    def network(self, nnx, wrap=plain):
        rngs = nnx.Rngs(0)
        layers = nnx.Linear(3, 3, rngs=rngs), nnx.BatchNorm(3, rngs=rngs), nnx.Dropout(0.5, rngs=rngs), pool
        return nnx.Sequential(wrap(nnx.Sequential(*layers)), nnx.Linear(3, 1, rngs=rngs))

    def test_it_trains(self, nnx):
        optax = library("optax")

        @nnx.jit
        def step(model, optimizer):
            optimizer.update(model, nnx.grad(lambda model: (model(X) ** 2).mean())(model))

        def trained(model):
            step(model, nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param))
            model.eval()
            return nnx.clone(model)(X)

        want = trained(self.network(nnx))
        for ours in self.network(nnx, accelerate), accelerate(self.network(nnx)):
            assert_same_leaves(trained(ours), want)
            assert_rewrites(lambda x, ours=ours: ours(x), X)

    @pytest.mark.parametrize("form", [plain, lambda f: f.__call__, functools.partial])
    def test_statistics_are_kept(self, nnx, form):
        ours, theirs = (nnx.BatchNorm(3, rngs=nnx.Rngs(0)) for _ in "ab")
        accelerate(form(ours))(X), theirs(X)
        assert_same_leaves(ours, theirs)

    def test_an_attribute_is_set_on_the_layer(self, nnx):
        layer = accelerate(nnx.Dropout(0.5, rngs=nnx.Rngs(0)))
        layer.deterministic = True
        assert_all_close(layer(X), X)

    def test_a_submodule_is_returned_itself(self, nnx):
        model = self.network(nnx)
        layer, kernel = accelerate(lambda model: (model.layers[1], model.layers[1].kernel))(model)
        assert layer is model.layers[1] and kernel is layer.kernel

    def test_a_change_to_an_object_that_is_closed_over_is_refused(self, nnx):
        layer = nnx.BatchNorm(3, rngs=nnx.Rngs(0))
        with pytest.raises(InvalidArgumentError, match="Pass the object in"):
            accelerate(lambda x: layer(x))(X)
        assert not layer.mean[...].any()


class TestLinen:
    @pytest.mark.parametrize("where", ["layer", "function", "setup"])
    def test_it_initialises_and_trains(self, where):
        nn = library("flax.linen")

        class Block(nn.Module):
            def setup(self):
                self.scale, self.norm = self.param("scale", jax.random.normal, (3,)), nn.BatchNorm(False)

            def __call__(self, x):
                return pool(self.norm(x * self.scale))

        def run(wrap):
            class Compact(nn.Module):
                @nn.compact
                def __call__(self, x):
                    return wrap(Block() if where == "layer" else lambda x: Block()(x))(x)

            class WithSetup(nn.Module):
                def setup(self):
                    self.block = Block()

                def __call__(self, x):
                    return self.block(wrap(self.block)(x))

            model = WithSetup() if where == "setup" else Compact()

            def loss(variables):
                y, changed = model.apply(variables, X, mutable="batch_stats")
                return y.sum(), changed

            variables = model.init(KEY, X)
            if wrap is accelerate:
                assert_rewrites(loss, variables)
            return variables, jax.jit(jax.grad(loss, has_aux=True))(variables)

        assert_same_leaves(run(accelerate), run(plain))

    def test_an_unbound_module_is_refused(self):
        with pytest.raises(InvalidArgumentError, match=r"accelerate\(model.apply\)"):
            accelerate(library("flax.linen").Dense(3))


def test_haiku():
    hk = library("haiku")

    def run(wrap):
        def forward(x):
            x = wrap(hk.Linear(3))(x)
            x = wrap(lambda x: pool(hk.BatchNorm(True, True, 0.9)(x, is_training=True)))(x)
            return (x * jax.random.normal(hk.next_rng_key(), x.shape)).sum()

        model = hk.transform_with_state(forward)
        params, state = model.init(KEY, X)
        if wrap is accelerate:
            assert_rewrites(model.apply, params, state, KEY, X)
        return params, state, jax.jit(jax.grad(model.apply, has_aux=True))(params, state, KEY, X)

    assert_same_leaves(run(accelerate), run(plain))


class TestKeras:
    @pytest.fixture
    def keras(self):
        keras = library("keras")
        if keras.backend.backend() != "jax":
            pytest.skip("KERAS_BACKEND is not jax.")
        return keras

    def network(self, keras, pool=pool):
        layers = [keras.layers.BatchNormalization(), keras.layers.Lambda(pool, (3,))]
        model = keras.Sequential([keras.Input((3,)), *layers])
        model.compile("sgd", "mse")
        return model

    def test_a_wrapped_call_trains(self, keras):
        ours, theirs = self.network(keras), self.network(keras)
        ours.layers[0].call = accelerate(ours.layers[0].call)
        for model in ours, theirs:
            model.fit(X, X, shuffle=False, verbose=0)
        accelerate(ours)(X, training=True), theirs(X, training=True)
        assert_same_leaves(ours.get_weights(), theirs.get_weights())

    @pytest.mark.parametrize(
        ("step", "run"), [("train", "fit"), ("test", "evaluate"), ("predict", "predict")]
    )
    def test_a_step_that_has_already_run(self, keras, step, run, monkeypatch):
        from xlaops._accelerate.patterns.pool import PATTERN

        model, found, match = self.network(keras), [], PATTERN.find
        monkeypatch.setattr(PATTERN, "find", lambda *args: found.append(1) or match(*args))
        call = functools.partial(getattr(model, run), *[X] * (1 + (step != "predict")), verbose=0)
        call()
        setattr(model, f"{step}_step", accelerate(getattr(model, f"{step}_step")))
        call()
        assert found

    def test_a_mask_is_kept(self, keras):
        model, x = keras.Sequential([keras.layers.Masking()]), jnp.float32([[[1], [2], [0]]])
        assert keras.layers.GlobalAveragePooling1D()(accelerate(model)(x)) == 1.5

    def test_what_would_hide_weights_is_refused(self, keras):
        class Outer(keras.Model):
            def call(self, x):
                return hidden(x)

        hidden = accelerate(self.network(keras))
        for call in (
            lambda: accelerate(keras.layers.Dense(3)),
            lambda: hidden(keras.Input((3,))),
            lambda: Outer()(X),
        ):
            with pytest.raises(InvalidArgumentError, match=r"accelerate\(layer.call\)"):
                call()
