"""`TensorArray`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from xlaops import TensorArray
from xlaops.errors import InvalidArgumentError, UnimplementedError
from xlaops.testing import compute_gradient_error, is_xla_enabled, run_in_eager_and_xla_modes


def filled():
    return TensorArray("float32", 3).unstack([[1, 2], [3, 4], [5, 6]])


@run_in_eager_and_xla_modes
def test_reads_and_writes():
    array = filled()
    assert array.write(1, [7, 8]).stack().tolist() == [[1, 2], [7, 8], [5, 6]]
    assert array.read(1).tolist() == array.read(1).tolist() == [3, 4]
    assert array.gather([2, 2, 0]).tolist() == [[5, 6], [5, 6], [1, 2]]
    assert array.scatter([2, 0, 2], [[1, 1], [2, 2], [3, 3]]).stack().tolist() == [[2, 2], [3, 4], [3, 3]]
    assert (array.size(), array.element_shape, array.dtype) == (3, (2,), np.float32)


@run_in_eager_and_xla_modes
def test_bad_positions_follow_the_policy():
    if is_xla_enabled():
        assert filled().read(3).tolist() == [0, 0]
        assert filled().write(-1, [9, 9]).stack().tolist() == filled().stack().tolist()
    else:
        with pytest.raises(InvalidArgumentError, match=r"TensorArray.read: index = 3 is not in \[0, 3\)"):
            filled().read(3)
        with pytest.raises(InvalidArgumentError, match=r"indices\[1\] = -1 is not in \[0, 3\)"):
            filled().scatter([0, -1], np.ones((2, 2)))
    assert filled().gather([2**40, 0], bad_indices_policy="IGNORE").tolist() == [[0, 0], [1, 2]]


def test_growth_and_empty_arrays():
    array = TensorArray("int32", 0, dynamic_size=True, element_shape=[None])
    array = array.write(array.size(), [1]).write(2, [3]).write(1, [2]).scatter([4], [[5]])
    assert array.stack().tolist() == [[1], [2], [3], [0], [5]]
    assert TensorArray(bool, 0, element_shape=[2]).stack().shape == (0, 2)
    assert TensorArray(bool, 0).write(0, True, bad_indices_policy="IGNORE").stack().shape == (0,)
    assert TensorArray(bool, 2).write(1, []).stack().shape == (2, 0)
    assert filled().gather([]).shape == (0, 2)
    with pytest.raises(UnimplementedError, match="cannot grow to a traced position"):
        jax.jit(lambda i: array.write(i, [1]))(0)


def running_products(x):
    rows = TensorArray(x.dtype, len(x)).unstack(x)

    def step(out, i):
        return out.write(i, out.read(i - 1) * rows.read(i)), None

    return jax.lax.scan(step, TensorArray(x.dtype, len(x)).write(0, x[0]), jnp.arange(1, len(x)))[0].stack()


def test_scan_with_gradients_and_vmap():
    x = np.float32([[1, 2], [3, 0.5], [2, 2]])
    assert np.array_equal(running_products(x), np.cumprod(x, 0))
    assert np.array_equal(jax.vmap(running_products)(x), np.cumprod(x, 1))
    assert compute_gradient_error(jax.jit(running_products), [x]) < 1e-3


def test_while_loop_with_forward_derivatives():
    def powers(x):
        start = (0, TensorArray("float32", 4, element_shape=()))
        write = lambda c: (c[0] + 1, c[1].write(c[0], x ** c[0].astype("float32")))  # noqa: E731
        return jax.lax.while_loop(lambda c: c[0] < 3, write, start)[1].stack()

    assert np.array_equal(jax.jvp(powers, (2.0,), (1.0,)), [[1, 2, 4, 0], [0, 1, 4, 0]])


def test_the_gradient_against_an_array_is_an_array():
    grad = jax.grad(lambda array: array.write(0, [0, 0]).gather([0, 1, 1]).sum())(filled())
    assert grad.stack().tolist() == [[0, 0], [2, 2], [0, 0]]


def test_a_loop_asks_for_the_element_shape():
    with pytest.raises(TypeError, match="needs a full element_shape"):
        jax.lax.fori_loop(0, 2, lambda i, array: array.write(i, 1.0), TensorArray("float32", 2))


def test_matches_tensorflow():
    tf = pytest.importorskip("tensorflow")

    def program(kind):
        array = kind(tf.float32, 2, True, False, element_shape=[1])
        array = array.unstack([[1.0], [2.0]]).write(4, [5.0]).scatter([3, 0], [[6.0], [7.0]])
        return [
            np.asarray(x).tolist() for x in (array.stack(), array.gather([4, 1]), array.read(2), array.size())
        ]

    assert program(TensorArray) == program(tf.TensorArray)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: TensorArray("text", 1), "dtype must be a bool, integer"),
        (lambda: TensorArray(None, 1), "dtype must be a bool, integer"),
        (lambda: TensorArray("int32"), "size takes integers"),
        (lambda: TensorArray("int32", -1), "size must not be negative"),
        (lambda: jax.jit(lambda n: TensorArray("int32", n))(1), "size must be known"),
        (lambda: TensorArray("int32", 1, element_shape=3), "element_shape must be a sequence"),
        (lambda: TensorArray("int32", 2**30, element_shape=[2**30]), "above the limit"),
        (lambda: TensorArray("int32", 0, True).write(2**50, 1), "above the limit"),
        (lambda: TensorArray("int32", 1).stack(), "Nothing has been written"),
        (lambda: TensorArray("int32", 1).write(0, 0.5), "fractions"),
        (lambda: TensorArray("int32", 1).unstack(1), "value must hold rows"),
        (lambda: TensorArray("int32", 1, element_shape=[None]).write(0, 1), r"one element of shape \[None\]"),
        (lambda: filled().write(0, [1, 2, 3]), r"of shape \[2\], but has shape \[3\]"),
        (lambda: filled().write(0, jnp.ones(2, int)), "float32 is expected"),
        (lambda: filled().write([0], [1, 2]), "index must be a scalar"),
        (lambda: filled().read(0.5), "index must be integers"),
        (lambda: filled().read(0, bad_indices_policy="clip"), "bad_indices_policy must be one of"),
        (lambda: filled().gather(0), "indices must be a vector"),
        (lambda: filled().scatter([0, 1], [[1, 2]]), "a row for each of the 2 indices"),
        (lambda: filled().unstack(np.ones((4, 2))), "4 rows, but the size is 3"),
    ],
)
def test_bad_arguments(attempt, message):
    with pytest.raises(InvalidArgumentError, match=message):
        attempt()


@pytest.mark.parametrize("option", [{"clear_after_read": True}, {"infer_shape": False}, {"flow": 0.0}])
def test_options_without_a_meaning_are_refused(option):
    with pytest.raises(UnimplementedError, match=f"{next(iter(option))}=.* is not supported"):
        TensorArray("int32", 1, **option)
