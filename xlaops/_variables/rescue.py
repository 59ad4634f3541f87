"""The value of a Variable, as the devices of a failing program send it to the host."""

import threading
from typing import Any

import jax
import numpy as np

from xlaops._core.limits import Shape

_PATIENCE = 30  # Seconds. The caller can see the error of one device while the others still send.


class Rescue:
    """Collects a block from each of this process's devices."""

    def __init__(self, shape: Shape, sharding: Any) -> None:
        self._shape, self._sharding = shape, sharding
        self._blocks: dict[Any, np.ndarray] = {}
        self._arrival = threading.Condition()

    def add(self, position: int, block: np.ndarray) -> None:
        """Keeps the block of the device at a flat position in the mesh."""
        mesh = getattr(self._sharding, "mesh", None)
        (device,) = self._sharding.device_set if mesh is None else [mesh.devices.flat[position]]
        with self._arrival:
            self._blocks[device] = block
            self._arrival.notify_all()

    def clear(self) -> None:
        """Forgets the blocks, which a newer value has outdated."""
        with self._arrival:
            self._blocks = {}

    def take(self) -> jax.Array | None:
        """Returns the value, or None if it was not sent."""
        devices = self._sharding.addressable_devices
        with self._arrival, jax.core.eval_context():
            if not self._blocks or not self._arrival.wait_for(lambda: devices <= {*self._blocks}, _PATIENCE):
                return None
            shards = [jax.device_put(self._blocks[device], device) for device in devices]
            return jax.make_array_from_single_device_arrays(self._shape, self._sharding, shards)
