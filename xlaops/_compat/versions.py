"""What differs among the supported releases of JAX."""

import functools
import inspect
import warnings
from collections.abc import Sequence
from typing import Any

import jax
import jaxlib.version
from jax.extend.core import Jaxpr, JaxprEqn

OLD_CPU_COMPILER = jax.__version_info__ < (0, 12)
SPLITS_UNIQUE_SCATTERS = jaxlib.version.__version_info__ >= (0, 12, 2)  # Over a CPU's cores.
# The newest jaxlib whose CPU scatter is known to be one sequential loop unless its indices are promised to be
# unique, with a combiner that can be swapped. StableHLO promises neither.
# Raise it once the tests pass with it raised.
NEWEST_TESTED = (0, 12, 2)
TESTED = jaxlib.version.__version_info__ <= NEWEST_TESTED


@functools.cache
def warn_of_slow_atomics(platform: str) -> None:
    """Warns, once, on a GPU whose compiler has no atomic addition of floats."""
    if platform == "gpu" and jaxlib.version.__version_info__ < (0, 11, 1):
        warnings.warn(
            f"On a GPU, jaxlib {jaxlib.version.__version__} adds floats in a compare-and-swap loop, which "
            "can be hundreds of times slower when indices repeat. Upgrade to JAX 0.11.1 or later.",
            RuntimeWarning,
            stacklevel=2,
        )


def only_on(device: Any) -> jax.sharding.Sharding:
    """Returns the sharding of an array that is on one device. Newer versions of JAX renamed its maker."""
    make = getattr(jax.sharding, "make_single_device_sharding", None) or jax.sharding.SingleDeviceSharding
    return make(device)


def open_jaxpr(closed: Any) -> Any:
    """Returns the jaxpr that `jax.make_jaxpr` wrapped. Newer versions of JAX wrap none."""
    return closed if isinstance(closed, Jaxpr) else closed.jaxpr


# Asks `jax.new_ref` for a ref whose writes carry no gradient and are not repeated by `jax.checkpoint`.
NO_GRADIENT: dict[str, Any] = (
    {"grad": False} if "grad" in inspect.signature(jax.new_ref).parameters else {"kind": "no_grad_no_remat"}
)


def scan_operands(eqn: JaxprEqn, operands: Sequence[Any]) -> list[list[Any]]:
    """Splits something for each operand of a scan into the constants, the carry and what it runs along."""
    if "ft_in" in eqn.params:
        return list(map(list, eqn.params["ft_in"].update(operands).unpack()))
    first, last = eqn.params["num_consts"], eqn.params["num_consts"] + eqn.params["num_carry"]
    return list(map(list, (operands[:first], operands[first:last], operands[last:])))
