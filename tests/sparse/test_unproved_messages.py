"""Padding reaches no derivative of a message that keeps edges apart in a way that we cannot prove."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import checkify, io_callback

import xlaops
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
            lambda x: lax.map(lambda x: jnp.sqrt(x - w) + b / x, x), np.int32(ids), np.float32([1, 2]), how
        )

    assert jax.jit(jax.grad(loss, (0, 1)))(1.0, 1.0) == (-np.inf, 1.5)


def test_so_does_that_of_a_message_with_an_effect():
    def message(w, x):
        jax.debug.callback(lambda: None)
        return jnp.sqrt(x - w)

    assert slope(message, np.int32([0, -1]), np.float32([1, 2])) == -np.inf


def test_padding_is_not_counted_to_avoid_a_nan():
    signed = jax.custom_vjp(lambda x: x)
    signed.defvjp(lambda x: (x, None), lambda _, grad: (grad / abs(grad),))
    found = slope(lambda w, x: lax.map(lambda x: signed(w / x), x))
    assert found == 0.75 or np.isnan(found)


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
        return lax.map(lambda x: calls.value() * w / x, x)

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


def test_one_in_a_call_leaves_the_message_to_jax():
    seen = []

    def count():
        seen.append(1)
        return np.float32(len(seen))

    def message(w, x):
        return w / x * jax.jit(lambda: io_callback(count, X[0]))()

    assert slope(message) == 0.75 and seen == [1]
    assert slope(message, IDS * 0 - 1) == 0
    (row,) = (x for x in xlaops.methods.explain(lambda: slope(message)) if x.choice == "messages")
    assert row.method == "plain" and "effect" in row.reason


@pytest.mark.slow
def test_a_check_still_raises_its_alarm():
    def message(w, x):
        checkify.check((x < 3).all(), "too large")
        return lax.map(lambda x: w / x, x)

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
    for each in (lax.map, lambda f, x: f(x)):
        assert_all_close(jax.jit(jax.grad(functools.partial(loss, each)))(1.0), want, rtol=1e-5)


@pytest.mark.parametrize("prints", [False, slow_unless(False, True)])
@pytest.mark.parametrize("check_vma", [True, slow_unless(False, False)])
@pytest.mark.parametrize("each", [lax.map, slow_unless(False, lambda f, x: f(x))], ids=["whole", "proved"])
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
