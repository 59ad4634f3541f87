"""Prepared edges whose messages lie in memory. A CPU reads those in order several times as fast as it
gathers them, and its scatter has a fixed order too.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from xlaops._graph.methods import scattered
from xlaops._graph.methods.prepared import Prepared
from xlaops._graph.route import EdgeRows, Route
from xlaops._indexing import reads, writes
from xlaops._indexing.add.long_sums import STRETCH, in_any_lane


def _summed(size: int, ids: jax.Array, rows: jax.Array) -> jax.Array:
    return writes.put("add", lax.full_like(rows, 0, shape=(size, *rows.shape[1:])), ids[:, None], rows)


def _with_hubs_apart(is_hub: jax.Array, receivers: jax.Array, rows: jax.Array) -> jax.Array:
    """Gives a hub a partial sum for each stretch of the edges. There are fewer hubs than stretches."""
    size, stretches = len(is_hub), -(-len(rows) // STRETCH)
    hubs = jnp.where(is_hub, jnp.cumsum(is_hub, dtype=np.int32) - 1, -1)
    own = reads.take(hubs, receivers[:, None], -1)
    spare = size + own * stretches + lax.iota(np.int32, len(rows)) // STRETCH
    sums = _summed(size + stretches**2, jnp.where(own >= 0, spare, receivers), rows)
    totals = sums[size:].reshape(stretches, stretches, *rows.shape[1:]).sum(1)
    return sums[:size] + reads.take(totals, hubs[:, None])


def streamed(route: Route, how: str, rows_of: EdgeRows) -> jax.Array:
    """Scatters the messages as they lie, first to last."""
    layout, size, receivers = route.inward, route.num_receivers, route.receivers
    assert isinstance(layout, Prepared)
    if how != "add":
        return scattered.at_once(route, how, rows_of)
    rows, is_hub = rows_of(route.ends), layout.degrees > STRETCH
    if min(layout.most_edges, len(rows)) <= STRETCH or rows.dtype not in (np.float32, np.complex64):
        return _summed(size, receivers, rows)
    return lax.cond(
        in_any_lane(is_hub.any()),
        lambda: _with_hubs_apart(is_hub, receivers, rows),
        lambda: _summed(size, receivers, rows),
    )
