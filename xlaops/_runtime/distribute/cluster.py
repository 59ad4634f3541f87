"""Finding the other processes and joining them through `jax.distributed`."""

import ipaddress
import json
import os
import re
import socket
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

from xlaops._compat import probes
from xlaops._core.arguments import as_int, as_positive
from xlaops._core.errors import InvalidArgumentError, UnimplementedError
from xlaops._core.limits import INT32_MAX

_ADDRESS = re.compile(r"(.+):(\d{1,5})")
_LOOPBACK = re.compile(r"localhost|127(\.\d+){3}|\[::1\]")


class Cluster(NamedTuple):
    """Where process 0 listens, how many processes there are and which this is. None leaves it to JAX."""

    coordinator_address: str | None = None
    num_processes: int | None = None
    process_id: int | None = None


def _tasks(job: Any) -> dict[int, str]:
    """Reads a job: a list of addresses, or a dict of them by task number, which may have gaps."""
    if not isinstance(job, list | dict):
        raise TypeError(job)
    return dict(sorted((int(i), x) for i, x in (job.items() if isinstance(job, dict) else enumerate(job))))


def _from_tf_config(text: str) -> Cluster:
    try:
        config = json.loads(text)
        jobs = {name: tasks for name, job in (config.get("cluster") or {}).items() if (tasks := _tasks(job))}
        if not jobs:
            return Cluster()
        task = config["task"]
        others = sorted((set(jobs) - {"evaluator"} | {task["type"]}) - {"chief", "worker"})
        if others:
            raise UnimplementedError(
                f"TF_CONFIG names the job {others[0]!r}, but only a chief and workers can hold replicas. "
                "Remove it."
            )
        for job in ("chief", "evaluator"):
            if len(jobs.get(job, ())) > 1:
                raise InvalidArgumentError(
                    f"TF_CONFIG may name one {job} at most, but names {len(jobs[job])}. Make workers of them."
                )
        members = [(job, i) for job in ("chief", "worker") for i in jobs.get(job, ())]
        first_job, first_index = members[0]
        return Cluster(
            jobs[first_job][first_index], len(members), members.index((task["type"], int(task["index"])))
        )
    except InvalidArgumentError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError):
        raise InvalidArgumentError(
            'TF_CONFIG must be JSON like {"cluster": {"worker": ["host1:1234", "host2:1234"]}, "task": '
            f'{{"type": "worker", "index": 0}}}}, with a task that is in the cluster, but it is {text!r}.'
        ) from None


def _resolve(given: Cluster) -> Cluster:
    """Fills in what the arguments leave open from `TF_CONFIG`, and checks the result."""
    text = os.environ.get("TF_CONFIG") if None in given and given.num_processes != 1 else None
    found = _from_tf_config(text) if text else Cluster()
    address, count, index = (
        own if own is not None else other for own, other in zip(given, found, strict=True)
    )
    if address is not None and not (isinstance(address, str) and _ADDRESS.fullmatch(address)):
        raise InvalidArgumentError(f'coordinator_address must be "host:port", but got {address!r}.')
    count = None if count is None else as_positive(count, "num_processes", INT32_MAX)
    index = None if index is None else as_int(index, "process_id")
    if index is not None and not 0 <= index < (count or INT32_MAX):
        raise InvalidArgumentError(f"process_id must be at least 0 and below num_processes, but got {index}.")
    return Cluster(address, count, index)


def _can_bind(family: int, address: Any) -> bool:
    try:
        with socket.socket(family) as probe:
            probe.bind(address)
    except OSError:
        return False
    return True


def _is_own(host: str) -> bool:
    """Tells whether `host` names an interface of this machine that other machines can reach.

    Many systems resolve their own name to a loopback address. Listening there would lock the others out.
    """
    try:
        found = socket.getaddrinfo(host.strip("[]"), 0, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return False
    return any(
        not ipaddress.ip_address(at[0]).is_loopback and _can_bind(family, at) for family, *_, at in found
    )


def _bind_address(cluster: Cluster) -> str | None:
    """Returns where process 0 listens. None leaves it to JAX, whose default is every interface."""
    address = cluster.coordinator_address or os.environ.get("JAX_COORDINATOR_ADDRESS", "")
    host = address.rpartition(":")[0]
    if _LOOPBACK.fullmatch(host):
        return address
    ours_to_choose = host and not cluster.process_id and "JAX_COORDINATOR_BIND_ADDRESS" not in os.environ
    return address if ours_to_choose and _is_own(host) else None


def _options(cluster: Cluster, devices: Sequence[int] | None, timeout: Any, heartbeat: Any) -> dict[str, Any]:
    """JAX's detection stays on: under Slurm and Open MPI it gives each process of a host its own GPU."""
    options = {
        **cluster._asdict(),
        "local_device_ids": devices,
        "coordinator_bind_address": _bind_address(cluster),
    }
    if timeout is not None:
        seconds = as_positive(timeout, "timeout", INT32_MAX)
        options |= {"initialization_timeout": seconds, "shutdown_timeout_seconds": seconds}
    if heartbeat is not None:
        options["heartbeat_timeout_seconds"] = as_positive(heartbeat, "heartbeat_timeout", INT32_MAX)
    return options


def _require_same(cluster: Cluster, tuned: bool) -> None:
    running = (jax.process_count(), jax.process_index())
    if tuned or any(wanted not in (None, real) for wanted, real in zip(cluster[1:], running, strict=True)):
        raise InvalidArgumentError(
            f"jax.distributed is running already, as process {running[1]} of {running[0]}, and cannot be "
            "configured again. Leave the arguments out to use that cluster."
        )


def join(given: Cluster, devices: Sequence[int] | None, timeout: int | None, heartbeat: int | None) -> None:
    """Starts `jax.distributed`, unless it is running or this process is alone."""
    cluster = _resolve(given)
    options = _options(cluster, devices, timeout, heartbeat)
    if jax.distributed.is_initialized():
        return _require_same(cluster, (devices, timeout, heartbeat) != (None, None, None))
    if cluster.num_processes == 1 and devices is None:
        return None
    try:
        jax.distributed.initialize(**options)
    except (RuntimeError, ValueError) as error:
        late = probes.is_refusal(error, "backend started")
        if not late and not probes.is_refusal(error, "cluster incomplete"):
            raise
        if cluster == Cluster() and devices is None and (late or probes.is_refusal(error, "no coordinator")):
            return None
        raise InvalidArgumentError(
            "JAX has started already, so it cannot join a cluster. Create the strategy before any array."
            if late
            else f"Pass coordinator_address, num_processes and process_id together, or set TF_CONFIG: {error}"
        ) from None
