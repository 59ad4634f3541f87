"""A small graph task that every framework trains: embed nodes, pool their features, pass messages."""

import jax.numpy as jnp
import numpy as np

import xlaops

ROWS, WIDTH, GRAPHS = 7, 4, 2
NODES = np.array([0, 1, 2, 3, 4, 1], np.int32)  # Rows 5 and 6 are never read.
GRAPH_OF_NODE = np.array([0, 0, 0, 1, 1, 1], np.int32)
TARGETS = np.float32([[1, 0], [0, 1]])
TABLE = np.random.default_rng(0).normal(size=(ROWS, WIDTH)).astype(np.float32)
RATE = 0.3


def features(table, nodes):
    rows = xlaops.nn.embedding_lookup(table, nodes)
    pooled = xlaops.nn.max_pool1d(rows[..., None], 2, 2, "VALID")[..., 0]
    return xlaops.math.unsorted_segment_mean(pooled, GRAPH_OF_NODE, GRAPHS)


def loss(outputs):
    return jnp.mean((outputs - TARGETS) ** 2)


def trained_table(steps):
    """Returns the table after plain gradient descent, with the gradient worked out in NumPy."""
    table = TABLE.copy()
    for _ in range(steps):
        pairs = table[NODES].reshape(len(NODES), 2, 2)
        error = pairs.max(-1).reshape(GRAPHS, 3, 2).mean(1) - TARGETS
        for node, graph, winners in zip(NODES, GRAPH_OF_NODE, pairs.argmax(-1), strict=True):
            table[node, np.array([0, 2]) + winners] -= RATE * 2 * error[graph] / TARGETS.size / 3
    return table
