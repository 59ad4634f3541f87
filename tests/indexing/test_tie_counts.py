"""Ties are counted in narrow integers where that is safe. No count may wrap."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import xlaops


@pytest.mark.parametrize(
    ("updates", "tied"), [(65_534, 65_534), (65_535, 65_535), (65_535, 254), (65_535, 255)]
)
def test_many_ties_in_wide_rows_share_evenly(updates, tied):
    index = np.where(np.arange(updates) < tied, 0, np.arange(updates) % 999 + 1)[:, None]
    gradient = jax.grad(lambda t, u: xlaops.tensor_scatter_nd_max(t, index, u)[0].sum(), (0, 1))
    for_table, for_updates = gradient(jnp.zeros((1000, 8)), jnp.zeros((updates, 8)))
    np.testing.assert_allclose(for_table[0], 1 / (tied + 1), rtol=1e-6)
    np.testing.assert_allclose(for_updates[:tied], 1 / (tied + 1), rtol=1e-6)
    assert not for_updates[tied:].any()
