"""Results whose parts would leave the range or the precision of the dtype, and 8-bit floats."""

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

import xlaops
from tests.indexing.support import value_and_grads
from tests.support import slow_unless
from xlaops import math, nn, reference
from xlaops.errors import InvalidArgumentError
from xlaops.testing import run_in_eager_and_xla_modes as both_modes

FLOAT8 = [name for name in dir(jnp) if name.startswith("float8")]
WILD = {
    "reciprocal": (3e38, [2e38, 4]),
    "under then over": (1, [1e-20, 1e-20, 1e20, 1e20]),
    "over then under": (-2, [1e30, -1e30, 1e-30, 3e-30]),
    "total out of range": (1e-30, [1e-25, 1e-25]),
    "long drift": (1, [1.4] * 600 + [1 / 1.4] * 600),
    "complex": (1j, [1e-20j, 1e-20, -1e20j, 1e20 + 1e20j]),
}


def in_one_slot(op, table, values):
    dtype = np.complex64 if isinstance(table, complex) else np.float32
    table, values, index = (
        np.array([table, 5], dtype),
        np.array(values, dtype),
        np.zeros((len(values), 1), int),
    )
    found = value_and_grads(lambda t, v: getattr(xlaops, op)(t, index, v), table, values, dtype=dtype)
    oracle = getattr(reference, op)
    return found, (oracle(table, index, values), *reference.vjp(oracle, 1.0, table, index, values))


def assert_close(found, expected):
    for a, b in zip(found, expected, strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-4, atol=2e-38)


@pytest.mark.crossing(5)
@both_modes
@pytest.mark.parametrize("name", WILD)
def test_quotients_and_their_gradients(name):
    assert_close(*in_one_slot("tensor_scatter_nd_div", *WILD[name]))


@pytest.mark.crossing(6)
@both_modes
@pytest.mark.parametrize("name", WILD)
def test_gradients_of_products(name):
    found, expected = in_one_slot("tensor_scatter_nd_mul", *WILD[name])
    assert_close(found[1:], expected[1:])


def test_worked_quotients():
    assert xlaops.tensor_scatter_nd_div([3e38], [[0], [0]], [2e38, 4]) == pytest.approx(0.375)
    assert xlaops.Variable([3e38]).scatter_nd_div([[0], [0]], [2e38, 4]).numpy() == pytest.approx(0.375)


@pytest.mark.parametrize(
    ("factors", "slopes"),
    [
        ([np.inf, 2, -3], [-6, -np.inf, np.inf]),
        ([0, np.inf, 2], [np.inf, 0, np.nan]),
        ([np.nan, 2, 3], [6, np.nan, np.nan]),
        ([0, 0, 3], [0, 0, 0]),
        ([0, 1e30, 1e30, 1e-30], [1e30, 0, 0, 0]),
    ],
)
def test_product_gradients_at_special_values(factors, slopes):
    _, found = value_and_grads(lambda x: math.segment_prod(x, [0] * len(factors)), factors)
    np.testing.assert_allclose(found, slopes, rtol=1e-5)


@pytest.mark.parametrize("size", [1e-30, 1e30])
def test_max_norm_of_rows_whose_squares_are_out_of_range(size):
    rows = nn.embedding_lookup(np.float32([[3, 4]]) * np.float32(size), [0], max_norm=size)
    np.testing.assert_allclose(rows, [[0.6 * size, 0.8 * size]], rtol=1e-6)


@pytest.mark.slow
def test_sums_of_more_terms_than_float32_can_count():
    count = 2**25

    @jax.jit
    def everything(ones, ids):
        return [
            math.segment_mean(ones, ids, num_segments=1)[0],
            math.unsorted_segment_sum(ones.astype(jnp.bfloat16), ids, 2)[0].astype(np.float32) / count,
            xlaops.tensor_scatter_nd_sub(jnp.zeros(count // 2), ids[:, None], ones)[0] / -count,
            jax.grad(lambda table: xlaops.gather(table, ids) @ ones)(jnp.zeros(3))[0] / count,
            math.unsorted_segment_softmax(ones, ids, 1)[0] * count,
            nn.avg_pool1d(ones[:, None], count, count, "VALID")[0, 0],
        ]

    assert everything(jnp.ones(count), jnp.zeros(count, np.int32)) == [1] * 6


def test_partial_sums_drop_bad_ids_and_keep_the_gradient():
    ids = np.arange(2**22 + 3, dtype=np.int32) % 5 - 1
    value, gradient = value_and_grads(
        lambda x: math.unsorted_segment_sum(x, ids, 3, bad_indices_policy="IGNORE"), np.ones(ids.size)
    )
    assert value.tolist() == np.bincount(ids + 1)[1:4].tolist()
    np.testing.assert_array_equal(gradient, (ids >= 0) & (ids < 3))


@both_modes
@pytest.mark.parametrize(
    "name", [slow_unless(name.endswith(("e4m3fn", "e5m2", "fnu")), name) for name in FLOAT8]
)
def test_gathers_and_updates_move_every_value_of_8_bit_floats(name):
    bits = np.arange(256, dtype=np.uint8).reshape(128, 2)
    table, order = bits.view(getattr(ml_dtypes, name)), np.arange(128)[::-1]
    twice = np.tile(order, 2)[:, None], np.concatenate([table[::-1], table])
    for moved in (
        xlaops.gather(table, order),
        xlaops.gather_nd(table, order[:, None]),
        nn.embedding_lookup([table[:50], table[50:]], order),
        xlaops.tensor_scatter_nd_update(table, *twice),
        xlaops.Variable(table).scatter_nd_update(*twice).numpy(),
        xlaops.Variable(table).sparse_read(order),
    ):
        assert moved.dtype == table.dtype
        np.testing.assert_array_equal(np.asarray(moved).astype(np.float64), table[::-1].astype(np.float64))
    dropped = np.asarray(xlaops.gather(table, 128, bad_indices_policy="IGNORE")).astype(np.float64)
    np.testing.assert_array_equal(dropped, np.nan if name == "float8_e8m0fnu" else 0)  # That one has no 0.


@pytest.mark.parametrize("name", ["float8_e4m3fn", "float8_e5m2"])
def test_gradients_of_8_bit_floats_are_summed_in_float32(name):
    dtype = getattr(ml_dtypes, name)
    _, gradient = value_and_grads(lambda x: xlaops.gather(x, [1] * 64), [1, 2], dtype=dtype)
    assert gradient.astype(np.float32).tolist() == [0, 64]
    found = value_and_grads(
        lambda x, u: xlaops.tensor_scatter_nd_update(x, [[1], [1]], u), [1, 2], [3, 4], dtype=dtype
    )
    assert [x.astype(np.float32).tolist() for x in found] == [[1, 4], [1, 0], [0, 1]]


def test_8_bit_floats_have_no_arithmetic():
    x = np.ones((1, 1, 1), ml_dtypes.float8_e4m3fn)
    for call in (
        lambda: xlaops.scatter_nd([[0]], x, x.shape),
        lambda: xlaops.tensor_scatter_nd_add(x, [[0]], x),
        lambda: math.segment_max(x, [0]),
        lambda: nn.max_pool(x, 1, 1, "VALID"),
        lambda: xlaops.Variable(x).assign_add(x),
    ):
        with pytest.raises(InvalidArgumentError, match=r"must have a dtype of kind .* float8_e4m3fn"):
            call()


@both_modes
def test_a_list_of_vectors_is_a_table_in_parts():
    parts = [np.array([10, 11]), np.array([12, 13])]
    assert nn.embedding_lookup(parts, [1, 0, 3]).tolist() == [11, 10, 13]
    assert nn.embedding_lookup([xlaops.Variable(x) for x in parts], [2]).tolist() == [12]
    assert nn.embedding_lookup(parts[:1], [1]).tolist() == [11]
    assert nn.embedding_lookup(tuple(parts), [1]).tolist() == [[12, 13]]
    assert np.signbit(nn.embedding_lookup([np.float32([-0.0]), np.float32([1])], 0))


def test_none_stands_for_the_default_where_it_does_in_tensorflow():
    x = np.arange(4.0).reshape(1, 2, 2, 1)
    assert xlaops.gather([[1, 2], [3, 4]], [1], axis=1, batch_dims=None).tolist() == [[2], [4]]
    assert xlaops.gather_nd([1, 2], [[1]], bad_indices_policy=None).tolist() == [2]
    assert nn.max_pool_with_argmax(x, 2, 2, "VALID", None, None, None).argmax.item() == 3
    assert nn.avg_pool2d(x, None, 2, "VALID").item() == 0
    assert xlaops.Variable(1.0, aggregation=None).assign(2.0, read_value=None) is None
    assert xlaops.TensorArray("float32", 2, infer_shape=None).size() == 2
