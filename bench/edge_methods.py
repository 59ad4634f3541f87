"""The rows of the graphs suite that time each method of `Edges` by itself, with each reduction."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bench import jax_side
from bench.contender import BOTH, FORWARD
from bench.graphs import Graph
from bench.plain_edges import PlainEdges
from bench.rows import OURS, Row
from bench.versus_jax import in_mode, require_close
from xlaops._tools.timer import Call, interleaved
from xlaops.sparse import Edges

GRAPHS = [Graph(180_000, 9000, 3, 8, "uniform"), Graph(180_000, 12_000, 4, 16, "skewed")]


def _message(sender: jax.Array, receiver: jax.Array, _: None) -> jax.Array:
    return jnp.tanh(sender - receiver)


# Each takes a reduction, the edges, and arrays of the named shapes.
_REDUCING: dict[str, tuple[Any, ...]] = {
    "reduce": (lambda how, edges, x: edges.reduce(x, how), "edges"),
    "aggregate": (lambda how, edges, x: edges.aggregate(x, how), "nodes"),
    "weighted aggregate": (lambda how, edges, x, w: edges.aggregate(x, how, w), "heads", "scores"),
    "propagate": (lambda how, edges, x, y: edges.propagate(_message, x, y, how=how), "nodes", "nodes"),
}
CALLS: dict[str, tuple[Any, ...]] = {
    f"{name} {how}": (functools.partial(call, how), *shapes)
    for name, (call, *shapes) in _REDUCING.items()
    for how in ("sum", "mean", "sqrt_n", "min", "max")
}
CALLS |= {
    "softmax": (lambda edges, x: edges.softmax(x), "scores"),
    "at_senders": (lambda edges, x: edges.at_senders(x), "nodes"),
    "at_receivers": (lambda edges, x: edges.at_receivers(x), "nodes"),
    "dot": (lambda edges, x, y: edges.dot(x, y), "heads", "heads"),
}


def _arrays(graph: Graph, names: list[str]) -> list[np.ndarray]:
    rng, wide = np.random.default_rng(0), graph.heads * graph.width
    shapes = {
        "edges": (graph.edges, wide),
        "scores": (graph.edges, graph.heads),
        "nodes": (graph.nodes, wide),
        "heads": (graph.nodes, graph.heads, graph.width),
    }
    return [rng.standard_normal(shapes[name], np.float32) for name in names]


def _row(label: str, mode: str, call: Any, arrays: Any, graph: Graph, prepared: bool, rounds: int) -> Row:
    _, senders, receivers = graph.draw()
    ids: Any = senders, receivers
    size = graph.nodes

    def made(senders: Any, receivers: Any) -> Edges:
        return Edges(senders, receivers, size, size)

    def plain(given: Any) -> PlainEdges:
        return PlainEdges(given[0], given[1], size)

    def step(make: Any, given: Any, *args: jax.Array) -> Any:
        return in_mode(functools.partial(call, make(given)), mode, args[mode == BOTH :])[0](*args)

    args = in_mode(functools.partial(call, plain(ids)), mode, arrays)[1]
    calls: dict[str, Call] = {}
    figures: dict[str, float] = {}
    for name, make, given in (
        (OURS, lambda x: x, (made if prepared else jax.jit(made))(*ids)),
        ("jax", plain, ids),
    ):
        calls[name], own = jax_side.compiled(functools.partial(step, make), *jax.device_put((given, *args)))
        figures |= {f"{name} {key}": own[key] for key in ("compile s", "temp MB")}
    require_close(label, calls[OURS](), calls["jax"]())
    return Row("graphs", label, mode, interleaved(calls, rounds), figures)


def edge_methods(wanted: Callable[[str], Any], rounds: int) -> Iterator[Row]:
    """Times each call forward and with its gradient, on `Edges` that were made of known or traced ids."""
    for (name, (call, *shapes)), prepared, graph in itertools.product(CALLS.items(), (True, False), GRAPHS):
        if wanted(label := f"{name}, {'prepared' if prepared else 'traced'}: {graph}"):
            for mode in (FORWARD, BOTH):
                yield _row(label, mode, call, _arrays(graph, shapes), graph, prepared, rounds)
