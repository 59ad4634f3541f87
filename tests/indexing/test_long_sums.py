"""Sums and statistics of millions of rows, heavy tails and outliers, against float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import xlaops
from xlaops import math, methods, nn, sparse

N = 2**20
RNG = np.random.default_rng(0)
TENTHS, ZEROS = np.full(N, 0.1, np.float32), np.zeros(N, np.int32)


def with_outlier(base, outlier, at):
    data = np.full(N, base, np.float32)
    data[at] = outlier
    return data


DATA = {
    "equal": TENTHS,
    "first outlier": with_outlier(0, 0.1, 0),
    "last outlier": with_outlier(0, 0.1, -1),
    "outlier on a large mean": with_outlier(1000.1, 1000.2, -1),
    "large term first": with_outlier(0.059, 1e6, 0),
    "heavy tail": RNG.lognormal(0, 2, N).astype(np.float32),
    "large mean": (1e6 + RNG.standard_normal(N)).astype(np.float32),
}


@pytest.mark.parametrize("segments", [1, 4096])
@pytest.mark.parametrize("name", DATA)
def test_statistics_of_one_long_segment(name, segments):
    data, wide = DATA[name], DATA[name].astype(np.float64)
    for op, expected in [("sum", wide.sum()), ("mean", wide.mean()), ("variance", (wide - wide[1]).var())]:
        found = getattr(math, f"unsorted_segment_{op}")(data, ZEROS, segments)[0]
        np.testing.assert_allclose(found, expected, 1e-3, err_msg=op)


@pytest.mark.parametrize("name", DATA)
def test_among_many_segments_a_variance_is_no_worse_than_two_passes(name):
    data, exact = DATA[name], (DATA[name].astype(np.float64) - DATA[name][1]).var()
    two_passes = np.cumsum((data - np.cumsum(data)[-1] / N) ** 2)[-1] / N
    found = math.unsorted_segment_variance(data, ZEROS, N)[0].item()
    assert abs(found - exact) <= 1.01 * abs(two_passes - exact) + 1e-3 * exact
    assert found == 0 or name != "equal"


def test_the_gradient_of_a_long_std():
    data = DATA["last outlier"]
    found = jax.grad(lambda x: math.unsorted_segment_std(x, ZEROS, 1)[0])(data)
    wide = data.astype(np.float64)
    np.testing.assert_allclose(found, (wide - wide.mean()) / (N * wide.std()), 1e-3)


def table_gradient(read, size=4096):
    return jax.grad(lambda table: (read(table) * 0.1).sum())(jnp.ones(size))[0]


SUMS = {
    "scatter": lambda: -xlaops.tensor_scatter_nd_sub(np.zeros((64, 64)), np.zeros((N, 2), int), TENTHS)[0, 0],
    "Variable": lambda: xlaops.state.scatter_add(xlaops.Variable(np.zeros(4096)), ZEROS, 0.1)[0],
    "sorted": lambda: math.segment_sum(TENTHS, ZEROS)[0],
    "vmap": lambda: jax.vmap(lambda i: math.unsorted_segment_sum(TENTHS, i, 4096))(
        np.stack([ZEROS - 1, ZEROS])
    )[1, 0],
    "tangent": lambda: jax.jvp(lambda x: math.unsorted_segment_sum(x, ZEROS, 4096), (TENTHS,), (TENTHS,))[1][
        0
    ],
    "gather": lambda: table_gradient(lambda table: xlaops.gather(table, ZEROS)),
    "bag": lambda: nn.embedding_bag([0.1], ZEROS),
    "bag gradient": lambda: table_gradient(lambda table: nn.embedding_bag(table, ZEROS.reshape(-1, 8))),
    "sparse segment": lambda: sparse.segment_sum([0.1], ZEROS, ZEROS, 4096)[0],
    "edges": lambda: sparse.Edges(ZEROS, ZEROS, 1, 1).aggregate([0.1])[0],
    "merge": lambda: xlaops.IndexedSlices(TENTHS, ZEROS, [4096]).merge_duplicates().values[0],
    "pool": lambda: nn.adaptive_avg_pool(TENTHS.reshape(1, N, 1), 1).item() * N,
}


@pytest.mark.crossing(6)
@pytest.mark.parametrize("name", SUMS)
def test_every_kind_of_sum(name):
    np.testing.assert_allclose(SUMS[name](), 0.1 * N, 1e-3)


@pytest.mark.parametrize("period", [2, 64])
@pytest.mark.parametrize("method", ["sampled", "plain"])
def test_a_busy_slot_is_found_whatever_its_period(method, period):
    positions = np.arange(4 * N)
    ids = np.where(positions % period == 1, 0, 1 + positions // period % 4095)
    with methods.force({"long_sum": method}):
        sums = math.unsorted_segment_sum(np.full(4 * N, 0.1, np.float32), ids, 4096)
    np.testing.assert_allclose(sums, 0.1 * np.bincount(ids), 2e-4)


def test_half_precision_in_chunks():
    with methods.force({"half_sum": "chunks"}):
        total = math.unsorted_segment_sum(np.full(4 * N, 0.01, np.float16), np.tile(ZEROS, 4), 4096)[0]
    np.testing.assert_allclose(float(total), 4 * N * float(np.float16(0.01)), 1e-3)


@pytest.mark.parametrize("segments", [1, 5000])
def test_an_export_for_any_length(segments):
    length = jax.export.symbolic_shape("n")
    shapes = [jax.ShapeDtypeStruct(length, x.dtype) for x in (TENTHS, ZEROS)]
    exported = jax.export.export(jax.jit(lambda *xs: math.unsorted_segment_mean(*xs, segments)))(*shapes)
    np.testing.assert_allclose(exported.call(TENTHS, ZEROS)[0], 0.1, 1e-3)
