"""Pooling, embeddings, losses and recurrent networks."""

from xlaops._indexing.embedding import embedding_lookup

__all__ = [
    "embedding_lookup",
]
