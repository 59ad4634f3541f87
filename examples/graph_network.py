"""Trains a graph attention network to find the communities of a random graph from a few labelled nodes.

The edge list is padded to a fixed length with -1, which segment ops drop.

    python examples/graph_network.py [--steps 100]
"""

import argparse
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import xlaops

NODES, COMMUNITIES, FEATURES, HIDDEN, MAX_EDGES = 400, 4, 8, 16, 8192


class Graph(NamedTuple):
    """Node features, and a padded list of directed edges."""

    features: Any
    senders: Any
    receivers: Any


def planted_graph(rng: np.random.Generator) -> tuple[Graph, np.ndarray]:
    """Returns a graph whose edges mostly stay inside a community, and each node's community."""
    labels = rng.integers(COMMUNITIES, size=NODES)
    linked = rng.random((NODES, NODES)) < np.where(labels[:, None] == labels, 0.1, 0.005)
    edges = np.argwhere(linked | np.eye(NODES, dtype=bool))
    edges = np.pad(edges, ((0, MAX_EDGES - len(edges)), (0, 0)), constant_values=-1)
    features = np.eye(FEATURES)[labels] + rng.standard_normal((NODES, FEATURES))  # Too noisy on their own.
    return Graph(features.astype(np.float32), *edges.T), labels


def attend(layer: dict[str, jax.Array], nodes: jax.Array, graph: Graph) -> jax.Array:
    """Replaces each node by an attention-weighted mean of its neighbours, beside their maximum."""
    nodes = nodes @ layer["weights"]
    sent, received = (xlaops.gather(nodes, ends, bad_indices_policy="IGNORE") for ends in graph[1:])
    scores = jax.nn.leaky_relu(jnp.concatenate([sent, received], -1) @ layer["attention"])
    weights = xlaops.math.unsorted_segment_softmax(scores, graph.receivers, NODES)
    mean = xlaops.math.unsorted_segment_sum(weights[:, None] * sent, graph.receivers, NODES)
    return jnp.concatenate(
        [mean, xlaops.math.unsorted_segment_max(sent, graph.receivers, NODES, fill_value=0)], -1
    )


def logits(params: dict[str, Any], graph: Graph) -> jax.Array:
    """Scores each community for each node."""
    nodes = graph.features
    for layer in params["layers"]:
        nodes = jax.nn.elu(attend(layer, nodes, graph))
    return nodes @ params["readout"]


def main() -> None:
    """Runs the example, and fails if the unlabelled nodes are not mostly right."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=100)
    args = parser.parse_args()

    rng = np.random.default_rng(0)
    graph, labels = planted_graph(rng)
    known = np.arange(NODES // 5)

    def draw(*shape: int) -> jax.Array:
        return jnp.asarray(rng.standard_normal(shape) / np.sqrt(shape[0]), np.float32)

    layers = [{"weights": draw(n, HIDDEN), "attention": draw(2 * HIDDEN)} for n in (FEATURES, 2 * HIDDEN)]
    params, optimizer = {"layers": layers, "readout": draw(2 * HIDDEN, COMMUNITIES)}, optax.adam(1e-2)

    def loss_of(params: Any, graph: Graph) -> jax.Array:
        scores = xlaops.gather(logits(params, graph), known)
        return optax.softmax_cross_entropy_with_integer_labels(scores, labels[known]).mean()

    @jax.jit
    def step(params: Any, state: Any, graph: Graph) -> tuple[Any, Any, jax.Array]:
        loss, grads = jax.value_and_grad(loss_of)(params, graph)
        updates, state = optimizer.update(grads, state)
        return optax.apply_updates(params, updates), state, loss

    state = optimizer.init(params)
    for i in range(args.steps):
        params, state, loss = step(params, state, graph)
        if i % 20 == 0:
            print(f"step {i:4d}  loss {loss:.4f}")
    accuracy = (np.argmax(jax.jit(logits)(params, graph), -1) == labels)[len(known) :].mean()
    print(f"Accuracy on unlabelled nodes: {accuracy:.1%}")
    if accuracy < 0.8:
        raise SystemExit("The network did not find the communities.")


if __name__ == "__main__":
    main()
