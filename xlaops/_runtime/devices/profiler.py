"""What ran on which device, read from JAX's profiler."""

import contextlib
import dataclasses
import os
import pathlib
import re
import tempfile
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import jax

from xlaops._core.errors import InvalidArgumentError, UnimplementedError
from xlaops._core.placement import is_staging
from xlaops._runtime.devices.device import local_devices

_ACCELERATOR = re.compile(r"/device:[GT]PU:\d+")


@dataclasses.dataclass(frozen=True)
class NodeStats:
    """One run of one XLA operation.

    Attributes:
        name: The compiled program and the operation in it, such as `"jit_gather/gather_fusion"`.
        start: Microseconds from the start of the trace.
        duration: Microseconds.

    Examples:
        >>> import xlaops
        >>> xlaops.profiler.NodeStats("jit_f/dot", start=5.0, duration=2.0).duration
        2.0
    """

    name: str
    start: float
    duration: float


@dataclasses.dataclass
class DeviceStepStats:
    """What one device ran.

    Attributes:
        device: A full name, such as `"/device:CPU:0"`.
        node_stats: Its operations, in the order in which they started.

    Examples:
        >>> import xlaops
        >>> xlaops.profiler.DeviceStepStats("/device:CPU:0", []).device
        '/device:CPU:0'
    """

    device: str
    node_stats: list[NodeStats]


@dataclasses.dataclass
class StepStats:
    """What every device ran.

    Attributes:
        dev_stats: An entry for each device that ran something, sorted by kind and number.

    Examples:
        >>> import xlaops
        >>> xlaops.profiler.StepStats().dev_stats
        []
    """

    dev_stats: list[DeviceStepStats] = dataclasses.field(default_factory=list)


@dataclasses.dataclass
class RunMetadata:
    """The result of `trace`.

    Attributes:
        step_stats: Empty until the traced block ends.

    Examples:
        >>> import xlaops
        >>> xlaops.profiler.RunMetadata().step_stats.dev_stats
        []
    """

    step_stats: StepStats = dataclasses.field(default_factory=StepStats)


def _local_names() -> dict[str, str]:
    """A GPU's plane has CUDA's number for it, while names count the GPUs of this process from 0."""
    gpus = {name: device for name, device in local_devices().items() if "GPU" in name}
    return {f"/device:GPU:{device.local_hardware_id}": name for name, device in gpus.items()}


def _events(planes: Iterable[Any]) -> Iterator[tuple[str | None, Any, dict[str, Any]]]:
    """Yields each event with its facts, and with its device if that is an accelerator."""
    for plane in planes:
        accelerator = _ACCELERATOR.match(plane.name)
        for line in plane.lines:
            # An accelerator's other lines repeat these events in summary.
            if not accelerator or line.name.startswith("Stream" if "GPU" in plane.name else "XLA Ops"):
                yield from ((accelerator and accelerator[0], x, dict(x.stats)) for x in line.events)


def operations(planes: Iterable[Any]) -> Iterator[tuple[str, NodeStats, float]]:
    """Yields the device of each operation, the operation, and when its last thread ended.

    An accelerator has a plane of its own. The CPU's devices share the host's, and number their events.
    """
    with warnings.catch_warnings():
        # jaxlib warns about its own iterator types when it first makes them.
        warnings.filterwarnings("ignore", "builtin type .* has no __module__", DeprecationWarning)
        events = list(_events(planes))
    # A CPU operation that is handed to other threads has a second event, which consumes ("_c") its number.
    ends = {stats["_c"]: x.start_ns / 1e3 for _, x, stats in events if "_c" in stats and x.name[:4] == "end:"}
    for accelerator, event, stats in events:
        if accelerator or ("hlo_op" in stats and "device_ordinal" in stats):
            name = "/".join(filter(None, (stats.get("hlo_module"), stats.get("hlo_op", event.name))))
            node = NodeStats(name, event.start_ns / 1e3, event.duration_ns / 1e3)
            end = max(node.start + node.duration, ends.get(stats.get("_p"), 0))
            yield accelerator or f"/device:CPU:{stats['device_ordinal']}", node, end


def read_planes(planes: Iterable[Any]) -> StepStats:
    """Groups the XLA operations of a profile by device."""
    nodes: dict[str, list[NodeStats]] = {}
    names = _local_names()
    for device, node, _ in operations(planes):
        nodes.setdefault(names.get(device, device), []).append(node)
    devices = sorted(nodes, key=lambda name: (name.rpartition(":")[0], int(name.rpartition(":")[2])))
    return StepStats([DeviceStepStats(d, sorted(nodes[d], key=lambda node: node.start)) for d in devices])


def _wait_for_devices() -> None:
    """JAX returns before it has computed, so work could otherwise cross either end of the trace."""
    for platform in {"cpu", jax.default_backend()}:
        with contextlib.suppress(RuntimeError):  # The CPU backend can be switched off.
            for array in jax.live_arrays(platform):
                with contextlib.suppress(RuntimeError):  # A failed or donated array is its owner's concern.
                    array.block_until_ready()


@contextlib.contextmanager
def recording(log_dir: str | os.PathLike[str] | None, tool: str) -> Iterator[list[Any]]:
    """Profiles a block, and yields a list that gets the profile's planes when the block ends."""
    planes: list[Any] = []
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with tempfile.TemporaryDirectory() if log_dir is None else contextlib.nullcontext(log_dir) as folder:
        _wait_for_devices()
        try:
            pathlib.Path(folder).mkdir(parents=True, exist_ok=True)
            jax.profiler.start_trace(folder, profiler_options=options)
        except (OSError, RuntimeError) as error:
            raise InvalidArgumentError(
                f"The profiler did not start. It needs a writable folder and no other open trace: {error}",
                tool,
            ) from None
        try:
            yield planes
            _wait_for_devices()
        finally:
            jax.profiler.stop_trace()
        newest = max(pathlib.Path(folder).glob("plugins/profile/*/*.xplane.pb"), key=os.path.getmtime)
        planes += jax.profiler.ProfileData.from_file(str(newest)).planes


@contextlib.contextmanager
def trace(log_dir: str | os.PathLike[str] | None = None) -> Iterator[RunMetadata]:
    """Profiles a block, and yields a `RunMetadata` that is filled in when the block ends.

    It waits for the arrays that are still being computed. Keep the block's results, or wait for them.

    Args:
        log_dir: Where to keep the whole profile, for XProf or TensorBoard. By default it is discarded.

    Returns:
        A context manager that yields the `RunMetadata`.

    Raises:
        InvalidArgumentError: If `log_dir` cannot be written, or another trace is open.
        UnimplementedError: Inside jit.

    Examples:
        >>> import xlaops
        >>> with xlaops.profiler.trace() as metadata, xlaops.device("/cpu:0"):
        ...     rows = xlaops.gather([5, 6], [1, 0])
        >>> [stats.device for stats in metadata.step_stats.dev_stats]
        ['/device:CPU:0']
    """
    if not isinstance(log_dir, str | os.PathLike | None):
        raise InvalidArgumentError(f"log_dir must be a path or None, but got {log_dir!r}.", "trace")
    if is_staging():
        raise UnimplementedError(
            "Inside jit nothing runs yet, so there is nothing to profile. Trace the compiled call.", "trace"
        )
    metadata = RunMetadata()
    with recording(log_dir, "trace") as planes:
        yield metadata
    metadata.step_stats = read_planes(planes)
