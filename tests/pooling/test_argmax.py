"""Worked examples of `max_pool_with_argmax` and `max_unpool`."""

import jax
import numpy as np
from absl.testing import parameterized

from tests.pooling.support import sample, spatial_value_and_grad
from xlaops import nn, testing


@testing.run_in_eager_and_xla_modes
class ArgmaxTest(testing.TestCase):
    def test_pool_then_unpool(self):
        x = sample([[1, 2, 9, 3], [7, 0, 4, 5]])
        pooled = nn.max_pool_with_argmax(x, 2, 2, "VALID")
        self.assertAllEqual(pooled.output, sample([[7, 9]]))
        self.assertAllEqual(pooled.argmax, sample([[4, 2]]))
        self.assertEqual(pooled.argmax.dtype, np.int32)
        self.assertAllEqual(nn.max_unpool(*pooled, x.shape), sample([[0, 0, 9, 0], [7, 0, 0, 0]]))

    @parameterized.parameters(("NDHWC", False), ("NCDHW", True))
    def test_positions_are_channels_last_and_ignore_padding(self, data_format, include_batch):
        def laid_out(array):
            return np.moveaxis(array, -1, 1) if data_format == "NCDHW" else array

        x = np.zeros((2, 2, 3, 4, 2), np.float32)
        peaks = {(0, 0): (1, 2, 3), (0, 1): (0, 0, 1), (1, 0): (0, 1, 0), (1, 1): (1, 0, 2)}
        expected = np.zeros((2, 1, 1, 1, 2), int)
        for (n, c), (d, y, w) in peaks.items():
            x[n, d, y, w, c] = 1
            expected[n, ..., c] = ((d * 3 + y) * 4 + w) * 2 + c + n * 48 * include_batch
        options = {"data_format": data_format, "include_batch_in_index": include_batch}
        pooled = nn.max_pool_with_argmax(laid_out(x), [3, 3, 4], 4, [(1, 0), (0, 0), (0, 0)], **options)
        self.assertAllEqual(pooled.argmax, laid_out(expected))
        self.assertAllEqual(nn.max_unpool(*pooled, laid_out(x).shape, **options), laid_out(x))

    def test_a_position_chosen_twice_is_written_once(self):
        def round_trip(x):
            return nn.max_unpool(*nn.max_pool_with_argmax(x, 2, 1, "VALID"), x.shape)

        self.assertAllEqual(spatial_value_and_grad(round_trip, [2, 9, 4, 1]), ([0, 9, 4, 0], [0, 1, 1, 0]))

    def test_output_dtype_with_x64(self):
        with jax.enable_x64(True):
            for options, dtype in [({}, np.int64), ({"output_dtype": np.int32}, np.int32)]:
                pooled = nn.max_pool_with_argmax(sample([1, 2]), 2, 1, "VALID", **options)
                self.assertEqual(pooled.argmax.dtype, dtype)

    def test_errors(self):
        with self.assertRaisesOpError("output_dtype"):
            nn.max_pool_with_argmax(sample([1, 2]), 2, 1, "VALID", output_dtype=np.float32)
        with self.assertRaisesOpError("argmax"):
            nn.max_unpool(sample([1, 2]), sample([0], int), (1, 4, 1))
        with self.assertRaisesOpError("output_shape"):
            nn.max_unpool(sample([1]), sample([0], int), (4,))
