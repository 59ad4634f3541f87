"""`checkify` reports the user's mistakes and none of our padding, and `jax.checking_leaks` finds nothing."""

import functools
import gc

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.experimental import checkify

import xlaops
from tests.contract.problems import label
from tests.oracles.calls import METHODS, using
from tests.support import assert_all_close, put, slow_unless
from xlaops import IndexedSlices, math, sparse
from xlaops._catalogue import cases as catalogue
from xlaops._choice.forcing import prefer
from xlaops._cli import check

ROWS = np.arange(1, 17, dtype=np.float32).reshape(8, 2)
GOOD, PADDED = np.int32([0, 1, 1, 2, 2, 2, 0, 1]), np.int32([0, 1, 1, -1, 2, 2, 0, -5])
BAD = np.int32([0, 1, 9, 2, 2, 2, 0, 1])
INFINITIES = np.where(np.arange(8)[:, None] % 2, np.inf, -np.inf).astype(np.float32) * ROWS
WITH_NAN = np.where(ROWS == 3, np.nan, ROWS)


def alarms(function, checks=checkify.automatic_checks):
    """Returns a function that gives the message of the alarm, or an empty one."""
    checked = jax.jit(checkify.checkify(function, checks))
    return lambda *args: checked(*args)[0].get() or ""


def pulled_back(function):
    """Returns the result, and the gradient in the first argument that a cotangent of ones gives."""

    def run(x, *rest):
        result, pull_back = jax.vjp(lambda x: function(x, *rest), x)
        return result, pull_back(jnp.ones_like(result))

    return run


def segment_max(x, ids):
    return math.unsorted_segment_max(x, ids, 3, fill_value=0)


def segment_sum(x, ids):
    return math.unsorted_segment_sum(x, ids, 3)


def lazy_step(x, ids):
    optimiser, table = sparse.lazy(optax.adagrad(0.1)), jnp.ones((3, 2))
    return optimiser.step(table, IndexedSlices(x, ids, (3, 2)), optimiser.init(table))


def adagrad_step(x, ids):
    table = xlaops.Variable(x[:3])
    sparse.Adagrad(table, 0.1).apply(IndexedSlices(x, ids))
    return table.value()


def slices_into_variable(x, ids):
    return xlaops.Variable(x[:3]).scatter_add(IndexedSlices(x, ids).merge_duplicates()).value()


def bag(x, ids):
    return xlaops.nn.embedding_bag(x[:3], ids.reshape(2, 4), combiner="mean").sum()


def in_scan(x, ids):
    return lax.scan(lambda total, ids: (total * segment_sum(x, ids).sum(), None), 1.0, ids[None])[0]


TAKE_PADDING = {
    "segments": pulled_back(segment_max),
    "bag": jax.grad(bag),
    "sparse gradient": sparse.value_and_grad(bag),
    "lazy": lazy_step,
    "Adagrad": adagrad_step,
    "Variable": slices_into_variable,
    "scan": jax.grad(in_scan),
    "checkpoint": pulled_back(jax.checkpoint(segment_sum)),
    "vmap": lambda x, ids: jax.vmap(segment_sum)(x[None], ids[None]),
}


@pytest.mark.parametrize("name", TAKE_PADDING)
def test_padding_is_quiet_and_an_id_too_large_is_named(name):
    alarm = alarms(TAKE_PADDING[name])
    assert alarm(ROWS, PADDED) == ""
    assert "index 9 is out of bounds for axis 0 with size 3" in alarm(ROWS, BAD)


TAKE_NO_PADDING = {
    "gather": lambda x, ids, **options: xlaops.gather(x[:3], ids, **options),
    "update": lambda x, ids, **options: xlaops.tensor_scatter_nd_update(x[:3], ids[:, None], x, **options),
}


@pytest.mark.parametrize("name", TAKE_NO_PADDING)
def test_duplicates_are_quiet_and_a_bad_index_is_named_unless_it_is_ignored(name):
    alarm = alarms(pulled_back(TAKE_NO_PADDING[name]))
    assert alarm(ROWS, GOOD) == ""
    assert "index 9 is out" in alarm(ROWS, BAD) and "index -1 is out" in alarm(ROWS, PADDED)
    ignoring = functools.partial(TAKE_NO_PADDING[name], bad_indices_policy="IGNORE")
    assert alarms(ignoring)(ROWS, BAD) == ""


def test_traced_edges_take_every_id_out_of_range_as_padding():
    def layer(x, senders, receivers):
        return sparse.Edges(senders, receivers, 8, 3).aggregate(x, "mean")

    assert alarms(pulled_back(layer))(ROWS, PADDED, BAD) == ""


def test_the_checked_function_gives_the_same_result():
    error, result = checkify.checkify(segment_sum, checkify.automatic_checks)(ROWS, jnp.asarray(PADDED))
    assert error.get() is None
    assert_all_close(result, jax.ops.segment_sum(ROWS, PADDED, 3))


def test_an_explicit_mesh():
    mesh = jax.make_mesh((jax.device_count(),), ("x",), axis_types=(jax.sharding.AxisType.Explicit,))
    rows, padded, bad = (put(mesh, x, jax.P("x")) for x in (ROWS, PADDED, BAD))
    with jax.set_mesh(mesh):
        alarm = alarms(segment_sum)
        assert alarm(rows, padded) == "" and "index 9 is out" in alarm(rows, bad)


ADD_ROWS = {
    "value": segment_sum,
    "under grad": lambda x, ids: pulled_back(segment_sum)(x, ids)[0],
    "tangent": lambda x, ids: jax.jvp(lambda x: segment_sum(x, ids), (ROWS,), (x,)),
    "gradient": lambda x, ids: jax.vjp(lambda table: xlaops.gather(table, ids), ROWS)[1](x),
}


@pytest.mark.parametrize("name", ADD_ROWS)
def test_a_nan_that_a_sum_makes_raises_an_alarm(name):
    alarm = alarms(ADD_ROWS[name], checkify.float_checks)
    assert alarm(ROWS, GOOD) == "" and "nan generated" in alarm(INFINITIES, GOOD)


def test_infinities_of_both_signs_have_a_quiet_maximum():
    assert alarms(segment_max)(INFINITIES, PADDED) == ""


JAX_STEPS = {
    "chain": lambda x, ids: jax.ops.segment_sum(x[ids] * ROWS[:, :1], GOOD, 3),
    "constant chain": lambda x, _: jax.ops.segment_sum(jnp.take(x, GOOD, 0), GOOD, 3),
    "update": lambda x, ids: jnp.zeros((3, 2)).at[ids].set(x),
    "pool": lambda x, _: lax.reduce_window(x, -np.inf, lax.max, (3, 1), (2, 1), "SAME"),
    "unread gather": lambda x, ids: (x[ids], jnp.zeros((3, 2)).at[GOOD].set(x))[1],
}
PLACES = {
    "value": (lambda f: f, xlaops.accelerate),
    "inside grad": (pulled_back, lambda f: pulled_back(xlaops.accelerate(f))),
    "around grad": (pulled_back, lambda f: xlaops.accelerate(pulled_back(f))),
}


@pytest.fixture
def everything_rewritten():
    with prefer({"accelerate": "rewritten"}):
        yield


@pytest.mark.usefixtures("everything_rewritten")
@pytest.mark.parametrize(
    ("name", "place"),
    [slow_unless(place == "value" or name == "chain", name, place) for name in JAX_STEPS for place in PLACES],
)
def test_accelerate_raises_the_alarms_of_its_function(name, place):
    plain, ours = (wrap(JAX_STEPS[name]) for wrap in PLACES[place])
    assert "rewritten" in [row.method for row in xlaops.methods.explain(ours, ROWS, GOOD)]
    expected, actual = (alarms(f, checkify.index_checks | checkify.nan_checks) for f in (plain, ours))
    assert actual(ROWS, GOOD) == ""
    for args in [(ROWS, BAD), (INFINITIES, GOOD), (WITH_NAN, GOOD)]:
        assert actual(*args) == expected(*args)


@pytest.mark.usefixtures("everything_rewritten")
def test_a_rewritten_linear_function_stays_transposable():
    def total(x):
        return jnp.zeros((3, 2)).at[GOOD].add(x)

    assert_all_close(jax.linear_transpose(xlaops.accelerate(total), ROWS)(ROWS[:3])[0], ROWS[GOOD])


@pytest.mark.parametrize("checked", [segment_sum, pulled_back(segment_sum)], ids=["value", "gradient"])
def test_xla_drops_the_witnesses(checked, monkeypatch):
    def steps():
        lines = jax.jit(lambda *args: checked(*args)).lower(ROWS, GOOD).compile().as_text().splitlines()
        return [line.split(" = ")[1].split("(")[0] for line in lines if " = " in line]

    witnessed = steps()
    monkeypatch.setattr("xlaops._indexing.checks.bounds.shown_to_checkify", lambda indices, *_, **__: indices)
    assert sorted(witnessed) == sorted(steps())


@pytest.mark.usefixtures("everything_rewritten")
@pytest.mark.parametrize(
    "function", [segment_sum, xlaops.accelerate(JAX_STEPS["chain"])], ids=["op", "accelerate"]
)
def test_no_tracer_leaks(function):
    with jax.checking_leaks():
        result, gradient = jax.eval_shape(pulled_back(function), np.ones((8, 11), np.float32), GOOD)
    assert (result.shape, gradient[0].shape) == ((3, 11), (8, 11))


def _value_and_gradient(case, data, indices, cotangent):
    if case.stateful:
        return case.call(data | {"ref": xlaops.Variable(data["ref"])}, indices).value()
    return case.call(data, indices), case.value_and_gradient(data, indices, cotangent)


def _bad_ids(case, indices):
    """Yields the indices with an id that is too large, in each array where that is a mistake."""
    dropping = {("gather_nd", "fill_value"), ("math.unsorted_segment_sum", "methods, merged")}
    expected = "bad_indices_policy" in case.options or (case.op, case.label) in dropping
    for key in () if expected else indices.keys() - {"senders", "receivers", "row_splits"}:
        bad = indices[key].copy()
        bad.flat[0] = 100_000
        yield indices | {key: bad}


def _assert_satisfies_both_checkers(case):
    run = functools.partial(_value_and_gradient, case)
    data, indices = case.draw(case.dtypes[0], n=13)  # A kernel that another test has traced cannot leak.
    cotangent = case.cotangent(case.expected(data, indices))
    gc.freeze()  # The leak check searches every other object, many times.
    with jax.checking_leaks():
        jax.eval_shape(run, data, indices, cotangent)
    holds_nan = any(np.isnan(x).any() for x in data.values())
    alarm = alarms(run, checkify.index_checks if holds_nan else checkify.automatic_checks)
    assert alarm(data, indices, cotangent) == ""
    for bad in _bad_ids(case, indices):
        assert "index 100000 is out of bounds" in alarm(data, bad, cotangent)


@pytest.mark.crossing(10)
@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "rules"),
    [
        *(pytest.param(case, x, id=f"{label(case)}-{x}") for case in catalogue.CASES for x in METHODS),
        *(pytest.param(case, None, id=f"{label(case)}-each method") for case in catalogue.METHODS),
    ],
)
def test_every_op_and_method(case, rules):
    each = [{}] if rules else [trial.prefers for trial in check.plan_methods([case], jax.default_backend())]
    assert each
    jax.config.update("jax_disable_most_optimizations", True)  # They take minutes here, and change no alarm.
    for methods in each:
        with xlaops.config.op_determinism(case.deterministic), using(rules or "cpu"), prefer(methods):
            _assert_satisfies_both_checkers(case)
