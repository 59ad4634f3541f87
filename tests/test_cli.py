"""`xlaops check`: what it covers, what it prints, and that it fails when an op is wrong."""

import dataclasses
import functools
import json
import math
import re
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import xlaops
from tests.contract.problems import label, public_ops
from xlaops._catalogue import cases as catalogue
from xlaops._catalogue import workloads
from xlaops._catalogue.plain import PLAIN
from xlaops._cli import check, command, main, timings, training

SEGMENT_SUM = xlaops.math.segment_sum


def small(name):
    (job,) = (job for job in workloads.REPORTED if job.label.startswith(name))
    return dataclasses.replace(job, label=f"{name}, 9x20", arguments=((9, 20), workloads.Ids((9,), 9)))


def report(capsys, *args):
    status = main(["check", "--json", *args])
    return status, json.loads(capsys.readouterr().out, parse_constant=pytest.fail)


def test_every_public_op_has_one_trial_by_default():
    edges = [name for name, value in vars(xlaops.sparse.Edges).items() if hasattr(value, "__wrapped__")]
    others = {f"sparse.Edges.{name}" for name in edges if not name.startswith(("_", "tree_"))}
    others |= {f"flax.{name}" for name in xlaops.flax.__all__}
    titles = [trial.case.title for trial in check.plan_each_op(catalogue.CASES)]
    assert sorted(titles) == sorted(public_ops() | others)


def test_a_report_checks_every_op_eagerly_and_jitted_and_in_two_dtypes():
    trials = list(check.plan(catalogue.CASES, full=False))
    assert {trial.case.op for trial in trials if trial.modes == ("eager", "jit")} == public_ops()
    assert {trial.case.op for trial in trials if trial.dtype != "float32"} == public_ops()
    dtypes = {"float32", "bfloat16", "float16", "int32", "int8", "complex64", "bool"}
    assert {trial.dtype for trial in trials} == dtypes


def test_the_check_ends_with_speeds_beside_plain_jax(capsys, monkeypatch):
    monkeypatch.setattr(command, "CASES", catalogue.CASES[:1])
    monkeypatch.setattr(timings, "SHORT_LIST", [small("segment sum")])
    monkeypatch.setattr(training, "SIZE", 4)
    assert main(["check"]) == 0
    ending = r"1 of 1 ops match.*\nsegment sum, 9x20 .* as fast\n.*U-Net.*\nThe same losses, \S+ as fast\n$"
    assert re.search(ending, capsys.readouterr().out, re.S)
    monkeypatch.setattr(training, "both_ways", lambda _: (training.Run(2, [1.0]), training.Run(1, [1.1])))
    assert main(["check"]) == 1 and "FAIL" in capsys.readouterr().out


def test_a_flag_adds_the_methods(capsys):
    status, found = report(capsys, "--op", "state.scatter_max", "--methods")
    assert status == 0 and "extremum=signs" in {name for row in found["rows"] for name in row["methods"]}


def test_float64_joins_when_it_is_enabled(capsys):
    with jax.enable_x64(True):
        status, found = report(capsys, "--op", "compute_average_loss", "--full")
    assert status == 0
    assert {row["dtype"] for row in found["rows"]} == {"float32", "bfloat16", "float16", "float64"}


def test_rows_print_as_they_finish(capsys, monkeypatch):
    printed, run = [], check.run

    def watched(*args):
        printed.append(capsys.readouterr().out)
        return run(*args)

    monkeypatch.setattr(check, "run", watched)
    assert main(["check", "--op", "math.segment_sum", "math.segment_min"]) == 0
    assert "backend" in printed[0]
    assert printed[1].split() == ["math.segment_sum", "ok"]
    assert re.search(r"\b(\d) of \1 ops match", capsys.readouterr().out)


def test_json_with_patterns_and_a_backend(capsys):
    status, found = report(
        capsys, "--op", "state.scatter_m[ai]*", "--op", "xlaops.scatter_nd", "--backend", "cpu"
    )
    assert (status, found["ok"], found["backend"]) == (0, True, "cpu")
    assert {row["op"] for row in found["rows"]} == {"scatter_nd", "state.scatter_min", "state.scatter_max"}
    assert all(row["value_error"] <= row["tolerance"] for row in found["rows"])


def test_sharded_rows_come_with_several_devices(capsys, monkeypatch):
    arguments = ("--op", "compute_average_loss", "--full", "--backend", "cpu")
    status, found = report(capsys, *arguments)
    assert status == 0
    assert {mode for row in found["rows"] for mode in row["modes"]} == {"eager", "jit", "sharded", "split"}
    one = jax.devices("cpu")[:1]
    monkeypatch.setattr(jax, "local_devices", lambda backend: one)
    assert {mode for row in report(capsys, *arguments)[1]["rows"] for mode in row["modes"]} == {
        "eager",
        "jit",
    }


def _wrong_value(data, **arguments):
    return SEGMENT_SUM(data, **arguments) + 0.5


def _wrong_gradient(data, **arguments):
    return SEGMENT_SUM(lax.stop_gradient(data), **arguments)


def _wrong_under_jit(data, segment_ids, **arguments):
    return SEGMENT_SUM(data, segment_ids, **arguments) + isinstance(segment_ids, jax.core.Tracer) / 2


def _nan(data, **arguments):
    return SEGMENT_SUM(data, **arguments) + jnp.nan


@pytest.mark.parametrize(
    ("wrong", "value_error", "gradient_error"),
    [(_wrong_value, 0.5, 0), (_wrong_gradient, 0, 1), (_wrong_under_jit, 0.5, 0), (_nan, "inf", 0)],
)
def test_a_wrong_op_fails(capsys, monkeypatch, wrong, value_error, gradient_error):
    monkeypatch.setattr(xlaops.math, "segment_sum", wrong)
    status, found = report(capsys, "--op", "segment_sum")
    assert (status, found["ok"]) == (1, False)
    row = found["rows"][0]
    assert (row["ok"], row["value_error"], row["gradient_error"]) == (False, value_error, gradient_error)


def test_a_lost_write_fails_and_an_exception_does_not_stop_the_run(capsys, monkeypatch):
    def broken(**_):
        raise RuntimeError("no kernel")

    monkeypatch.setattr(xlaops.state, "scatter_sub", lambda ref, **_: ref)
    monkeypatch.setattr(xlaops.math, "segment_sum", broken)
    assert main(["check", "--op", "segment_sum", "scatter_sub"]) == 1
    printed = capsys.readouterr().out
    assert "FAIL (RuntimeError: no kernel)" in printed
    assert "Failed: math.segment_sum, state.scatter_sub" in printed


@pytest.mark.parametrize(
    ("actual", "expected", "error"),
    [
        ([np.nan, -np.inf, 1], [np.nan, -np.inf, 1], 0),
        ([0.25, 101], [0, 100], 0.25),
        ([0, 150], [0, 100], 0.5),
        ([1], [np.nan], math.inf),
        ([np.inf], [-np.inf], math.inf),
        ([[1]], [1], math.inf),
        ([], [], 0),
    ],
)
def test_largest_error(actual, expected, error):
    assert check.largest_error(np.float32(actual), np.float32(expected)) == error


def test_another_dtype_is_an_error():
    assert check.largest_error(np.float16([1]), np.float32([1])) == math.inf


@pytest.mark.parametrize(
    ("args", "words"),
    [
        (["check", "--op", "maxpool3d"], "max_pool3d"),
        (["check", "--backend", "abacus"], "--backend cpu"),
        ([], "required"),
    ],
)
def test_bad_usage_names_the_cure(capsys, args, words):
    with pytest.raises(SystemExit) as raised:
        main(args)
    assert raised.value.code == 2
    assert words in capsys.readouterr().err


@pytest.mark.slow
def test_the_module_exits_with_the_status_of_the_check():
    script = (
        "import runpy, xlaops; xlaops.gather = lambda **_: 0; runpy.run_module('xlaops', run_name='__main__')"
    )
    arguments = [sys.executable, "-c", script, "check", "--op", "gather", "scatter_sub"]
    done = subprocess.run(
        arguments, capture_output=True, text=True, cwd=Path(xlaops.__file__).parents[1], timeout=300
    )
    assert (done.returncode, done.stdout.splitlines()[-1]) == (1, "Failed: gather")


@pytest.mark.crossing(30)
@pytest.mark.slow
@pytest.mark.parametrize("case", catalogue.CASES, ids=label)
def test_every_case_in_its_other_dtypes(case):
    others = list(check.plan([case], full=True))[1:]
    rows = [check.run(trial._replace(modes=("jit",)), jax.devices()) for trial in others]
    assert [row for row in rows if not row.ok] == []


def test_a_report_has_the_check_and_each_method(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(timings, "REPORTED", [small("gather")])
    arguments = ["report", "--op", "unsorted_segment_rank", "--output", str(tmp_path / "cpu.md")]
    assert main(arguments) == 0
    record = json.loads((tmp_path / "cpu.json").read_text())
    assert record["ok"] and {"plain JAX", "xlaops", "scatter=strips"} <= {
        t["method"] for t in record["timings"] if t["ms"]
    }
    assert "| gather, 9x20 | plain JAX |" in (tmp_path / "cpu.md").read_text()
    with pytest.raises(SystemExit):
        main(arguments)
    assert "exists already" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("job", workloads.REPORTED[-3:], ids=lambda job: job.label)
def test_the_whole_steps_of_a_report_agree_with_plain_jax(job):
    sides = (jax.jit(functools.partial(job.with_gradient, ops))(*job.draw()) for ops in (xlaops, PLAIN))
    for got, want in zip(*map(jax.tree.leaves, sides), strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-3, atol=1e-4 * abs(want).max())


def test_a_report_starts_no_timing_after_its_deadline():
    found = list(timings.timings(jax.devices()[0], deadline=0))
    assert len(found) == 10 and {(t.ms, t.note) for t in found} == {(None, "no time was left")}
