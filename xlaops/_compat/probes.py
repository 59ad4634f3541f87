"""What JAX has no public way to ask, read from its call stack, its attributes and its error text.

All of it holds from JAX 0.10.2 to 0.12.2. Each probe has a test that fails if a release changes it.
"""

import functools
import inspect
import re
from collections.abc import Iterator
from types import FrameType
from typing import Any

import jax


def _frames(package: str, function: str | None, depth: int) -> Iterator[FrameType]:
    frame = inspect.currentframe()
    for _ in range(depth + 1):
        if frame is None:
            break
        in_package = frame.f_globals.get("__name__", "").startswith(f"{package}.")
        if in_package and function in (None, frame.f_code.co_name):
            yield frame
        frame = frame.f_back


def _called_from(package: str, function: str | None, depth: int) -> bool:
    return any(_frames(package, function, depth))


def written_refs(jaxpr: Any) -> set[Any]:
    """Returns the inputs and constants that a jaxpr writes to. JAX exports no classes for these effects."""
    return {e.input for e in jaxpr.effects if type(e).__name__ in ("WriteEffect", "AccumEffect")}


def is_lowering_refs() -> bool:
    """Tells whether the program that JAX is lowering holds a ref from outside it."""
    return any(frame.f_locals.get("mut") for frame in _frames("jax", None, 1000))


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


def is_exporting() -> bool:
    """Tells whether `jax.export` is tracing."""
    return _called_from("jax", "do_export", 1000)


def is_checkpointing() -> bool:
    """Tells whether Orbax is flattening a tree."""
    return _called_from("orbax", None, 9)


def is_returning() -> bool:
    """Tells whether JAX is flattening the result of a traced function."""
    return _called_from("jax", "set_result_paths", 9)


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
