"""What the tests of several areas share."""

import contextvars
import os
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from hypothesis import settings

from xlaops import methods, testing

ROOT = Path(__file__).parents[1]
IS_SLOW = contextvars.ContextVar("is_slow", default=False)  # Whether the running test has that mark.

SEEDS = range(settings().max_examples)  # `make test-sweep` takes many more.

checks = testing.TestCase()
assert_all_close = checks.assertAllClose
eager_and_jit = pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])


def small_integers(shape, seed=0, high=4):
    """Returns floats with many ties, whose sums are exact."""
    return np.random.default_rng(seed).integers(1, high, shape).astype(np.float32)


def put(mesh, x, spec):
    return jax.device_put(x, jax.NamedSharding(mesh, spec))


def cpu_methods(function, *args):
    """Returns each `choice=method` that a CPU runs, for a test that must reach a method."""
    return {f"{row.choice}={row.method}" for row in methods.explain(function, *args, platform="cpu")}


def python(*args, cwd=ROOT, succeeds=True):
    """Returns the output of `python *args`, after checking how it ended."""
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    done = subprocess.run(
        [sys.executable, *map(str, args)],
        cwd=cwd,
        env=environment,
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert (done.returncode == 0) == succeeds, done.stdout + done.stderr
    return done.stdout + done.stderr


def slow_unless(quick, *values, **options):
    """Returns a test parameter that only `make test-slow` runs, unless `quick` holds."""
    return pytest.param(*values, marks=[] if quick else [pytest.mark.slow], **options)
