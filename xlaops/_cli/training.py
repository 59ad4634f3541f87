"""Training a small 3D U-Net of plain JAX, with `accelerate` and without."""

import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import xlaops

SIZE, _STEPS = 32, 6
_LAYOUT = ("NDHWC", "DHWIO", "NDHWC")
# Two layers, one that halves each axis, one more, one that doubles, and two on both paths' channels.
_LAYERS = ((3, 1, 8), (3, 8, 8), (2, 8, 16), (3, 16, 16), (2, 16, 8), (3, 16, 8), (1, 8, 1))


class Run(NamedTuple):
    """The median time of a step, and the loss before each."""

    ms: float
    losses: list[float]


def _unet(filters: list[jax.Array], x: jax.Array) -> jax.Array:
    def layer(x: jax.Array, w: jax.Array, stride: int = 1) -> jax.Array:
        return jnp.tanh(lax.conv_general_dilated(x, w, (stride,) * 3, "SAME", dimension_numbers=_LAYOUT))

    first, second, down, middle, up, joint, last = filters
    skip = layer(layer(x, first), second)
    x = lax.conv_transpose(layer(layer(skip, down, 2), middle), up, (2, 2, 2), "VALID", None, _LAYOUT)
    return layer(layer(jnp.concatenate([skip, x], -1), joint), last)


def _step(filters: list[jax.Array], noisy: jax.Array, clean: jax.Array) -> tuple[list[jax.Array], jax.Array]:
    loss, grads = jax.value_and_grad(lambda filters: ((_unet(filters, noisy) - clean) ** 2).mean())(filters)
    return [w - 0.01 * grad for w, grad in zip(filters, grads, strict=True)], loss


def _trained(step: Callable[..., Any], device: Any) -> Run:
    """It learns to take the noise off a pattern of waves."""
    rng, waves = np.random.default_rng(0), np.sin(np.arange(SIZE) / 3)
    clean = np.einsum("i,j,k", waves, waves, waves)[None, ..., None]
    filters = [rng.normal(0, (k**3 * ins) ** -0.5, (k, k, k, ins, outs)) for k, ins, outs in _LAYERS]
    arrays = jax.tree.map(np.float32, (filters, rng.normal(clean, 0.3), clean))
    (filters, *batch), losses, times = jax.device_put(arrays, device), [], []
    for _ in range(_STEPS):
        start = time.perf_counter()
        filters, loss = jax.block_until_ready(step(filters, *batch))
        times.append(time.perf_counter() - start)
        losses.append(float(loss))
    return Run(1e3 * statistics.median(times), losses)


def both_ways(device: Any) -> tuple[Run, Run]:
    """Returns plain JAX's run and the accelerated one, from the same start."""
    return _trained(jax.jit(_step), device), _trained(jax.jit(xlaops.accelerate(_step)), device)
