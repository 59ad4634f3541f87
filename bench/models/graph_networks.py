"""jraph's layers."""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from bench.models.model import GRAPHS, Model, model, normal, of_linen


def _graph(nodes: int, edges: int, width: int) -> Any:
    import jraph

    senders, receivers = np.random.default_rng(0).integers(nodes, size=(2, edges), dtype=np.int32)
    sizes = np.array([nodes], np.int32), np.array([edges], np.int32)
    return jraph.GraphsTuple(normal(nodes, width), None, receivers, senders, None, *sizes)


def _on_fixed(forward: Any, graph: Any) -> Model:
    return of_linen(lambda nn, nodes: forward(nn, graph._replace(nodes=nodes)), graph.nodes)


def _convolutions(nn: Any, graph: Any) -> Array:
    import jraph

    for _ in range(2):
        graph = jraph.GraphConvolution(lambda x: nn.relu(nn.Dense(64)(x)), add_self_edges=True)(graph)
    return nn.Dense(10)(graph.nodes)


@model(GRAPHS, "jraph GCN, a fixed graph of 200,000 edges, width 64")
def _fixed_graph() -> Model:
    return _on_fixed(_convolutions, _graph(10_000, 200_000, 64))


@model(GRAPHS, "jraph GCN, a traced graph of 200,000 edges, width 64")
def _traced_graph() -> Model:
    return of_linen(_convolutions, _graph(10_000, 200_000, 64))


def _attention(nn: Any, graph: Any, heads: int = 1) -> Array:
    import jraph

    def logits(sent: Array, received: Array, _: None) -> Array:
        return nn.leaky_relu(nn.Dense(1)(jnp.concatenate([sent, received], -1)))

    for _ in range(2):
        graph = jraph.GAT(
            lambda x: nn.DenseGeneral((heads, 64 // heads))(x) if heads > 1 else nn.Dense(64)(x),
            logits,
            lambda x: nn.elu(x).reshape(len(x), -1),
        )(graph)
    return nn.Dense(10)(graph.nodes)


@model(GRAPHS, "jraph GAT, a fixed graph of 200,000 edges, width 64")
def _fixed_attention() -> Model:
    return _on_fixed(_attention, _graph(10_000, 200_000, 64))


@model(GRAPHS, "jraph GAT, a traced graph of 100,000 edges, 4 heads of 16")
def _traced_attention() -> Model:
    return of_linen(functools.partial(_attention, heads=4), _graph(8000, 100_000, 64))


@model(GRAPHS, "jraph network of learned messages, a traced graph of 150,000 edges, width 32")
def _learned_messages() -> Model:
    import jraph

    def forward(nn: Any, graph: Any) -> Array:
        def message(_: None, senders: Array, receivers: Array, __: None) -> Array:
            return nn.Dense(32)(nn.relu(nn.Dense(32)(jnp.concatenate([senders, receivers], -1))))

        for _ in range(2):
            graph = jraph.GraphNetwork(
                message, lambda nodes, _, received, __: nodes + nn.Dense(32)(nn.tanh(received / 16))
            )(graph)._replace(edges=None)
        return graph.nodes

    return of_linen(forward, _graph(10_000, 150_000, 32))


@model(GRAPHS, "jraph network of maxima, a traced graph of 100,000 edges, width 32")
def _graph_maxima() -> Model:
    import jraph

    def forward(nn: Any, graph: Any) -> Array:
        for _ in range(2):
            graph = jraph.GraphNetwork(
                update_edge_fn=lambda _, senders, receivers, __: senders - receivers,
                update_node_fn=lambda nodes, _, received, __: nn.Dense(32)(nodes + nn.relu(received)),
                aggregate_edges_for_nodes_fn=jraph.segment_max,
            )(graph)
        return graph.nodes

    return of_linen(forward, _graph(8000, 100_000, 32))
