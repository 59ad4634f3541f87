"""The loops: lengths, nests, layouts and transformations."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import xlaops
from tests.rnn.cells import RunningSum, make, random, reference, weights_of
from xlaops.errors import InvalidArgumentError, UnimplementedError
from xlaops.nn import bidirectional_dynamic_rnn, dynamic_rnn, rnn_cell
from xlaops.testing import compute_gradient_error, run_in_eager_and_xla_modes

X, LENGTHS = random(4, 5, 2), np.array([5, 0, 3, 1], np.int32)


@run_in_eager_and_xla_modes
def test_running_sum_in_both_directions():
    x = [[[1.0], [2.0], [50.0]]]
    outputs, states = bidirectional_dynamic_rnn(RunningSum(), RunningSum(), x, [2], dtype="float32")
    assert [y.ravel().tolist() for y in outputs] == [[1, 3, 0], [3, 2, 0]]
    assert [state.item() for state in states] == [3, 3]


def test_time_major_with_initial_states():
    x = np.float32([[1, 10], [2, 20], [3, 30]])[..., None]
    outputs, states = bidirectional_dynamic_rnn(
        RunningSum(), RunningSum(), x, [2, 0], [[100.0], [200.0]], [[300.0], [400.0]], time_major=True
    )
    assert [y[..., 0].T.tolist() for y in outputs] == [[[101, 103, 0], [0] * 3], [[303, 302, 0], [0] * 3]]
    assert [state.ravel().tolist() for state in states] == [[103, 200], [303, 400]]


@pytest.mark.parametrize(
    "lengths", [[2**70, -(2**70)], np.array([2**32, 0]), jnp.int8([127, -1]), jnp.uint32([2**32 - 1, 0])]
)
def test_lengths_are_clipped_and_never_wrapped(lengths):
    assert dynamic_rnn(RunningSum(), np.ones((2, 3, 1)), lengths, dtype=float)[1].tolist() == [[3], [0]]


def test_empty_sequences_and_batches():
    outputs, state = dynamic_rnn(RunningSum(), np.ones((1, 0, 1)), [0], [[7.0]])
    assert (outputs.shape, state.tolist()) == ((1, 0, 1), [[7]])
    assert dynamic_rnn(make("gru"), np.ones((0, 3, 2)), [], dtype=float)[0].shape == (0, 3, 3)


class Normalising(rnn_cell.RNNCell):
    """Its derivative is NaN for an input of zeros."""

    state_size = output_size = 2

    def __init__(self, scale):
        self.scale = scale

    def __call__(self, inputs, state):
        state = state + self.scale * inputs / jnp.linalg.norm(inputs, axis=1, keepdims=True)
        return state, state


@pytest.mark.parametrize(
    ("cell", "lengths"), [(make("basic_lstm"), LENGTHS), (Normalising(np.float32(2)), LENGTHS.clip(1))]
)
def test_nan_in_the_padding_reaches_nothing(cell, lengths):
    @jax.jit
    def everything(x):
        def loss(cell, x):
            result = bidirectional_dynamic_rnn(cell, cell, x, lengths, dtype="float32")
            return sum(jnp.sum(y**2) for y in jax.tree.leaves(result)), result

        return jax.grad(loss, (0, 1), has_aux=True)(cell, x)

    padded = np.arange(5) >= lengths[:, None]
    dirty, clean = everything(np.where(padded[..., None], np.nan, X)), everything(X)
    for a, b in zip(jax.tree.leaves(dirty), jax.tree.leaves(clean), strict=True):
        assert np.isfinite(a).all() and np.array_equal(a, b)
    assert not dirty[0][1][padded].any()


def test_nested_inputs_states_and_outputs():
    table = xlaops.Variable([[1.0, 2.0], [10.0, 20.0]])

    class Nested(rnn_cell.RNNCell):
        state_size = {"sum": 2, "seen": (jax.ShapeDtypeStruct((), np.int32),)}  # noqa: RUF012

        def __call__(self, inputs, state):
            ids, extras = inputs
            total = state["sum"] + xlaops.gather(table, ids) * extras["weight"][:, None]
            return {"sum": total, "ids": [ids]}, {"sum": total, "seen": (state["seen"][0] + 1,)}

    inputs = ([[1, 0, 1]], {"weight": [[2.0, 3.0, 4.0]]})
    result = jax.tree.map(lambda x: x.tolist(), dynamic_rnn(Nested(), inputs, [2], dtype="float32"))
    assert result[0] == {"sum": [[[20, 40], [23, 46], [0, 0]]], "ids": [[[1, 0, 0]]]}
    assert result[1] == {"sum": [[23, 46]], "seen": ([2],)}


def test_a_plain_pair_is_an_lstm_state():
    zeros = np.zeros((4, 3))
    state = dynamic_rnn(make("basic_lstm"), X, initial_state=(zeros, zeros))[1]
    np.testing.assert_allclose(state.h, reference("basic_lstm", X, [5] * 4)[1][1], atol=1e-5)


def test_a_cell_may_write_its_variables_and_change_its_attributes():
    class Counting(RunningSum):
        def __init__(self):
            self.calls, self.gain, self.step = xlaops.Variable(0), xlaops.Variable(2.0), 1

        def __call__(self, inputs, state):
            self.calls.assign_add(self.step)
            return super().__call__(self.gain.value() * inputs, state)

    cell = Counting()

    def loss():
        return dynamic_rnn(cell, np.ones((1, 3, 1)), dtype=float)[1].sum()

    assert xlaops.state.value_and_grad(loss, cell.gain)() == (6, 3)
    cell.step = 10
    assert (loss(), cell.calls.numpy()) == (6, 33)


def last_state(weights, x, lengths=None):
    return dynamic_rnn(make("gru", weights), x, lengths, dtype="float32")[1]


def test_gradients_match_differences():
    def f(x, kernel, state):
        cell = make("basic", [kernel, np.zeros(3)])
        return bidirectional_dynamic_rnn(cell, cell, x, [2, 1], state, state)

    assert compute_gradient_error(jax.jit(f), [random(2, 2, 2), random(5, 3), random(2, 3)]) < 1e-3


def test_the_program_does_not_grow_with_the_sequence():
    def lines(steps):
        f = jax.jit(jax.grad(lambda *args: last_state(*args).sum()))
        x = jax.ShapeDtypeStruct((4, steps, 2), np.float32)
        return f.lower(weights_of("gru"), x, LENGTHS).as_text().count("\n")

    assert lines(7) == lines(100_000)


def test_without_lengths_nothing_is_masked():
    program = str(jax.make_jaxpr(lambda x: dynamic_rnn(make("basic_lstm"), x, dtype="float32"))(X))
    assert (program.count("scan["), program.count("dot_general"), program.count("select_n")) == (1, 1, 0)


def test_eager_calls_with_new_cells_trace_once():
    traces = []

    class Logged(Normalising):
        def __call__(self, inputs, state):
            traces.append(self)
            return super().__call__(inputs, state)

    states = [dynamic_rnn(Logged(np.float32(scale)), X, dtype=float)[1] for scale in (1, 2)]
    assert len(traces) == 1 and np.array_equal(2 * states[0], states[1])


@pytest.mark.parametrize("how", ["auto", "explicit", "shard_map"])
def test_a_sharded_batch(how):
    kind = jax.sharding.AxisType.Auto if how == "auto" else jax.sharding.AxisType.Explicit
    mesh = jax.make_mesh((2,), ("batch",), (kind,), devices=jax.devices("cpu")[2:])
    x, lengths = jax.device_put((X, LENGTHS), jax.NamedSharding(mesh, jax.P("batch")))
    weights = weights_of("gru") if how == "shard_map" else list(map(xlaops.Variable, weights_of("gru")))

    def f(x, lengths):
        return last_state(weights, x, lengths)

    if how == "shard_map":
        f = jax.jit(jax.shard_map(f, mesh=mesh, out_specs=jax.P("batch")))
    state = f(x, lengths)
    np.testing.assert_allclose(state, reference("gru", X, LENGTHS)[1][0], atol=1e-5)
    assert state.sharding.spec[0] == "batch"


def test_export_with_symbolic_batch_and_time():
    shape = jax.export.symbolic_shape("b, t, 2")
    specs = jax.ShapeDtypeStruct(shape, np.float32), jax.ShapeDtypeStruct(shape[:1], np.int32)
    f = jax.jit(lambda x, lengths: last_state(weights_of("gru"), x, lengths))
    exported = jax.export.export(f, platforms=["cpu", "cuda", "tpu"])(*specs)
    np.testing.assert_allclose(exported.call(X, LENGTHS), reference("gru", X, LENGTHS)[1][0], atol=1e-5)


class Returning(RunningSum):
    def __init__(self, result):
        self.result = result

    def __call__(self, inputs, state):
        return self.result(state)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"cell": lambda x, s: (x, s)}, "cell must be an instance of a subclass"),
        ({"cell": Returning(lambda s: s)}, r"must return a pair \(output, new_state\)"),
        ({"cell": Returning(lambda s: (s, s[0]))}, r"turned float32\[2,1\] into float32\[1\]"),
        (
            {"cell": Returning(lambda s: (s.T, s)), "sequence_length": [1, 1]},
            "must start with the batch size",
        ),
        ({"inputs": [1.0, 2.0]}, r"start with the same \[batch, time\] dimensions, but got \[2\]"),
        ({"inputs": (np.ones((2, 3)), np.ones((2, 4)))}, r"but got \[2,3\], \[2,4\]"),
        ({"inputs": None}, "but got none"),
        ({"inputs": [[1.0], [1.0, 2.0]]}, "rectangular"),
        ({"inputs": np.array([["a"]])}, "inputs must have a dtype of kind"),
        ({"sequence_length": 2}, r"sequence_length must have shape \[2\]"),
        ({"sequence_length": [1.5, 2]}, "sequence_length must be integers"),
        ({"dtype": None}, "Pass initial_state, or the dtype"),
        ({"dtype": "real"}, "dtype must be a bool"),
        ({"initial_state": np.ones((1, 1))}, "must keep the shapes and dtypes of its state"),
        ({"time_major": "yes"}, "time_major must be True or False"),
        ({"scope": 1}, "scope must be a string"),
        ({"chunk_size": 0}, "chunk_size must be positive"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(InvalidArgumentError, match=f"dynamic_rnn: .*{message}"):
        dynamic_rnn(**{"cell": RunningSum(), "inputs": np.ones((2, 3, 1)), "dtype": float, **arguments})


def test_an_unfinished_subclass_is_told_what_it_lacks():
    class Unfinished(rnn_cell.RNNCell):
        pass

    with pytest.raises(UnimplementedError, match="must set state_size"):
        dynamic_rnn(Unfinished(), X, dtype=float)
    with pytest.raises(UnimplementedError, match="must define __call__"):
        dynamic_rnn(Unfinished(), X, initial_state=X[:, 0])
