"""Variance, log-sum-exp, ranks and filled gathers, where the usual one-liners go wrong."""

import jax
import numpy as np
import pytest

import xlaops
from xlaops import math, reference, testing


@testing.run_in_eager_and_xla_modes
def test_variance_at_a_large_mean():
    data = (1e6 + np.random.default_rng(0).integers(-8, 9, 200_000) / 8).astype(np.float32)
    found = math.unsorted_segment_variance(data, np.zeros(len(data), int), 1)
    np.testing.assert_allclose(found, [data.astype(float).var()], rtol=2e-3)


@testing.run_in_eager_and_xla_modes
def test_a_segment_of_one_value_has_gradient_zero():
    ids, data = [0, 1, 1, 2, 2, -1], np.float32([7, 0.1, 0.1, 1, 3, np.nan])
    value, pull_back = jax.vjp(lambda x: math.unsorted_segment_std(x, ids, 4), data)
    assert value.tolist() == [0, 0, 1, 0]
    assert pull_back(np.ones(4, np.float32))[0].tolist() == [0, 0, 0, -0.5, 0.5, 0]


@testing.run_in_eager_and_xla_modes
def test_logsumexp_at_the_ends_of_the_range():
    ids, data = [0, 0, 1, 2, 2, -1], np.float32([1e30, -np.inf, -np.inf, np.inf, 1, np.nan])
    value, pull_back = jax.vjp(lambda x: math.unsorted_segment_logsumexp(x, ids, 4), data)
    assert value.tolist() == [data[0], -np.inf, np.inf, -np.inf]
    assert pull_back(np.ones(4, np.float32))[0].tolist() == [1, 0, 0, 0, 0, 0]


@testing.run_in_eager_and_xla_modes
def test_ranks_follow_row_major_order():
    assert math.unsorted_segment_rank([[1, 0], [1, -1], [0, 1]], 2).tolist() == [[0, 0], [1, -1], [1, 2]]


@pytest.mark.parametrize(("axis", "batch_dims"), [(0, 0), (1, 0), (2, 1), (1, 1)])
@testing.run_in_eager_and_xla_modes
def test_gather_fills_bad_indices(axis, batch_dims):
    args = np.arange(24, dtype=np.float32).reshape(2, 3, 4), [[0, -1], [9, 1]], None, axis, batch_dims
    np.testing.assert_array_equal(
        xlaops.gather(*args, fill_value=np.nan), reference.gather(*args, fill_value=np.nan)
    )


@testing.run_in_eager_and_xla_modes
def test_a_fill_is_not_clipped_and_serves_variables():
    table = xlaops.Variable([[3.0, 4.0]])
    assert xlaops.nn.embedding_lookup(table, [0, 2**40], 2.5, fill_value=9).tolist() == [[1.5, 2], [9, 9]]


def test_a_fill_for_strings_and_under_error():
    assert xlaops.gather(["a"], [1, 0], fill_value="?").tolist() == [b"?", b"a"]
    with pytest.raises(xlaops.errors.InvalidArgumentError, match="is not in"):
        xlaops.gather([1], [1], fill_value=0, bad_indices_policy="ERROR")
