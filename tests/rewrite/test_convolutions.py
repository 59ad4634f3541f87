"""Which step each of JAX's convolutions becomes under `accelerate`, and that the results stay JAX's."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.scipy import signal

import xlaops
from tests.rewrite import programs
from tests.rewrite.test_same_as_jax import assert_same
from tests.support import assert_all_close, put
from xlaops import accelerate
from xlaops._choice.forcing import prefer
from xlaops._jaxpr.walking import equations

LAST, FIRST = ("NHWC", "HWIO", "NHWC"), ("NCHW", "OIHW", "NCHW")
STEPS = "convolution", "convolution_input_gradient", "convolution_filter_gradient"


def arrays(*shapes, dtype=np.float32):
    rng = np.random.default_rng(0)
    return [jnp.asarray(rng.integers(-2, 3, shape), dtype) for shape in shapes]


def layer(numbers=LAST, stride=1, padding="SAME", **options):
    return lambda x, w: lax.conv_general_dilated(
        x, w, (stride,) * (x.ndim - 2), padding, dimension_numbers=numbers, **options
    )


def slopes(f):
    return jax.grad(lambda x, w: (f(x, w).astype(np.float32) ** 2).sum() / 2, (0, 1))


def both_ways(f):
    return accelerate(slopes(f)), slopes(accelerate(f))


def methods(f, *args):
    """Returns the shapes and the method of each of our steps."""
    rows = xlaops.methods.explain(f, *args, platform="cpu")
    return sorted((row.choice, row.shapes, row.method) for row in rows if row.choice in STEPS)


def compiled(f, *args):
    return jax.jit(f).lower(*args).compile().as_text()


def opcodes(text):
    return sorted(re.findall(r" = \S+ (convolution|dot|transpose|copy|fusion|call|while)\(", text))


DEPTHWISE = layer(feature_group_count=16), (2, 12, 12, 16), (3, 3, 1, 16)
LAYERS = {
    "depthwise": DEPTHWISE,
    "grouped": (layer(feature_group_count=2), (2, 12, 12, 16), (3, 3, 8, 24)),
    "3D": (layer(("NDHWC", "DHWIO", "NDHWC")), (1, 6, 6, 6, 4), (3, 3, 3, 4, 8)),
    "strided": (layer(stride=2), (2, 24, 24, 4), (3, 3, 4, 8)),
    "transposed": (layer(padding=[(2, 2)] * 2, lhs_dilation=(2, 2)), (2, 8, 8, 4), (4, 4, 4, 8)),
    "dilated, channels first": (layer(FIRST, rhs_dilation=(2, 3)), (2, 4, 14, 14), (8, 4, 3, 3)),
    "1x1": (layer(), (2, 8, 8, 32), (1, 1, 32, 32)),
    "a window larger than the output": (layer(padding="VALID"), (64, 4, 4, 8), (3, 3, 8, 8)),
}


@pytest.mark.parametrize("name", LAYERS)
def test_gradients_get_the_same_methods_round_the_step_and_round_the_model(name):
    f, *shapes = LAYERS[name]
    outside, inside = (methods(g, *arrays(*shapes)) for g in both_ways(f))
    assert outside == inside and [choice for choice, _, _ in outside] == sorted(STEPS)


def in_shard_map(f):
    mesh = jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Auto,), devices=jax.devices()[:2])
    return jax.shard_map(f, mesh=mesh, in_specs=(jax.P("x"), jax.P()), out_specs=jax.P("x"))


PLACES = {
    "scan": lambda f: lambda x, w: lax.scan(lambda x, _: (f(x, w) / 8, None), x, length=2)[0],
    "cond": lambda f: lambda x, w: lax.cond(x.sum() < 1e9, f, lambda x, _: x, x, w),
    "checkpoint": jax.checkpoint,
    "shard_map": in_shard_map,
    "bfloat16": lambda f: lambda x, w: f(x.astype(jnp.bfloat16), w.astype(jnp.bfloat16)),
    "an ensemble": lambda f: lambda x, w: jax.vmap(f, (None, 0))(x, jnp.stack([w, 1 - w])),
    "each example": lambda f: lambda x, w: jax.vmap(lambda x: slopes(f)(x, w)[1])(jnp.stack([x, -x])) / 1024,
}


@pytest.mark.crossing(4)
@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("way", [0, 1], ids=["round the step", "round the model"])
def test_no_grouped_convolution_is_left_to_xla(place, way):
    f, args = PLACES[place](DEPTHWISE[0]), arrays((4, 16, 16, 16), DEPTHWISE[2])
    ours = both_ways(f)[way]
    assert " convolution(" not in compiled(ours, *args)
    for got, want in zip(jax.jit(ours)(*args), jax.jit(slopes(f))(*args), strict=True):
        assert_all_close(got, want, atol=(1e-2 if place == "bfloat16" else 1e-5) * abs(want).max())


CALLERS = {
    "convolve": (lambda x, w: jnp.convolve(x, w, "full"), (20_000,), (7,)),
    "a long correlation": (lambda x, w: jnp.correlate(x, w, "valid"), (3000,), (2950,)),
    "convolve2d": (lambda x, w: signal.convolve2d(x, w, "same"), (90, 90), (4, 5)),
    "correlate in 3D": (lambda x, w: signal.correlate(x, w, "valid", "direct"), (20, 20, 20), (3, 2, 4)),
    "patches": (
        lambda x, w: lax.conv_general_dilated_patches(x * w, (3, 2), (1, 2), "SAME"),
        (2, 4, 20, 20),
        (),
    ),
    "conv_transpose": (
        lambda x, w: lax.conv_transpose(x, w, (3,), "SAME", transpose_kernel=True),
        *((2, 200, 8), (5, 4, 8)),
    ),
}


@pytest.mark.crossing(3)
@pytest.mark.parametrize("name", CALLERS)
def test_what_calls_a_convolution_is_rewritten(name):
    f, *shapes = CALLERS[name]
    args = arrays(*shapes)
    assert methods(accelerate(f), *args)
    np.testing.assert_array_equal(jax.jit(accelerate(f))(*args), f(*args), strict=True)
    for ours in both_ways(f):
        for got, want in zip(jax.jit(ours)(*args), slopes(f)(*args), strict=True):
            assert_all_close(got, want, atol=1e-5 * abs(want).max())


def test_a_dense_value_stays_xlas_and_its_gradients_are_ours():
    def f(x, w):
        return jax.nn.relu(layer()(jax.nn.relu(layer()(x, w) + 1), w))

    args = arrays((2, 8, 8, 32), (3, 3, 32, 32))
    assert opcodes(compiled(accelerate(f), *args)) == opcodes(compiled(f, *args))
    for ours in both_ways(f):
        assert {choice for choice, _, _ in methods(ours, *args)} == set(STEPS[1:])
        assert_all_close(jax.jit(ours)(*args), slopes(f)(*args), rtol=1e-5)
    assert_all_close(jax.jvp(accelerate(f), args, args), jax.jvp(f, args, args))
    value = layer()(*args)
    transposes = (
        jax.linear_transpose(g, args[0])(value)
        for g in (lambda x: accelerate(layer())(x, args[1]), lambda x: layer()(x, args[1]))
    )
    assert_all_close(*transposes)


def temporaries(f, *shapes):
    args = (jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes)
    return jax.jit(f).lower(*args).compile().memory_analysis().temp_size_in_bytes


@pytest.mark.parametrize("size", [48, 200])
def test_an_inverted_residual_holds_its_widest_array_once(size):
    def f(x, wide, each):
        x = jnp.pad(jnp.tanh(layer()(x, wide)), ((0, 0), (0, 1), (0, 1), (0, 0)))
        return layer(stride=2, padding="VALID", feature_group_count=96)(x, each)

    shapes = (4, size, size, 16), (1, 1, 16, 96), (3, 3, 1, 96)
    assert temporaries(accelerate(f), *shapes) < 1.2 * 4 * 4 * size * size * 96


def spatial(*config):
    return lambda x: lax.pad(x, 0.0, [(0, 0, 0), config, config, (0, 0, 0)])


PADS = {
    "zeros": (lambda x: jnp.pad(x, ((0, 0), (2, 1), (0, 3), (0, 0))), {}, True),
    "wider than the filter": (spatial(5, 4, 0), {"stride": 2}, True),
    "then cropped": (spatial(1, 2, 0), {"padding": [(-2, -1)] * 2}, True),
    "ones": (lambda x: jnp.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0)), constant_values=1), {}, False),
    "a traced number": (
        lambda x: lax.pad(x, x.max(), [(0, 0, 0), (1, 1, 0), (0, 0, 0), (0, 0, 0)]),
        {},
        False,
    ),
    "samples": (lambda x: jnp.pad(x, ((1, 0), (1, 1), (1, 1), (0, 0))), {}, False),
    "channels": (lambda x: jnp.pad(x[..., 1:], ((0, 0), (1, 1), (1, 1), (0, 1))), {}, False),
    "between cells": (spatial(1, 1, 1), {}, False),
    "a crop": (spatial(-1, 1, 0), {}, False),
    "then spread": (spatial(1, 1, 0), {"padding": [(1, 1)] * 2, "lhs_dilation": (2, 2)}, False),
}


@pytest.mark.crossing(4)
@pytest.mark.parametrize("name", PADS)
def test_only_zeros_round_the_image_become_the_layers_own_padding(name):
    (pad, options, joins), args = PADS[name], arrays((4, 12, 12, 16), DEPTHWISE[2])

    def f(x, w):
        return layer(feature_group_count=16, **options)(pad(x), w)

    program = jax.make_jaxpr(jax.jit(accelerate(f)))(*args)
    assert ("pad" not in {eqn.primitive.name for eqn in equations(program)}) == joins
    np.testing.assert_array_equal(jax.jit(accelerate(f))(*args), f(*args), strict=True)
    for ours in both_ways(f):
        assert_all_close(jax.jit(ours)(*args), slopes(f)(*args), rtol=1e-6)


def test_in_a_loop_xlas_kernel_gets_its_channels_last():
    def f(x, w):
        return lax.fori_loop(0, 3, lambda _, x: layer(FIRST)(x, w) / 32, x)

    args = arrays((2, 32, 8, 8), (32, 32, 3, 3))
    assert re.findall(r"dim_labels=(\w+)_", compiled(accelerate(f), *args)) == ["b01f"]
    assert_all_close(jax.jit(accelerate(f))(*args), f(*args), atol=1e-4)


@pytest.mark.parametrize(
    ("shape", "dtype", "words"),
    [
        ((1, 4, 4, 16), np.float32, "products"),
        (DEPTHWISE[1], np.int32, "int32"),
        (DEPTHWISE[1], np.complex64, "complex"),
    ],
)
def test_it_says_why_one_is_left_alone(shape, dtype, words):
    (row,) = xlaops.methods.explain(accelerate(DEPTHWISE[0]), *arrays(shape, DEPTHWISE[2], dtype=dtype))
    assert row.method == "left_alone" and words in row.reason


@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
@pytest.mark.parametrize("method", [None, "rewritten"])
def test_a_sharded_one_is_left_alone_unless_forced(kind, method):
    mesh, (x, w) = jax.make_mesh((2,), ("x",), (kind,), devices=jax.devices()[:2]), arrays(*DEPTHWISE[1:])
    f, expected = accelerate(DEPTHWISE[0]), DEPTHWISE[0](x, w)
    with jax.set_mesh(mesh), xlaops.methods.force({"accelerate": method} if method else {}):
        args = put(mesh, x, jax.P("x")), put(mesh, w, jax.P())
        assert xlaops.methods.explain(f, *args)[0].method == (method or "left_alone")
        assert_all_close(jax.jit(f)(*args), expected)


@pytest.mark.parametrize("default", ["default", "highest", "BF16_BF16_F32"])
@pytest.mark.parametrize("precision", [None, "highest", ("default", "highest")])
def test_precision_is_kept(precision, default):
    f, args = layer(precision=precision), arrays((2, 8, 8, 32), (3, 3, 32, 32))
    with jax.default_matmul_precision(default), prefer(dict.fromkeys(STEPS, "winograd")):
        for ours in both_ways(f):
            names = {method for _, _, method in methods(ours, *args)}
            assert ("winograd" in names) == (precision is None and default != "highest")


def test_a_preferred_type_gets_sums_that_were_never_rounded():
    f = layer(feature_group_count=16, preferred_element_type=np.float32)
    x, w = (a + 101 for a in arrays(*DEPTHWISE[1:], dtype=jnp.bfloat16))
    assert methods(accelerate(f), x, w)
    np.testing.assert_array_equal(jax.jit(accelerate(f))(x, w), f(*map(np.float32, (x, w))), strict=True)


@pytest.mark.parametrize("name", LAYERS)
def test_a_finite_result_stays_finite_and_nan_reaches_its_windows(name):
    f, *shapes = LAYERS[name]
    x, w = arrays(*shapes)
    bad = jnp.zeros(x.size).at[x.size // 3].set(1).reshape(x.shape)
    got = jax.jit(accelerate(f))(jnp.where(bad, np.nan, x), w)
    assert_all_close(got, jnp.where(f(bad, jnp.ones_like(w)) > 0, np.nan, f(x, w)))


def test_equal_layers_are_traced_once_and_counted():
    def f(x, w):
        for _ in range(3):
            x = jnp.tanh(DEPTHWISE[0](x, w))
        return x

    args = arrays(*DEPTHWISE[1:])
    calls = [
        x.params["jaxpr"] for x in jax.make_jaxpr(accelerate(f))(*args).eqns if x.primitive.name == "jit"
    ]
    assert len(calls) == 3 and len(set(map(id, calls))) == 1
    for ours in accelerate(f), slopes(accelerate(f)):
        rows = xlaops.methods.explain(ours, *args)
        assert {
            n for row, n in zip(rows, rows.counts, strict=True) if row.choice in (*STEPS, "accelerate")
        } == {3}


def are_first(f, *args):
    return {
        "channels first" in row.shapes
        for row in xlaops.methods.explain(f, *args)
        if "conv" in row.op and row.choice == "accelerate"
    }


@pytest.mark.usefixtures("everything_rewritten")
class TestChannelsFirst:
    @pytest.mark.crossing(5)
    @pytest.mark.parametrize("name", programs.BETWEEN)
    def test_they_stay_last_through_the_steps_between(self, name):
        program, x = programs.drawn(0, lambda rng, shape: programs.network(rng, shape, [name]))
        assert (are_first(accelerate(program), x) == {False}) == (name not in ("group norm", "cumsum"))
        assert_same(program, x, ["gradient"])

    @staticmethod
    def chain(x, w):
        for _ in range(6):
            x = jax.nn.relu(layer(FIRST)(x, w) / 8)
        return x

    @pytest.mark.parametrize("way", [0, 1], ids=["round the step", "round the model"])
    def test_a_training_step_transposes_at_its_ends_alone(self, way):
        args = arrays((3, 8, 10, 12), (8, 8, 3, 3))
        text = compiled(both_ways(self.chain)[way], *args)
        assert len(re.findall(r"= f32\[3,(?:8,10,12|10,12,8)\]\S* transpose\(", text)) <= 4

    def test_a_lone_layer_and_a_gpus_program_are_not_changed(self):
        args = arrays((3, 8, 10, 12), (8, 8, 3, 3))
        assert are_first(accelerate(layer(FIRST)), *args) == {True}
        with xlaops.methods.force("gpu"):
            program = jax.make_jaxpr(accelerate(self.chain))(*args)
        assert "transpose" not in {eqn.primitive.name for eqn in equations(program)}
