"""Host values, 64-bit types, half precision, `shape=` and `name=`."""

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized

import xlaops
from tests.indexing.support import value_and_grads
from xlaops import math, testing

add = xlaops.tensor_scatter_nd_add


@testing.run_in_eager_and_xla_modes
class DtypeTest(testing.TestCase):
    @parameterized.parameters(
        ("float32", np.float64([0.5]), 1.5),
        ("float32", [2], 3),
        ("bfloat16", [0.5], 1.5),
        ("int8", [2.0], 3),
        ("uint8", np.int64([254]), 255),
        ("complex64", [2], 3),
    )
    def test_host_values_take_the_tensors_dtype(self, dtype, updates, expected):
        result = add(jax.device_put(np.ones(1, dtype)), [[0]], updates)
        self.assertEqual(result.dtype, dtype)
        self.assertAllEqual(result, [expected])

    @parameterized.parameters(
        ("int32", [0.5], "fractions"),
        ("int32", [np.nan], "non-finite"),
        ("int8", [128], "128, which does not fit int8"),
        ("uint8", [-1], "-1, which does not fit uint8"),
        ("int32", np.int64([2**32 + 1]), "does not fit int32"),
        ("float32", [1j], "complex"),
    )
    def test_host_values_that_do_not_fit(self, dtype, updates, message):
        with self.assertRaisesOpError(message):
            add(np.ones(1, dtype), [[0]], updates)

    def test_two_jax_dtypes_are_an_error(self):
        with self.assertRaisesOpError("float16.*float32"):
            add(jax.device_put(np.float32([1])), [[0]], jax.device_put(np.float16([1])))

    def test_wide_host_data_is_not_wrapped(self):
        with self.assertRaisesOpError("jax_enable_x64"):
            xlaops.gather(np.int64([2**40]), 0)

    @parameterized.parameters(("int64", 2**40), ("float64", 2.0**-40), ("complex128", 2.0**-40 * 1j))
    def test_64_bit_types_follow_jax(self, dtype, value):
        narrow = add(np.ones(1, dtype), [[0]], [1])
        self.assertEqual(narrow.dtype.itemsize, np.dtype(dtype).itemsize // 2)
        with jax.enable_x64(True):
            wide = self.evaluate(add(np.ones(1, dtype), [[0]], [value]))
        self.assertEqual(wide.dtype, dtype)
        self.assertAllEqual(wide, [1 + value])

    @parameterized.parameters(("bfloat16", 1024, 1024), ("bfloat16", 5000, 4992), ("float16", 5000, 5000))
    def test_half_precision_sums_round_once(self, dtype, count, expected):
        result = xlaops.scatter_nd(np.zeros((count, 1), int), np.ones(count, dtype), [1])
        self.assertEqual(result.dtype, dtype)
        self.assertAllEqual(result, [expected])

    def test_half_precision_means_gradients_and_tie_counts_round_once(self):
        ids, ones, half = np.zeros(1024, int), np.ones(1024), jnp.bfloat16
        self.assertAllEqual(math.unsorted_segment_mean(np.full(1024, 600, np.float16), ids, 1), [600])
        self.assertAllEqual(value_and_grads(lambda x: xlaops.gather(x, ids), [1], dtype=half)[1], [1024])
        _, shares = value_and_grads(lambda x: math.unsorted_segment_max(x, ids, 1), ones, dtype=half)
        self.assertAllEqual(shares, ones / 1024)

    def test_many_ones_into_two_slots(self):
        indices = np.arange(200_000)[:, None] % 2
        self.assertAllEqual(xlaops.scatter_nd(indices, np.ones(200_000), [2]), [100_000, 100_000])

    @parameterized.parameters(tuple, list, np.array, jnp.array)
    def test_shape_is_any_concrete_sequence(self, convert):
        self.assertAllEqual(xlaops.scatter_nd([[1, 0]], [5], convert([2, 1])), [[0], [5]])

    def test_a_traced_shape_is_refused_with_the_cure(self):
        for shape in (np.int32([2]), [2]):
            with self.assertRaisesOpError(r"x\.shape"):
                jax.jit(lambda shape: xlaops.scatter_nd([[0]], [1], shape))(shape)

    def test_name_becomes_a_named_scope(self):
        lowered = jax.jit(lambda x: add(x, [[0]], [1], name="my_scope")).lower(np.ones(2))
        self.assertIn("my_scope", lowered.as_text(debug_info=True))

    def test_error_types(self):
        errors = xlaops.errors
        self.assertContainsSubset({errors.OpError, ValueError}, errors.InvalidArgumentError.__mro__)
        self.assertContainsSubset({errors.OpError, NotImplementedError}, errors.UnimplementedError.__mro__)
        with self.assertRaisesOpError("^tensor_scatter_nd_add: "):
            add([1], [0], [1])
