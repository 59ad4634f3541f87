"""Whole steps, as users write them. Each takes its ops from `ops`, which is xlaops or plain JAX."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from xlaops._catalogue.workloads import Ids, Job

Array = jax.Array


PROGRAMS: list[Job] = []


def _program(label: str, *arguments: Any, dtype: str = "float32") -> Callable[[Any], Any]:
    def register(step: Callable[..., Array]) -> Callable[..., Array]:
        PROGRAMS.append(Job(label, step, arguments, dtype))
        return step

    return register


def _dense(x: Array, weights: Array) -> Array:
    return x @ weights * weights.shape[0] ** -0.5


def _erode(ops: Any, x: Array) -> Array:
    lines = (np.eye(x.ndim - 2, dtype=int) * 2 + 1).tolist()
    first, *others = (ops.nn.max_pool(-x, line, 1, "SAME") for line in lines)
    for other in others:
        first = jnp.maximum(first, other)
    return -first


@_program("ten erosions, 1x48x48x48x1", (1, 48, 48, 48, 1))
def _erosions(ops: Any, x: Array) -> Array:
    for _ in range(10):
        x = _erode(ops, x)
    return x


@_program("soft skeleton, 4 rounds, 4x192x192x1", (4, 192, 192, 1))
def _soft_skeleton(ops: Any, x: Array) -> Array:
    x, skeleton = jax.nn.sigmoid(x), jnp.zeros_like(x)
    for _ in range(4):
        eroded = _erode(ops, x)
        ridge = jax.nn.relu(x - ops.nn.max_pool(eroded, 3, 1, "SAME"))
        x, skeleton = eroded, skeleton + jax.nn.relu(ridge - skeleton * ridge)
    return skeleton


@_program("five 3x3x3 dilations, 1x56x56x56x1", (1, 56, 56, 56, 1))
def _dilations(ops: Any, x: Array) -> Array:
    for _ in range(5):
        x = ops.nn.max_pool(x, 3, 1, "SAME")
    return x


@_program("five 3x3x3 blurs, 1x48x48x48x2", (1, 48, 48, 48, 2))
def _blurs(ops: Any, x: Array) -> Array:
    for _ in range(5):
        x = ops.nn.avg_pool(x, 3, 1, "SAME")
    return x


@_program("3x3 max of tanh(exp(sin x)), 4x96x96x16", (4, 96, 96, 16))
def _costly_input(ops: Any, x: Array) -> Array:
    return ops.nn.max_pool(jnp.tanh(jnp.exp(jnp.sin(x))), 3, 1, "VALID")


@_program("three pooling-mixer blocks, 4x28x28x64", (4, 28, 28, 64), (3, 64, 128), (3, 128, 64))
def _mixer(ops: Any, x: Array, ups: Array, downs: Array) -> Array:
    for up, down in zip(ups, downs, strict=True):
        normal = jax.nn.standardize(x)
        x += ops.nn.avg_pool(normal, 3, 1, "SAME") - normal
        x += _dense(jax.nn.gelu(_dense(jax.nn.standardize(x), up)), down)
    return x


@_program("pyramid of 5, 9 and 13 max pools, 4x20x20x128", (4, 20, 20, 128), (512, 128))
def _pyramid(ops: Any, x: Array, weights: Array) -> Array:
    return _dense(jnp.concatenate([x, *(ops.nn.max_pool(x, n, 1, "SAME") for n in (5, 9, 13))], -1), weights)


@_program(
    "3D U-Net step, 1x24x24x24x4", (1, 24, 24, 24, 4), (3, 3, 3, 4, 8), (3, 3, 3, 8, 8), (3, 3, 3, 16, 2)
)
def _unet(ops: Any, x: Array, first: Array, middle: Array, last: Array) -> Array:
    def convolve(x: Array, kernel: Array) -> Array:
        return jnp.tanh(
            lax.conv_general_dilated(
                x, kernel / 16, (1, 1, 1), "SAME", None, None, ("NDHWC", "DHWIO", "NDHWC")
            )
        )

    skip = convolve(x, first)
    low = convolve(ops.nn.max_pool(skip, 2, 2, "VALID"), middle)
    return convolve(jnp.concatenate([skip, low.repeat(2, 1).repeat(2, 2).repeat(2, 3)], -1), last)


@_program("envelope by 30/6 and 100/25 pools, 8x24000x4", (8, 24_000, 4))
def _envelope(ops: Any, x: Array) -> Array:
    return ops.nn.avg_pool(ops.nn.max_pool(jnp.abs(x), 30, 6, "VALID"), 100, 25, "SAME")


_EDGES = Ids((80_000,), 8000)


@_program("PNA layer, 80,000 edges of width 32", (8000, 32), (32, 32), (128, 32), _EDGES, _EDGES)
def _pna(ops: Any, nodes: Array, inner: Array, outer: Array, senders: Array, receivers: Array) -> Array:
    messages = ops.gather(_dense(nodes, inner), senders) + 0.1 * ops.gather(nodes, receivers)
    mean, square = (ops.math.unsorted_segment_mean(x, receivers, len(nodes)) for x in (messages, messages**2))
    low = ops.math.unsorted_segment_min(messages, receivers, len(nodes), fill_value=0.0)
    high = ops.math.unsorted_segment_max(messages, receivers, len(nodes), fill_value=0.0)
    return _dense(
        jnp.concatenate([mean, jnp.sqrt(jax.nn.relu(square - mean**2) + 0.01), low, high], -1), outer
    )


@_program("attention layer, 80,000 edges, 4 heads of 8", (8000, 32), (32, 32), (32, 8), _EDGES, _EDGES)
def _attention(ops: Any, nodes: Array, values: Array, keys: Array, senders: Array, receivers: Array) -> Array:
    scores = _dense(nodes, keys)
    logits = jax.nn.leaky_relu(ops.gather(scores[:, :4], senders) + ops.gather(scores[:, 4:], receivers))
    weights = ops.math.unsorted_segment_softmax(logits, receivers, len(nodes))
    messages = ops.gather(_dense(nodes, values).reshape(-1, 4, 8), senders) * weights[..., None]
    return ops.math.unsorted_segment_sum(messages, receivers, len(nodes))


@_program("forces from an energy, 80,000 edges", (8000, 3), (8000, 16), (16, 16), _EDGES, _EDGES)
def _forces(
    ops: Any, positions: Array, kinds: Array, weights: Array, senders: Array, receivers: Array
) -> Array:
    def energy(positions: Array) -> Array:
        squares = ((ops.gather(positions, senders) - ops.gather(positions, receivers)) ** 2).sum(
            -1, keepdims=True
        )
        messages = jnp.exp(-squares * jnp.linspace(0.1, 1, 16)) * ops.gather(kinds, senders)
        return jnp.tanh(_dense(ops.math.unsorted_segment_sum(messages, receivers, len(kinds)), weights)).sum()

    return -jax.grad(energy)(positions)


@_program("pillar encoder, 60,000 points into 128x128x32", (60_000, 4), (8, 32), Ids((60_000,), 128**2))
def _pillars(ops: Any, points: Array, weights: Array, cells: Array) -> Array:
    offsets = points - ops.gather(ops.math.unsorted_segment_mean(points, cells, 128**2), cells)
    features = _dense(jnp.concatenate([points, offsets], -1), weights)
    image = ops.math.unsorted_segment_max(features, cells, 128**2, fill_value=0.0).reshape(1, 128, 128, -1)
    return ops.nn.max_pool(image, 3, 2, "SAME")


def _scanned(how: str) -> Callable[..., Array]:
    def step(ops: Any, table: Array, updates: Array, index: Array) -> Array:
        scatter = getattr(ops, f"tensor_scatter_nd_{how}")
        return lax.scan(lambda table, xs: (scatter(table, *xs), None), table, (index, updates))[0]

    return step


for _how, _dtype in [("add", "float16"), ("add", "float32"), ("update", "float32")]:
    _label = f"scan of 100 {_how}s of 16 {_dtype} rows, 50000x64"
    _program(_label, (50_000, 64), (100, 16, 64), Ids((100, 16, 1), 50_000), dtype=_dtype)(_scanned(_how))
