"""Gathering rows and reducing them at once, fixed edges, and optimisers for embedding tables."""

from xlaops._embedding.api.keras_step import keras_train_step
from xlaops._embedding.api.lazy import lazy
from xlaops._embedding.api.optimisers import Adagrad, Adam
from xlaops._embedding.api.segments import segment_max, segment_mean, segment_min, segment_sqrt_n, segment_sum
from xlaops._embedding.api.value_and_grad import value_and_grad
from xlaops._graph.edges import Edges

__all__ = [
    "Adagrad",
    "Adam",
    "Edges",
    "keras_train_step",
    "lazy",
    "segment_max",
    "segment_mean",
    "segment_min",
    "segment_sqrt_n",
    "segment_sum",
    "value_and_grad",
]
