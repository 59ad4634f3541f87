"""Worked examples of `tensor_scatter_nd_*`: values, duplicates and gradients."""

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized

import xlaops
from tests.indexing.support import INF, NAN, OrderedSums, value_and_grads
from xlaops import testing


def scatter(name):
    return getattr(xlaops, f"tensor_scatter_nd_{name}")


@testing.run_in_eager_and_xla_modes
class TensorScatterTest(testing.TestCase):
    """What TensorFlow asks of these ops with determinism off and on."""

    @parameterized.product(
        [
            {"name": "update", "updates": [9, 10, 11, 12], "expected": [1, 11, 1, 10, 9, 1, 1, 12]},
            {"name": "add", "updates": [9, 10, 11, 12], "expected": [1, 12, 1, 11, 10, 1, 1, 13]},
            {"name": "sub", "updates": [9, 10, 11, 12], "expected": [1, -10, 1, -9, -8, 1, 1, -11]},
            {"name": "min", "updates": [0, 2, -1, 2], "expected": [1, -1, 1, 1, 0, 1, 1, 1]},
            {"name": "max", "updates": [0, 2, -1, 2], "expected": [1, 1, 1, 2, 1, 1, 1, 2]},
        ],
        dtype=["int32", "float32"],
    )
    def test_values(self, name, updates, expected, dtype):
        result = scatter(name)(np.ones(8, dtype), [[4], [3], [1], [7]], updates)
        self.assertIsInstance(result, jax.Array)
        self.assertEqual(result.dtype, dtype)
        self.assertAllEqual(result, expected)

    @parameterized.parameters("update", "add", "sub")
    def test_gradients_match_finite_differences(self, name):
        self.assertGradientsClose(lambda x, u: scatter(name)(x, [[3], [1]], u), [[1.0] * 4, [9.0, 10.0]])

    @parameterized.parameters(("max", [1, 0, 1], (1, 0)), ("min", [1, 1, 0], (2, 1)))
    def test_three_ties_get_a_third_each(self, name, tensor_wins, update_wins):
        (for_tensor, for_updates), _ = testing.compute_gradient(
            lambda x, u: scatter(name)(x, [[1], [2], [3], [3]], u), [[1.0] * 4, [2.0, 0.5, 1.0, 1.0]]
        )
        expected = np.zeros((4, 4))
        expected[update_wins], expected[3, 2:] = 1, 1 / 3
        self.assertAllClose(for_tensor, np.diag([*tensor_wins, 1 / 3]))
        self.assertAllClose(for_updates, expected)

    def test_update_of_a_temporary_inside_jit(self):
        result = jax.jit(
            lambda: scatter("update")(jnp.ones(4), jnp.array([[3], [1]]), jnp.array([9.0, 8.0]))
        )()
        self.assertAllEqual(result, [1, 8, 1, 9])

    def test_the_last_duplicate_row_wins(self):
        self.assertAllEqual(scatter("update")(np.zeros((3, 1)), [[1], [1]], [[4], [8]]), [[0], [8], [0]])
        result = scatter("update")(
            np.zeros((10, 10)), [[5], [6], [6]], [range(10), range(11, 21), range(10, 20)]
        )
        self.assertAllEqual(result[6], range(10, 20))

    def test_the_last_of_many_duplicates_wins(self):
        values = np.random.default_rng(0).normal(size=100_000).astype(np.float32)
        for _ in range(3):
            self.assertAllEqual(
                scatter("update")([0.0], np.zeros((values.size, 1), int), values), values[-1:]
            )

    def test_only_the_winner_of_an_update_gets_gradient(self):
        found = value_and_grads(lambda x, u: scatter("update")(x, [[2], [0], [2]], u), [0, 0, 0], [5, 6, 9])
        self.assertAllEqual(found, [[6, 0, 9], [0, 1, 0], [0, 1, 1]])


class TensorScatterDeterminismTest(OrderedSums, TensorScatterTest):
    pass


@testing.run_in_eager_and_xla_modes
class BeyondTensorFlowTest(testing.TestCase):
    def test_the_last_duplicate_wins_on_every_device(self):
        for device in jax.local_devices():
            result = scatter("update")(jax.device_put(np.zeros(3, "f"), device), [[2], [0], [2]], [5, 6, 9])
            self.assertAllEqual(result, [6, 0, 9])
            self.assertEqual(result.devices(), {device})

    @parameterized.parameters(
        ("update", [5, 3, 4], [0, 1, 0], [1, 1]),
        ("max", [5, 3, 4], [0, 1, 0.5], [0.5, 1]),
        ("mul", [10, 3, 16], [5, 1, 4], [4, 2]),
    )
    def test_unique_indices(self, name, value, for_tensor, for_updates):
        found = value_and_grads(
            lambda x, u: scatter(name)(x, [[2], [0]], u, unique_indices=True), [2, 3, 4], [4, 5]
        )
        self.assertAllEqual(found, (value, for_tensor, for_updates))

    def test_product_gradient_is_the_product_of_the_others(self):
        found = value_and_grads(lambda x, u: scatter("mul")(x, [[0], [0], [1], [1]], u), [2, 0], [0, 3, 0, 5])
        self.assertAllEqual(found, ([0, 0], [0, 0], [6, 0, 0, 0]))

    def test_division_by_duplicates(self):
        found = value_and_grads(lambda x, u: scatter("div")(x, [[0], [0]], u), [8, 3], [2, 4])
        self.assertAllClose(found, ([1, 3], [0.125, 1], [-0.5, -0.25]))

    def test_integer_division_truncates_toward_zero(self):
        result = scatter("div")([7, -7, 7, -100], [[0], [1], [2], [3], [3]], [2, 2, -2, 3, 4])
        self.assertAllEqual(result, [3, -3, -3, -8])

    def test_float_division_follows_ieee(self):
        self.assertAllEqual(scatter("div")([1.0, -1.0, 0.0], [[0], [1], [2]], [0, 0, 0]), [INF, -INF, NAN])

    @testing.disable_xla("A traced divisor is not known.")
    def test_a_known_zero_divisor_raises(self):
        with self.assertRaisesOpError("(?i)zero"):
            scatter("div")([4, 6], [[0], [1]], [2, 0])

    @parameterized.product(name=["min", "max"], width=[1, 5000])
    def test_nan_propagates_and_stops_the_gradient(self, name, width):
        def wide(values):
            return np.repeat(np.float32(values)[:, None], width, axis=1)

        found = value_and_grads(
            lambda x, u: scatter(name)(x, [[0], [1], [1], [2]], u), wide([NAN, 1, 1]), wide([1, NAN, 1, 1])
        )
        self.assertAllEqual(found, (wide([NAN, NAN, 1]), wide([0, 0, 0.5]), wide([0, 0, 0, 0.5])))

    @parameterized.parameters(
        ("update", 2j), ("add", 2 + 3j), ("sub", -1j), ("mul", -2 + 2j), ("div", 0.5 - 0.5j)
    )
    def test_complex(self, name, expected):
        result = scatter(name)([1 + 1j, 7], [[0], [0]], [1, 2j])
        self.assertEqual(result.dtype, np.complex64)
        self.assertAllClose(result, [expected, 7])

    def test_complex_gradient(self):
        self.assertGradientsClose(lambda x, u: scatter("mul")(x, [[0], [0]], u), [[1 + 1j], [2j, 0.5 - 1j]])

    @parameterized.parameters("min", "max")
    def test_complex_has_no_order(self, name):
        with self.assertRaisesOpError("complex"):
            scatter(name)([1j], [[0]], [2j])

    def test_bools(self):
        arguments = [True, True, False], [[1], [2], [2]], [False, True, False]
        self.assertAllEqual(scatter("add")(*arguments), [True, True, True])
        self.assertAllEqual(scatter("update")(*arguments), [True, False, False])

    def test_more_than_seven_index_dimensions(self):
        result = scatter("add")(np.zeros((2,) * 9), [[1] * 9, [0] * 8 + [1]], [3, 4])
        self.assertAllEqual(np.ravel(result), [0, 4] + [0] * 509 + [3])

    def test_a_shape_error_gives_the_shape_expected(self):
        with self.assertRaisesOpError(r"\[2, ?1\]"):
            scatter("add")(np.zeros(5), np.zeros((2, 1, 1), int), np.zeros(2))

    def test_only_variables_broadcast_a_scalar_update(self):
        with self.assertRaisesOpError("updates"):
            scatter("update")([1, 2], [[0], [1]], 5)
