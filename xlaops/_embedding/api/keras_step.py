"""A training step for Keras's `fit` that touches only the rows that a batch reads."""

import functools
import sys
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp

from xlaops._core.arrays import is_half
from xlaops._core.errors import InvalidArgumentError
from xlaops._core.ops import op
from xlaops._core.placement import is_staging
from xlaops._embedding.api.lazy import Lazy
from xlaops._embedding.api.value_and_grad import value_and_grad


class _AsOptax(NamedTuple):
    """A Keras optimiser, whose state is the list of its variables' values."""

    optimizer: Any

    def init(self, _: Any) -> list[Any]:
        return [jnp.zeros(x.shape, x.dtype) for x in self.optimizer.variables]

    def update(self, gradients: Any, state: Any, params: Any) -> tuple[list[Any], list[Any]]:
        new, state = self.optimizer.stateless_apply(state, gradients, params)
        return [x - old for x, old in zip(new, params, strict=True)], state


def _require_model(model: Any) -> Any:
    """Returns the `keras` module."""
    keras = sys.modules.get("keras")
    if keras is None or not isinstance(model, keras.Model):
        raise InvalidArgumentError(f"model must be a keras.Model, but is {type(model).__name__}.")
    if (backend := keras.backend.backend()) != "jax":
        raise InvalidArgumentError(f"Keras must run on JAX, but runs on {backend}. Set KERAS_BACKEND=jax.")
    if type(model).train_step is not keras.Model.train_step:
        raise InvalidArgumentError(
            f"{type(model).__name__} has a train_step of its own, which this one would leave out. Move its "
            "loss into compute_loss, or call sparse.value_and_grad and sparse.lazy inside it."
        )
    return keras


def _require_rows_suffice(model: Any) -> None:
    if halves := [x.path for x in model.trainable_variables if is_half(x.dtype)]:
        raise InvalidArgumentError(
            f"Weights must be stored in float32 or wider, but {halves[0]} is not. Use a mixed dtype policy, "
            'such as "mixed_bfloat16".',
        )
    if getattr(model.optimizer, "inner_optimizer", model.optimizer).use_ema:
        raise InvalidArgumentError(
            "With use_ema=True, rows that are not read would get no average, and fit would end by "
            "overwriting them with zeros. For sparse steps, turn it off."
        )


@op
def keras_train_step(model: Any) -> Callable[[Any, Any], Any]:
    """Returns a `train_step` for a Keras model, in which tables change only in the rows that are read.

    Write `model.train_step = xlaops.sparse.keras_train_step(model)`, and call `fit` as before. The model's
    own optimiser, losses and metrics are used, and the optimiser steps as under `sparse.lazy`. If it cannot
    work by rows or has `use_ema`, or a weight is stored in half precision, the steps stay dense and a warning
    says why.

    Args:
        model: A `keras.Model` on the JAX back end.

    Returns:
        A function of Keras's `(state, data)`, which `accelerate` may wrap in turn.

    Raises:
        InvalidArgumentError: If it is no such model, or its class has a `train_step` of its own.
    """
    keras, for_eager_steps = _require_model(model), functools.cache(lambda x: Lazy(_AsOptax(x)))
    model.train_function = None  # A step that an earlier `fit` compiled would go on being used.

    def by_rows(state: Any, data: Any) -> Any:
        weights, others, moments, metrics = state
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(data)
        (_, (loss, predicted, others, metrics)), gradients = value_and_grad(
            model.compute_loss_and_updates, True
        )(weights, others, metrics, x, y, sample_weight, training=True, optimizer_variables=moments)
        optimiser = Lazy(_AsOptax(model.optimizer)) if is_staging() else for_eager_steps(model.optimizer)
        weights, moments = optimiser.step(weights, gradients, moments)
        logs, metrics = model._update_metrics_variables(metrics, loss, x, y, predicted, sample_weight)
        return logs, (weights, others, moments, metrics)

    def train_step(state: Any, data: Any) -> Any:
        try:
            _require_rows_suffice(model)
            return by_rows(state, data)
        except InvalidArgumentError as error:  # If a step raises, `fit` loses the model's weights.
            warnings.warn(f"keras_train_step takes Keras's own dense steps. {error}", stacklevel=2)
        return keras.Model.train_step(model, state, data)

    return train_step
