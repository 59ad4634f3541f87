"""Errors for what JAX cannot do with mutable state, each with the way out."""

import contextlib
from collections.abc import Iterator

import jax
import numpy as np

from xlaops._compat import probes
from xlaops._core.errors import UnimplementedError
from xlaops._runtime.variables.context import manual_axes


def check_capture(name: str, own_axes: frozenset[str]) -> None:
    """Refuses a trace that cannot reach the storage of a Variable."""
    if not manual_axes() <= own_axes:
        raise UnimplementedError(
            f"{name!r} is used inside jax.shard_map, which cannot close over a Variable. Pass its value() as "
            "an argument and assign the result outside, or use a strategy's run()."
        )


def check_leaf(name: str, leaf: object) -> None:
    """Refuses to rebuild a Variable around an array or a derivative. JAX's placeholders pass."""
    if isinstance(leaf, jax.Ref):
        if probes.is_differentiated(leaf):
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
        f"The value of {name!r} is lost: a compiled function that held its memory failed or was interrupted. "
        "Give it a new value with assign(), for example from a checkpoint. Unlike a plain jax.jit, "
        "xlaops.function keeps Variables through Ctrl-C and through errors in callbacks."
    )


def outlived(name: str) -> UnimplementedError:
    """Returns the error for a tracer that is used after its trace."""
    return UnimplementedError(
        f"{name!r}, or a value given to it, comes from a JAX transformation that has ended. A Variable "
        "made inside jit lives for one call; to keep it, create it outside."
    )


def kept(name: str) -> UnimplementedError:
    """Returns the error for a Variable that a compiled function makes and stores."""
    return UnimplementedError(
        f"The Variable {name!r} is made inside a compiled function and kept after it, but would start afresh "
        "at every call. Create it before the first call, for example in __init__."
    )


def reached_twice() -> UnimplementedError:
    """Returns the error for a Variable that a program gets by two routes."""
    return UnimplementedError(
        "JAX cannot pass a Variable to a compiled function twice, or to one that also closes over it. Pass "
        "it once, or only close over it."
    )


@contextlib.contextmanager
def explained(name: str) -> Iterator[None]:
    """Rewords JAX's errors about one access to a Variable."""
    try:
        yield
    except jax.errors.UnexpectedTracerError as error:
        raise outlived(name) from error
    except Exception as error:
        if not probes.is_refusal(error, "write under vmap"):
            raise
        raise UnimplementedError(
            f"jax.vmap cannot write to {name!r}, which all its lanes share. Return the updates from the "
            "mapped function and write them in one scatter, or use lax.scan."
        ) from None
