"""Tracing code for each platform, and leaving the pick to the lowering, which alone knows the platform."""

import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import jax
from jax import lax

from xlaops._choice.deferred import deferred
from xlaops._choice.forcing import FORCING
from xlaops._choice.thresholds import PLATFORMS
from xlaops._core.limits import is_static
from xlaops._core.placement import present_device
from xlaops._core.settings import is_op_determinism_enabled, op_determinism

T = TypeVar("T")

REACHING = jax.make_user_context(PLATFORMS)  # The platforms that can reach the code being traced.


def platform_of(device: Any) -> str:
    """Returns whose rules a device follows. An accelerator of an unknown kind follows a GPU's."""
    return device.platform if device.platform in PLATFORMS else "gpu"


def by_platform(functions: Mapping[str, Callable[..., T]], args: tuple[Any, ...]) -> T:
    """Traces each distinct function once."""

    def branch(function: Callable[..., T]) -> Callable[[], T]:
        def run() -> T:
            with REACHING(tuple(platform for platform in functions if functions[platform] is function)):
                return function(*args)

        return run

    default = functions.get("gpu") or next(iter(functions.values()))
    others = {platform: function for platform, function in functions.items() if function is not default}
    if not others:
        return default(*args)
    branches = {function: branch(function) for function in others.values()}
    return lax.platform_dependent(default=branch(default), **{key: branches[f] for key, f in others.items()})


def _can_defer(arrays: list[jax.Array]) -> bool:
    meshes = jax.sharding.get_abstract_mesh(), *(jax.typeof(x).sharding.mesh for x in arrays)
    known = all(mesh.empty for mesh in meshes) and all(is_static(*x.shape) for x in arrays)
    return known and REACHING.value == PLATFORMS and not jax.config.jax_disable_jit  # type: ignore[attr-defined]


def present_platform_first(function: Callable[..., T], *args: Any) -> T:
    """Returns `function(*args)`, traced for other platforms only if a program is lowered for one.

    `function` may close over no tracer, and `args` are trees of arrays.
    """
    arrays, structure = jax.tree.flatten(args)
    if not _can_defer(arrays):
        return function(*args)
    here = platform_of(present_device())
    others, own = (
        tuple(key for key in PLATFORMS if key != here),
        jax.jit(lambda *args: function(*args), inline=True),
    )
    settings = [
        functools.partial(REACHING, others),
        functools.partial(FORCING, FORCING.value),
        functools.partial(op_determinism, is_op_determinism_enabled()),
        functools.partial(jax.enable_x64, jax.enable_x64.value),
    ]
    with REACHING((here,)):
        shapes, result = jax.tree.flatten(own.eval_shape(*args))

    def elsewhere(*arrays: jax.Array) -> list[jax.Array]:
        with contextlib.ExitStack() as stack:
            for setting in settings:
                stack.enter_context(setting())
            return jax.tree.leaves(function(*jax.tree.unflatten(structure, arrays)))

    def later(*_: Any) -> T:
        return jax.tree.unflatten(result, deferred(elsewhere, shapes, *arrays))

    return by_platform({here: own} | dict.fromkeys(others, later), args)
