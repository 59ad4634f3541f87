"""Sparse gradients: in trees, from mixed reads, and beside half-precision tables."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import xlaops
from tests.support import assert_all_close, eager_and_jit
from xlaops import IndexedSlices, Variable, nn, sparse, state
from xlaops.errors import InvalidArgumentError


@eager_and_jit
@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: jax.tree.map(jnp.add, a, b),
        lambda a, b: jax.tree.map(lambda x: x * 2, a),
        lambda a, b: jax.tree.map(jnp.negative, a),
        lambda a, b: sum(jnp.square(x).sum() for x in jax.tree.leaves(a)),
    ],
)
def test_a_tree_function_never_computes_on_indices(function, wrap):
    a, b = (IndexedSlices([1.0], [row], [4]) for row in (1, 2))
    with pytest.raises(TypeError, match="IndexedSlices"):
        wrap(function)(a, b)
    assert wrap(lambda a, b: a + b)(a, b).to_dense().tolist() == [0, 1, 1, 0]


def test_optax_refuses_slices():
    optax = pytest.importorskip("optax")
    with pytest.raises((TypeError, NotImplementedError), match=r"IndexedSlices|abstract method real"):
        optax.tree.norm(IndexedSlices([[3.0, 4.0]], [900]))


@pytest.mark.parametrize("dtype", [np.int8, np.uint16, np.int32, np.uint32, np.int64])
def test_slices_cross_transformations(dtype):
    with jax.enable_x64(dtype == np.int64):
        ids = np.array([np.iinfo(dtype).min, np.iinfo(dtype).max], dtype)
        rows = IndexedSlices(np.float32([1, 2]), ids)
        crossed = [
            jax.jit(lambda x: x)(rows),
            jax.vmap(lambda x: x)(rows),
            jax.lax.scan(lambda x, _: (x * 1, None), rows, length=2)[0],
            jax.lax.cond(True, lambda: rows, lambda: -rows),
            jax.checkpoint(lambda x: x)(rows),
            jax.grad(lambda x: (x, rows), has_aux=True)(1.0)[1],
            pickle.loads(pickle.dumps(jax.device_get(jax.device_put(rows)))),
        ]
        for found in crossed:
            assert (found.indices.dtype, found.indices.tolist()) == (dtype, ids.tolist())
        assert jax.eval_shape(lambda: rows).indices == jax.ShapeDtypeStruct((2,), dtype)


def test_a_huge_host_index_stays_bad_under_jit():
    assert jax.jit(IndexedSlices.to_dense)(IndexedSlices([1.0, 2.0], [2**32, 1], [2])).tolist() == [0, 2]


@eager_and_jit
@pytest.mark.parametrize("where", ["outside", "inside", "listed", "inner jit", "beside a dense read"])
def test_every_read_counts(where, wrap):
    table = Variable(np.ones((4, 1), np.float32))

    def gradient():
        made = state.Lookup(table, [3])

        def loss():
            rows = state.Lookup(table, [3]) if where == "inside" else made
            factor = jax.jit(lambda: rows * 1)() if where == "inner jit" else rows
            rest = 0 * table.value().sum() if where == "beside a dense read" else 0
            return (nn.embedding_bag(table, [[0, 1]], sparse_gradient=True) * factor).sum() + rest

        return state.value_and_grad(loss, [table, made] if where == "listed" else [table])()[1][0]

    found = wrap(gradient)()
    assert isinstance(found, IndexedSlices) == (where in ("outside", "inside", "listed"))
    assert (found.to_dense() if isinstance(found, IndexedSlices) else found).ravel().tolist() == [1, 1, 0, 2]


def test_a_lookup_alone_gives_its_table_a_dense_gradient():
    table = Variable([1.0, 2.0, 3.0])
    rows = state.Lookup(table, [2, 2])
    assert state.value_and_grad(lambda: (rows * rows).sum(), table)()[1].tolist() == [0, 0, 12]


@eager_and_jit
def test_embedding_lookup_has_a_sparse_gradient(wrap):
    start, ids = np.float32([[3, 4], [0, 1], [6, 8]]), np.int32([[2, 7], [1, 2]])
    table = Variable(start)

    def loss(params, **options):
        return (nn.embedding_lookup(params, ids, 5.0, fill_value=9, **options)[..., 0] ** 2).sum()

    value, found = wrap(state.value_and_grad(lambda: loss(table, sparse_gradient=True), table))()
    assert_all_close((value, found.to_dense()), jax.value_and_grad(loss)(start))
    with pytest.raises(InvalidArgumentError, match=r"must be one xlaops\.Variable"):
        loss(start, sparse_gradient=True)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float16])
def test_small_steps_add_up_in_a_half_precision_table(dtype):
    def trained(wrap):
        adam = sparse.Adam(Variable(np.ones((2, 256), dtype)), 1e-4)
        step = wrap(lambda: adam.apply(IndexedSlices(np.ones((1, 256), dtype), [1])))
        for _ in range(200):
            step()
        return adam.table.numpy().astype(np.float64)

    table = trained(xlaops.function)
    assert (table[0] == 1).all() and table[1].mean() == pytest.approx(0.98, abs=2e-3)
    np.testing.assert_array_equal(trained(xlaops.function), table)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float16])
def test_a_step_of_zero_rounds_nothing(dtype):
    values = np.arange(2**16, dtype=np.uint16).view(dtype)
    values = values[abs(values.astype(np.float32)) > 1e-37]
    adagrad = sparse.Adagrad(Variable(values[None]), 1)
    adagrad.apply(IndexedSlices(0.0, [0]))
    np.testing.assert_array_equal(adagrad.table.numpy()[0].view(np.uint16), values.view(np.uint16))


@eager_and_jit
def test_duplicates_merge_in_float32(wrap):
    rows, adam = (
        IndexedSlices(jnp.full(2, 40000, np.float16), [0, 0]),
        sparse.Adam(Variable(np.float16([1])), 0.1),
    )
    assert wrap(xlaops.clip_by_global_norm)(rows, 1.0)[1] == 80000
    wrap(adam.apply)(rows)
    assert adam.table.numpy().item() == pytest.approx(0.9, abs=5e-4)


def test_a_checkpoint_fits_other_settings():
    old, new = (sparse.Adam(Variable([1.0, 2.0]), rate) for rate in (0.1, 0.01))
    old.apply(IndexedSlices([1.0], [0]))
    cells = [nn.rnn_cell.GRUCell(2, seed=seed) for seed in (1, 2)]
    for cell in cells:
        cell.build([None, 1])
    state.assign([new, cells[1]], pickle.loads(pickle.dumps(state.read([old, cells[0]]))))
    new.apply(IndexedSlices([1.0], [0]))
    assert_all_close((new.table, new.mean, cells[1].weights), ([0.89, 2], [0.19, 0], cells[0].weights))
    with pytest.raises(InvalidArgumentError, match="structure of tree"):
        state.assign(sparse.Adagrad(Variable([1.0, 2.0]), 1), state.read(old))


def test_the_program_that_clips_grows_in_step_with_the_leaves():
    def size(count):
        leaves = [np.ones(3 + i, np.float32) for i in range(count)]
        return len(jax.jit(xlaops.clip_by_global_norm).lower(leaves, 1.0).compile().as_text())

    assert size(40) < 2.3 * size(20)
