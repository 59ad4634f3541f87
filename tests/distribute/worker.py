"""One process of a two-process training job on loopback, configured by `TF_CONFIG`.

Usage: `python -m tests.distribute.worker DIRECTORY [STEP]`. It resumes from a checkpoint in DIRECTORY if
there is one. With STEP, it saves one before that step, and process 1 then waits to be killed.
"""

import functools
import json
import pathlib
import sys
import time

import jax
import numpy as np
from jaxlib import _jax

import xlaops
from tests.distribute import regression
from xlaops import state

SIZES = [8, 8, 8, 8, 8, 6]


def main(directory, stop=None):
    # Gloo listens on whatever the host name resolves to, and JAX has no option for it.
    _jax.make_gloo_tcp_collectives = functools.partial(_jax.make_gloo_tcp_collectives, hostname="127.0.0.1")
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2)
    strategy = xlaops.distribute.MultiWorkerMirroredStrategy(timeout=60, heartbeat_timeout=10)
    me = jax.process_index()
    trainer = regression.Trainer(strategy, regression.START + me)  # The first process's start must win.
    with strategy.scope():
        steps = xlaops.Variable(0, aggregation="only_first_replica")
    saved, checkpoint = {"steps": steps, **trainer.variables}, directory / "checkpoint"
    if stop is not None or checkpoint.exists():
        import orbax.checkpoint as ocp

        checkpointer = ocp.Checkpointer(ocp.StandardCheckpointHandler())
    if checkpoint.exists():
        state.assign(saved, checkpointer.restore(checkpoint, state.read(saved)))

    def count():
        steps.assign_add(1)
        return xlaops.distribute.get_replica_context().replica_id_in_sync_group

    losses = []
    for batch in strategy.experimental_distribute_dataset(regression.batches(SIZES)[int(steps) :]):
        if int(steps) == stop:
            checkpointer.save(checkpoint, state.read(saved))
            if me == 1:
                (directory / "waiting").touch()
                time.sleep(120)
        losses.append(float(trainer.step(batch)))
        ids = strategy.run(count)
    report = {
        "losses": losses,
        "weights": trainer.weights().tolist(),
        "ids": np.array([np.asarray(x) for x in strategy.unwrap(ids)]).tolist(),
        "mapped": int(strategy.reduce("sum", strategy.map(range(10), lambda x: x * 2))),
    }
    (directory / f"{me}.json").write_text(json.dumps(report))


if __name__ == "__main__":
    main(pathlib.Path(sys.argv[1]), *map(int, sys.argv[2:]))
