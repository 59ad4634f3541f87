"""Tensors of more than 2**31 elements, with 32-bit indices."""

import jax.numpy as jnp
import numpy as np
import pytest

import xlaops

pytestmark = [pytest.mark.slow, pytest.mark.huge]
ROWS, COLUMNS = 2**16 + 2, 2**15


def test_scatter_and_gather_reach_past_two_to_the_31():
    corners = [[0, 0], [ROWS - 1, COLUMNS - 1], [2**16, 0]]
    table = xlaops.scatter_nd(corners, np.int8([1, 2, 3]), (ROWS, COLUMNS))
    table = xlaops.tensor_scatter_nd_update(table, corners[1:2] * 2, [8, 9])
    assert table.size > 2**31
    assert xlaops.gather_nd(table, corners).tolist() == [1, 9, 3]
    assert np.asarray(table)[-1, -1] == 9
    assert np.count_nonzero(np.asarray(table)) == 3


@pytest.mark.parametrize("padding", ["VALID", "SAME"])
def test_pooling_reaches_past_two_to_the_31(padding):
    image = xlaops.scatter_nd([[0, ROWS - 2, 2**10 - 2, 31]], np.int8([7]), (1, ROWS, 2**10, 32))
    pooled = np.asarray(xlaops.nn.max_pool2d(image, 2 if padding == "VALID" else 3, 2, padding))
    assert pooled[0, -1, -1, 31] == 7
    assert np.count_nonzero(pooled) == (1 if padding == "VALID" else 4)


def test_an_axis_that_int32_cannot_index_is_refused():
    with pytest.raises(xlaops.errors.InvalidArgumentError, match="jax_enable_x64"):
        xlaops.gather(jnp.zeros(2**31 + 1, np.int8), [0])
