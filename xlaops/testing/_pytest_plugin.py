"""The pytest plugin that registers the `disable_xla` marker.

The wheel installs this file as the top-level module `xlaops_pytest`, and it imports nothing from xlaops:
pytest loads plugins before any conftest.py, which may want to set JAX's environment variables first.
"""

import unittest
from typing import Any


def pytest_configure(config: Any) -> None:
    config.addinivalue_line("markers", "disable_xla(reason): skip this test in xlaops's XLA mode only")


def pytest_runtest_setup(item: Any) -> None:
    """Skips before fixtures are built, and sees marks that only pytest knows, as on a `pytest.param`."""
    mark = item.get_closest_marker("disable_xla")
    params = item.callspec.params if hasattr(item, "callspec") else {}
    if mark is not None and params.get("xlaops_mode") == "xla":
        reason = mark.args[0] if mark.args else mark.kwargs.get("reason", "no reason given")
        raise unittest.SkipTest(f"Disabled in XLA mode: {reason}")
