"""Rows that the CPU scatters as strips of a flat table, against NumPy."""

import jax
import numpy as np
import pytest

import xlaops
from tests.support import cpu_methods

SHAPES = {"halves": ((1500,), (30,)), "batched": ((3, 700), (4, 4)), "batched halves": ((2, 3, 250), (26,))}
UFUNCS = {"add": np.add, "sub": np.subtract, "min": np.minimum, "max": np.maximum}
SLOTS = 97


def draw(positions, tail):
    rng = np.random.default_rng(0)
    rows = rng.integers(SLOTS, size=positions, dtype=np.int32)
    wraps_to_a_slot = -(-(2**32) // np.prod(tail))  # Times the width, it is a small number in 32 bits.
    rows.flat[:7] = [-1, SLOTS, 2**31 - 1, -(2**31), wraps_to_a_slot, 1 - wraps_to_a_slot, SLOTS - 1]
    table, updates = (rng.standard_normal((*lead, *tail), np.float32) for lead in ((SLOTS,), positions))
    return table, rows, updates, (rows >= 0) & (rows < SLOTS)


@pytest.mark.parametrize("shapes", SHAPES)
@pytest.mark.parametrize("how", UFUNCS)
def test_bad_rows_are_dropped_and_the_rest_apply_in_order(how, shapes):
    table, rows, updates, good = draw(*SHAPES[shapes])
    op, expected = getattr(xlaops, f"tensor_scatter_nd_{how}"), table.copy()
    UFUNCS[how].at(expected, rows[good], updates[good])
    assert "scatter=strips" in cpu_methods(op, table, rows[..., None], updates)
    with jax.default_device(jax.devices("cpu")[0]):
        for run in (op, jax.jit(op, static_argnums=3)):
            np.testing.assert_array_equal(run(table, rows[..., None], updates, "IGNORE"), expected)


@pytest.mark.parametrize("shapes", SHAPES)
def test_a_gather_differentiates_in_both_modes_and_twice(shapes):
    table, rows, _, good = draw(*SHAPES[shapes])
    table = np.round(4 * table)
    reads = np.bincount(rows[good], minlength=SLOTS).reshape(-1, *[1] * (table.ndim - 1))

    def energy(table):
        return (xlaops.gather_nd(table, rows[..., None], bad_indices_policy="IGNORE") ** 2).sum() / 2

    gradient = jax.grad(energy)
    assert "scatter=strips" in cpu_methods(gradient, table)
    pushed = jax.jit(lambda t: jax.jvp(gradient, (t,), (t,)))(table)
    pulled = jax.jit(lambda t: jax.vjp(gradient, t)[1](t))(table)
    for found in (*pushed, *pulled):
        np.testing.assert_array_equal(found, reads * table)


@pytest.mark.parametrize("shapes", SHAPES)
def test_neither_a_donated_table_nor_the_updates_are_copied(shapes):
    positions, tail = SHAPES[shapes]
    table = np.zeros((5000, *tail), np.float32)
    rows, updates = np.zeros((*positions, 1), np.int32), np.zeros((*positions, *tail), np.float32)
    with jax.default_device(jax.devices("cpu")[0]):
        program = (
            jax.jit(xlaops.tensor_scatter_nd_add, donate_argnums=0).lower(table, rows, updates).compile()
        )
    assert program.memory_analysis().temp_size_in_bytes < updates.nbytes / 4
