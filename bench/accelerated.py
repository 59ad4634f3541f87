"""The suite that times other libraries' models with and without `accelerate`."""

import functools
import statistics
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import xlaops
from bench import jax_side, keras_on_torch
from bench.models import MODELS, Model
from bench.rows import OURS, Row
from bench.versus_jax import require_close
from xlaops._accelerate.match import JaxOp
from xlaops._jaxpr.walking import equations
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


def _difference(mode: str, found: Any, expected: Any) -> float:
    """Returns the norm of the difference between two outputs or gradients, as a share of the second's."""
    found, expected = (x[1] if mode == TRAINING else x for x in (found, expected))
    a, b = (np.concatenate([np.ravel(x) for x in jax.tree.leaves(y)], dtype=float) for y in (found, expected))
    return float(np.linalg.norm(a - b) / np.linalg.norm(b))


def _noise(mode: str, plain: Any, model: Model, expected: Any) -> float:
    """Returns how far plain JAX's result moves if the parameters do in their last digit.

    An untrained network with batch normalisation magnifies rounding up to a million times. It does so in
    jumps, as a ReLU changes sides, so this is the median of five tries.
    """
    rng, eps = np.random.default_rng(0), float(jnp.finfo(model.dtype).eps)

    def moved() -> float:
        nudged = jax.tree.map(lambda x: x * np.float32(1 + rng.choice([-eps, eps], x.shape)), model.params)
        return _difference(mode, plain(nudged, model.inputs), expected)

    return statistics.median(moved() for _ in range(5))


def _check_each_convolution(label: str, step: Any, args: Any) -> None:
    """Compares them one by one on random arrays, where no later step can magnify their rounding."""
    rng, found = np.random.default_rng(0), equations(jax.make_jaxpr(step)(*args))
    kind = jax.lax.conv_general_dilated_p
    layers: set[Any] = {(JaxOp.of(x), *(a.aval for a in x.invars)) for x in found if x.primitive is kind}
    for op, *avals in sorted(layers, key=str):
        arrays = [jnp.asarray(rng.normal(size=aval.shape), aval.dtype) for aval in avals]
        ours = jax.jit(xlaops.accelerate(op))(*arrays)
        expected = op(*(x.astype(np.float32) for x in arrays), preferred_element_type=None)
        _require_within(label, _difference(INFERENCE, ours, expected), 1e-5 + jnp.finfo(ours.dtype).eps)


def _require_within(label: str, off: float, most: float) -> None:
    if not off <= most:
        raise SystemExit(f"xlaops gave a wrong result for {label}: it is off by {off:.1e}.")


def _row(label: str, mode: str, step: Any, model: Model, on_torch: Any, rounds: int) -> Row:
    functions = {"jax": step, OURS: xlaops.accelerate(step)}
    if mode == TRAINING:
        functions[INSIDE] = functools.partial(_training_step, model, xlaops.accelerate)
    calls, costs, args = {}, {}, jax.device_put((model.params, model.inputs))
    for name, function in functions.items():
        jax.clear_caches()  # Each program pays for all of its tracing.
        calls[name], costs[name] = jax_side.compiled(function, *args)
        if function is step:  # While JAX's caches still hold its program.
            noise = _noise(mode, jax.jit(step), model, calls[name]())
    expected, *found = (call() for call in calls.values())
    off = max(_difference(mode, each, expected) for each in found)
    _require_within(f"{label} ({mode})", off, 1e-4 + 10 * noise)
    if noise > 1e-3:
        _check_each_convolution(f"a convolution of {label} ({mode})", step, args)
    else:
        require_close(f"{label} ({mode})", jax.tree.leaves(found), jax.tree.leaves([expected] * len(found)))
    ms = interleaved(calls, rounds, 0.3)
    if on_torch and model.network:  # Last and alone, since its process slows whoever runs next.
        (call := functools.partial(on_torch, label, mode == TRAINING))()
        ms |= interleaved({"torch": call}, rounds, 0.3)
    figures = {INSIDE: ms["jax"] / ms.pop(INSIDE)} if INSIDE in ms else {}
    figures |= {
        f"{name} {key}": costs[name][key] for key in ("compile s", "temp MB") for name in ("jax", OURS)
    }
    return Row(
        "models",
        label,
        mode,
        ms,
        figures | {"ppm off": 1e6 * off, "ppm noise": 1e6 * noise},
        notes={"kind": MODELS[label].kind},
    )


def models(wanted: Callable[[str], Any], peers: Sequence[str], rounds: int) -> Iterator[Row]:
    """Times each model with `accelerate` round the whole of what is jitted, and round the model alone."""
    with keras_on_torch.process() as on_torch:
        for each in steps(wanted):
            yield _row(*each, "torch" in peers and on_torch, rounds)
