"""Pools with the signatures, defaults and values of `flax.linen`'s. It does not import Flax."""

from xlaops._pooling.api.flax_pools import avg_pool, max_pool, min_pool

__all__ = ["avg_pool", "max_pool", "min_pool"]
