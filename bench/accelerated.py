"""The suite that times other libraries' models with and without `accelerate`."""

import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

import xlaops
from bench import jax_side, keras_on_torch
from bench.models import MODELS, Model
from bench.rows import OURS, Row
from xlaops._tools.timer import interleaved

INFERENCE, TRAINING = "inference", "training step"
INSIDE = "x round the model"  # The speed-up with `accelerate` inside `grad`.


def _training_step(model: Model, wrap: Callable[[Any], Any], params: Any, inputs: Any) -> Any:
    """Gradient descent on the squared distance from 1. It returns the gradients too, for comparing."""
    apply = wrap(model.in_training or model.apply)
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
        yield label, TRAINING, functools.partial(_training_step, model, lambda apply: apply), model


def _difference(found: Any, expected: Any) -> float:
    """Returns the norm of the difference between two trees, as a share of the second's."""
    a, b = (np.concatenate([np.ravel(x) for x in jax.tree.leaves(y)], dtype=float) for y in (found, expected))
    return float(np.linalg.norm(a - b) / np.linalg.norm(b))


def _row(label: str, mode: str, step: Any, model: Model, on_torch: Any, rounds: int) -> Row:
    functions = {"jax": step, OURS: xlaops.accelerate(step)}
    if mode == TRAINING:
        functions[INSIDE] = functools.partial(_training_step, model, xlaops.accelerate)
    calls, costs, args = {}, {}, jax.device_put((model.params, model.inputs))
    for name, function in functions.items():
        jax.clear_caches()  # Each program pays for all of its tracing.
        calls[name], costs[name] = jax_side.compiled(function, *args)
    expected, *found = (call()[1] if mode == TRAINING else call() for call in calls.values())
    difference = max(_difference(each, expected) for each in found)
    if not difference <= model.rounding:
        raise SystemExit(f"xlaops gave a wrong result for {label} ({mode}): it is off by {difference:.1e}.")
    if on_torch and model.network:
        calls["torch"] = functools.partial(on_torch, label, mode == TRAINING)
        calls["torch"]()
    ms = interleaved(calls, rounds, 0.15)
    figures = {INSIDE: ms["jax"] / ms.pop(INSIDE)} if INSIDE in ms else {}
    figures |= {
        f"{name} {key}": costs[name][key] for key in ("compile s", "temp MB") for name in ("jax", OURS)
    }
    return Row(
        "models", label, mode, ms, figures | {"ppm off": 1e6 * difference}, notes={"kind": MODELS[label].kind}
    )


def models(wanted: Callable[[str], Any], peers: Sequence[str], rounds: int) -> Iterator[Row]:
    """Times each model with `accelerate` round the whole of what is jitted, and round the model alone."""
    with keras_on_torch.process() as on_torch:
        for each in steps(wanted):
            yield _row(*each, "torch" in peers and on_torch, rounds)
