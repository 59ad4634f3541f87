"""What `xlaops report` times, and the benchmark too. A step takes its `ops` from xlaops or from plain JAX."""

import dataclasses
import functools
import types
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import xlaops
from xlaops._catalogue.plain import PLAIN
from xlaops._core.trees import split

_RATE = 0.1


def vjp_in_floats(step: Callable[..., Any], arrays: Sequence[jax.Array]) -> Any:
    """As `jax.vjp`, with the ids among `arrays` held fixed."""
    rest, floats = split(arrays, lambda x: x.dtype != np.int32)
    return jax.vjp(lambda *floats: step(*rest.join(floats)), *floats)


@dataclasses.dataclass(frozen=True)
class Ids:
    """Stands for uniform integers below `limit`."""

    shape: tuple[int, ...]
    limit: int


@dataclasses.dataclass(frozen=True)
class Job:
    """A step, and its arguments: `Ids`, or the shapes of float arrays. Gradients are taken in the floats."""

    label: str
    step: Callable[..., jax.Array]
    arguments: tuple[Any, ...]
    dtype: str = "float32"
    has_gradient: bool = True

    def draw(self) -> list[np.ndarray]:
        """Returns seeded arguments."""
        rng = np.random.default_rng(0)
        return [
            rng.integers(spec.limit, size=spec.shape, dtype=np.int32)
            if isinstance(spec, Ids)
            else rng.standard_normal(spec, np.float32).astype(self.dtype)
            for spec in self.arguments
        ]

    def with_gradient(self, ops: Any, *arrays: jax.Array) -> Any:
        """Returns the value and, unless the step takes its own, the gradient of half its sum of squares."""
        if not self.has_gradient:
            return self.step(ops, *arrays)
        value, pull_back = vjp_in_floats(functools.partial(self.step, ops), arrays)
        return value, pull_back(value)


def _network(ops: Any, x: jax.Array, kernel: jax.Array) -> jax.Array:
    def layers(x: jax.Array) -> jax.Array:
        for _ in range(2):
            x = lax.conv_general_dilated(x, kernel / 12, (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC"))
            x = PLAIN.nn.max_pool(jax.nn.relu(x), 3, 2, "SAME")
        return x

    return (xlaops.accelerate(layers) if ops is xlaops else layers)(x)


def _attention(ops: Any, x: jax.Array, senders: jax.Array, receivers: jax.Array) -> jax.Array:
    if ops is xlaops:
        edges = xlaops.sparse.Edges(senders, receivers, len(x), len(x))
        return edges.aggregate(x, "sum", edges.softmax(edges.dot(x, x) / 4))
    weights = ops.math.unsorted_segment_softmax((x[senders] * x[receivers]).sum(-1) / 4, receivers, len(x))
    return ops.math.unsorted_segment_sum(x[senders] * weights[..., None], receivers, len(x))


def _adagrad(gradient: jax.Array, state: jax.Array, _: Any = None) -> tuple[jax.Array, jax.Array]:
    state += gradient * gradient
    return -_RATE * gradient / (jnp.sqrt(state) + 1e-6), state


def _training(ops: Any, table: jax.Array, batches: jax.Array) -> jax.Array:
    """Several steps, in a loop that owns the table."""
    optimiser = xlaops.sparse.lazy(types.SimpleNamespace(init=jnp.zeros_like, update=_adagrad))

    def step(run: Any, ids: jax.Array) -> Any:
        (table, state), differentiate = run, (xlaops.sparse if ops is xlaops else jax).value_and_grad
        _, gradient = differentiate(lambda table: (table[ids] ** 2).mean())(table)
        if ops is xlaops:
            return optimiser.step(table, gradient, state), None
        change, state = _adagrad(gradient, state)
        return (table + change, state), None

    return lax.scan(step, (table, jnp.zeros_like(table)), batches)[0][0]


def _pool(how: str, shape: tuple[int, ...], size: int, stride: int, padding: str) -> Job:
    label = f"{how} pool {size}/{stride}, {'x'.join(map(str, shape))}"
    return Job(label, lambda ops, x: getattr(ops.nn, f"{how}_pool")(x, size, stride, padding), (shape,))


def _segments(how: str, width: int) -> Job:
    def step(ops: Any, x: jax.Array, ids: jax.Array) -> jax.Array:
        return getattr(ops.math, f"unsorted_segment_{how}")(x, ids, 10_000)

    return Job(f"segment {how}, 100000x{width}", step, ((100_000, width), Ids((100_000,), 10_000)))


_EDGES = Ids((100_000,), 5000)
# What `xlaops check` ends with.
SHORT_LIST = [
    _pool("max", (2, 32, 32, 32, 32), 3, 2, "SAME"),
    Job(
        "scatter update, 2097152",
        lambda ops, x, ids: ops.tensor_scatter_nd_update(x[:4096], ids, x),
        ((2**21,), Ids((2**21, 1), 4096)),
    ),
    _segments("sum", 48),
    _segments("max", 32),
]
REPORTED = [
    *SHORT_LIST,
    _pool("avg", (8, 96, 96, 32), 3, 1, "SAME"),
    _pool("max", (16, 24_000, 4), 30, 6, "VALID"),
    Job("gather, 50000x64", lambda ops, x, ids: ops.gather(x, ids), ((50_000, 64), Ids((50_000,), 50_000))),
    Job("CNN under accelerate, 16x64x64x16", _network, ((16, 64, 64, 16), (3, 3, 16, 16))),
    Job("attention over 20 neighbours, 5000x4x16", _attention, ((5000, 4, 16), _EDGES, _EDGES)),
    Job(
        "8 sparse steps of 4,096 ids, 500000x32",
        _training,
        ((500_000, 32), Ids((8, 4096), 500_000)),
        has_gradient=False,
    ),
]
