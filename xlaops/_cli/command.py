"""The command line: arguments in, rows out."""

import argparse
import difflib
import fnmatch
import json
import math
import os
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

import xlaops
from xlaops._catalogue.case import Case
from xlaops._catalogue.cases import CASES, METHODS, SPLIT
from xlaops._choice.platforms import platform_of
from xlaops._cli import check, report, timings, training

_REPORT_SECONDS = 420
_COLUMNS = "{:<32} {:<18} {:<9} {:<13} {:>8} {:>8}  {}"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="xlaops", description=xlaops.__doc__)
    parser.add_argument("--version", action="version", version=f"xlaops {xlaops.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    command = commands.add_parser(
        "check",
        help="compare every op and gradient with the NumPy reference",
        description="Compile every op on this machine and compare its value and gradient with the NumPy "
        "reference. Then time a few beside plain JAX, and train a small model with and without accelerate. "
        "The exit status is 1 if any of that fails.",
    )
    reporting = commands.add_parser(
        "report",
        help="check every op, time some beside plain JAX under each method, and write a report",
        description="Check more cases and methods, time some workloads, and write two files. It "
        "starts no timing after 7 minutes. The exit status is 1 if any row of the check fails.",
    )
    reporting.add_argument(
        "--output",
        type=Path,
        default=Path("xlaops-report"),
        help="the files' path without suffix (default: %(default)s)",
    )
    reporting.set_defaults(json=False, full=False, methods=True)
    for each in (command, reporting):
        each.add_argument(
            "--op",
            action="extend",
            nargs="+",
            metavar="NAME",
            help="check only these ops: names such as max_pool3d, or patterns such as '*segment*'",
        )
        each.add_argument("--backend", help="a JAX platform such as cpu, gpu or tpu (default: JAX's choice)")
    command.add_argument("--json", action="store_true", help="print one JSON document in place of the table")
    command.add_argument(
        "--full",
        action="store_true",
        help="run every case, dtype, mode and method, on all devices (takes minutes)",
    )
    command.add_argument(
        "--methods", action="store_true", help="also run each op's other methods that are correct here"
    )
    return parser


def _matches(case: Case, pattern: str) -> bool:
    return any(
        fnmatch.fnmatchcase(name, pattern)
        for name in (
            case.title.rpartition(".")[2] if case.shown else case.name,
            case.title,
            f"xlaops.{case.title}",
        )
    )


def _select(parser: argparse.ArgumentParser, patterns: Sequence[str]) -> list[Case]:
    for pattern in patterns:
        if not any(_matches(case, pattern) for case in CASES):
            names = sorted({case.name for case in CASES})
            choices = difflib.get_close_matches(pattern, names) or names
            parser.error(f"--op {pattern!r} matches no op. Try one of: {', '.join(choices)}.")
    return [
        case for case in (*CASES, *SPLIT, *METHODS) if any(_matches(case, pattern) for pattern in patterns)
    ]


def _line(row: check.Outcome) -> str:
    errors = ("-" if error is None else f"{error:.1e}" for error in (row.value_error, row.gradient_error))
    verdict = "ok" if row.ok else f"FAIL ({row.exception or f'allowed: {row.tolerance:.1e}'})"
    return _COLUMNS.format(
        row.op, row.case, row.dtype, "+".join(row.modes), *errors, " ".join([verdict, *row.methods])
    )


def _short_line(row: check.Outcome) -> str:
    if row.ok:
        return f"{row.op:<34} ok"
    gradient = "" if row.gradient_error is None else f" and the gradient by {row.gradient_error:.1e}"
    return f"{row.op:<34} FAIL ({row.exception or f'the value is off by {row.value_error:.1e}{gradient}'})"


def _trials(args: argparse.Namespace, cases: Sequence[Case], devices: Sequence[Any]) -> Iterator[check.Trial]:
    ordinary, thorough = [case for case in cases if case in CASES], args.full or args.command == "report"
    yield from check.plan(ordinary, args.full) if thorough else check.plan_each_op(ordinary)
    if args.methods or args.full:
        yield from check.plan_methods([case for case in cases if case in METHODS], platform_of(devices[0]))
    if thorough and devices[1:]:
        yield from check.plan_sharded([case for case in cases if case not in METHODS], args.full)


def _compare_speed(device: Any, say: Callable[[str], None]) -> list[dict[str, Any]]:
    say("\nA value and its gradient, jitted, beside the same in plain JAX:")
    found = []
    for timing in timings.speed_ups(device):
        say(f"{timing.workload:<34} {timing.ms:6.3g} ms  {timing.speedup:4.1f}x as fast")
        found.append(timing._asdict())
    return found


def _compare_training(device: Any, say: Callable[[str], None]) -> dict[str, Any]:
    say(f"\nA 3D U-Net in plain JAX, trained on {training.SIZE}^3 voxels without and with xlaops.accelerate:")
    plain, ours = training.both_ways(device)
    same = bool(np.allclose(ours.losses, plain.losses, rtol=1e-3))
    for name, run in (("jit(step)", plain), ("jit(accelerate(step))", ours)):
        say(f"{name:<34} {run.ms:6.3g} ms  loss {run.losses[0]:.4f} -> {run.losses[-1]:.4f}")
    say(f"{'The same' if same else 'FAIL: other'} losses, {plain.ms / ours.ms:.1f}x as fast")
    return {"plain": plain._asdict(), "accelerated": ours._asdict(), "ok": same}


def _record(row: check.Outcome) -> dict[str, object]:
    """JSON has no infinity, so an infinite error is spelt out."""
    return {key: "inf" if value == math.inf else value for key, value in row._asdict().items()}


def _require_writable(parser: argparse.ArgumentParser, stem: Path) -> None:
    if not stem.name or stem.is_dir() or not os.access(stem.parent, os.W_OK) or not stem.parent.is_dir():
        parser.error(f"--output must name a file in a folder that can be written, but got {stem}.")
    for path in report.paths(stem):
        if path.exists():
            parser.error(f"{path} exists already. Move it, or pass another --output.")


def _report(stem: Path, checked: dict[str, Any], device: Any, deadline: float) -> None:
    """Whatever has been found is written, even if the timings are interrupted."""
    found = []
    try:
        for timing in timings.timings(device, deadline):
            found.append(timing)
            result = timing.note if timing.ms is None else f"{timing.ms:.3g} ms, {timing.speedup:.2f}x"
            print(f"{timing.workload}: {timing.method}: {result}", flush=True)
    finally:
        report.write(stem, checked, found)
        print("Wrote {} and {}.".format(*report.paths(stem)))


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the `xlaops` command and returns its exit status. Bad usage exits with status 2."""
    parser = _parser()
    args = parser.parse_args(argv)
    cases = _select(parser, args.op or ["*"])
    try:
        devices = jax.local_devices(backend=args.backend)
    except RuntimeError as error:
        parser.error(f"JAX cannot use that backend: install its plugin or pass --backend cpu. {error}")

    if args.command == "report":
        _require_writable(parser, args.output)

    def say(text: str) -> None:
        if not args.json:
            print(text, flush=True)

    device = devices[0]
    backend = f"{device.platform} ({device.device_kind})"
    say(f"xlaops {xlaops.__version__}, JAX {jax.__version__}, backend {backend}")
    if detailed := args.full or args.methods:
        say("Errors are relative to max(1, |expected|).")
        say(_COLUMNS.format("op", "case", "dtype", "modes", "value", "gradient", "result"))
    start, rows = time.monotonic(), []
    for trial in _trials(args, cases, devices):
        rows.append(check.run(trial, devices))
        say((_line if detailed else _short_line)(rows[-1]))
    seconds, failed = time.monotonic() - start, sorted({row.op for row in rows if not row.ok})
    noun = "rows" if detailed else "ops"
    say(f"{sum(row.ok for row in rows)} of {len(rows)} {noun} match the NumPy reference ({seconds:.0f} s).")
    if failed:
        say(f"Failed: {', '.join(failed)}")
    checked: dict[str, Any] = {
        "xlaops": xlaops.__version__,
        "jax": jax.__version__,
        "backend": device.platform,
    }
    checked |= {"device": device.device_kind, "seconds": round(seconds, 1), "ok": not failed}
    checked["rows"] = list(map(_record, rows))
    if args.command == "check" and not (failed or args.op):
        checked["timings"] = _compare_speed(device, say)
        checked["training"] = _compare_training(device, say)
        checked["ok"] = checked["training"]["ok"]
    if args.json:
        print(json.dumps(checked, indent=2))
    if args.command == "report":
        _report(args.output, checked, device, start + _REPORT_SECONDS)
    return 0 if checked["ok"] else 1
