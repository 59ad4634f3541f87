"""The reference on its own: its names, worked examples, and its gradients against finite differences."""

import ast
import inspect
import operator
import sys
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest

import xlaops
from tests.contract.problems import label, public_ops
from xlaops import reference
from xlaops._catalogue import cases as catalogue
from xlaops._catalogue.case import main_output

STATELESS = sorted(op for op in public_ops() if not op.startswith("state."))
NAMES = {case.op: case.name for case in catalogue.BASIC}
NAN, INF = np.nan, np.inf


def test_it_has_every_stateless_op():
    assert set(reference.__all__) == {NAMES[op] for op in STATELESS} | {
        "vjp",
        "edge_aggregate",
        "edge_dot",
        "edge_propagate",
    }


@pytest.mark.parametrize("op", STATELESS)
def test_arguments_are_those_of_the_op(op):
    def arguments(function):
        found = [(p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()]
        keyword_only = [argument for argument in found if argument[1] is inspect.Parameter.KEYWORD_ONLY]
        return found[: len(found) - len(keyword_only)], sorted(keyword_only)

    assert arguments(getattr(reference, NAMES[op])) == arguments(operator.attrgetter(op)(xlaops))


def test_it_imports_only_numpy_and_the_standard_library():
    imported = set()
    for path in (*(folder := Path(reference.__file__).parent).glob("*.py"), folder.parent / "_families.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                imported |= (
                    {node.module} if isinstance(node, ast.ImportFrom) else {a.name for a in node.names}
                )
    imported.remove("xlaops._families")  # It only names functions, and is read here too.
    outside = {name.split(".")[0] for name in imported if not name.startswith("xlaops.reference")}
    assert outside - sys.stdlib_module_names == {"numpy"}


def line(*values):
    return np.reshape(np.float32(values), (1, -1, 1))


@pytest.mark.parametrize(
    ("op", "args", "options", "value", "gradients"),
    [
        (
            "tensor_scatter_nd_update",
            (np.zeros(3), [[2], [0], [2]], [5, 6, 9]),
            {},
            [6, 0, 9],
            [[0, 1, 0], [0, 1, 1]],
        ),
        (
            "tensor_scatter_nd_add",
            (np.zeros(3), [[-1], [1]], [4, 5], "IGNORE"),
            {},
            [0, 5, 0],
            [[1, 1, 1], [0, 1]],
        ),
        (
            "tensor_scatter_nd_max",
            ([2.0, 1], [[0], [0], [1]], [2, 2, NAN]),
            {},
            [2, NAN],
            [[1 / 3, 0], [1 / 3, 1 / 3, 0]],
        ),
        ("segment_max", ([6.0, 6, 1, -INF], [0, 0, 0, 2]), {}, [6, 0, -INF], [[0.5, 0.5, 0, 1]]),
        ("segment_prod", ([2.0, 0, 5, 3], [0, 0, 0, 1]), {}, [0, 3], [[0, 10, 0, 1]]),
        ("unsorted_segment_max", ([0.0, 7], [0, -1], 2), {"fill_value": 0}, [0, 0], [[1, 0]]),
        ("unsorted_segment_softmax", ([-INF, -INF, NAN], [0, 0, -1], 1), {}, [0, 0, 0], [[0, 0, 0]]),
        ("max_pool1d", (line(1, NAN, NAN), 3, 1, "VALID"), {}, [NAN], [[0, 1, 0]]),
        ("max_pool1d", (line(-INF, -INF), 3, 2, [(2, 0)]), {}, [-INF], [[1, 0]]),
        ("max_pool1d", (line(3, 3, 1), 3, 1, "VALID"), {"ties": "split"}, [3], [[0.5, 0.5, 0]]),
        (
            "max_pool1d",
            (line(3, 1, 4, 1, 5), 2, 2, "VALID"),
            {"ceil_mode": True},
            [3, 4, 5],
            [[1, 0, 1, 0, 1]],
        ),
        ("max_pool1d", (line(*range(8)), 2, 4, "SAME"), {}, [1, 5], [[0, 1, 0, 0, 0, 1, 0, 0]]),
        ("max_pool1d", (line(7), 2, 1, "SAME"), {"dilations": 2}, [-INF], [[0]]),
        ("max_pool1d", (line(7), 2, 1, "VALID"), {}, [], [[0]]),
        ("avg_pool1d", (line(4, 8, 12), 2, 1, "SAME"), {}, [6, 10, 12], [[0.5, 1, 1.5]]),
        ("avg_pool1d", (line(4, 8), 2, 1, "SAME"), {"count_include_pad": True}, [6, 4], [[0.5, 1]]),
        (
            "adaptive_avg_pool",
            (line(2, 4, 6, 8, 10), 3),
            {},
            [3, 6, 9],
            [[1 / 2, 5 / 6, 1 / 3, 5 / 6, 1 / 2]],
        ),
    ],
)
def test_worked_examples(op, args, options, value, gradients):
    function = getattr(reference, op)
    np.testing.assert_allclose(function(*args, **options).ravel(), value)
    for found, expected in zip(reference.vjp(function, 1.0, *args, **options), gradients, strict=True):
        np.testing.assert_allclose(found.ravel(), expected)


def test_dtypes_other_than_floats():
    assert reference.tensor_scatter_nd_div([-7, 7], [[0], [1]], [2, -2]).tolist() == [-3, -3]
    assert reference.segment_mean([-3, -4], [0, 0]).tolist() == [-3]
    assert reference.unsorted_segment_mean([-3, -4], [0, 0], 1).tolist() == [-3.5]
    assert reference.scatter_nd([[0], [0]], [True, True], [2]).tolist() == [True, False]
    assert reference.scatter_nd([[1], [1]], ["a", "é"], [2]).tolist() == [b"", "aé".encode()]
    assert reference.tensor_scatter_nd_update(["a", "b"], [[1]], ["longer"]).tolist() == [b"a", b"longer"]
    assert reference.gather(["a", "b"], [1, 2], bad_indices_policy="IGNORE").tolist() == [b"b", b""]


def test_bfloat16_is_rounded_once_and_has_its_own_limits():
    ones, ids = np.ones(5000, jnp.bfloat16), np.zeros(5000, int)
    assert reference.unsorted_segment_sum(ones, ids, 1).tolist() == [4992]
    assert reference.unsorted_segment_max(ones, ids, 2).tolist() == [1, jnp.finfo(jnp.bfloat16).min]


def test_a_table_in_parts_gets_a_gradient_in_parts():
    parts = [np.array([[1.0], [2.0]]), np.array([[3.0]])]
    assert reference.embedding_lookup(parts, [2, 0, 2]).tolist() == [[3], [1], [3]]
    (gradient,) = reference.vjp(reference.embedding_lookup, 1.0, parts, [2, 0, 2])
    assert [part.tolist() for part in gradient] == [[[1], [0]], [[2]]]


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: reference.gather([1, 2], [-1]), "out of range"),
        (lambda: reference.scatter_nd([[2]], [1], [2]), "out of range"),
        (lambda: reference.scatter_nd([[0]], [1, 2], [2]), "do not fit"),
        (lambda: reference.segment_sum([1, 2], [1, 0]), "sorted"),
        (lambda: reference.tensor_scatter_nd_div([1], [[0]], [0]), "zero"),
        (lambda: reference.max_pool1d(line(1), 3, 1, "VALID"), "does not fit"),
        (lambda: reference.vjp(np.sum, 1.0, [1.0]), "xlaops.reference"),
    ],
)
def test_bad_arguments(call, words):
    with pytest.raises(ValueError, match=words):
        call()


@pytest.mark.parametrize(
    "case", [c for c in catalogue.BASIC if not c.stateful and "segment_arg" not in c.op], ids=label
)
def test_gradients_match_finite_differences(case):
    rng, step = np.random.default_rng(0), 1e-6
    data, indices = case.draw("float64")
    moving = [key for key in data if not key.startswith("orig_")]  # Those only say which cell matches.
    data |= {key: data[key] + rng.uniform(-0.2, 0.2, data[key].shape) for key in moving}  # No ties.
    cotangent = case.cotangent(case.expected(data, indices))
    gradients = case.expected_gradient(data, indices, cotangent)
    for key in moving:
        direction = rng.normal(size=data[key].shape)
        ahead, behind = (
            main_output(case.expected(data | {key: data[key] + h * direction}, indices))
            for h in (step, -step)
        )
        slope = np.sum(cotangent * (ahead - behind)) / (2 * step)
        assert np.sum(gradients[key] * direction) == pytest.approx(slope, rel=1e-6, abs=1e-7)
