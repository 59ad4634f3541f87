"""A kit for testing code that uses xlaops, under pytest or `testing.main()`."""

from xlaops.testing._case import TestCase, main
from xlaops.testing._devices import gpu_device_name, is_gpu_available
from xlaops.testing._gradients import assert_gradients_close, compute_gradient, compute_gradient_error
from xlaops.testing._modes import disable_xla, is_xla_enabled, run_in_eager_and_xla_modes

__all__ = [
    "TestCase",
    "assert_gradients_close",
    "compute_gradient",
    "compute_gradient_error",
    "disable_xla",
    "gpu_device_name",
    "is_gpu_available",
    "is_xla_enabled",
    "main",
    "run_in_eager_and_xla_modes",
]
