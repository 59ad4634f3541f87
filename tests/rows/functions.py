"""Seeded functions of an array with rows, each a chain of steps that keep the rows apart or mix them."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


@jax.custom_vjp
def doubled_gradient(x):
    return x


doubled_gradient.defvjp(lambda x: (x, None), lambda _, grad: (2 * grad,))


@jax.custom_vjp
def centred_gradient(x):
    return x


centred_gradient.defvjp(lambda x: (x, None), lambda _, grad: (grad - grad.mean(0),))


def unproved_map(function, rows):
    """Maps a function over the rows in a way that is not known to keep them apart."""
    return jax.vmap(function)(jax.tree.map(lambda x: x[::-1], rows))[::-1]


def _layers(x, w, reverse=False):
    last, each = lax.scan(lambda x, bias: (jnp.tanh(x @ w + bias), x), x, w[:3], reverse=reverse)
    return last + each[0] / 2


def _convolved(x, w):
    return lax.conv_general_dilated(x[:, None], w[None, :1, :3], (1,), "SAME")[:, 0]


def _pooled(x, window):
    return lax.reduce_window(x, -np.inf, lax.max, window, (1, 1), "SAME")


def _noise(x):
    return jax.vmap(lambda key: jax.random.normal(key, (4,)))(jax.random.split(jax.random.key(1), len(x)))


# Each takes rows of 4 and a matrix of 4 by 4, and gives rows of 4.
APART = {
    "matrix": lambda x, w: jnp.tanh(x @ w),
    "matrix, transposed": lambda x, w: (w @ x.T).T / 2,
    "bias": lambda x, w: x + w[0] * jnp.exp(w[1, 1]),
    "by a total of the matrix": lambda x, w: x / jnp.linalg.norm(w),
    "softmax": lambda x, w: jax.nn.softmax(x * w[2]),
    "relu": lambda x, w: jax.nn.relu(x + w[0, 0]) + jax.nn.softplus(x),
    "custom_vjp": lambda x, w: doubled_gradient(x * w[3]),
    "checkpoint": lambda x, w: jax.checkpoint(lambda x: jnp.sin(x @ w))(x),
    "cond": lambda x, w: lax.cond(w[0, 0] > 0, lambda: jnp.cos(x), lambda: x * w[1]),
    "length": lambda x, w: x * 5 / len(x) + x.size / 100,
    "position": lambda x, w: x * jnp.arange(len(x), dtype=x.dtype)[:, None] / len(x),
    "noise": lambda x, w: x + jax.random.normal(jax.random.key(0), x.shape),
    "short noise": lambda x, w: (
        x + jax.random.bits(jax.random.key(0), x.shape, np.uint8).astype(x.dtype) / 99
    ),
    "a key for each row": lambda x, w: x * _noise(x),
    "sorted": lambda x, w: jnp.sort(jnp.cumsum(x, 1))[:, ::-1],
    "top": lambda x, w: jnp.tile(lax.top_k(x, 2)[0], (1, 2)),
    "along": lambda x, w: jnp.take_along_axis(x, x.argsort(1), 1),
    "looked up": lambda x, w: x + w[x.argmax(1)],
    "columns": lambda x, w: x.at[:, 1].set(x[:, 3]).at[:, np.array([0, 0])].add(x[:, 2:]),
    "pieces": lambda x, w: jnp.concatenate(jnp.split(x, 2, 1)[::-1], 1),
    "stacked": lambda x, w: jnp.stack([x, jnp.cos(x)]).mean(0) + jnp.unstack(x, axis=1)[0][:, None],
    "padded": lambda x, w: jnp.pad(x, ((0, 0), (1, 0)))[:, :4],
    "flattened": lambda x, w: jnp.sin(x.reshape(-1)).reshape(x.shape),
    "heads": lambda x, w: (x.reshape(-1, 2) @ w[:2, :2]).reshape(x.shape) / 2,
    "outer": lambda x, w: jnp.tanh(jax.vmap(lambda row: jnp.outer(row, row) @ row)(x)),
    "convolved": lambda x, w: _convolved(x, w) / 2,
    "pooled": lambda x, w: _pooled(x, (1, 2)),
    "a loop over the rows": lambda x, w: lax.map(lambda row: jnp.tanh(w @ row) * w[0] + row @ w / 4, x),
    "a loop over the columns": lambda x, w: lax.map(lambda pair: jnp.sin(x @ pair[0]) * pair[1], (w, x.T)).T,
    "layers": _layers,
    "layers, backwards": lambda x, w: _layers(x, w, reverse=True),
    "a loop in a loop": lambda x, w: lax.map(
        lambda row: lax.fori_loop(0, 3, lambda i, y: jnp.cos(y * w[i]), row), x
    ),
    "a sum in a loop": lambda x, w: lax.scan(lambda y, v: (y + jnp.sin(x * v), None), x, w)[0],
    "mapped scatter": lambda x, w: jax.vmap(lambda row: row.at[row.argmin()].add(1))(x),
}
MIXING = {
    "centred": lambda x, w: x - jnp.cos(x * w[0]).mean(0),
    "softmax": lambda x, w: jax.nn.softmax(x, 0),
    "cumsum": lambda x, w: jnp.cumsum(x, 0) / len(x),
    "rolled": lambda x, w: jnp.roll(x, 1, 0),
    "reversed": lambda x, w: x[::-1],
    "sorted": lambda x, w: jnp.sort(x, 0),
    "attention": lambda x, w: jnp.tanh(x @ x.T) @ x / len(x),
    "another row": lambda x, w: x[x.argmax(1) % len(x)],
    "first row": lambda x, w: x + x[0],
    "frozen row": lambda x, w: x.at[0].set(0),
    "shifted": lambda x, w: jnp.pad(x, ((1, 0), (0, 0)))[:-1],
    "reshaped": lambda x, w: x.T.reshape(x.shape),
    "twice": lambda x, w: jnp.tile(x, (2, 1)).reshape(-1, 2, 4).sum(1),
    "scanned": lambda x, w: lax.scan(lambda total, row: (total / 2 + row,) * 2, x[0] * 0, x)[1],
    "a running sum": lambda x, w: lax.scan(lambda total, row: (total + row,) * 2, w[0], x)[1] / len(x),
    "a sum by a loop": lambda x, w: x + lax.scan(lambda total, row: (total + row, None), w[0], x)[0] / len(x),
    "swapped in a loop": lambda x, w: (
        x + lax.scan(lambda pair, row: ((pair[1] + row, pair[0]), None), (w[0], w[1]), x)[0][0] / len(x)
    ),
    "rolled in a loop": lambda x, w: lax.fori_loop(0, 3, lambda _, y: jnp.roll(y, 1, 0), x),
    "pooled": lambda x, w: _pooled(x, (2, 1)),
    "convolved": lambda x, w: _convolved(x.T, w).T,
    "in a branch": lambda x, w: lax.cond(w[0, 0] == w[0, 0], lambda: x[::-1], lambda: x),
    "decides a branch": lambda x, w: lax.cond(x.sum() > 0, lambda: x, lambda: -x),
    "scattered": lambda x, w: jnp.zeros_like(x).at[x.argmax(1)].add(x),
}


def draw(rng, length=3, mixing=False):
    """Returns `f(x, w)`, and the names of its steps."""
    steps = [(name, APART[name]) for name in rng.choice(list(APART), length)]
    if mixing:
        name = rng.choice(list(MIXING))
        steps.insert(rng.integers(length + 1), (name, MIXING[name]))

    def function(x, w):
        for _, step in steps:
            x = step(x, w)
        return x

    return function, [str(name) for name, _ in steps]
