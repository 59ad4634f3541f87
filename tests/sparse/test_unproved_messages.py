"""Padding reaches no derivative of a message that keeps edges apart in a way that we cannot prove."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import checkify, io_callback

import xlaops
from tests.rows.functions import unproved_map
from tests.support import assert_all_close, put, slow_unless
from xlaops.sparse import Edges

IDS, X = np.int32([1, -1, 0, -1]), np.float32([2, 4])


def total(message, ids=IDS, x=X, how="sum"):
    return Edges(ids, ids, 2, 2).propagate(lambda x, *_: message(x), x, how=how).sum()


def slope(message, *args, **kwargs):
    """Differentiates by a weight that the message closes over. For `w / x` it gives 1/2 + 1/4."""
    return jax.jit(jax.grad(lambda w: total(functools.partial(message, w), *args, **kwargs)))(1.0)


@pytest.mark.parametrize("how", ["sum", slow_unless(False, "max")])
@pytest.mark.parametrize("ids", [[0, -1, 1], slow_unless(False, [-1, 1, 0])], ids=str)
def test_an_infinite_derivative_stays_infinite_and_a_finite_one_exact(ids, how):
    def loss(w, b):
        return total(
            lambda x: unproved_map(lambda x: jnp.sqrt(x - w) + b / x, x),
            np.int32(ids),
            np.float32([1, 2]),
            how,
        )

    assert jax.jit(jax.grad(loss, (0, 1)))(1.0, 1.0) == (-np.inf, 1.5)


def test_so_does_that_of_a_message_with_an_effect():
    def message(w, x):
        jax.debug.callback(lambda: None)
        return jnp.sqrt(x - w)

    assert slope(message, np.int32([0, -1]), np.float32([1, 2])) == -np.inf


@pytest.mark.parametrize(
    "loop", [lax.map, lambda f, x: lax.fori_loop(0, 1, lambda _, y: f(y), x)], ids=["map", "fori_loop"]
)
def test_a_derivative_in_a_loop_may_be_singular_at_a_cotangent_of_zero(loop):
    signed = jax.custom_vjp(lambda x: x)
    signed.defvjp(lambda x: (x, None), lambda _, grad: (grad / abs(grad),))
    assert slope(lambda w, x: loop(lambda x: signed(w / x), x)) == 0.75


def test_a_loop_over_the_edges_may_be_singular_by_position():
    assert slope(lambda w, x: lax.map(lambda p: w / p[0] / p[1], (x, 1 - jnp.arange(4.0) % 2))) == 0.75


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((4,), "float32"), slow_unless(False, (1, 4), "float32"), slow_unless(False, (4,), "int32")],
    ids=str,
)
def test_a_closed_over_array_may_be_singular_in_the_padding(shape, dtype):
    def loss(w, same_length, distances):
        def row(pair):
            return (w * same_length).sum() / pair[0] / pair[1].astype("float32")

        return total(lambda x: unproved_map(row, (x, distances.ravel())))

    arrays = 1.0, np.float32([1, 2, 3, 4]), np.array([1, 0, 1, 0], dtype).reshape(shape)
    found = jax.jit(jax.grad(loss, (0, 1, 2), allow_int=True))(*arrays)
    assert found[0] == 7.5 and found[1].tolist() == [0.75] * 4
    assert dtype == "int32" or found[2].ravel().tolist() == [-2.5, 0, -5, 0]


def test_a_weight_that_is_as_long_as_the_edges_gets_no_stand_ins():
    inner = jnp.float32([1, 2, 3, 4])
    assert slope(lambda w, x: unproved_map(lambda x: (w - 1) * inner.sum() / x, x)) == 7.5


@pytest.mark.parametrize(
    "message",
    [lambda w, x: (w - 1) * x.sum() / x, lambda w, x: (w - 1) * (x * jnp.arange(4.0)).cumsum() / x],
    ids=["sum", "cumsum"],
)
def test_stand_ins_never_count_behind_a_weight_of_zero(message):
    """These work along the padding too, so the formula's own NaN is all that can be said."""
    edges = Edges(IDS, IDS, 2, 2)
    assert np.isnan(jax.grad(lambda w: edges.reduce(message(w, edges.at_senders(X)), "sum").sum())(1.0))
    assert np.isnan(slope(message))


@pytest.mark.parametrize("ordered", [False, slow_unless(False, True)])
def test_a_callback_runs_once_for_each_edge_and_spoils_no_gradient(ordered):
    seen = []

    def row(w, x):
        jax.debug.callback(lambda x: seen.append(float(x)), x, ordered=ordered)
        return w / x

    assert slope(lambda w, x: lax.map(functools.partial(row, w), x)) == 0.75
    jax.effects_barrier()
    assert sorted(seen) == [0, 0, 2, 4]


def test_a_variable_is_written_once_and_spoils_no_gradient():
    calls = xlaops.Variable(1.0)

    def message(w, x):
        calls.assign_add(1.0)
        return unproved_map(lambda x: calls.value() * w / x, x)

    assert slope(message) == 1.5 and calls.value() == 2


def test_a_message_that_mixes_edges_through_a_variable_sees_zeros():
    stored = xlaops.Variable(0.0)

    def message(x):
        stored.assign(x.sum())
        return x * stored.value()

    assert total(message) == 36 and stored.value() == 6


def test_a_ref_keeps_its_gradient():
    def loss(w):
        ref = jax.new_ref(w)
        return total(lambda x: lax.map(lambda x: ref[...] ** 2 / x, x))

    assert jax.jit(jax.grad(loss))(1.0) == 1.5


@pytest.mark.parametrize("ordered", [False, slow_unless(False, True)])
def test_a_callback_with_a_result_runs_once_and_spoils_no_gradient(ordered):
    seen = []

    def look(x):
        seen.append(x.tolist())
        return x, np.float32(2)

    def message(w, x):
        x, factor = io_callback(look, (jax.ShapeDtypeStruct(x.shape, x.dtype), X[0]), x, ordered=ordered)
        return factor * w / x

    assert slope(message) == 1.5 and seen == [[4, 0, 2, 0]]


AROUND = {
    "jit": lambda f, x: jax.jit(f)(x),
    "map": lax.map,
    "backwards": lambda f, x: lax.scan(lambda _, x: (None, f(x)), None, x, reverse=True)[1],
    "cond": lambda f, x: lax.cond(x.sum() > 0, f, jnp.negative, x),
    "cond in a map": lambda f, x: lax.map(lambda x: lax.cond(x < 0, jnp.negative, f, x), x),
    "fori_loop": lambda f, x: lax.fori_loop(0, 1, lambda _, y: y + f(x), 0 * x),
}


@pytest.mark.parametrize("ordered", [False, slow_unless(False, True)])
@pytest.mark.parametrize("name", AROUND)
def test_so_does_one_in_a_call_or_a_loop(name, ordered):
    seen = []

    def double(x):
        seen.extend(np.ravel(x).tolist())
        return 2 * x

    def message(w, x):
        def step(x):
            return w / io_callback(double, jax.ShapeDtypeStruct(x.shape, x.dtype), x, ordered=ordered)

        return AROUND[name](step, x)

    assert slope(message) == 0.375 and sorted(seen) == [0, 0, 2, 4]
    assert slope(message, IDS * 0 - 1) == 0


def test_so_does_one_in_a_while_loop():
    seen = []

    def count():
        seen.append(1)
        return np.float32(len(seen))

    def message(w, x):
        shift = lax.while_loop(lambda n: n < 2, lambda _: io_callback(count, X[0]), 0 * x.sum())
        return unproved_map(lambda x: jnp.sqrt(x - shift * w) + w / x, x)

    assert slope(message) == -np.inf and len(seen) == 2
    assert slope(lambda w, x: w * message(0.0, x)) == np.float32(2 + 2**0.5)


def test_a_custom_derivative_that_takes_a_ref_is_left_to_jax():
    scale = xlaops.Variable(2.0)
    scaled = jax.custom_jvp(lambda x: scale.value() * x)
    scaled.defjvp(lambda x, tangent: (scaled(*x), 2 * tangent[0]))
    (row,) = (x for x in xlaops.methods.explain(lambda: total(scaled)) if x.choice == "messages")
    assert total(scaled) == 12 and row.method == "plain" and "effect" in row.reason


@pytest.mark.slow
def test_a_check_still_raises_its_alarm():
    def message(w, x):
        checkify.check((x < 3).all(), "too large")
        return unproved_map(lambda x: w / x, x)

    error, found = checkify.checkify(lambda: slope(message))()
    assert "too large" in error.get() and found == 0.75


@pytest.mark.slow
def test_forces_and_batches_with_a_variable():
    scale = xlaops.Variable(3.0)

    def energy(each, w, ids, x):
        return total(lambda x: each(lambda x: scale.value() * jnp.sin(w / x), x), ids, x)

    def loss(each, w):
        forces = jax.vmap(jax.grad(functools.partial(energy, each), 2), (None, 0, None))
        return (forces(w, np.stack([IDS, IDS * 0 - 1, IDS[::-1]]), X) ** 2).sum()

    want = jax.grad(lambda w: 2 * ((3 * jnp.cos(w / X) * w / X**2) ** 2).sum())(1.0)
    for each in (unproved_map, lax.map, lambda f, x: f(x)):
        assert_all_close(jax.jit(jax.grad(functools.partial(loss, each)))(1.0), want, rtol=1e-5)


@pytest.mark.parametrize("prints", [False, slow_unless(False, True)])
@pytest.mark.parametrize("check_vma", [True, slow_unless(False, False)])
@pytest.mark.parametrize(
    "each",
    [unproved_map, slow_unless(False, lax.map), slow_unless(False, lambda f, x: f(x))],
    ids=["whole", "a loop", "proved"],
)
def test_a_shard_may_hold_only_padding(each, check_vma, prints):
    mesh = jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Auto,), devices=jax.devices()[:2])

    def message(w, x):
        if prints:
            jax.debug.callback(lambda _: None, x)
        return each(lambda x: w / x, x)

    @jax.shard_map(mesh=mesh, in_specs=(jax.P(), jax.P("x")), out_specs=jax.P("x"), check_vma=check_vma)
    def totals(w, ids):
        return total(functools.partial(message, w), ids)[None]

    gradient = jax.jit(jax.grad(lambda w, ids: totals(w, ids).sum()))
    for ids, want in [([-1, -1, -1, -1, *IDS], 0.75), ([*IDS, -1, -1, -1, -1], 0.75), ([-1] * 8, 0)]:
        assert gradient(1.0, put(mesh, np.int32(ids), jax.P("x"))) == want
