"""Data too big for one device: what the compiled programs send between devices, and that they stay right."""

import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

import xlaops
from tests.support import put
from xlaops import Variable, nn, state

P = jax.P
ROWS, WIDTH, COUNT = 4096, 8, 12
IDS = np.array([4095, 0, 1024, 7, 7, 2047, 2048, 3000, 7, 1023, 5, 4095], np.int32)
_COLLECTIVE = re.compile(
    r"= (.*?) (all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter)(?:-start)?\("
)


@pytest.fixture(params=[AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def mesh(request):
    return jax.make_mesh((4,), ("x",), (request.param,), devices=jax.devices("cpu"))


def cases(names, *quick):
    """All the names, of which only `quick` run by default."""
    return [pytest.param(name, marks=() if name in quick else pytest.mark.slow) for name in names]


def numbers(*shape):
    return np.random.default_rng(len(shape)).integers(1, 9, shape).astype(np.float32)


def traffic(compiled):
    """Returns the kind of each collective and the number of elements in its largest array."""
    return [
        (
            kind,
            max(
                math.prod(map(int, re.findall(r"\d+", dims))) for dims in re.findall(r"\[([\d,]*)\]", result)
            ),
        )
        for result, kind in _COLLECTIVE.findall(compiled.as_text())
    ]


def with_gradient(f):
    def both(*arrays):
        value, pull_back = jax.vjp(f, *arrays)
        return value, pull_back(value)

    return jax.jit(both)


def sharded_traffic(mesh, f, arrays, specs):
    """Checks the value and gradient of `f` against one device, and returns the traffic and the results."""
    placed = [put(mesh, x, spec) for x, spec in zip(arrays, specs, strict=True)]
    compiled = with_gradient(f).lower(*placed).compile()
    results = compiled(*placed)
    for got, expected in zip(
        jax.tree.leaves(results), jax.tree.leaves(with_gradient(f)(*arrays)), strict=True
    ):
        np.testing.assert_allclose(got, expected, rtol=1e-5)
    return traffic(compiled), results


def test_the_reader_sees_a_gathered_table(mesh):
    table = put(mesh, numbers(ROWS, WIDTH), P("x"))
    compiled = jax.jit(lambda t: t + 1, out_shardings=jax.NamedSharding(mesh, P())).lower(table).compile()
    assert traffic(compiled) == [("all-gather", ROWS * WIDTH)]


TABLE_OPS = {
    "gather": lambda t, u: xlaops.gather(t, IDS) * u,
    "gather_nd": lambda t, u: xlaops.gather_nd(t, np.stack([IDS, IDS % WIDTH], -1)) * u[:, 0],
    "embedding_lookup": lambda t, u: nn.embedding_lookup(t, IDS, max_norm=10.0) * u,
    "add_elements": lambda t, u: xlaops.tensor_scatter_nd_add(t, np.stack([IDS, IDS % WIDTH], -1), u[:, 0]),
    **{
        mode: lambda t, u, mode=mode: getattr(xlaops, f"tensor_scatter_nd_{mode}")(t, IDS[:, None], u)
        for mode in ("update", "add", "sub", "mul", "div", "min", "max")
    },
}


@pytest.mark.parametrize("name", cases(TABLE_OPS, "gather", "update", "add", "max"))
def test_a_row_sharded_table_moves_only_indices_and_rows(mesh, name):
    arrays = numbers(ROWS, WIDTH), numbers(COUNT, WIDTH)
    moved, (_, (table_gradient, _)) = sharded_traffic(mesh, TABLE_OPS[name], arrays, (P("x"), P()))
    assert max(size for _, size in moved) <= COUNT * WIDTH, moved
    assert table_gradient.sharding.shard_shape((ROWS, WIDTH)) == (ROWS // 4, WIDTH)


def test_a_lookup_with_sharded_ids_moves_only_indices_and_rows(mesh):
    def both(table, ids):
        rows, pull_back = jax.vjp(lambda t: nn.embedding_lookup(t, ids), table)
        return rows, pull_back(rows)[0]

    host = numbers(ROWS, WIDTH)
    placed = put(mesh, host, P("x")), put(mesh, IDS, P("x"))
    compiled = jax.jit(both).lower(*placed).compile()
    assert max(size for _, size in traffic(compiled)) <= COUNT * WIDTH, traffic(compiled)
    rows, gradient = compiled(*placed)
    np.testing.assert_array_equal(rows, host[IDS])
    np.testing.assert_array_equal(gradient, host * np.bincount(IDS, minlength=ROWS)[:, None])


@pytest.mark.parametrize(
    ("mode", "dtype"),
    [
        ("add", np.float32),
        ("add", jnp.bfloat16),
        *(pytest.param(mode, np.float32, marks=pytest.mark.slow) for mode in ("update", "max", "div")),
    ],
)
def test_a_row_sharded_variable_stays_where_it_is(mesh, mode, dtype):
    host = numbers(ROWS, WIDTH).astype(dtype)
    table, plain = Variable(put(mesh, host, P("x"))), Variable(host)

    def step(variable, ids):
        getattr(state, f"scatter_{mode}")(variable, ids, variable.sparse_read(ids) + 1)

    step(table, IDS)
    compiled = jax.jit(step).lower(table, IDS).compile()
    assert max(size for _, size in traffic(compiled)) <= COUNT * WIDTH, traffic(compiled)
    assert compiled.memory_analysis().temp_size_in_bytes < host.nbytes // 4
    compiled(table, IDS)
    step(plain, IDS)
    step(plain, IDS)
    np.testing.assert_array_equal(table.numpy(), plain.numpy())
    assert table.assign(host).assign_add(host).value().sharding.shard_shape(host.shape) == (ROWS // 4, WIDTH)


POOLS = {
    "max_3_1": lambda x: nn.max_pool3d(x, 3, 1, "SAME"),
    "max_3_2": lambda x: nn.max_pool3d(x, 3, 2, "SAME"),
    "max_2_2": lambda x: nn.max_pool3d(x, 2, 2, "VALID"),
    "max_5_1": lambda x: nn.max_pool3d(x, 5, 1, "SAME"),
    "max_split": lambda x: nn.max_pool3d(x, (3, 2, 1), 1, "SAME", ties="split"),
    "avg_3_1": lambda x: nn.avg_pool3d(x, 3, 1, "SAME"),
    "avg_3_2": lambda x: nn.avg_pool3d(x, 3, 2, "SAME"),
    "avg_2_2": lambda x: nn.avg_pool3d(x, 2, 2, "VALID"),
}


@pytest.mark.crossing(8)
@pytest.mark.parametrize("channels", cases([2, 16], 16))
@pytest.mark.parametrize("name", cases(POOLS, "max_3_2", "avg_3_1"))
def test_a_volume_sharded_in_depth_moves_only_halos(mesh, name, channels):
    volume = numbers(1, 256, 4, 4, channels)
    moved, (pooled, _) = sharded_traffic(mesh, POOLS[name], [volume], [P(None, "x")])
    halo = 4 * 8 * 8 * channels  # Four padded planes; each device holds 64.
    assert moved or name.endswith("2_2")  # Only windows that tile the volume need no halo.
    assert all(kind == "collective-permute" and size <= halo for kind, size in moved), moved
    assert pooled.sharding.shard_shape(pooled.shape)[1] == pooled.shape[1] // 4


LOCAL_POOLS = POOLS | {"adaptive": lambda x: nn.adaptive_max_pool(x, 3)}


@pytest.mark.crossing(10)
@pytest.mark.parametrize("spec", [P("x"), P(None, None, None, None, "x")], ids=["batch", "channel"])
@pytest.mark.parametrize("name", cases(LOCAL_POOLS, "max_2_2"))
def test_pools_sharded_by_batch_or_channel_do_not_communicate(mesh, name, spec):
    assert sharded_traffic(mesh, LOCAL_POOLS[name], [numbers(4, 4, 4, 4, 16)], [spec])[0] == []


@pytest.mark.parametrize("stride", [1, 2])
def test_a_convolution_sharded_by_batch_moves_only_its_filters_gradient(mesh, stride):
    x, w = numbers(4, 101, 99, 2) % 2, numbers(3, 3, 2, 3) % 2
    moved, _ = sharded_traffic(mesh, lambda x, w: nn.conv2d(x, w, stride, "SAME"), [x, w], [P("x"), P()])
    assert moved and all(kind == "all-reduce" and size <= 2 * w.size for kind, size in moved), moved


def test_a_depthwise_convolution_sharded_by_channel_does_not_communicate(mesh):
    arrays, specs = [numbers(2, 9, 8, 8), numbers(3, 3, 1, 8)], [P(None, None, None, "x")] * 2
    assert sharded_traffic(mesh, lambda x, w: nn.conv2d(x, w, 1, "SAME"), arrays, specs)[0] == []


def test_argmax_and_unpool_sharded_by_batch_do_not_communicate(mesh):
    def unpooled(x):
        return nn.max_unpool(*nn.max_pool_with_argmax(x, 2, 2, "VALID"), x.shape)

    assert sharded_traffic(mesh, unpooled, [numbers(4, 4, 4, 2)], [P("x")])[0] == []


@pytest.mark.parametrize(
    "name", cases(["gather", "update", "add", "mul", "max", "segment_sum", "segment_max"], "gather", "add")
)
def test_indexing_sharded_by_channel_does_not_communicate(mesh, name):
    def segments(table, updates):
        return getattr(xlaops.math, f"unsorted_{name}")(updates, IDS % 3, 3)

    arrays = numbers(ROWS, WIDTH), numbers(COUNT, WIDTH)
    assert sharded_traffic(mesh, TABLE_OPS.get(name, segments), arrays, [P(None, "x")] * 2)[0] == []


@pytest.mark.parametrize("name", cases(["gather", "update", "add", "max"], "max"))
def test_indexing_mapped_over_a_sharded_batch_does_not_communicate(mesh, name):
    arrays = numbers(4, ROWS, WIDTH), numbers(4, COUNT, WIDTH)
    assert sharded_traffic(mesh, jax.vmap(TABLE_OPS[name]), arrays, [P("x")] * 2)[0] == []
