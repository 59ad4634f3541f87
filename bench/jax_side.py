"""The workloads in xlaops and in plain JAX, both jitted."""

import functools
import gc
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import xlaops
from bench.contender import BOTH, FORWARD, Contender
from bench.workloads import Data, Workload
from xlaops._catalogue.plain import PLAIN
from xlaops._tools.timer import Burst, Call


def run(ops: Any, w: Workload, index: jax.Array, *values: jax.Array) -> jax.Array:
    """The workload in `ops`, which is xlaops or `PLAIN`."""
    if w.family == "pool":
        return getattr(ops.nn, f"{w.how}_pool")(*values, *w.window, w.data_format)
    if w.family == "scatter":
        return getattr(ops, f"tensor_scatter_nd_{w.how}")(values[0], index, values[1])
    if w.family == "gather":
        return ops.gather(values[0], index)
    return getattr(ops.math, f"unsorted_segment_{w.how}")(*values, index, w.shape[0])


ours, plain = functools.partial(run, xlaops), functools.partial(run, PLAIN)


def _with_gradient(
    function: Callable[..., jax.Array], cotangent: jax.Array, index: jax.Array, *values: jax.Array
) -> Any:
    output, pull_back = jax.vjp(functools.partial(function, index), *values)
    return output, *pull_back(cotangent)


def compiled(function: Callable[..., Any], *args: Any) -> tuple[Call, dict[str, float]]:
    """Returns a blocking call, and its compile time (tracing included) and XLA's memory."""
    gc.collect()  # Or it may pay a quarter of a second for what earlier programs left.
    start = time.perf_counter()
    program = jax.jit(function).lower(*args).compile()
    figures = {"compile s": time.perf_counter() - start}
    if (memory := program.memory_analysis()) is not None:
        figures["temp MB"] = memory.temp_size_in_bytes / 1e6
        figures["in+out MB"] = (memory.argument_size_in_bytes + memory.output_size_in_bytes) / 1e6
    return Burst(lambda: program(*args), jax.block_until_ready), figures


def contender(
    function: Callable[..., jax.Array], w: Workload, data: Data, cotangent: np.ndarray
) -> Contender:
    """Compiles `ours` or `plain`."""
    bound = functools.partial(function, w)
    args = jax.device_put((data.index, *data.values))
    jax.clear_caches()  # Each program pays for all of its tracing.
    forward, forward_figures = compiled(lambda *args: (bound(*args),), *args)
    jax.clear_caches()
    both, both_figures = compiled(functools.partial(_with_gradient, bound), jnp.asarray(cotangent), *args)
    return Contender({FORWARD: forward, BOTH: both}, figures={FORWARD: forward_figures, BOTH: both_figures})


def expected(w: Workload, data: Data) -> tuple[np.ndarray, list[np.ndarray]]:
    """Draws a cotangent. Returns it, with the value and gradients by plain JAX in float32 on the CPU."""
    function = functools.partial(plain, w)
    values = [value.astype(np.float32) for value in data.values]
    cotangent = w.random(jax.eval_shape(function, data.index, *values).shape, 9)
    with jax.default_device(jax.devices("cpu")[0]):
        results = jax.jit(functools.partial(_with_gradient, function))(
            cotangent.astype(np.float32), data.index, *values
        )
    value, *gradients = map(np.asarray, results)
    if (w.family, w.how) == ("scatter", "max"):
        # JAX's rule leaves rounding noise on an element that lost to very many updates.
        gradients[0] = np.where(value == values[0], gradients[0], 0)
    return cotangent, [np.maximum(value, np.finfo(np.float32).min), *gradients]  # TensorFlow's empty segment.


def copy_of(megabytes: float) -> Call:
    """A plain copy that reads and writes this much in all."""
    return compiled(lambda x: x + 1, jnp.zeros(int(megabytes * 1e6 / 8), np.float32))[0]
