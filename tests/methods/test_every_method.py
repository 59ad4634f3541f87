"""Every method, forced on small inputs, against the reference and through JAX's transformations."""

import functools

import jax
import pytest

import xlaops
from tests.contract import test_meshes, test_transformations
from tests.contract.problems import label
from tests.project import method_table
from xlaops._catalogue.cases import METHODS
from xlaops._choice.forcing import CHOICES, prefer
from xlaops._choice.platforms import platform_of
from xlaops._cli import check
from xlaops._compat import versions

PLATFORM = platform_of(jax.devices()[0])
TRANSFORMATIONS = [
    test_transformations.test_vmap_scan_and_checkpoint,
    test_transformations.test_forward_mode_and_second_order,
    test_meshes.test_shard_map_with_one_argument_shared,
    test_transformations.test_export_for_every_platform_with_a_symbolic_batch,
]


@functools.cache
def trials(case=None):
    if case is None:
        return list(check.plan_methods(METHODS, PLATFORM))
    return [trial for trial in trials() if trial.case is case]


@pytest.mark.skipif(PLATFORM != "cpu" or not versions.TESTED, reason="Some need a known CPU compiler.")
def test_every_method_is_run():
    """Of the patterns of `accelerate`, the catalogue has two. tests/rewrite runs each."""
    patterns = ("accelerate.pool", "accelerate.convolution")
    choices = [name for name in CHOICES if name in patterns or "accelerate" not in name]
    every = {(name, method) for name in choices for method in CHOICES[name].methods}
    every.remove(("symbolic_pool", "plain"))  # Only an export can run it.
    if versions.OLD_CPU_COMPILER:
        every -= {("fence", "barrier"), ("window_max", "native")}
    assert {pair for trial in trials() for pair in trial.reaches} == every


@pytest.mark.slow
@pytest.mark.parametrize("case", METHODS, ids=label)
def test_value_and_gradient(case):
    assert trials(case)
    assert [row for trial in trials(case) if not (row := check.run(trial, jax.devices())).ok] == []


@pytest.mark.crossing(18)
@pytest.mark.slow
@pytest.mark.parametrize("test", TRANSFORMATIONS, ids=lambda test: test.__name__.removeprefix("test_"))
@pytest.mark.parametrize("case", [case for case in METHODS if not case.stateful], ids=label)
def test_transformations(case, test):
    assert trials(case)
    for trial in trials(case):
        with xlaops.config.op_determinism(case.deterministic), prefer(trial.prefers):
            test(case)


def test_a_wrong_method_fails_the_check(monkeypatch):
    methods = CHOICES["update"].methods
    monkeypatch.setitem(methods, "sorted", type(methods["sorted"])("sorted", lambda table, *_: table))
    (trial,) = (trial for trial in trials() if ("update", "sorted") in trial.reaches)
    row = check.run(trial._replace(prefers=trial.prefers | {"half_sum": "plain"}), jax.devices())  # No cache.
    assert not row.ok and "update=sorted" in row.methods


def test_every_choice_ends_in_a_plain_method_that_needs_nothing():
    for choice in CHOICES.values():
        assert list(choice.methods)[-1] == "plain" and not choice.methods["plain"].needs


def test_the_manual_lists_the_methods_of_the_code():
    assert method_table.PAGE.read_text() == method_table.page()
