"""The built-in cells, against NumPy and TensorFlow."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import xlaops
from tests.rnn.cells import KINDS, UNITS, make, random, reference, weights_of
from xlaops.errors import InvalidArgumentError, UnimplementedError
from xlaops.nn import bidirectional_dynamic_rnn, dynamic_rnn, rnn_cell

X, LENGTHS = random(3, 5, 2), [5, 0, 3]


def assert_close(actual, expected):
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(a, b, atol=1e-5)


@pytest.mark.parametrize("kind", KINDS)
def test_matches_numpy(kind):
    outputs, states = bidirectional_dynamic_rnn(make(kind), make(kind), X, LENGTHS, dtype="float32")
    assert_close((outputs[0], states[0]), reference(kind, X, LENGTHS))
    assert_close((outputs[1], states[1]), reference(kind, X, LENGTHS, reverse=True))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:`(tf.nn.rnn_cell.*|layer.add_variable)` is deprecated:UserWarning")
@pytest.mark.parametrize("kind", KINDS)
def test_matches_tensorflow(kind):
    tf = pytest.importorskip("tensorflow")
    # With Keras 3, tf.compat.v1.nn.rnn_cell no longer exports these classes.
    legacy = pytest.importorskip("tensorflow.python.keras.layers.legacy_rnn.rnn_cell_impl")
    name, options, _ = KINDS[kind]
    theirs, x, lengths = getattr(legacy, name)(UNITS, **options), tf.constant(X), [9, -1, 3]
    theirs(x[:, 0], theirs.zero_state(3, tf.float32))
    for variable, value in zip(theirs.weights, weights_of(kind), strict=True):
        variable.assign(value)
    with tf.GradientTape() as tape:
        tape.watch(x)
        result = tf.compat.v1.nn.dynamic_rnn(theirs, x, lengths, dtype=tf.float32)
        loss = tf.reduce_sum(result[0] ** 2)

    def ours(weights, x):
        result = dynamic_rnn(make(kind, weights), x, lengths, dtype=tf.float32)
        return jnp.sum(result[0] ** 2), result

    found = jax.grad(ours, (0, 1), has_aux=True)(weights_of(kind), X)
    assert_close(found, (tape.gradient(loss, (theirs.weights, x)), result))


def test_a_stack_feeds_each_layer_to_the_next():
    lower, upper = make("gru"), rnn_cell.BasicLSTMCell(4, seed=0)
    stack = rnn_cell.MultiRNNCell([lower, upper])
    outputs, state = dynamic_rnn(stack, X, LENGTHS, dtype="float32")
    middle, first = dynamic_rnn(lower, X, LENGTHS, dtype="float32")
    top, second = dynamic_rnn(upper, middle, LENGTHS, dtype="float32")
    assert_close((outputs, state), (top, (first, second)))
    assert (stack.state_size, stack.output_size, len(stack.weights)) == ((3, (4, 4)), 4, 6)
    assert len(stack.trainable_variables) == 2


def test_initial_weights():
    cells = [rnn_cell.GRUCell(20, seed=seed, name="g", dtype="float16") for seed in (1, 1, 2)]
    for cell in cells:
        cell.build([None, 10])
    kernel, gate_bias, _, candidate_bias = (w.numpy() for w in cells[0].weights)
    assert 0.99 < np.abs(kernel).max() / np.sqrt(6 / (30 + 40)) < 1.001
    assert (gate_bias == 1).all() and (candidate_bias == 0).all()
    assert [np.array_equal(kernel, cell.weights[0]) for cell in cells] == [True, True, False]
    assert (cells[0].weights[0].name, kernel.dtype) == ("g/gates/kernel", np.float16)
    custom = rnn_cell.LSTMCell(1, initializer=jax.nn.initializers.constant(7))
    custom.build([1])
    assert custom.weights[0].numpy().tolist() == [[7] * 4] * 2


def test_weights_made_under_jit_persist_and_train():
    cell = rnn_cell.BasicRNNCell(2, seed=0)

    def loss():
        return jnp.mean((dynamic_rnn(cell, X, dtype="float32")[1] - 0.5) ** 2)

    @jax.jit
    def step():
        grads = xlaops.state.value_and_grad(loss, cell.trainable_variables)()[1]
        for weight, grad in zip(cell.trainable_variables, grads, strict=True):
            weight.assign_sub(0.3 * grad)

    before = jax.jit(loss)()
    for _ in range(40):
        step()
    assert loss() < before / 10


def test_a_cell_is_a_pytree_and_pickles():
    def loss(cell):
        return dynamic_rnn(cell, X, dtype="float32")[1].sum()

    cell = make("basic")
    assert_close(jax.grad(loss)(cell).weights, jax.grad(lambda w: loss(make("basic", w)))(cell.weights))
    ensemble = jax.tree.map(lambda w: np.stack([w, 0 * w]), cell)
    assert_close(jax.vmap(loss)(ensemble), np.array([loss(cell), 0]))
    assert loss(pickle.loads(pickle.dumps(cell))) == loss(cell)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float64])
def test_other_dtypes(dtype):
    with jax.enable_x64(dtype == jnp.float64):
        outputs, state = dynamic_rnn(make("full_lstm"), X, LENGTHS, dtype=dtype)
    assert outputs.dtype == state.c.dtype == dtype
    tolerance = 2e-3 if dtype == jnp.bfloat16 else 4 * np.finfo(dtype).eps  # No output is above 0.15.
    np.testing.assert_allclose(
        np.asarray(outputs, float), reference("full_lstm", X, LENGTHS)[0], atol=tolerance
    )


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: rnn_cell.GRUCell(0), "num_units must be positive"),
        (lambda: rnn_cell.GRUCell(2.5), "num_units takes integers"),
        (lambda: rnn_cell.GRUCell(2, "tanh"), "activation must be callable"),
        (lambda: rnn_cell.GRUCell(2, bias_initializer=0), "bias_initializer must be callable"),
        (lambda: rnn_cell.GRUCell(2, name=1), "name must be a string"),
        (lambda: rnn_cell.GRUCell(2, seed=-1), "seed must not be negative"),
        (lambda: rnn_cell.GRUCell(2, weights=np.ones(2)), "weights must be a non-empty list"),
        (lambda: rnn_cell.GRUCell(2).build(3), "inputs_shape must be a shape"),
        (lambda: rnn_cell.GRUCell(2**30).build([1]), "above the limit"),
        (lambda: rnn_cell.GRUCell(2).zero_state(-1, "float32"), "batch_size must not be negative"),
        (lambda: rnn_cell.LSTMCell(2, cell_clip=-1), "cell_clip must be a number of at least 0"),
        (lambda: rnn_cell.LSTMCell(2, forget_bias=np.nan), "forget_bias must be a number"),
        (lambda: rnn_cell.LSTMCell(2, proj_clip=1), "needs num_proj"),
        (lambda: rnn_cell.MultiRNNCell([]), "non-empty list of cells"),
        (lambda: rnn_cell.MultiRNNCell([rnn_cell.GRUCell]), r"cells\[0\] must be an instance"),
        (lambda: rnn_cell.MultiRNNCell([make("gru")])(X[:, 0], ()), "a state for each of its 1 cells"),
        (lambda: rnn_cell.DeviceWrapper(make("gru"), "/cpu:9"), "This process has /device:CPU:0"),
        (
            lambda: make("gru")(X, np.ones((3, 3))),
            r"GRUCell: One step of inputs must have shape \[batch, depth",
        ),
        (lambda: make("gru")([[1, 2]], np.ones((1, 3))), "inputs must have a dtype of kind float"),
        (lambda: make("gru")(X[:, 0], np.ones((2, 3))), r"state must have shape \[3,3\]"),
        (lambda: make("gru")(X[:, 0], jnp.ones((3, 3), "float16")), "state has dtype float16"),
        (lambda: make("basic")(X[:, 0, :1], None), r"depth 1 need the weights kernel \[4,3\], bias \[3\]"),
        (lambda: make("basic_lstm")(X[:, 0], np.ones((3, 3))), r"state must be a pair \(c, h\)"),
        (lambda: jax.jit(lambda c: c(X[:, 0], None))(rnn_cell.GRUCell(1)), "on the original first"),
    ],
)
def test_bad_arguments(attempt, message):
    with pytest.raises(InvalidArgumentError, match=message):
        attempt()


@pytest.mark.parametrize("option", [{"reuse": True}, {"state_is_tuple": False}, {"num_unit_shards": 2}])
def test_options_without_a_meaning_are_refused(option):
    with pytest.raises(UnimplementedError, match=f"{next(iter(option))}=.* is not supported"):
        rnn_cell.LSTMCell(2, **option)
