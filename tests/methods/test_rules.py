"""The method that each platform's rules pick, by name."""

import inspect
from unittest import mock

import jax
import numpy as np
import pytest
from jax.experimental.compute_on import compute_on

import xlaops
from tests.support import assert_all_close
from xlaops import math, nn
from xlaops._choice import platforms
from xlaops._compat import versions
from xlaops._pooling.methods import xla_windows

OLD = versions.OLD_CPU_COMPILER
OLD_COMPUTE_ON = "out_memory_spaces" not in inspect.signature(compute_on).parameters


@pytest.fixture(autouse=True)
def _a_tested_jaxlib(monkeypatch):
    monkeypatch.setattr(versions, "TESTED", True)


def array(*shape, dtype="float32"):
    return jax.ShapeDtypeStruct(shape, jax.numpy.dtype(dtype))


def pool(op, shape, *window, **options):
    return lambda x: op(x, *window, **options), array(*shape)


def scatter(how, table, count, dtype="float32"):
    op = getattr(xlaops, f"tensor_scatter_nd_{how}")
    arrays = array(*table, dtype=dtype), array(count, *table[1:], dtype=dtype), array(count, 1, dtype="int32")
    return lambda table, updates, index: op(table, index, updates), *arrays


def segment_max(rows, size, **options):
    return (
        lambda x, ids: math.unsorted_segment_max(x, ids, size, **options),
        array(*rows),
        array(rows[0], dtype="int32"),
    )


def variable(how, dtype):
    write = getattr(xlaops.state, f"scatter_{how}")
    return (
        lambda x, ids: write(xlaops.Variable(x), ids, 2),
        array(99, 4, dtype=dtype),
        array(5, dtype="int32"),
    )


def gradient(call):
    function, *arrays = call
    floats = [i for i, x in enumerate(arrays) if x.dtype != np.int32]
    return jax.value_and_grad(lambda *xs: function(*xs).sum(), floats), *arrays


def ordered(call):
    return xlaops.config.op_determinism()(call[0]), *call[1:]


WIDE, NARROW = (2, 16, 16, 32), (2, 16, 16, 3)
PICKS = [  # A call, a choice, and the methods of the CPU, the GPU and the TPU.
    (pool(nn.max_pool, WIDE, 3, 2, "SAME"), "window_max", "rows slices plain"),
    (pool(nn.max_pool, NARROW, 3, 2, "SAME"), "window_max", "borders slices plain"),
    (pool(nn.max_pool, (2, 64, 32), 3, 1, "SAME"), "window_max", "shifts slices plain"),
    (pool(nn.max_pool, (2, 9, 9, 9, 1), 3, 2, "SAME"), "pool_passes", "axis_by_axis grouped plain"),
    (pool(nn.max_pool, WIDE, 3, 2, "SAME"), "pool_input", "stored plain plain"),
    (pool(nn.max_pool, WIDE, 2, 2, "SAME"), "pool_input", "plain plain plain"),
    (gradient(pool(nn.max_pool, WIDE, 3, 2, "SAME", ties="split")), "tie_gradient", "phases phases plain"),
    (pool(nn.max_pool, WIDE, 2, 2, "VALID"), "window_max", f"{'slices' if OLD else 'native'} slices plain"),
    (pool(nn.avg_pool, WIDE, 2, 2, "VALID"), "window_sum", "native slices plain"),
    (pool(nn.max_pool, NARROW, 2, 2, "VALID"), "window_max", "slices slices plain"),
    (pool(nn.max_pool, NARROW, 3, 1, "SAME"), "pool_channels", "merged plain plain"),
    (pool(nn.max_pool, (2, 64, 4), 64, 1, "VALID"), "window_max", "levels blocks plain"),
    (pool(nn.avg_pool, (2, 640, 4), 64, 1, "SAME"), "window_sum", "levels levels plain"),
    (
        gradient(pool(nn.max_pool, WIDE, 3, 1, "SAME")),
        "max_gradient",
        "mirrored_rows mirrored_slices mirrored_slices",
    ),
    (gradient(pool(nn.max_pool, WIDE, 3, 2, "SAME")), "max_gradient", "phases phases padded_taps"),
    (gradient(pool(nn.max_pool, NARROW, 3, 2, "SAME")), "max_gradient", "flat_scatter phases padded_taps"),
    (gradient(pool(nn.avg_pool, NARROW, 3, 2, "SAME")), "sum_gradient", "phases phases plain"),
    (gradient(pool(nn.avg_pool, WIDE, 3, 1, "SAME")), "sum_gradient", "mirrored mirrored plain"),
    (scatter("update", (9999,), 99), "update", "sequential sorted sorted"),
    (scatter("update", (99, 16), 9999), "update", "plain plain plain"),
    (scatter("update", (99, 16), 9999), "write_winners", "gather gather gather"),
    (scatter("update", (300,), 2**18), "last_writers", "from_the_end plain plain"),
    (gradient(scatter("update", (2**20,), 2**18)), "update_masks", "tags plain plain"),
    (gradient(scatter("update", (2**20,), 2**18)), "update_gradient", "read_then_mask plain plain"),
    (gradient(scatter("update", (9,), 999)), "update_gradient", "send plain plain"),
    (scatter("add", (300, 50), 701), "scatter", "strips plain plain"),
    (scatter("add", (300, 48), 701), "scatter", "plain plain plain"),
    (scatter("add", (500, 64), 2**15, "bfloat16"), "half_sum", "chunks plain plain"),
    (scatter("add", (9999, 64), 16, "float16"), "half_sum", "paired_rows sorted_rows sorted_rows"),
    (scatter("add", (9999, 64), 99, "float16"), "half_sum", "marked_rows marked_rows marked_rows"),
    ((xlaops.gather, array(99, 8), array(9999, dtype="int32")), "read_rows", "spare_row canonical canonical"),
    ((xlaops.gather, array(9999, 8), array(99, dtype="int32")), "read_rows", "canonical canonical canonical"),
    (gradient(scatter("add", (40, 33), 90)), "row_loop", "masked plain plain"),
    (ordered(scatter("add", (40, 8), 90)), "ordered_sum", "sequential read_run_ends read_run_ends"),
    (ordered(scatter("add", (400,), 90)), "ordered_sum", "sequential plain plain"),
    (scatter("max", (40, 16), 90), "extremum", f"{'bits' if OLD else 'two_steps'} two_steps plain"),
    (ordered(scatter("max", (400,), 90)), "extremum", "two_steps signs plain"),
    (scatter("sub", (40,), 90), "scatter", "plain negated+plain plain"),
    (
        scatter("max", (40, 64), 2**15, "float16"),
        "extremum",
        f"{'chunks' if OLD else 'two_steps'} plain plain",
    ),
    (gradient(scatter("max", (300, 16), 140)), "tie_record", "beside_updates beside_updates beside_updates"),
    (gradient(scatter("max", (30, 16), 2**16)), "tie_counts", "8_bits plain plain"),
    (gradient(scatter("max", (30,), 140)), "tie_counts", "only_if_any plain plain"),
    (segment_max((99, 4), 9), "empty_segments", "where_identity from_no_key marked_first"),
    (segment_max((99, 4), 9, fill_value=0), "empty_segments", "where_identity from_no_key marked_first"),
    (variable("add", "bfloat16"), "half_variable", "plain runs scatter"),
    (variable("div", "float32"), "variable_rows", "touched_rows touched_rows touched_rows"),
    (variable("min", "float32"), "extremum", "two_steps signs native"),
]


def picked(call, choice, platform):
    rows = xlaops.methods.explain(*call, platform=platform)
    return "+".join(sorted({row.method for row in rows if row.choice == choice})) or "-"


@pytest.mark.parametrize(("call", "choice", "methods"), PICKS, ids=[f"{c}: {m}" for _, c, m in PICKS])
def test_picks(call, choice, methods):
    assert [picked(call, choice, platform) for platform in ("cpu", "gpu", "tpu")] == methods.split()


def test_each_platform_is_lowered_with_its_own_method():
    traced = jax.jit(lambda x: nn.max_pool(x, 3, 2, "SAME")).trace(array(*WIDE))
    texts = [traced.lower(lowering_platforms=(platform,)).as_text() for platform in ("cpu", "cuda", "tpu")]
    assert [("stablehlo.gather" in text, "reduce_window" in text) for text in texts] == [
        (True, False),
        (False, False),
        (False, True),
    ]


@pytest.mark.slow
def test_other_platforms_are_traced_only_if_they_are_lowered(monkeypatch):
    traced, reduce = [], xla_windows.reduce
    monkeypatch.setattr(xla_windows, "reduce", lambda *args: traced.append(1) or reduce(*args))

    def curvature(x):
        slope = jax.grad(lambda x: (nn.avg_pool(nn.max_pool(x, 3, 2, "SAME"), 2, 1, "SAME") ** 3).sum())
        return jax.jvp(slope, (x,), (x,))[1], jax.grad(lambda x: (slope(x) ** 2).sum())(x)

    x, program = np.random.default_rng(0).random((3, 1, 11, 2), np.float32), jax.jit(jax.vmap(curvature))
    with jax.default_device(jax.devices("cpu")[0]):
        expected = program(x)
        assert not traced
        exported = jax.export.export(program, platforms=("cpu", "cuda", "tpu"))(x)
        assert traced and "reduce_window" in exported.mlir_module()
        assert_all_close(exported.call(x), expected)
    with mock.patch.object(platforms, "present_device", return_value=mock.Mock(platform="tpu")):
        jax.clear_caches()  # The CPU's methods are now those that wait for the lowering.
        assert_all_close(program(x), expected, 1e-5)
    jax.clear_caches()


@pytest.mark.parametrize("pool", [nn.max_pool1d, nn.avg_pool1d])
def test_a_pool_on_the_host_of_an_accelerator_is_computed(pool):
    def both(x):
        return jax.value_and_grad(lambda x: pool(x, 2, 1, "VALID").sum())(x)

    if OLD_COMPUTE_ON:
        on_host = compute_on("device_host")(both)
    else:
        spaces = (jax.memory.Space.Device,) * 2
        on_host = compute_on(both, compute_type="device_host", out_memory_spaces=spaces)
    x = np.float32([2, 9, 4, 1, 0, 0, 0, 0, 0, 0, 0, 0, 7]).reshape(
        1, 13, 1
    )  # A shape that no jit has cached.
    with mock.patch.object(platforms, "present_device", return_value=mock.Mock(platform="gpu")):
        text = jax.jit(on_host).trace(x).lower(lowering_platforms=("cuda",)).as_text()
    assert text.count("stablehlo.slice") >= 2  # The taps of the CPU's method.


@pytest.mark.filterwarnings("ignore")
def test_an_untested_jaxlib_is_not_trusted_with_order(monkeypatch):
    monkeypatch.setattr(versions, "TESTED", False)
    assert picked(scatter("update", (9999,), 99), "update", "cpu") == "loop"
    assert picked(scatter("update", (999, 16), 99), "update", "cpu") == "plain"
    assert picked(ordered(scatter("add", (400,), 90)), "ordered_sum", "cpu") == "loop"
    assert picked(scatter("max", (400,), 90), "extremum", "cpu") == "plain"


@pytest.mark.parametrize(
    ("call", "choice", "method"),
    [
        (lambda x: xlaops.sparse.Edges([0, 1], [1, 1], 2, 2).aggregate(x), "edge_reduce", "prepared_short"),
        (lambda x: nn.max_pool1d(x, 2, 1, "SAME"), "fence", "call"),
    ],
)
def test_no_switch_hides_from_force_and_explain(call, choice, method):
    assert picked((call, array(2, 3)), choice, "cpu") == method
    with xlaops.methods.force("plain"):
        assert {row.method for row in xlaops.methods.explain(call, array(2, 3))} == {"plain"}


def test_a_symbolic_pool_is_explained():
    x = array(*jax.export.symbolic_shape("1, n, 2"))
    assert picked((lambda x: nn.avg_pool(x, 2, 2, "SAME"), x), "symbolic_pool", "cpu") == "plain"
