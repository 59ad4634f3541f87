"""Half-precision sums round once under every method, and a few rows leave the rest of a table alone."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import xlaops


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("method", xlaops.methods.available()["half_sum"])
def test_small_terms_are_not_lost(method, dtype):
    table, index = np.full((3, 2, 2), 2048, dtype), np.tile([[1, 1], [2, 0], [3, 0], [1, 1]], (16, 1))
    expected = table.copy()
    expected[1, 1], expected[2, 0] = 2048 - 16, 2048 - 8
    with xlaops.methods.force({"half_sum": method}):
        found = jax.jit(xlaops.tensor_scatter_nd_sub)(table, index, np.full((64, 2), 0.5, dtype))
    np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("method", xlaops.methods.available()["half_gradient"])
def test_a_gradient_rounds_once(method):
    ids = np.array([2] * 600 + [0, 9, -1])
    with xlaops.methods.force({"half_gradient": method}):
        grad = jax.jit(jax.grad(lambda x, ids: xlaops.gather(x, ids).sum()))(jnp.ones(4, jnp.bfloat16), ids)
    assert grad.tolist() == [1, 0, 600, 0]


@pytest.mark.parametrize("count", [16, 100, 5000])
def test_a_few_rows_do_not_widen_the_table(count):
    shapes = [((50_000, 64), "float16"), ((count, 1), "int32"), ((count, 64), "float16")]
    text = jax.jit(xlaops.tensor_scatter_nd_add).lower(*(jax.ShapeDtypeStruct(*s) for s in shapes)).as_text()
    assert "50000x64xf16" in text and "50000x64xf32" not in text
