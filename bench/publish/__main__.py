"""The command line."""

import argparse
import tempfile
from collections.abc import Sequence
from pathlib import Path

from bench import compare, report
from bench.publish.pages import PAGES, with_figures
from bench.publish.run import Run, measure

ROOT = Path(__file__).parents[2]
FIGURES = Path(__file__).with_name("figures.json")


def main(argv: Sequence[str] | None = None) -> None:
    """Measures, unless told not to, and writes the pages and the picture."""
    parser = argparse.ArgumentParser(
        prog="python -m bench.publish", description="Writes the published figures."
    )
    which = parser.add_mutually_exclusive_group(required=True)
    which.add_argument("--seed", type=int, help="run the benchmark, with rows drawn from a seed that is new")
    which.add_argument(
        "--saved", action="store_true", help=f"take the rows of the last run, in {FIGURES.name}"
    )
    parser.add_argument(
        "--resume", type=Path, help="keep finished parts in this folder, and skip those in it"
    )
    args = parser.parse_args(argv)
    if not args.saved:
        if missing := set(compare.PACKAGES) - set(compare.present(list(compare.PACKAGES))):
            parser.error(f"Install the peers and torch extras: {', '.join(sorted(missing))} cannot be timed.")
        with tempfile.TemporaryDirectory() as scratch:
            (folder := args.resume or Path(scratch)).mkdir(parents=True, exist_ok=True)
            measure(args.seed, folder).save(FIGURES)
    run = Run.load(FIGURES)
    for page in (ROOT / name for name in PAGES):
        page.write_text(with_figures(page.read_text(), run))
    report.chart(run.rows, run.machine, ROOT / "docs/speed.png")


if __name__ == "__main__":
    main()
