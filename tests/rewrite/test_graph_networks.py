"""Graph layers in plain JAX keep their values and derivatives when their edges' rows are not stored."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import checkify

import xlaops
from tests.rewrite.programs import MODES, ids, maybe_traced, pick
from tests.rewrite.test_accelerate import rewritten, slope
from tests.rewrite.test_same_as_jax import DERIVATIVES, SEEDS, assert_same
from tests.support import assert_all_close
from xlaops import accelerate

NODES = 7


@pytest.fixture(autouse=True)
def _as_users_have_it():
    with jax.numpy_rank_promotion("allow"):
        yield


def weights(x, *shape):
    """They depend on `x`, so that each derivative has their gradients too."""
    return jnp.resize(x.ravel()[::-3], shape) / 8


def joined(sent, received, x):
    rows = jnp.concatenate([sent, received], -1)
    return jax.nn.leaky_relu(rows @ weights(x, rows.shape[-1], 1))


def by_heads(sent, received, x):
    rows = jnp.concatenate([sent, received], -1).reshape(len(sent), -1, 2 * sent.shape[-1])
    return jnp.einsum("ehd,hd->eh", rows, weights(x, *rows.shape[1:])).reshape(*sent.shape[:-1], 1)


def dotted(sent, received, x):
    return (sent * received).sum(-1, keepdims=True) / 8


def bent(sent, received, x):
    return jax.nn.relu(sent - received + 0.3) @ weights(x, sent.shape[-1], 1)


def attention(logits):
    def message(sent, received, x, add, read):
        exponentials = jnp.exp(logits(sent, received, x))
        return sent * (exponentials / read(1 + add(exponentials)))

    return message


def learned(sent, received, x, add, read):
    own = jnp.sin(jnp.arange(sent.size, dtype=x.dtype)).reshape(sent.shape)
    rows = jnp.concatenate([own, sent, received], -1)
    return jnp.tanh(rows @ weights(x, rows.shape[-1], 16)) @ weights(x, 16, sent.shape[-1])


MESSAGES = {f.__name__: attention(f) for f in (joined, by_heads, dotted, bent)} | {"learned": learned}


def layer(name, seed, count=None):
    """Any modes and bad ids, with heads or without, on a number of edges that chunks may not divide."""
    rng = np.random.default_rng(seed)
    mode, count = pick(rng, *MODES), count or pick(rng, 41, 60, 67)
    senders, receivers = (maybe_traced(rng, ids(rng, count, NODES, mode)) for _ in "ab")
    x = rng.uniform(-1, 1, (NODES, *pick(rng, (16,), (2, 16), (3, 8)))).astype(np.float32)

    def read(table, at=receivers):
        return table.at[at()].get(mode=mode, fill_value=0.5)

    def add(rows):
        return jnp.zeros((NODES, *rows.shape[1:])).at[receivers()].add(rows, mode=mode)

    return lambda x: add(MESSAGES[name](read(x, senders), read(x), x, add, read)), jnp.asarray(x)


def only(pattern):
    return xlaops.methods.force({f"accelerate.{pattern}": "rewritten", "accelerate": "left_alone"})


@pytest.mark.crossing(5, 15)
@pytest.mark.usefixtures("everything_rewritten")
@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("derivative", DERIVATIVES)
@pytest.mark.parametrize("name", MESSAGES)
def test_a_layer(name, derivative, seed):
    assert_same(*layer(name, seed), [derivative], atol=1e-5)


@pytest.mark.crossing(3, 10)
@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("name", MESSAGES)
def test_chunks_by_themselves(name, seed):
    f, x = layer(name, 100 + seed)
    with only("messages"):
        assert "messages" in rewritten(f, x)
        rows = xlaops.methods.explain(accelerate(slope(f)), x)
        assert {row.method for row in rows if row.choice == "messages"} == {"chunks"}
        assert_same(f, x, ["gradient"], atol=1e-5)


SENDERS, RECEIVERS = np.random.default_rng(0).integers(1, NODES, size=(2, 50), dtype=np.int32)


def scores(table, w, senders=SENDERS):
    return (
        jnp.tanh(jnp.concatenate([table[senders], table[RECEIVERS]], -1) @ w) * np.float32(RECEIVERS[:, None])
    ).sum()


@pytest.mark.parametrize("wrap", [lambda g: accelerate(g(scores)), lambda g: g(accelerate(scores))])
def test_a_node_without_edges_may_hold_nan(wrap):
    def gradients(f):
        return jax.value_and_grad(f, (0, 1))

    table, w = (np.random.default_rng(1).normal(0, 0.2, s).astype(np.float32) for s in [(NODES, 16), (32, 2)])
    table[0] = np.nan
    with only("at_nodes"):
        found = jax.jit(wrap(gradients))(table, w)
        assert "dot_general" not in [  # Both gradients too.
            eqn.primitive.name
            for eqn in jax.make_jaxpr(accelerate(gradients(scores)))(table, w).eqns
            if any(50 in x.aval.shape for x in eqn.invars)
        ]
    assert np.isfinite(found[1][1]).all()
    assert_all_close(found, gradients(scores)(table, w), atol=1e-4)


@pytest.mark.usefixtures("everything_rewritten")
@pytest.mark.parametrize("last", [3, NODES])
@pytest.mark.parametrize("name", ["joined", "bent"])
def test_checkify_finds_a_bad_id_and_nothing_else(name, last):
    def f(x, senders):
        sent = x[senders]
        return jax.ops.segment_sum(sent * globals()[name](sent, x[RECEIVERS], x), RECEIVERS, NODES)

    args = jnp.ones((NODES, 16)), np.append(SENDERS[1:], np.int32(last))
    error, _ = jax.jit(checkify.checkify(accelerate(f), checkify.all_checks))(*args)
    assert (error.get() is None) == (last < NODES)


@pytest.mark.usefixtures("everything_rewritten")
@pytest.mark.parametrize(
    "across",
    [
        lambda rows: rows - rows.mean(0),
        lambda rows: jnp.cumsum(rows, 0),
        lambda rows: rows[::-1] * rows,
        lambda rows: jax.nn.softmax(rows, 0),
        lambda rows: rows * jnp.arange(len(rows), dtype=rows.dtype)[:, None] / len(rows),
        lambda rows: jnp.outer(rows[:, 0], rows[:, 1]) @ rows,
        lambda rows: jnp.where(jax.random.bernoulli(jax.random.key(0), 0.5, rows.shape), rows, 0),
    ],
)
def test_steps_along_the_edges_keep_their_meaning(across):
    def f(x):
        return jax.ops.segment_sum(jnp.sin(across(x[SENDERS] - x[RECEIVERS] / 2)), RECEIVERS, NODES)

    x = np.random.default_rng(0).uniform(-1, 1, (NODES, 16)).astype(np.float32)
    assert_same(f, jnp.asarray(x), ["gradient"], atol=1e-5)


@pytest.mark.usefixtures("everything_rewritten")
def test_rows_as_wide_as_the_edges_are_many():
    f, x = layer("dotted", 1, count=16)
    assert_all_close(jax.jit(accelerate(slope(f)))(x), slope(f)(x), atol=1e-3)


@pytest.mark.usefixtures("everything_rewritten")
def test_effects_keep_their_order():
    (f, x), seen = layer("dotted", 0), []

    def step(x):
        y = f(x)
        for name, value in ("late", y), ("early", x):
            jax.debug.callback(lambda _, name=name: seen.append(name), value, ordered=True)
        return y

    assert "messages" in rewritten(step, x)
    jax.block_until_ready(jax.jit(accelerate(step))(x))
    jax.effects_barrier()
    assert seen == ["late", "early"]


@pytest.mark.usefixtures("everything_rewritten")
def test_under_vmap_and_in_a_scan():
    f, x = layer("bent", 3)
    xs = jnp.stack([x, -x])
    for found in jax.vmap(accelerate(slope(f))), accelerate(lambda xs: lax.map(slope(f), xs)):
        assert_all_close(jax.jit(found)(xs), jax.vmap(slope(f))(xs), atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.parametrize("logits", [joined, dotted, bent])
def test_jraphs_attention_stores_no_row_for_each_edge(logits, inside):
    jraph = pytest.importorskip("jraph")
    senders, receivers = np.random.default_rng(0).integers(2000, size=(2, 100_003), dtype=np.int32)
    x = np.random.default_rng(1).uniform(-1, 1, (2000, 64)).astype(np.float32)

    def f(x):
        graph = jraph.GraphsTuple(x, None, receivers, senders, None, np.array([2000]), np.array([100_003]))
        return jraph.GAT(jnp.tanh, lambda sent, received, _: logits(sent, received, x), jnp.sin)(graph).nodes

    compiled = jax.jit(slope(accelerate(f)) if inside else accelerate(slope(f))).lower(x).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 100_003 * 64 * 4
    assert_all_close(compiled(x), jax.jit(slope(f))(x), atol=1e-3, rtol=1e-3)
