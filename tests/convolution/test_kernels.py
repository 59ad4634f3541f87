"""The ways of putting a dense 2D layer to XLA: when each is used, and that it has the layer's own terms."""

import functools

import jax
import numpy as np
import pytest

from tests.support import SEEDS, slow_unless
from xlaops import reference
from xlaops._convolution.methods import kernels
from xlaops._convolution.plan import FILTER, INPUT, Plan
from xlaops._jaxpr.walking import equations
from xlaops._windows.geometry import Axis


@pytest.fixture(autouse=True)
def old_compiler(monkeypatch):
    for name in ("OLD_CPU_COMPILER", "SEVERAL_CORES"):
        monkeypatch.setattr(kernels, name, True)


def wording(plan, reduced=False):
    shapes = (jax.ShapeDtypeStruct(plan.shape(role), np.float32) for role in (INPUT, FILTER))
    program = jax.make_jaxpr(lambda x, w: kernels.convolved(plan, x, w, reduced))(*shapes)
    (eqn,) = (x for x in equations(program) if x.primitive.name == "conv_general_dilated")
    signs = {
        "holes": eqn.params["lhs_dilation"] == (2, 1),
        "one channel": eqn.invars[0].aval.shape[-1] < plan.ins,
        "spare row": eqn.outvars[0].aval.shape[1] > plan.axes[0].out,
    }
    return " and ".join(name for name, found in signs.items() if found)


def square(batch, size, ins, outs, pad=1):
    axes = tuple(Axis(dim, size, size + 2 * pad - 2, 3, 1, 1, pad) for dim in (1, 2))
    return Plan(batch, 1, ins, outs, axes)


@pytest.mark.parametrize(
    ("plan", "expected"),
    [
        (square(16, 32, 32, 32), "holes"),
        (square(1, 256, 32, 32), "holes"),
        (square(1, 16, 32, 32), ""),
        (square(4, 32, 128, 128), ""),
        (square(4, 32, 128, 128, pad=0), "holes"),
        (square(4, 64, 3, 32), "one channel"),
        (square(4, 64, 9, 32), "one channel"),
        (square(4, 64, 10, 32), ""),
        (square(4, 64, 32, 2, pad=0), "spare row"),
        (square(4, 64, 32, 2), ""),
    ],
)
def test_each_kind_of_layer_has_its_wording(plan, expected):
    assert wording(plan) == expected


def test_holes_are_only_for_a_layer_that_would_leave_a_core_idle(monkeypatch):
    plan = square(16, 32, 32, 32)
    assert wording(plan, reduced=True) == ""
    for name in ("OLD_CPU_COMPILER", "SEVERAL_CORES"):
        with monkeypatch.context() as patch:
            patch.setattr(kernels, name, False)
            assert wording(plan) == ""


CHANNELS = {
    "holes": ([16, 17, 32], [17, 40]),
    "one channel": ([3, 4, 15], [17, 32]),
    "spare row": ([17, 32], [1, 5]),
}


@pytest.mark.parametrize("name", CHANNELS)
@pytest.mark.parametrize("seed", [slow_unless(seed < 4, seed) for seed in SEEDS])
def test_sums_are_exact_and_nan_stays_in_its_windows(name, seed, monkeypatch):
    monkeypatch.setattr(kernels, "_SHARED_PRODUCTS", 0)
    rng, axes, pads = np.random.default_rng([seed, len(name)]), [], []
    for dim in (1, 2):
        taps, stride, dilation = rng.integers(1, (6, 4, 4)).tolist()
        before, after = rng.integers(0, 4, 2).tolist()
        size = (taps - 1) * dilation + int(rng.integers(1, 12))
        if name == "spare row":
            taps, before, after, size = taps + stride, 0, 0, size + stride * dilation
        dilation = 1 if name == "one channel" and dim == 2 else dilation
        out = (size + before + after - (taps - 1) * dilation - 1) // stride + 1
        axes.append(Axis(dim, size, out, taps, stride, dilation, before))
        pads.append([before, after])
    plan = Plan(int(rng.integers(1, 4)), 1, *(int(rng.choice(x)) for x in CHANNELS[name]), tuple(axes))
    assert wording(plan) == name
    x, w = (np.float32(rng.integers(-2, 3, plan.shape(role))) for role in (INPUT, FILTER))
    x.flat[[0, -1]] = (np.nan, np.inf) if seed % 2 else 1
    steps = {"strides": [a.stride for a in axes], "dilations": [a.dilation for a in axes]}
    expected = reference.convolution(x, w, padding=pads, **steps)
    run = functools.partial(kernels.convolved, plan)
    for found in (run(x, w), jax.jit(run)(x, w)):
        np.testing.assert_array_equal(found, expected, strict=True)
