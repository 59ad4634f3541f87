"""Every stateless function, with one argument made wrong, gives the reference's result or an xlaops error."""

import functools
import inspect
import random

import jax
import numpy as np
import pytest

from tests.inputs.calls import CALLS, GRAPHS
from tests.support import checks
from xlaops import errors, reference

ARRAY_CHANGES = {
    "scalar": lambda x: x.flat[0],
    "flat": np.ravel,
    "first row": lambda x: x[0],
    "leading axis": lambda x: x[None],
    "trailing axis": lambda x: x[..., None],
    "transposed": np.transpose,
    "no rows": lambda x: x[:0],
    "no columns": lambda x: x[..., :0],
    "short": lambda x: x[1:],
    "wide": lambda x: np.concatenate([x, x], axis=-1),
    "reversed": lambda x: x[::-1],
    "negative": lambda x: -x,
    "zeros": np.zeros_like,
    "large": lambda x: x + 50,
    "huge": lambda x: x.astype(np.int64) + 2**32,
    "fractions": lambda x: x + 0.5,
    "nan": lambda x: np.where(x == x.flat[0], np.nan, x),
    "bool": lambda x: x > 1,
    "uint8": lambda x: x.astype(np.uint8),
    "float16": lambda x: x.astype(np.float16),
    "complex": lambda x: x * np.complex64(1 + 1j),
    "text": lambda x: x.astype(str),
    "dates": lambda x: x.astype(int).astype("datetime64[s]"),
    "ragged": lambda x: [x.tolist(), 1],
    "none": lambda x: None,
    "object": lambda x: object(),
}
# Sizes are small or beyond every limit: one in between is a fair request for more memory than a test has.
OPTIONS = [
    *(None, True, -9, -1, 0, 1, 3, 7, 2**41, 2**64, -(2**64), 1.5, float("nan"), 1j),
    *("", "nonsense", b"SAME", "valid", "NCHW", "NDHWC", "IGNORE", "split", "AVG"),
    *([], [0], [3], [-1], [None], [2.5], [3, 2], [2**41, 2], [1, 2, 1], [2, 1, 1], [1] * 40),
    *(
        [[1, 0]],
        [[9, 9]],
        [[0, -1]],
        [[1], [1, 2]],
        np.zeros((2, 2)),
        np.array([1, 1]),
        {"a": 1},
        object(),
        np.int8,
    ),
]


def wrong_calls(name):
    """Lists `(description, arguments)` for every change to one argument."""
    op, valid = CALLS[name]
    calls = []
    for key in inspect.signature(op).parameters:
        if isinstance(valid.get(key), np.ndarray):
            changes = [(label, change(valid[key])) for label, change in ARRAY_CHANGES.items()]
        else:
            # `unique_indices=True` would be a false promise about these indices, not a bad argument.
            options = [x for x in OPTIONS if key != "unique_indices" or not (isinstance(x, int) and x == 1)]
            changes = [(repr(x), x) for x in options]
        calls += [(f"{key}: {label}", valid | {key: value}) for label, value in changes]
    return calls


def as_jax_reads_it(value):
    wide = isinstance(value, np.ndarray) and value.dtype == np.float64
    return value.astype(np.float32) if wide else value


def check(name, arguments):
    """Returns whether the call gave a result."""
    call = functools.partial(CALLS[name][0], **arguments)
    try:
        result = checks.evaluate(call())
    except errors.OpError as error:
        op = "Edges." * (name in GRAPHS) + CALLS[name][0].__name__
        assert str(error).startswith(f"{op}: ") and str(error).endswith("."), error
        return False
    arguments = GRAPHS.get(name, {}) | arguments
    expected = getattr(reference, name)(**{key: as_jax_reads_it(x) for key, x in arguments.items()})
    checks.assertAllClose(result, expected)
    return True


def check_all(name, calls):
    assert check(name, CALLS[name][1]), "The valid call is refused, so every change to it may be."
    failures = []
    for description, arguments in calls:
        try:
            check(name, arguments)
        except Exception as error:
            failures.append(f"{name}({description}): {error!r}")
    assert not failures, "\n".join(failures)


def test_every_stateless_function_has_a_call():
    assert set(CALLS) == set(reference.__all__) - {"vjp", "compute_average_loss", "edge_propagate"}


@pytest.mark.crossing(25)
@pytest.mark.parametrize("name", CALLS)
def test_a_seeded_sample_of_wrong_calls(name):
    check_all(name, random.Random(name).sample(wrong_calls(name), 12))


@pytest.mark.crossing(15)
@pytest.mark.slow
@pytest.mark.parametrize("name", CALLS)
def test_all_wrong_calls(name):
    check_all(name, wrong_calls(name))
    jax.clear_caches()
