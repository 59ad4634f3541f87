"""Importing xlaops has no side effects."""

from tests.project.support import python

PROBE = """
import os, sys, jax
settings, environment = dict(jax.config.values), dict(os.environ)
import xlaops, xlaops.reference, xlaops.testing
assert not {"tensorflow", "torch", "pytest", "hypothesis"} & set(sys.modules)
assert {name: jax.config.values[name] for name in settings} == settings
assert dict(os.environ) == environment
jax.config.update("jax_num_cpu_devices", 3)  # JAX refuses this once a backend has started.
print("devices:", len(jax.devices("cpu")))
"""


def test_import_loads_no_peer_starts_no_backend_and_changes_no_setting():
    assert "devices: 3" in python("-c", PROBE)
