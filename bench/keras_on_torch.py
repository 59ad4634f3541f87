"""The Keras models on Keras's PyTorch back end. A process has one back end, so they get their own."""

import contextlib
import functools
import multiprocessing
import os
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any

from bench.models import MODELS


@functools.lru_cache(maxsize=1)
def _built(label: str) -> tuple[Any, Any]:
    os.environ["KERAS_BACKEND"] = "torch"
    import torch

    torch.set_flush_denormal(True)  # As XLA does.
    model = MODELS[label].build()
    return model.network, torch.as_tensor(model.inputs)


def _step(label: str, training: bool) -> None:
    import torch

    network, inputs = _built(label)
    with torch.set_grad_enabled(training):
        outputs = network(inputs, training=training).float()
    if training:
        params = [x.value for x in network.trainable_weights]
        grads = torch.autograd.grad(((outputs - 1) ** 2).mean(), params)
        with torch.no_grad():
            torch._foreach_add(params, grads, alpha=-0.01)


@contextlib.contextmanager
def process() -> Iterator[Any]:
    """Yields `step(label, training)`, which runs a model's inference or its training step, and waits."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        yield lambda *args: pool.submit(_step, *args).result()
