"""Indices out of range under each policy, and index dtypes at their edges."""

import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from absl.testing import parameterized

import xlaops
from tests.indexing.support import TRACED, value_and_grads
from xlaops import math, nn, testing

TENSOR, DATA = np.float32([2, 2, 2]), np.float32([4, 5, 8])
SCATTER = r"indices\[0\] = \[3\] does not index into shape \[3\]"
GATHER = r"\[0\] = 3 is not in \[0, 3\)"
SEGMENT = r"segment_ids\[0\] = 3 is out of range \[0, 3\)"


def into(op):
    return lambda x, i, **policy: op(TENSOR, i[:, None], x, **policy)


def segments(op):
    return lambda x, i, **policy: op(x, i, 3, **policy)


def unpool(x, i, **policy):
    return nn.max_unpool(x.reshape(1, 3, 1), i.reshape(1, 3, 1), (1, 3, 1), **policy).ravel()


# Each op as f(DATA, [3, 1, bad]): its message, then its value and gradient when the bad two are dropped.
OPS = {
    "scatter_nd": (
        lambda x, i, **p: xlaops.scatter_nd(i[:, None], x, [3], **p),
        SCATTER,
        [0, 5, 0],
        [0, 1, 0],
    ),
    "non_aliasing_add": (into(xlaops.scatter_nd_non_aliasing_add), SCATTER, [2, 7, 2], [0, 1, 0]),
    "update": (into(xlaops.tensor_scatter_nd_update), SCATTER, [2, 5, 2], [0, 1, 0]),
    "add": (into(xlaops.tensor_scatter_nd_add), SCATTER, [2, 7, 2], [0, 1, 0]),
    "sub": (into(xlaops.tensor_scatter_nd_sub), SCATTER, [2, -3, 2], [0, -1, 0]),
    "mul": (into(xlaops.tensor_scatter_nd_mul), SCATTER, [2, 10, 2], [0, 2, 0]),
    "div": (into(xlaops.tensor_scatter_nd_div), SCATTER, [2, 0.4, 2], [0, -0.08, 0]),
    "min": (into(xlaops.tensor_scatter_nd_min), SCATTER, [2, 2, 2], [0, 0, 0]),
    "max": (into(xlaops.tensor_scatter_nd_max), SCATTER, [2, 5, 2], [0, 1, 0]),
    "gather": (xlaops.gather, GATHER, [0, 5, 0], [0, 1, 0]),
    "gather_nd": (
        lambda x, i, **p: xlaops.gather_nd(x, i[:, None], **p),
        r"indices\[0\] = \[3\] does not index into param shape \[3\]",
        [0, 5, 0],
        [0, 1, 0],
    ),
    "embedding_lookup": (nn.embedding_lookup, GATHER, [0, 5, 0], [0, 1, 0]),
    "segment_mean": (segments(math.unsorted_segment_mean), SEGMENT, [0, 5, 0], [0, 1, 0]),
    "segment_prod": (segments(math.unsorted_segment_prod), SEGMENT, [1, 5, 1], [0, 1, 0]),
    "segment_softmax": (segments(math.unsorted_segment_softmax), SEGMENT, [0, 1, 0], [0, 0, 0]),
    "max_unpool": (unpool, r"argmax\[0,0,0\] = 3", [0, 5, 0], [0, 1, 0]),
}


@testing.run_in_eager_and_xla_modes
class BadIndexTest(testing.TestCase):
    @testing.disable_xla(TRACED)
    @parameterized.parameters(*OPS)
    def test_a_known_bad_index_raises(self, name):
        f, message, _, _ = OPS[name]
        for policy in ("", "DEFAULT", "ERROR"):
            with self.assertRaisesOpError(message):
                f(DATA, np.int32([3, 1, 1]), bad_indices_policy=policy)

    @parameterized.parameters(*OPS)
    def test_an_ignored_or_traced_bad_index_is_dropped(self, name):
        f, _, value, gradient = OPS[name]
        policy = "" if testing.is_xla_enabled() else "IGNORE"
        for bad in (-1, -(2**31), 2**31 - 1):
            found = value_and_grads(
                lambda x, bad=bad: f(x, np.int32([3, 1, bad]), bad_indices_policy=policy), DATA
            )
            self.assertAllClose(found, (value, gradient))

    @testing.disable_xla(TRACED)
    @parameterized.parameters(
        (
            lambda: xlaops.tensor_scatter_nd_add(np.zeros(3), [[-1], [1]], [4, 5]),
            r"indices\[0\] = \[-1\] does",
        ),
        (
            lambda: xlaops.scatter_nd([[2], [0], [6]], [1, 2, 3], [6]),
            r"\[2\] = \[6\] does not index into shape \[6\]",
        ),
        (lambda: xlaops.gather([11, 22, 33], 6), r"6 is not in \[0, 3\)"),
        (lambda: xlaops.gather([1, 2], [[0], [5]]), r"indices\[1,0\] = 5 is not in \[0, 2\)"),
        (lambda: xlaops.gather_nd(np.ones((2, 3)), [[0, 3]]), r"does not index into param shape \[2,3\]"),
        (
            lambda: math.segment_sum([1, 2, 3], [0, 1, 2], num_segments=2),
            r"\[2\] = 2 is out of range \[0, 2\)",
        ),
        (lambda: math.unsorted_segment_argmax([1], [4], 2), r"segment_ids\[0\] = 4 is out of range"),
        (lambda: xlaops.gather([1], [0] + [9] * 17), r"indices\[1\] = 9 .*\b17\b"),
    )
    def test_messages(self, call, message):
        with self.assertRaisesRegex(xlaops.errors.InvalidArgumentError, message):
            call()

    def test_a_bad_read_is_zero_and_not_clamped(self):
        self.assertAllEqual(xlaops.gather([11, 22, 33], 6, bad_indices_policy="IGNORE"), 0)
        self.assertAllEqual(xlaops.gather([np.nan, np.inf], [-1, 2], bad_indices_policy="IGNORE"), [0, 0])
        self.assertAllEqual(xlaops.gather(np.zeros((0, 2)), [0], bad_indices_policy="IGNORE"), [[0, 0]])

    def test_a_bad_coordinate_does_not_spill_into_the_next_row(self):
        indices = [[0, 3], [1, -1], [1, 1]]
        self.assertAllEqual(xlaops.scatter_nd(indices, [1, 2, 4], [2, 3], "IGNORE"), [[0, 0, 0], [0, 4, 0]])
        self.assertAllEqual(
            xlaops.gather_nd(np.ones((2, 3)), indices, bad_indices_policy="IGNORE"), [0, 0, 1]
        )

    def test_an_unknown_policy(self):
        with self.assertRaisesOpError("bad_indices_policy"):
            xlaops.gather([1], 0, bad_indices_policy="CLAMP")

    @parameterized.parameters("int8", "uint8", "int16", "uint32", "int64", "uint64")
    def test_index_arithmetic_does_not_overflow(self, dtype):
        indices = np.array([[127, 126], [127, 126]], dtype)
        result = xlaops.tensor_scatter_nd_update(np.zeros((300, 300)), indices, [1, 2])
        self.assertAllEqual(np.argwhere(np.asarray(result) == 2), [[127, 126]])
        self.assertAllEqual(xlaops.gather_nd(result, indices), [2, 2])

    def test_more_rows_than_the_id_dtype_can_count(self):
        self.assertAllEqual(math.unsorted_segment_argmax(np.arange(300), np.zeros(300, np.int8), 1), [299])
        self.assertAllEqual(
            math.unsorted_segment_mean(np.ones(300), np.full(300, 255, np.uint8), 256)[255], 1
        )

    @parameterized.product(x64=[False, True], dtype=["int64", "uint64"])
    def test_a_huge_index_is_bad_and_not_wrapped(self, x64, dtype):
        indices = np.array([2**32 + 1, 2**63 - 1, 0], dtype)
        with jax.enable_x64(x64):
            self.assertAllEqual(xlaops.gather(DATA, indices, bad_indices_policy="IGNORE"), [0, 0, 4])
            self.assertAllEqual(xlaops.scatter_nd(indices[:, None], DATA, [3], "IGNORE"), [8, 0, 0])
            if not testing.is_xla_enabled():
                with self.assertRaisesOpError(r"indices\[0\] = 4294967297 is not in"):
                    xlaops.gather(DATA, indices)


def test_a_users_own_jit_drops_traced_indices_and_checks_constant_ones():
    def add(x, indices):
        return xlaops.tensor_scatter_nd_add(x, indices, [4, 5])

    assert jax.jit(add)(np.zeros(3), np.int32([[-1], [1]])).tolist() == [0, 5, 0]
    assert jax.jit(xlaops.gather)(np.int32([11, 22, 33]), 6) == 0
    with pytest.raises(xlaops.errors.InvalidArgumentError, match=r"\[-1\] does not index"):
        jax.jit(lambda x: add(x, [[-1], [1]]))(np.zeros(3))


@pytest.mark.parametrize("name", OPS)
def test_only_the_error_policy_has_a_callback(name):
    for policy in ("", "IGNORE", "ERROR"):
        program = jax.make_jaxpr(lambda x, i, p=policy: OPS[name][0](x, i, bad_indices_policy=p))
        assert ("callback" in str(program(DATA, np.int32([0, 1, 2])))) == (policy == "ERROR")


ERROR_PROGRAM = r"""
import jax, numpy as np, xlaops
from xlaops import testing

case, x = testing.TestCase(), np.float32([1, 2, 3])
gather = lambda x, i: xlaops.gather(x, i, bad_indices_policy="ERROR").sum()
scatter = lambda x, i: xlaops.scatter_nd(i[:, None], x, [3], "ERROR").sum()
segment = lambda x, i: xlaops.math.unsorted_segment_sum(x, i, 3, bad_indices_policy="ERROR").sum()
for f, message in [
    (gather, r"indices\[1\] = 7 is not in \[0, 3\)"),
    (jax.grad(jax.checkpoint(scatter)), r"indices\[1\] = \[7\] does not index into shape \[3\]"),
    (lambda x, i: jax.vmap(segment, (None, 0))(x, i[None]), r"segment_ids\[1\] = 7 is out of range \[0, 3\)"),
]:
    f = jax.jit(f)
    with case.assertRaisesOpError(message):
        case.evaluate(f(x, np.int32([0, 7, 2])))
    case.evaluate(f(x, np.int32([0, 1, 2])))
    with case.assertRaisesOpError(message):  # JAX's fast dispatch path raises another type.
        case.evaluate(f(x, np.int32([0, 7, 2])))
"""


def test_the_error_policy_fails_under_jit_with_the_same_words():
    # In a process of its own, because JAX raises a failed callback again at each later effects barrier.
    root = Path(xlaops.__file__).parent.parent
    done = subprocess.run([sys.executable, "-c", ERROR_PROGRAM], cwd=root, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_an_error_that_a_running_program_raises_names_the_op():
    compiled = xlaops.function(lambda i: xlaops.gather(DATA, i, bad_indices_policy="ERROR"))
    with pytest.raises(xlaops.errors.InvalidArgumentError, match=r"^gather: indices\[0\] = 99"):
        compiled(np.int32([99]))
