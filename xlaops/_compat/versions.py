"""What differs among the supported releases of JAX."""

from typing import Any

import jax
import jaxlib.version

OLD_CPU_COMPILER = jax.__version_info__ < (0, 12)
# The newest jaxlib whose CPU scatter is known to be one sequential loop, with a combiner that can be swapped.
# StableHLO promises neither. Raise it once the tests pass with it raised.
NEWEST_TESTED = (0, 12, 2)
TESTED = jaxlib.version.__version_info__ <= NEWEST_TESTED


def only_on(device: Any) -> jax.sharding.Sharding:
    """Returns the sharding of an array that is on one device. Newer versions of JAX renamed its maker."""
    make = getattr(jax.sharding, "make_single_device_sharding", None) or jax.sharding.SingleDeviceSharding
    return make(device)
