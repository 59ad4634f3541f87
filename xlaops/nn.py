"""Pooling, embeddings, losses and recurrent networks."""

from xlaops._distribute.losses import compute_average_loss
from xlaops._indexing.embedding import embedding_lookup
from xlaops._pooling.adaptive import adaptive_avg_pool, adaptive_max_pool
from xlaops._pooling.argmax import max_pool_with_argmax, max_unpool
from xlaops._pooling.avg_ops import avg_pool, avg_pool1d, avg_pool2d, avg_pool3d
from xlaops._pooling.gradient_ops import avg_pool3d_grad, max_pool3d_grad, max_pool3d_grad_grad
from xlaops._pooling.max_ops import max_pool, max_pool1d, max_pool2d, max_pool3d
from xlaops._pooling.pools import pool
from xlaops._rnn import rnn_cell
from xlaops._rnn.dynamic import bidirectional_dynamic_rnn, dynamic_rnn

__all__ = [
    "adaptive_avg_pool",
    "adaptive_max_pool",
    "avg_pool",
    "avg_pool1d",
    "avg_pool2d",
    "avg_pool3d",
    "avg_pool3d_grad",
    "bidirectional_dynamic_rnn",
    "compute_average_loss",
    "dynamic_rnn",
    "embedding_lookup",
    "max_pool",
    "max_pool1d",
    "max_pool2d",
    "max_pool3d",
    "max_pool3d_grad",
    "max_pool3d_grad_grad",
    "max_pool_with_argmax",
    "max_unpool",
    "pool",
    "rnn_cell",
]
