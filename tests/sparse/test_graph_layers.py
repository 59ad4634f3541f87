"""Heads, dots, messages and traced ids, against the same layers written with gathers."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import xlaops
from tests.support import assert_all_close, put, slow_unless
from xlaops import reference
from xlaops._choice.forcing import prefer
from xlaops.errors import InvalidArgumentError
from xlaops.sparse import Edges

RNG = np.random.default_rng(0)
SENDERS, RECEIVERS = RNG.integers(-1, 7, 41), RNG.choice([-1, 0, 2, 3, 3, 3, 4], 41)
SENDERS[0], SENDERS[SENDERS == RECEIVERS] = -1, -1
REAL = np.flatnonzero((SENDERS >= 0) & (RECEIVERS >= 0))


def normal(*shape):
    return jnp.asarray(RNG.standard_normal(shape), np.float32)


def run(traced, function, *args, ids=(SENDERS, RECEIVERS)):
    if traced:
        return jax.jit(lambda ids, *args: function(Edges(*ids, 7, 7), *args))(ids, *args)
    return jax.jit(function)(Edges(*ids, 7, 7), *args)


def assert_trees_close(got, want):
    jax.tree.map(lambda a, b: assert_all_close(a, b, rtol=1e-4, atol=1e-4), got, want)


@pytest.fixture(params=[False, True], ids=["prepared", "traced"])
def traced(request):
    return request.param


@pytest.fixture(params=["chunks", "plain"])
def _each_method(request):
    with prefer({"messages": request.param}):
        yield


@pytest.mark.crossing(4, 8)
@pytest.mark.parametrize("how", ["sum", "max", slow_unless(False, "sqrt_n")])
@pytest.mark.parametrize("shape", [(2,), (1, 5), slow_unless(False, (2, 5)), slow_unless(False, (2, 1))])
def test_weights_for_heads_and_channels(traced, shape, how):
    nodes, weights, grad = normal(7, 2, 5), normal(41, *shape).at[0].set(np.nan), normal(7, 2, 5)

    def both(edges, *args):
        value, pull = jax.vjp(lambda nodes, weights: edges.aggregate(nodes, how, weights), *args)
        return value, pull(grad)

    args = SENDERS, RECEIVERS, 7, nodes, how, weights
    want = reference.edge_aggregate(*args), reference.vjp(reference.edge_aggregate, grad, *args)
    assert_trees_close(run(traced, both, nodes, weights), want)


def attention(edges, x):
    return edges.aggregate(jnp.cos(x), "sum", edges.softmax(edges.dot(x, jnp.sin(x))))


def plain_attention(x):
    start, end = SENDERS[REAL], RECEIVERS[REAL]
    weights = jnp.exp((x[start] * jnp.sin(x)[end]).sum(-1, keepdims=True))
    return jax.ops.segment_sum(
        jnp.cos(x)[start] * weights / jax.ops.segment_sum(weights, end, 7)[end], end, 7
    )


def derivatives(f, x):
    slope = jax.grad(lambda x: (f(x) ** 2).sum())
    curve = jax.grad(lambda x: sum((g**2).sum() for g in jax.tree.leaves(slope(x))))
    return f(x), jax.jvp(f, (x,), (x,))[1], slope(x), curve(x)


@pytest.mark.parametrize("dots", ["chunks", slow_unless(False, "plain")])
def test_attention_to_second_order(traced, dots):
    x = normal(7, 2, 3) / 2
    with prefer({"edge_dots": dots}):
        got = run(traced, lambda edges, x: derivatives(lambda x: attention(edges, x), x), x)
    assert_trees_close(got, jax.jit(lambda x: derivatives(plain_attention, x))(x))


PARAMS = {"places": normal(7, 3), "bonds": normal(41, 2).at[0].set(np.nan), "kernel": normal(3, 4) / 3}


def message_of(params):
    def message(there, here, bonds):
        length = jnp.linalg.norm(there - here, axis=-1, keepdims=True)
        return jnp.tanh(jnp.concatenate([length, bonds], 1) @ params["kernel"]) / length

    return message


def layer(edges, params, how="sum"):
    return edges.propagate(message_of(params), params["places"], params["places"], params["bonds"], how)


def plain_layer(params, how="sum"):
    rows = message_of(params)(
        *(params["places"][ids[REAL]] for ids in (SENDERS, RECEIVERS)), params["bonds"][REAL]
    )
    return getattr(xlaops.math, f"unsorted_segment_{how}")(rows, RECEIVERS[REAL], 7)


@pytest.mark.crossing(2, 4)
@pytest.mark.usefixtures("_each_method")
@pytest.mark.parametrize("how", ["sum", *(slow_unless(False, how) for how in ("mean", "sqrt_n", "max"))])
def test_messages_to_second_order_with_singular_padding(traced, how):
    def bounded(f):
        return lambda params: f(params, how).clip(-9, 9)

    got = run(traced, lambda edges, params: derivatives(bounded(lambda *a: layer(edges, *a)), params), PARAMS)
    assert_trees_close(got, jax.jit(lambda params: derivatives(bounded(plain_layer), params))(PARAMS))


@pytest.mark.usefixtures("_each_method")
@pytest.mark.parametrize("count", [41, 0])
def test_a_graph_of_only_padding_has_zero_gradients(count):
    params, ids = PARAMS | {"bonds": PARAMS["bonds"][:count]}, np.full((2, count), -1)
    found = run(True, lambda edges, x: derivatives(lambda x: layer(edges, x), x), params, ids=ids)
    assert not any(x.any() for x in jax.tree.leaves(found))


@pytest.mark.parametrize("how", ["sum", "mean", "min"])
def test_pytrees_none_and_integers_eagerly(how):
    def message(sender, nothing, edge):
        assert nothing is None
        return {"a": sender["x"] * edge[0], "n": sender["n"], "none": None}

    x, n, factors = (
        normal(7).astype(jnp.bfloat16),
        np.arange(7, dtype=np.int32),
        jnp.full(41, 2, jnp.bfloat16),
    )
    edges = Edges(SENDERS, RECEIVERS, 7, 7)
    got = edges.propagate(message, {"x": x, "n": n}, None, [factors], how)
    assert_trees_close(got, {"a": edges.aggregate(2 * x, how), "n": edges.aggregate(n, how), "none": None})
    want = reference.edge_propagate(SENDERS, RECEIVERS, lambda a, b, _: a - b, n, 2 * n, None, how)
    assert_all_close(edges.propagate(lambda a, b, _: a - b, n, 2 * n, how=how), want)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda edges, x: edges.propagate(lambda x, *_: x[:3], x), "a row for each edge that it gets"),
        (lambda edges, x: edges.propagate(lambda *_: 1), "needs rows"),
        (lambda edges, x: edges.propagate(max, {"a": x[:3]}), r"sender_data\['a'\].*7 senders"),
        (lambda edges, x: edges.propagate(max, x, x, x), r"edge_data.*41 edges"),
        (lambda edges, x: edges.dot(x, x[:, :2]), "rows of one shape"),
        (lambda edges, x: edges.dot(x[:, 0], x[:, 0]), "last axis"),
        (lambda edges, x: edges.aggregate(x, weights=np.ones((41, 2))), "leading dimensions"),
        (lambda edges, x: jax.tree.map(lambda x: x[None], edges).aggregate(x), "jax.vmap"),
    ],
)
def test_bad_input(call, words):
    with pytest.raises(InvalidArgumentError, match=words):
        call(Edges(SENDERS, RECEIVERS, 7, 7), PARAMS["places"])


def test_traced_ids_out_of_range_are_padding():
    def everything(edges):
        x = jnp.arange(7.0)
        ends = edges.at_senders(x, fill_value=9), edges.at_receivers(x, fill_value=8)
        return edges.senders, edges.receivers, *ends, edges.aggregate(x), edges.reversed().aggregate(x)

    found = run(True, everything, ids=(np.array([1, 7, 2, -5]), np.array([2, 0, 99, 1])))
    want = [[1, -1, -1, -1], [2, -1, -1, -1], [1, 9, 9, 9], [2, 8, 8, 8], np.eye(7)[2], 2 * np.eye(7)[1]]
    assert [x.tolist() for x in found] == [list(x) for x in want]


@pytest.mark.crossing(2)
@pytest.mark.usefixtures("_each_method")
def test_stacked_edges(traced):
    ids = np.stack([SENDERS, RECEIVERS]), np.stack([RECEIVERS, SENDERS])
    graphs = [Edges(*ends, 7, 7, max_edges=41) for ends in zip(*ids, strict=True)]
    stack = (
        jax.vmap(lambda *ends: Edges(*ends, 7, 7))(*ids)
        if traced
        else jax.tree.map(lambda *x: jnp.stack(x), *graphs)
    )
    again = pickle.loads(pickle.dumps(stack))
    assert (again.num_edges, again.num_senders) == (41, 7) and jax.tree.structure(
        again
    ) == jax.tree.structure(stack)
    got = jax.jit(jax.grad(lambda params: (jax.vmap(layer, (0, None))(again, params) ** 2).sum()))(PARAMS)
    want = jax.jit(jax.grad(lambda params: sum((layer(edges, params) ** 2).sum() for edges in graphs)))(
        PARAMS
    )
    assert_trees_close(got, want)


@pytest.mark.parametrize("kind", ["Auto", "Explicit", "Manual"])
def test_messages_on_a_mesh(kind):
    axis = jax.sharding.AxisType.Explicit if kind == "Explicit" else jax.sharding.AxisType.Auto
    mesh, edges = (
        jax.make_mesh((2,), ("x",), (axis,), devices=jax.devices()[:2]),
        Edges(SENDERS, RECEIVERS, 7, 7),
    )

    def loss(params):
        return (layer(edges, params) ** 2).sum()

    def per_device(params):
        return jax.lax.pmean(
            loss(params | {"places": jax.lax.pcast(params["places"], "x", to="varying")}), "x"
        )

    mapped = (
        jax.shard_map(per_device, mesh=mesh, in_specs=jax.P(), out_specs=jax.P())
        if kind == "Manual"
        else loss
    )
    assert_trees_close(jax.jit(jax.grad(mapped))(put(mesh, PARAMS, jax.P())), jax.jit(jax.grad(loss))(PARAMS))


def test_a_message_may_read_a_variable():
    scale, edges, x = xlaops.Variable(2.0), Edges(SENDERS, RECEIVERS, 7, 7), PARAMS["places"]
    assert_trees_close(edges.propagate(lambda x, *_: x * scale.value(), x), 2 * edges.aggregate(x))


def test_a_long_sum_of_messages_is_accurate():
    ids, x = jnp.zeros(3_000_000, np.int32), jnp.full(2, 0.1)
    total = jax.jit(lambda ids: Edges(ids, ids, 2, 2).propagate(lambda x, *_: x, x))(ids)
    assert_all_close(total, [300_000, 0], rtol=1e-3)


@pytest.mark.crossing(2)
@pytest.mark.parametrize("name", ["attention", "forces"])
def test_no_array_has_a_whole_row_for_each_edge(traced, name):
    ids, x = RNG.integers(7, size=(2, 100_000), dtype=np.int32), normal(7, 2, 128)

    def forces(edges, x):
        return jax.grad(lambda x: (edges.propagate(lambda a, b, _: jnp.sin(a * b), x, x) ** 2).sum())(x)

    def step(edges, x):
        edges = Edges(*edges, 7, 7) if traced else edges
        return jax.grad(lambda x: ((attention if name == "attention" else forces)(edges, x) ** 2).sum())(x)

    memory = jax.jit(step).lower(ids if traced else Edges(*ids, 7, 7), x).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 100_000 * x[0].nbytes / 2


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_pygs_own_layers():
    torch, layers = pytest.importorskip("torch"), pytest.importorskip("torch_geometric.nn")
    x, edges = normal(7, 6), Edges(SENDERS, RECEIVERS, 7, 7)
    ends, theirs = (
        torch.tensor(np.stack([SENDERS[REAL], RECEIVERS[REAL]])),
        torch.tensor(np.array(x), requires_grad=True),
    )
    transformer = layers.TransformerConv(6, 3, heads=2, root_weight=False, bias=False)
    network = torch.nn.Sequential(torch.nn.Linear(12, 6, bias=False), torch.nn.Tanh())

    def linear(layer, x):
        return x @ layer.weight.detach().numpy().T

    def attend(x):
        names = ("lin_query", "lin_key", "lin_value")
        query, key, value = (linear(getattr(transformer, name), x).reshape(7, 2, 3) for name in names)
        return edges.aggregate(value, "sum", edges.softmax(edges.dot(key, query) / 3**0.5)).reshape(7, 6)

    def convolve(x):
        return edges.propagate(
            lambda a, b, _: jnp.tanh(linear(network[0], jnp.hstack([b, a - b]))), x, x, how="mean"
        )

    for module, ours in (transformer, attend), (layers.EdgeConv(network, "mean"), convolve):
        want = module(theirs, ends)
        (slope,) = torch.autograd.grad((want**2).sum(), theirs)
        got, pull = jax.vjp(ours, x)
        assert_trees_close((got, pull(2 * got)[0]), (want.detach().numpy(), slope.numpy()))
