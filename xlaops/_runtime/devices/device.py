"""Device names, and the scope that places ops."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

import jax

from xlaops._core.arrays import is_variable
from xlaops._core.errors import InvalidArgumentError, UnimplementedError
from xlaops._core.meshes import replicated
from xlaops._core.ops import op
from xlaops._core.placement import CURRENT_DEVICE, is_staging
from xlaops._core.settings import setting

Device = Any  # A `jax.Device`, which type checkers do not take for a class.

_KINDS = ("CPU", "GPU", "TPU")
_NAME = re.compile(
    r"(?:/job:localhost)?(?:/replica:0)?(?:/task:0)?/?(?:device:)?([a-z]+)(?::(\d{1,9}))?", re.I
)


def local_devices() -> dict[str, Device]:
    """Returns this process's devices by their full names, such as `"/device:CPU:0"`."""
    found: dict[str, Device] = {}
    for kind in _KINDS:
        with contextlib.suppress(RuntimeError):  # JAX's way to say that no such backend is installed.
            found |= {f"/device:{kind}:{i}": d for i, d in enumerate(jax.local_devices(backend=kind.lower()))}
    return found


def full_name(name: str | Device) -> Any:
    """Returns the full name of a device or of a short name, and anything else as it is."""
    if isinstance(name, jax.Device):
        return next((key for key, device in local_devices().items() if device == name), name)
    match = _NAME.fullmatch(name) if isinstance(name, str) else None
    return f"/device:{match[1].upper()}:{int(match[2] or 0)}" if match else name


def find_device(name: str | Device) -> Device:
    """Returns the device that a name stands for. A JAX device stands for itself."""
    if isinstance(name, jax.Device):
        return name
    present = local_devices()
    if not (isinstance(name, str) and _NAME.fullmatch(name)):
        raise InvalidArgumentError(
            f'A device is a JAX device or a name such as "/cpu:0", "GPU:0" or "/device:CPU:1", but got '
            f"{name!r}. This process has {', '.join(present)}."
        )
    if full_name(name) not in present:
        raise InvalidArgumentError(f"There is no device {name!r}. This process has {', '.join(present)}.")
    return present[full_name(name)]


def home_of(x: Any) -> Any:
    """Returns the sharding that puts a copy on each device of `x`, or None if `x` is not bound to any."""
    if isinstance(x, jax.core.Tracer):
        x = x.to_concrete_value()  # Eager differentiation knows it.
    if not isinstance(x, jax.Array) or not x.committed:
        return None
    return replicated(x.sharding)


def beside(anchor: Any, tree: Any) -> Any:
    """Moves the arrays of `tree` that are bound to other devices than `anchor` to its devices."""
    home = None if is_staging() else home_of(anchor)
    if home is None:
        return tree

    def move(x: Any) -> Any:
        own = None if is_variable(x) else home_of(x)
        return x if own is None or own.device_set == home.device_set else jax.device_put(x, home)

    return jax.tree.map(move, tree, is_leaf=is_variable)


@contextlib.contextmanager
def on_device(target: Device | None) -> Iterator[None]:
    """Opens a scope, unless that would take a part of a compiled program elsewhere. None lifts the scope."""
    moves = target is not None and target != CURRENT_DEVICE.get()
    if moves and is_staging() and jax.devices() != [target]:
        raise UnimplementedError(
            f"XLA cannot move a computation to {target} inside jit, scan or another compiled program, which "
            "runs on one device as a whole. Open the device scope around the compiled call, or split the "
            "program into one function for each device.",
            "device",
        )
    with setting(CURRENT_DEVICE, target), jax.default_device(target):
        yield


@op
def device(device_name: str | Device | None) -> contextlib.AbstractContextManager[None]:
    """Returns a scope in which xlaops ops and functions move their arguments to a device and run there.

    New Variables and JAX arrays are made there too. Scopes nest, and each thread has its own. Gradients
    flow back to the device that an argument came from.

    Args:
        device_name: `"/gpu:0"`, `"GPU:0"`, `"/device:CPU:1"` or a JAX device. None lifts the enclosing
            scope, and `""` keeps it.

    Returns:
        A context manager.

    Raises:
        InvalidArgumentError: There is no such device. The message lists those present.
        UnimplementedError: The scope is opened inside a compiled program and asks for another device.

    Examples:
        >>> import xlaops
        >>> with xlaops.device("/cpu:0"):
        ...     rows = xlaops.gather([5, 6], [1])
        >>> rows.device.platform
        'cpu'
    """
    if isinstance(device_name, str) and not device_name:
        return contextlib.nullcontext()
    return on_device(None if device_name is None else find_device(device_name))
