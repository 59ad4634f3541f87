"""Keras's layers, whose weights train only while a model can see the layer itself, and their masks."""

import sys
from collections.abc import Callable
from typing import Any

import jax

from xlaops._compat import libraries
from xlaops._core.arrays import is_our_variable
from xlaops._core.errors import InvalidArgumentError
from xlaops._jaxpr.tracing import Run

_CURE = (
    "Keep the layer itself in the model, and write layer.call = xlaops.accelerate(layer.call), or for the "
    "whole model, model.train_step = xlaops.accelerate(model.train_step)."
)


def _is(x: Any, name: str) -> bool:
    kind = getattr(sys.modules.get("keras"), name, None)
    return kind is not None and isinstance(x, kind)


def prepare(fn: Any) -> None:
    """Refuses a layer. For a model's method, drops the compiled steps that would go on using the old one."""
    if _is(fn, "Layer") and not _is(fn, "Model"):
        raise InvalidArgumentError(
            f"Expected a function or a whole model, but got the Keras layer {fn.name!r}. A model would "
            f"neither train nor save a layer that a function hides. {_CURE}"
        )
    if _is(model := getattr(fn, "__self__", None), "Model"):
        for step in ("train", "test", "predict"):
            if getattr(fn, "__name__", None) in (f"{step}_step", "call"):
                setattr(model, f"{step}_function", None)


def check_call(fn: Any, args: Any, kwargs: Any) -> None:
    """Refuses a model that is used as a layer of another, which cannot see its weights."""
    if not _is(fn, "Model"):
        return
    outer = libraries.outermost_keras_layer()
    hidden = outer is not None and not (
        fn.built and set(map(id, fn.trainable_weights)) <= set(map(id, outer.weights))
    )
    if hidden or any(_is(x, "KerasTensor") for x in jax.tree.leaves((args, kwargs), is_our_variable)):
        raise InvalidArgumentError(
            f"accelerate: the Keras model {fn.name!r} is used as a layer of another, which would neither "
            f"train nor save it. {_CURE}"
        )


def keeping_masks(run: Run, call: Callable[[], Any]) -> Any:
    """Returns `run(call)`. Keras ties a mask to an array's identity, so without this, padding would count."""
    if (masking := libraries.keras_masking()) is None:
        return run(call)

    def with_masks() -> Any:
        result = call()
        leaves = enumerate(jax.tree.leaves(result, is_our_variable))
        return result, {i: masking.get_keras_mask(x) for i, x in leaves if isinstance(x, jax.core.Tracer)}

    result, masks = run(with_masks)
    for i, x in enumerate(jax.tree.leaves(result, is_our_variable)):
        if masks.get(i) is not None:
            masking.set_keras_mask(x, masks[i])
    return result
