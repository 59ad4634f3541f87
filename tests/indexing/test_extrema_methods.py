"""The CPU's short cuts for min and max: narrow tie counts, no count at all, and vector code."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import xlaops
from tests.support import cpu_methods


@pytest.mark.parametrize(
    ("updates", "tied"), [(65_534, 65_534), (65_535, 65_535), (65_535, 254), (65_535, 255)]
)
def test_many_ties_in_wide_rows_share_evenly(updates, tied):
    index = np.where(np.arange(updates) < tied, 0, np.arange(updates) % 999 + 1)[:, None]
    gradient = jax.grad(lambda t, u: xlaops.tensor_scatter_nd_max(t, index, u)[0].sum(), (0, 1))
    arrays = jnp.zeros((1000, 8)), jnp.zeros((updates, 8))
    assert "tie_counts=8_bits" in cpu_methods(gradient, *arrays)
    for_table, for_updates = gradient(*arrays)
    np.testing.assert_allclose(for_table[0], 1 / (tied + 1), rtol=1e-6)
    np.testing.assert_allclose(for_updates[:tied], 1 / (tied + 1), rtol=1e-6)
    assert not for_updates[tied:].any()


@pytest.mark.parametrize(("first", "expected"), [(np.nan, [0, 0.5, 0.5]), (3.0, [1, 0.5, 0.5])])
def test_a_slot_without_a_winner_does_not_hide_a_tie_elsewhere(first, expected):
    values, ids = jnp.array([first, 5.0, 5.0]), np.array([0, 1, 1])
    scatter = jax.grad(lambda u: xlaops.tensor_scatter_nd_max(jnp.zeros(2), ids[:, None], u).sum())
    segment = jax.grad(lambda u: xlaops.math.unsorted_segment_max(u, ids, 3, fill_value=0).sum())
    assert "tie_counts=only_if_any" in cpu_methods(scatter, values) & cpu_methods(segment, values)
    assert scatter(values).tolist() == segment(values).tolist() == expected


@pytest.mark.parametrize(("how", "dtype"), [("max", np.float32), ("min", np.float32), ("max", jnp.bfloat16)])
def test_large_wide_scatters_order_signs_infinities_and_nan(how, dtype):
    rng = np.random.default_rng(0)
    table, updates = (rng.standard_normal((n, 33)).astype(dtype) for n in (900, 4001))
    for array in (table, updates):
        array.flat[rng.choice(array.size, 500, replace=False)] = [np.nan, -np.nan, np.inf, -np.inf, 0] * 100
    index = rng.integers(-5, 905, size=4001)
    good = (index >= 0) & (index < 900)
    expected = table.astype(np.float32)
    with np.errstate(invalid="ignore"):
        getattr(np, f"{how}imum").at(expected, index[good], updates[good].astype(np.float32))
    result = getattr(xlaops, f"tensor_scatter_nd_{how}")(table, index[:, None], updates, "IGNORE")
    np.testing.assert_array_equal(np.asarray(result, np.float32), expected)
