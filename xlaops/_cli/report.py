"""The two files of `xlaops report`."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from xlaops._cli.timings import Timing


def paths(stem: Path) -> list[Path]:
    """Returns the Markdown file and the JSON file."""
    stem = stem.with_suffix("") if stem.suffix in (".md", ".json") else stem
    return [stem.with_name(stem.name + suffix) for suffix in (".md", ".json")]


def _table(heads: Sequence[str], rows: Sequence[Sequence[Any]]) -> list[str]:
    def cell(value: Any) -> str:
        text = f"{value:.3g}" if isinstance(value, float) else " ".join(str(value).split())
        return "" if value is None else text

    return ["| " + " | ".join(map(cell, row)) + " |" for row in (heads, ["---"] * len(heads), *rows)]


def write(stem: Path, checked: dict[str, Any], timings: Sequence[Timing]) -> None:
    """Writes the result of the check, as `xlaops check --json` gives it, and the timings."""
    rows, heads = (
        checked["rows"],
        ("op", "case", "dtype", "methods", "value_error", "gradient_error", "exception"),
    )
    failed = [[row[key] for key in heads] for row in rows if not row["ok"]]
    by_workload = sorted(timings, key=lambda timing: timing.workload)
    lines = [
        f"# xlaops {checked['xlaops']} on {checked['device']} ({checked['backend']}), JAX {checked['jax']}",
        "",
        f"{len(rows) - len(failed)} of {len(rows)} rows match the NumPy reference.",
        *(["", *_table(heads, failed)] if failed else []),
        "",
        "Each time is the median for a jitted float32 value and its gradient. `xlaops` follows the rules, "
        "and the rows below it change one choice each.",
        "",
        *_table(("workload", "method", "ms", "x plain JAX", "note"), by_workload),
    ]
    markdown, record = paths(stem)
    markdown.write_text("\n".join(lines) + "\n", "utf-8")
    record.write_text(
        json.dumps(checked | {"timings": [t._asdict() for t in by_workload]}, indent=1), "utf-8"
    )
