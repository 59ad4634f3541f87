"""Each method on drawn layers, against the reference: exact sums, NaN and infinity, and rounding."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import xlaops
from tests.convolution.support import METHODS, STEPS, Layer, drawn, running
from tests.support import SEEDS, slow_unless
from xlaops._choice.thresholds import CPU
from xlaops._convolution.methods import blocks, cells, costs, grid, kernels, planar, planes
from xlaops._convolution.plan import Plan
from xlaops._windows.geometry import Axis

each_method = pytest.mark.parametrize("method", METHODS)


def seeds(quick, count=SEEDS.stop):
    return pytest.mark.parametrize("seed", [slow_unless(seed < quick, seed) for seed in range(count)])


def generator(method, seed, test):
    return np.random.default_rng([METHODS.index(method), seed, test])


@pytest.mark.crossing(16, 48)
@each_method
@seeds(2)
def test_sums_of_small_integers_are_exact(method, seed):
    layer = drawn(rng := generator(method, seed, 0), method)
    with running(method, rng):
        found = layer.run()
    for got, want in zip(found, layer.expected(), strict=True):
        np.testing.assert_array_equal(got, want, strict=True)


@pytest.mark.crossing(8, 40)
@each_method
@seeds(1)
def test_nan_and_infinity_reach_only_their_own_windows(method, seed):
    """They go in the forward convolution's input, or in its output's gradient. Corners are hardest."""
    layer = drawn(rng := generator(method, seed, 1), method, ("float32", "bfloat16"))
    sides = [layer.x, layer.cotangent][:: 1 if layer.op == "convolution" else -1]
    sides[seed % 2].flat[[0, -1, rng.integers(sides[seed % 2].size)]] = rng.permutation(
        [np.nan, np.inf, -np.inf]
    )
    with running(method, rng):
        found = layer.run()
    for step, (got, want) in enumerate(zip(found, layer.expected(), strict=True)):
        got, want = np.float32(got), np.float32(want)
        finite = np.isfinite(want)
        if step == 2 and seed % 2:  # An output's gradient may meet the padding, so any tap of its channel.
            each = np.moveaxis(sides[1], 1 if layer.options["data_format"][1] == "C" else -1, 0)
            finite &= np.isfinite(np.float32(each)).reshape(len(each), -1).all(1)
        np.testing.assert_array_equal(got[finite], want[finite])
        assert not np.isfinite(got[~np.isfinite(want)]).any()


@pytest.mark.crossing(2, 16)
@each_method
@seeds(1, 3)
def test_rounding_is_that_of_a_direct_sum(method, seed):
    """The input's magnitudes differ widely, so that a cell would show in a window that is not its own."""
    layer = drawn(rng := generator(method, seed, 2), method, ("float32",))
    layer.x, layer.w, layer.cotangent = (
        np.float32(rng.normal(size=a.shape)) for a in (layer.x, layer.w, layer.cotangent)
    )
    layer.x *= np.float32(10.0 ** rng.choice([0, 0, 0, 6], layer.x.shape))
    sizes = Layer(
        layer.op, layer.options, abs(layer.x), np.ones_like(layer.w), np.ones_like(layer.cotangent)
    ).expected()
    with running(method, rng):
        found = layer.run()
    # A filter's gradient is measured against all of its channel's cells.
    sizes = (*sizes[:2], sizes[2].max(tuple(range(layer.w.ndim - 2)), keepdims=True))
    for got, want, size in zip(found, layer.expected(), sizes, strict=True):
        assert (abs(got - want) <= 16 * np.finfo(np.float32).eps * size).all()


@pytest.mark.parametrize("method", ["cpu", "gpu"])
def test_nan_stays_in_its_group_of_a_small_filters_gradient(method):
    ones = np.ones((1, 3, 4), np.float32)
    layer = Layer("convolution", {}, ones, ones[:, :2], ones * np.float32([np.nan, 1, 1, 1]))
    with xlaops.methods.force(method):
        np.testing.assert_array_equal(layer.run()[2], [[[np.nan, 3, 3, 3]] * 2])


@pytest.mark.parametrize("method", ["winograd", "blocks"])
def test_a_finite_result_stays_finite(method):
    x, w = np.full((2, 8, 1), 3e38, np.float32), np.float32([0.25, -0.5, 0.5]).reshape(3, 1, 1)
    options = {"padding": "VALID", "precision": "default"}
    layer = Layer("convolution", options, x, w, np.full((2, 6, 1), 2.0**-8, np.float32))
    with running(method, np.random.default_rng(0)):
        found = layer.run()
    for got, want in zip(found, layer.expected(), strict=True):
        np.testing.assert_allclose(got, want, 1e-6)


@pytest.mark.parametrize(
    ("length", "ins", "channels"), [(2**17, 16, 16), (2**20, 16, 16), (2**20, 1, 16), (2**22, 1, 1)]
)
def test_a_long_signals_filter_gradient_keeps_its_digits(length, ins, channels):
    x, w = np.full((1, length, channels), 0.1, np.float32), np.ones((3, ins, channels), np.float32)
    layer = Layer("convolution", {"padding": "VALID"}, x, w, np.ones((1, length - 2, channels), np.float32))
    np.testing.assert_allclose(layer.run()[2], (length - 2) * float(x.flat[0]), 2e-5)


@pytest.mark.parametrize("sizes", [(2**17,), (2**19,), (362, 362), (50, 50, 50)])
@pytest.mark.parametrize("channels", [1, 3])
def test_so_do_the_taps_that_miss_a_nan(sizes, channels):
    """A piece with a NaN is summed in another way. Only the first tap reads the corner."""
    x, w = (
        np.full(shape, 0.1, np.float32) for shape in ((1, *sizes, channels), (*[3] * len(sizes), channels, 2))
    )
    x.flat[0], y = np.nan, np.ones((1, *(size - 2 for size in sizes), 2), np.float32)
    with xlaops.methods.force({STEPS[2]: "patches"}):
        found = np.ravel(Layer("convolution", {"padding": "VALID"}, x, w, y).run()[2])
    assert np.isnan(found[:2]).all()
    np.testing.assert_allclose(found[2:], y.size / 2 * float(x.flat[1]), 2e-5)


@pytest.mark.parametrize(("ins", "outs"), [(3, 3), (16, 1), (1, 2), (2, 8), (8, 2)])
def test_so_does_that_of_one_cell_with_channels_first(ins, outs):
    x, y = np.full((1, ins, 2**19), 0.1, np.float32), np.ones((1, outs, 2**19), np.float32)
    layer = Layer("convolution", {"data_format": "NCW"}, x, np.ones((1, ins, outs), np.float32), y)
    np.testing.assert_allclose(layer.run()[2], 2**19 * float(x.flat[0]), 1e-4)


@pytest.mark.parametrize(("ins", "outs"), [(1, 1), (3, 1), (1, 2)])
def test_so_does_one_of_a_symbolic_length(ins, outs):
    x, w = np.full((1, 2**20, ins), 0.1, np.float32), np.ones((3, ins, outs), np.float32)
    slope = jax.jit(jax.grad(lambda w, x: xlaops.nn.convolution(x, w).sum()))
    signal = jax.ShapeDtypeStruct(jax.export.symbolic_shape(f"1, n, {ins}", constraints=["n >= 3"]), x.dtype)
    found = jax.export.export(slope)(w, signal).call(w, x)
    np.testing.assert_allclose(found, (2**20 - 2) * float(x.flat[0]), 2e-5)


def whole_numbers(sizes, taps, ins, outs, **options):
    rng = np.random.default_rng(0)
    x, w = (np.float32(rng.integers(-2, 3, shape)) for shape in ((2, *sizes, ins), (*taps, ins, outs)))
    y = np.float32(rng.integers(-2, 3, xlaops.reference.convolution(x, w, **options).shape))
    return Layer("convolution", options, x, w, y)


@pytest.mark.parametrize(("sizes", "taps"), [((2051,), (11,)), ((37, 41), (3, 5))])
def test_the_loop_over_taps_takes_counts_that_do_not_divide(sizes, taps):
    layer = whole_numbers(sizes, taps, 2, 3, padding="SAME")
    layer.x.flat[[0, -1]] = np.nan
    with running("plain", np.random.default_rng(0)):
        found = layer.run()
    for got, want in zip(found, layer.expected(), strict=True):
        np.testing.assert_array_equal(got, want, strict=True)


@pytest.mark.parametrize("sizes", [(19,), (9, 8), (6, 7, 8)])
def test_the_1d_kernel_takes_any_rank(sizes, monkeypatch):
    layer = whole_numbers(sizes, (3, 2, 3)[: len(sizes)], 32, 33, strides=2, padding="SAME", dilations=2)
    ranks, native = [], kernels.native
    monkeypatch.setattr(planar, "_CACHED", 0)
    monkeypatch.setattr(
        kernels, "native", lambda plan, *xs: (ranks.append(len(plan.axes)), native(plan, *xs))[1]
    )
    monkeypatch.setattr(
        blocks, "options", lambda plan, _: [blocks.Spelling(1, tuple(a.spacing for a in plan.axes), False)]
    )
    with xlaops.methods.force(dict.fromkeys(STEPS[:2], "blocks")):
        found = layer.run()
    assert ranks == [1, 1]
    for got, want in zip(found, layer.expected(), strict=True):
        np.testing.assert_array_equal(got, want, strict=True)


@pytest.mark.parametrize("unfolds", [False, True])
def test_spare_columns_leave_no_trace(unfolds, monkeypatch):
    layer = whole_numbers((9, 8), (3, 3), 15, 12, padding="SAME")
    layer.x[0, 0, 0] = np.nan
    columns, filters = [], blocks._filters
    monkeypatch.setattr(costs, "WIDE_VECTORS", False)
    monkeypatch.setattr(costs, "MULTIPLY", 1.7)
    monkeypatch.setattr(blocks, "options", lambda *_: [blocks.Spelling(1, (1, 1), unfolds)])
    monkeypatch.setattr(blocks, "_filters", lambda *args: (columns.append(args[2]), filters(*args))[1])
    with xlaops.methods.force(dict.fromkeys(STEPS[:2], "blocks")):
        found = layer.run()
    assert columns == [16, 16]
    for got, want in zip(found, layer.expected(), strict=True):
        np.testing.assert_array_equal(got, want, strict=True)


@pytest.mark.parametrize(
    ("before", "expected"), [(1, [0, 1, 2, 3, 0]), (-1, [2, 3, 0]), (2, [0, 0, 1]), (-4, [0]), (3, [0, 0])]
)
def test_padding_may_crop_at_either_end(before, expected):
    plan = Plan(1, 1, 2, 1, (Axis(1, 3, len(expected), 1, 1, 1, before),), channels_first=True)
    np.testing.assert_array_equal(planes._padded(plan, np.float32([[[1, 2, 3]] * 2])), [[[expected] * 2]])


@pytest.mark.parametrize(("strides", "dilations"), [(2, 1), (3, 2), (5, 3)])
@pytest.mark.parametrize("sizes", [(23,), (12, 11)])
def test_exchanged_strides_skip_the_cells_between_windows(sizes, strides, dilations):
    layer = whole_numbers(sizes, (2,) * len(sizes), 3, 4, strides=strides, padding=1, dilations=dilations)
    layer.x.flat[::17] = np.nan
    with xlaops.methods.force({STEPS[2]: "exchange"}):
        assert "exchange" in [row.method for row in xlaops.methods.explain(layer.step, *layer.arrays)]
        np.testing.assert_array_equal(layer.run()[2], layer.expected()[2], strict=True)


@pytest.mark.parametrize("elements", [300, CPU.piece_elements])
@pytest.mark.parametrize(
    ("sizes", "taps", "ins", "strides", "dilations"),
    [((2051,), (3,), 2, 1, 2), ((23, 20), (5, 3), 1, (2, 3), 1), ((7, 6, 9), (3, 3, 3), 1, 2, (1, 1, 2))],
)
def test_planes_sum_a_filters_gradient(sizes, taps, ins, strides, dilations, elements, monkeypatch):
    rng, layout = np.random.default_rng(0), "NC" + "DHW"[-len(sizes) :]
    options = {"strides": strides, "padding": "SAME", "dilations": dilations, "data_format": layout}
    x, w = (np.float32(rng.integers(-2, 3, shape)) for shape in ((3, 4 * ins, *sizes), (*taps, ins, 8)))
    y = np.float32(rng.integers(-2, 3, xlaops.reference.convolution(x, w, **options).shape))
    x.flat[[0, -1]] = np.nan
    layer = Layer("convolution", options, x, w, y)
    monkeypatch.setattr(grid, "CPU", dataclasses.replace(CPU, piece_elements=elements))
    monkeypatch.setattr(planes, "CPU", grid.CPU)
    with xlaops.methods.force({STEPS[2]: "planes"}):
        rows = xlaops.methods.explain(layer.step, *layer.arrays)
        assert (STEPS[2], "planes") in [(row.choice, row.method) for row in rows]
        np.testing.assert_array_equal(layer.run()[2], layer.expected()[2], strict=True)


@pytest.mark.parametrize("padding", [[[9, 0]], [[0, 9]], [[4, 7]]])
def test_product_planes_take_padding_that_is_larger_than_a_plane(padding):
    layer = whole_numbers((2,), (3,), 3, 2, padding=padding, dilations=4)
    with running("product_planes", np.random.default_rng(0)):
        found = layer.run()
    for got, want in zip(found, layer.expected(), strict=True):
        np.testing.assert_array_equal(got, want, strict=True)


@pytest.mark.crossing(2, 6)
@each_method
@seeds(1, 2)
def test_float64(method, seed):
    layer = drawn(rng := generator(method, seed, 3), method, ("float64",))
    layer.x += 2.0**-30
    with jax.enable_x64(), running(method, rng):
        found = layer.run()
    for got, want in zip(found, layer.expected(), strict=True):
        np.testing.assert_array_equal(got, want, strict=True)


@pytest.mark.parametrize("groups", [1, 3])
@pytest.mark.parametrize("ends", [(1, 2), (0, 0), (-2, -1), (-1, 2), (2, -3)])
def test_patches_are_copied_a_row_of_cells_at_a_time(ends, groups, monkeypatch):
    monkeypatch.setattr(cells, "WIDE_VECTORS", True)
    x = np.arange(2 * 6 * 11 * 8 * groups, dtype=np.float32).reshape(2, 6, 11, -1) + 1
    axes = (Axis(1, 6, 6, 3, 1, 1, 1), Axis(2, 11, 9 + sum(ends), 3, 1, 1, ends[0]))
    assert cells.run_length(axes, 8, groups) == 24
    padded = np.pad(x, ((0, 0), (1, 1), (3, 3), (0, 0)))[:, :, 3 - ends[0] : 14 + ends[1]]
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (1, 2)).reshape(-1, groups, 8, 9)
    expected = windows.transpose(1, 0, 3, 2).reshape(groups, -1, 72)
    np.testing.assert_array_equal(jax.jit(lambda x: cells.unfolded(x, axes, groups))(x), expected)


@pytest.mark.parametrize("layout", ["NHWC", "NCHW"])
@pytest.mark.parametrize("weight", [1, 2])
@each_method
def test_a_loop_that_reads_a_layers_input_and_result_overwrites_neither(method, weight, layout):
    """Before JAX 0.12 it may, if it also reads the input through a fence. A weight of 1 leaves only that."""
    x = np.float32(np.random.default_rng(0).integers(-9, 9, (2, 40, 40)))
    x = np.expand_dims(x, layout.index("C"))

    @jax.jit
    def program(x):
        x = jnp.sort(x, 2)  # Sorts keep the arrays apart from the program's argument and result.
        y = xlaops.nn.conv2d(x, np.full((1, 1, 1, 1), weight, np.float32), 1, "VALID", layout)
        return jnp.sort(x - y[:, :, ::-1], 2)[:, :, 1:]

    with xlaops.methods.force({STEPS[0]: method}), jax.default_matmul_precision("default"):
        found = program(x)
    x = np.sort(x, 2)
    np.testing.assert_array_equal(found, np.sort(x - weight * x[:, :, ::-1], 2)[:, :, 1:])
