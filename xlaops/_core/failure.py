"""Failing a compiled program from within, so that the caller can catch the error and go on.

A device that fails alone leaves the others waiting in their next collective, until XLA aborts the process.
So the devices first agree on the failure, and then all of them call the host. That call stands behind a
collective in one branch of a `cond`, which XLA's CPU runtime keeps in order with all other collectives.
"""

import contextvars
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.custom_partitioning import custom_partitioning

from xlaops._core.arrays import is_traced
from xlaops._core.errors import OpError, UnimplementedError
from xlaops._core.settings import setting

Explain = Callable[..., OpError]  # Makes the error from the facts, which reach it as NumPy scalars.


def _raise(error: OpError) -> None:
    raise error


# What the host does with the error. A strategy collects it here instead, and raises it after the step.
HANDLER: contextvars.ContextVar[Callable[[OpError], None]] = contextvars.ContextVar(
    "xlaops_handler", default=_raise
)


class Keepsake(NamedTuple):
    """An array that the host gets before the program fails and takes its buffers with it.

    Attributes:
        save: `save(owner, position, block)` gets the block of the device at a flat position in the mesh.
        spec: How the array is split over the mesh of its type.
        owner: An integer that says whose array it is.
        array: The array.
    """

    save: Callable[[int, int, np.ndarray], None]
    spec: jax.P
    owner: Any
    array: jax.Array


class _Host:
    """The callback. Its class counts the failures of all programs."""

    failures = 0

    def __init__(self, explain: Explain, save: Any) -> None:
        self._explain, self._save, self.handle = explain, save, HANDLER.get()

    def __call__(self, facts: Any, kept: Any = ()) -> None:
        _Host.failures += 1
        for position, owner, block in kept:
            self._save(int(owner), int(position), np.array(block))
        self.handle(self._explain(*map(np.asarray, facts)))


def failure_count() -> int:
    """Returns a number that grows whenever a program fails through `fail_if`."""
    return _Host.failures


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


def _on_hidden_mesh(host: _Host, bad: jax.Array, facts: Any, kept: Any) -> None:
    """For one device, or for the shardings of `jit(in_shardings=)`, which no type shows."""

    def report() -> None:
        met = (_after_all_devices(facts[0]), *facts[1:])
        jax.debug.callback(host, met, [(0, *pair) for pair in kept], partitioned=True)

    lax.cond(bad, report, lambda: None)


def _on_each_device(host: _Host, axes: tuple[str, ...], bad: jax.Array, facts: Any, kept: Any) -> None:
    def report() -> None:
        _, *agreed = first_where(*lax.all_gather((bad, *facts), axes))
        jax.debug.callback(host, agreed, [(lax.axis_index(axes), *pair) for pair in kept])

    lax.cond(lax.pmax(bad.astype(np.int32), axes) > 0, report, lambda: None)


def _fail_everywhere(host: _Host, splits: Any, bad: jax.Array, facts: Any, kept: Any) -> None:
    arrays = *(array for _, array in kept), bad
    meshes = (jax.sharding.get_abstract_mesh(), *(jax.typeof(x).sharding.mesh for x in arrays))
    mesh = next((mesh for mesh in meshes if not mesh.empty), None)
    if mesh is None:
        return _on_hidden_mesh(host, bad, facts, kept)
    check = functools.partial(_on_each_device, host, mesh.axis_names)
    if free := {*mesh.axis_names} - {*mesh.manual_axes}:
        specs = (jax.P(), jax.P(), [(jax.P(), spec) for spec in splits])
        check = jax.shard_map(
            check, mesh=mesh, axis_names=free, in_specs=specs, out_specs=None, check_vma=False
        )
    return check(bad, facts, kept)


def fail_if(bad: jax.Array, explain: Explain, *facts: jax.Array, keep: Sequence[Keepsake] = ()) -> None:
    """Fails the running program on all of its devices if `bad`, with the error that `explain(*facts)` makes.

    All are scalars, and the facts are integers. Under `vmap` and in `shard_map`, the first bad lane or shard
    speaks for all. The host is called only on failure.
    """
    if not is_traced(bad):
        if bad:
            raise explain(*map(np.asarray, facts))
        return
    _require_callbacks()
    host = _Host(explain, keep and keep[0].save)
    check = jax.custom_batching.custom_vmap(
        functools.partial(_fail_everywhere, host, [one.spec for one in keep])
    )

    @check.def_vmap
    def _(size: int, mapped: Any, bad: jax.Array, facts: Any, kept: Any) -> tuple[None, None]:
        if size:
            lanes = [jnp.broadcast_to(x, (size,)) for x in (bad, *facts)]
            own = [
                one._replace(owner=owner, array=array)
                for one, (owner, array), in_lanes in zip(keep, kept, mapped[2], strict=True)
                if not any(in_lanes)
            ]
            with setting(HANDLER, host.handle):
                fail_if(bad.any(), explain, *first_where(*lanes)[1:], keep=own)
        return None, None

    check(bad, facts, [(one.owner, lax.stop_gradient(one.array)) for one in keep])
