"""Whichever method the shapes select, on whichever platform, the same cell wins."""

import contextlib

import jax
import numpy as np
import pytest

import xlaops
from tests.support import checks, slow_unless, small_integers
from xlaops import config, nn, reference


def geometry(sizes, channels, ksize, strides, padding, **options):
    return sizes, channels, {"ksize": ksize, "strides": strides, "padding": padding} | options


GEOMETRIES = {
    "one pass, slices": geometry((7, 6), 2, [3, 2], [2, 1], "SAME", data_format="NCHW"),
    "one pass, row gathers": geometry((9, 8), 16, 2, 2, [(1, 0), (1, 1)], dilations=[2, 1], ceil_mode=True),
    "by axis, slices": geometry((8, 9), 2, [5, 6], [1, 2], "SAME"),
    "by axis, row gathers": geometry((9, 8), 16, [6, 5], [2, 1], "SAME"),
    "one pass, row gathers both ways": geometry((5, 9), 16, [2, 3], 1, "SAME", dilations=[2, 1]),
    "one pass, channels merged": geometry((6, 7), 3, [2, 3], 1, [(0, 1), (3, 1)], dilations=[1, 2]),
    "one pass, clamped rows in whole vectors": geometry((5, 6), 24, [3, 3], [2, 1], [(2, 1), (1, 2)]),
    "one pass, windows without cells": geometry((4, 5), 17, 2, [1, 2], [(2, 3), (3, 2)], dilations=3),
    "one pass, short strided rows": geometry((7, 8), 3, 3, 2, [(1, 2), (2, 0)], ceil_mode=True),
    "one pass, short rows without cells": geometry((2, 2), 1, 2, [1, 2], [(2, 3), (3, 3)], dilations=3),
    "long, tiled": geometry((3, 60), 8, [2, 30], [1, 30], "VALID"),  # Large: JAX 0.10 would lose NaN.
    "long, few windows": geometry((70,), 2, 40, 25, "SAME"),
    "long, many windows": geometry((300,), 4, 37, 1, "SAME", dilations=2),
}


@contextlib.contextmanager
def ordered_accelerator_methods():
    with xlaops.methods.force("gpu"), config.op_determinism():
        yield


PLATFORMS = [
    pytest.param(contextlib.nullcontext, id="own"),
    pytest.param(lambda: xlaops.methods.force("plain"), id="plain", marks=pytest.mark.slow),
    pytest.param(ordered_accelerator_methods, id="ordered", marks=pytest.mark.slow),
]


def hard_batch(sizes, channels, data_format):
    """Returns samples that are tied, constant, all -inf, mostly -inf, and sprinkled with NaN and +inf."""
    x = small_integers((6, *sizes, channels), high=6)
    chance = np.random.default_rng(1).random(x.shape[1:])
    x[1], x[2] = -3, -np.inf
    x[3][chance < 0.95] = -np.inf
    x[4][chance < 0.3] = np.nan
    x[5][chance < 0.02], x[5][chance > 0.9] = np.nan, np.inf
    return np.moveaxis(x, -1, 1) if data_format == "NCHW" else x


def check_value_and_gradient(name, x, window):
    op, oracle = getattr(nn, name), getattr(reference, name)
    expected = oracle(x, **window)
    cotangent = small_integers(expected.shape, seed=2, high=99)

    @jax.jit
    def run(x, cotangent):
        value, pullback = jax.vjp(lambda x: op(x, **window), x)
        return op(x, **window), value, *pullback(cotangent)

    alone, differentiated, gradient = run(x, cotangent)
    checks.assertAllClose([alone, differentiated], [expected, expected])
    checks.assertAllClose(gradient, reference.vjp(oracle, cotangent, x, **window)[0])


@pytest.mark.crossing(13, 50)
@pytest.mark.parametrize("platform", PLATFORMS)
@pytest.mark.parametrize("method", GEOMETRIES)
@pytest.mark.parametrize(
    "what", ["first", "average", slow_unless(False, "split"), slow_unless(False, "argmax")]
)
def test_agrees_with_the_reference(what, method, platform):
    sizes, channels, window = GEOMETRIES[method]
    x = hard_batch(sizes, channels, window.get("data_format"))
    with platform():
        if what == "argmax":
            checks.assertAllEqual(
                nn.max_pool_with_argmax(x, **window), reference.max_pool_with_argmax(x, **window)
            )
        elif what == "average":
            check_value_and_gradient("avg_pool", x, window)
        else:
            check_value_and_gradient("max_pool", x, window | {"ties": what})


@pytest.mark.parametrize("platform", PLATFORMS)
@pytest.mark.parametrize("name", ["adaptive_max_pool", "adaptive_avg_pool"])
def test_uneven_adaptive_windows_agree_with_the_reference(name, platform):
    with platform():
        check_value_and_gradient(name, hard_batch((7, 5), 2, "NHWC"), {"output_size": (3, 7)})


@pytest.mark.parametrize("platform", [PLATFORMS[0], pytest.param(ordered_accelerator_methods, id="ordered")])
@pytest.mark.parametrize("ksize", [[1, 2, 2], [3, 3, 4]], ids=["unrolled", "looped"])
def test_the_gradient_ops_choose_the_cell_that_the_pool_chose(ksize, platform):
    x, window = hard_batch((3, 4, 5), 2, "NDHWC"), (ksize, [1, 2, 1], "SAME")
    y = reference.max_pool3d(x, *window)
    cotangent, tangent = small_integers(y.shape, seed=2, high=99), small_integers(x.shape, seed=3, high=99)
    with platform():
        found = nn.max_pool3d_grad(x, y, cotangent, *window), nn.max_pool3d_grad_grad(x, y, tangent, *window)
    (expected,) = reference.vjp(reference.max_pool3d, cotangent, x, *window)
    checks.assertAllEqual(found, (expected, reference.max_pool3d_grad_grad(x, y, tangent, *window)))


def program_size(f, x, platform):
    lowered = jax.jit(f).trace(x).lower(lowering_platforms=(platform,))
    return len(lowered.as_text())


@pytest.mark.slow
@pytest.mark.parametrize("stride", ["one", "window"])
@pytest.mark.parametrize("platform", ["cpu", "cuda"])
@pytest.mark.parametrize(
    "pool",
    [
        nn.max_pool3d,
        nn.avg_pool3d,
        lambda *args: nn.max_pool3d(*args, ties="split"),
        lambda *args: nn.max_pool_with_argmax(*args).output,
    ],
    ids=["first", "average", "split", "argmax"],
)
def test_program_size_does_not_follow_the_window_volume(pool, stride, platform):
    def size(ksize):
        x = jax.ShapeDtypeStruct((1, 2 * ksize, 2 * ksize, 2 * ksize, 1), np.float32)
        strides = 1 if stride == "one" else ksize
        return program_size(jax.value_and_grad(lambda x: pool(x, ksize, strides, "SAME").sum()), x, platform)

    assert size(256) < 2 * size(32)  # 512 times the volume, and one more level on each axis.


@pytest.mark.parametrize("dtype", [jax.numpy.bfloat16, np.float16])
def test_half_precision_rows_pick_the_same_cells(dtype):
    x = hard_batch((5, 6), 16, "NHWC")
    output, argmax = nn.max_pool_with_argmax(x.astype(dtype), 3, 2, "SAME")
    expected = reference.max_pool_with_argmax(x, 3, 2, "SAME")
    np.testing.assert_array_equal(np.asarray(output, np.float32), expected[0])
    np.testing.assert_array_equal(argmax, expected[1])
    np.testing.assert_array_equal(
        np.asarray(nn.max_pool(x.astype(dtype), 3, 2, "SAME"), np.float32), expected[0]
    )


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int32])
def test_integer_rows_pick_the_same_cells(dtype):
    limits = np.iinfo(dtype)
    x = np.random.default_rng(0).choice(
        np.array([limits.min, 1, limits.max], dtype), (1, 4, 4, 4, 16), p=[0.9, 0.08, 0.02]
    )
    checks.assertAllEqual(
        nn.max_pool_with_argmax(x, 3, 1, "SAME"), reference.max_pool_with_argmax(x, 3, 1, "SAME")
    )


@pytest.mark.parametrize("channels", [1, 16])
def test_a_window_of_negative_zeros_keeps_its_sign_under_differentiation(channels):
    x = np.full((1, 4, 4, channels), -0.0, np.float32)
    assert np.signbit(jax.vjp(lambda x: nn.max_pool(x, 3, 1, "SAME"), x)[0]).all()


@pytest.mark.parametrize("channels", [1, 16])
@pytest.mark.parametrize("strides", [1, 2, 3])
def test_a_window_without_a_match_sends_no_gradient(strides, channels):
    x, window = small_integers((1, 4, 5, 7, channels)), (3, strides, "SAME")
    y = reference.max_pool3d(x, *window)
    y[..., ::2, :] = 0.5
    cotangent = small_integers(y.shape, seed=2, high=99)
    checks.assertAllEqual(
        nn.max_pool3d_grad(x, y, cotangent, *window), reference.max_pool3d_grad(x, y, cotangent, *window)
    )
