"""With determinism on, nothing in a program lowered for CUDA depends on the order of a scatter's writes."""

import pathlib
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import xlaops
from tests.contract.problems import label, problem
from xlaops._catalogue import cases as catalogue
from xlaops._catalogue.case import main_output

COMMUTATIVE = {"stablehlo.minimum", "stablehlo.maximum", "stablehlo.or", "stablehlo.and"}
EXACT_ON_INTEGERS = {"stablehlo.add", "stablehlo.subtract", "stablehlo.multiply"}


def _operations(operation):
    yield operation
    for region in operation.regions:
        for block in region:
            for child in block:
                yield from _operations(child.operation)


def _depends_on_order(operation):
    if operation.name != "stablehlo.scatter":
        return operation.name == "stablehlo.select_and_scatter"
    attributes = operation.attributes
    if "unique_indices" in attributes and attributes["unique_indices"].value:
        return False
    body = [inner.name for inner in _operations(operation)][1:-1]  # Empty for an overwrite.
    on_integers = str(operation.results[0].type.element_type).startswith(("i", "ui"))
    return len(body) != 1 or body[0] not in COMMUTATIVE | (EXACT_ON_INTEGERS if on_integers else set())


def order_dependent(function, *args, platform="cuda"):
    """Lists the operations of the lowered program whose result depends on the order of colliding writes."""
    module = jax.jit(function).trace(*args).lower(lowering_platforms=(platform,)).compiler_ir()
    return [str(operation) for operation in _operations(module.operation) if _depends_on_order(operation)]


def _lower_with_derivatives(case):
    (data, indices, cotangent), _ = problem(case)
    if case.stateful:
        variable = xlaops.Variable(data["ref"])
        return order_dependent(
            lambda u, i: case.call({"ref": variable, "updates": u}, i).read_value(), data["updates"], indices
        )

    def program(data, indices, cotangent):
        tangent = jax.jvp(lambda data: main_output(case.call(data, indices)), (data,), (data,))[1]
        return case.call(data, indices), case.value_and_gradient(data, indices, cotangent), tangent

    return order_dependent(program, data, indices, cotangent)


@pytest.mark.crossing(50)
@pytest.mark.slow
@pytest.mark.parametrize("case", catalogue.CASES, ids=label)
def test_value_gradient_and_tangent_have_no_order_dependent_scatter(case):
    with xlaops.config.op_determinism():
        assert _lower_with_derivatives(case) == []


@pytest.mark.parametrize(
    "op", ["scatter_nd", "tensor_scatter_nd_mul", "gather", "math.unsorted_segment_sum", "state.scatter_add"]
)
def test_they_have_one_with_determinism_off(op):
    assert _lower_with_derivatives(next(case for case in catalogue.BASIC if case.op == op))


@pytest.mark.parametrize(
    ("function", "count"),
    [
        (lambda x, i: x.at[i].add(x), 1),
        (lambda x, i: x.at[i].multiply(x), 1),
        (lambda x, i: x.at[i].set(x), 1),
        (lambda x, i: i.at[i].set(i), 1),
        (
            lambda x, i: jax.grad(
                lambda x: lax.reduce_window(x, -jnp.inf, lax.max, (2,), (1,), "VALID").sum()
            )(x),
            1,
        ),
        (lambda x, i: lax.scan(lambda x, _: (x.at[i].add(x), None), x, length=2), 1),
        (lambda x, i: x.at[i].add(x, unique_indices=True), 0),
        (lambda x, i: x.at[i].max(x), 0),
        (lambda x, i: i.at[i].add(i), 0),
    ],
)
def test_the_detector_on_plain_jax(function, count):
    assert len(order_dependent(function, np.ones(3, np.float32), np.zeros(3, np.int32))) == count


UNTESTED_JAXLIB = """
import jax, jaxlib.version, numpy as np
jaxlib.version.__version_info__ = (99, 0, 0)
import xlaops
from tests.contract.test_determinism import order_dependent

def step(x, ids):
    def total(x):
        rows = xlaops.tensor_scatter_nd_update(x[:size], ids[:, None], x)
        rows = xlaops.gather(xlaops.tensor_scatter_nd_max(rows, ids[:, None], x), ids)
        sums = xlaops.math.unsorted_segment_sum(rows, ids, 9)
        return xlaops.nn.max_pool1d(sums[:, None], 3, 2, "SAME").sum()
    return jax.value_and_grad(total)(x)

with xlaops.config.op_determinism():
    for size, count in [(4, 8), (4, 2**19), (2**20, 2**20)]:
        assert not order_dependent(step, np.ones(count, "f"), np.zeros(count, "i"), platform="cpu")
assert xlaops.tensor_scatter_nd_update([0, 0, 0], [[2], [0], [2]], [5, 6, 9]).tolist() == [6, 0, 9]
"""


@pytest.mark.slow
def test_a_newer_jaxlib_is_not_trusted_to_scatter_in_order():
    root = pathlib.Path(__file__).parents[2]
    done = subprocess.run([sys.executable, "-c", UNTESTED_JAXLIB], cwd=root, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("xlaops has been tested with jaxlib up to") == 1
