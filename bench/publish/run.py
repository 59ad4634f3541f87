"""The run that the published figures come from."""

import dataclasses
import json
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from bench.rows import Row

KEPT = ", freed memory kept"  # Ends the suite's name in the rows of that setting.

# The arguments of `python -m bench`. Each part has a process of its own, with a fresh allocator.
PARTS = (
    "--suite models --peers jax torch",
    "--suite convolutions --peers jax torch --rows 750 --seed {seed}",
    "--suite graphs --peers jax --rounds 3",
    "--suite programs --rounds 12",
    "--suite random --rounds 5 --tune-worst 0 --seed {seed}",
    "--suite pool scatter pool2d --rounds 3",
    "--suite pool scatter pool2d --rounds 3 --keep-freed-memory",
    "--suite bags edges embeddings optimisers eager variable --rounds 3",
)


@dataclasses.dataclass
class Run:
    """All the rows, with the machine and the versions, and the seed of the random ones."""

    machine: str
    seed: int
    rows: list[Row]

    def of(self, suite: str, mode: str | None = None) -> list[Row]:
        """Returns the rows of a suite, in one mode or in all."""
        return [row for row in self.rows if row.suite == suite and mode in (None, row.mode)]

    def save(self, path: Path) -> None:
        """Writes JSON with a line for each row, to four digits."""
        rows = (json.dumps(dataclasses.asdict(row)) for row in self.rows)
        short = (json.loads(row, parse_float=lambda x: float(f"{float(x):.4g}")) for row in rows)
        lines = ",\n".join(map(json.dumps, short))
        path.write_text(
            f'{{"machine": {json.dumps(self.machine)}, "seed": {self.seed}, "rows": [\n{lines}\n]}}\n'
        )

    @classmethod
    def load(cls, path: Path) -> "Run":
        """Undoes `save`."""
        saved = json.loads(path.read_text())
        return cls(saved["machine"], saved["seed"], [Row(**row) for row in saved["rows"]])


def measure(seed: int, folder: Path, parts: Sequence[str] = PARTS) -> Run:
    """Runs each part whose rows are not in `folder` yet."""
    rows: list[Row] = []
    facts: dict[str, None] = {}
    for part in (x.format(seed=seed).split() for x in parts):
        path = folder / f"{'_'.join(word.lstrip('-') for word in part)}.json"
        if not path.exists():
            command = [sys.executable, "-m", "bench", *part, "--json", str(path.with_suffix(".part"))]
            settings = os.environ | {"TF_ENABLE_ONEDNN_OPTS": "1", "KERAS_BACKEND": "jax"}
            subprocess.run(command, check=True, env=settings, stdout=subprocess.DEVNULL)
            path.with_suffix(".part").rename(path)
        saved, suffix = json.loads(path.read_text()), KEPT * ("--keep-freed-memory" in part)
        facts |= dict.fromkeys([] if suffix else saved["machine"].split("; "))
        rows += [Row(**row | {"suite": row["suite"] + suffix}) for row in saved["rows"]]
    return Run("; ".join(facts), seed, rows)
