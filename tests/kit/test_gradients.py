"""The gradient checker: its layout, its dtypes, and that it catches wrong rules."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import xlaops
from xlaops import testing

case = testing.TestCase()
FLOATS = [jnp.bfloat16, np.float16, np.float32]


def square_with_rule(rule):
    square = jax.custom_vjp(lambda x: x * x)
    square.defvjp(lambda x: (x * x, x), lambda x, g: (rule(x, g),))
    return square


def test_rows_are_outputs_and_columns_are_inputs():
    matrix = np.float32([[1, 2, 3], [4, 5, 6]])
    theoretical, numerical = testing.compute_gradient(lambda x: matrix @ x, [[0.5, 0.25, 1.0]])
    case.assertAllEqual(theoretical, [matrix])
    case.assertAllEqual(numerical, [matrix])


def test_several_inputs_and_outputs():
    def f(x, y):
        return {"a": x * y, "b": (jnp.argmax(x), x.sum())}

    expected = ([[5, 0], [0, 5], [1, 1]], [[2], [3], [0]])
    for jacobians in testing.compute_gradient(f, [[2.0, 3.0], 5.0]):
        case.assertAllEqual(jacobians, expected)


@pytest.mark.parametrize(
    ("f", "x", "expected"),
    [
        (lambda z: z * z, np.complex64(1 + 2j), [[2, -4], [4, 2]]),
        (jnp.conj, np.complex64(1 + 2j), [[1, 0], [0, -1]]),
        (lambda z: z.real * z.imag, np.complex64([1 + 2j, 3j]), [[2, 1, 0, 0], [0, 0, 3, 0]]),
        (lambda x: jax.lax.complex(x, 3 * x), np.float32(1), [[1], [3]]),
    ],
)
def test_a_complex_element_counts_as_two(f, x, expected):
    for (jacobian,) in testing.compute_gradient(f, [x]):
        assert jacobian.dtype == np.float32
        case.assertAllClose(jacobian, expected)


@pytest.mark.slow
def test_layout_is_tensorflows():
    tf = pytest.importorskip("tensorflow")
    xs = [np.complex64([[1 + 2j, 3j, 2]]), np.complex64([[1j], [2]])]
    ours, _ = testing.compute_gradient(lambda x, y: x * y, xs)
    theirs, _ = tf.test.compute_gradient(lambda x, y: x * y, xs)
    case.assertAllEqual(ours, theirs)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("closes_over_its_dtype", [False, True])
def test_right_and_wrong_rules_in_each_precision(dtype, closes_over_its_dtype):
    x = np.array([0.7, -1.3, 2.1], dtype)
    scale = jnp.ones(3, dtype) if closes_over_its_dtype else 1
    right, wrong = square_with_rule(lambda x, g: 2 * x * g), square_with_rule(lambda x, g: 3 * x * g)
    testing.assert_gradients_close(lambda x: right(x) * scale, [x])
    assert testing.compute_gradient(lambda x: right(x) * scale, [x])[1][0].dtype == dtype
    assert testing.compute_gradient_error(lambda x: wrong(x) * scale, [x]) == pytest.approx(2.1, abs=0.1)
    with pytest.raises(AssertionError, match=r"xs\[0\] is wrong in 3 of 9") as failure:
        testing.assert_gradients_close(lambda x: wrong(x) * scale, [x])
    assert "kink" not in str(failure.value)


@pytest.mark.parametrize(
    ("rule", "x"),
    [
        (lambda x, g: 2.02 * x * g, [1.0, 2.0]),
        (lambda x, g: 2 * x * g[::-1], [1.0, 1.0]),
        (lambda x, g: g * np.nan, [1.0, 2.0]),
        (lambda x, g: 2 * jnp.conj(x) * g, [1 + 2j, 1j]),
    ],
    ids=["one percent", "misplaced", "nan", "conjugated"],
)
def test_subtle_wrong_rules(rule, x):
    assert not testing.compute_gradient_error(square_with_rule(rule), [x]) < 1e-2
    with pytest.raises(AssertionError, match="is wrong"):
        case.assertGradientsClose(square_with_rule(rule), [x])


@pytest.mark.slow
@testing.run_in_eager_and_xla_modes
@pytest.mark.parametrize("family", ["segment", "pool"])
def test_a_tied_maximum_is_called_a_kink(family):
    f = {
        "segment": lambda x: xlaops.math.unsorted_segment_max(x, [0, 0, 0, 0], 1),
        "pool": lambda x: xlaops.nn.max_pool1d(x.reshape(1, 4, 1), 4, 1, "VALID"),
    }[family]
    case.assertGradientsClose(f, [[2.0, 1.0, 4.0, 3.0]])
    with pytest.raises(AssertionError, match=r"xs\[0\] sits on a kink.* 0 to the left and 1 to the right"):
        case.assertGradientsClose(f, [[2.0, 2.0, 2.0, 2.0]])


def test_a_kink_does_not_excuse_a_rule_outside_both_slopes():
    absolute = jax.custom_jvp(jnp.abs)
    absolute.defjvps(lambda t, _, x: 5 * t)
    with pytest.raises(AssertionError, match="is wrong"):
        testing.assert_gradients_close(absolute, [0.0])


def test_delta_is_the_step():
    _, (numerical,) = testing.compute_gradient(lambda x: x**3, [0.0], delta=0.5)
    assert numerical.tolist() == [[0.25]]


def test_large_infinite_and_empty_inputs():
    assert testing.compute_gradient_error(lambda x: 2 * x, [1e9]) == 0
    assert testing.compute_gradient_error(jnp.max, [[-np.inf, 1.0]]) == 0
    theoretical, numerical = testing.compute_gradient(lambda x, y: x * y, [np.zeros(0), 1.0])
    assert [j.shape for j in theoretical] == [j.shape for j in numerical] == [(0, 0), (0, 1)]


def test_float64():
    with jax.enable_x64(True):
        assert testing.compute_gradient_error(jnp.sin, [np.float64([0.3, 2])], 1e-5) < 1e-9


@pytest.mark.parametrize(
    ("f", "xs", "delta", "message"),
    [
        (jnp.sin, np.ones(2), None, "list or tuple"),
        (jnp.sin, [[1, 2]], None, r"`xs\[0\]` must be floating-point"),
        (jnp.argmax, [[1.0]], None, "must return a floating-point"),
        (jnp.sin, [1.0], 0, "positive"),
        (jnp.sin, [1.0], 1e-12, "is lost"),
    ],
)
def test_bad_arguments(f, xs, delta, message):
    with case.assertRaisesOpError(message):
        testing.compute_gradient(f, xs, delta)


def scaled_rule(f, factor):
    wrapped = jax.custom_jvp(f)
    wrapped.defjvp(lambda x, t: (f(*x), factor * jax.jvp(f, x, t)[1]))
    return wrapped


SHAPES = {
    "curved": (lambda scale: lambda x: scale * jnp.sin(x), np.float32),
    "on a pedestal": (lambda scale: lambda x: 3 + scale * jnp.sum(x * x), np.float32),
    "float32 only": (lambda scale: lambda x: scale * jnp.sin(x.astype(np.float32)), np.float32),
    "bfloat16": (lambda scale: lambda x: scale * jnp.sin(x), jnp.bfloat16),
}


@pytest.mark.slow
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("scale", [1e-6, 1e-3, 1.0, 1e3, 1e6])
def test_the_default_tolerance_follows_the_scale(shape, scale):
    make, dtype = SHAPES[shape]
    x = np.array([0.7, -0.3, 2.9], dtype)
    testing.assert_gradients_close(scaled_rule(make(scale), 1.0), [x])
    for factor in (0.0, 0.5, -1.0):
        with pytest.raises(AssertionError, match="is wrong in 3 of"):
            testing.assert_gradients_close(scaled_rule(make(scale), factor), [x])


@pytest.mark.slow
@pytest.mark.parametrize("x", [np.linspace(0, 1, 600), np.arange(600.0)], ids=["small", "large"])
def test_a_stopped_gradient_of_a_long_mean_is_caught(x):
    testing.assert_gradients_close(jnp.mean, [x])
    with pytest.raises(AssertionError, match="wrong in 600 of 600"):
        testing.assert_gradients_close(lambda x: jnp.mean(jax.lax.stop_gradient(x)), [x])


def test_a_large_output_does_not_hide_a_small_one():
    def f(x):
        return 1e4 * x, 1e-4 * scaled_rule(jnp.sin, 0.5)(x)

    with pytest.raises(AssertionError, match="is wrong"):
        testing.assert_gradients_close(f, [[0.5]])


@pytest.mark.slow
@pytest.mark.parametrize("narrow", [False, True])
@pytest.mark.parametrize(
    ("f", "x"),
    [
        (lambda x: x**3, [0.0]),
        (lambda x: 1e6 * x**5, [0.0]),
        (lambda x: jax.nn.relu(x) ** 2, [0.0]),
        (jnp.tanh, [10.0, -20.0]),
        (lambda x: x - jnp.sin(x), [0.01]),
        (lambda x: jax.nn.softmax(x).sum() - 1, [0.3, 1.1, -2.0]),
        (lambda x: jnp.sin(x) ** 2 + jnp.cos(x) ** 2 - 1, np.linspace(0, 3, 20)),
        (lambda x: x * jax.random.normal(jax.random.key(0), x.shape).astype(x.dtype), [1.0, 2.0]),
    ],
)
def test_right_rules_pass_where_the_gradient_vanishes_or_terms_cancel(f, x, narrow):
    testing.assert_gradients_close(lambda x: f(x.astype(np.float32) if narrow else x), [x])


def narrowed(f):
    return lambda x: f(x.astype(np.float32))


SMALL = {
    "sqrt": (jnp.sqrt, [2e-4, 1e-20, 3.0]),
    "log": (jnp.log, [3e-6, 1.1e-3, 3.0]),
    "reciprocal": (lambda x: 1 / x, [1e-4, -1e-7, 2e-3]),
    "norm": (jnp.linalg.norm, [3e-5, -4e-5, 1e-5]),
    "maximum": (jnp.max, [1e-4, 3e-4, 2e-4]),
    "near 1": (lambda x: jnp.log(1 - x), [0.9999, 0.999, 0.5]),
    "terms that cancel": (lambda x: jnp.exp(x) - 1, [1e-5, -1e-9, 1e-20]),
    "on a pedestal": (lambda x: 100 + x, [1e-5, -1e-9, 1e-20]),
}


@pytest.mark.parametrize("narrow", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", SMALL)
def test_the_step_follows_the_scale_of_the_input(name, narrow):
    f, x = SMALL[name]
    f = narrowed(f) if narrow else f
    testing.assert_gradients_close(f, [x])
    for factor in (0.0, 0.9, -1.0):
        with pytest.raises(AssertionError, match="is wrong"):
            testing.assert_gradients_close(scaled_rule(f, factor), [x])


def test_the_numerical_jacobian_at_small_inputs():
    _, (numerical,) = testing.compute_gradient(jnp.log, [[3e-6, 2e-4, 1.0]])
    case.assertAllClose(np.diag(numerical), [1 / 3e-6, 1 / 2e-4, 1], rtol=1e-3)


@pytest.mark.parametrize("f", [lambda x: jnp.cos(x) - 1, lambda x: jnp.exp(x) - 1 - x, lambda x: x * x + 1])
def test_a_small_input_at_a_smooth_extremum_is_not_drowned_in_rounding(f):
    testing.assert_gradients_close(f, [[1e-3, 1e-5, -1e-9]])


@pytest.mark.parametrize("scale", [1e-12, 2e-4, 1.0])
def test_a_tie_is_a_kink_at_any_scale(scale):
    with pytest.raises(AssertionError, match=r"^The input xs\[0\] sits on a kink.* 0 to the left and 1 to"):
        testing.assert_gradients_close(jnp.max, [[scale] * 3])
