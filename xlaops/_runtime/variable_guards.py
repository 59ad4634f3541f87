"""Errors for what JAX cannot do with mutable state, each with the way out.

JAX refuses all of these itself, in words about its internals. Where it offers no hook, the call stack tells
what is going on; if a JAX release renames those functions, its own error appears instead of ours.
"""

import contextlib
import inspect
from collections.abc import Iterator

import jax
import numpy as np

from xlaops._core.errors import UnimplementedError
from xlaops._runtime.variable_context import manual_axes


def _called_from(package: str, function: str | None, depth: int) -> bool:
    frame = inspect.currentframe()
    for _ in range(depth):
        if frame is None:
            break
        in_package = frame.f_globals.get("__name__", "").startswith(f"{package}.")
        if in_package and function in (None, frame.f_code.co_name):
            return True
        frame = frame.f_back
    return False


def check_capture(name: str, own_axes: frozenset[str], persistent: bool) -> None:
    """Refuses a trace that cannot reach the storage of a Variable."""
    if not manual_axes() <= own_axes:
        raise UnimplementedError(
            f"{name!r} is used inside jax.shard_map, which cannot close over a Variable. Pass its value() as "
            "an argument and assign the result outside, or use a strategy's run()."
        )
    if persistent and _called_from("jax", "do_export", 1000):
        raise UnimplementedError(
            f"{name!r} is mutable state, which jax.export cannot hold. Export a function of arrays, and take "
            "those from xlaops.state.read(variables)."
        )


def check_not_exposed(name: str) -> None:
    """Refuses a Variable among the results of a traced function, or in a checkpoint."""
    if _called_from("orbax", None, 8):
        raise UnimplementedError(
            f"Orbax cannot save or restore the Variable {name!r}. Save xlaops.state.read(variables), and "
            "give what it restores to xlaops.state.assign."
        )
    if _called_from("jax", "set_result_paths", 8):
        raise UnimplementedError(
            f"{name!r} is a Variable, which jit, scan and cond cannot return or carry. Its writes take "
            "effect without that: close over it, and return nothing or its value()."
        )


def check_leaf(name: str, leaf: object) -> None:
    """Refuses to rebuild a Variable around an array or a derivative. JAX's placeholders pass."""
    if isinstance(leaf, jax.Ref):
        if type(leaf).__name__ in ("JVPTracer", "LinearizeTracer"):
            raise UnimplementedError(
                f"JAX cannot differentiate against the Variable {name!r}. Use "
                "xlaops.state.value_and_grad(fn, variables)."
            )
    elif isinstance(leaf, jax.Array | np.ndarray):
        raise UnimplementedError(
            f"A tree function turned the Variable {name!r} into an array. Give Optax, Orbax and jax.tree.map "
            "the values from xlaops.state.read(variables), and store results with xlaops.state.assign."
        )


def lost(name: str) -> UnimplementedError:
    """Returns the error for a Variable whose memory went down with a failed computation."""
    return UnimplementedError(
        f"The value of {name!r} is lost: a compiled function that held its memory failed while running. "
        "Give it a new value with assign(), for example from a checkpoint. A Variable outlives a refusal of "
        "its own indices if the function closes over it, or if it is an argument of an xlaops.function."
    )


def outlived(name: str) -> UnimplementedError:
    """Returns the error for a tracer that is used after its trace."""
    return UnimplementedError(
        f"{name!r}, or a value given to it, comes from a JAX transformation that has ended. A Variable "
        "made inside jit lives for one call; to keep it, create it outside."
    )


@contextlib.contextmanager
def explained(name: str) -> Iterator[None]:
    """Rewords JAX's errors about one access to a Variable."""
    try:
        yield
    except jax.errors.UnexpectedTracerError as error:
        raise outlived(name) from error
    except Exception as error:
        if "unbatched array reference" not in str(error):
            raise
        raise UnimplementedError(
            f"jax.vmap cannot write to {name!r}, which all its lanes share. Return the updates from the "
            "mapped function and write them in one scatter, or use lax.scan."
        ) from None
