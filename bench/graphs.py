"""The graphs suite: training steps of attention, a learned filter, and forces through that filter."""

import functools
import importlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from bench import jax_side
from bench.plain_edges import PlainEdges
from bench.rows import OURS, Row
from bench.versus_jax import require_close
from xlaops._tools.timer import Burst, Call, interleaved
from xlaops.sparse import Edges

Array = jax.Array
BASIS = np.linspace(0, 2, 16, dtype=np.float32)


class Graph(NamedTuple):
    """Edges between nodes that have `heads` rows of `width` each."""

    edges: int
    nodes: int
    heads: int
    width: int
    spread: str

    def __str__(self) -> str:
        return f"{self.edges:,} {self.spread} edges, {self.nodes:,} nodes, {self.heads}x{self.width}"

    def draw(self) -> tuple[dict[str, np.ndarray], np.ndarray, np.ndarray]:
        """Returns what is trained, and the two ends of the edges, none of which is a loop."""
        rng, wide = np.random.default_rng(0), self.heads * self.width
        ranks = rng.random(self.edges) ** (3 if self.spread == "skewed" else 1)
        receivers = rng.permutation(self.nodes)[(ranks * self.nodes).astype(int)]
        senders = (receivers + rng.integers(1, self.nodes, size=self.edges)) % self.nodes
        shapes: dict[str, Any] = dict.fromkeys(("query", "key", "value"), (wide, self.heads, self.width))
        shapes |= {"inner": (len(BASIS), 32), "outer": (32, wide)}
        params = {
            name: rng.standard_normal(shape, np.float32) / shape[0] ** 0.5 for name, shape in shapes.items()
        }
        params |= {"x": rng.standard_normal((self.nodes, wide), np.float32)}
        params |= {"places": rng.random((self.nodes, 3), np.float32)}
        return params, senders.astype(np.int32), receivers.astype(np.int32)


GRAPHS = [
    Graph(50_000, 2500, 4, 8, "uniform"),
    Graph(1_000_000, 30_000, 4, 8, "skewed"),
    Graph(400_000, 10_000, 4, 16, "uniform"),
    Graph(300_000, 8000, 4, 32, "skewed"),
    Graph(200_000, 5000, 8, 32, "uniform"),
]


def _attention(params: Any, edges: Any) -> Array:
    query, key, value = (jnp.tensordot(params["x"], params[name], 1) for name in ("query", "key", "value"))
    weights = edges.softmax(edges.dot(key, query) / key.shape[-1] ** 0.5)
    return jnp.mean(edges.aggregate(value, weights=weights) ** 2)


def _filter(params: Any, edges: Any) -> Array:
    def message(sender: tuple[Array, Array], here: Array, _: None) -> Array:
        lengths = jnp.linalg.norm(sender[1] - here, axis=-1, keepdims=True)
        return sender[0] * (
            jnp.tanh(jnp.exp(-4 * (lengths - BASIS) ** 2) @ params["inner"]) @ params["outer"]
        )

    return jnp.mean(
        jnp.tanh(edges.propagate(message, (params["x"], params["places"]), params["places"]) / 8) ** 2
    )


def _forces(params: Any, edges: Any) -> Array:
    return jnp.sum(
        jax.grad(lambda places: _filter(params | {"places": places}, edges))(params["places"]) ** 2
    )


LAYERS = [("attention", _attention, True), ("attention", _attention, False)]
LAYERS += [("filter", _filter, False), ("forces", _forces, False)]


def steps(wanted: Callable[[str], Any]) -> Iterator[tuple[str, Graph, dict[str, tuple[Any, ...]]]]:
    """Yields each row's label, its graph, and a function with its arguments for us and for plain JAX."""
    for (name, loss, prepared), graph in itertools.product(LAYERS, GRAPHS):
        if wanted(label := f"{name}, {'prepared' if prepared else 'traced'}: {graph}"):
            (params, *ids), size, step = graph.draw(), graph.nodes, jax.value_and_grad(loss)

            def on_ids(make: Callable[..., Any], params: Any, *ids: Array, step: Any = step) -> Any:
                return step(params, make(*ids))

            traced = functools.partial(on_ids, functools.partial(Edges, num_senders=size, num_receivers=size))
            ours = (step, params, Edges(ids[0], ids[1], size, size)) if prepared else (traced, params, *ids)
            theirs = functools.partial(on_ids, functools.partial(PlainEdges, size=size)), params, *ids
            yield label, graph, {OURS: ours, "jax": theirs}


def _in_pyg(graph: Graph) -> Call:
    torch, nn = importlib.import_module("torch"), importlib.import_module("torch_geometric.nn")
    (params, *ids), device = graph.draw(), "cuda" if torch.cuda.is_available() else "cpu"
    x, ends = torch.tensor(params["x"], device=device, requires_grad=True), torch.tensor(np.stack(ids)).long()
    layer = nn.TransformerConv(x.shape[1], graph.width, graph.heads, root_weight=False, bias=False).to(device)
    wait, ends = (lambda _: torch.cuda.synchronize()) if device == "cuda" else id, ends.to(device)
    return Burst(lambda: (layer(x, ends) ** 2).mean().backward(), wait)


def graphs(wanted: Callable[[str], Any], peers: Sequence[str], rounds: int) -> Iterator[Row]:
    """Times the loss and all its gradients. Attention also runs as PyG's `TransformerConv`."""
    for label, graph, programs in steps(wanted):
        calls: dict[str, Call] = {}
        figures: dict[str, float] = {}
        for name, (function, *args) in programs.items():
            jax.clear_caches()  # Each program pays for all of its tracing.
            calls[name], own = jax_side.compiled(function, *jax.device_put(args))
            figures |= {f"{name} {key}": own[key] for key in ("compile s", "temp MB")}
        require_close(label, *(jax.tree.leaves(calls[name]()) for name in (OURS, "jax")))
        calls |= {"torch": _in_pyg(graph)} if "torch" in peers and label.startswith("attention") else {}
        yield Row("graphs", label, "training step", interleaved(calls, rounds), figures)
