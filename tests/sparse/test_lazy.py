"""`sparse.lazy` equals Optax on the touched rows, and leaves the others as they are."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import xlaops
from tests.support import assert_all_close, put, slow_unless
from xlaops import IndexedSlices, sparse
from xlaops._compat.versions import OLD_CPU_COMPILER
from xlaops.errors import InvalidArgumentError

RNG = np.random.default_rng(0)
PARAMS = {
    name: jnp.asarray(RNG.standard_normal(shape), np.float32)
    for name, shape in {"table": (12, 4), "twin": (12, 4), "bias": (12,), "dense": (12, 4)}.items()
}
TRANSFORMATIONS = {
    "momentum": optax.sgd(0.1, momentum=0.9),
    "adagrad": optax.adagrad(0.1),
    "adam": optax.adam(0.1),
    "adamw": optax.adamw(optax.cosine_decay_schedule(0.1, 5), weight_decay=0.1),
    "lion": optax.lion(0.1),
    "clipped": optax.chain(optax.clip_by_global_norm(1.0), optax.adam(0.1), optax.clip_by_global_norm(0.2)),
    "injected": optax.inject_hyperparams(optax.rmsprop)(0.1),
    "finite": optax.apply_if_finite(optax.adam(0.1), 2),
    "multi": optax.multi_transform(
        {"a": optax.adagrad(0.1), "b": optax.adamw(0.1), "c": optax.set_to_zero()},
        {"table": "a", "twin": "b", "bias": "c", "dense": "b"},
    ),
}
IDS = {"table": [7, 2, -1, 7, 9, -1], "twin": [0, 0, 11], "bias": [5, -1]}


def gradients_at(step):
    rng = np.random.default_rng(step)
    shapes = {name: (len(ids), *PARAMS[name].shape[1:]) for name, ids in IDS.items()}
    rows = {name: IndexedSlices(rng.standard_normal(shapes[name], np.float32), IDS[name]) for name in IDS}
    return rows | {"dense": jnp.asarray(rng.standard_normal((12, 4), np.float32))}


def summed(rows, touched):
    values, ids = np.asarray(rows.values), np.asarray(rows.indices)
    return jnp.stack([values[ids == row].sum(0) for row in touched])


@pytest.fixture(autouse=True)
def _standard_promotion():
    with jax.numpy_dtype_promotion("standard"):  # Optax needs it.
        yield


@pytest.mark.crossing(4)
@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_it_is_optax_on_tables_of_only_the_touched_rows(name):
    transformation = TRANSFORMATIONS[name]
    touched = {key: np.array(sorted({*ids} - {-1})) for key, ids in IDS.items()}
    want = {key: x[touched[key]] if key in touched else x for key, x in PARAMS.items()}
    optimiser, theirs = sparse.lazy(transformation), transformation.init(want)
    params, state = PARAMS, optimiser.init(PARAMS)
    assert jax.tree.structure(state) == jax.tree.structure(theirs)
    for step in range(3):
        gradients = gradients_at(step)
        params, state = optimiser.step(params, gradients, state)
        gradients |= {key: summed(gradients[key], rows) for key, rows in touched.items()}
        changes, theirs = jax.jit(transformation.update)(gradients, theirs, want)
        want = optax.apply_updates(want, changes)
    for key, x in PARAMS.items():
        assert_all_close(params[key], x.at[touched.get(key, ...)].set(want[key]), rtol=1e-5, atol=1e-6)
        if key in touched:
            assert (np.delete(params[key], touched[key], 0) == np.delete(x, touched[key], 0)).all()


def test_the_state_of_a_row_waits_until_it_is_touched_again():
    optimiser, table = sparse.lazy(optax.sgd(1.0, momentum=0.5)), jnp.zeros(3)
    state = optimiser.init(table)
    for row in (0, 1, 1, 0):
        table, state = optimiser.step(table, IndexedSlices([1.0], [row]), state)
    assert table.tolist() == [-2.5, -2.5, 0] and state[0].trace.tolist() == [1.5, 1.5, 0]


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_small_steps_add_up_in_half_precision(dtype):
    optimiser, table = sparse.lazy(optax.sgd(1e-4)), jnp.ones((3, 512), dtype)
    rows = IndexedSlices(jnp.ones((1, 512), dtype), [1])
    step = lambda _, pair: optimiser.step(pair[0], rows, pair[1])  # noqa: E731
    table, _ = jax.lax.fori_loop(0, 1000, step, (table, optimiser.init(table)))
    assert table.dtype == dtype and (table[::2] == 1).all()
    assert_all_close(table[1].astype(np.float32).mean(), 0.9, atol=3e-3)


def test_half_precision_has_float32_state():
    optimiser, params = sparse.lazy(optax.adam(0.1)), {k: x.astype(jnp.bfloat16) for k, x in PARAMS.items()}
    moved, state = optimiser.step(params, gradients_at(0), optimiser.init(params))
    assert {x.dtype.name for x in state["state"][0].mu.values()} == {"float32"}
    assert {x.dtype.name for x in moved.values()} == {"bfloat16"}


@pytest.mark.parametrize("norm", ["logged", "in the loss"])
def test_a_half_table_learns_whether_its_gradient_is_sparse_or_dense(norm):
    optimiser, table = sparse.lazy(optax.sgd(1e-3)), jnp.ones((2, 512), jnp.bfloat16)

    def loss(table):
        size = jnp.linalg.norm(table.astype(np.float32))
        return table[np.array([1])].astype(np.float32).sum() + (0 * size if norm != "logged" else 0), size

    def step(_, pair):
        gradient = sparse.value_and_grad(loss, has_aux=True)(pair[0])[1]
        assert isinstance(gradient, IndexedSlices) == (norm == "logged")
        return optimiser.step(pair[0], gradient, pair[1])

    table, _ = jax.lax.fori_loop(0, 200, step, (table, optimiser.init(table)))
    assert (table[0] == 1).all()
    assert_all_close(table[1].astype(np.float32).mean(), 0.8, atol=5e-3)


@pytest.mark.parametrize("gradient", [IndexedSlices(jnp.ones(1), [1]), jnp.ones(3)], ids=["sparse", "dense"])
def test_rounding_has_the_derivative_of_a_cast(gradient):
    optimiser, table = sparse.lazy(optax.sgd(1e-3)), jnp.ones(3, jnp.bfloat16)
    slope = jax.grad(lambda x: optimiser.step(x, gradient, optimiser.init(x))[0].sum())
    assert jax.jit(slope)(table).tolist() == [1, 1, 1]


def test_extra_arguments_reach_the_transformation():
    def update(gradients, state, params, *, rate):
        return jax.tree.map(lambda x: -rate * x, gradients), state

    optimiser = sparse.lazy(optax.GradientTransformationExtraArgs(lambda _: (), update))
    assert optimiser.step(jnp.zeros(2), IndexedSlices([1.0], [1]), (), rate=3.0)[0].tolist() == [0, -3]


def test_adafactor_may_train_the_dense_leaves():
    labels = {key: "rows" if key in IDS else "dense" for key in PARAMS}
    optimiser = sparse.lazy(
        optax.multi_transform({"rows": optax.sgd(1.0), "dense": optax.adafactor(0.1)}, labels)
    )
    assert (
        optimiser.step(PARAMS, gradients_at(0), optimiser.init(PARAMS))[0]["dense"] != PARAMS["dense"]
    ).all()


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"table": IndexedSlices(np.ones((1, 3), np.float32), [0])}, r"rows of params\['table'\]"),
        ({"table": IndexedSlices(np.ones((1, 4), np.float32), [0], (13, 4))}, r"rows of params\['table'\]"),
        ({"table": IndexedSlices(np.ones((1, 4), np.float32), [12])}, r"gradients\['table'\]\.indices"),
        ({"dense": jnp.ones(4)}, r"gradients\['dense'\].*\[12,4\]"),
        ({"dense": None}, r"gradients\['dense'\].*NoneType"),
        ({"other": 1.0}, "structure of params"),
    ],
)
def test_a_gradient_that_does_not_fit(change, words):
    optimiser = sparse.lazy(optax.adam(0.1))
    with pytest.raises(InvalidArgumentError, match=words):
        optimiser.step(PARAMS, gradients_at(0) | change, optimiser.init(PARAMS))


def test_a_state_that_does_not_fit():
    optimiser = sparse.lazy(optax.adam(0.1))
    with pytest.raises(InvalidArgumentError, match=r"mu\['table'\] is \[5,4\]"):
        optimiser.step(PARAMS, gradients_at(0), optimiser.init(PARAMS | {"table": jnp.ones((5, 4))}))
    with pytest.raises(InvalidArgumentError, match="init and update"):
        sparse.lazy(optax.adam)


READS = {
    "take": lambda table, ids: jnp.take(table, ids, 0).sum(1),
    "checkpoint": jax.checkpoint(lambda table, ids: jnp.tanh(table[ids]).sum(1)),
    "cast": lambda table, ids: table.astype(jnp.bfloat16)[ids].sum(1),
    "bag": xlaops.nn.embedding_bag,
}


def training(read, dtype="float32", rows=40_000):
    optimiser = sparse.lazy(optax.adamw(0.1))

    def step(params, state, ids):
        value, gradients = sparse.value_and_grad(lambda p: ((read(p[0], ids) @ p[1] - 1) ** 2).mean())(params)
        return *optimiser.step(params, gradients, state), value

    params = jnp.asarray(RNG.standard_normal((rows, 8)), dtype), jnp.ones(8)
    return (
        jax.jit(step, donate_argnums=(0, 1)),
        optimiser,
        params,
        RNG.integers(rows, size=(16, 2), dtype=np.int32),
    )


@pytest.mark.crossing(4)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", slow_unless(False, "float16")])
@pytest.mark.parametrize("name", READS)
def test_a_step_needs_no_memory_for_the_table(name, dtype):
    step, optimiser, params, ids = training(READS[name], dtype)
    memory = step.lower(params, optimiser.init(params), ids).compile().memory_analysis()
    copies = OLD_CPU_COMPILER and dtype == "bfloat16"  # That compiler cannot write bfloat16 in place.
    assert memory.temp_size_in_bytes < params[0].nbytes * (copies + 0.1)


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
@pytest.mark.parametrize("name", ["take", "bag"])
def test_a_table_that_is_sharded_by_rows_stays_where_it_is(name, kind):
    mesh, read = jax.make_mesh((4,), ("x",), (getattr(jax.sharding.AxisType, kind),)), READS[name]
    step, optimiser, params, ids = training(read)
    split = put(mesh, params[0] + 0, jax.P("x")), put(mesh, params[1] + 0, jax.P())
    want = step(params, optimiser.init(params), ids)
    if (name, kind) == ("take", "Explicit"):
        step = training(lambda table, ids: table.at[ids].get(out_sharding=jax.P("x")).sum(1))[0]
    with jax.set_mesh(mesh):
        arguments = split, optimiser.init(split), put(mesh, ids, jax.P("x"))
        text = step.lower(*arguments).compile().as_text()
        got = step(*arguments)
    jax.tree.map(lambda a, b: assert_all_close(a, b, rtol=1e-5, atol=1e-6), got, want)
    assert got[0][0].sharding.spec[0] == got[1][0].mu[0].sharding.spec[0] == "x"
    moved = re.findall(r"= (.*) (?:all-\w+|collective-permute|reduce-scatter)(?:-start)?\(", text)
    assert moved and not re.search(r"[14]0000", " ".join(moved))
