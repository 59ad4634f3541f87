"""Bags and sparse segments: worked examples, the forms of ids, Variables, memory, and the peers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.sparse import BCOO

import xlaops
from tests.support import assert_all_close, slow_unless
from xlaops import SparseTensor, Variable, nn, reference, sparse, state, testing
from xlaops.errors import InvalidArgumentError, UnimplementedError

RNG = np.random.default_rng(0)
TABLE = RNG.standard_normal((6, 3), np.float32)
AT, IDS, WEIGHTS = (
    np.array([[0, 0], [0, 1], [2, 0], [2, 1], [2, 2]]),
    [1, 5, 3, 1, 1],
    np.float32([2, 1, 3, 0.5, 4]),
)


@testing.run_in_eager_and_xla_modes
def test_ties_and_weights_by_hand():
    def best(table, weights):
        return sparse.segment_max(table, [0, 1, 1, 2], [0, 0, 0, 2], weights=weights)

    value, pull_back = jax.vjp(best, jnp.array([6.0, 3.0, -np.inf]), jnp.array([1.0, 2.0, 1.0, 1.0]))
    assert value.tolist() == [6, 0, -np.inf]
    table, weights = pull_back(jnp.ones(3))
    assert (table.tolist(), weights.tolist()[:3]) == ([0.5, 1, 1], [3, 1.5, 0])


@pytest.mark.slow
@pytest.mark.parametrize("combiner", ["sum", "mean", "sqrtn", "max"])
def test_many_ids_in_chunks_and_lanes(combiner):
    table, ids = RNG.integers(-9, 9, (50, 130)).astype(np.float32), RNG.integers(-3, 50, (61, 37))
    weights, grad = (
        RNG.integers(1, 4, ids.shape).astype(np.float32),
        RNG.standard_normal((61, 130), np.float32),
    )

    def both(table, weights):
        value, pull_back = jax.vjp(lambda t, w: nn.embedding_bag(t, ids, w, combiner), table, weights)
        return value, *pull_back(grad)

    methods = {
        (row.choice, row.method) for row in xlaops.methods.explain(both, table, weights, platform="cpu")
    }
    assert {("edge_reduce", "lanes"), ("edge_reduce", "chunks"), ("edge_dots", "chunks")} <= methods
    args = table, ids, weights, combiner
    expected = reference.embedding_bag(*args), *reference.vjp(reference.embedding_bag, grad, *args)
    assert_all_close(jax.jit(both)(table, weights), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="An accelerator fuses in its own way.")
@pytest.mark.parametrize("reduce", [sparse.segment_mean, sparse.segment_max])
def test_temporaries_do_not_follow_ids_times_width(reduce):
    ids, weights = (jax.ShapeDtypeStruct((2**20,), dtype) for dtype in (np.int32, np.float32))
    step = jax.value_and_grad(lambda t, w, i, s: reduce(t, i, s, 1000, weights=w).sum(), (0, 1))
    program = jax.jit(step).lower(jax.ShapeDtypeStruct((1000, 256), np.float32), weights, ids, ids).compile()
    assert program.memory_analysis().temp_size_in_bytes < 2**20 * 256 * 4 / 20


def test_half_precision_rounds_once():
    assert nn.embedding_bag(jnp.ones(2, jnp.bfloat16), np.zeros((1, 5000), int)).tolist() == [4992]
    grad = jax.grad(lambda x: sparse.segment_sum(x, [1] * 5000, [0] * 5000).sum())(jnp.ones(2, jnp.bfloat16))
    assert grad.tolist() == [0, 4992]


def test_padding_passes_on_no_nan():
    table, weights = jnp.array([np.nan, 2.0]), jnp.array([[3.0, np.nan]])
    value, grads = jax.value_and_grad(lambda *xs: nn.embedding_bag(xs[0], [[1, -1]], xs[1]).sum(), (0, 1))(
        table, weights
    )
    assert (value, grads[0].tolist(), grads[1].tolist()) == (6, [0, 3], [[2, 0]])


@pytest.mark.parametrize("shape", [(0, 3), (2, 0)])
@pytest.mark.parametrize("combiner", ["mean", "max"])
def test_no_ids(shape, combiner):
    assert nn.embedding_bag(TABLE, np.zeros(shape, int), combiner=combiner).tolist() == [[0] * 3] * shape[0]


def _tensorflow(values, ragged):
    tf = pytest.importorskip("tensorflow")
    return (
        tf.RaggedTensor.from_value_rowids(values, AT[:, 0], 4)
        if ragged
        else tf.SparseTensor(AT, values, [4, 3])
    )


def _dense(values):
    dense = np.zeros((4, 3), np.asarray(values).dtype)
    dense[tuple(AT.T)] = values
    return jnp.asarray(dense)


FORMS = {
    "ours": lambda values: SparseTensor(AT, values, [4, 3]),
    "in any order": lambda values: SparseTensor(AT[::-1], values[::-1], np.array([4, 3])),
    "sparse": lambda values: _tensorflow(values, False),
    "ragged": lambda values: _tensorflow(values, True),
    "padded BCOO": lambda values: BCOO.fromdense(_dense(values), nse=8),
    "batched BCOO": lambda values: BCOO.fromdense(_dense(values), n_batch=1),
}


@pytest.mark.parametrize("lookup", [nn.embedding_lookup_sparse, nn.safe_embedding_lookup_sparse])
@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_result(form, lookup):
    rows = TABLE[IDS] * WEIGHTS[:, None]
    with jax.numpy_dtype_promotion("standard"):
        found = lookup(TABLE, FORMS[form](IDS), FORMS[form](WEIGHTS))
    assert_all_close(found, [rows[:2].sum(0) / 3, [0] * 3, rows[2:].sum(0) / 7.5, [0] * 3])


def test_a_traced_sparse_tensor_may_be_padded():
    ids = SparseTensor([[1, 0], [-1, -1]], [4, 2], [2, 1])
    assert_all_close(jax.jit(nn.embedding_lookup_sparse)(TABLE, ids, None), [[0] * 3, TABLE[4]])


@pytest.mark.parametrize(
    ("ids", "weights", "words"),
    [
        (np.ones((2, 2), int), None, "sp_ids must be a SparseTensor.*embedding_bag"),
        (SparseTensor([[0]], [1], [2]), None, "at least 2-D"),
        (SparseTensor([[0, 0]], [1.5], [2, 2]), None, "sp_ids must be integers"),
        (SparseTensor([[2, 0]], [1], [2, 2]), None, r"sp_ids.indices\[0\] = \[2, 0\] does not index into"),
        (SparseTensor([[0, 0]], [6], [2, 2]), None, r"sp_ids.values\[0\] = 6 is not in \[0, 6\)"),
        (FORMS["ours"](IDS), FORMS["in any order"](WEIGHTS), "at other places"),
    ],
)
def test_malformed_ids(ids, weights, words):
    with pytest.raises(InvalidArgumentError, match=f"^embedding_lookup_sparse: .*{words}"):
        nn.embedding_lookup_sparse(TABLE, ids, weights)


@pytest.mark.slow
@pytest.mark.parametrize("combiner", ["sum", "mean", "sqrtn"])
@pytest.mark.parametrize("default_id", [None, 4])
def test_against_tensorflow(combiner, default_id):
    tf = pytest.importorskip("tensorflow")
    at, ids, weights = (
        [[0, 0, 0], [0, 0, 1], [0, 1, 0], [1, 0, 0], [1, 0, 2]],
        [1, -1, 3, 5, 1],
        np.float32([2, 1, -3, 1, 4]),
    )

    def loss(lib, table, weights):
        tensors = (lib.SparseTensor(at, x, [2, 2, 3]) for x in (ids, weights))
        safe = lib.nn.safe_embedding_lookup_sparse(table, *tensors, combiner, default_id, 1.5)
        segments = getattr(lib.sparse, f"segment_{combiner.replace('tn', 't_n')}")(table, IDS, AT[:, 0], 4)
        return safe[..., :2] ** 3, segments**2

    inputs = tf.constant(TABLE), tf.constant(weights)
    with tf.GradientTape() as tape:
        tape.watch(inputs)
        expected = loss(tf, *inputs)
    found, pull_back = jax.vjp(lambda *xs: loss(xlaops, *xs), TABLE, weights)
    assert_all_close(found, tuple(x.numpy() for x in expected), rtol=1e-5)
    gradients = tuple(tf.convert_to_tensor(x).numpy() for x in tape.gradient(expected, inputs))
    assert_all_close(pull_back(jax.tree.map(jnp.ones_like, found)), gradients, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_against_pytorch(mode):
    torch = pytest.importorskip("torch")
    ids, table = np.array([[1, 2, 0], [0, 0, 0], [5, 0, 3]]), torch.tensor(TABLE, requires_grad=True)
    expected = torch.nn.functional.embedding_bag(torch.tensor(ids), table, mode=mode, padding_idx=0)
    expected.square().sum().backward()
    found, pull_back = jax.vjp(lambda x: nn.embedding_bag(x, np.where(ids, ids, -1), combiner=mode), TABLE)
    assert_all_close((found, *pull_back(2 * found)), (expected.detach().numpy(), table.grad.numpy()))


READS = {
    "bag": lambda table, **options: nn.embedding_bag(table, [[1, 1], [4, -1]], combiner="max", **options),
    "segments": lambda table, **options: sparse.segment_mean(
        table, IDS, AT[:, 0], weights=WEIGHTS, **options
    ),
    "safe": lambda table, **options: nn.safe_embedding_lookup_sparse(
        table, FORMS["ours"](IDS), default_id=0, max_norm=1.0, **options
    ),
}


@pytest.mark.crossing(2)
@pytest.mark.parametrize(
    ("read", "wrap"),
    [
        slow_unless(wrap is jax.jit or name == "bag", read, wrap, id=f"{name}-{mode}")
        for name, read in READS.items()
        for mode, wrap in {"eager": lambda f: f, "jit": jax.jit}.items()
    ],
)
def test_gradients_of_a_variable(read, wrap):
    table, expected = Variable(TABLE), jax.grad(lambda x: (read(x) ** 3).sum())(TABLE)

    def gradient(*flags):
        loss = lambda: sum((read(table, sparse_gradient=flag) ** 3).sum() for flag in flags)  # noqa: E731
        return wrap(state.value_and_grad(loss, table))()[1]

    assert_all_close(wrap(lambda: read(table))(), read(TABLE))
    assert_all_close(gradient(False), expected)
    assert_all_close(gradient(True, True).to_dense(), 2 * expected)
    assert_all_close(gradient(True, False), 2 * expected)


def test_a_sparse_gradient_is_refused_where_it_cannot_be_had():
    table = Variable(TABLE)
    loss = jax.jit(lambda table: READS["bag"](table, sparse_gradient=True).sum())
    for call in (lambda: loss(table), jax.checkpoint(lambda: loss.__wrapped__(table))):
        with pytest.raises(UnimplementedError, match="Put the jit around"):
            state.value_and_grad(call, table)()
    with pytest.raises(InvalidArgumentError, match=r"must be one xlaops\.Variable"):
        loss(TABLE)


def test_a_table_in_parts():
    assert_all_close(nn.embedding_bag([TABLE[:2], Variable(TABLE[2:])], [[1, 5, -1]]), [TABLE[1] + TABLE[5]])


def test_a_row_sharded_table_is_not_gathered():
    mesh = jax.make_mesh((4,), ("x",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu")[:4])
    table = jax.device_put(np.ones((4000, 8), np.float32), jax.NamedSharding(mesh, jax.P("x")))
    step = jax.jit(jax.value_and_grad(lambda table, ids: nn.embedding_bag(table, ids).sum()))
    assert "f32[4000,8]" not in step.lower(table, np.ones((4, 3), np.int32)).compile().as_text()


def test_one_bag_of_scalars_is_a_scalar():
    table, ids = np.float32([1, 2, 4]), np.int32([2, 0, 2])
    assert [ops.embedding_bag(table, ids).tolist() for ops in (nn, reference)] == [9, 9]
