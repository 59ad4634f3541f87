"""The weights of bags and edges: their dtype, their second derivatives, and NaN beside a bad id."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import xlaops
from xlaops import math, methods, nn, reference, sparse


def entries(values):
    return xlaops.SparseTensor([[0, 0], [0, 1]], values, [1, 2])


SUMS = {
    "bag": lambda table, ids, weights: nn.embedding_bag(table, ids, weights),
    "segment": lambda table, ids, weights: sparse.segment_sum(table, ids, [0, 0], weights=weights)[0],
    "lookup": lambda table, ids, w: nn.embedding_lookup_sparse(table, entries(ids), entries(w), "sum")[0],
    "edges": lambda table, ids, weights: sparse.Edges(ids, [0, 0], len(table), 1).aggregate(
        table, "sum", weights
    )[0],
}


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize("name", SUMS)
def test_weights_are_not_rounded_to_the_table(name, traced):
    def total(weights):
        return SUMS[name](jnp.ones(2, jnp.bfloat16), [0, 1], weights)

    weights = np.float32([257, -256])
    found = (jax.jit(total) if traced else total)(weights)
    assert (float(found), found.dtype) == (1, jnp.bfloat16)
    assert jax.grad(total)(jnp.ones(2, np.float16)).dtype == np.float16


@pytest.mark.parametrize("bag", [nn.embedding_bag, reference.embedding_bag])
def test_weights_beyond_the_range_of_the_table(bag):
    assert bag(np.float16([[1], [3]]), [0, 1], np.float32([30000, 90000]), "mean").tolist() == [2.5]


@pytest.mark.parametrize("name", SUMS)
def test_mixed_second_derivatives_of_a_linear_loss(name):
    def norm(inner, *args):
        return (jax.grad(lambda table, weights: SUMS[name](table, [0, 2], weights), inner)(*args) ** 2).sum()

    args = jnp.array([1.0, 2, 3]), jnp.array([2.0, 5])
    assert jax.grad(norm, 2)(0, *args).tolist() == [4, 10]
    assert jax.grad(norm, 1)(1, *args).tolist() == [2, 0, 6]


@pytest.mark.parametrize("combiner", ["sum", "max"])
@pytest.mark.parametrize("rules", ["cpu", "plain"])
def test_a_dropped_id_gives_zero_whatever_its_weight(rules, combiner):
    def bag(table, weights, bag=nn.embedding_bag):
        return bag(table, [0, 9], weights, combiner, bad_indices_policy="IGNORE")

    args = np.float32([1, 2]), np.float32([1, np.nan])
    with methods.force(rules):
        value, gradients = jax.jit(jax.value_and_grad(bag, (0, 1)))(*args)
    assert (value, [x.tolist() for x in gradients]) == (1, [[1, 0], [1, 0]])
    assert bag(*args, reference.embedding_bag) == 1


@pytest.mark.crossing(8)
@pytest.mark.parametrize("dtype", [bool, np.int8, np.float16])
@pytest.mark.parametrize("how", ["sum", "mean", "sqrt_n", "min", "max"])
def test_edges_and_bags_take_what_segments_take(how, dtype):
    rows, ids = np.array([[100, 0], [90, 0], [0, 1]]).astype(dtype), [2, 2, 3]
    edges = sparse.Edges([0, 1, 2], ids, 3, 4)
    pairs = [
        (lambda: edges.reduce(rows, how), lambda: getattr(math, f"unsorted_segment_{how}")(rows, ids, 4)),
        (lambda: edges.aggregate(rows, how), lambda: getattr(math, f"unsorted_segment_{how}")(rows, ids, 4)),
    ]
    if how != "sqrt_n":
        bags, segments = (getattr(module, f"segment_{how}") for module in (sparse, math))
        pairs.append((lambda: bags(rows, [0, 1, 2], ids), lambda: segments(rows, ids)))
    for ours, segment in pairs:
        if (dtype is bool and how != "sum") or (dtype is np.int8 and how == "sqrt_n"):
            with pytest.raises(xlaops.errors.InvalidArgumentError, match="dtype of kind"):
                ours()
        else:
            np.testing.assert_array_equal(ours(), segment(), strict=True)
