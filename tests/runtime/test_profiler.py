"""`profiler.trace`."""

import time
from types import SimpleNamespace

import jax
import numpy as np
import pytest

import xlaops
from xlaops._runtime.devices import profiler
from xlaops._runtime.devices.profiler import read_planes
from xlaops.errors import InvalidArgumentError, UnimplementedError
from xlaops.profiler import NodeStats


@jax.jit
def fourth_power(x):
    return (x @ x) @ (x @ x)


def test_plain_jax_work_is_seen_on_its_device():
    a, b, c = (jax.device_put(np.ones((300, 300), np.float32), d) for d in jax.devices("cpu")[1:])
    results = [fourth_power(b)]
    began = time.perf_counter()
    with xlaops.profiler.trace() as metadata:
        results += [fourth_power(c), fourth_power(a)]
    elapsed = (time.perf_counter() - began) * 1e6
    assert [stats.device for stats in metadata.step_stats.dev_stats] == ["/device:CPU:1", "/device:CPU:3"]
    for stats in metadata.step_stats.dev_stats:
        assert all(node.name.startswith("jit_fourth_power/") for node in stats.node_stats)
        starts = [node.start for node in stats.node_stats]
        assert starts == sorted(starts)
        assert all(0 <= node.start <= node.start + node.duration < elapsed for node in stats.node_stats)
        assert max(node.duration for node in stats.node_stats) > 10


def test_the_profile_is_kept_on_request(tmp_path):
    with xlaops.profiler.trace(tmp_path / "logs") as metadata:
        pass
    assert metadata.step_stats.dev_stats == []
    assert list(tmp_path.rglob("*.xplane.pb"))


def test_a_failed_block_stops_the_profiler():
    outer, inner = xlaops.profiler.trace(), xlaops.profiler.trace()
    with pytest.raises(InvalidArgumentError, match="no other open trace"), outer, inner:
        pass
    with xlaops.profiler.trace() as metadata:
        xlaops.gather([1, 2], [1, 0]).block_until_ready()
    assert metadata.step_stats.dev_stats


def test_bad_arguments(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(InvalidArgumentError, match="writable folder"):
        xlaops.profiler.trace(tmp_path / "file").__enter__()
    with pytest.raises(InvalidArgumentError, match="log_dir must be a path"):
        xlaops.profiler.trace(3).__enter__()
    with pytest.raises(UnimplementedError, match="Trace the compiled call"):
        jax.jit(lambda: xlaops.profiler.trace().__enter__())()


def test_an_accelerators_events_count_once_and_not_for_the_host():
    stats = [("hlo_module", "jit_f"), ("hlo_op", "dot.1")]
    event = SimpleNamespace(name="kernel", start_ns=2000, duration_ns=500, stats=stats)

    def plane(name, *lines):
        return SimpleNamespace(name=name, lines=[SimpleNamespace(name=n, events=[event]) for n in lines])

    found = read_planes(
        [plane("/host:CPU", "python"), plane("/device:GPU:1", "Stream #7(Compute)", "XLA Ops")]
    )
    assert [(s.device, s.node_stats) for s in found.dev_stats] == [
        ("/device:GPU:1", [NodeStats("jit_f/dot.1", 2.0, 0.5)])
    ]


def test_gpus_are_numbered_as_device_names_them(monkeypatch):
    """Under `local_device_ids=[2]`, this process's GPU 0 is CUDA's device 2."""
    monkeypatch.setattr(
        profiler, "local_devices", lambda: {"/device:GPU:0": SimpleNamespace(local_hardware_id=2)}
    )
    line = SimpleNamespace(
        name="Stream #7", events=[SimpleNamespace(name="k", start_ns=0, duration_ns=1, stats=[])]
    )
    (stats,) = read_planes([SimpleNamespace(name="/device:GPU:2", lines=[line])]).dev_stats
    assert stats.device == "/device:GPU:0"
