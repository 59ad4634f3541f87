"""Trains a Flax 3D U-Net to find the brain in noisy MRI, with `xlaops.accelerate` and without.

python examples/accelerated_model.py [volume.nii.gz | volume.npy] [--steps 30] [--checkpoint DIRECTORY]

With --checkpoint, Ctrl-C saves the run, and the same command resumes it.
"""

import argparse
import signal
import statistics
import tempfile
import threading
import time
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
from flax import linen as nn
from volumes import add_arguments, load_volume

import xlaops

ADAM = optax.adam(1e-3)
PATCH, BATCH, SAVE_EVERY = 32, 2, 10
INTERRUPTED = threading.Event()


class UNet(nn.Module):
    """An ordinary model, which knows nothing of xlaops."""

    widths: tuple[int, ...] = (8, 16, 32)

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        def block(x: jax.Array, width: int) -> jax.Array:
            for _ in range(2):
                x = nn.silu(nn.Conv(width, (3, 3, 3))(x))
            return x

        skips = []
        for width in self.widths[:-1]:
            skips.append(block(x, width))
            x = nn.avg_pool(skips[-1], (2, 2, 2), (2, 2, 2))
        x = block(x, self.widths[-1])
        for skip in reversed(skips):
            x = nn.ConvTranspose(skip.shape[-1], (2, 2, 2), (2, 2, 2))(x)
            x = block(jnp.concatenate([skip, x], -1), skip.shape[-1])
        return nn.Conv(1, (1, 1, 1))(x)


def train_step(state: Any, noisy: jax.Array, mask: jax.Array) -> tuple[Any, jax.Array]:
    """Takes one step, and returns the loss before it."""

    def loss_of(params: Any) -> jax.Array:
        return optax.sigmoid_binary_cross_entropy(UNet().apply(params, noisy), mask).mean()

    loss, grads = jax.value_and_grad(loss_of)(state["params"])
    updates, moments = ADAM.update(grads, state["moments"])
    return {"params": optax.apply_updates(state["params"], updates), "moments": moments}, loss


def patches(volume: np.ndarray, number: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns noisy patches and their masks. They depend only on the step's number, so a run can resume."""
    rng = np.random.default_rng(number)
    corners = rng.integers(np.subtract(volume.shape, PATCH - 1), size=(BATCH, 3))
    clean = np.stack([volume[*(slice(i, i + PATCH) for i in corner), None] for corner in corners])
    return clean + 0.3 * rng.standard_normal(clean.shape, np.float32), (clean > 0.1).astype(np.float32)


def train(step: Callable[..., Any], state: Any, volume: np.ndarray, steps: int, folder: Path) -> Any:
    """Returns the loss and the seconds of each step. It goes on from the folder's checkpoint, if any."""
    log: dict[str, Any] = {"volume": zlib.crc32(volume.tobytes()), "losses": [], "seconds": []}
    options = ocp.CheckpointManagerOptions(max_to_keep=1, enable_async_checkpointing=False)
    with ocp.CheckpointManager(folder, options=options) as manager:
        if (last := manager.latest_step()) is not None:
            like = ocp.args.Composite(state=ocp.args.StandardRestore(state), log=ocp.args.JsonRestore())
            saved = manager.restore(last, args=like)
            if saved.log["volume"] != log["volume"]:
                raise SystemExit(f"{folder} was trained on another volume. Name a new directory.")
            state, log = saved.state, saved.log
            print(f"{folder.name}: resuming after step {last}", flush=True)
        for number in range(len(log["losses"]) + 1, steps + 1):
            batch, start = patches(volume, number), time.perf_counter()
            state, loss = jax.block_until_ready(step(state, *batch))
            log["losses"].append(float(loss))
            log["seconds"].append(time.perf_counter() - start)
            print(f"{folder.name}: step {number}, loss {loss:.4f}", flush=True)
            if (stops := INTERRUPTED.is_set()) or number % SAVE_EVERY == 0 or number == steps:
                whole = ocp.args.Composite(state=ocp.args.StandardSave(state), log=ocp.args.JsonSave(log))
                manager.save(number, args=whole)
            if stops:
                raise SystemExit(f"Stopped after step {number}. A run with --checkpoint resumes from there.")
    return log["losses"][:steps], log["seconds"][:steps]


def main() -> None:
    """Trains twice from the same start, and fails if the two loss curves differ."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add_arguments(parser)
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--checkpoint", type=Path, help="a directory; by default a temporary one")
    args = parser.parse_args()
    if args.steps < 3:
        parser.error(f"--steps must be at least 3, since the first step also compiles, but is {args.steps}")

    volume = load_volume(args.volume, args.frame)[::3, ::3, ::3]
    volume = np.pad(volume, [(0, max(PATCH - size, 0)) for size in volume.shape])
    params = jax.jit(UNet().init)(jax.random.key(0), patches(volume, 0)[0])
    state = {"params": params, "moments": ADAM.init(params)}
    steps = {
        "accelerated": jax.jit(xlaops.accelerate(train_step)),  # The one line.
        "plain": jax.jit(train_step),
    }
    print(
        f"Plain JAX spends a step thus:\n{xlaops.profiler.breakdown(train_step, state, *patches(volume, 0))}"
    )

    signal.signal(signal.SIGINT, lambda *_: INTERRUPTED.set())
    with tempfile.TemporaryDirectory() as scratch:
        folder = (args.checkpoint or Path(scratch)).absolute()
        runs = {name: train(step, state, volume, args.steps, folder / name) for name, step in steps.items()}
    for name, (losses, seconds) in runs.items():
        ms = 1e3 * statistics.median(seconds)
        print(f"{name}: {ms:.0f} ms a step, loss {losses[0]:.4f} -> {losses[-1]:.4f}")
    np.testing.assert_allclose(runs["accelerated"][0], runs["plain"][0], rtol=1e-3)
    print("The two loss curves agree.")


if __name__ == "__main__":
    main()
