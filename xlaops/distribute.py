"""Data parallelism over the devices of one process or of many."""

from xlaops._distribute.mirrored import MirroredStrategy, MultiWorkerMirroredStrategy, OneDeviceStrategy
from xlaops._distribute.replica import ReplicaContext
from xlaops._distribute.strategy import Strategy, get_replica_context, get_strategy
from xlaops._distribute.values import PerReplica, ReduceOp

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
