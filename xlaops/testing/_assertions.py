"""The assertions of `tf.test.TestCase` about arrays, shapes, dtypes and ranges."""

import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized

from xlaops._core.arguments import read_dtype
from xlaops._core.arrays import ArrayLike, DTypeLike, PyTree
from xlaops._runtime.devices.device import Device, full_name
from xlaops.testing import _compare


def _host(value: ArrayLike) -> np.ndarray:
    return np.asarray(_compare.to_host(value))


def _is_array(node: object) -> bool:
    return hasattr(node, "shape")


class ArrayAssertions(parameterized.TestCase):
    """Each takes JAX arrays, Variables and whatever NumPy can convert. `msg` joins the failure's message."""

    def __init__(self, methodName: str = "runTest") -> None:
        super().__init__(methodName)
        self.addTypeEqualityFunc(dict, super().assertDictEqual)  # `assertEqual` stays exact.

    def _fail_with(self, found: list[str], msg: object = None) -> None:
        if found:
            self.fail("\n".join([*found, str(msg)] if msg else found))

    def _require(self, holds: Any, values: np.ndarray, otherwise: str) -> None:
        if (wrong := ~np.asarray(holds)).any():
            shown = np.broadcast_to(values, wrong.shape)
            self.fail(f"{wrong.sum()} of {wrong.size} elements {otherwise}:{_compare.listed(wrong, shown)}")

    def assertAllClose(
        self,
        a: PyTree,
        b: PyTree,
        rtol: float | None = None,
        atol: float | None = None,
        msg: str | None = None,
    ) -> None:
        """Asserts that shapes are equal and that `|a - b| <= atol + rtol * |b|` everywhere. NaN equals NaN.

        Args:
            a: An array-like, or a list, tuple or dict of arrays.
            b: The same.
            rtol: The relative tolerance. The default follows the less precise dtype of each pair: 1e-2 for
                bfloat16, 1e-3 for float16, 1e-6 for float32, 1e-12 for float64, 0 for integers.
            atol: The absolute tolerance, with the same default.
            msg: Added to the failure message.
        """
        self._fail_with(_compare.compare(a, b, rtol, atol), msg)

    def assertAllEqual(self, a: PyTree, b: PyTree, msg: str | None = None) -> None:
        """Asserts that shapes and values are equal. NaN equals NaN, and a str equals its UTF-8 bytes."""
        self.assertAllClose(a, b, rtol=0, atol=0, msg=msg)

    def assertAllCloseAccordingToType(
        self,
        a: ArrayLike,
        b: ArrayLike,
        rtol: float = 1e-6,
        atol: float = 1e-6,
        float_rtol: float = 1e-6,
        float_atol: float = 1e-6,
        half_rtol: float = 1e-3,
        half_atol: float = 1e-3,
        bfloat16_rtol: float = 1e-2,
        bfloat16_atol: float = 1e-2,
        msg: str | None = None,
    ) -> None:
        """As `assertAllClose`, with the loosest of `rtol`, `atol` and the tolerances of the two dtypes."""
        own = {"float16": (half_rtol, half_atol), "bfloat16": (bfloat16_rtol, bfloat16_atol)}
        own |= dict.fromkeys(("float32", "complex64"), (float_rtol, float_atol))
        arrays = _host(a), _host(b)
        rtol, atol = np.max([(rtol, atol), *(own.get(x.dtype.name, (0, 0)) for x in arrays)], axis=0)
        self.assertAllClose(*arrays, rtol, atol, msg)

    def assertNotAllClose(
        self, a: PyTree, b: PyTree, rtol: float = 1e-6, atol: float = 1e-6, msg: str | None = None
    ) -> None:
        """Asserts that `assertAllClose` with these tolerances would fail."""
        if not _compare.compare(a, b, rtol, atol):
            self._fail_with([f"All elements are close (rtol={rtol:g}, atol={atol:g})."], msg)

    def assertNotAllEqual(self, a: PyTree, b: PyTree, msg: str | None = None) -> None:
        """Asserts that the shapes differ, or some element does."""
        if not _compare.compare(a, b, 0, 0):
            self._fail_with(["All elements are equal."], msg)

    def assertNear(self, f1: ArrayLike, f2: ArrayLike, err: float, msg: str | None = None) -> None:
        """Asserts that two numbers are at most `err` apart. NaN is near nothing."""
        a, b = _host(f1).item(), _host(f2).item()
        if not (a == b or abs(a - b) <= err):
            self._fail_with([f"{a} and {b} are {abs(a - b)} apart, which is not within {err}."], msg)

    def assertArrayNear(
        self, farray1: ArrayLike, farray2: ArrayLike, err: float, msg: str | None = None
    ) -> None:
        """Asserts that shapes are equal and that elements are at most `err` apart."""
        self.assertAllClose(farray1, farray2, 0, err, msg)

    def assertNDArrayNear(
        self, ndarray1: ArrayLike, ndarray2: ArrayLike, err: float, msg: str | None = None
    ) -> None:
        """Asserts that the L2 norm of the difference is below `err`."""
        if not (norm := np.linalg.norm(_host(ndarray1) - _host(ndarray2))) < err:
            self._fail_with([f"The norm of the difference is {norm}, which is not below {err}."], msg)

    def _assert_order(self, order: Callable[..., Any], words: str, a: ArrayLike, target: Any) -> None:
        values = _host(a)
        if not values.size:
            raise ValueError(f"a is empty, so it cannot be shown to be {words} {target}.")
        self._require(order(values, _compare.to_host(target)), values, f"are not {words} {target}")

    def assertAllGreater(self, a: ArrayLike, comparison_target: ArrayLike) -> None:
        """Asserts that every element is above a number."""
        self._assert_order(operator.gt, "above", a, comparison_target)

    def assertAllGreaterEqual(self, a: ArrayLike, comparison_target: ArrayLike) -> None:
        """Asserts that every element is at least a number."""
        self._assert_order(operator.ge, "at least", a, comparison_target)

    def assertAllLess(self, a: ArrayLike, comparison_target: ArrayLike) -> None:
        """Asserts that every element is below a number."""
        self._assert_order(operator.lt, "below", a, comparison_target)

    def assertAllLessEqual(self, a: ArrayLike, comparison_target: ArrayLike) -> None:
        """Asserts that every element is at most a number."""
        self._assert_order(operator.le, "at most", a, comparison_target)

    def assertAllInRange(
        self,
        target: ArrayLike,
        lower_bound: float,
        upper_bound: float,
        open_lower_bound: bool = False,
        open_upper_bound: bool = False,
    ) -> None:
        """Asserts that every element is a real number between the bounds. An open bound is left out."""
        values = _host(target)
        if not (jnp.issubdtype(values.dtype, jnp.floating) or jnp.issubdtype(values.dtype, jnp.integer)):
            self.fail(f"target must hold integers or floats, but has dtype {values.dtype}.")
        above = values > lower_bound if open_lower_bound else values >= lower_bound
        below = values < upper_bound if open_upper_bound else values <= upper_bound
        span = f"{'[('[open_lower_bound]}{lower_bound}, {upper_bound}{'])'[open_upper_bound]}"
        self._require(above & below, values, f"are outside {span}")

    def assertAllInSet(self, target: ArrayLike, expected_set: Iterable[Any]) -> None:
        """Asserts that every element is one of `expected_set`."""
        values, allowed = _host(target), list(expected_set)
        self._require(np.isin(values, allowed), values, f"are not in {allowed}")

    def assertDTypeEqual(self, target: ArrayLike, expected_dtype: DTypeLike) -> None:
        """Asserts that an array has a dtype, of NumPy, JAX or TensorFlow."""
        self.assertEqual(_host(target).dtype, read_dtype(expected_dtype))

    def assertShapeEqual(self, input_a: Any, input_b: Any, msg: str | None = None) -> None:
        """Asserts that two arrays have one shape. Anything else, such as a list, is a `TypeError`."""
        for name, x in ("input_a", input_a), ("input_b", input_b):
            if not hasattr(x, "shape"):
                raise TypeError(f"{name} must be an array, but got {type(x).__name__}.")
        self.assertEqual(tuple(input_a.shape), tuple(input_b.shape), msg)

    def assertDeviceEqual(self, device1: str | Device, device2: str | Device, msg: str | None = None) -> None:
        """Asserts that two JAX devices or names, such as "/cpu:0" and "/device:CPU:0", are one device."""
        self.assertEqual(full_name(device1), full_name(device2), msg)

    def assertDictEqual(self, a: Mapping[Any, Any], b: Mapping[Any, Any], msg: str | None = None) -> None:
        """Asserts that the keys are equal, and that each pair of values is equal or, if floats, close."""
        try:
            super().assertDictEqual(a, b, msg)
        except (AssertionError, ValueError):  # Arrays have no truth value.
            if not any(
                _is_array(x) or isinstance(x, float)
                for x in jax.tree.leaves([*a.values(), *b.values()], _is_array)
            ):
                raise
            self.assertCountEqual(a, b, msg)
            for key in a:
                leaves = jax.tree.leaves(_compare.to_host(a[key]))
                tolerance = 1e-6 if any(np.asarray(x).dtype.kind == "f" for x in leaves) else 0
                self.assertAllClose({key: a[key]}, {key: b[key]}, tolerance, tolerance, msg)
