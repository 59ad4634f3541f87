"""What the worked examples of both op families share."""

import jax
import numpy as np

import xlaops

NAN, INF = np.nan, np.inf
TRACED = "A traced bad index is dropped, not reported."


def value_and_grads(f, *arguments, dtype=np.float32):
    """Returns `f(*arguments)`, followed by the gradient of its sum for each argument."""
    value, pullback = jax.vjp(f, *(np.asarray(x, dtype) for x in arguments))
    return value, *pullback(np.ones(value.shape, value.dtype))


class OrderedSums:
    """Runs a test class with determinism on, and with the kernels that then serve a GPU."""

    def setUp(self):
        super().setUp()
        self.enter_context(xlaops.methods.force("gpu"))
        xlaops.config.enable_op_determinism()
        self.addCleanup(xlaops.config.disable_op_determinism)
