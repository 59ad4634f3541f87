"""Strings take a NumPy path on the host."""

import jax
import numpy as np
from absl.testing import parameterized

import xlaops
from tests.indexing.support import OrderedSums
from xlaops import testing


@testing.run_in_eager_and_xla_modes
@testing.disable_xla("XLA has no strings.")
class StringTest(testing.TestCase):
    @parameterized.parameters(
        ([4, 3, 1, 7], ["four", "three", "one", "seven"], ["", "one", "", "three", "four", "", "", "seven"]),
        ([4, 3, 3, 7], ["a", "b", "b", "c"], ["", "", "", "bb", "a", "", "", "c"]),
        ([4, 3, 3, 7], ["a", "b", "c", "d"], ["", "", "", "bc", "a", "", "", "d"]),
    )
    def test_scatter_nd_concatenates_in_order(self, positions, updates, expected):
        result = xlaops.scatter_nd(np.reshape(positions, (4, 1)), updates, [8])
        self.assertEqual(result.tolist(), [text.encode() for text in expected])

    def test_update_is_neither_truncated_nor_in_place(self):
        tensor = np.array([b"a", b"b", b"c"], object)
        result = xlaops.tensor_scatter_nd_update(tensor, [[2], [0], [2]], ["lost", "é", b"longer\0"])
        self.assertEqual(result.tolist(), ["é".encode(), b"b", b"longer\0"])
        self.assertEqual(tensor.tolist(), [b"a", b"b", b"c"])

    def test_gather(self):
        words = np.array([["a", "b"], ["c", "d"]])
        self.assertEqual(xlaops.gather(words, [1, 0], batch_dims=1).tolist(), [b"b", b"c"])
        self.assertEqual(xlaops.gather(words, [1], axis=1).tolist(), [[b"b"], [b"d"]])
        self.assertEqual(xlaops.gather_nd(words, [[1, 0]]).tolist(), [b"c"])

    def test_bad_indices(self):
        with self.assertRaisesOpError(r"indices\[0\] = \[-1\] does not index into shape \[2\]"):
            xlaops.tensor_scatter_nd_update(["a", "b"], [[-1]], ["c"])
        ignore = {"bad_indices_policy": "IGNORE"}
        self.assertAllEqual(xlaops.tensor_scatter_nd_update(["a", "b"], [[-1]], ["c"], **ignore), ["a", "b"])
        self.assertAllEqual(xlaops.gather(["a", "b"], [-1, 1, 2], **ignore), ["", "b", ""])

    def test_arithmetic_and_mixing_are_refused(self):
        with self.assertRaisesOpError("string"):
            xlaops.scatter_nd_non_aliasing_add(["a"], [[0]], ["b"])
        with self.assertRaisesOpError("string"):
            xlaops.tensor_scatter_nd_update([1.0], [[0]], ["b"])


class StringDeterminismTest(OrderedSums, StringTest):
    pass


class StringsUnderJitTest(testing.TestCase):
    @parameterized.parameters(
        lambda i: xlaops.gather_nd(["a"], i),
        lambda i: xlaops.scatter_nd(i, ["a"], [1]),
        lambda i: xlaops.tensor_scatter_nd_update(["a"], i, ["b"]),
    )
    def test_the_error_names_strings_and_jit(self, f):
        with self.assertRaisesRegex(xlaops.errors.UnimplementedError, "Strings.*jit"):
            jax.jit(f)(np.int32([[0]]))
