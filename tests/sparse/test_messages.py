"""`propagate` gives what its message gives on all the edges, and padding counts nowhere."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify

import xlaops
from tests.rows.functions import APART, MIXING, centred_gradient, doubled_gradient, draw, unproved_map
from tests.support import SEEDS, assert_all_close, put, slow_unless
from xlaops._choice.forcing import prefer
from xlaops.sparse import Edges

HOWS = ("sum", "mean", "sqrt_n", "min", "max")
in_chunks = functools.partial(prefer, {"messages": "chunks"})


def loops(count):
    return Edges(np.arange(count), np.arange(count), count, count)


def methods_of(function, *args):
    return [row for row in xlaops.methods.explain(function, *args) if row.choice == "messages"]


def with_gradients(function, *args):
    value, pull = jax.vjp(function, *args)
    return value, pull(
        jnp.cos(jnp.arange(value.size, dtype=np.float32)).reshape(value.shape).astype(value.dtype)
    )


def assert_trees_close(got, want, tolerance=1e-4):
    jax.tree.map(lambda a, b: assert_all_close(a, b, rtol=tolerance, atol=tolerance), got, want)


@pytest.mark.parametrize(("how", "dtype"), [("max", "float32"), ("min", "float32"), ("sum", "complex64")])
@pytest.mark.parametrize(
    ("edges", "width", "want"),
    [
        (lambda: Edges([0, -1, -1], [0, -1, -1], 1, 1), 1, 1),
        (lambda: Edges([0], [0], 1, 1, max_edges=8), 1, 1),
        (lambda: loops(5001), 64, 320_064),
    ],
    ids=["padding", "max_edges", "a short last chunk"],
)
def test_each_edge_counts_once_in_the_gradient_of_a_weight(edges, width, want, how, dtype):
    edges = edges()

    def total(w):
        return (
            edges.propagate(lambda x, *_: w * x, jnp.ones((edges.num_senders, width), dtype), how=how)
            .sum()
            .real
        )

    assert jax.jit(jax.grad(total))(jnp.ones((), dtype)) == want


@pytest.mark.parametrize("method", ["chunks", "plain"])
@pytest.mark.parametrize("how", ["sum", "max"])
def test_an_infinite_derivative_beside_padding_stays_infinite(how, method):
    def total(w, edges):
        return edges.propagate(lambda x, *_: jnp.sqrt(x - w), jnp.ones(1), how=how).sum()

    with prefer({"messages": method}):
        assert jax.jit(jax.grad(total))(1.0, Edges([0, -1], [0, -1], 1, 1)) == -np.inf


@pytest.mark.crossing(3)
@pytest.mark.parametrize("method", ["chunks", "large_chunks", "plain"])
@pytest.mark.parametrize("determinism", [False, True])
@pytest.mark.parametrize("traced", [False, True])
def test_nan_in_the_padding_reaches_no_node(traced, determinism, method):
    ids = np.int32([[0, -1, 1, 1, 0] * 9000, [1, 0, 1, -1, 0] * 9000])
    bonds = np.where((ids >= 0).all(0), 1, np.nan).astype(np.float32)

    def layer(traced_ids, x):
        edges = Edges(*(traced_ids if traced else ids), 2, 2)
        return edges.propagate(lambda there, here, bond: there * here * bond, x, x, bonds)

    with prefer({"messages": method}), xlaops.config.op_determinism(determinism):
        value, slopes = jax.jit(lambda *x: (layer(*x), jax.grad(lambda y: layer(x[0], y).sum())(x[1])))(
            ids, jnp.float32([1, 2])
        )
    assert value.tolist() == [9000, 54_000] and slopes.tolist() == [36_000, 45_000]


def _reduced(rows, receivers, how):
    """Reduces by NumPy's masks and JAX's own reductions, in float32 or wider."""
    mask = (receivers == np.arange(5)[:, None])[..., None]
    wide, counts = (
        rows.astype(jnp.promote_types(rows.dtype, np.float32))[None],
        mask.sum(1).astype(np.float64 if rows.dtype == np.float64 else np.float32),
    )
    if how in ("min", "max"):
        limit = float(jnp.finfo(rows.dtype).max) * (1 if how == "min" else -1)
        return getattr(jnp, how)(jnp.where(mask, wide, limit), 1).astype(rows.dtype)
    divisor = np.maximum(counts, 1) ** {"sum": 0, "mean": 1, "sqrt_n": 0.5}[how]
    return (jnp.where(mask, wide, 0).sum(1) / divisor).astype(rows.dtype)


@pytest.mark.crossing(6, 10)
@pytest.mark.parametrize("seed", SEEDS)
def test_the_value_and_every_gradient_are_those_of_the_real_edges(seed):
    rng, how = np.random.default_rng(seed), HOWS[seed % 5]
    dtypes = ["float32", "bfloat16", "float64", "float16"] + ["complex64"] * (how not in ("min", "max"))
    dtype, count = dtypes[(seed // 5 + seed) % len(dtypes)], int(rng.choice([1, 2, 7, 12, 23]))
    senders, receivers = rng.integers(-1, 5, (2, count))
    real, kind = (
        np.flatnonzero((senders >= 0) & (receivers >= 0)),
        rng.choice(["known", "max_edges", "traced"]),
    )
    length = count + 4 * (kind == "max_edges")

    def message(w, scale, there, here, bond):  # Singular at zeros.
        return (there @ w + bond * here) * scale / jnp.sqrt((here * here).sum(1, keepdims=True))

    def ours(ids, x, y, bonds, w, scale):
        edges = Edges(*ids, 5, 5) if kind == "traced" else Edges(senders, receivers, 5, 5, max_edges=length)
        return edges.propagate(functools.partial(message, w, scale), x, y, bonds, how)

    def plain(x, y, bonds, w, scale):
        rows = message(w, scale, x[senders[real]], y[receivers[real]], bonds[real])
        return _reduced(rows, receivers[real], how) if len(real) else _reduced(x[:1] * 0, np.array([-1]), how)

    with jax.enable_x64(dtype == "float64"), jax.numpy_dtype_promotion("standard"):
        shapes = (5, 3), (5, 3), (length, 3), (3, 3), ()
        args = [rng.uniform(0.5, 1, shape) + (0.3j if dtype == "complex64" else 0) for shape in shapes]
        args[2][np.setdiff1d(np.arange(length), real)] = np.nan
        args = [jnp.asarray(x, dtype) for x in args]
        with prefer({"messages": "chunks" if seed % 3 else "plain"}):
            got = jax.jit(lambda ids, *args: with_gradients(functools.partial(ours, ids), *args))(
                (senders, receivers), *args
            )
        want = jax.jit(functools.partial(with_gradients, plain))(*args)
        for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
            assert a.dtype == b.dtype
            assert_trees_close(a, b, 16 * float(jnp.finfo(dtype).eps))


def compare_with_the_formula(function, rng, how="sum"):
    """Returns the methods that the value and its gradients got."""
    edges = Edges(*rng.integers(-1, 6, (2, 13)), 6, 6)
    args = (
        rng.standard_normal((6, 4), np.float32),
        *(rng.standard_normal((n, 4), np.float32) for n in (13, 4)),
    )

    def ours(x, bonds, w):
        return edges.propagate(lambda a, _, b: function(a + b, w), x, None, bonds, how)

    def formula(x, bonds, w):
        return edges.reduce(function(edges.at_senders(x) + bonds, w), how)

    with in_chunks():
        got, want = jax.jit(lambda *args: [with_gradients(f, *args) for f in (ours, formula)])(*args)
        assert_trees_close(got, want, 1e-3)
        return methods_of(functools.partial(with_gradients, ours), *args)


@pytest.mark.crossing(4)
@pytest.mark.parametrize("name", APART)
def test_a_message_that_keeps_edges_apart_runs_in_chunks(name):
    assert {row.method for row in compare_with_the_formula(APART[name], np.random.default_rng(0))} == {
        "chunks"
    }


@pytest.mark.crossing(4)
@pytest.mark.parametrize("name", MIXING)
def test_one_that_mixes_them_gets_them_all_and_explain_says_why(name):
    rows = compare_with_the_formula(MIXING[name], np.random.default_rng(0))
    assert rows and all(
        row.method == "plain" and "gets all the edges, since it" in row.reason for row in rows
    )


@pytest.mark.slow
@pytest.mark.parametrize("seed", SEEDS)
def test_generated_messages(seed):
    rng = np.random.default_rng(seed)
    function, _ = draw(rng, mixing=seed % 3 == 0)
    rows = compare_with_the_formula(function, rng, ("sum", "mean")[seed % 2])
    assert {row.method for row in rows} == {"plain" if seed % 3 == 0 else "chunks"}


@pytest.mark.parametrize(
    "step",
    [
        lambda x: x / len(x),
        lambda x: x * jnp.arange(len(x), dtype=x.dtype)[:, None],
        lambda x: x * jax.vmap(jax.random.uniform)(jax.random.split(jax.random.key(0), len(x)))[:, None],
        lambda x: jax.lax.scan(lambda total, row: (total + row,) * 2, x[0], x)[1],
        lambda x: jax.lax.reduce_window(x, 0.0, jax.lax.add, (3, 1), (1, 1), "SAME"),
        lambda x: jnp.arange(2018.0)[(7 * x).astype(int)],
    ],
    ids=["length", "position", "keys", "scan", "pool", "table"],
)
def test_a_chunk_does_not_pass_for_the_whole(step):
    x = np.random.default_rng(0).random((5000, 64), np.float32)
    got, want = jax.jit(lambda edges, x: (edges.propagate(lambda x, *_: step(x), x), step(x)))(loops(5000), x)
    assert_all_close(got, want, rtol=1e-5)


def test_a_loop_over_the_edges_stores_no_gradient_of_a_matrix_for_each():
    def total(w):
        return loops(9).propagate(lambda x, *_: jax.lax.map(lambda row: row @ w, x), jnp.ones((9, 16))).sum()

    assert {row.shapes for row in methods_of(jax.grad(total), jnp.eye(16))} == {
        "9 edges of up to 16 elements"
    }


def test_on_a_mesh_a_loop_that_keeps_arrays_small_stays_a_loop():
    def total(x):
        return loops(9).propagate(lambda x, *_: jax.lax.map(lambda row: jnp.outer(row, row).max(0), x), x)

    mesh = jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Auto,), devices=jax.devices()[:2])
    assert "scan" in methods_of(total, put(mesh, jnp.ones((9, 16)), jax.P()))[0].reason
    assert "scan" not in methods_of(total, jnp.ones((9, 16)))[0].reason


def test_a_custom_derivative_is_proved_apart_from_its_function():
    rows = compare_with_the_formula(lambda x, w: centred_gradient(x @ w), np.random.default_rng(0))
    assert [row.method for row in rows] == ["chunks", "plain"] and "a derivative of" in rows[1].reason


def test_a_custom_vjp_may_close_over_a_traced_number():
    def total(x, factor):
        scaled = jax.custom_vjp(lambda x: x)
        scaled.defvjp(lambda x: (x, None), lambda _, grad: (factor * grad,))
        return loops(3).propagate(lambda x, *_: doubled_gradient(scaled(x)), x).sum()

    assert jax.jit(jax.grad(total))(jnp.ones(3), 5.0).tolist() == [10] * 3


def test_a_message_may_close_over_an_array_with_a_row_for_each_edge():
    edges = Edges([0, -1, 1, 1, 0], [1, 0, 1, 0, -1], 2, 2)
    with in_chunks():
        value, (slope,) = jax.jit(
            lambda w: with_gradients(lambda w: edges.propagate(lambda x, *_: w / x, jnp.array([1.0, 2.0])), w)
        )(jnp.arange(1.0, 6.0))
    assert_trees_close(
        (value, slope), (np.float32([2, 2.5]), np.cos(1) * np.float32([1, 0, 0.5, 0, 0]) + np.eye(5)[3] / 2)
    )


@pytest.mark.parametrize("senders", [[1, -1, 2], slow_unless(False, [-1, -1, -1])])
def test_singular_padding_reaches_no_gradient_of_a_message_that_is_not_proved(senders):
    def total(each, x, w):
        edges = Edges(senders, [0, 0, 0], 3, 1)
        return edges.propagate(lambda x, *_: each(lambda row: w / jnp.linalg.norm(row), x), x).sum()

    x, ways = jnp.arange(6.0).reshape(3, 2), (unproved_map, lambda f, x: jax.vmap(f)(x))
    got, want = (jax.jit(jax.grad(functools.partial(total, each), (0, 1)))(x, 2.0) for each in ways)
    assert np.isfinite(got[1]) and methods_of(functools.partial(total, ways[0]), x, 2.0)[0].reason.count(
        "rev"
    )
    assert_trees_close(got, want)


@pytest.mark.parametrize("axes", [(0, None, None), (None, 0, None), (None, 1, 0)], ids=str)
def test_gradients_through_two_vmaps_that_share_some_arguments(axes):
    def ours(w, x, ids):
        return Edges(ids, jnp.abs(ids), 3, 3).propagate(lambda x, *_: jnp.sin(w * x), x)

    def plain(w, x, ids):
        return jnp.zeros(3).at[ids].add(jnp.where(ids >= 0, jnp.sin(w * x[ids]), 0))

    def slopes(layer):
        inner = jax.vmap(layer, axes)
        return jax.grad(lambda *args: (jax.vmap(inner, (None, 0, None))(*args, ids) ** 2).sum(), (0, 1))(w, x)

    rng = np.random.default_rng(0)
    w, x = (
        jnp.float32([0.5, 2] if axes[0] == 0 else 0.5),
        rng.random((4, 3, 3)[: 2 + (axes[1] is not None)], "f"),
    )
    ids = jnp.int32([[0, 2, -1, 2], [1, 1, 0, -1], [-1] * 4])[slice(None) if axes[2] == 0 else 0]
    assert_all_close(slopes(ours), slopes(plain), rtol=1e-5)


def test_a_linear_message_can_be_transposed():
    edges, x = Edges([0, 1, -1], [1, 1, 0], 2, 2), jnp.array([3.0, 4.0])
    (found,) = jax.linear_transpose(lambda x: edges.propagate(lambda x, *_: 2 * x, x), x)(x)
    assert found.tolist() == [8, 8]


def test_an_effect_happens_once_and_sees_every_edge():
    seen = []

    def message(x, *_):
        jax.debug.callback(lambda x: seen.append(len(x)), x)
        return 1 / x

    def total(x):
        return Edges([0, 1, -1], [1, 1, 0], 2, 2).propagate(message, x).sum()

    assert jax.jit(jax.grad(total))(jnp.array([1.0, 2.0])).tolist() == [-1, -0.25]
    assert seen == [3]


@pytest.mark.parametrize("kind", ["Auto", "Explicit", "Manual"])
@pytest.mark.parametrize(
    "each",
    [lambda f, x: f(x), slow_unless(False, jax.lax.map), slow_unless(False, unproved_map)],
    ids=["proved", "a loop", "whole"],
)
def test_padding_counts_nowhere_in_a_batch_of_graphs_on_a_mesh(each, kind):
    axis = jax.sharding.AxisType.Explicit if kind == "Explicit" else jax.sharding.AxisType.Auto
    mesh = jax.make_mesh((2,), ("x",), (axis,), devices=jax.devices()[:2])

    def one(w, ids, x):
        edges = Edges(ids, ids, 2, 2)
        return edges.propagate(lambda x, *_: each(lambda x: jnp.sqrt(x - w), x), x, how="max")[0]

    mapped = jax.vmap(one, (None, 0, 0))
    if kind == "Manual":
        mapped = jax.shard_map(
            mapped, mesh=mesh, in_specs=(jax.P(), jax.P("x"), jax.P("x")), out_specs=jax.P("x")
        )
    slope = jax.jit(jax.grad(lambda *args: mapped(*args).sum()))
    ids, x = put(mesh, (np.int32([[0, -1, -1], [-1, 0, -1]]), np.float32([[2, 0], [5, 0]])), jax.P("x"))
    with jax.set_mesh(mesh):
        assert slope(put(mesh, np.float32(1), jax.P()), ids, x) == -0.75
        assert slope(2.0, ids, x) == -np.inf


@pytest.mark.crossing(4)
@pytest.mark.parametrize("split", ["ids", "edges", "columns", "edges and ids"])
@pytest.mark.parametrize(
    "step",
    [
        lambda w, x: jax.nn.relu(w[0] / x),
        jax.jit(lambda w, x: w[0] / x),
        lambda w, x: jax.lax.fori_loop(0, 2, lambda _, y: y + w[0] / x, x),
        lambda w, x: jax.lax.fori_loop(0, 512, lambda _, y: y + w[0] / x / 512, x),
    ],
    ids=["relu", "jit", "loop", "long loop"],
)
def test_ids_and_edge_data_may_be_split_over_an_explicit_mesh(step, split):
    mesh = jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Explicit,), devices=jax.devices()[:2])
    ids, w = np.int32([1, -1, 0, 1]), np.ones((2, 2), np.float32)
    x = np.float32([[1, 2], [0, 0], [3, 4], [5, 6]])

    def total(w, x, ids):
        return Edges(ids, ids, 2, 2).propagate(lambda _, __, x: step(w, x), None, None, x).sum()

    spec = jax.P("x") if "edges" in split else jax.P(None, "x") if split == "columns" else jax.P()
    got = jax.jit(jax.value_and_grad(total, (0, 1)))(
        w, put(mesh, x, spec), put(mesh, ids, jax.P("x") if "ids" in split else jax.P())
    )
    assert_trees_close(got, jax.value_and_grad(lambda w, x: step(w, x[ids >= 0]).sum(), (0, 1))(w, x))


@pytest.mark.parametrize(
    "step",
    [
        lambda w, x: jax.lax.fori_loop(0, 2, lambda _, y: y + w[0] / x, x),
        lambda w, x: jax.lax.cond(True, lambda: w[0] / x, lambda: x),
    ],
    ids=["loop", "cond"],
)
def test_a_weight_alone_may_be_split_over_an_explicit_mesh(step):
    mesh = jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Explicit,), devices=jax.devices()[:2])
    ids, w, x = np.int32([1, -1, 0]), np.ones((2, 2), np.float32), np.float32([[1, 2], [3, 4]])

    def total(w, x, ids):
        return Edges(ids, ids, 2, 2).propagate(lambda x, *_: step(w, x), x).sum()

    got = jax.jit(jax.value_and_grad(total, (0, 1)))(put(mesh, w, jax.P(None, "x")), x, ids)
    assert_trees_close(got, jax.value_and_grad(lambda w, x: step(w, x).sum(), (0, 1))(w, x))


def test_a_message_that_reads_a_variable_runs_in_chunks():
    scale = xlaops.Variable(np.float32([1, 2, 3, 4]))
    rows = compare_with_the_formula(lambda x, w: x @ w * scale.value(), np.random.default_rng(0))
    assert {row.method for row in rows} == {"chunks"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("wrap", "want"), [(lambda f: f, 3), (jax.jit, 3), (jax.grad, 6)], ids=["eager", "jit", "grad"]
)
def test_no_tracer_leaks(wrap, want):
    def total(w):
        return loops(3).propagate(lambda x, *_: jax.nn.relu(w * x), w * jnp.ones(3)).sum()

    with jax.checking_leaks():
        assert wrap(total)(1.0) == want


@pytest.mark.parametrize(
    "wrap", [lambda f: f, jax.grad, lambda f: jax.grad(jax.jit(f))], ids=["value", "gradient", "through jit"]
)
def test_checkify_sees_the_real_edges_and_not_the_padding(wrap):
    def total(x, ids):
        return Edges(ids, ids, 2, 2).propagate(lambda x, *_: x * jnp.log(x), x).sum()

    checked = jax.jit(checkify.checkify(wrap(total), checkify.all_checks))
    assert "nan generated by primitive: log" in checked(jnp.array([-1.0, 2.0]), jnp.array([0, -1]))[0].get()
    for ids in ([1, -1], [-1, -1]):
        assert checked(jnp.array([-1.0, 2.0]), jnp.array(ids))[0].get() is None
