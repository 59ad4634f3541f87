"""What JAX has no public way to ask, read from its call stack, its attributes and its error text.

All of it holds from JAX 0.10.2 to 0.12.2. Each probe has a test that fails if a release changes it.
"""

import functools
import inspect
import itertools
import re
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import Any

import jax


def _callers(package: str, depth: int) -> Iterator[FrameType]:
    frames = (frame for frame, _ in itertools.islice(traceback.walk_stack(inspect.currentframe()), depth))
    return (frame for frame in frames if frame.f_globals.get("__name__", "").startswith(f"{package}."))


def is_lowering_refs() -> bool:
    """Tells whether the program that JAX is lowering holds a ref from outside it.

    A lowering rule is not told so, and a check that failed such a program would destroy its Variables.
    """
    return any(frame.f_locals.get("mut") for frame in _callers("jax", 1000))


def is_checkpointing() -> bool:
    """Tells whether Orbax is flattening a tree. It would save hidden indices that it could never restore."""
    return any(_callers("orbax", 10))


@functools.cache
def _transposes_checkpoints(remat3: object) -> bool:
    try:
        jax.eval_shape(jax.linear_transpose(jax.checkpoint(jax.lax.neg), 1.0), 1.0)
    except NotImplementedError:
        return False
    return True


def transposes_checkpoints() -> bool:
    """Tells whether JAX can transpose a `jax.checkpoint`. Under `jax_remat3` it cannot."""
    return _transposes_checkpoints(jax.config.values.get("jax_remat3"))


def is_differentiated(ref: object) -> bool:
    """Tells whether a traced ref carries a derivative."""
    return type(ref).__name__ in ("JVPTracer", "LinearizeTracer")


def is_tracer_of(x: object, trace: object) -> bool:
    """Tells whether a value is one of a trace's own tracers."""
    return isinstance(x, jax.core.Tracer) and x._trace is trace


def buffer_of(ref: Any) -> jax.Array:
    """Returns the array inside a concrete ref, which the next write deletes.

    The public `ref[...]` copies it, in a program that takes the ref along if it fails.
    """
    buffer = getattr(getattr(ref, "_refs", None), "_buf", None)
    return ref[...] if buffer is None else buffer


_REFUSALS = {
    "several devices": "^DeviceAssignmentMismatchError|Received incompatible devices",
    "ref reached twice": "only one reference to a mutable|both closed over and",
    "write under vmap": "unbatched array reference",
    "backend started": "must be called before",
    "no coordinator": "coordinator_address.*defined",
    "cluster incomplete": "defined",
}


def is_refusal(error: Exception, kind: str) -> bool:
    """Tells whether an error is JAX's refusal of a given kind."""
    return re.search(_REFUSALS[kind], f"{type(error).__name__}: {error}") is not None


def has_started() -> bool:
    """Tells whether JAX has made a backend, after which it refuses another number of CPU devices."""
    count = jax.config.values["jax_num_cpu_devices"]
    try:
        jax.config.update("jax_num_cpu_devices", abs(count) + 1)
    except RuntimeError:
        return True
    jax.config.update("jax_num_cpu_devices", count)
    return False
