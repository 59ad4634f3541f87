"""`accelerate`: a function, layer or model whose calls run a rewritten program."""

import functools
import sys
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax

from xlaops._accelerate.driver import run_rewritten
from xlaops._accelerate.state import keras_models, nnx_objects
from xlaops._accelerate.state.stores import keeping_stores
from xlaops._compat import libraries
from xlaops._core.arguments import require_callable
from xlaops._core.errors import InvalidArgumentError
from xlaops._core.ops import op

P = ParamSpec("P")
T = TypeVar("T")


def _call(fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    keras_models.check_call(fn, args, kwargs)
    run = functools.partial(keeping_stores, run_rewritten, [fn, args, kwargs, *libraries.module_scopes()])
    return nnx_objects.call_by(functools.partial(keras_models.keeping_masks, run), fn, args, kwargs)


class _Wrapper:
    """What a module that holds `fn` needs, to stand in its place."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return _call(self.fn, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        # Private names are those by which Python and the libraries copy and flatten the wrapper itself.
        if name == "fn" or (name.startswith("_") and name != "__name__"):
            raise AttributeError(name)
        return getattr(self.fn, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return accelerate, (self.fn,)


@functools.cache
def _equinox_wrapper(eqx: Any) -> Any:
    class Accelerated(_Wrapper, eqx.nn.StatefulLayer):
        fn: Any

        # `jax.jit` hashes and compares its function, and Equinox's own ways fail on arrays and tracers.
        __hash__, __eq__ = object.__hash__, object.__eq__

        def is_stateful(self) -> bool:
            return isinstance(self.fn, eqx.nn.StatefulLayer) and self.fn.is_stateful()

        def __get__(self, instance: Any, owner: Any = None) -> Any:
            """`eqx.filter_jit` makes a module of a method, which must still be given its `self`."""
            binds = instance is not None and hasattr(type(self.fn), "__get__")
            return eqx.Partial(self, instance) if binds else self

    return Accelerated


@functools.cache
def _nnx_wrapper(nnx: Any) -> Any:
    class Accelerated(_Wrapper, nnx.Module):
        def __init__(self, fn: Any) -> None:
            self.fn = fn

        def __setattr__(self, name: str, value: Any) -> None:
            """What is read from `fn` is written to it too. Otherwise `wrapper.rate = 0` would do nothing."""
            if name == "fn" or name.startswith("_"):
                super().__setattr__(name, value)
            else:
                setattr(self.fn, name, value)

    return Accelerated


def _refuse_unbound_linen(fn: Any) -> None:
    if (linen := sys.modules.get("flax.linen")) and isinstance(fn, linen.Module) and fn.scope is None:
        raise InvalidArgumentError(
            f"A Linen module must be bound to its variables, but this {type(fn).__name__} is not. For a "
            "whole model, write xlaops.accelerate(model.apply). For a layer that `setup` makes, assign it "
            "as it is, and write xlaops.accelerate(self.layer)(x) where it is called."
        )


@op
def accelerate(fn: Callable[P, T]) -> Callable[P, T]:
    """Returns `fn`, with JAX's convolutions, pools, scatters and sums of gathered rows run by our methods.

    Results keep JAX's meaning, and differ only in rounding and in NaN that JAX would lose. What would not be
    faster is left alone. With determinism on, what would not be reproducible is rewritten too.
    `methods.explain(accelerate(fn), *args)` lists each step and the reason.

    Args:
        fn: A layer, a model or a whole training step, which JAX can trace. Arguments that are not arrays
            are static, and Flax NNX objects among them may be changed in place. It is traced at every call,
            so put `jit` around it or inside it.

    Returns:
        A function with the same arguments and results. If `fn` is a pytree or a module of Equinox or Flax
        NNX, so is the result, and its parameters are those of `fn`.

    Raises:
        InvalidArgumentError: If `fn` is not callable, or is a Keras layer or an unbound Linen module. The
            message says what to wrap instead.

    Examples:
        >>> import jax, numpy as np, xlaops
        >>> def pool(x):
        ...     return jax.lax.reduce_window(x, -np.inf, jax.lax.max, (3,), (2,), "VALID")
        >>> jax.jit(xlaops.accelerate(pool))(np.arange(20_001, dtype="float32"))[:3].tolist()
        [2.0, 4.0, 6.0]
    """
    require_callable(fn, "fn")
    _refuse_unbound_linen(fn)
    keras_models.prepare(fn)
    # A function would hide the parameters from the library that trains them.
    if (eqx := sys.modules.get("equinox")) and isinstance(fn, eqx.Module):
        return _equinox_wrapper(eqx)(fn)
    if (nnx := sys.modules.get("flax.nnx")) and isinstance(fn, nnx.Module):
        return _nnx_wrapper(nnx)(fn)
    if jax.tree_util.is_tree_node(type(fn)):
        return jax.tree_util.Partial(_call, fn)

    @functools.wraps(fn, updated=())
    def accelerated(*args: P.args, **kwargs: P.kwargs) -> T:
        return _call(fn, *args, **kwargs)

    return accelerated
