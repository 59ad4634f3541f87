"""Small cells, and a NumPy version of the built-in ones that walks one example at a time."""

import functools

import numpy as np

from xlaops.nn import rnn_cell

DEPTH, UNITS, PROJECTION = 2, 3, 4
FULL = {
    "use_peepholes": True,
    "cell_clip": 0.4,
    "num_proj": PROJECTION,
    "proj_clip": 0.15,
    "forget_bias": 0.3,
}

# The class, its options, and the shapes of its weights.
KINDS = {
    "basic": ("BasicRNNCell", {}, [(5, 3), (3,)]),
    "basic_lstm": ("BasicLSTMCell", {}, [(5, 12), (12,)]),
    "full_lstm": ("LSTMCell", FULL, [(6, 12), (12,), (3,), (3,), (3,), (3, 4)]),
    "gru": ("GRUCell", {}, [(5, 6), (6,), (5, 3), (3,)]),
}


class RunningSum(rnn_cell.RNNCell):
    state_size = output_size = 1

    def __call__(self, inputs, state):
        return state + inputs, state + inputs


def random(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).uniform(-1, 1, shape).astype(np.float32)


def weights_of(kind):
    return [random(*shape, seed=i) for i, shape in enumerate(KINDS[kind][2])]


def make(kind, weights=None):
    name, options, _ = KINDS[kind]
    return getattr(rnn_cell, name)(UNITS, weights=weights or weights_of(kind), **options)


def _sigmoid(x):
    return 1 / (1 + np.exp(-x))


def _basic(weights, x, state):
    return [np.tanh(x @ weights[0][:DEPTH] + state[0] @ weights[0][DEPTH:] + weights[1])]


def _gru(weights, x, state):
    (h,) = state
    gates = _sigmoid(x @ weights[0][:DEPTH] + h @ weights[0][DEPTH:] + weights[1])
    new = np.tanh(x @ weights[2][:DEPTH] + (gates[:UNITS] * h) @ weights[2][DEPTH:] + weights[3])
    return [new + gates[UNITS:] * (h - new)]


def _lstm(weights, x, state, *, forget_bias=1.0, cell_clip=np.inf, proj_clip=np.inf, **_):
    c, h = state
    peep_forget, peep_in, peep_out, projection = weights[2:] or (0, 0, 0, np.eye(UNITS))
    z = (x @ weights[0][:DEPTH] + h @ weights[0][DEPTH:] + weights[1]).reshape(4, UNITS)
    c = c * _sigmoid(z[2] + peep_forget * c + forget_bias) + np.tanh(z[1]) * _sigmoid(z[0] + peep_in * c)
    c = c.clip(-cell_clip, cell_clip)
    return [c, ((np.tanh(c) * _sigmoid(z[3] + peep_out * c)) @ projection).clip(-proj_clip, proj_clip)]


def reference(kind, inputs, lengths, reverse=False):
    """Returns the outputs, and a list of the parts of the last state."""
    step, widths = {
        "basic": (_basic, [UNITS]),
        "gru": (_gru, [UNITS]),
        "basic_lstm": (_lstm, [UNITS, UNITS]),
        "full_lstm": (functools.partial(_lstm, **FULL), [UNITS, PROJECTION]),
    }[kind]
    outputs, states = np.zeros((*inputs.shape[:2], widths[-1])), []
    for example, length in enumerate(lengths):
        state = [np.zeros(width) for width in widths]
        for t in sorted(range(length), reverse=reverse):
            state = step(weights_of(kind), inputs[example, t].astype(float), state)
            outputs[example, t] = state[-1]
        states.append(state)
    return outputs, [np.stack(part) for part in zip(*states, strict=True)]
