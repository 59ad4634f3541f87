"""Turning rows into Markdown tables, means and a chart."""

import itertools
import statistics
from collections.abc import Sequence
from pathlib import Path

from bench.contender import BOTH
from bench.models.model import ARCHITECTURES, DEPTHWISE, TRANSPOSED, VOLUMES
from bench.rows import OURS, Row

_WORST = 5
_NAMES = {
    OURS: "xlaops",
    "jax": "plain JAX",
    "tf": "TensorFlow",
    "tf-xla": "TensorFlow XLA",
    "torch": "PyTorch",
}


def _number(value: float | None) -> str:
    return (
        "" if value is None else f"{value:.0f}" if value >= 100 else f"{value:.3g}" if value >= 0.001 else "0"
    )


def progress(row: Row) -> str:
    """One line for a row that has just finished."""
    times = ", ".join(f"{name} {_number(ms)}" for name, ms in row.ms.items())
    figures = ", ".join(f"{name} {_number(value)}" for name, value in row.figures.items())
    return f"{row.label} [{row.mode}]: {times} ms; {_number(row.speedup()) or '-'}x; {figures}"


def _mean(rows: Sequence[Row], peer: str | None = None) -> str:
    ratios = [ratio for row in rows if (ratio := row.speedup(peer))]
    return (
        f"{statistics.geometric_mean(ratios):.2f}x (lowest {min(ratios):.2f}x)" if ratios else "not measured"
    )


def _table(rows: Sequence[Row]) -> list[str]:
    names = list(dict.fromkeys(name for row in rows for name in row.ms))
    figures = list(dict.fromkeys(name for row in rows for name in row.figures))
    lines = [["workload", *(f"{name} ms" for name in names), "speed-up", *figures]]
    lines.append(["---", *["--:"] * (len(lines[0]) - 1)])
    for row in rows:
        times = [_number(row.ms.get(name)) + "†" * (name in row.differs) for name in names]
        lines.append(
            [row.label, *times, _number(row.speedup()), *(_number(row.figures.get(f)) for f in figures)]
        )
    return ["| " + " | ".join(line) + " |" for line in lines]


def _worst(rows: Sequence[Row]) -> list[str]:
    """The slowest rows, with the methods that the rules chose and those that `tune` found."""
    lines = ["| worst rows | xlaops ms | speed-up | chosen | best | x best |", "|---|--:|--:|---|---|--:|"]
    for row in sorted(rows, key=lambda row: row.speedup() or 0)[:_WORST]:
        methods = [row.notes.get(key, "") for key in ("chosen", "best")]
        cells = [
            row.label,
            _number(row.ms[OURS]),
            _number(row.speedup()),
            *methods,
            _number(row.figures.get("x best")),
        ]
        lines.append(f"| {' | '.join(cells)} |")
    if sampled := [row.figures["x best"] for row in rows if "sampled" in row.notes]:
        near = sum(ratio <= 1.25 for ratio in sampled)
        lines += [
            "",
            f"The rules were within 1.25x of the best methods on {near} of the first {len(sampled)} rows.",
        ]
    return lines


def _by_kind(rows: Sequence[Row]) -> list[str]:
    """The means of each kind of model, and of the two groups of kinds that the manual quotes."""
    groups: dict[str, Sequence[str]] = {kind: [kind] for kind in (row.notes["kind"] for row in rows)}
    groups |= {
        "3D, depthwise or transposed": [VOLUMES, DEPTHWISE, TRANSPOSED],
        "all architectures": ARCHITECTURES,
    }
    lines = [
        "| kind | models | against plain JAX | against PyTorch | x compile time |",
        "|---|--:|--:|--:|--:|",
    ]
    for name, kinds in groups.items():
        if own := [row for row in rows if row.notes["kind"] in kinds]:
            slower = statistics.geometric_mean(
                x.figures[f"{OURS} compile s"] / x.figures["jax compile s"] for x in own
            )
            lines.append(f"| {name} | {len(own)} | {_mean(own)} | {_mean(own, 'torch')} | {slower:.1f} |")
    return lines


def markdown(rows: Sequence[Row]) -> str:
    """A table for each suite and mode, with geometric means."""
    lines = []
    for suite, in_suite in itertools.groupby(rows, lambda row: row.suite):
        for mode, group in itertools.groupby(
            sorted(in_suite, key=lambda row: row.mode), lambda row: row.mode
        ):
            table = list(group)
            shown = _table(table) if suite != "random" else _worst(table)
            summary = f"Geometric mean against the fastest peer: {_mean(table)}."
            if suite == "models":
                summary = "\n".join(_by_kind(table))
            elif suite in ("programs", "random"):
                summary = f"Geometric mean of {len(table)} rows against plain JAX: {_mean(table)}."
            elif suite.startswith("convolutions"):
                means = (f"{_NAMES[peer]} {_mean(table, peer)}" for peer in ("jax", "torch"))
                summary = f"Geometric mean of {len(table)} rows against {', and '.join(means)}."
            elif any("jax" in row.ms for row in table):
                summary += f" Against plain JAX: {_mean(table, 'jax')}."
                if maxima := [row for row in table if row.label.split()[1] == "max"]:
                    summary += f" The max rows against plain JAX: {_mean(maxima, 'jax')}."
            summary = summary if table[0].speedup() else ""
            lines += [f"### {suite}, {mode}", "", *shown, "", summary, ""]
    return "\n".join(lines)


def chart(rows: Sequence[Row], title: str, path: Path) -> None:
    """Draws each peer's time as a multiple of xlaops's, for the main pool and scatter rows."""
    import matplotlib

    matplotlib.use("agg")
    from matplotlib import pyplot

    shown = [row for row in rows if row.mode == BOTH and row.suite in ("pool", "scatter")]
    figure, axes = pyplot.subplots(figsize=(9, 1.5 + 0.27 * len(shown)), layout="constrained")
    for peer, marker in zip(list(_NAMES)[1:], "osD^", strict=True):
        if points := [(ratio, i) for i, row in enumerate(shown) if (ratio := row.speedup(peer))]:
            axes.scatter(*zip(*points, strict=True), marker=marker, label=_NAMES[peer], zorder=3)
    axes.axvline(1, color="black", linewidth=1)
    axes.set_xscale("log")
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.set_yticks(range(len(shown)), [row.label for row in shown], fontsize=8)
    axes.invert_yaxis()
    axes.grid(alpha=0.3)
    axes.set_xlabel(
        "time for value and gradient as a multiple of xlaops's (right of the line: xlaops is faster)",
        fontsize=9,
    )
    figure.suptitle(title, fontsize=9, wrap=True)
    axes.legend(loc="lower right")
    figure.savefig(path, dpi=110)
