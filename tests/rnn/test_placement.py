"""Where the parts of an RNN run, as the profiler saw it."""

import gc

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import xlaops
import xlaops.testing
from tests.rnn.cells import RunningSum, make, random, reference, weights_of
from xlaops._runtime.devices.device import find_device
from xlaops.errors import InvalidArgumentError, UnimplementedError
from xlaops.nn import bidirectional_dynamic_rnn, dynamic_rnn, rnn_cell

HOST = "/device:CPU:1"
X, LENGTHS = random(3, 6, 2), [6, 0, 3]


@pytest.fixture(params=["cpu", "gpu"])
def other(request):
    if request.param == "gpu" and not xlaops.testing.is_gpu_available():
        pytest.skip("There is no GPU.")
    with jax.default_matmul_precision("highest"):
        yield xlaops.testing.gpu_device_name() if request.param == "gpu" else "/device:CPU:2"


def devices_running(metadata, program):
    stats = metadata.step_stats.dev_stats
    return {s.device for s in stats if any(program in node.name for node in s.node_stats)}


def profile(input_device, rnn_device=None, cell_device=None):
    cell = make("basic_lstm", list(map(xlaops.Variable, weights_of("basic_lstm"))))
    cell = rnn_cell.DeviceWrapper(cell, cell_device) if cell_device else cell
    x = jax.device_put(X, find_device(input_device))
    with xlaops.profiler.trace() as metadata, xlaops.device(rnn_device):
        outputs, state = dynamic_rnn(cell, x, LENGTHS, dtype="float32", chunk_size=3)
    np.testing.assert_allclose(outputs, reference("basic_lstm", X, LENGTHS)[0], atol=1e-5)
    assert outputs.device == state.c.device == find_device(rnn_device or input_device)
    return metadata


def test_rnn_and_cell_apart(other):
    metadata = profile("/cpu:3", HOST, other)
    assert devices_running(metadata, "rnn_stage_input") == {HOST}
    assert devices_running(metadata, "rnn_cell_steps") == {other}
    assert devices_running(metadata, "rnn_join_output") == {HOST}


def test_both_together_with_the_input_elsewhere(other):
    metadata = profile(other, HOST, HOST)
    assert devices_running(metadata, "rnn_") == devices_running(metadata, "rnn_cell_steps") == {HOST}
    assert other not in devices_running(metadata, "")


def test_with_nothing_declared_all_follows_the_input(other):
    metadata = profile(other)
    assert devices_running(metadata, "rnn_") == devices_running(metadata, "rnn_cell_steps") == {other}


def test_new_weights_are_made_beside_the_input():
    cell, x = rnn_cell.BasicRNNCell(2), jax.device_put(X, find_device("/cpu:3"))
    dynamic_rnn(cell, x, dtype=float)
    assert [w.value().device for w in cell.weights] == [x.device] * 2


def test_gradients_cross_devices(other):
    def loss(weights, x, device):
        cell = make("basic", weights)
        cell = rnn_cell.DeviceWrapper(cell, device) if device else cell
        outputs, state = dynamic_rnn(cell, x, LENGTHS, dtype="float32", chunk_size=3)
        return jnp.sum(outputs**2) + state.sum()

    weights = jax.device_put(weights_of("basic"), find_device("/cpu:3"))
    x = jax.device_put(X, find_device(HOST))
    with xlaops.profiler.trace() as metadata:
        grads = jax.grad(loss, (0, 1))(weights, x, other)
    assert devices_running(metadata, "rnn_cell_steps") == {other}
    assert devices_running(metadata, "rnn_stage_input") == {HOST}
    assert (grads[0][0].device, grads[1].device) == (weights[0].device, x.device)
    for a, b in zip(*map(jax.tree.leaves, (grads, jax.grad(loss, (0, 1))(weights, x, None))), strict=True):
        np.testing.assert_allclose(a, b, atol=1e-5)


@pytest.mark.parametrize(("time_major", "chunk_size"), [(False, 4), (True, 1), (False, None)])
def test_chunks_change_nothing(time_major, chunk_size):
    cell = rnn_cell.DeviceWrapper(RunningSum(), "/cpu:2")
    x = np.float32([[1, 2, 3, 4, 5, np.nan], [1, 2, 3, np.nan, np.nan, np.nan]])[..., None]
    outputs, states = bidirectional_dynamic_rnn(
        cell,
        cell,
        x.swapaxes(0, time_major * 1),
        [5, 3],
        dtype=float,
        time_major=time_major,
        chunk_size=chunk_size,
    )
    forward, backward = (y[..., 0].swapaxes(0, time_major * 1).tolist() for y in outputs)
    assert forward == [[1, 3, 6, 10, 15, 0], [1, 3, 6, 0, 0, 0]]
    assert backward == [[15, 14, 12, 9, 5, 0], [6, 5, 3, 0, 0, 0]]
    assert np.array_equal(states, [[[15], [6]]] * 2)


def test_other_transformations_cross_devices():
    def f(scale):
        cell, x = rnn_cell.DeviceWrapper(RunningSum(), "/cpu:2"), scale * jnp.ones((1, 2, 1))
        return jnp.sum(dynamic_rnn(cell, x, dtype=float, chunk_size=1)[0] ** 2)

    assert jax.jvp(jax.grad(f), (3.0,), (1.0,)) == (30, 10)


def test_a_differentiated_array_that_the_cell_closes_over_cannot_move():
    def f(scale):
        class Scaled(RunningSum):
            def __call__(self, inputs, state):
                return super().__call__(scale * inputs, state)

        return dynamic_rnn(rnn_cell.DeviceWrapper(Scaled(), "/cpu:2"), X[..., :1], dtype=float)[1].sum()

    with pytest.raises(InvalidArgumentError, match="closed over stays where it was made"):
        jax.grad(f)(jax.device_put(np.float32(1), find_device(HOST)))


def test_the_cells_device_keeps_no_sequence_for_the_backward_pass():
    target = find_device("/cpu:3")

    def held():
        gc.collect()
        return sum(x.nbytes for x in jax.live_arrays("cpu") if x.devices() == {target})

    def f(weights, x):
        cell = rnn_cell.DeviceWrapper(make("basic", weights), target)
        return dynamic_rnn(cell, x, dtype=float, chunk_size=500)[0]

    x, before = jax.device_put(random(4, 2000, 2), find_device(HOST)), held()
    outputs, backward = jax.vjp(f, weights_of("basic"), x)
    assert held() - before < x.nbytes / 20
    assert backward(outputs)[1].device == x.device


def test_layers_on_their_own_devices_train_their_variables():
    layers = [rnn_cell.BasicRNNCell(2, seed=seed) for seed in (0, 1)]
    spread = rnn_cell.MultiRNNCell([rnn_cell.DeviceWrapper(c, f"/cpu:{2 + i}") for i, c in enumerate(layers)])

    def loss(cell):
        return dynamic_rnn(cell, X, dtype=float)[0].sum()

    with xlaops.profiler.trace() as metadata:
        loss(spread).block_until_ready()
    assert devices_running(metadata, "rnn_cell_steps") == {"/device:CPU:2", "/device:CPU:3"}
    assert [w.value().device.id for w in spread.weights] == [2, 2, 3, 3]
    value, grads = xlaops.state.value_and_grad(loss, spread.weights)(spread)
    together = jax.tree.map(np.asarray, xlaops.state.read(rnn_cell.MultiRNNCell(layers)))
    expected = jax.value_and_grad(loss)(together)
    for a, b in zip([value, *grads], jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(a, b, atol=1e-5)


def test_one_step_of_a_wrapper_runs_on_its_device():
    x = jax.device_put(X[:, 0], find_device(HOST))
    for cell in (RunningSum(), make("basic", list(map(xlaops.Variable, weights_of("basic"))))):
        state = np.zeros((3, cell.state_size), np.float32)
        assert rnn_cell.DeviceWrapper(cell, "/cpu:2")(x, state)[0].device == find_device("/cpu:2")


def test_inside_jit_a_wrapper_must_name_the_programs_device():
    cell = rnn_cell.DeviceWrapper(RunningSum(), "/cpu:2")
    run = xlaops.function(lambda x: dynamic_rnn(cell, x, initial_state=x[:, 0])[1])
    with pytest.raises(UnimplementedError, match="XLA cannot move a computation"):
        run(X)
    with xlaops.device("/cpu:2"):
        assert run(X).device == find_device("/cpu:2")
