"""`with_sharding_constraint` may split a dimension unevenly. XLA pads the shards, and that must not count."""

import itertools

import jax
import numpy as np
import pytest

import xlaops
from tests.support import assert_all_close

SPLITS = list(itertools.product([jax.P(), jax.P("x")], repeat=3))[1:]


@pytest.mark.crossing(8)
@pytest.mark.parametrize("specs", SPLITS, ids=str)
@pytest.mark.parametrize("how", ["add", "max", "min", "mul"])
def test_scatters(how, specs):
    check(how, specs)


@pytest.mark.parametrize("how", ["max", "mul"])
def test_only_the_updates_are_split(how):
    check(how, SPLITS[0])


def check(how, specs):
    mesh = jax.make_mesh((len(jax.devices()),), ("x",), (jax.sharding.AxisType.Auto,))
    rng, sign = np.random.default_rng(0), 1 if how == "min" else -1
    table, updates = (sign * (1 + rng.random((rows, 3), np.float32)) for rows in (7, 5))
    indices = np.int32([[5], [4], [3], [1], [4]])

    def scatter(*arrays):
        arrays = jax.lax.with_sharding_constraint(arrays, tuple(jax.NamedSharding(mesh, x) for x in specs))
        return getattr(xlaops, f"tensor_scatter_nd_{how}")(*arrays)

    want = table.copy()
    combine = {"add": np.add, "max": np.maximum, "min": np.minimum, "mul": np.multiply}[how]
    combine.at(want, indices[:, 0], updates)
    assert_all_close(jax.jit(scatter)(table, indices, updates), want)
