"""State that the batch shares, padding that must not show, and cells that change between calls."""

import dataclasses
import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import xlaops
from tests.rnn.cells import RunningSum
from xlaops.errors import InvalidArgumentError
from xlaops.nn import bidirectional_dynamic_rnn, dynamic_rnn, rnn_cell


def padded(rows, extra):
    return np.pad(np.float32(rows), [(0, 0), (0, extra)], constant_values=np.nan)[..., None]


class Logging(rnn_cell.RNNCell):
    def __call__(self, inputs, state):
        time, log = state
        return inputs, (time + 1, log.write(time, inputs[:, 0]))


@pytest.mark.parametrize("extra", [0, 1, 2])
def test_a_tensor_array_is_shared_whatever_its_size(extra):
    start = jnp.int32(0), xlaops.TensorArray("float32", 2 + extra, element_shape=[2])
    time, log = dynamic_rnn(Logging(), padded([[1, 2], [3, 4]], extra), [2, 1], start)[1]
    assert time == 2 and log.stack()[0].tolist() == [1, 3] and log.stack()[1, 0] == 2
    assert not log.stack()[2:].any()


class Clocked(rnn_cell.RNNCell):
    def __call__(self, inputs, time):
        return inputs + 100 * time, time + 1


@pytest.mark.parametrize("extra", [0, 2])
@pytest.mark.parametrize("placed", [False, True])
def test_a_counter_starts_at_each_examples_last_step_going_backward(extra, placed):
    cell = rnn_cell.DeviceWrapper(Clocked(), "/cpu:1") if placed else Clocked()
    zero = np.float32(0)
    x = padded([[1, 2, 0], [1, 2, 3]], extra)
    outputs, states = bidirectional_dynamic_rnn(cell, cell, x, [2, 3], zero, zero, chunk_size=2)
    assert outputs[0][:, :3, 0].tolist() == [[1, 102, 0], [1, 102, 203]]
    assert outputs[1][:, :3, 0].tolist() == [[101, 2, 0], [201, 102, 3]]
    assert states == (3, 3) and not outputs[1][:, 3:].any()


def test_padding_writes_no_variable_and_gives_no_scalar_output():
    calls = xlaops.Variable(0)

    class Counting(RunningSum):
        def __call__(self, inputs, state):
            return calls.assign_add(1).value(), state + inputs

    assert dynamic_rnn(Counting(), padded([[1, 2]], 2), [2], dtype="float32")[0].tolist() == [1, 2, 0, 0]
    assert calls.numpy() == 2


def test_an_empty_example_leaves_the_gradient_finite():
    class Normalising(RunningSum):
        def __call__(self, inputs, state):
            return (state + self.gain * inputs / jnp.linalg.norm(inputs, axis=1, keepdims=True),) * 2

    def loss(gain):
        cell = Normalising()
        cell.gain = gain
        return dynamic_rnn(cell, padded([[0, 0], [3, 4]], 1), [0, 2], dtype="float32")[1].sum()

    assert jax.grad(loss)(jnp.float32(1)) == 2


class Undeclared(rnn_cell.RNNCell):
    def __call__(self, inputs, state):
        return inputs, (state[0] + inputs, *(x + 1 for x in state[1:]))


def test_state_that_must_follow_the_batch_needs_no_declaration():
    (total,) = dynamic_rnn(Undeclared(), padded([[1, 2], [3, 4]], 0), [2, 1], (np.zeros((2, 1)),))[1]
    assert total.tolist() == [[3], [3]]


@pytest.mark.parametrize("size", [2, 3])
def test_ambiguous_state_is_refused_whether_or_not_its_size_matches(size):
    x, start = padded([[1, 2], [3, 4]], 0), (np.zeros((2, 1)), np.zeros(size))
    cell = Undeclared()
    assert dynamic_rnn(cell, x, None, start)[1][1].tolist() == [2] * size
    for cell.state_size in (None, (1, size)):
        with pytest.raises(InvalidArgumentError, match=r"unclear whether state\[1\].*Undeclared.state_size"):
            dynamic_rnn(cell, x, [2, 1], start)
    cell.state_size = (1, jax.ShapeDtypeStruct((), np.float32))
    assert dynamic_rnn(cell, x, [2, 1], (start[0], np.zeros(2)))[1][1].tolist() == [2, 1]


@dataclasses.dataclass(slots=True)
class Options:
    scale: float = 1.0


class Reading(RunningSum):
    """Multiplies by whatever `read(self)` finds."""

    def __init__(self, read, options=None):
        self.read, self.options = read, options

    def __call__(self, inputs, state):
        return inputs * float(self.read(self)), state


SETTINGS = {"scale": 1.0}


def changes():
    spaces, array, options = types.SimpleNamespace(inner=Options()), np.ones(1), Options()

    class Own(Reading):
        scale = 1.0

    yield Reading(lambda c: c.options.inner.scale, spaces), functools.partial(setattr, spaces.inner, "scale")
    yield Reading(lambda c: c.options.x[0], types.SimpleNamespace(x=array)), array.fill
    yield Reading(lambda c: options.scale), functools.partial(setattr, options, "scale")
    yield Own(lambda c: c.scale), functools.partial(setattr, Own, "scale")
    yield Reading(lambda c: SETTINGS["scale"]), functools.partial(SETTINGS.__setitem__, "scale")


@pytest.mark.parametrize("i", range(5), ids=["nested", "array", "closure", "class", "global"])
def test_a_change_in_what_a_cell_reads_is_seen(i):
    cell, change = list(changes())[i]
    stack = rnn_cell.MultiRNNCell([cell])
    for scale in (1.0, 5.0, 1.0):
        change(scale)
        assert [dynamic_rnn(c, [[[2.0]]], dtype="float32")[0].item() for c in (cell, stack)] == [
            2 * scale
        ] * 2
