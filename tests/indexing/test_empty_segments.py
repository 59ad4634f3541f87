"""Each way of filling the empty segments of a min or max, against a loop over the segments."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import xlaops
from xlaops import math

IDS = np.array([4, 1, 1, 2, -1, 4, 5], np.int32)


@pytest.fixture(params=["cpu", "gpu", "plain"])
def methods(request):
    with xlaops.methods.force(request.param):
        yield


def by_loop(how, data, size, fill):
    rows = [data[i == IDS] for i in range(size)]
    return np.stack([getattr(x, how)(0) if len(x) else np.full(data.shape[1:], fill) for x in rows])


@pytest.mark.parametrize(
    ("how", "size", "tail", "fill"),
    [
        ("max", 7, (), None),
        ("min", 7, (3,), None),
        ("max", 7, (16,), None),
        ("min", 7, (), 2.0),
        ("max", 7, (3,), np.nan),
        ("max", 99, (), 2.0),
    ],
)
def test_infinite_data_are_not_taken_for_an_empty_segment(methods, how, size, tail, fill):
    reduce, sign = getattr(math, f"unsorted_segment_{how}"), -1 if how == "max" else 1
    data = np.random.default_rng(0).standard_normal((len(IDS), *tail), np.float32)
    limit = sign * np.finfo(np.float32).max
    for special in (0, limit, sign * np.inf, -sign * np.inf, np.nan):
        data.reshape(len(IDS), -1)[[0, 3, 4], -1] = special
        expected = by_loop(how, data, size, limit if fill is None else fill)
        np.testing.assert_array_equal(reduce(data, IDS, size, fill_value=fill), expected)


@pytest.mark.parametrize("fill", [None, 3])
def test_integers_at_their_limit_are_not_taken_for_an_empty_segment(methods, fill):
    data = np.array([1, -128, 5, -128, 9, 2, -7], np.int8)
    expected = by_loop("max", data, 7, fill or -128)
    np.testing.assert_array_equal(math.unsorted_segment_max(data, IDS, 7, fill_value=fill), expected)


@pytest.mark.parametrize(("size", "width"), [(7, 1), (99, 1), (7, 16)])
def test_the_fill_gets_the_gradient_of_the_empty_segments(size, width):
    def total(data, fill):
        return math.unsorted_segment_max(data, IDS, size, fill_value=fill).sum()

    data = jnp.array([3.0, 2, 2, 7, 9, 1, 2])[:, None].repeat(width, 1)
    for_data, for_fill = jax.grad(total, (0, 1))(data, 2.0)
    assert for_data[:, -1].tolist() == [1, 0.5, 0.5, 1, 0, 0, 1]
    assert for_fill == jax.grad(total, 1)(data, 2.0) == (size - 4) * width
