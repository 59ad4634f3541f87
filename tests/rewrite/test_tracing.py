"""`accelerate` traces in time that grows with the program, compiles once, and leaves no tracer behind."""

import collections
import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import xlaops
from tests.rewrite import programs
from tests.support import assert_all_close
from xlaops import accelerate

pytestmark = pytest.mark.usefixtures("everything_rewritten")
ROWS, IDS = np.ones((4, 8), np.float32), np.arange(16, dtype=np.int32) % 4


def messages(x, ids=IDS, scale=lambda rows: rows):
    return jax.ops.segment_sum(scale(x[ids]), ids, len(x))


def pool(x):
    return lax.reduce_window(x, -np.inf, lax.max, (3, 1), (1, 1), "SAME")


def repeated(f, times):
    return lambda x: functools.reduce(lambda x, _: f(x), range(times), x)


def reasons(f, *args):
    rows = xlaops.methods.explain(jax.jit(accelerate(f)), *args)
    return {row.op: row.shapes for row in rows if row.method == "rewritten"}


class TestLongPrograms:
    """At these sizes, a recursion overflows Python's stack and a search that doubles never ends."""

    def test_ids_that_pass_through_many_steps(self):
        def f(x):
            return messages(x, repeated(lambda ids: lax.sub(np.int32(3), ids), 1200)(jnp.asarray(IDS)))

        rows = xlaops.methods.explain(accelerate(f), ROWS)
        assert any(row.method.startswith("prepared") for row in rows)

    def test_a_fill_that_passes_through_many_steps(self):
        def f(x):
            return repeated(jnp.copy, 1200)(jnp.zeros_like(x)).at[IDS[:4]].max(x)

        assert "scatter_max" in reasons(f, ROWS)

    def test_weights_that_are_squared_again_and_again(self):
        def f(x, u):
            return jax.ops.segment_sum(repeated(lambda u: u * u, 80)(u) * x[IDS], IDS, 4)

        assert "gather_scatter_add" in reasons(f, ROWS[:, 0], np.ones(16, np.float32))

    def test_rows_that_are_scaled_again_and_again(self):
        assert "scatter_add" in reasons(lambda x: messages(x, scale=repeated(lambda x: x * 2, 1200)), ROWS)

    @pytest.mark.parametrize("leaf", [lambda x, ids, n: messages(x, ids % n), lambda x, ids, n: x + n])
    def test_calls_that_share_their_bodies(self, leaf):
        def twice(f):
            return jax.jit(lambda x, ids, n: f(f(x, ids, 4), ids, 4))

        nest = repeated(twice, 30)(jax.jit(leaf))
        x = ROWS if leaf.__code__.co_names else IDS
        with jax.numpy_dtype_promotion("standard"):
            assert jax.eval_shape(accelerate(lambda: nest(x, jnp.asarray(IDS), 4))).shape == x.shape


@pytest.mark.parametrize("nesting", ["bare", "jit", "checkpoint", "custom_jvp", "custom_vjp"])
def test_an_eager_call_compiles_once(nesting):
    def f(x):
        ids = jnp.arange(16) % 4
        return jax.ops.segment_sum(jnp.take(x, ids, 0) + 0, ids, 4) + messages(x, ids)

    def count(event, seconds, **_):
        compiled.extend([event] * event.endswith("backend_compile_duration"))

    fast, x, compiled = accelerate(programs.NESTINGS[nesting](f)), jnp.asarray(ROWS), []
    jax.monitoring.register_event_duration_secs_listener(count)
    try:
        fast(x), jax.jit(lambda x: x + 1)(x)
        first = len(compiled)
        assert_all_close(fast(x), 8 * ROWS)
    finally:
        jax.monitoring.unregister_event_duration_listener(count)
    assert 0 < first == len(compiled)


def test_constants_come_back_as_arrays():
    def constants():
        return (
            jnp.float32(1),
            jnp.asarray(2),
            jnp.asarray(IDS),
            jnp.array(True),
            jnp.zeros(()),
            jnp.array([1.0]),
        )

    value, aux = xlaops.sparse.value_and_grad(lambda x: (jnp.float32(1), constants()), True)(ROWS)[0]
    assert isinstance(value, jax.Array)
    for results in accelerate(constants)(), aux:
        for got, want in zip(results, constants(), strict=True):
            assert isinstance(got, jax.Array) and jax.typeof(got) == jax.typeof(want) and (got == want).all()


@pytest.mark.parametrize("nesting", ["jit", "checkpoint", "scan", "custom_jvp", "custom_vjp"])
def test_no_tracer_leaks(nesting):
    f = programs.NESTINGS[nesting](lambda x: pool(messages(x, scale=lambda rows: rows * x[0, 0])))
    with jax.checking_leaks():
        assert jax.eval_shape(jax.grad(lambda x: accelerate(f)(x).sum()), ROWS).shape == ROWS.shape
    assert {"gather_scatter_add", "reduce_window_max"} <= reasons(f, ROWS).keys()


class TestWhatTheFunctionStores:
    def test_it_becomes_an_array(self):
        @dataclasses.dataclass(slots=True)
        class Layer:
            total: jax.Array
            history: collections.deque

            def __call__(self, x, log):
                nonlocal last
                self.total, last = self.total + x.sum(), pool(x)
                self.history.append(Pair(1, (x * 2,)))
                log["sum"] = [self.total]
                return last

        Pair = collections.namedtuple("Pair", ["count", "rows"])
        layer, log, last = Layer(jnp.zeros(()), collections.deque()), {}, None
        for _ in range(2):
            accelerate(layer)(jnp.asarray(ROWS), log)
        assert layer.total == log["sum"][0] == 64
        assert_all_close((last, layer.history[1].rows[0]), (ROWS, 2 * ROWS))

    def test_it_is_undone_by_an_interrupt(self):
        state = {"total": (before := jnp.zeros(()))}

        def f(x):
            state["total"] += x.sum()
            raise KeyboardInterrupt

        with pytest.raises(KeyboardInterrupt):
            accelerate(f)(jnp.asarray(ROWS))
        assert state["total"] is before


def test_a_callable_pytree_keeps_its_parameters():
    layer = accelerate(jax.tree_util.Partial(lambda w, x: pool(w * x).sum(), jnp.float32(2)))
    assert jax.tree.leaves(jax.grad(lambda layer: layer(ROWS))(layer)) == [32]
    assert "reduce_window_max" in [row.op for row in xlaops.methods.explain(layer, ROWS)]
