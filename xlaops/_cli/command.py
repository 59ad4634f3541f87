"""The command line: arguments in, rows out."""

import argparse
import difflib
import fnmatch
import itertools
import json
import math
import time
from collections.abc import Sequence

import jax

import xlaops
from xlaops._catalogue.case import Case
from xlaops._catalogue.cases import CASES, METHODS, SPLIT
from xlaops._cli import check
from xlaops._methods.choice import platform_of

_COLUMNS = "{:<30} {:<18} {:<9} {:<13} {:>8} {:>8}  {}"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="xlaops", description=xlaops.__doc__)
    parser.add_argument("--version", action="version", version=f"xlaops {xlaops.__version__}")
    command = parser.add_subparsers(dest="command", required=True).add_parser(
        "check",
        help="compare every op and gradient with the NumPy reference",
        description="Compile every op on this machine and compare its value and gradient with the NumPy "
        "reference. Errors are relative to max(1, |expected|). The exit status is 1 if any row fails.",
    )
    command.add_argument(
        "--op",
        action="extend",
        nargs="+",
        metavar="NAME",
        help="check only these ops: names such as max_pool3d, or patterns such as '*segment*'",
    )
    command.add_argument("--backend", help="a JAX platform such as cpu, gpu or tpu (default: JAX's choice)")
    command.add_argument("--json", action="store_true", help="print one JSON document in place of the table")
    command.add_argument(
        "--full", action="store_true", help="run every case in every dtype and both modes (takes minutes)"
    )
    return parser


def _matches(case: Case, pattern: str) -> bool:
    return any(fnmatch.fnmatchcase(name, pattern) for name in (case.name, case.op, f"xlaops.{case.op}"))


def _select(parser: argparse.ArgumentParser, patterns: Sequence[str]) -> list[Case]:
    for pattern in patterns:
        if not any(_matches(case, pattern) for case in CASES):
            names = sorted({case.name for case in CASES})
            choices = difflib.get_close_matches(pattern, names) or names
            parser.error(f"--op {pattern!r} matches no op. Try one of: {', '.join(choices)}.")
    return [
        case for case in (*CASES, *SPLIT, *METHODS) if any(_matches(case, pattern) for pattern in patterns)
    ]


def _line(row: check.Row) -> str:
    errors = ("-" if error is None else f"{error:.1e}" for error in (row.value_error, row.gradient_error))
    verdict = "ok" if row.ok else f"FAIL ({row.exception or f'allowed: {row.tolerance:.1e}'})"
    return _COLUMNS.format(
        row.op, row.case, row.dtype, "+".join(row.modes), *errors, " ".join([verdict, *row.methods])
    )


def _record(row: check.Row) -> dict[str, object]:
    """JSON has no infinity, so an infinite error is spelt out."""
    return {key: "inf" if value == math.inf else value for key, value in row._asdict().items()}


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the `xlaops` command and returns its exit status. Bad usage exits with status 2."""
    parser = _parser()
    args = parser.parse_args(argv)
    cases = _select(parser, args.op or ["*"])
    try:
        devices = jax.local_devices(backend=args.backend)
    except RuntimeError as error:
        parser.error(f"JAX cannot use that backend: install its plugin or pass --backend cpu. {error}")

    def say(text: str) -> None:
        if not args.json:
            print(text, flush=True)

    device = devices[0]
    backend = f"{device.platform} ({device.device_kind})"
    say(f"xlaops {xlaops.__version__}, JAX {jax.__version__}, backend {backend}")
    say(_COLUMNS.format("op", "case", "dtype", "modes", "value", "gradient", "result"))
    start, rows = time.monotonic(), []
    trials = itertools.chain(
        check.plan([case for case in cases if case in CASES], args.full),
        check.plan_methods([case for case in cases if case in METHODS], platform_of(device)),
        check.plan_sharded([case for case in cases if devices[1:] and case not in METHODS], args.full),
    )
    for trial in trials:
        rows.append(check.run(trial, devices))
        say(_line(rows[-1]))
    seconds, failed = time.monotonic() - start, sorted({row.op for row in rows if not row.ok})
    say(f"{sum(row.ok for row in rows)} of {len(rows)} rows match the NumPy reference ({seconds:.0f} s).")
    if failed:
        say(f"Failed: {', '.join(failed)}")
    if args.json:
        versions = {"xlaops": xlaops.__version__, "jax": jax.__version__}
        summary = {"backend": device.platform, "device": device.device_kind, "seconds": round(seconds, 1)}
        print(
            json.dumps({**versions, **summary, "ok": not failed, "rows": list(map(_record, rows))}, indent=2)
        )
    return 1 if failed else 0
