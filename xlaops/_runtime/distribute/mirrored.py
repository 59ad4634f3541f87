"""The strategies that place replicas on devices."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from xlaops._core.errors import InvalidArgumentError
from xlaops._core.ops import op
from xlaops._runtime.devices.device import Device, find_device
from xlaops._runtime.distribute import cluster
from xlaops._runtime.distribute.datasets import stack_values
from xlaops._runtime.distribute.program import Programs
from xlaops._runtime.distribute.strategy import Strategy
from xlaops._runtime.distribute.values import AXIS
from xlaops._runtime.variables.buffers import own_copy


class _MeshStrategy(Strategy):
    _aggregates = True  # Whether a write inside `run` goes by the Variable's aggregation.

    def __init__(self, devices: Sequence[Device]) -> None:
        if not devices or len(set(devices)) < len(devices) or len({d.platform for d in devices}) > 1:
            raise InvalidArgumentError(
                f"devices must be one or more different devices of one platform, but got {list(devices)}."
            )
        mesh = jax.sharding.Mesh(np.array(devices), (AXIS,), axis_types=(jax.sharding.AxisType.Auto,))
        self._mirrored = jax.NamedSharding(mesh, jax.P())
        self._programs = Programs(self)

    def _mirror(self, value: Any) -> jax.Array:
        """Returns the storage of a new Variable, which in every process starts from the first one's value."""
        local = isinstance(value, np.ndarray) or value.is_fully_addressable
        if local and not self._mirrored.is_fully_addressable:
            host = np.ascontiguousarray(value).reshape(-1)
            first = multihost_utils.broadcast_one_to_all(host.view(np.uint8))
            value = np.asarray(first, np.uint8).view(value.dtype).reshape(value.shape)
            return jax.make_array_from_callback(value.shape, self._mirrored, lambda at: value[at].copy())
        return own_copy(value, self._mirrored)

    def _run(self, fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        return self._programs.run(fn, args, kwargs)

    def _map(self, fn: Callable[..., Any], values: Sequence[Any], args: Any, kwargs: Any) -> Any:
        return self._programs.run(fn, (stack_values(values, self._mirrored), *args), kwargs, mapping=True)


class MirroredStrategy(_MeshStrategy):
    """One replica on each of several devices of this process.

    Args:
        devices: JAX devices or names such as `"/gpu:0"`; by default, all of the default backend.
        cross_device_ops: Has no effect: XLA chooses the collectives.

    Examples:
        >>> import xlaops
        >>> strategy = xlaops.distribute.MirroredStrategy()
        >>> with strategy.scope():
        ...     total = xlaops.Variable(0.0, aggregation="sum")
        >>> for batch in strategy.experimental_distribute_dataset([[1.0, 2.0, 3.0, 4.0], [5.0]]):
        ...     _ = strategy.run(lambda x: total.assign_add(x.sum()), (batch,))
        >>> total.numpy().tolist()
        15.0
    """

    @op
    def __init__(
        self, devices: Iterable[Device | str] | None = None, cross_device_ops: object = None
    ) -> None:
        if isinstance(devices, str) or not isinstance(devices, Iterable | None):
            raise InvalidArgumentError(
                f'devices must be a list such as ["GPU:0", "GPU:1"], but got {devices!r}.'
            )
        super().__init__(jax.local_devices() if devices is None else [find_device(d) for d in devices])


class OneDeviceStrategy(_MeshStrategy):
    """A single replica on one device. Values stay plain arrays, and writes need no aggregation.

    Args:
        device: A JAX device or a name such as `"/gpu:0"`.

    Examples:
        >>> import xlaops
        >>> xlaops.distribute.OneDeviceStrategy("/cpu:0").run(lambda x: x + 1, (2,)).tolist()
        3
    """

    _aggregates = False

    @op
    def __init__(self, device: Device | str) -> None:
        super().__init__([find_device(device)])


class MultiWorkerMirroredStrategy(_MeshStrategy):
    """One replica on each device of several processes, which all run the same script.

    Create it before anything else uses JAX. The cluster comes from the arguments, else from `TF_CONFIG`, else
    from JAX's own detection (Slurm, Open MPI, Cloud TPU); with none of them it is this process alone. If
    `jax.distributed` is running already, that cluster is used.

    Args:
        coordinator_address: The `"host:port"` at which process 0 listens.
        num_processes: How many processes there are.
        process_id: The number of this one, from 0.
        local_device_ids: The GPUs that this process uses, where several share a host.
        timeout: Seconds to wait for the others at the start and at exit.
        heartbeat_timeout: Seconds of silence after which a process counts as dead and the others stop.

    Examples:
        >>> import xlaops
        >>> strategy = xlaops.distribute.MultiWorkerMirroredStrategy(num_processes=1)
        >>> strategy.reduce("sum", strategy.map([1, 2], lambda x: x)).tolist()
        3
    """

    @op
    def __init__(
        self,
        *,
        coordinator_address: str | None = None,
        num_processes: int | None = None,
        process_id: int | None = None,
        local_device_ids: Sequence[int] | None = None,
        timeout: int | None = None,
        heartbeat_timeout: int | None = None,
    ) -> None:
        given = cluster.Cluster(coordinator_address, num_processes, process_id)
        cluster.join(given, local_device_ids, timeout, heartbeat_timeout)
        super().__init__(jax.devices())
