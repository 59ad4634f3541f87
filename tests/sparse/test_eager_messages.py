"""An eager `propagate` traces its message at each call, and compiles only if that came out differently."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.support import assert_all_close, slow_unless
from xlaops.sparse import Edges

IDS = np.array([[0, 2, 1, -1], [1, 1, 0, 0]], np.int32)
X = np.array([[1.0, -2.0], [3.0, 5.0], [-4.0, 0.5]], np.float32)


@pytest.fixture
def compiles():
    events = []

    def listen(event, *_, **__):
        events.extend([event] * ("backend_compile" in event))

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield events
    jax.monitoring.unregister_event_duration_listener(listen)


@pytest.mark.parametrize("traced", [False, slow_unless(False, True)])
@pytest.mark.parametrize(
    ("how", "axis", "derive"),
    [("mean", 1, jax.grad), ("max", 1, lambda f: f), slow_unless(False, "sum", 0, jax.grad)],
)
def test_a_second_call_compiles_nothing(how, axis, derive, traced, compiles):
    def make(*ids):
        return Edges(*ids, 3, 3)

    edges = (jax.jit(make) if traced else make)(*IDS)

    def loss(w):
        def message(there, here, _):
            return jax.nn.softmax(jax.nn.relu(there @ w) - here, axis)

        return (edges.propagate(message, X, X, how=how)[:2] ** 2).sum()

    first, other = derive(loss)(jnp.eye(2)), jnp.eye(2) / 2
    assert compiles
    compiles.clear()
    assert not np.allclose(derive(loss)(other), first) and not compiles


def test_a_message_that_changed_is_not_mistaken_for_the_old_one():
    edges, x = Edges([0], [0], 1, 1), jnp.ones((1, 2))
    for factor in (2.0, 3.0, np.array([[1, 2]], np.float32), np.array([[1, 3]], np.float32), 0.0, -0.0):
        inner = jax.jit(lambda rows, factor=factor: 1 / (rows * factor))
        for message in (inner, inner.__wrapped__):
            assert_all_close(edges.propagate(lambda rows, *_, f=message: f(rows), x), inner(x))


def test_equal_values_may_have_different_derivatives():
    for slope in (2.0, 5.0):
        f = jax.custom_jvp(lambda x: x)
        f.defjvp(lambda x, dot, slope=slope: (x[0], slope * dot[0]))
        edges = Edges([0], [0], 1, 1)
        found = jax.grad(lambda x, f=f, edges=edges: edges.propagate(lambda rows, *_: f(rows), x)[0])(
            jnp.ones(1)
        )
        assert found.tolist() == [slope]
