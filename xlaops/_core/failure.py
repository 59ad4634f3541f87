"""Refusing from within a compiled program, so that the caller can catch the error and go on.

Under a plain `jax.jit` the program fails. One of our own runs to its end, and the host raises the error.

A device that fails alone leaves the others waiting in their next collective, until XLA aborts the process.
So the devices first agree on the failure, and then all of them call the host. That call stands behind a
collective in one branch of a `cond`, which XLA's CPU runtime keeps in order with all other collectives.
"""

import functools
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.extend.core import Primitive
from jax.interpreters import mlir

from xlaops._compat import probes
from xlaops._core.arrays import is_traced
from xlaops._core.errors import InvalidArgumentError, OpError, UnimplementedError

T = TypeVar("T")
Explain = Callable[..., OpError]  # Makes the error from the facts, which reach it as NumPy scalars.
Host = Callable[[Any], None]

# True while a program for `raising_refusals` is traced. Its checks only report, or Variables would be lost.
REPORTING = jax.make_user_context(False)
_REPORTS: list[OpError] = []
_ONE_AT_A_TIME = threading.RLock()  # A callback cannot tell which thread launched its program.


class Refusal(InvalidArgumentError, jax.errors.JaxRuntimeError):
    """A bad index that a running program found. It is also what a plain `jax.jit` would have raised."""


def raising_refusals(launch: Callable[[], tuple[T, jax.Array]]) -> T:
    """Launches a program that returns a result and a flag, waits for the flag, and raises any refusal."""
    with _ONE_AT_A_TIME:
        _REPORTS.clear()
        result, done = launch()
        done.block_until_ready()
        if _REPORTS:
            raise Refusal(_REPORTS[0].message, _REPORTS[0].op)
        return result


def _tell_host(reporting: bool, explain: Explain, facts: Any) -> None:
    error = explain(*map(np.asarray, facts))
    if not reporting:
        raise error
    _REPORTS.append(error)


def would_lose_variables() -> UnimplementedError:
    """Returns the error for a check that could fail a program which holds Variables."""
    return UnimplementedError(
        'bad_indices_policy="ERROR" fails a plain jax.jit or scan while it runs, and that would destroy the '
        "Variables and refs that it holds. Make xlaops.function the outermost compiled function, which keeps "
        "their values, or check the indices outside it."
    )


def _lower_check(_: Any, bad: Any, *, reporting: bool) -> list[Any]:
    if not reporting and probes.is_lowering_refs():
        raise would_lose_variables()
    return [bad]


# The identity, which marks a check. Only its lowering sees the whole program, cached inner jits included.
CHECK = Primitive("xlaops_check")
CHECK.def_impl(lambda bad, reporting: bad)
CHECK.def_abstract_eval(lambda bad, reporting: bad)
mlir.register_lowering(CHECK, _lower_check)


def _require_callbacks() -> None:
    """JAX hands a callback its arguments on a CPU device, and has no run-time errors on a TPU."""
    chosen = jax.default_device.value or jax.default_backend()
    cure = 'Check the indices outside jit, or let bad ones be dropped with "IGNORE".'
    if getattr(chosen, "platform", chosen) == "tpu":
        raise UnimplementedError(
            f'bad_indices_policy="ERROR" cannot check traced indices on a TPU, where JAX cannot stop a '
            f"running program with an error. {cure}"
        )
    try:
        jax.local_devices(backend="cpu")
    except RuntimeError:
        raise UnimplementedError(
            'bad_indices_policy="ERROR" reports traced indices through JAX\'s CPU backend, which is switched '
            f"off. Add it, as in JAX_PLATFORMS=cuda,cpu. {cure}"
        ) from None


def first_where(mask: jax.Array, *arrays: jax.Array) -> list[jax.Array]:
    """Returns the flat position of the first true entry of `mask`, and each array's entry there.

    It only reduces, so a sharded array stays where it is.
    """
    positions = lax.iota(int, mask.size).reshape(mask.shape)
    first = jnp.where(mask, positions, mask.size).min(initial=mask.size)
    return [first, *(jnp.where(positions == first, x, 0).sum(dtype=x.dtype) for x in arrays)]


@custom_partitioning
def _after_all_devices(x: jax.Array) -> jax.Array:
    """Returns a scalar through a collective over a mesh that is known only to the compiler."""
    return x


def _meet(mesh: Any, *_: Any) -> tuple[Any, ...]:
    everywhere = jax.NamedSharding(mesh, jax.P())
    return mesh, lambda x: lax.pmax(x, mesh.axis_names), everywhere, (everywhere,)


_after_all_devices.def_partition(_meet, sharding_rule="->")


def _on_hidden_mesh(host: Host, bad: jax.Array, facts: Any) -> None:
    """For one device, or for the shardings of `jit(in_shardings=)`, which no type shows."""

    def report() -> None:
        jax.debug.callback(host, (_after_all_devices(facts[0]), *facts[1:]), partitioned=True)

    lax.cond(bad, report, lambda: None)


def _on_each_device(host: Host, axes: tuple[str, ...], bad: jax.Array, facts: Any) -> None:
    def report() -> None:
        jax.debug.callback(host, first_where(*lax.all_gather((bad, *facts), axes))[1:])

    lax.cond(lax.pmax(bad.astype(np.int32), axes) > 0, report, lambda: None)


def _fail_everywhere(reporting: bool, explain: Explain, bad: jax.Array, facts: Any) -> None:
    host, bad = functools.partial(_tell_host, reporting, explain), CHECK.bind(bad, reporting=reporting)
    meshes = jax.sharding.get_abstract_mesh(), jax.typeof(bad).sharding.mesh
    mesh = next((mesh for mesh in meshes if not mesh.empty), None)
    if mesh is None:
        return _on_hidden_mesh(host, bad, facts)
    check = functools.partial(_on_each_device, host, mesh.axis_names)
    if free := {*mesh.axis_names} - {*mesh.manual_axes}:
        check = jax.shard_map(
            check, mesh=mesh, axis_names=free, in_specs=jax.P(), out_specs=None, check_vma=False
        )
    return check(bad, facts)


def fail_if(bad: jax.Array, explain: Explain, *facts: jax.Array) -> None:
    """Fails the running program on all of its devices if `bad`, with the error that `explain(*facts)` makes.

    All are scalars, and the facts are integers. Under `vmap` and in `shard_map`, the first bad lane or shard
    speaks for all. The host is called only on failure.
    """
    if not is_traced(bad):
        if bad:
            raise explain(*map(np.asarray, facts))
        return
    _require_callbacks()
    reporting = REPORTING.value
    check = jax.custom_batching.custom_vmap(functools.partial(_fail_everywhere, reporting, explain))

    @check.def_vmap
    def _(size: int, mapped: Any, bad: jax.Array, facts: Any) -> tuple[None, None]:
        if size:
            lanes = [jnp.broadcast_to(x, (size,)) for x in (bad, *facts)]
            with REPORTING(reporting):
                fail_if(bad.any(), explain, *first_where(*lanes)[1:])
        return None, None

    check(bad, facts)
