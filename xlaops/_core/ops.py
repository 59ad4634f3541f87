"""The path of a call: `op` names it, `staged` picks eager or XLA mode, and a `Kernel` runs its plan."""

import contextlib
import contextvars
import functools
import inspect
import sys
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Concatenate, ParamSpec, TypeVar

import jax

from xlaops._core import shortcuts
from xlaops._core.arrays import kind_of, strings_under_jit
from xlaops._core.errors import InvalidArgumentError, OpError
from xlaops._core.meshes import Dim, call_partitioned
from xlaops._core.placement import CURRENT_DEVICE, place
from xlaops._core.settings import setting
from xlaops._families import member

P = ParamSpec("P")
T = TypeVar("T")

XLA_MODE: contextvars.ContextVar[bool | None] = contextvars.ContextVar("xlaops_xla_mode", default=None)
# While `explain` traces: its `DecisionLog`. Each op then gets a named scope.
LOG = jax.make_user_context(None)
_SIZE_HINT = " Unlike in jax.ops, the number of segments is a keyword here: pass num_segments=."
OP_SCOPE = "xlaops.op."
KERNEL_PREFIX = "xlaops_"  # Marks our own `jit` calls in a program.
# For the error that a compiled program raises after the call of the op has returned.
CURRENT_OP: contextvars.ContextVar[str | None] = contextvars.ContextVar("xlaops_op", default=None)


def xla_mode(enabled: bool = True) -> contextlib.AbstractContextManager[None]:
    """Makes every op see tracers, as inside `jax.jit`, while its caller goes on with concrete arrays."""
    return setting(XLA_MODE, enabled)


def in_xla_mode() -> bool:
    """Tells whether `xla_mode` is on."""
    return bool(XLA_MODE.get())


def op(function: Callable[P, T]) -> Callable[P, T]:
    """Marks a public op: its errors carry its name, and its `name` argument becomes a named scope."""
    parameters = inspect.signature(function).parameters
    positional = [key for key, p in parameters.items() if p.kind is p.POSITIONAL_OR_KEYWORD]
    position = positional.index("name") if "name" in positional else sys.maxsize
    is_method = positional[:1] == ["self"]
    hint = _SIZE_HINT if position == 2 and "num_segments" in parameters else ""
    label = function.__qualname__.removesuffix(".__init__")

    def _label_of(args: tuple[Any, ...]) -> str:
        """A method goes by the class of its object, since the one that defines it may be private."""
        return f"{type(args[0]).__name__}.{function.__name__}".removesuffix(".__init__")

    def labelled(*args: Any, **kwargs: Any) -> T:
        name = args[position] if len(args) > position else kwargs.get("name")
        called = _label_of(args) if is_method and args else label
        token = CURRENT_OP.set(called)
        try:
            if name is None:
                return function(*args, **kwargs)
            if not isinstance(name, str):
                raise InvalidArgumentError(f"name must be a string or None, but got {name!r}.{hint}")
            shortcuts.forbid()
            with jax.named_scope(name):
                return function(*args, **kwargs)
        except OpError as error:
            error.op = error.op or called
            raise
        finally:
            CURRENT_OP.reset(token)

    quickly = shortcuts.Shortcuts(labelled).call

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        if LOG.value is not None:
            with jax.named_scope(OP_SCOPE + label):
                return labelled(*args, **kwargs)
        if XLA_MODE.get() or CURRENT_DEVICE.get() is not None:
            return labelled(*args, **kwargs)
        try:
            return quickly(args, kwargs)
        except OpError as error:  # A remembered kernel is traced again under other settings.
            error.op = error.op or label
            raise

    return call


def op_family(pattern: str) -> Callable[[Callable[Concatenate[str, P], T]], Callable[..., Callable[P, T]]]:
    """Turns the definition of several ops into what makes each, from the last arguments of `member`."""
    return lambda definition: lambda *args, **defaults: op(member(definition, pattern, *args, **defaults))


def staged(body: Callable[..., T]) -> Callable[..., T]:
    """Marks the part of an op that may look at values: `body(options, *arrays)`, with hashable options.

    In XLA mode it runs under `jax.jit`.
    """
    jitted = jax.jit(lambda op_name, options, *arrays: body(options, *arrays), static_argnums=(0, 1))

    def call(options: Hashable, *arrays: Any) -> T:
        if not XLA_MODE.get():
            return body(options, *arrays)
        if any(kind_of(x.dtype) == "string" for x in arrays):
            raise strings_under_jit()
        return jitted(CURRENT_OP.get(), options, *place(arrays))

    return call


class Kernel:
    """A pure function of a hashable plan and arrays, compiled once for each plan.

    Args:
        function: `function(plan, *arrays)`.
        result_dims: `result_dims(plan, *dims)` says how the result is split on an explicit mesh, given a
            list of `Dim` for each array.
    """

    def __init__(self, function: Callable[..., Any], result_dims: Callable[..., Sequence[Dim]]) -> None:
        self._function = function
        self._result_dims = result_dims
        self._compiled = functools.lru_cache(maxsize=1024)(self._compile)

    def _compile(self, plan: Hashable) -> Callable[..., Any]:
        def run(*arrays: jax.Array) -> Any:
            function = functools.partial(self._function, plan)
            return call_partitioned(function, functools.partial(self._result_dims, plan), arrays)

        run.__name__ = run.__qualname__ = KERNEL_PREFIX + self._function.__name__.lstrip("_")
        return jax.jit(run)

    def __call__(self, plan: Hashable, *arrays: Any) -> Any:
        compiled = self._compiled(plan)
        result = compiled(*place(arrays))
        shortcuts.note_launch(compiled, arrays, result)
        return result


def kernel(result_dims: Callable[..., Sequence[Dim]]) -> Callable[[Callable[..., Any]], Kernel]:
    """Turns a function into a `Kernel`."""
    return lambda function: Kernel(function, result_dims)
