"""Worked examples of `gather`, `gather_nd` and `embedding_lookup`."""

import numpy as np
from absl.testing import parameterized

import xlaops
from tests.indexing.support import value_and_grads
from xlaops import testing

MATRIX = [[10, 11, 12], [20, 21, 22]]
CUBE = np.arange(12).reshape(2, 2, 3)


@testing.run_in_eager_and_xla_modes
class GatherTest(testing.TestCase):
    @parameterized.parameters(
        (MATRIX, 1, {}, [20, 21, 22]),
        (MATRIX, [[2], [0]], {"axis": -1}, [[[12], [10]], [[22], [20]]]),
        (MATRIX, [[2, 2], [0, 1]], {"batch_dims": 1}, [[12, 12], [20, 21]]),
        (MATRIX, [2, 0], {"batch_dims": 1, "validate_indices": False}, [12, 20]),
        (MATRIX, [[2, 2], [0, 1]], {"batch_dims": -1, "axis": 1}, [[12, 12], [20, 21]]),
        (CUBE, [[2], [0]], {"batch_dims": 1, "axis": 2}, [[[2], [5]], [[6], [9]]]),
        (MATRIX, [], {}, np.zeros((0, 3))),
        ([True, False], [1, 0], {}, [False, True]),
        ([1j, 2], [1, 0], {}, [2, 1j]),
    )
    def test_gather(self, params, indices, options, expected):
        self.assertAllEqual(xlaops.gather(params, indices, **options), expected)

    @parameterized.parameters(
        ([[1, 2], [0, 0]], 0, [22, 10]),
        ([[1]], 0, [[20, 21, 22]]),
        ([1, 2], 0, 22),
        (np.zeros((2, 0), int), 0, [MATRIX, MATRIX]),
        ([[[2], [1]], [[0], [0]]], 1, [[12, 11], [20, 20]]),
    )
    def test_gather_nd(self, indices, batch_dims, expected):
        self.assertAllEqual(xlaops.gather_nd(MATRIX, indices, batch_dims), expected)

    @parameterized.parameters(
        ([[0], [0]], {"axis": 0, "batch_dims": 1}, "axis"),
        ([0], {"axis": 2}, "axis"),
        ([0], {"axis": -3}, "axis"),
        ([[0], [0], [0]], {"batch_dims": 1}, "batch"),
        ([0.0], {}, "indices must be integers"),
    )
    def test_gather_errors(self, indices, options, message):
        with self.assertRaisesOpError(message):
            xlaops.gather(MATRIX, indices, **options)

    def test_an_index_longer_than_the_rank(self):
        with self.assertRaisesOpError("indices"):
            xlaops.gather_nd(MATRIX, [[0, 0, 0]])

    @parameterized.parameters(
        (lambda x: xlaops.gather(x, [2, 2, 0], axis=1), [[1, 0, 2], [1, 0, 2]]),
        (lambda x: xlaops.gather(x, [[2, 2], [0, 1]], batch_dims=1), [[0, 0, 2], [1, 1, 0]]),
        (lambda x: xlaops.gather_nd(x, [[1, 1], [1, 1], [0, 2]]), [[0, 0, 1], [0, 2, 0]]),
        (lambda x: xlaops.gather_nd(x, np.zeros((3, 0), int)), [[3, 3, 3], [3, 3, 3]]),
    )
    def test_gradient_counts_the_reads(self, f, expected):
        self.assertAllEqual(value_and_grads(f, MATRIX)[1], expected)

    def test_embedding_lookup(self):
        self.assertAllEqual(
            xlaops.nn.embedding_lookup(np.array(MATRIX), [[1], [0]]), [[MATRIX[1]], [MATRIX[0]]]
        )

    def test_a_list_is_a_table_in_consecutive_partitions(self):
        table = np.arange(10.0).reshape(5, 2)
        found = value_and_grads(
            lambda *parts: xlaops.nn.embedding_lookup(list(parts), [3, 2, 3]), table[:3], table[3:]
        )
        self.assertAllEqual(found, (table[[3, 2, 3]], [[0, 0], [0, 0], [1, 1]], [[2, 2], [0, 0]]))

    def test_max_norm_shrinks_long_rows_only(self):
        value, gradient = value_and_grads(
            lambda table: xlaops.nn.embedding_lookup(table, [0, 1, 2], 1.0), [[3, 4], [0.3, 0.4], [0, 0]]
        )
        self.assertAllClose(value, [[0.6, 0.8], [0.3, 0.4], [0, 0]])
        self.assertAllClose(gradient, [[0.032, -0.024], [1, 1], [1, 1]])
