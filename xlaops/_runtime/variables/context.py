"""What surrounds a Variable when it is used: a trace, a strategy's scope, a replica or a gradient."""

import contextlib
import contextvars
import enum
from typing import Any, Protocol

import jax
from jax.extend.core import get_opaque_trace_state

with jax.core.eval_context():
    _NO_TRACE = get_opaque_trace_state()


class VariableAggregation(enum.Enum):
    """How the writes of several replicas to one Variable combine.

    Examples:
        >>> import xlaops
        >>> xlaops.Variable(0, aggregation=xlaops.VariableAggregation.SUM).aggregation.name
        'SUM'
    """

    NONE = 0
    SUM = 1
    MEAN = 2
    ONLY_FIRST_REPLICA = 3


class Replica(Protocol):
    """What a Variable needs from the replica that `Strategy.run` is tracing."""

    def local(self, cell: Any) -> Any:
        """Returns this replica's copy of a Variable's storage."""

    def lend(self, cell: Any) -> Any:
        """Returns the copy for an inner jit to take as an argument, through which it may write."""

    def combine(self, cell: Any, mode: str, value: Any, indices: Any = None) -> tuple[Any, Any]:
        """Returns the value and the indices that every replica must write."""


SCOPE: contextvars.ContextVar[Any] = contextvars.ContextVar("xlaops_strategy", default=None)
REPLICA: contextvars.ContextVar[Replica | None] = contextvars.ContextVar("xlaops_replica", default=None)

# Part of jit's cache key. Code that redirects Variables sets it, so that functions traced elsewhere are
# traced again instead of reaching the storage that they captured there.
REDIRECTION = jax.make_user_context(None)


def is_tracing() -> bool:
    """Tells whether any JAX transformation is at work."""
    return get_opaque_trace_state() != _NO_TRACE


def manual_axes() -> frozenset[str]:
    """Returns the mesh axes of the enclosing `jax.shard_map` calls."""
    return frozenset(jax.sharding.get_abstract_mesh().manual_axes)


def without_mesh() -> contextlib.AbstractContextManager[Any]:
    """Lifts `jax.set_mesh` for an eager call that must run where a Variable lives."""
    return contextlib.nullcontext() if jax.sharding.get_abstract_mesh().empty else jax.set_mesh(None)
