"""With determinism on, nothing in a program lowered for CUDA depends on the order of a scatter's writes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import xlaops
from tests.contract.problems import label, problem
from xlaops._cli import catalogue
from xlaops._cli.case import main_output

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


def order_dependent(function, *args):
    """Lists the operations of the CUDA program whose result depends on the order of colliding writes."""
    module = jax.jit(function).trace(*args).lower(lowering_platforms=("cuda",)).compiler_ir()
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
