"""Choosing a method by platform when the program is lowered, and steering XLA's fusion."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import jax
import jaxlib.version
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata

T = TypeVar("T")

OLD_CPU_COMPILER = jax.__version_info__ < (0, 12)
# The newest jaxlib whose CPU scatter is known to be one sequential loop, with a combiner that can be swapped.
# StableHLO promises neither. Raise it once the tests pass with it raised.
NEWEST_TESTED = (0, 12, 2)
TESTED = jaxlib.version.__version_info__ <= NEWEST_TESTED

_ACCELERATOR_METHODS = jax.make_user_context(False)


def accelerator_methods() -> AbstractContextManager[Any]:
    """Makes the CPU run the methods meant for GPUs and TPUs, so that tests and benchmarks reach them."""
    return _ACCELERATOR_METHODS(True)


def on_platform(*args: Any, cpu: Callable[..., T], accelerator: Callable[..., T]) -> T:
    """Calls the function that suits the platform the program is lowered for."""
    if _ACCELERATOR_METHODS.value:
        return accelerator(*args)
    return lax.platform_dependent(*args, cpu=cpu, default=accelerator)


def on_known_scatter(*args: Any, cpu: Callable[..., T], otherwise: Callable[..., T]) -> T:
    """As `on_platform`, for a CPU method that relies on how the tested releases of jaxlib scatter."""
    return on_platform(*args, cpu=cpu, accelerator=otherwise) if TESTED else otherwise(*args)


@jax.jit
def _identity(x: jax.Array) -> jax.Array:
    return x


def _opaque_call(x: jax.Array) -> jax.Array:
    with set_xla_metadata(inlineable="false"):
        return _identity(x)


def fence(x: jax.Array) -> jax.Array:
    """Returns `x`, stored to memory: XLA may not fuse its producer into its consumers and recompute it.

    The CPU compiler of JAX 0.10 drops `optimization_barrier` before it fuses. A call that may not be
    inlined has the same effect there, and costs no copy.
    """
    return on_platform(x, cpu=_opaque_call, accelerator=lax.optimization_barrier)
