"""The device that the innermost `xlaops.device` scope asks for."""

import contextvars
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

from xlaops._compat.versions import only_on

CURRENT_DEVICE: contextvars.ContextVar[Any] = contextvars.ContextVar("xlaops_device", default=None)


def is_staging() -> bool:
    """Tells whether JAX is building one program, as in `jit` or `scan`. Eager `grad` and `vmap` are not."""
    return isinstance(lax.stop_gradient(np.float32(0)), jax.core.Tracer)


def present_device() -> Any:
    """Returns the device that a new computation runs on, unless its arguments say otherwise."""
    chosen = jax.default_device.value
    return chosen if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)[0]


def place(arrays: Sequence[Any]) -> Sequence[Any]:
    """Moves an op's arguments to the scope's device, if there is a scope."""
    device = CURRENT_DEVICE.get()
    if device is None:
        return arrays
    if not is_staging():
        return jax.device_put(arrays, device)
    if jax.sharding.get_abstract_mesh().manual_axes:  # In `shard_map`, each shard has its device.
        return arrays
    # A program ignores `device_put`. A constraint makes all of it run on the device, or fail to start.
    return lax.with_sharding_constraint(arrays, only_on(device))
