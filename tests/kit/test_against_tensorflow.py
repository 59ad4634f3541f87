"""Each assertion gives TensorFlow's verdict: it passes, it fails, or it raises another error."""

import jax.numpy as jnp
import numpy as np
import pytest

from xlaops import testing

tf = pytest.importorskip("tensorflow")

NAN, INF = np.nan, np.inf
HALF, BRAIN = np.float16([1, 2]), np.array([1, 2], jnp.bfloat16)
ORDERED = [
    ([1, 2], 1),
    ([1, 2], 2),
    ([1, 2], 0),
    ([1, 2], 3),
    ([NAN, 1.0], 1),
    ([], 0),
    (np.float32([0.1]), 0.1),
]
PAIRS = [
    *(([1, 2], other) for other in ([1, 2], [1, 3], [[1, 2]], [1.0, 2.0], [1.0, 2.0000001], 1)),
    *(([x], [y]) for x, y in [(NAN, NAN), (NAN, 1.0), (INF, INF), (INF, -INF), (1j, 1j), (1j, 2j)]),
    (np.float32(0.1), 0.1),
    ([], []),
]
CALLS = {
    "assertAllEqual": [*PAIRS, (["a"], [b"a"]), (["a"], [b"b"]), ([True], [1])],
    "assertNotAllEqual": PAIRS,
    "assertAllClose": [
        (*pair, 1e-6, 1e-6) for pair in [*PAIRS, ({"a": [1]}, {"a": [1]}), ({"a": 1}, {"b": 1})]
    ],
    "assertNotAllClose": [*PAIRS, (HALF, [1.001, 2])],
    "assertAllCloseAccordingToType": [
        *PAIRS,
        *((x, [1 + d, 2]) for x in (HALF, BRAIN) for d in (1e-3, 1e-2, 0.1)),
    ],
    "assertNear": [(1, 1.5, 0.5), (1, 1.6, 0.5), (INF, INF, 0), (NAN, NAN, 1), ([[1.0]], 1.1, 0.2)],
    "assertArrayNear": [([1, 2], [1, 2.5], 0.5), ([1, 2], [1, 2.6], 0.5), ([1], [1, 1], 1)],
    "assertNDArrayNear": [(np.float32([3, 4]), np.zeros(2), err) for err in (5, 5.1)],
    **{f"assertAll{order}{equal}": ORDERED for order in ("Greater", "Less") for equal in ("", "Equal")},
    "assertAllInRange": [
        *(([1, 2], 1, 2, low, high) for low in (False, True) for high in (False, True)),
        *((x, 0, 3) for x in ([NAN], [4], [True], [1j], 1.5, [])),
    ],
    "assertAllInSet": [([1, 2], {1, 2, 3}), ([[1, 4]], (1, 2)), ([NAN], [NAN]), ([], [])],
    "assertDTypeEqual": [(HALF, np.float16), (HALF, np.float32), ([1.0], np.float64), (HALF, tf.float16)],
    "assertShapeEqual": [(HALF, BRAIN), (HALF, HALF[None]), (np.float32(1), np.ones(())), ([1], HALF)],
    "assertDeviceEqual": [("/cpu:0", "/device:CPU:0"), ("/cpu:0", "/gpu:0"), ("/cpu:0", "/cpu:1")],
    "assertDictEqual": [
        *(({"a": np.array([1.0, 2.0])}, other) for other in ({"a": [1, 2 + 1e-7]}, {"a": [1, 3]}, {"b": 1})),
        ({"a": "x", "b": None}, {"a": "x", "b": None}),
        ({"a": 1}, {"a": 2}),
        ({"a": 1.0}, {"a": 1.0000001}),
    ],
}


def verdict(call, *args):
    try:
        call(*args)
    except (AssertionError, TypeError, ValueError) as error:
        return type(error)
    return None


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.filterwarnings("ignore")
def test_array_assertions(name):
    theirs = [verdict(getattr(tf.test.TestCase(), name), *args) for args in CALLS[name]]
    assert [verdict(getattr(testing.TestCase(), name), *args) for args in CALLS[name]] == theirs
    assert {None, AssertionError} <= set(theirs)


@pytest.mark.parametrize(
    "error", [None, KeyError("Incompatible shapes"), ValueError("Incompatible shapes"), ValueError("no")]
)
@pytest.mark.parametrize(
    "scope",
    [
        lambda case: case.assertRaisesWithPredicateMatch(ValueError, "^In.*shapes"),
        lambda case: case.assertRaisesWithPredicateMatch((KeyError, ValueError), lambda e: "no" in str(e)),
        lambda case: case.assertRaisesIncompatibleShapesError(ValueError),
    ],
)
def test_error_assertions(scope, error):
    def run(case):
        with scope(case):
            if error:
                raise error

    assert verdict(run, testing.TestCase()) == verdict(run, tf.test.TestCase())


def test_no_assertion_is_missing():
    own = [name for name in vars(tf.test.TestCase) if name.startswith("assert") and "Proto" not in name]
    assert [name for name in own if not hasattr(testing.TestCase, name)] in ([], ["assertRaisesRegexp"])
