"""Losses that add up correctly across replicas."""

from typing import Any

import jax
import jax.numpy as jnp

from xlaops._core.arrays import ArrayLike, as_array, is_traced, kind_of, require_kind, widen
from xlaops._core.errors import InvalidArgumentError
from xlaops._core.limits import show
from xlaops._core.meshes import call_partitioned
from xlaops._core.ops import op
from xlaops._runtime.distribute.strategy import get_replica_context


def _weighted(loss: jax.Array, sample_weight: ArrayLike) -> jax.Array:
    weight = jnp.asarray(as_array(sample_weight, "sample_weight"))
    require_kind(weight.dtype, "sample_weight", ("bool", "integer", "float"))
    shape = weight.shape[:-1] if weight.ndim == loss.ndim + 1 and weight.shape[-1] == 1 else weight.shape
    if len(shape) > loss.ndim or any(
        own not in (1, size) for own, size in zip(shape, loss.shape, strict=False)
    ):
        raise InvalidArgumentError(
            f"sample_weight must be a number or match the leading dimensions of per_example_loss[shape="
            f"{show(loss.shape)}], but has shape {show(weight.shape)}."
        )

    def weigh(loss: jax.Array, weight: jax.Array) -> jax.Array:
        return loss * weight.reshape(shape + (1,) * (loss.ndim - len(shape))).astype(loss.dtype)

    return call_partitioned(weigh, lambda loss, weight: loss, (loss, weight))


def _batch_size(loss: jax.Array, given: Any) -> Any:
    if given is None:
        replica = get_replica_context()
        if replica is None or loss.ndim == 0:
            raise InvalidArgumentError(
                "The global batch size follows only from a batch of losses inside run() or outside every "
                "scope. Pass global_batch_size."
            )
        given = loss.shape[0] * replica.num_replicas_in_sync
    if jax.export.is_symbolic_dim(given):
        return given
    size = as_array(given, "global_batch_size")
    if size.ndim or kind_of(size.dtype) != "integer" or not (is_traced(size) or int(size) >= 0):
        raise InvalidArgumentError(f"global_batch_size must be an integer, at least 0, but got {given!r}.")
    return size


@op
def compute_average_loss(
    per_example_loss: ArrayLike,
    sample_weight: ArrayLike | None = None,
    global_batch_size: ArrayLike | None = None,
) -> jax.Array:
    """Returns a replica's share of the mean loss: its sum over the size of the global batch.

    The SUM of these shares, and of their gradients, is that of the mean over the whole batch. An empty batch
    gives 0.

    Args:
        per_example_loss: Floats, with the batch first.
        sample_weight: A number, or a weight for each example.
        global_batch_size: The divisor; by default the number of examples in this step on all replicas.

    Returns:
        A scalar.

    Raises:
        InvalidArgumentError: If the weights do not fit the losses, or the batch size is not valid.

    Examples:
        >>> import xlaops
        >>> xlaops.nn.compute_average_loss([1.0, 2.0, 3.0], global_batch_size=12).tolist()
        0.5
    """
    given = jnp.asarray(as_array(per_example_loss, "per_example_loss"))
    require_kind(given.dtype, "per_example_loss", ("float",))
    loss = widen(given)
    size = jnp.asarray(_batch_size(loss, global_batch_size)).astype(loss.dtype)
    total = (loss if sample_weight is None else _weighted(loss, sample_weight)).sum()
    return jnp.where(size > 0, total / jnp.maximum(size, 1), 0).astype(given.dtype)
