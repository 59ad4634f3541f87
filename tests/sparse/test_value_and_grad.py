"""`sparse.value_and_grad` gives JAX's gradient, as rows wherever only rows are read."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import checkify

import xlaops
from tests.support import SEEDS, assert_all_close, slow_unless, small_integers
from xlaops import IndexedSlices, nn, sparse
from xlaops.errors import InvalidArgumentError

TABLE = jnp.asarray(small_integers((11, 4), high=9))
IDS = np.array([[3, -1, 3], [10, 11, -12], [0, 2**31 - 1, -11]], np.int32)
DROP = {"bad_indices_policy": "IGNORE"}

BY_ROWS = {
    "brackets": lambda t, i: t[i],
    **{mode: lambda t, i, mode=mode: jnp.take(t, i, 0, mode=mode) for mode in ("clip", "wrap")},
    "fill": lambda t, i: t.at[i].get(mode="fill", fill_value=2),
    "constant ids": lambda t, i: t[np.array([1, 1, 4])],
    "small ids": lambda t, i: t[i.astype(np.int8)] + t[i.astype(np.uint8)] + t[i.astype(np.uint32)],
    "no ids": lambda t, i: jnp.concatenate([t[i[0, :0]], t[i[0]]]),
    "one column": lambda t, i: t[i, 2],
    "some columns": lambda t, i: t[i, 1:3],
    "elements": lambda t, i: t[i, i % 5],
    "one traced row": lambda t, i: t[i[0, 1]] * t[i[1, 1]],
    "two reads": lambda t, i: t[i] * t[i.T],
    "ids from a read": lambda t, i: t[t[i].argmax(-1)],
    "cast": lambda t, i: t.astype(jnp.bfloat16)[i[1:]].astype(
        np.float32
    ),  # JAX would sum duplicates in bfloat16.
    "stopped": lambda t, i: t[i] @ lax.stop_gradient(t).T + (t > 2).sum(dtype=np.float32),
    "jit": lambda t, i: jax.jit(lambda t: jax.jit(lambda t: t)(t)[i])(t),
    "vmap": lambda t, i: jax.vmap(jax.vmap(lambda k: t[k]), 1)(i),
    "checkpoint": lambda t, i: jax.checkpoint(lambda t: jnp.sin(t[i]) * jax.checkpoint(lambda: t[i.T])())(t),
    "gather": lambda t, i: xlaops.gather(t, i, **DROP),
    "gather_nd": lambda t, i: xlaops.gather_nd(t, i[..., None], **DROP),
    "mapped gather": lambda t, i: jax.vmap(lambda k: xlaops.gather(t, k, fill_value=1.0), 1)(i),
    "lookup": lambda t, i: nn.embedding_lookup(t, i, 5.0, **DROP),
    **{
        f"bag, {how}": lambda t, i, how=how: nn.embedding_bag(t, i, TABLE[:3, :3], how, **DROP)
        for how in ("sum", "mean", "max")
    },
    "splits": lambda t, i: nn.embedding_bag(t, i.ravel(), row_splits=[0, 2, 2, 7], **DROP),
    "segments": lambda t, i: sparse.segment_sqrt_n(t, i[0], [0, 0, 1], num_segments=2, **DROP),
}
WHOLE = {
    "transpose": lambda t, i: t[i] @ t.T,
    "mul": lambda t, i: t[i] + (t * t)[i],
    "scan": lambda t, i: t[i] + lax.scan(lambda c, k: (c, t[k]), 0, i)[1],
    "custom_jvp_call": lambda t, i: t[i] + jax.nn.relu(t)[i],
    "gather": lambda t, i: t[i].sum() + t[:, i % 4],
}


def loss_of(read):
    def loss(params, ids):
        rows = read(params["table"], ids) * params["scale"]
        return (rows * rows * jnp.arange(rows.size, dtype=rows.dtype).reshape(rows.shape)).sum()

    return loss


def dense(tree):
    is_rows = lambda x: isinstance(x, IndexedSlices)  # noqa: E731
    return jax.tree.map(lambda x: x.to_dense() if is_rows(x) else x, tree, is_leaf=is_rows)


def check(read, wrap):
    params, loss = {"table": TABLE, "scale": 0.5}, loss_of(read)
    got = wrap(sparse.value_and_grad(loss))(params, jnp.asarray(IDS))
    want = jax.jit(jax.value_and_grad(loss))(params, IDS)
    jax.tree.map(lambda a, b: assert_all_close(a, b, rtol=1e-5), dense(got), want)
    return got[1]["table"]


@pytest.mark.crossing(14)
@pytest.mark.parametrize("wrap", [jax.jit, slow_unless(False, lambda f: f)], ids=["jit", "eager"])
@pytest.mark.parametrize("name", BY_ROWS)
def test_reads_of_rows(name, wrap):
    rows = check(BY_ROWS[name], wrap)
    assert isinstance(rows, IndexedSlices) and rows.dense_shape == TABLE.shape


@pytest.mark.parametrize("user", WHOLE)
def test_a_table_that_is_also_used_whole_is_dense_and_explain_says_why(user):
    assert isinstance(check(WHOLE[user], jax.jit), jax.Array)
    rows = xlaops.methods.explain(
        sparse.value_and_grad(loss_of(WHOLE[user])), {"table": TABLE, "scale": 0.5}, IDS
    )
    (row,) = [row for row in rows if row.choice == "table_gradient"]
    assert row.method == "dense" and user in row.reason and "['table']" in row.shapes


def test_a_function_that_was_compiled_before_is_still_read_by_rows():
    bag = jax.jit(lambda t, i: nn.embedding_bag(t, i))
    bag(TABLE, IDS)
    assert isinstance(check(bag, jax.jit), IndexedSlices)


def test_several_tables_aux_and_keywords():
    def loss(params, ids, *, name):
        users, items, bias, _ = params
        return (users[ids] * items[ids + 1]).sum() + bias[ids].sum(), {"name": name, "rows": users[ids]}

    params, ids = (TABLE, 2 * TABLE, TABLE[:, 0], TABLE), np.array([0, 4, 4])
    (value, aux), gradients = sparse.value_and_grad(loss, has_aux=True)(params, ids, name="a")
    assert [isinstance(x, IndexedSlices) for x in gradients] == [True, True, True, False]
    (want, _), wanted = jax.value_and_grad(loss, has_aux=True)(params, ids, name="a")
    jax.tree.map(assert_all_close, (value, aux["rows"], dense(gradients)), (want, TABLE[ids], wanted))
    assert aux["name"] == "a"


def test_padding_has_no_row_and_no_value():
    _, rows = sparse.value_and_grad(lambda t: (nn.embedding_bag(t, [[2, -1]]) * np.nan).sum())(TABLE)
    assert rows.indices.tolist() == [2, -1] and not rows.values[1].any()


def test_under_vmap_and_a_second_derivative():
    def norm(value_and_grad):
        return lambda t, i: (dense(value_and_grad(lambda t: (t[i] ** 3).sum())(t)[1]) ** 2).sum()

    got, want = (
        jax.jit(jax.vmap(jax.grad(norm(f)), (None, 0)))(TABLE, IDS % 11)
        for f in (sparse.value_and_grad, jax.value_and_grad)
    )
    assert_all_close(got, want, rtol=1e-5)


@pytest.mark.parametrize(
    ("fn", "params", "has_aux", "words"),
    [
        (jnp.sum, {"n": jnp.arange(3)}, False, r"params\['n'\].*int32.*partition"),
        (jnp.sum, [jnp.tanh], False, r"params\[0\] must be an array"),
        (jnp.sin, TABLE, False, r"one float.*\[11,4\]"),
        (jnp.sum, TABLE, True, r"\(value, aux\)"),
    ],
)
def test_bad_input(fn, params, has_aux, words):
    with pytest.raises(InvalidArgumentError, match=words):
        sparse.value_and_grad(fn, has_aux)(params)


def test_a_variable_is_sent_to_state_value_and_grad():
    with pytest.raises(InvalidArgumentError, match=r"state\.value_and_grad"):
        sparse.value_and_grad(jnp.sum)(xlaops.Variable(TABLE))


@pytest.mark.parametrize("dtype", [None, jnp.bfloat16])
def test_flax_embeddings(dtype):
    embed = pytest.importorskip("flax.linen").Embed(11, 4, dtype=dtype)
    params = {"params": {"embedding": TABLE}}
    _, gradients = sparse.value_and_grad(lambda p: embed.apply(p, jnp.array([1, 5])).sum())(params)
    assert gradients["params"]["embedding"].indices.tolist() == [1, 5]


def on_two_devices(function, in_specs, out_specs):
    mesh = jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Auto,), devices=jax.devices()[:2])
    return jax.shard_map(function, mesh=mesh, in_specs=in_specs, out_specs=out_specs)


def test_each_shard_has_its_own_gradient():
    def slope(table):
        return sparse.value_and_grad(lambda t: (t[np.array([0])] ** 2).sum())(table)[1].to_dense()

    assert jax.jit(on_two_devices(slope, jax.P("x"), jax.P("x")))(jnp.array([1.0, 10.0])).tolist() == [2, 20]


SPLIT, SHARED = jax.P("x"), jax.P()
MAPS = {
    "vmap of ids": lambda f: jax.vmap(f, (None, 0)),
    "vmap of both": lambda f: lambda t, i: jax.vmap(f)(jnp.stack([t, 2 * t]), i),
    "split table": lambda f: (
        lambda t, i: on_two_devices(f, (SPLIT, SHARED), SPLIT)(jnp.vstack([t, -t]), i[0])
    ),
    "split both": lambda f: (
        lambda t, i: on_two_devices(f, SPLIT, SPLIT)(jnp.vstack([t, 3 * t]), jnp.vstack(i))
    ),
    "shared table": lambda f: lambda t, i: on_two_devices(f, (SHARED, SPLIT), SHARED)(t, jnp.vstack(i)),
    "shared table, cast to varying": lambda f: on_two_devices(
        lambda t, i: f(lax.pcast(t, "x", to="varying"), i[0]), (SHARED, SPLIT), SPLIT
    ),
    "vmap in shard_map": lambda f: on_two_devices(jax.vmap(f, (None, 0)), (SHARED, SHARED), SHARED),
}


@pytest.mark.crossing(8, 20)
@pytest.mark.parametrize("seed", [slow_unless(seed < 2, seed) for seed in SEEDS])
@pytest.mark.parametrize("name", MAPS)
def test_under_vmap_and_shard_map(name, seed):
    rng = np.random.default_rng([seed, list(MAPS).index(name)])
    loss = loss_of(BY_ROWS[rng.choice(list(BY_ROWS))])
    ids = rng.integers(-3, 13, (2, 3, 3), np.int32)

    def slope(value_and_grad, table, ids):
        gradient = value_and_grad(lambda table: loss({"table": table, "scale": 0.5}, ids))(table)[1]
        assert isinstance(gradient, IndexedSlices) == (value_and_grad is sparse.value_and_grad)
        return dense(gradient)

    got, want = (
        jax.jit(MAPS[name](functools.partial(slope, f)))(TABLE, ids)
        for f in (sparse.value_and_grad, jax.value_and_grad)
    )
    assert_all_close(got, want, rtol=1e-5)


def test_a_value_that_no_parameter_affects():
    (value, _), gradient = sparse.value_and_grad(lambda t: (1.0, t[np.array([2])].sum()), True)(TABLE)
    assert isinstance(value, jax.Array) and value == 1 and not dense(gradient).any()


def test_no_tracer_leaks():
    with jax.checking_leaks():
        assert isinstance(check(BY_ROWS["checkpoint"], jax.jit), IndexedSlices)


@pytest.mark.parametrize("name", ["brackets", "one traced row", "jit"])
def test_checkify_reports_a_bad_id(name):
    slope = sparse.value_and_grad(lambda t, i: BY_ROWS[name](t, i).sum())
    checked = jax.jit(checkify.checkify(slope, checkify.automatic_checks))
    assert checked(TABLE, IDS % 11)[0].get() is None
    assert "index 11 is out of bounds" in checked(TABLE, np.where(IDS == 11, 11, 0))[0].get()
