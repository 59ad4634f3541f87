"""The means: the README's headlines, and the tables of docs/performance.md."""

import collections
import statistics
from collections.abc import Callable, Sequence

from bench.accelerated import INFERENCE, TRAINING
from bench.contender import BOTH, FORWARD
from bench.models import model as kinds
from bench.publish.cells import Column, mean, table, times
from bench.publish.run import KEPT, Run
from bench.rows import OURS, Row

_HEADLINE_MODELS: dict[str, Sequence[str]] = {
    "depthwise: MobileNets, EfficientNet, ConvNeXt, a speech model": [kinds.DEPTHWISE],
    "3D U-Nets": [kinds.VOLUMES],
    "a decoder of transposed convolutions": [kinds.TRANSPOSED],
    "a PDE rollout and a stencil inside `scan`": [kinds.LOOPS],
    "SSIM": [kinds.FILTERS],
    "dense 2D: ResNets, VGGs, Inception, U-Nets": [kinds.DENSE],
    "**all those convolutional architectures**": kinds.ARCHITECTURES,
    "graph networks: GCN, attention, learned messages, maxima": [kinds.GRAPHS],
}
_DRAWN = "convolutions drawn at random"


def _in(mode: str, peer: str | None = "jax", lowest: bool = True) -> Column:
    return lambda rows: mean([row for row in rows if row.mode == mode], peer, lowest=lowest)


def _models(run: Run, groups: dict[str, Sequence[str]]) -> dict[str, list[Row]]:
    return {name: [x for x in run.of("models") if x.notes["kind"] in own] for name, own in groups.items()}


def headline_models(run: Run) -> str:
    """For the README."""
    columns = {"Training step": _in(TRAINING, lowest=False), "Inference": _in(INFERENCE, lowest=False)}
    return table("Unedited models, times as fast as plain JAX", _models(run, _HEADLINE_MODELS), columns)


def _cost(name: str, summary: Callable[[list[float]], float]) -> Column:
    def column(rows: Sequence[Row]) -> str:
        steps = [x.figures for x in rows if x.mode == TRAINING]
        ratios = [x[f"{OURS} {name}"] / x[f"jax {name}"] for x in steps]
        return times(summary(ratios)) if ratios else ""

    return column


def models(run: Run) -> str:
    """The kinds of model, with what a training step costs."""
    groups = _models(run, _HEADLINE_MODELS | {"small CNNs with pools": [kinds.POOLS]})
    columns = {
        "models": lambda rows: str(len({row.label for row in rows})),
        "inference": _in(INFERENCE),
        "training": _in(TRAINING),
        "against Keras on PyTorch": _in(TRAINING, "torch"),
        "compile time": _cost("compile s", statistics.geometric_mean),
        "temporary memory, at most": _cost("temp MB", max),
    }
    return table("Against plain JAX", groups, columns)


def _ops(run: Run) -> dict[str, list[Row]]:
    def counted(suite: str, words: str) -> tuple[str, list[Row]]:
        return f"{len(run.of(suite, BOTH))} {words}", run.of(suite)

    return dict(
        [
            counted("programs", "programs written with our ops: morphology, graph layers, updates in `scan`"),
            counted("random", "random ops, shapes, layouts and dtypes, each by itself"),
            counted("pool", "3D pools, each by itself"),
            counted(_DRAWN, "random convolutions of ten kinds, each by itself"),
        ]
    )


def headline_ops(run: Run) -> str:
    """For the README."""
    columns = {"Forward": _in(FORWARD, lowest=False), "With gradient": _in(BOTH, lowest=False)}
    return table("Times as fast as plain JAX", _ops(run), columns)


def ops(run: Run) -> str:
    """The suites that are timed beside plain JAX."""
    methods = [row for row in run.of("graphs") if row.mode != TRAINING]
    groups = _ops(run) | {"each method of `Edges`, with each reduction": methods}
    return table("Against plain JAX", groups, {"forward": _in(FORWARD), "with gradient": _in(BOTH)})


def steps(run: Run) -> str:
    """Training steps that are written with `Edges` or `sparse.lazy`."""
    groups = collections.defaultdict(list)
    for row in run.of("graphs", TRAINING):
        groups[f"{row.label.partition(':')[0]} edges"].append(row)
    for row in run.of("embeddings"):
        groups[f"sparse AdamW on a table of {row.label.split()[-1]}, against dense Optax"].append(row)
    return table("Training step", groups, {"against plain JAX": mean})


def peers(run: Run) -> str:
    """The suites that are timed beside TensorFlow and PyTorch too."""
    suites = {"3D pools": "pool", "2D pools": "pool2d", "scatters": "scatter"}
    suites |= {"bags and sparse segments": "bags", "`Edges.aggregate`": "edges"}
    columns = {
        "against plain JAX": lambda suite: mean(run.of(suite, BOTH)),
        "against the fastest peer": lambda suite: mean(run.of(suite, BOTH), None),
        "the same, freed memory kept": lambda suite: mean(run.of(suite + KEPT, BOTH), None),
    }
    return table("Value plus gradient", suites, columns)


def convolutions(run: Run) -> str:
    """The random layers, by kind."""
    groups = collections.defaultdict(list, {"**all**": run.of(_DRAWN)})
    for row in run.of(_DRAWN):
        groups[row.label.partition(":")[0]].append(row)
    return table("Layers", groups, {"against plain JAX": mean, "against PyTorch": _in(BOTH, "torch")})
