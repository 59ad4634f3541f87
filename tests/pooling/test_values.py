"""Worked examples of pooled values and their gradients. Inputs list spatial values only."""

import jax
import numpy as np
from absl.testing import parameterized

import xlaops
from tests.indexing.support import INF, NAN
from tests.pooling.support import sample, spatial_value_and_grad
from xlaops import nn, testing

SPLIT, CEIL, COUNT = {"ties": "split"}, {"ceil_mode": True}, {"count_include_pad": True}


@testing.run_in_eager_and_xla_modes
class PoolValueTest(testing.TestCase):
    @parameterized.named_parameters(
        ("ceil_mode", [3, 1, 4, 1, 5], (2, 2, "VALID"), CEIL, [3, 4, 5], [1, 0, 1, 0, 1]),
        ("no_window_starts_in_the_end_padding", [3, 1, 4], (2, 2, [(1, 1)]), CEIL, [3, 4], [1, 0, 1]),
        ("first_in_row_major_order", [[1, 5], [5, 5]], (2, 1, "VALID"), {}, [[5]], [[0, 1], [0, 0]]),
        ("split", [[1, 5], [5, 5]], (2, 1, "VALID"), SPLIT, [[5]], [[0, 1 / 3], [1 / 3, 1 / 3]]),
        ("first_nan", [INF, NAN, NAN], (3, 1, "VALID"), {}, [NAN], [0, 1, 0]),
        ("split_nan", [INF, NAN, NAN], (3, 1, "VALID"), SPLIT, [NAN], [0, 0.5, 0.5]),
        ("padding_never_wins", [-INF, -INF], (3, 1, "SAME"), {}, [-INF, -INF], [2, 0]),
        ("padding_never_ties", [-INF, -INF], (3, 1, "SAME"), SPLIT, [-INF, -INF], [1, 1]),
        ("dilation", [1, 9, 3, 2, 0], (2, 1, "VALID"), {"dilations": 2}, [3, 9, 3], [0, 1, 2, 0, 0]),
        ("only_padding", [4], (2, 1, [(1, 1)]), {"dilations": 2}, [-INF], [0]),
    )
    def test_max(self, values, window, options, value, gradient):
        found = spatial_value_and_grad(lambda x: nn.max_pool(x, *window, **options), values)
        self.assertAllClose(found, (value, gradient))

    @parameterized.named_parameters(
        ("odd_padding_at_the_end", (2, 1, "SAME"), {}, [6, 10, 12], [0.5, 1, 1.5]),
        ("count_include_pad", (2, 1, "SAME"), COUNT, [6, 10, 6], [0.5, 1, 1]),
        ("explicit_padding", (2, 2, [(1, 0)]), {}, [4, 10], [1, 0.5, 0.5]),
        ("the_overhang_is_never_counted", (2, 2, "VALID"), CEIL | COUNT, [6, 12], [0.5, 0.5, 1]),
        ("dilation", (2, 1, "SAME"), {"dilations": 2}, [8, 8, 8], [0.5, 2, 0.5]),
    )
    def test_average(self, window, options, value, gradient):
        found = spatial_value_and_grad(lambda x: nn.avg_pool1d(x, *window, **options), [4, 8, 12])
        self.assertAllClose(found, (value, gradient))

    @parameterized.parameters(1, 5, 5000)
    def test_nan_in_every_channel(self, channels):
        x = np.repeat(sample([1, NAN, 6]), channels, axis=-1)
        self.assertAllEqual(nn.max_pool1d(x, 3, 1, "VALID"), np.full((1, 1, channels), NAN))

    def test_adaptive_windows_overlap_when_uneven(self):
        found = spatial_value_and_grad(lambda x: nn.adaptive_avg_pool(x, 3), [2, 4, 6, 8, 10])
        self.assertAllClose(found, ([3, 6, 9], [1 / 2, 5 / 6, 1 / 3, 5 / 6, 1 / 2]))
        found = spatial_value_and_grad(lambda x: nn.adaptive_max_pool(x, 3), [2, 7, 7, 1, NAN])
        self.assertAllEqual(found, ([7, 7, NAN], [0, 2, 0, 0, 1]))

    def test_adaptive_keeps_and_grows_sizes(self):
        result = nn.adaptive_avg_pool([[[[2.0, 4.0], [6.0, 8.0]]]], (None, 3), data_format="NCHW")
        self.assertAllEqual(result, [[[[2, 3, 4], [6, 7, 8]]]])


class UnderJitTest(testing.TestCase):
    def test_max_pool_gradient_with_determinism_on(self):
        with xlaops.methods.force("gpu"), xlaops.config.op_determinism():
            found = spatial_value_and_grad(jax.jit(lambda x: nn.max_pool1d(x, 2, 1, "VALID")), [2, 9, 4, 1])
        self.assertAllEqual(found, ([9, 9, 4], [0, 2, 1, 0]))

    def test_vmapped_hessian_vector_product(self):
        gradient = jax.grad(lambda x: (nn.max_pool1d(x, 2, 2, "VALID") ** 2).sum())
        product = jax.jit(jax.vmap(lambda x, v: jax.jvp(gradient, (x,), (v,))[1]))
        x, v = np.stack([sample([1, 5, 7, 2]), sample([5, 1, 2, 7])]), np.stack([sample([1, 2, 3, 4])] * 2)
        self.assertAllEqual(np.squeeze(product(x, v)), [[0, 4, 6, 0], [2, 0, 0, 8]])
