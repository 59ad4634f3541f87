"""Settings for the whole suite: four CPU devices, strict promotion, seeded property tests and a cache."""

import gc
import os
import re
from pathlib import Path

import jax
import jaxlib.version
import pytest
from hypothesis import HealthCheck, settings

gc.set_threshold(50_000, 20, 100)  # Tracing makes many small objects and little garbage.
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # The workers share a GPU.
os.environ.setdefault("KERAS_BACKEND", "jax")
jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_default_matmul_precision", "float32")  # A GPU would round the factors to 11 bits.
jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_traceback_in_locations_limit", 0)  # Lowering is quicker without them.
# Workers and runs share their compiled programs. The key is the program, its options and jaxlib's version.
jax.config.update("jax_compilation_cache_dir", str(Path(__file__).parents[1] / ".compiled"))
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
if os.environ.get("FAKE_NEWER_JAXLIB"):  # Before xlaops is imported.
    jaxlib.version.__version_info__ = (99, 0, 0)

settings.register_profile(
    "quick",
    max_examples=10,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.register_profile("sweep", settings.get_profile("quick"), max_examples=150)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))

OPTIMISED = ("methods", "oracles", "strips", "empty_segments", "range", "determinism")
"""Tests whose path has one of these words look at kernels, and so compile them as a user's program would."""


def _failed_if_unexpected(report):
    """Where `MAY_SKIP` is set, a skip fails unless its reason matches that pattern."""
    allowed = os.environ.get("MAY_SKIP")
    if allowed and report.skipped and not re.search(allowed, reason := report.longrepr[2]):
        report.outcome, report.longrepr = "failed", f"{reason}\nMAY_SKIP allows only: {allowed}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _failed_if_unexpected((yield))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _failed_if_unexpected((yield))


@pytest.fixture(autouse=True, scope="module")
def _hide_caches_from_the_collector():
    gc.freeze()


@pytest.fixture(autouse=True)
def _optimisations(request):
    """Skips LLVM's optimisations where they have no bearing. Every slow test has them."""
    from tests.support import IS_SLOW

    IS_SLOW.set(slow := request.node.get_closest_marker("slow") is not None)
    optimised = slow or any(word in request.module.__name__ for word in OPTIMISED)
    jax.config.update("jax_disable_most_optimizations", not optimised)
