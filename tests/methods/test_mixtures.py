"""Methods of different choices together, as `force` and `tune` may combine them."""

import itertools

import jax
import numpy as np
import pytest

import xlaops
from tests.contract.problems import quick_jit
from tests.oracles.calls import assert_agree, using_any
from tests.oracles.drawn import OPS, Draw

AVAILABLE = xlaops.methods.available()


@pytest.mark.parametrize(
    ("record", "shares"), list(itertools.product(AVAILABLE["tie_record"], AVAILABLE["tie_shares"]))
)
def test_ties_are_shared_however_they_were_recorded(record, shares):
    def total(table, updates):
        return xlaops.tensor_scatter_nd_max(table, [[0], [0], [1]], updates).sum()

    table, updates = (np.float32(column)[:, None].repeat(8, 1) for column in ([0, 5], [5, 5, 5]))
    with xlaops.methods.force({"tie_record": record, "tie_shares": shares}):
        gradients = jax.jit(jax.grad(total, (0, 1)))(table, updates)
    assert [x[:, 0].tolist() for x in gradients] == [[0, 0.5], [0.5, 0.5, 0.5]]


@pytest.mark.parametrize("method", ["slices", "blocks", "levels", "plain"])
def test_the_first_cell_wins_a_window_of_the_lowest_value(method):
    with xlaops.methods.force({"window_winners": method}):
        _, cells = xlaops.nn.max_pool_with_argmax(np.zeros((1, 9, 1), np.uint8), 3, 2, "VALID")
    assert cells.ravel().tolist() == [0, 2, 4, 6]


@pytest.mark.crossing(3)
@pytest.mark.slow
@pytest.mark.parametrize("first", range(0, 48, 8))
def test_random_mixtures(first):
    for seed in range(first, first + 8):
        rng = np.random.default_rng(seed)
        call = Draw(OPS[7 * seed % len(OPS)], rng).call()
        program = quick_jit(call.case.value_and_gradient)
        with using_any(rng):
            found = jax.device_get(program(call.data, call.indices, call.cotangent))
        assert_agree(found, call.by_reference(), f"Seed {seed}, {call.op}: a result")
    jax.clear_caches()
