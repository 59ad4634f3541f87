"""The assertions of `TestCase` pass when they should and, above all, fail when they should."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import xlaops
from xlaops import testing

case = testing.TestCase()


@pytest.mark.parametrize(
    ("dtype", "near", "far"),
    [
        (jnp.bfloat16, 1e-2, 5e-2),
        (np.float16, 1e-3, 5e-3),
        (np.float32, 1e-6, 5e-6),
        (np.complex64, 1e-6, 5e-6),
        (np.float64, 1e-12, 5e-12),
        (np.int32, 0, 1e-9),
    ],
)
def test_tolerance_follows_the_less_precise_dtype(dtype, near, far):
    one = np.ones(2, dtype)
    case.assertAllClose(one, [1, 1 + near])
    case.assertAllClose([1, 1 + near], one)
    with pytest.raises(AssertionError, match=r"1 of 2 elements are not close(.|\n)*\[1\]: "):
        case.assertAllClose(one, [1, 1 + far])


def test_explicit_tolerances_replace_the_defaults():
    case.assertAllClose([100.0], [101.0], 0.02, 0)
    case.assertAllClose([100], [101], atol=1)
    with pytest.raises(AssertionError, match="my note"):
        case.assertAllClose(np.float16([1]), [1.0005], rtol=0, atol=1e-4, msg="my note")


@pytest.mark.parametrize(
    ("a", "b"),
    [
        (jnp.array([np.nan, np.inf]), [np.nan, np.inf]),
        (np.array([1, 2], jnp.bfloat16), [1, 2]),
        (np.array([b"a", "é".encode()], object), ["a", "é"]),
        (np.array(["a"]), np.array([b"a"])),
        (b"a", "a"),
        (np.zeros((0, 2)), np.zeros((0, 2), bool)),
        ({"x": (np.ones(2), np.ones(3))}, {"x": [[1, 1], [1, 1, 1]]}),
        ((np.eye(2),), np.eye(2)[None]),
    ],
)
def test_equal(a, b):
    case.assertAllEqual(a, b)


@pytest.mark.parametrize(
    ("a", "b", "message"),
    [
        (np.float32([1]), np.nextafter(np.float32([1]), 2), "not equal"),
        ([2**62], [2**62 + 1], "not equal"),
        ([np.nan], [0.0], "not equal"),
        ([1j], [0], "not equal"),
        ([b"a\0"], [b"a"], "not equal"),
        ([b"1"], [1], "not equal"),
        (np.ones((1, 2)), np.ones(2), r"shapes differ: \(1, 2\) against \(2,\)"),
        (np.ones(2), 1, "shapes differ"),
        ({"x": 1}, {"y": 1}, "keys differ"),
        ([np.ones(1)] * 2, [np.ones(1)], "lengths differ"),
        ({"x": [np.ones(1), np.ones(2)]}, {"x": [[1], [1, 2]]}, r"at \['x'\]\[1\]"),
    ],
)
def test_unequal(a, b, message):
    with pytest.raises(AssertionError, match=message):
        case.assertAllEqual(a, b)


def test_evaluate_keeps_the_structure():
    result = case.evaluate({"x": (jnp.arange(2), None), "y": 3})
    assert type(result["x"][0]) is np.ndarray
    assert (result["x"][0].tolist(), result["x"][1], result["y"]) == ([0, 1], None, 3)


def test_variables_are_read():
    variable = xlaops.Variable([1, 2])
    assert type(case.evaluate([variable])[0]) is np.ndarray
    case.assertAllEqual(variable, [1, 2])
    case.assertAllEqual(xlaops.Variable(["a"]), [b"a"])


def test_raises_op_error():
    for expected in (r"not in \[0, 1\)", lambda error: error.op == "gather"):
        with case.assertRaisesOpError(expected):
            xlaops.gather([1], 3)
    with pytest.raises(AssertionError, match="does not match"), case.assertRaisesOpError("other words"):
        xlaops.gather([1], 3)
    with pytest.raises(AssertionError, match="No op error"), case.assertRaisesOpError("not in"):
        xlaops.gather([1], 0)
    with pytest.raises(ValueError, match="invalid literal"), case.assertRaisesOpError("invalid literal"):
        int("x")


def test_gpu_queries_agree_with_jax():
    has_gpu = any(device.platform == "gpu" for device in jax.local_devices())
    assert testing.is_gpu_available() is has_gpu
    assert testing.gpu_device_name() == ("/device:GPU:0" if has_gpu else "")


def test_gpu_queries_ask_for_any_vendor(monkeypatch):
    monkeypatch.setattr(jax, "local_devices", lambda backend: {"gpu": ["a card"]}[backend])
    assert testing.is_gpu_available()
    assert testing.gpu_device_name() == "/device:GPU:0"
