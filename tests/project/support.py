"""Running the checkout's programs in a fresh interpreter."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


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
