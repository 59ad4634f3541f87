"""Data parallelism over the devices of one process or of many."""

from xlaops._runtime.distribute.mirrored import (
    MirroredStrategy,
    MultiWorkerMirroredStrategy,
    OneDeviceStrategy,
)
from xlaops._runtime.distribute.replica import ReplicaContext
from xlaops._runtime.distribute.strategy import Strategy, get_replica_context, get_strategy
from xlaops._runtime.distribute.values import PerReplica, ReduceOp

__all__ = [
    "MirroredStrategy",
    "MultiWorkerMirroredStrategy",
    "OneDeviceStrategy",
    "PerReplica",
    "ReduceOp",
    "ReplicaContext",
    "Strategy",
    "get_replica_context",
    "get_strategy",
]
