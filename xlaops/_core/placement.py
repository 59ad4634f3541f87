"""The device that the innermost `xlaops.device` scope asks for."""

import contextvars
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

CURRENT_DEVICE: contextvars.ContextVar[Any] = contextvars.ContextVar("xlaops_device", default=None)


def is_staging() -> bool:
    """Tells whether JAX is building one program, as in `jit` or `scan`. Eager `grad` and `vmap` are not."""
    return isinstance(lax.stop_gradient(np.float32(0)), jax.core.Tracer)


def only_on(device: Any) -> jax.sharding.Sharding:
    """Returns the sharding of an array that is on one device. Newer versions of JAX renamed its maker."""
    make = getattr(jax.sharding, "make_single_device_sharding", None) or jax.sharding.SingleDeviceSharding
    return make(device)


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
