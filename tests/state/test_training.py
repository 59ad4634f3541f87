"""Gradients against Variables, sparse ones included, and trees of them."""

import importlib.util
import pathlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import xlaops
from tests.support import eager_and_jit
from xlaops import IndexedSlices, Variable, state
from xlaops.errors import InvalidArgumentError


def test_read_and_assign_trees():
    model = {"w": Variable([1.0, 2.0]), "rest": (Variable(3), Variable(["a"]), 0.5)}
    saved = state.read(model)
    state.assign(model, {"w": [7, 8], "rest": (9, ["b"], None)})
    assert (model["w"].numpy().tolist(), int(model["rest"][0]), model["rest"][1][0]) == ([7, 8], 9, b"b")
    jax.jit(state.assign)(model["w"], saved["w"])
    assert (model["w"].numpy().tolist(), saved["rest"][2]) == ([1, 2], 0.5)


@pytest.mark.parametrize(
    ("values", "words"),
    [({"a": 5.0, "b": [1.0, 1.0]}, r"values\['b'\] must have the shape"), ({"a": 5.0}, "structure of tree")],
)
def test_a_refused_tree_assignment_writes_nothing(values, words):
    model = {"a": Variable(1.0), "b": Variable(2.0)}
    with pytest.raises(InvalidArgumentError, match=words):
        state.assign(model, values)
    assert (float(model["a"]), float(model["b"])) == (1, 2)


def test_swapped_arguments_are_not_a_silent_no_op():
    with pytest.raises(InvalidArgumentError, match="holds no Variable"):
        state.assign({"a": jnp.ones(())}, {"a": Variable(2.0)})


@eager_and_jit
def test_gradients_with_aux_writes_and_frozen_variables(wrap):
    w, frozen, unused, calls = Variable([1.0, 2.0]), Variable(3.0, False), Variable(1.0), Variable(0)

    def loss(x):
        calls.assign_add(1)
        return (w * w * frozen).sum() * x + w.sparse_read([1, 1]).sum(), x

    step = wrap(state.value_and_grad(loss, [w, frozen, unused, calls, w], has_aux=True))
    for expected in ([12, 26], [24, 50]):
        (_, aux), gradients = step(2.0)
        assert [g.tolist() for g in gradients] == [expected, 0, 0, 0, expected]
        w.assign_add(w)
    assert (float(aux), int(calls)) == (2, 2)


@pytest.mark.parametrize("route", ["closure", "argument", "scan"])
def test_the_gradient_reaches_into_functions_that_were_traced_before(route):
    w, other = Variable(3.0), Variable(1.0)
    square = jax.jit(lambda v=w: v * v)

    def body(total, _):
        return total + w * w, None

    loss = {
        "closure": square,
        "argument": lambda: square(w),
        "scan": lambda: lax.scan(body, 0.0, length=1)[0],
    }
    assert float(loss[route]()) == 9
    assert float(state.value_and_grad(loss[route], other)()[1]) == 0
    for value in (3, 5):
        w.assign(value)
        assert [float(x) for x in state.value_and_grad(loss[route], w)()] == [value**2, 2 * value]
    assert float(loss[route]()) == 25


def test_an_eager_loss_is_not_traced():
    """It may branch on a value, and an id that it computes is checked."""
    table = Variable([1.0, 2.0, 3.0])

    def loss(shift):
        ids = table.value().argmax() + shift if table[0] > 0 else 0
        return xlaops.nn.embedding_lookup(table, ids, sparse_gradient=True)

    assert state.value_and_grad(loss, table)(0)[1].tolist() == [0, 0, 1]
    with pytest.raises(InvalidArgumentError, match="3 is not in"):
        state.value_and_grad(loss, table)(1)


def test_a_sparse_read_that_no_gradient_reaches_gives_no_rows():
    table = Variable(np.ones((3, 2), np.float32))

    def loss():
        return lax.stop_gradient(xlaops.nn.embedding_lookup(table, [1], sparse_gradient=True)).sum()

    assert state.value_and_grad(loss, table)()[1].values.shape == (0, 2)


def test_second_derivative():
    w = Variable(2.0)
    slope = state.value_and_grad(lambda: w**3, w)
    assert [float(x) for x in state.value_and_grad(lambda: slope()[1], w)()] == [12, 12]


def test_eager_steps_do_not_retrace():
    w, traces = Variable(2.0), []
    double = jax.jit(lambda x: traces.append(x) or 2 * x)
    step = state.value_and_grad(lambda: double(w.value()), w)
    assert [float(step()[1]) for _ in range(3)] == [2, 2, 2]
    assert len(traces) == 1


def test_only_variables_can_be_differentiated_against():
    with pytest.raises(InvalidArgumentError, match=r"use jax\.value_and_grad"):
        state.value_and_grad(lambda: 0.0, [jnp.ones(1)])
    with pytest.raises(InvalidArgumentError, match="trainable Variable 'n'"):
        state.value_and_grad(lambda: 0.0, Variable(1, True, name="n"))()


def test_a_sparse_step_equals_the_dense_one_and_never_holds_a_table():
    start = np.random.default_rng(0).normal(size=(50_000, 4)).astype(np.float32)
    table, scale, ids = Variable(start), Variable(2.0), np.array([[3, 9], [3, 0]])

    @jax.jit
    def step(ids):
        rows = state.Lookup(table, ids)
        _, (sparse, dense) = state.value_and_grad(lambda: jnp.sum(jnp.square(rows)) * scale, (rows, scale))()
        table.scatter_sub(0.125 * sparse)
        return dense

    assert step.lower(ids).compile().memory_analysis().temp_size_in_bytes < 10_000
    np.testing.assert_allclose(step(ids), (start[ids] ** 2).sum(), rtol=1e-6)
    start[[0, 9]] *= 0.5
    start[3] = 0
    np.testing.assert_array_equal(table, start)


@eager_and_jit
def test_merging_duplicates(wrap):
    slices = IndexedSlices(np.arange(12.0).reshape(2, 3, 2), [[4, 1, 4], [9, -1, 1]], (5, 2))
    merged = wrap(IndexedSlices.merge_duplicates)(slices)
    assert merged.indices.tolist() == [1, 4, -1, -1, -1, -1]
    assert merged.values.tolist() == [[12, 14], [4, 6]] + [[0, 0]] * 4
    assert (
        merged.to_dense().tolist() == slices.to_dense().tolist() == [[0, 0], [12, 14], [0, 0], [0, 0], [4, 6]]
    )


def test_merging_sums_half_precision_in_float32_and_takes_no_rows():
    many = IndexedSlices(np.ones(1024, jnp.bfloat16), np.zeros(1024, np.int8)).merge_duplicates()
    assert (float(many.values[0]), many.dtype) == (1024, jnp.bfloat16)
    assert IndexedSlices(np.zeros((0, 3)), []).merge_duplicates().values.shape == (0, 3)


def test_slices_arithmetic():
    a, b = IndexedSlices([1.0, 2.0], [0, 2], [3]), IndexedSlices(4.0, [2], [3])
    assert (-(a / 2 + np.float32(2) * b)).to_dense().tolist() == [-0.5, 0, -9]


@pytest.mark.parametrize(
    ("misuse", "words"),
    [
        (lambda: IndexedSlices([1.0, 2.0], [0]), "values must have the shape"),
        (lambda: IndexedSlices([[1.0]], [0], [3, 2]), r"for dense_shape \[3,2\]"),
        (lambda: IndexedSlices([1.0], [0.5]), "must be integers"),
        (lambda: IndexedSlices([1.0], [0]).to_dense(), "Pass dense_shape"),
        (lambda: IndexedSlices([1.0], [0]) * [1, 2], "only by a number"),
        (lambda: IndexedSlices([1.0], [0]) + 1, "only to IndexedSlices"),
    ],
)
def test_bad_slices(misuse, words):
    with pytest.raises(InvalidArgumentError, match=words):
        misuse()


def test_orbax_refuses_variables_but_takes_their_values(tmp_path):
    ocp = pytest.importorskip("orbax.checkpoint")
    model = {"w": Variable([1.0, 2.0])}
    with ocp.StandardCheckpointer() as checkpointer:
        with pytest.raises(ValueError, match=r"xlaops\.state\.read"):
            checkpointer.save(tmp_path / "direct", model)
        checkpointer.save(tmp_path / "values", state.read(model))
        checkpointer.wait_until_finished()
        model["w"].assign([0, 0])
        state.assign(model, checkpointer.restore(tmp_path / "values", state.read(model)))
    assert model["w"].numpy().tolist() == [1, 2]


def test_the_embedding_example_learns_and_resumes(tmp_path):
    pytest.importorskip("equinox")
    pytest.importorskip("orbax.checkpoint")
    path = pathlib.Path(__file__).parents[2] / "examples" / "embedding_model.py"
    spec = importlib.util.spec_from_file_location("embedding_model", path)
    example = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(example)
    with jax.numpy_dtype_promotion("standard"):  # Which Optax needs.
        report = example.main(["--steps", "120", "--items", "200", "--checkpoint", str(tmp_path / "saved")])
    assert report.last_loss < report.first_loss / 2
    assert report.resumed_exactly and report.last_loss < 1.01 * report.dense_loss


def deleted():
    x = jnp.ones(2)
    x.delete()
    return x


def leaked():
    tracers = []
    jax.jit(tracers.append)(jnp.ones(2))
    return tracers[0]


def failed():
    def refuse(x):
        if x.any():
            raise ValueError("refused")
        return x

    mesh = jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu")[:2])
    f = jax.shard_map(
        lambda x: jax.pure_callback(refuse, x, x),
        mesh=mesh,
        in_specs=jax.P("x"),
        out_specs=jax.P("x"),
        check_vma=False,
    )
    result = jax.jit(f)(jnp.ones(2))
    jax.jit(f)(jnp.zeros(4)).block_until_ready()  # JAX would otherwise repeat the error at exit.
    return result


@pytest.mark.parametrize(("make", "words"), [(deleted, "deleted"), (leaked, "has ended"), (failed, "failed")])
def test_assign_writes_nothing_if_a_value_is_unusable(make, words):
    v, w = xlaops.Variable([1.0, 2.0]), xlaops.Variable([3.0, 4.0])
    with pytest.raises(xlaops.errors.OpError, match=words):
        state.assign([v, w], [np.zeros(2), make()])
    assert (v.numpy().tolist(), w.numpy().tolist()) == ([1, 2], [3, 4])
