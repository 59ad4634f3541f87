"""jraph's layers."""

from typing import Any

import numpy as np
from jax import Array

from bench.models.model import GRAPHS, Model, model, normal, of_linen


def _graph(nodes: int, edges: int, width: int) -> Any:
    import jraph

    senders, receivers = np.random.default_rng(0).integers(nodes, size=(2, edges), dtype=np.int32)
    sizes = np.array([nodes], np.int32), np.array([edges], np.int32)
    return jraph.GraphsTuple(normal(nodes, width), None, receivers, senders, None, *sizes)


def _convolutions(nn: Any, graph: Any) -> Array:
    import jraph

    for _ in range(2):
        graph = jraph.GraphConvolution(lambda x: nn.relu(nn.Dense(64)(x)), add_self_edges=True)(graph)
    return nn.Dense(10)(graph.nodes)


@model(GRAPHS, "jraph GCN, a fixed graph of 200,000 edges, width 64")
def _fixed_graph() -> Model:
    graph = _graph(10_000, 200_000, 64)
    return of_linen(lambda nn, nodes: _convolutions(nn, graph._replace(nodes=nodes)), graph.nodes)


@model(GRAPHS, "jraph GCN, a traced graph of 200,000 edges, width 64")
def _traced_graph() -> Model:
    return of_linen(_convolutions, _graph(10_000, 200_000, 64))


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
