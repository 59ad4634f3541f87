"""The device that the innermost `xlaops.device` scope asks for."""

import contextvars
from collections.abc import Sequence
from typing import Any

import jax

CURRENT_DEVICE: contextvars.ContextVar[Any] = contextvars.ContextVar("xlaops_device", default=None)


def place(arrays: Sequence[Any]) -> Sequence[Any]:
    """Moves an op's arguments to the scope's device, if there is a scope."""
    device = CURRENT_DEVICE.get()
    return arrays if device is None else jax.device_put(arrays, device)
