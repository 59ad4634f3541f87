"""Trains an embedding table with sparse updates beside a dense layer under Optax, then resumes from Orbax.

The task is synthetic: each item has a hidden score, and a basket's label is the sum of its items' scores. The
table is updated by Adagrad on the rows that a batch touches, so a step does not depend on the number of
items.

    python examples/embedding_model.py --steps 2000 --items 100000
"""

import argparse
import pathlib
import tempfile
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp

from xlaops import Variable, state

WIDTH, BASKET, BATCH, TABLE_RATE = 16, 4, 256, 0.05
OPTIMISER = optax.adam(1e-2)


class Model(NamedTuple):
    """All the state of training, as Variables."""

    table: Variable
    squares: Variable  # Adagrad's sum of squared gradients, for each element of the table.
    dense: dict[str, Variable]
    optimiser: Any


class Report(NamedTuple):
    """Losses on held-out baskets."""

    first_loss: float
    last_loss: float
    resumed_loss: float


def new_model(items: int, seed: int) -> Model:
    """Returns an untrained model."""
    rng = np.random.default_rng(seed)
    dense = {"kernel": Variable(rng.normal(0, WIDTH**-0.5, WIDTH)), "bias": Variable(0.0)}
    return Model(
        table=Variable(rng.normal(0, 0.01, (items, WIDTH)), name="table"),
        squares=Variable(np.full((items, WIDTH), 1e-6), name="squares"),
        dense=dense,
        optimiser=jax.tree.map(Variable, OPTIMISER.init(state.read(dense))),
    )


def baskets(scores: np.ndarray, step: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the ids and labels of a step. A few items are far more popular than the rest."""
    ids = (np.random.default_rng(step).zipf(1.2, (BATCH, BASKET)) - 1) % len(scores)
    return ids, scores[ids].sum(1)


def squared_error(rows: jax.Array, dense: dict[str, Variable], labels: jax.Array) -> jax.Array:
    """Returns the loss of baskets whose embeddings are `rows`."""
    return ((rows.sum(1) @ dense["kernel"].value() + dense["bias"].value() - labels) ** 2).mean()


@jax.jit
def train_step(model: Model, ids: jax.Array, labels: jax.Array) -> jax.Array:
    """Updates the model in place and returns the loss."""
    rows = state.Lookup(model.table, ids)
    differentiated = state.value_and_grad(
        lambda: squared_error(rows.value(), model.dense, labels), (rows, model.dense)
    )
    loss, (sparse, dense) = differentiated()

    updates, optimiser = OPTIMISER.update(dense, state.read(model.optimiser))
    state.assign(model.dense, optax.apply_updates(state.read(model.dense), updates))
    state.assign(model.optimiser, optimiser)

    # Adagrad squares each row's total gradient, so duplicates are summed first.
    sparse = sparse.merge_duplicates()
    state.scatter_add(model.squares, sparse.indices, sparse.values**2)
    scale = jax.lax.rsqrt(model.squares.sparse_read(sparse.indices) + 1e-12)
    state.scatter_sub(model.table, sparse.indices, TABLE_RATE * scale * sparse.values)
    return loss


def train(model: Model, scores: np.ndarray, steps: range) -> float:
    """Runs the given steps and returns the loss on held-out baskets."""
    for step in steps:
        loss = train_step(model, *baskets(scores, step + 1))
        if step % 200 == 0:
            print(f"step {step:6d}  loss {float(loss):.4f}")
    ids, labels = baskets(scores, 0)
    return float(squared_error(model.table.sparse_read(ids), model.dense, jax.numpy.asarray(labels)))


def run(steps: int, items: int, checkpoint: pathlib.Path) -> Report:
    """Trains with a checkpoint half way, then repeats the second half from that checkpoint."""
    scores = np.random.default_rng(0).normal(size=items).astype(np.float32)
    model, half = new_model(items, seed=1), steps // 2
    first = train(model, scores, range(0))
    train(model, scores, range(half))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(checkpoint, state.read(model))
        last = train(model, scores, range(half, steps))
        checkpointer.wait_until_finished()
        print(f"resuming from step {half}")
        resumed = new_model(items, seed=2)
        state.assign(resumed, checkpointer.restore(checkpoint, state.read(resumed)))
    return Report(first, last, train(resumed, scores, range(half, steps)))


def main(argv: Sequence[str] | None = None) -> Report:
    """Runs the example."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--items", type=int, default=100_000, help="rows in the table")
    parser.add_argument("--checkpoint", type=pathlib.Path, help="a new directory; by default a temporary one")
    arguments = parser.parse_args(argv)
    if arguments.steps < 1 or arguments.items < 1:
        parser.error("--steps and --items must be positive")
    if arguments.checkpoint and arguments.checkpoint.exists():
        parser.error(f"{arguments.checkpoint} exists already; name a new directory")
    with tempfile.TemporaryDirectory() as scratch:
        checkpoint = arguments.checkpoint or pathlib.Path(scratch, "checkpoint")
        report = run(arguments.steps, arguments.items, checkpoint.absolute())
    print(
        f"held-out loss {report.first_loss:.4f} -> {report.last_loss:.4f}; resumed {report.resumed_loss:.4f}"
    )
    return report


if __name__ == "__main__":
    main()
