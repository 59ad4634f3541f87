"""Running cases on a device and measuring how far they are from the reference."""

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import xlaops
from xlaops._catalogue.case import Arrays, Case
from xlaops._catalogue.cases import BASIC, SPLIT
from xlaops._choice.forcing import prefer
from xlaops._tools.closeness import distances, sizes
from xlaops._tools.survey import each_method

_TOLERANCES = {"float64": 1e-12, "float32": 1e-5, "complex64": 1e-5, "float16": 2**-9, "bfloat16": 2**-6}


class Trial(NamedTuple):
    """A case in one dtype and the given modes. With the methods that it `prefers`, it `reaches` others.

    The modes are `"eager"` and `"jit"`, and with several devices `"sharded"`, for arrays that are split
    beforehand, and `"split"`, for arrays that `jit(in_shardings=)` splits.
    """

    case: Case
    dtype: str
    modes: tuple[str, ...]
    prefers: Mapping[str, str] = {}
    reaches: Sequence[tuple[str, str]] = ()


class Outcome(NamedTuple):
    """The outcome of a trial. An error is None where nothing was compared."""

    op: str
    case: str
    dtype: str
    modes: tuple[str, ...]
    value_error: float | None
    gradient_error: float | None
    tolerance: float
    ok: bool
    exception: str | None = None
    methods: Sequence[str] = ()


def tolerance(dtype: Any) -> float:
    """Returns the error allowed: two units in the last place for half floats, none for integers."""
    return _TOLERANCES.get(jnp.dtype(dtype).name, 0.0)


def largest_error(actual: Any, expected: Any) -> float:
    """Returns the largest `|actual - expected| / max(1, |expected|)` over two trees of arrays.

    It is infinite if they differ in shape, in dtype, or in where their NaNs and infinities are.
    """
    worst = 0.0
    for got, want in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        if got.shape != want.shape or got.dtype != jax.dtypes.canonicalize_dtype(want.dtype):
            return math.inf
        worst = max(worst, float(np.max(distances(got, want) / np.maximum(sizes(want), 1), initial=0)))
    return worst


def plan_each_op(cases: Sequence[Case]) -> Iterator[Trial]:
    """Lists one trial for each op: its first case, jitted, in its main dtype."""
    firsts = {case.title: case for case in reversed(cases)}
    return (Trial(case, case.dtypes[0], ("jit",)) for case in cases if firsts[case.title] is case)


def plan(cases: Sequence[Case], full: bool) -> Iterator[Trial]:
    """Lists the trials. Compiling takes nearly all the time, so unless `full` is set they are a sample.

    In the sample each op's basic case runs in float32 in both modes and, jitted, in one of its other dtypes,
    which go round from op to op. The hard cases run jitted in float32.
    """
    used: list[str] = []
    for case in cases:
        main, *others = (name for name in case.dtypes if jax.dtypes.canonicalize_dtype(name) == name)
        if full:
            yield from (Trial(case, dtype, ("eager", "jit")) for dtype in (main, *others))
        elif case in BASIC:
            yield Trial(case, main, ("eager", "jit"))
            yield Trial(case, rarest := min(others, key=used.count), ("jit",))
            used.append(rarest)
        else:
            yield Trial(case, main, ("jit",))


def plan_sharded(cases: Sequence[Case], full: bool) -> Iterator[Trial]:
    """Lists the trials for several devices. Unless `full` is set, a case runs in one of the two modes."""
    for case in cases:
        if full or case in SPLIT:
            yield Trial(case, case.dtypes[0], ("sharded",) if case.stateful else ("sharded", "split"))
        elif not case.stateful and (case in BASIC or "NaN" in case.label):
            yield Trial(case, case.dtypes[0], ("sharded",) if case in BASIC else ("split",))


def _step(case: Case, data: Arrays, indices: Arrays, cotangent: Any) -> Any:
    if case.stateful:
        return case.call(data | {"ref": xlaops.Variable(data["ref"])}, indices)
    return case.call(data, indices), case.value_and_gradient(data, indices, cotangent)


def plan_methods(cases: Sequence[Case], platform: str) -> Iterator[Trial]:
    """Lists trials that together run every method that the cases can reach and that is correct here."""
    seen: set[tuple[str, str]] = set()
    for case in cases:
        inputs = case.draw(case.dtypes[0])
        cotangent = case.cotangent(case.expected(*inputs))
        try:
            with xlaops.config.op_determinism(case.deterministic):
                found = list(
                    each_method(functools.partial(_step, case), (*inputs, cotangent), platform, seen)
                )
        except Exception:  # Running the case then fails its row, and the other ops get their turn.
            found = [({}, [])]
        yield from (Trial(case, case.dtypes[0], ("jit",), *methods) for methods in found)


def _shardings(case: Case, inputs: Any, devices: Sequence[Any]) -> Any:
    """Splits each array that divides evenly over 2, 4 or 8 of the devices."""
    count = min(2 ** int(math.log2(len(devices))), 8)
    mesh = jax.sharding.Mesh(np.array(devices[:count]), ("x",), axis_types=(jax.sharding.AxisType.Auto,))

    def sharding(x: np.ndarray) -> jax.NamedSharding:
        even = x.ndim > case.split and x.shape[case.split] % count == 0
        return jax.NamedSharding(mesh, jax.P(*[None] * case.split, "x") if even else jax.P())

    return jax.tree.map(sharding, inputs)


def _execute(case: Case, mode: str, inputs: Any, devices: Sequence[Any]) -> tuple[Any, Arrays]:
    wrap: Any = (lambda function: function) if mode == "eager" else jax.jit
    if mode == "split":
        wrap = functools.partial(jax.jit, in_shardings=_shardings(case, inputs, devices))
    else:
        inputs = jax.device_put(inputs, _shardings(case, inputs, devices) if mode == "sharded" else None)
    data, indices, cotangent = inputs
    if not case.stateful:  # A new function each time, so that no earlier trace is reused.
        return wrap(lambda *inputs: case.value_and_gradient(*inputs))(data, indices, cotangent)
    variable = xlaops.Variable(data["ref"])

    def write(updates: jax.Array, indices: Arrays) -> None:
        case.call({"ref": variable, "updates": updates}, indices)

    wrap(write)(data["updates"], indices)
    return variable.numpy(), {}


def run(trial: Trial, devices: Sequence[Any]) -> Outcome:
    """Runs a trial. An op that raises fails its row, so that the other ops still get their turn."""
    case, dtype, modes, prefers, reaches = trial
    data, indices = case.draw(dtype)
    expected = case.expected(data, indices)
    cotangent = case.cotangent(expected)
    gradient = case.expected_gradient(data, indices, cotangent)
    heading, limit = (case.title, case.label, dtype, modes), tolerance(dtype)
    methods = list(map("=".join, reaches))
    try:
        with (
            jax.default_device(devices[0]),
            xlaops.config.op_determinism(case.deterministic),
            prefer(prefers),
        ):
            results = [_execute(case, mode, (data, indices, cotangent), devices) for mode in modes]
            alone = [_execute(case, "jit", (data, indices, None), devices)] if reaches else []
        value_error = max(largest_error(value, expected) for value, _ in results + alone)
        gradient_error = max(largest_error(found, gradient) for _, found in results)
    except Exception as error:
        return Outcome(*heading, None, None, limit, False, f"{type(error).__name__}: {error}", methods)
    ok = max(value_error, gradient_error) <= limit
    return Outcome(*heading, value_error, gradient_error if gradient else None, limit, ok, None, methods)
