"""Random programs of JAX's own primitives. A step takes a generator and a shape, and returns a function."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from xlaops._compat.versions import OLD_CPU_COMPILER

MODES = ["clip", "drop", "promise_in_bounds"]


def pick(rng, *options):
    return options[rng.integers(len(options))]


def values(rng, shape):
    """Many ties, and sums that are exact."""
    return rng.integers(-2, 4, shape).astype(np.float32)


def ids(rng, shape, size, mode):
    """Negative and bad ones too, unless the mode promises that there are none."""
    reach = 0 if mode == "promise_in_bounds" else pick(rng, 0, 2, size + 2)
    return rng.integers(-reach, size + reach, shape).astype(pick(rng, np.int32, np.int32, np.int8))


def maybe_traced(rng, array):
    """Returns a function that gives the array, as a constant or in a way that hides it."""
    return pick(rng, lambda: jnp.asarray(array), lambda: lax.optimization_barrier(array))


def window(rng, shape, least=1):
    identity, op = pick(rng, (-np.inf, lax.max), (np.inf, lax.min), (0.0, lax.add))
    taps = [pick(rng, 1, 1, 2, 3, 5) for _ in shape]
    taps[0] = max(taps[0], least)  # A window of one cell is never rewritten.
    strides = [pick(rng, 1, 1, 2, 3, k) for k in taps]
    dilations = [pick(rng, 1, 2) for _ in shape] if rng.random() < 0.2 else [1] * len(shape)
    padding = []
    for size, k, d in zip(shape, taps, dilations, strict=True):
        extent = (k - 1) * d + 1
        before = int(rng.integers(extent))
        padding.append((before, max(int(rng.integers(extent)), extent - size - before)))
    padding = pick(rng, padding, "SAME")
    return lambda x: lax.reduce_window(x, identity, op, taps, strides, padding, None, dilations)


def odd_window(rng, shape):
    """A sum with padding that is negative or wider than a window, or over a dilated input."""
    taps = [pick(rng, 1, 2, 3) for _ in shape]
    padding = [(pick(rng, -1, 0, 3), 4) for _ in shape]
    spread = [pick(rng, 1, 1, 1, 2) for _ in shape]
    return lambda x: lax.reduce_window(x, 0.0, lax.add, taps, taps, padding, spread)


def _index(rng, shape, mode):
    """What goes inside the brackets of `x.at[...]`."""
    count, index = pick(rng, (7,), (3, 4)), []
    for size in shape:
        kind = pick(rng, "ids", "whole", "whole", "part")
        if kind == "ids":
            index.append(maybe_traced(rng, ids(rng, count, size, mode)))
        else:
            index.append(slice(None) if kind == "whole" else slice(size // 2, size))
    if not any(map(callable, index)):
        index[0] = maybe_traced(rng, ids(rng, count, shape[0], mode))
    return lambda: tuple(part() if callable(part) else part for part in index)


def gather(rng, shape):
    mode = pick(rng, *MODES)
    index = _index(rng, shape, mode)
    fill = {"fill_value": pick(rng, 0, 2)} if mode == "drop" else {}
    return lambda x: x.at[index()].get(mode=mode, **fill)


def scatter(rng, shape):
    how, mode = pick(rng, "set", "add", "subtract", "min", "max", "max"), pick(rng, *MODES)
    if OLD_CPU_COMPILER and how in ("min", "max") and mode == "clip":
        mode = "drop"  # JAX 0.10 counts the ties of a clipped index as if it were dropped, and divides by 0.
    index = _index(rng, shape, mode)
    noise = values(rng, jax.eval_shape(lambda x: x[index()], np.zeros(shape, np.float32)).shape)
    start = pick(rng, lambda x: x, jnp.zeros_like)

    def step(x):
        updates = jnp.resize(x, noise.shape) * noise
        return getattr(start(x).at[index()], how)(updates, mode=mode)

    return step


def moving_windows(rng, shape):
    """A scatter of windows that start anywhere and can overlap."""
    op = pick(rng, lax.scatter_add, lax.scatter_max, lax.scatter_min)
    mode, sizes = pick(rng, "clip", "drop"), [int(rng.integers(1, size + 1)) for size in shape]
    if OLD_CPU_COMPILER and op is not lax.scatter_add:
        mode = "drop"  # As in `scatter`.
    starts = np.stack([ids(rng, 4, size, mode).astype(np.int32) for size in shape], -1)
    dims = lax.ScatterDimensionNumbers(tuple(range(1, len(shape) + 1)), (), tuple(range(len(shape))))
    return lambda x: op(x, starts, jnp.resize(x, (4, *sizes)) + 1, dims, mode=mode)


def batched_scatter(rng, shape):
    how, index = pick(rng, "set", "add", "max"), ids(rng, (shape[0], 6), 4, "drop")

    def each(row, index):
        return getattr(jnp.zeros((4, *row.shape)).at[index], how)(jnp.stack([row, -row, row + 1] * 2))

    return lambda x: jax.vmap(each)(x, index)


def chain(rng, shape):
    """A gather of rows, perhaps scaled, and their sums."""
    modes, segments, edges = [pick(rng, *MODES) for _ in "ab"], pick(rng, 3, 6), 30 + shape[0]
    senders = maybe_traced(rng, ids(rng, edges, shape[0], modes[0]))
    receivers = maybe_traced(rng, ids(rng, edges, segments, modes[1]))
    scalings = [pick(rng, "by x", "by a constant", "over") for _ in range(rng.integers(3))]
    start, wide = values(rng, (segments, *shape[1:], 8)), values(rng, 8)
    read = pick(rng, lambda x: x.at[senders()].get(mode=modes[0], fill_value=1), lambda x: x[senders()])

    def step(x):
        rows, each = read(x[..., None] * wide), jnp.resize(x, (edges, *[1] * x.ndim))
        for scaling in scalings:
            rows = {"by x": each * rows, "by a constant": rows * 2, "over": rows / (each**2 + 1)}[scaling]
        return jnp.asarray(start).at[receivers()].add(rows, mode=modes[1]).sum(-1)

    return step


def convolution(rng, shape):
    """In any layout, with either dilation, either kind of groups and negative padding. Both sides vary."""
    rank, groups, by_batch = pick(rng, 1, 2, 2, 3), pick(rng, 1, 1, 2, 3), rng.random() < 0.3
    strides, spacings, dilations, taps = rng.choice([1, 1, 2, 3], (4, rank)).tolist()
    batch, ins, outs = (pick(rng, 1, 2, 3) for _ in range(3))
    sides = [batch * groups, ins] if by_batch else [batch, ins * groups]
    shapes = [*sides, *rng.integers(7, 10, rank)], [outs * groups, ins, *taps]
    numbers = lax.ConvDimensionNumbers(*(tuple(rng.permutation(rank + 2).tolist()) for _ in range(3)))
    noises = [np.moveaxis(values(rng, s), range(rank + 2), o) for s, o in zip(shapes, numbers, strict=False)]
    padding = [(int(before), int(after) + 2) for before, after in rng.integers(-2, 3, (rank, 2))]
    counts = (1, groups) if by_batch else (groups, 1)
    reverses = rng.random() < 0.3  # As `jnp.convolve` does, and an input gradient.

    def step(x):
        a, b = (jnp.resize(x, noise.shape) * noise for noise in noises)
        b = lax.rev(b, numbers.rhs_spec[2:]) if reverses else b
        y = lax.conv_general_dilated(a, b, strides, padding, spacings, dilations, numbers, *counts)
        return jnp.pad(y.ravel(), (0, -y.size % x.size)).reshape(-1, *x.shape).sum(0) / 64

    return step


def _pooled(x):
    return lax.reduce_window(x, -np.inf, lax.max, (1, 1, 2, 3), (1, 1, 1, 2), "SAME")


def _averaged(x):
    return lax.reduce_window(x, 0.0, lax.add, (1, 1, 3, 2), (1, 1, 2, 1), "SAME") / 4


# What may stand between two convolutions with channels first. Each keeps the number of channels.
BETWEEN = {
    "relu": jax.nn.relu,
    "bias": lambda x: x + np.arange(x.shape[1], dtype=np.float32)[:, None, None],
    "batch norm": lambda x: x - x.max((0, 2, 3), keepdims=True),
    "layer norm": lambda x: x - x.sum(1, keepdims=True) / 8,
    "max pool": _pooled,
    "average pool": _averaged,
    "pad": lambda x: lax.pad(x, 1.0, [(0, 0, 0), (1, -1, 0), (0, 1, 0), (1, 0, 1)]),
    "wrap": lambda x: jnp.pad(x, [(0, 0), (0, 0), (1, 2), (0, 1)], "wrap"),
    "flip": lambda x: jnp.flip(x, (1, 3)),
    "swap halves": lambda x: jnp.concatenate(jnp.split(x, 2, 1)[::-1], 1),
    "stride": lambda x: lax.slice(x, (0, 0, 1, 0), x.shape, (1, 1, 1, 2)),
    "upsample": lambda x: jnp.repeat(x, 2, 2),
    "transpose": lambda x: x.transpose(2, 1, 3, 0).transpose(3, 1, 2, 0),
    "vmap": jax.vmap(lambda x: x[None].squeeze(0) * 2),
    "group norm": lambda x: (y := x.reshape(len(x), 2, -1), (y - y.max(2, keepdims=True)))[1].reshape(
        x.shape
    ),
    "cumsum": lambda x: jnp.cumsum(x, 1) / 4,
}


def network(rng, shape, between=None):
    """Layers with channels first, which `accelerate` may keep last from one to the next."""
    between = between or [pick(rng, *BETWEEN) for _ in range(3)]
    noise, filters = values(rng, (2, 8, 5, 6)), values(rng, (5, 8, 8, 3, 2)) / 16

    def step(x):
        y = jnp.resize(x, noise.shape) * noise
        for i, w in enumerate(filters):
            y = lax.conv(y, w * jnp.resize(x, w.shape), (1, 1), "SAME")
            for name in between if i == 1 else ():
                y = BETWEEN[name](y)
        return jnp.resize(y.sum((0, 2)), x.shape)

    return step


STEPS = [window, odd_window, gather, scatter, moving_windows, batched_scatter, chain, convolution, network]


def _with_custom_jvp(f):
    g = jax.custom_jvp(f)
    g.defjvp(lambda x, dx: (g(*x), 2 * jax.jvp(f, x, dx)[1]))
    return g


def _with_custom_vjp(f):
    g = jax.custom_vjp(f)
    g.defvjp(lambda x: (f(x), x), lambda x, grad: (3 * jax.vjp(f, x)[1](grad)[0],))
    return g


def _in_while_loop(f):
    def g(x):
        start = 0, jnp.zeros_like(jax.eval_shape(f, x))
        return lax.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, c[1] + f(x)), start)[1]

    return g


NESTINGS = {
    "bare": lambda f: f,
    "jit": jax.jit,
    "checkpoint": jax.checkpoint,
    "vmap": lambda f: lambda x: jax.vmap(f, out_axes=-1)(jnp.stack([x, 1 - x])).sum(-1),
    "scan": lambda f: lambda x: lax.scan(lambda c, y: (c, f(y + c)), 1.0, jnp.stack([x, -x]))[1].sum(0),
    "cond": lambda f: lambda x: lax.cond(x.sum() > 0, f, lambda x: 2 * f(-x), x),
    "while_loop": _in_while_loop,
    "custom_jvp": _with_custom_jvp,
    "custom_vjp": _with_custom_vjp,
}


def drawn(seed, *steps, nestings=("bare",)):
    """Returns the steps one after another, and an argument."""
    rng = np.random.default_rng(seed)
    x = values(rng, [pick(rng, 2, 3, 5, 8) for _ in range(pick(rng, 1, 2, 2, 3))])
    functions, shape = [], x.shape
    for step in steps:
        functions.append(NESTINGS[pick(rng, *nestings)](step(rng, shape)))
        shape = jax.eval_shape(functions[-1], np.zeros(shape, np.float32)).shape

    def program(x):
        for function in functions:
            x = function(x)
        return x

    return program, jnp.asarray(x)
