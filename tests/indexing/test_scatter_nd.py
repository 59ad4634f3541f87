"""The two ways to sum into zeros, each also with determinism on, pass one suite."""

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized

import xlaops
from tests.indexing.support import OrderedSums
from xlaops import testing

# shape, indices, and where each update element comes from in the flattened output.
GRADIENT_CASES = [
    {"shape": (2, 2), "indices": [[0, 0], [1, 1]], "sources": [0, 3]},
    {"shape": (2, 2), "indices": [[1], [0]], "sources": [[2, 3], [0, 1]]},
    {
        "shape": (2, 2, 2),
        "indices": [[[0, 1], [1, 0]], [[0, 0], [1, 1]]],
        "sources": [[[2, 3], [4, 5]], [[0, 1], [6, 7]]],
    },
    {
        "shape": (1, 1, 2, 1, 1, 2, 2),
        "indices": np.reshape(
            [[0, 0, 0, 0, 0, 1], [0, 0, 1, 0, 0, 0], [0, 0, 0, 0, 0, 0], [0, 0, 1, 0, 0, 1]],
            (1, 1, 2, 1, 1, 2, 6),
        ),
        "sources": np.reshape([2, 3, 4, 5, 0, 1, 6, 7], (1, 1, 2, 1, 1, 2, 2)),
    },
]


@testing.run_in_eager_and_xla_modes
class ScatterNdTest(testing.TestCase):
    has_input = False

    def scatter(self, indices, updates, shape):
        return xlaops.scatter_nd(indices, updates, shape)

    def scatter_into(self, zeros, indices, updates):
        return xlaops.scatter_nd(indices, updates, zeros.shape)

    def test_bools_are_ored(self):
        distinct = self.scatter([[4], [3], [1], [7]], [False, True, False, True], (8,))
        self.assertEqual(distinct.dtype, bool)
        self.assertAllEqual(np.flatnonzero(distinct), [3, 7])
        repeated = self.scatter([[3], [3], [7], [7]], [True, True, True, False], (8,))
        self.assertAllEqual(np.flatnonzero(repeated), [3, 7])

    @parameterized.parameters(
        ((2, 2, 2), (2, 2, 2), (2, 2, 2)),
        ((1, 1, 2), (1, 1), (2, 2)),
        ((3, 5, 2), (3, 5, 7), (4, 6, 7)),
        ((0, 2), (0, 7), (4, 6, 7)),
        ((1, 3), (1, 6, 7, 8, 9), (3, 4, 5, 6, 7, 8, 9)),
        ((1, 2, 3), (1, 2, 6, 7, 8, 9), (3, 4, 5, 6, 7, 8, 9)),
    )
    def test_shapes(self, indices_shape, updates_shape, shape):
        expected = np.zeros(shape, np.int32)
        expected[(0,) * indices_shape[-1]] = np.prod(indices_shape[:-1])
        result = self.scatter(np.zeros(indices_shape, int), np.ones(updates_shape, np.int32), np.array(shape))
        self.assertTrue(np.array_equal(result, expected))

    def test_nothing_into_an_empty_output(self):
        self.assertEqual(self.scatter(np.zeros(0, int), np.zeros(0, np.int32), [0]).shape, (0,))

    @parameterized.parameters(
        ((1,), (1,), (1,), r"(?i)indices"),
        ((2, 2, 2), (2, 2, 2), (0, 3, 2), "Indices and updates specified for empty output"),
        ((3, 2, 2), (2, 2, 2), (2, 2, 2), r"Dimensions \[0,2\) of indices\[shape=\[3,2,2\]\] must match"),
        ((2, 2, 1), (2, 2), (2, 2, 2), r"Dimensions \[1,3\) of input\[shape=\[2,2,2\]\] must match"),
        ((1, 1), (1,), (), "Output must be at least 1-D"),
        ((1, 3), (1,), (2, 2), r"(?i)indices"),
        ((2, 1), (), (3,), r"(?i)updates"),
    )
    def test_shape_errors(self, indices_shape, updates_shape, shape, message):
        with self.assertRaisesOpError(message):
            self.scatter(np.zeros(indices_shape, int), np.zeros(updates_shape, np.float32), shape)

    def test_unknown_sizes(self):
        n, m, width = jax.export.symbolic_shape("n, m, width")
        exported = jax.export.export(jax.jit(self.scatter_into))(
            jax.ShapeDtypeStruct((m, 2, width), np.int32),
            jax.ShapeDtypeStruct((n, 2, 2), np.int32),
            jax.ShapeDtypeStruct((n, 2, width), np.int32),
        )
        indices = np.int32([[[0, 1], [2, 0]], [[0, 1], [3, 0]]])
        result = exported.call(np.zeros((3, 2, 1), np.int32), indices, np.int32([[[1], [2]], [[4], [8]]]))
        self.assertAllEqual(result, [[[0], [5]], [[0], [0]], [[2], [0]]])

    def test_unknown_sizes_into_an_empty_output(self):
        spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 2, 2"), np.int32)
        with self.assertRaisesOpError("Indices and updates specified for empty output"):
            jax.export.export(jax.jit(lambda i, u: self.scatter(i, u, (0, 3, 2))))(spec, spec)

    @parameterized.parameters(
        case | {"dtype": dtype}
        for case, dtype in zip(GRADIENT_CASES, ["float16", "float32", "float64", "float32"], strict=True)
    )
    def test_gradients(self, shape, indices, sources, dtype):
        with jax.enable_x64(dtype == "float64"):
            cotangent = np.arange(1, np.prod(shape) + 1, dtype=dtype).reshape(shape)
            arguments = np.zeros(shape, dtype), np.ones(np.shape(sources), dtype)
            _, pullback = jax.vjp(lambda x, u: self.scatter_into(x, indices, u), *arguments)
            for_input, for_updates = pullback(cotangent)
        self.assertEqual(for_updates.dtype, dtype)
        self.assertAllEqual(for_updates, np.add(sources, 1))
        self.assertAllEqual(for_input, cotangent * self.has_input)

    def test_many_updates_to_one_element_give_one_sum(self):
        values = np.random.default_rng(0).normal(size=100_000)
        indices = np.zeros((values.size, 1), np.int32)
        with jax.enable_x64(True):
            first, *others = (self.evaluate(self.scatter(indices, values, [1])) for _ in range(4))
        self.assertAllClose(first, [values.sum()], rtol=1e-10)
        if xlaops.config.is_op_determinism_enabled():
            self.assertAllEqual(others, [first] * 3)


class NonAliasingAddTest(ScatterNdTest):
    has_input = True

    def scatter(self, indices, updates, shape):
        dtype = updates.dtype if hasattr(updates, "dtype") else bool
        return self.scatter_into(np.zeros(shape, dtype), indices, updates)

    def scatter_into(self, zeros, indices, updates):
        return xlaops.scatter_nd_non_aliasing_add(zeros, indices, updates)

    def test_the_input_is_left_alone(self):
        x = jnp.asarray(np.float32([1, 2]))
        self.assertAllEqual(self.scatter_into(x, [[1]], [5]), [1, 7])
        self.assertAllEqual(x, [1, 2])


class ScatterNdDeterminismTest(OrderedSums, ScatterNdTest):
    pass


class NonAliasingAddDeterminismTest(OrderedSums, NonAliasingAddTest):
    pass
