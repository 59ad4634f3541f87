"""The suite that times other libraries' models with and without `accelerate`."""

import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import jax

import xlaops
from bench import jax_side
from bench.models import MODELS, Model
from bench.rows import OURS, Row
from bench.versus_jax import require_close
from xlaops._tools.timer import interleaved

INFERENCE, TRAINING = "inference", "training step"


def _training_step(apply: Callable[..., jax.Array], params: Any, inputs: Any) -> Any:
    """Gradient descent on the squared distance from 1. It returns the gradients too, for comparing."""
    loss, grads = jax.value_and_grad(lambda params: ((apply(params, inputs) - 1) ** 2).mean())(params)
    return loss, grads, jax.tree.map(lambda x, grad: x - 0.01 * grad, params, grads)


def steps(wanted: Callable[[str], Any]) -> Iterator[tuple[str, str, Callable[..., Any], Model]]:
    """Yields each model's label, a mode, and the function of `(params, inputs)` that the mode times."""
    for label in filter(wanted, MODELS):
        try:
            model = MODELS[label].build()
        except ImportError as error:
            print(f"Skipping {label}: {error}", file=sys.stderr)
            continue
        yield label, INFERENCE, model.apply, model
        yield label, TRAINING, functools.partial(_training_step, model.apply), model


def models(wanted: Callable[[str], Any], rounds: int) -> Iterator[Row]:
    """Times each model, with `accelerate` around the whole of what is jitted."""
    for label, mode, step, model in steps(wanted):
        calls, figures, args = {}, {}, jax.device_put((model.params, model.inputs))
        for name, function in (("jax", step), (OURS, xlaops.accelerate(step))):
            jax.clear_caches()  # Each program pays for all of its tracing.
            calls[name], own = jax_side.compiled(function, *args)
            figures[f"{name} compile s"] = own["compile s"]
        require_close(label, *(jax.tree.leaves(calls[name]()) for name in (OURS, "jax")))
        yield Row("models", label, mode, interleaved(calls, rounds, 0.15), figures)
