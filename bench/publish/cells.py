"""Markdown tables, and the figures in their cells."""

import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from bench.rows import OURS, Row

Column = Callable[[Any], str]


def table(first: str, items: Mapping[str, Any], columns: Mapping[str, Column]) -> str:
    """Has a line for each item, with its name under the heading `first`."""
    lines = [[first, *columns], ["---", *["--:"] * len(columns)]]
    lines += [[name, *(column(item) for column in columns.values())] for name, item in items.items()]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def by_label(rows: Iterable[Row]) -> dict[str, Row]:
    """Names the rows of one mode."""
    return {row.label: row for row in rows}


def number(value: float | None) -> str:
    """Has two digits, or all before the point."""
    return (
        ""
        if value is None
        else f"{value:.0f}"
        if value >= 9.95
        else f"{value:.2g}"
        if value >= 0.005
        else "0"
    )


def times(ratio: float | None) -> str:
    """Has two decimals under 2."""
    return (
        ""
        if ratio is None
        else f"{ratio:.2f}x"
        if ratio < 2
        else f"{ratio:.1f}x"
        if ratio < 10
        else f"{ratio:.0f}x"
    )


def mean(rows: Sequence[Row], peer: str | None = "jax", *, lowest: bool = True) -> str:
    """The geometric mean of the speed-ups against a peer, or with None against the fastest."""
    if not (ratios := [ratio for row in rows if (ratio := row.speedup(peer))]):
        return ""
    return times(statistics.geometric_mean(ratios)) + f" ({times(min(ratios))})" * (
        lowest and len(ratios) > 1
    )


def speedup(peer: str | None = "jax") -> Column:
    """Against a peer, or with None against the fastest."""
    return lambda row: times(row.speedup(peer))


def ms(name: str = OURS) -> Column:
    """The time of one library. † marks one whose result differs."""
    return lambda row: number(row.ms.get(name)) + "†" * (name in row.differs)


def figure(name: str) -> Column:
    """One of a row's other figures."""
    return lambda row: number(row.figures.get(name))


def both(name: str) -> Column:
    """A figure of plain JAX's and of ours."""
    return lambda row: ", ".join(number(row.figures[f"{side} {name}"]) for side in ("jax", OURS))
