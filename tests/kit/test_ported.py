"""A test class in the style of TensorFlow's op tests. It runs under pytest, and as a script."""

import numpy as np
from absl.testing import parameterized

import xlaops
from xlaops import errors, testing


@testing.run_in_eager_and_xla_modes
class ScatterNdTest(testing.TestCase):
    @parameterized.parameters(np.float16, np.float32, np.int32)
    def testAddsDuplicates(self, dtype):
        ref = xlaops.Variable(np.ones((3, 2), dtype))
        with self.cached_session(use_gpu=True) as sess:
            result = sess.run(xlaops.state.scatter_nd_add(ref, [[2], [2]], [[1, 2], [3, 4]]))
        self.assertAllCloseAccordingToType([[1, 1], [1, 1], [5, 7]], result)
        self.assertDTypeEqual(result, dtype)
        self.assertShapeEqual(result, ref)
        self.assertAllInRange(ref, 1, 7)

    def testRunsOnTheCpuIfAsked(self):
        with self.session(use_gpu=False):
            result = xlaops.scatter_nd([[1]], [5], [3])
        self.assertDeviceEqual(result.device, "/cpu:0")
        self.assertAllInSet(result, (0, 5))

    def testForcesAGpu(self):
        if testing.is_gpu_available():
            with self.session(force_gpu=True):
                self.assertDeviceEqual(xlaops.gather([1], 0).device, "/gpu:0")
        else:
            with self.assertRaisesOpError("no device"), self.session(force_gpu=True):
                pass

    def testRefusesShapesThatDiffer(self):
        with self.assertRaisesWithPredicateMatch(
            (errors.InvalidArgumentError, ValueError), r"^Dimensions \[0,1\)"
        ):
            xlaops.scatter_nd([[1], [2]], [5], [3])

    @testing.disable_xla("A traced bad index is dropped.")
    def testRefusesABadIndex(self):
        with self.cached_session(), self.assertRaisesOpError(r"indices\[0\] = \[3\] does not index into"):
            self.evaluate(xlaops.scatter_nd([[3]], [5], [3]))

    def testGradient(self):
        with self.cached_session():
            jacobians = testing.compute_gradient(
                lambda x: xlaops.scatter_nd([[1], [1]], x, [2]), [[1.0, 2.0]]
            )
        self.assertAllClose(*jacobians)


if __name__ == "__main__":
    testing.main()
