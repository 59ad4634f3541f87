"""`Edges` against the gather and segment ops of the reference."""

import pickle
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import xlaops
from tests.contract import test_transformations
from tests.support import assert_all_close, slow_unless
from xlaops import reference
from xlaops._catalogue.sparse_cases import EDGES
from xlaops._compat import versions
from xlaops.errors import InvalidArgumentError
from xlaops.sparse import Edges

RNG = np.random.default_rng(0)


def graph(count=700):
    """Most edges enter node 3, nodes 1 and 8 have none, and some are padding."""
    senders, receivers = RNG.integers(-1, 11, count), RNG.choice([-1, 0, 2, 3, 3, 3, 3, 3, 3, 7], count)
    return senders, receivers, np.where(senders < 0, -1, receivers)


def values(*shape):
    return RNG.integers(-4, 5, shape).astype(np.float32)


def with_gradient(function, edges, grad, *args):
    """Also checks that the program has no scatter."""

    def both(edges, *args):
        value, pull_back = jax.vjp(lambda *args: function(edges, *args), *args)
        return value, *pull_back(grad)

    traced = jax.jit(both).trace(edges, *args)
    assert "scatter" not in traced.lower(lowering_platforms=("cuda",)).as_text()
    return traced.lower().compile()(edges, *args)


@pytest.mark.parametrize(
    "how", [slow_unless(how in ("mean", "max"), how) for how in ("sum", "mean", "sqrt_n", "min", "max")]
)
def test_aggregate_and_reduce(how):
    senders, receivers, ids = graph()
    edges, reduce = Edges(senders, receivers, 12, 9), getattr(reference, f"unsorted_segment_{how}")
    nodes, weights, grad = values(12, 2, 2), values(700), values(9, 2, 2)
    rows = reference.gather(nodes, senders, fill_value=0)
    messages = rows * weights[:, None, None]
    value, (d_messages,) = reduce(messages, ids, 9), reference.vjp(reduce, grad, messages, ids, 9)
    d_nodes = reference.unsorted_segment_sum(d_messages * weights[:, None, None], senders, 12)
    found = with_gradient(lambda e, x, w: e.aggregate(x, how, w), edges, grad, nodes, weights)
    assert_all_close(found, (value, d_nodes, (d_messages * rows).sum((1, 2))), atol=1e-4)
    assert_all_close(with_gradient(lambda e, x: e.reduce(x, how), edges, grad, messages), (value, d_messages))


def test_softmax_and_reads():
    senders, receivers, ids = graph()
    edges, scores, grad = Edges(senders, receivers, 12, 9), values(700, 2), values(700, 2)
    scores[ids == 7], scores[ids < 0] = -np.inf, np.nan
    args = reference.unsorted_segment_softmax, scores, ids, 9
    assert_all_close(
        with_gradient(Edges.softmax, edges, grad, scores),
        (args[0](*args[1:]), *reference.vjp(args[0], grad, *args[1:])),
    )
    for read, size, at in [
        (Edges.at_senders, 12, np.where(ids < 0, -1, senders)),
        (Edges.at_receivers, 9, ids),
    ]:
        nodes = values(size, 2)
        expected = reference.gather(nodes, at, fill_value=0), reference.unsorted_segment_sum(grad, at, size)
        assert_all_close(with_gradient(read, edges, grad, nodes), expected)


@pytest.mark.parametrize(
    "test",
    [
        test_transformations.test_vmap_scan_and_checkpoint,
        test_transformations.test_forward_mode_and_second_order,
    ],
)
def test_transformations(test):
    test(EDGES[0])


def test_a_node_of_a_million_edges():
    edges = Edges(np.arange(10**6) % 2, np.full(10**6, 4), 2, 6)
    assert sum(x.size for x in jax.tree.leaves(edges)) < 7 * 10**6
    assert edges.aggregate(jnp.array([1, 2], jnp.bfloat16), "mean").tolist() == [0, 0, 0, 0, 1.5, 0]


def test_padded_graphs_share_one_compiled_step():
    step, nodes = jax.jit(lambda edges, nodes: edges.aggregate(nodes)), values(40, 2)
    for receivers in ([], [5] * 200, np.arange(200) // 6, np.arange(200) // 14, RNG.zipf(1.5, 150) % 40):
        senders = RNG.integers(40, size=len(receivers))
        edges = Edges(senders, receivers, 40, 40, max_edges=200)
        assert_all_close(step(edges, nodes), reference.unsorted_segment_sum(nodes[senders], receivers, 40))
    assert step._cache_size() == 1
    assert jax.tree.all(jax.tree.map(np.array_equal, pickle.loads(pickle.dumps(edges)), edges))


def test_any_degrees_fit_the_padded_shapes():
    for size, most in [(1, 1), (3, 70), (50, 20), (50, 400), (9, 3000)]:
        graphs = [np.arange(most) // degree % size for degree in (1, 2, 3, 8, 9, 10, 17, 33, 73, most)]
        shapes = {str(jax.tree.map(np.shape, Edges(x, x, size, size, max_edges=most)._route)) for x in graphs}
        assert len(shapes) == 1


def test_other_dtypes_and_no_edges():
    edges = Edges([0, 1, 1], [2, 2, 0], 2, 3)
    assert edges.aggregate([1, 4], "max", fill_value=-7).tolist() == [4, -7, 4]
    assert edges.aggregate([1, 4], "mean").tolist() == [4, 0, 2.5]
    assert edges.at_senders([True, False]).tolist() == [True, False, False]
    assert Edges([], [], 2, 1).aggregate([1.0, 2.0], "min").tolist() == [np.finfo(np.float32).max]


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: Edges([0, 2], [0, 0], 2, 2), r"senders\[1\] = 2 is out of range \[0, 2\).*padding with -1"),
        (lambda: Edges([0], [2**32], 2, 2), r"receivers\[0\] = 4294967296"),
        (lambda: Edges([0], [0, 0], 2, 2), "have 1 and 2"),
        (lambda: Edges([[0]], [[0]], 2, 2), "1-D"),
        (lambda: Edges([0, 0], [0, 0], 2, 2, max_edges=1), "above max_edges=1"),
        (lambda: Edges([0], [0], 2, 2).aggregate([1.0]), "each of the 2 senders"),
        (lambda: Edges([0], [0], 2, 2).aggregate([1.0, 2.0], "prod"), "how must be one of"),
        (lambda: Edges([0], [0], 2, 2, max_edges=3).reduce([1.0]), "3 edges, padding included"),
    ],
)
def test_bad_arguments(call, words):
    with pytest.raises(InvalidArgumentError, match=words):
        call()


@pytest.mark.parametrize("most", [None, 400_000])
def test_streamed_sums_of_hubs_are_accurate(most):
    """Summed term by term, the hubs would be wrong by 0.2%. There are too many nodes for partial tables."""
    receivers = RNG.permutation(np.r_[[7] * 250_000, [90_000] * 60_000, [-1] * 10, np.arange(50_000)])
    edges = Edges(np.zeros_like(receivers), receivers, 1, 100_000, max_edges=most)
    rows = np.full((edges.num_edges, 2), 0.1, np.float32)
    if versions.TESTED:
        assert "streamed" in {row.method for row in xlaops.methods.explain(Edges.reduce, edges, rows)}
    expected = 0.1 * np.bincount(receivers[receivers >= 0], minlength=100_000)
    assert_all_close(edges.reduce(rows)[:, 1], expected, rtol=2e-4)


def test_a_maximum_stores_the_rows_that_it_tests_for_ties():
    """XLA would compute them again in each loop, and may then round them differently."""
    senders, receivers, _ = graph()

    def loss(x, *ids):
        return Edges(*ids, 12, 9).aggregate(x * x + 1, "max")[3].sum()

    text = jax.jit(jax.grad(loss)).lower(values(12, 5), senders, receivers).compile().as_text()
    assert re.search(r"f32\[12,5\]\S* call\(%\w*add\w*fusion", text)


@pytest.mark.parametrize("traced", [False, True])
def test_half_precision_rows_get_no_float32_copy(traced):
    ids, rows = RNG.integers(900, size=40_000), values(40_000, 32).astype(jnp.bfloat16)
    edges = jax.jit(lambda x: Edges(x, x, 900, 900))(ids) if traced else Edges(ids, ids, 900, 900)
    compiled = jax.jit(Edges.reduce).lower(edges, rows).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 4 * rows.size
    assert_all_close(compiled(edges, rows), reference.unsorted_segment_sum(rows, ids, 900))
