"""Several processes: how the cluster is found, and real training over Gloo on 127.0.0.1."""

import contextlib
import json
import os
import pathlib
import socket
import subprocess
import sys
import time
from unittest import mock

import jax
import numpy as np
import pytest

from tests.distribute import regression, worker
from xlaops.distribute import MultiWorkerMirroredStrategy
from xlaops.errors import InvalidArgumentError, OpError

LIMIT = 180  # Seconds for any wait; a run takes about ten.


def tf_config(jobs, kind, index):
    return json.dumps({"cluster": jobs, "task": {"type": kind, "index": index}})


@contextlib.contextmanager
def job(directory, *arguments):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    inherited = {k: x for k, x in os.environ.items() if "proxy" not in k.lower() and k != "XLA_FLAGS"}
    processes = []
    try:
        for i in range(2):
            with open(directory / f"{i}.log", "w") as log:
                processes.append(
                    subprocess.Popen(
                        [sys.executable, "-m", worker.__name__, directory, *arguments],
                        cwd=pathlib.Path(__file__).parents[2],
                        env=inherited | {"TF_CONFIG": tf_config({"worker": [address] * 2}, "worker", i)},
                        stdout=log,
                        stderr=log,
                    )
                )
        yield processes
    finally:
        for process in processes:
            process.kill()
            process.wait()


def logs(directory):
    return "\n".join(path.read_text()[-3000:] for path in sorted(directory.glob("*.log")))


def check_finishes(directory, first_step):
    with job(directory) as processes:
        assert [process.wait(LIMIT) for process in processes] == [0, 0], logs(directory)
    reports = [json.loads((directory / f"{i}.json").read_text()) for i in range(2)]
    assert [report.pop("ids") for report in reports] == [[0, 1], [2, 3]]
    assert reports[0] == reports[1]
    losses, weights = regression.by_hand(regression.batches(worker.SIZES))
    np.testing.assert_allclose(reports[0]["losses"], losses[first_step:], rtol=1e-5)
    np.testing.assert_allclose(reports[0]["weights"], weights, rtol=1e-5)
    assert reports[0]["mapped"] == 90


@pytest.mark.slow
def test_two_processes_train_like_one_device(tmp_path):
    check_finishes(tmp_path, first_step=0)


@pytest.mark.slow
def test_a_killed_process_stops_the_other_and_a_restart_reaches_the_same_result(tmp_path):
    pytest.importorskip("orbax.checkpoint")
    with job(tmp_path, "3") as (survivor, victim):
        deadline = time.monotonic() + LIMIT
        while not (tmp_path / "waiting").exists():
            assert victim.poll() is None and time.monotonic() < deadline, logs(tmp_path)
            time.sleep(0.1)
        victim.kill()
        assert survivor.wait(LIMIT) != 0
    assert not list(tmp_path.glob("*.json"))
    check_finishes(tmp_path, first_step=3)


@pytest.fixture
def initialize(monkeypatch):
    """Stands in for JAX's start-up, so that nothing is contacted."""
    for name in ("TF_CONFIG", "JAX_COORDINATOR_ADDRESS", "JAX_COORDINATOR_BIND_ADDRESS"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(socket, "getaddrinfo", mock.Mock(side_effect=socket.gaierror))
    with mock.patch.object(jax.distributed, "initialize", autospec=True) as stand_in:
        yield stand_in


def test_arguments_configure_the_cluster_and_loopback_stays_on_loopback(initialize):
    MultiWorkerMirroredStrategy(coordinator_address="127.0.0.1:9", num_processes=2, process_id=1, timeout=5)
    options = initialize.call_args.kwargs
    assert (options["coordinator_bind_address"], options["num_processes"], options["process_id"]) == (
        "127.0.0.1:9",
        2,
        1,
    )
    assert options["initialization_timeout"] == 5


@pytest.fixture
def network(initialize, monkeypatch):
    """A made-up host, with no real socket or look-up."""
    names = {"own.test": ["127.0.1.1", "192.0.2.1"], "debian.test": ["127.0.1.1"], "nat.test": ["192.0.2.9"]}

    def resolve(host, port, **_):
        if host == "unknown.test":
            raise socket.gaierror
        return [(socket.AF_INET, socket.SOCK_STREAM, 6, "", (ip, port)) for ip in names.get(host, [host])]

    def bind(address):
        if address[0] not in ("127.0.1.1", "192.0.2.1", "2001:db8::1"):
            raise OSError("Cannot assign requested address")

    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    monkeypatch.setattr(socket, "socket", lambda _: contextlib.nullcontext(mock.Mock(bind=bind)))

    def listens_at(address):
        MultiWorkerMirroredStrategy(coordinator_address=address, num_processes=2, process_id=0)
        return initialize.call_args.kwargs["coordinator_bind_address"]

    return listens_at


@pytest.mark.parametrize("host", ["192.0.2.1", "[2001:db8::1]", "own.test", "localhost"])
def test_the_coordinator_listens_only_on_its_own_address(network, monkeypatch, host):
    assert network(f"{host}:9") == f"{host}:9"
    monkeypatch.setenv("JAX_COORDINATOR_ADDRESS", f"{host}:8")
    assert network(None) == f"{host}:8"


@pytest.mark.parametrize("host", ["192.0.2.9", "nat.test", "debian.test", "unknown.test"])
def test_no_address_is_bound_that_would_lock_the_workers_out(network, host):
    assert network(f"{host}:9") is None


def test_jaxs_variable_for_the_bind_address_is_respected(network, monkeypatch):
    monkeypatch.setenv("JAX_COORDINATOR_BIND_ADDRESS", "[::]:9")
    assert network("own.test:9") is None


def test_the_chief_of_tf_config_comes_first(initialize, monkeypatch):
    monkeypatch.setenv(
        "TF_CONFIG", tf_config({"worker": ["a.test:1", "b.test:1"], "chief": ["c.test:1"]}, "worker", 1)
    )
    MultiWorkerMirroredStrategy()
    options = initialize.call_args.kwargs
    assert (options["coordinator_address"], options["num_processes"], options["process_id"]) == (
        "c.test:1",
        3,
        2,
    )


@pytest.mark.parametrize(
    ("jobs", "index", "expected"),
    [
        ({"worker": ["a.test:1", "b.test:1"], "ps": []}, 1, ("a.test:1", 2, 1)),
        (
            {"worker": {"10": "c.test:1", "2": "b.test:1", "0": "a.test:1"}, "chief": {}},
            10,
            ("a.test:1", 3, 2),
        ),
    ],
)
def test_tf_config_with_empty_and_numbered_jobs(initialize, monkeypatch, jobs, index, expected):
    monkeypatch.setenv("TF_CONFIG", tf_config(jobs, "worker", index))
    MultiWorkerMirroredStrategy()
    options = initialize.call_args.kwargs
    assert (options["coordinator_address"], options["num_processes"], options["process_id"]) == expected


SLURM = {"SLURM_JOB_ID": "1", "SLURM_STEP_NODELIST": "a", "SLURM_NTASKS": "1", "SLURM_PROCID": "0"}


def test_explicit_arguments_leave_the_choice_of_a_gpu_to_jax():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    script = f"""
import jax, xlaops
from xlaops._runtime.distribute import cluster
jax.distributed.initialize(**cluster._options(cluster.Cluster({address!r}, 1, 0), None, 60, None))
print(jax.config.read("jax_cuda_visible_devices"))
"""
    inherited = {k: x for k, x in os.environ.items() if "proxy" not in k.lower()}
    done = subprocess.run(
        [sys.executable, "-c", script],
        cwd=pathlib.Path(__file__).parents[2],
        env=inherited | SLURM | {"SLURM_LOCALID": "3"},
        capture_output=True,
        text=True,
        timeout=LIMIT,
    )
    assert done.stdout.split() == ["3"], done.stderr


def test_with_no_configuration_jax_looks_and_this_process_may_be_alone(initialize):
    initialize.side_effect = ValueError("coordinator_address should be defined.")
    assert MultiWorkerMirroredStrategy().num_replicas_in_sync == jax.device_count()
    assert "cluster_detection_method" not in initialize.call_args.kwargs
    with pytest.raises(InvalidArgumentError, match="together, or set TF_CONFIG"):
        MultiWorkerMirroredStrategy(num_processes=2)


def test_joining_too_late(initialize):
    initialize.side_effect = RuntimeError("jax.distributed.initialize() must be called before any JAX calls")
    with pytest.raises(InvalidArgumentError, match="before any array"):
        MultiWorkerMirroredStrategy(coordinator_address="127.0.0.1:9", num_processes=2, process_id=0)


@pytest.mark.parametrize(
    ("config", "arguments", "words"),
    [
        ("{", {}, "must be JSON"),
        (tf_config({"worker": ["a.test:1"]}, "worker", 1), {}, "a task that is in the cluster"),
        (tf_config({"worker": ["a.test:1"], "ps": ["b.test:1"]}, "worker", 0), {}, "job 'ps'"),
        (tf_config({"chief": ["a.test:1", "b.test:1"]}, "chief", 0), {}, "one chief at most"),
        (tf_config({"worker": "a.test:1"}, "worker", 0), {}, "must be JSON like"),
        ("", {"coordinator_address": "a.test"}, "host:port"),
        ("", {"num_processes": 2, "process_id": 2}, "below num_processes"),
        ("", {"timeout": 0}, "timeout must be positive"),
    ],
)
def test_bad_configuration(initialize, monkeypatch, config, arguments, words):
    monkeypatch.setenv("TF_CONFIG", config)
    with pytest.raises(OpError, match=words):
        MultiWorkerMirroredStrategy(**arguments)
    initialize.assert_not_called()
