"""Turning the ids of `Edges` into a route: prepared on the host if they are known, or else as they are."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from xlaops._core.arguments import as_int, as_size
from xlaops._core.arrays import Array, ArrayLike, as_indices, is_traced, to_host
from xlaops._core.errors import InvalidArgumentError
from xlaops._core.limits import INT32_MAX, is_static, show
from xlaops._core.ops import kernel
from xlaops._graph.methods.prepared import Prepared
from xlaops._graph.methods.scattered import SCATTERED
from xlaops._graph.route import Route, is_row
from xlaops._indexing import slots
from xlaops._indexing.checks.bounds import Bounds, enforce


def _read_ends(value: ArrayLike, size: int, argument: str) -> Array:
    ids = as_indices(value, argument)
    if ids.ndim != 1:
        raise InvalidArgumentError(f"{argument} must be 1-D, but has shape {show(ids.shape)}.")
    if not is_static(*ids.shape):
        raise InvalidArgumentError(
            f"{argument} must have a known length, but has {show(ids.shape)}. Pad it with -1."
        )
    _read_count(len(ids), f"The length of {argument}")
    if is_traced(ids):
        return ids
    bounds = Bounds("segment", (size,), name=argument, cure="Correct them, or mark padding with -1.")
    host = enforce("DEFAULT", bounds, to_host(ids))
    return np.maximum(np.asarray(host, np.int64), -1).astype(np.int32)


def _read_count(value: Any, argument: str) -> int:
    if (count := as_size(as_int(value, argument), argument)) >= INT32_MAX - 64:
        raise InvalidArgumentError(
            f"{argument} must be under the limit of 2**31 - 65, but got {count}. Split the graph."
        )
    return count


@kernel(lambda _, ids, other: ids)
def _marked(plan: tuple[int, int, int], ids: jax.Array, other: jax.Array) -> jax.Array:
    """Returns one end of each edge, with -1 if either is out of range, and then some padding."""
    size, other_size, spare = plan
    ids, other = slots.narrow(ids, (size,)), slots.narrow(other, (other_size,))
    return jnp.pad(
        jnp.where(is_row(ids, size) & is_row(other, other_size), ids, -1), (0, spare), constant_values=-1
    )


def _prepared(start: np.ndarray, end: np.ndarray, sizes: tuple[int, int], most: int | None) -> Route:
    real, spare = (start >= 0) & (end >= 0), 0 if most is None else most - len(start)
    start, end = (np.pad(np.where(real, x, -1), (0, spare), constant_values=-1) for x in (start, end))
    layouts = Prepared.of(start, end, sizes[1], most), Prepared.of(end, start, sizes[0], most)
    with jax.core.eval_context():
        return jax.device_put(Route(start, end, *sizes, *layouts))  # type: ignore[arg-type]


def read_route(senders: Any, receivers: Any, num_senders: Any, num_receivers: Any, max_edges: Any) -> Route:
    """Reads the arguments of `Edges`."""
    sizes = _read_count(num_senders, "num_senders"), _read_count(num_receivers, "num_receivers")
    start, end = _read_ends(senders, sizes[0], "senders"), _read_ends(receivers, sizes[1], "receivers")
    if len(start) != len(end):
        raise InvalidArgumentError(
            f"senders and receivers must have one id for each edge, but have {len(start)} and {len(end)}."
        )
    most = None if max_edges is None else _read_count(max_edges, "max_edges")
    if (spare := 0 if most is None else most - len(start)) < 0:
        raise InvalidArgumentError(f"There are {len(start)} edges, above max_edges={most}. Raise it.")
    if isinstance(start, np.ndarray) and isinstance(end, np.ndarray):
        return _prepared(start, end, sizes, most)
    ends = _marked((*sizes, spare), start, end), _marked((*sizes[::-1], spare), end, start)
    return Route(*ends, *sizes, SCATTERED, SCATTERED)


def restored(senders: np.ndarray, receivers: np.ndarray, sizes: tuple[int, int], kind: str) -> Route:
    """Makes a route again, or a stack of them. Its `kind` is "prepared", "padded" or "traced"."""
    if kind == "traced":
        return Route(jnp.asarray(senders), jnp.asarray(receivers), *sizes, SCATTERED, SCATTERED)
    if senders.ndim == 1:
        return _prepared(senders, receivers, sizes, len(senders) if kind == "padded" else None)
    routes = [restored(*ends, sizes, kind) for ends in zip(senders, receivers, strict=True)]
    return jax.tree.map(lambda *arrays: jnp.stack(arrays), *routes)
