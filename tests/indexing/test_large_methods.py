"""The methods that only large or wide scatters reach, against NumPy, under each transformation."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import xlaops
from tests.support import cpu_methods
from xlaops._compat.versions import OLD_CPU_COMPILER, TESTED

P = jax.P


def draw(rng, shape, dtype, high=4):
    return rng.integers(-high, high, shape).astype(dtype)


def expected(how, table, rows, updates, cotangent):
    """The value and both gradients, from `ufunc.at`, which applies updates one by one."""
    dtype = table.dtype
    table, updates, cotangent = (x.astype(np.float32) for x in (table, updates, cotangent))
    good = np.flatnonzero((rows >= 0) & (rows < len(table)))
    rows, value, for_table, for_updates = rows[good], table.copy(), cotangent.copy(), np.zeros_like(updates)
    if how == "update":
        last = np.full(len(table), -1)
        np.maximum.at(last, rows, good)
        written = last >= 0
        value[written], for_table[written] = updates[last[written]], 0
        for_updates[last[written]] = cotangent[written]
    elif how == "add":
        np.add.at(value, rows, updates[good])
        for_updates[good] = cotangent[rows]
    else:
        with np.errstate(invalid="ignore"):
            getattr(np, f"{how}imum").at(value, rows, updates[good])
        won, ties = updates[good] == value[rows], (table == value).astype(np.float32)
        np.add.at(ties, rows, won)
        shares = cotangent / np.maximum(ties, 1)
        for_table, for_updates[good] = shares * (table == value), shares[rows] * won
    return [x.astype(dtype) for x in (value, for_table, for_updates)]


def with_gradient(how):
    def run(table, rows, updates, cotangent):
        def op(table, updates):
            return getattr(xlaops, f"tensor_scatter_nd_{how}")(table, rows[:, None], updates, "IGNORE")

        value, pull_back = jax.vjp(op, table, updates)
        return op(table, updates), value, *pull_back(cotangent)

    return run


def assert_right(how, found, arguments):
    value, *gradients = expected(how, *arguments)
    for got, want in zip(found, (value, value, *gradients), strict=True):
        assert got.dtype == want.dtype
        np.testing.assert_array_equal(np.asarray(got, np.float32), want.astype(np.float32))


def arguments_of(shape, count, dtype, seed=0):
    rng = np.random.default_rng(seed)
    table, updates = draw(rng, shape, dtype), draw(rng, (count, *shape[1:]), dtype)
    for array in (table, updates):
        array.flat[rng.integers(array.size, size=9)] = [np.nan, np.inf, -np.inf] * 3
    return table, rng.integers(-2, shape[0] + 2, count).astype(np.int32), updates, draw(rng, shape, dtype, 99)


METHODS = {
    "last_writers=from_the_end": ("update", (300,), 300_001, np.float32),
    "last_writers=from_the_end wide": ("update", (50, 8), 262_145, np.float32),
    "update_masks=tags": ("update", (2**20 + 3,), 400_003, np.float32),
    "row_loop=masked update": ("update", (40, 24), 90, np.float32),
    "row_loop=masked add": ("add", (40, 33), 90, np.float32),
    "half_sum=chunks": ("add", (500, 33), 65_003, jnp.bfloat16),
    f"extremum={'chunks' if OLD_CPU_COMPILER else 'two_steps'}": ("max", (500, 40), 53_001, np.float16),
    "tie_record=beside_updates max": ("max", (300, 16), 140, np.float32),
    "tie_record=beside_updates min": ("min", (300, 2, 5), 140, jnp.bfloat16),
    "scatter=strips add": ("add", (300, 50), 701, np.float32),
    "scatter=strips update": ("update", (900, 11, 2), 1501, np.float32),
    "scatter=strips min": ("min", (300, 22), 1501, np.float32),
    "half_sum=chunks in halves": ("add", (500, 38), 56_003, jnp.bfloat16),
    "tie_record=plain": ("min", (30, 17), 140, np.float32),
}


@pytest.mark.slow
@pytest.mark.parametrize("rules", ["cpu", "gpu"])
@pytest.mark.parametrize("method", METHODS)
def test_value_and_gradient(method, rules):
    how, *sizes = METHODS[method]
    arguments = arguments_of(*sizes)
    assert not TESTED or method.split()[0] in cpu_methods(with_gradient(how), *arguments)
    with xlaops.methods.force(rules):
        assert_right(how, jax.jit(with_gradient(how))(*arguments), arguments)


def over_devices(f):
    mesh = jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Auto,), devices=jax.devices()[:2])
    one = lambda *xs: [y[None] for y in f(*(x[0] for x in xs))]  # noqa: E731
    return jax.shard_map(one, mesh=mesh, in_specs=P("x"), out_specs=P("x"))


@pytest.mark.crossing(14)
@pytest.mark.slow
@pytest.mark.parametrize("mapped", [jax.vmap, over_devices])
@pytest.mark.parametrize("method", METHODS)
def test_mapped(method, mapped):
    if mapped is over_devices and jax.device_count() < 2:
        pytest.skip("It needs two devices.")
    how, *sizes = METHODS[method]
    cases = [arguments_of(*sizes, seed) for seed in (1, 2)]
    cases[1][1].sort()  # One case must read all of its updates.
    found = jax.jit(mapped(with_gradient(how)))(*map(np.stack, zip(*cases, strict=True)))
    for i, arguments in enumerate(cases):
        assert_right(how, [np.asarray(x)[i] for x in found], arguments)


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_forward_mode_is_the_transpose(method):
    how, *sizes = METHODS[method]
    table, rows, updates, cotangent = arguments_of(*sizes)

    @jax.jit
    def pulled_back_through_jvp(table, rows, updates, cotangent):
        op = lambda t, u: getattr(xlaops, f"tensor_scatter_nd_{how}")(t, rows[:, None], u, "IGNORE")  # noqa: E731
        value, push = jax.linearize(op, table, updates)
        tangent = jax.jvp(op, (table, updates), (cotangent, jnp.zeros_like(updates)))[1]
        return value, value, tangent, jax.linear_transpose(push, table, updates)(cotangent)[1]

    found = pulled_back_through_jvp(table, rows, updates, cotangent)
    assert_right(how, found, (table, rows, updates, cotangent))


@pytest.mark.parametrize("first_writer", [None, 0, 1, 37_856, 37_857, 234_464, 234_465])
def test_a_slot_that_only_one_early_update_writes(first_writer):
    table, rows, updates, cotangent = arguments_of((300,), 300_001, np.float32)
    rows[rows == 7] = 8
    if first_writer is not None:
        rows[first_writer], updates[first_writer] = 7, 42
    arguments = table, rows, updates, cotangent
    assert_right("update", jitted_update(*arguments), arguments)


jitted_update = jax.jit(with_gradient("update"))


@pytest.mark.parametrize("slots_used", [1, 100, 5000])
def test_tags_survive_heavy_duplicates(slots_used):
    table, rows, updates, cotangent = arguments_of((2**20 + 3,), 400_003, np.float32)
    arguments = table, rows % (slots_used + 1) - 1, updates, cotangent
    assert_right("update", jitted_update(*arguments), arguments)


def test_chunked_half_precision_sums_round_as_one_sequential_sum():
    rng = np.random.default_rng(0)
    table, updates = (rng.standard_normal((n, 33)).astype(np.float16) for n in (5, 65_003))
    arguments = table, rng.integers(5, size=65_003), updates, table
    assert "half_sum=chunks" in cpu_methods(with_gradient("add"), *arguments)
    assert_right("add", jax.jit(with_gradient("add"))(*arguments), arguments)


@pytest.mark.parametrize(("how", "negative"), [("max", False), ("min", True)])
def test_wide_extrema_order_the_two_zeros(how, negative):
    table = np.array([[0.0, -0.0] * 8], np.float32)
    result = getattr(xlaops, f"tensor_scatter_nd_{how}")(table, [[0]], -table)
    assert (np.signbit(result) == negative).all()


@pytest.mark.parametrize("width", [16, 31, 74] if OLD_CPU_COMPILER else [8, 16, 31, 74])
def test_gathering_short_rows_keeps_every_bit(width):
    bits = np.random.default_rng(0).integers(2**32, size=(64, width), dtype=np.uint32)
    bits[:, :3] = [1, 0x80000000, 0x7F800001]  # A subnormal, -0.0 and a signalling NaN.
    rows = np.arange(64)[::-1]
    assert "row_loop=masked" in cpu_methods(xlaops.gather, bits.view(np.float32), rows)
    np.testing.assert_array_equal(
        np.asarray(xlaops.gather(bits.view(np.float32), rows)).view(np.uint32), bits[rows]
    )


@pytest.mark.parametrize(
    "program",
    [
        lambda x: xlaops.nn.max_pool_with_argmax(x.reshape(1, 8, 8, 1), 2, 2, "VALID"),
        jax.grad(lambda x: xlaops.math.unsorted_segment_max(x, np.arange(64) % 40, 40).sum()),
    ],
    ids=["winners", "ties"],
)
def test_the_compiler_does_not_evaluate_paired_reductions_of_constants(program):
    """It would take ten seconds for a million elements."""
    with jax.default_device(jax.devices("cpu")[0]):
        compiled = jax.jit(lambda: program(np.arange(64, dtype=np.float32))).lower().compile()
    assert re.search(r"= \(.*\) reduce\(", compiled.as_text())
