"""A step whose batch leaves replicas idle gives what it would on a strategy without them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import xlaops
from xlaops.distribute import MirroredStrategy, get_replica_context

BATCH = np.arange(1, 7, dtype=np.float32)


def context():
    return get_replica_context()


LOSSES = {
    "sum": lambda y: y.sum() * context().all_reduce("sum", y.sum()),
    "mean": lambda y: y.sum() * context().all_reduce("mean", y.sum()),
    "first": lambda y: y.sum() * context().all_reduce("only_first_replica", y.sum()),
    "gather": lambda y: y.sum() * (context().all_gather(y, 0) ** 2).sum(),
    "slices": lambda y: y.sum() * context().all_reduce("sum", xlaops.IndexedSlices(y, [0, 1])).values.sum(),
    "id": lambda y: (
        y.sum() / (context().num_replicas_in_sync - context().replica_id_in_sync_group).astype(float)
    ),
}


def gradients(devices, loss):
    strategy = MirroredStrategy(jax.devices("cpu")[:devices])
    (batch,) = strategy.experimental_distribute_dataset([BATCH])
    inside = strategy.run(lambda x: jax.grad(lambda w: loss(w * x))(jnp.float32(0.5)), (batch,))
    outside = jax.grad(lambda w: strategy.reduce("sum", strategy.run(lambda w, x: loss(w * x), (w, batch))))
    return float(strategy.reduce("sum", inside)), float(outside(jnp.float32(0.5)))


def test_the_worked_gradient():
    assert gradients(4, LOSSES["sum"]) == (441, 441)


@pytest.mark.parametrize("name", list(LOSSES)[1:])
def test_gradients_inside_and_outside_run(name):
    assert gradients(4, LOSSES[name]) == pytest.approx(gradients(3, LOSSES[name]))
