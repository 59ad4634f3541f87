"""The tables of docs/benchmarks.md, with a line for each row."""

import collections

from bench.accelerated import INFERENCE, INSIDE, TRAINING
from bench.contender import BOTH, FORWARD
from bench.publish.cells import Column, both, by_label, figure, mean, ms, speedup, table, times
from bench.publish.run import KEPT, PARTS, Run
from bench.rows import OURS

_COSTS = {"compile s": both("compile s"), "temporary MB": both("temp MB")}
_PEERS = {"xlaops": OURS, "JAX": "jax", "TensorFlow": "tf", "TF with XLA": "tf-xla", "PyTorch": "torch"}
_SLOW, _NOTICEABLE_MS = 0.85, 0.5


def _times(*names: str) -> dict[str, Column]:
    return {f"{name} ms": ms(_PEERS[name]) for name in names}


def _beside(run: Run, suite: str, mode: str, column: Column) -> Column:
    """A column of the row with the same label in another suite or mode."""
    others = by_label(run.of(suite, mode))
    return lambda row: column(others[row.label]) if row.label in others else ""


def commands(run: Run) -> str:
    """What was run."""
    return "\n".join(["```sh", *(f"python -m bench {x.format(seed=run.seed)}" for x in PARTS), "```"])


def training(run: Run) -> str:
    """Each model's training step."""
    columns = {"speed-up": speedup(), "round the model": lambda row: times(row.figures[INSIDE])}
    columns |= _times("JAX", "xlaops") | {"against PyTorch": speedup("torch")} | _COSTS
    return table("Model", by_label(run.of("models", TRAINING)), columns)


def inference(run: Run) -> str:
    """Each model's forward pass."""
    columns = {"speed-up": speedup()} | _times("JAX", "xlaops") | {"against PyTorch": speedup("torch")}
    return table("Model", by_label(run.of("models", INFERENCE)), columns | _COSTS)


def embeddings(run: Run) -> str:
    """Sparse steps."""
    columns = _times("xlaops", "JAX", "PyTorch") | {"temporary MB": figure("temp MB")}
    return table("Step", by_label(run.of("embeddings")), columns)


def graph_layers(run: Run) -> str:
    """Whole layers."""
    columns = {"speed-up": speedup()} | _times("JAX", "xlaops") | _COSTS
    return table("Layer, ids: graph, heads x width", by_label(run.of("graphs", TRAINING)), columns)


def edge_methods(run: Run) -> str:
    """The mean over the graphs, for each method."""
    groups = collections.defaultdict(list)
    for row in (row for row in run.of("graphs") if row.mode != TRAINING):
        groups[row.label.partition(",")[0]].append(row)

    def column(ids: str, mode: str) -> Column:
        return lambda rows: mean([row for row in rows if row.mode == mode and f", {ids}:" in row.label])

    modes = {"forward": FORWARD, "with gradient": BOTH}
    columns = {f"{ids}, {name}": column(ids, modes[name]) for ids in ("prepared", "traced") for name in modes}
    return table("Method", groups, columns)


def programs(run: Run) -> str:
    """Whole programs."""
    columns = {"forward ms": _beside(run, "programs", FORWARD, ms())}
    columns |= {"its speed-up": _beside(run, "programs", FORWARD, speedup())}
    columns |= {"with gradient ms": ms(), "speed-up": speedup(), "compile s": both("compile s")}
    return table("Program", by_label(run.of("programs", BOTH)), columns)


def slow_ops(run: Run) -> str:
    """The random rows that are slower than plain JAX."""
    rows = sorted(run.of("random"), key=lambda row: row.speedup() or 0)
    slow = (row for row in rows if row.ms[OURS] > _NOTICEABLE_MS and (row.speedup() or 0) < _SLOW)
    title = f"Rows of over {_NOTICEABLE_MS} ms that are under {_SLOW}x"
    return table(title, {f"{x.label}, {x.mode}": x for x in slow}, {"ms": ms(), "speed-up": speedup()})


def known_layers(run: Run) -> str:
    """The convolutions of known networks."""
    suite = "convolutions of known networks"
    columns = {"forward, against JAX": _beside(run, suite, FORWARD, speedup()), "ms": ms()}
    columns |= {"against JAX": speedup(), "against PyTorch": speedup("torch")}
    columns |= {"eager, against eager JAX": _beside(run, suite, f"{BOTH}, eager", speedup())}
    columns |= {"temporary MB": figure("temp MB"), "compile s": figure("compile s")}
    return table("Layer", by_label(run.of(suite, BOTH)), columns)


def single_ops(run: Run) -> str:
    """Pools and scatters beside every peer."""
    rows = [row for suite in ("pool", "scatter", "pool2d") for row in run.of(suite, BOTH)]
    columns = _times(*_PEERS) | {"speed-up": speedup(None)}
    columns["with freed memory kept"] = lambda row: _beside(run, row.suite + KEPT, BOTH, speedup(None))(row)
    return table("Workload", by_label(rows), columns)


def bags(run: Run) -> str:
    """Bags and prepared edges."""
    columns = _times("xlaops", "JAX", "PyTorch", "TensorFlow") | {"speed-up": speedup(None)}
    columns |= {"temporary MB": figure("temp MB"), "preparing s": figure("prepare s")}
    return table("Workload", by_label(run.of("bags") + run.of("edges")), columns)


def calls(run: Run) -> str:
    """Optimisers, small eager calls and Variables."""
    rows = run.of("optimisers") + run.of("eager") + run.of("variable")
    return table("Call", by_label(rows), _times("xlaops", "TensorFlow"))
