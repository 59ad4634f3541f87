"""Distribution strategies on `jax.shard_map` and `jax.distributed`."""
