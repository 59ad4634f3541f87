"""Worked examples of the segment ops."""

import jax
import numpy as np
from absl.testing import parameterized

from tests.indexing.support import INF, NAN, value_and_grads
from xlaops import math, testing

LIMIT = np.finfo(np.float32).max
ROOT2 = np.sqrt(2)


@testing.run_in_eager_and_xla_modes
class SegmentTest(testing.TestCase):
    @parameterized.parameters(
        ("sum", [6, 0, -3], [1, 1, 1]),
        ("mean", [3, 0, -3], [0.5, 0.5, 1]),
        ("prod", [8, 1, -3], [4, 2, 1]),
        ("min", [2, 0, -3], [1, 0, 1]),
        ("max", [4, 0, -3], [0, 1, 1]),
    )
    def test_sorted_with_an_empty_segment(self, name, value, gradient):
        op = getattr(math, f"segment_{name}")
        found = value_and_grads(lambda x: op(x, [0, 0, 2], num_segments=3), [2, 4, -3])
        self.assertAllClose(found, (value, gradient))

    @parameterized.parameters(
        ("sum", [6, 0, -3], [1, 1, 0, 1]),
        ("mean", [3, 0, -3], [0.5, 1, 0, 0.5]),
        ("sqrt_n", [6 / ROOT2, 0, -3], [1 / ROOT2, 1, 0, 1 / ROOT2]),
        ("prod", [8, 1, -3], [4, 1, 0, 2]),
        ("min", [2, LIMIT, -3], [1, 1, 0, 0]),
        ("max", [4, -LIMIT, -3], [0, 1, 0, 1]),
    )
    def test_unsorted_with_an_empty_segment_and_a_dropped_nan(self, name, value, gradient):
        op = getattr(math, f"unsorted_segment_{name}")
        found = value_and_grads(lambda x: op(x, [0, 2, -1, 0], 3), [2, -3, NAN, 4])
        self.assertAllClose(found, (value, gradient))

    @parameterized.parameters("sum", "mean", "prod", "min", "max")
    def test_fill_value(self, name):
        op = getattr(math, f"unsorted_segment_{name}")
        self.assertAllEqual(op([0.0, 5.0], [2, 0], 3, fill_value=-7), [5, -7, 0])

    def test_the_fill_is_neither_a_candidate_nor_a_tie(self):
        found = value_and_grads(lambda x: math.segment_max(x, [0, 2], num_segments=3, fill_value=5), [5, 1])
        self.assertAllEqual(found, ([5, 5, 1], [1, 1]))
        found = value_and_grads(lambda x: math.unsorted_segment_max(x, [0, 1, 1], 3), [-LIMIT, -INF, -INF])
        self.assertAllEqual(found, ([-LIMIT, -INF, -LIMIT], [1, 0.5, 0.5]))

    def test_the_maximum_of_negative_values_around_a_gap(self):
        self.assertAllEqual(math.segment_max([-4.0, -2.0], [0, 2], num_segments=3), [-4, 0, -2])
        self.assertAllEqual(math.unsorted_segment_max([-4.0, -2.0], [0, 2], 3), [-4, -LIMIT, -2])
        self.assertAllEqual(math.unsorted_segment_max(np.int8([-4, -2]), [0, 2], 3), [-4, -128, -2])

    def test_infinities_and_nan_survive(self):
        self.assertAllEqual(math.segment_max([-INF, -INF, 1, NAN], [0, 0, 1, 1], num_segments=2), [-INF, NAN])
        self.assertAllEqual(math.unsorted_segment_min([INF, INF, NAN, 1], [0, 0, 1, 1], 2), [INF, NAN])

    def test_ties_split_the_gradient_and_nan_stops_it(self):
        def f(x):
            return math.segment_max(x, [0, 0, 0], num_segments=1)

        self.assertAllEqual(value_and_grads(f, [6, 6, 1]), ([6], [0.5, 0.5, 0]))
        self.assertAllEqual(value_and_grads(f, [6, NAN, 1]), ([NAN], [0, 0, 0]))

    @parameterized.parameters(
        ([2, 0, 5, 3], [0, 3], [0, 10, 0, 1]),
        ([0, 2, 3, 0], [0, 0], [6, 0, 0, 1]),
        ([0, 0, 3, 7], [0, 7], [0, 0, 0, 1]),
    )
    def test_product_gradient_with_zeros(self, data, value, gradient):
        found = value_and_grads(lambda x: math.segment_prod(x, [0, 0, 0, 1], num_segments=2), data)
        self.assertAllEqual(found, (value, gradient))

    def test_ids_cover_leading_dimensions(self):
        result = math.unsorted_segment_sum(np.arange(8).reshape(2, 2, 2), [[1, 0], [1, -1]], 2)
        self.assertAllEqual(result, [[2, 3], [4, 6]])

    def test_no_rows_and_no_segments(self):
        self.assertAllEqual(math.unsorted_segment_prod(np.zeros((0, 2)), [], 1), [[1, 1]])
        self.assertEqual(math.unsorted_segment_max(np.ones((1, 2)), [-1], 0).shape, (0, 2))

    def test_integer_means(self):
        truncated = math.segment_mean([1, 2, -1, -2], [0, 0, 1, 1], num_segments=2)
        self.assertEqual(truncated.dtype, np.int32)
        self.assertAllEqual(truncated, [1, -1])
        self.assertAllEqual(math.unsorted_segment_mean([1, 2, -1, -2], [0, 0, 1, 1], 2), [1.5, -1.5])

    def test_complex(self):
        self.assertAllClose(math.unsorted_segment_mean([1j, 3], [0, 0], 1), [1.5 + 0.5j])
        with self.assertRaisesOpError("complex"):
            math.unsorted_segment_max([1j, 3], [0, 0], 1)

    def test_argmax_and_argmin_take_the_first_tie(self):
        self.assertAllEqual(math.unsorted_segment_argmax([4, 9, 9, 2], [0, 0, 0, 1], 2), [1, 3])
        data = [[0, 0], [5, INF], [1, INF], [1, INF], [NAN, 2], [NAN, NAN]]
        result = math.unsorted_segment_argmin(data, [-1, 0, 0, 0, 2, 2], 3)
        self.assertEqual(result.dtype, np.int32)
        self.assertAllEqual(result, [[2, 1], [-1, -1], [4, 5]])

    def test_softmax_ignores_padding_and_masked_segments(self):
        data = np.float32([1000, NAN, 1000, -INF, -INF, -INF, INF])
        value, pullback = jax.vjp(
            lambda x: math.unsorted_segment_softmax(x, [0, -1, 0, 0, 1, 1, -1], 3), data
        )
        self.assertAllEqual(value, [0.5, 0, 0.5, 0, 0, 0, 0])
        self.assertAllClose(pullback(np.float32([1, 1, 0, 1, 1, 0, 1]))[0], [0.25, 0, -0.25, 0, 0, 0, 0])

    def test_mismatched_ids(self):
        with self.assertRaisesOpError("segment_ids"):
            math.unsorted_segment_sum([1, 2, 3], [0, 1], 2)
        with self.assertRaisesOpError("segment_ids"):
            math.segment_sum([[1]], [[0]], num_segments=1)

    def test_sorted_length_needs_known_ids(self):
        self.assertAllEqual(math.segment_max([-4.0, -2.0], [0, 2]), [-4, 0, -2])
        self.assertEqual(math.segment_sum(np.zeros((0, 2)), []).shape, (0, 2))
        with self.assertRaisesOpError("num_segments"):
            jax.jit(math.segment_max)(np.ones(2), np.int32([0, 2]))

    @testing.disable_xla("The order of traced ids cannot be checked.")
    @parameterized.parameters(([1, 0], "sorted|increasing"), ([-1, 0], r"segment_ids\[0\] = -1"))
    def test_sorted_ops_refuse_known_bad_ids(self, ids, message):
        for num_segments in (None, 2):
            with self.assertRaisesOpError(message):
                math.segment_sum([1, 2], ids, num_segments=num_segments)
