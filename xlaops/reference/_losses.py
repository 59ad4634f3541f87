"""Losses, as one replica computes them."""

from typing import Any

import numpy as np

from xlaops.reference._base import Result, reference_op, widen


@reference_op
def compute_average_loss(
    per_example_loss: Any, sample_weight: Any = None, global_batch_size: int | None = None
) -> Result:
    """Divides the weighted sum of the losses by the size of the batch; an empty batch gives 0.

    Examples:
        >>> from xlaops import reference
        >>> reference.compute_average_loss([1.0, 2.0, 3.0], global_batch_size=12).tolist()
        0.5
    """
    given, weight = np.asarray(per_example_loss), np.asarray(1.0 if sample_weight is None else sample_weight)
    size = len(given) if global_batch_size is None else global_batch_size
    scale = 1 / size if size else 0.0
    loss = widen(given)
    weights = widen(weight).reshape((*weight.shape, *[1] * loss.ndim)[: loss.ndim])

    def backward(cotangent: np.ndarray) -> tuple[np.ndarray, ...]:
        d_loss = (np.broadcast_to(weights, loss.shape) * scale * cotangent).astype(given.dtype)
        if sample_weight is None:
            return (d_loss,)
        shared = tuple(axis for axis, length in enumerate(weights.shape) if length == 1)
        return d_loss, (loss * scale * cotangent).sum(shared).reshape(weight.shape).astype(weight.dtype)

    return np.asarray((loss * weights).sum() * scale).astype(given.dtype), backward
