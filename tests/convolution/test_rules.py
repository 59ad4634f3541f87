"""Which method a layer gets, and what that costs in memory and in code."""

import functools
import math
import re

import jax
import jax.numpy as jnp
import pytest

import xlaops
from bench import convolutions
from bench.contender import BOTH
from bench.layers import Layer
from tests.convolution.support import STEPS
from tests.support import slow_unless
from xlaops._choice.thresholds import CPU
from xlaops._compat import processor
from xlaops._compat.versions import OLD_CPU_COMPILER
from xlaops._convolution.methods.products import is_narrow


def step_of(layer):
    shapes = (jax.ShapeDtypeStruct(shape, jnp.dtype(layer.dtype)) for shape in layer.shapes)
    return functools.partial(convolutions.step, convolutions.ours, layer, BOTH), *shapes


def methods(layer, platform="cpu", precision="default"):
    with jax.default_matmul_precision(precision):
        found = {row.choice: row.method for row in xlaops.methods.explain(*step_of(layer), platform=platform)}
    return " ".join(found[step] for step in STEPS)


def test_numpy_names_the_features_that_the_estimates_read():
    assert {"AVX512F", "AVX512BF16"} <= processor._FEATURES.keys()


WIDE = Layer("wide", 8, (28, 28), 128, 128)


@pytest.mark.parametrize(
    ("layer", "expected"),
    [
        (WIDE, "winograd winograd winograd"),
        (
            Layer("bfloat16", 8, (28, 28), 128, 128, dtype="bfloat16"),
            "blocks blocks patches" if is_narrow(jnp.bfloat16) else "winograd winograd winograd",
        ),
        (Layer("few windows", 1, (7, 7), 256, 256), "blocks blocks patches"),
        (Layer("thin", 2, (32, 32, 32), 1, 16), "blocks product_planes patches"),
        (Layer("mostly border", 2, (12, 12, 12), 1, 16, 7), "blocks blocks patches"),
        (Layer("signal", 4, (999,), 32, 32, 7), "blocks blocks exchange"),
        (
            Layer("bfloat16 signal", 4, (999,), 32, 32, 7, dtype="bfloat16"),
            f"blocks blocks {'patches' if is_narrow(jnp.bfloat16) else 'exchange'}",
        ),
        (
            Layer("thin signal", 4, (999,), 8, 8),
            f"blocks blocks {'exchange' if OLD_CPU_COMPILER else 'patches'}",
        ),
        (Layer("short patch", 4, (999,), 32, 32, channels_first=True), "blocks blocks patches"),
        (Layer("one cell", 8, (28, 28), 64, 128, 1, 2), "product product product"),
        (Layer("small samples", 64, (7, 7), 512, 512, 1, channels_first=True), "blocks blocks patches"),
        (Layer("strided", 8, (28, 28), 64, 128, 3, 2), "blocks overlap_add patches"),
        (Layer("depthwise", 8, (28, 28), 64, 64, groups=64), "shifts shifts shifts"),
        (Layer("depthwise", 8, (28, 28), 64, 64, groups=64, channels_first=True), "planes planes planes"),
        (Layer("7x7", 8, (28, 28), 64, 64, 7, groups=64, channels_first=True), "planes planes shifts"),
        (Layer("small groups", 8, (28, 28), 64, 64, groups=8, channels_first=True), "planes planes patches"),
        (
            Layer("bfloat16 groups", 8, (28, 28), 64, 64, groups=8, channels_first=True, dtype="bfloat16"),
            "blocks blocks patches" if is_narrow(jnp.bfloat16) else "planes planes patches",
        ),
        (Layer("to colours", 4, (64, 64), 64, 3), "product_planes blocks patches"),
        (Layer("large filter", 4, (99, 99), 1, 32, 21), "blocks blocks patches"),
        (Layer("dilated volume", 1, (19, 15, 20), 64, 128, dilation=2), "winograd winograd winograd"),
        (Layer("stencil", 1, (128, 128), 1, 1), "planes planes planes"),
        (Layer("tiny", 1, (8, 8), 2, 2), "native native native"),
    ],
    ids=lambda x: getattr(x, "kind", ""),
)
def test_a_cpu_picks_by_kind_and_an_accelerator_gets_xlas_own(layer, expected):
    assert methods(layer) == expected
    assert methods(layer, "gpu") == methods(layer, "tpu") == "native native native"


def test_the_highest_precision_gets_only_direct_sums():
    assert methods(WIDE, precision="highest") == methods(WIDE, precision="float32") == "blocks blocks patches"
    op = functools.partial(xlaops.nn.conv2d, strides=1, padding="SAME", precision=("default", "highest"))
    with jax.default_matmul_precision("default"):
        assert [row.method for row in xlaops.methods.explain(op, *step_of(WIDE)[1:3], platform="cpu")] == [
            "blocks"
        ]


def test_determinism_keeps_a_gpu_from_its_library():
    with xlaops.config.op_determinism():
        assert methods(WIDE, "gpu") == "plain plain plain"
        assert methods(WIDE, "tpu") == "native native native"
        assert methods(WIDE) == "winograd winograd winograd"


def test_an_image_of_one_row_is_a_signal():
    x, w = (jax.ShapeDtypeStruct(shape, jnp.float32) for shape in ((2, 1, 99, 8), (1, 5, 8, 8)))
    (row,) = xlaops.methods.explain(xlaops.nn.conv2d, x, w, 1, "VALID")
    assert row.shapes == "float32[2,99,8] by [5,8,8], 1: 95 of 5/1"


def test_explain_lists_only_the_steps_that_run():
    _, x, w, _ = step_of(WIDE)
    slope = jax.grad(lambda w, x: xlaops.nn.conv2d(x, w, 1, "SAME").sum())
    assert [(row.op, row.choice) for row in xlaops.methods.explain(slope, w, x)] == [("conv2d", STEPS[2])]


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="It reads a CPU's program.")
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("dtype", "copies"), [("float32", 1), ("float16", 2)])
def test_the_steps_of_a_small_layer_share_transpositions_but_keep_nothing_widened(dtype, copies, transposed):
    layer = Layer("small", 2, (99,), 24, 40, transposed=transposed, channels_first=True, dtype=dtype)
    step, *shapes = step_of(layer)
    stored = ["24"] * copies + ["40"] * copies
    with jax.default_matmul_precision("default"):
        text = jax.jit(step).lower(*shapes).compile().as_text()
    assert sorted(re.findall(r"select_fusion\S* = f32\[2,99,(\d+)\]\S* fusion", text)) == stored


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="It reads a CPU's program.")
@pytest.mark.parametrize(
    "layer",
    [
        Layer("planes", 2, (28, 28), 16, 16, groups=16, channels_first=True),
        Layer("transposed", 2, (28, 28), 24, 24, channels_first=True),
        Layer("exchanged", 4, (99,), 32, 32, 7),
        Layer("one cell", 2, (28, 28), 16, 32, 1, channels_first=True),
    ],
    ids=lambda layer: layer.kind,
)
def test_the_steps_before_a_layer_are_not_fused_into_its_copies(layer):
    """There they would be computed again for each tap, or keep a transposition from moving in tiles."""
    step, *shapes = step_of(layer)
    with jax.default_matmul_precision("default"):
        lowered = jax.jit(lambda x, w, y: step(jnp.abs(x), w, jnp.abs(y))).lower(*shapes)
    loops = [text for text in lowered.compile().as_text().split("\n\n") if " abs(" in text]
    assert len(loops) == 2
    assert not any(re.search(r" (pad|transpose|copy|multiply)\(", text) for text in loops)


LARGE = [
    Layer("81x81", 2, (1024, 1024), 1, 1, 81),
    Layer("7x7x7", 1, (96, 96, 96), 8, 8, 7),
    Layer("7x7x7 depthwise", 1, (64, 64, 64), 32, 32, 7, groups=32),
    Layer("tiles", 1, (64, 64, 64), 64, 64, channels_first=True),
    Layer("transposed", 2, (48, 48, 48), 64, 32, 3, 2, transposed=True, dtype="bfloat16"),
    Layer("strided depthwise", 1, (96, 96, 96), 32, 64, 3, 2, groups=32, channels_first=True),
    Layer("grouped", 16, (112, 112), 128, 128, groups=16),
    Layer("long", 1, (2_000_000,), 4, 4, 1001),
    Layer("stem", 2, (96, 96, 96), 3, 64, 7, 4),
    Layer("flat volume, 7x7x7", 1, (7, 512, 512), 1, 8, 7),
    Layer("flat volume", 1, (3, 512, 512), 16, 16),
    Layer("in a loop", 1, (48, 48, 48), 32, 32, 3, 2, groups=32, scanned=True),
    Layer("small samples", 64, (7, 7), 2048, 512, 1, channels_first=True),
    Layer("widened", 8, (112, 112), 128, 128, 1, dtype="bfloat16"),
    Layer("signal", 4, (200_000,), 32, 32, 7, channels_first=True),
    Layer("exchanged signal", 4, (32_000,), 64, 64, 7, channels_first=True),
    Layer("planes", 2, (512, 512), 32, 64, groups=32, channels_first=True),
    Layer("few outputs", 1, (128, 128, 128), 8, 4, channels_first=True),
]


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="It reads a CPU's program.")
@pytest.mark.parametrize("layer", [slow_unless(i < 2, x, id=x.kind) for i, x in enumerate(LARGE)])
def test_a_large_layer_stores_no_patches_and_unrolls_no_large_filter(layer):
    step, *shapes = step_of(layer)
    with jax.default_matmul_precision("default"):
        lowered = jax.jit(step).lower(*shapes)
    assert lowered.as_text().count("stablehlo.") < 12_000  # Each term of a sum takes about 100.
    arrays = sum(math.prod(x.shape) * x.dtype.itemsize for x in (shapes[0], shapes[2]))
    assert lowered.compile().memory_analysis().temp_size_in_bytes <= max(4 * arrays, 16 * CPU.piece_elements)
