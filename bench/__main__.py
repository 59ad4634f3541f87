"""The benchmark's command line."""

import argparse
import contextlib
import dataclasses
import importlib
import json
import os
import platform
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # The peers share the GPU.
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

import jax

import xlaops
from bench import (
    ablation,
    accelerated,
    compare,
    convolutions,
    drawn,
    estimates,
    h100,
    report,
    runtime,
    sparse,
    versus_jax,
)
from bench.edge_methods import edge_methods
from bench.embeddings import embeddings
from bench.graphs import graphs
from bench.rows import Row
from bench.workloads import SUITES

_SETTINGS = ("MALLOC_", "GLIBC_TUNABLES", "XLA_FLAGS")  # Variables that move the figures.
_WHOLE_SUITES: dict[str, Any] = {**sparse.SUITES, "embeddings": embeddings, **runtime.SUITES}


def _machine(peers: Sequence[str]) -> str:
    device = jax.devices()[0]
    name = device.device_kind
    if device.platform == "cpu":
        info = Path("/proc/cpuinfo")
        model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
        name = f"{model[1] if model else platform.processor()}, {os.cpu_count()} cores"
    packages = dict.fromkeys(["jax", *(compare.PACKAGES[peer] for peer in peers)])
    versions = [f"{package} {importlib.import_module(package).__version__}" for package in packages]
    if "tf" in peers and device.platform == "cpu":
        onednn = importlib.import_module("bench.tensorflow_side").uses_onednn()
        versions.append(f"oneDNN {'on' if onednn else 'off'}")
    settings = [f"{key}={value}" for key, value in sorted(os.environ.items()) if key.startswith(_SETTINGS)]
    return "; ".join([name, *versions, *settings])


def _forced(words: Sequence[str]) -> contextlib.AbstractContextManager[None]:
    if all("=" in word for word in words):
        return xlaops.methods.force({word.partition("=")[0]: word.partition("=")[2] for word in words})
    what = " ".join(words)
    return xlaops.methods.force(xlaops.methods.Profile.load(what) if what.endswith(".json") else what)


def _rows(args: argparse.Namespace, peers: list[str]) -> Iterator[Row]:
    for suite in args.suite:
        if suite in _WHOLE_SUITES:
            yield from _WHOLE_SUITES[suite](peers, args.rounds)
        if suite == "models":
            yield from accelerated.models(re.compile(args.match).search, peers, args.rounds)
        if suite == "convolutions":
            layers = convolutions.layers(args.seed, args.rows // 5, re.compile(args.match).search)
            yield from convolutions.rows(layers, peers, args.rounds)
        if suite == "graphs":
            yield from graphs(re.compile(args.match).search, peers, args.rounds)
            yield from edge_methods(re.compile(args.match).search, args.rounds)
        if suite in ("programs", "report"):
            yield from versus_jax.programs(suite, re.compile(args.match).search, args.rounds)
        if suite == "random":
            drawn_ones = [
                w for w in drawn.workloads(args.seed, args.rows // 2) if re.search(args.match, w.label)
            ]
            yield from versus_jax.random(drawn_ones, args.rounds, args.tune_worst, args.tune_first)
        for workload in SUITES.get(suite, []):
            if not re.search(args.match, workload.label):
                continue
            try:
                yield from compare.compare(suite, workload, [] if suite == "scale" else peers, args.rounds)
            except xlaops.errors.InvalidArgumentError as error:
                if not args.method:
                    raise
                print(f"Skipping {workload.label}: {error}", file=sys.stderr)


def _save(path: Path | None, machine: str, rows: Sequence[Row]) -> None:
    if path:
        path.write_text(
            json.dumps({"machine": machine, "rows": list(map(dataclasses.asdict, rows))}, indent=1)
        )


def _estimate(args: argparse.Namespace) -> None:
    jax.config.update("jax_platforms", "cpu")  # The plugin then looks for no card.
    suites = [suite for suite in args.suite if suite in estimates.NAMES]
    rows = list(estimates.estimates(suites, re.compile(args.match).search))
    if args.json:
        args.json.write_text(json.dumps([row._asdict() for row in rows], indent=1))
    print(
        f"XLA's estimates for an H100, ours / plain JAX's;"
        f" jax {jax.__version__}\n\n{estimates.markdown(rows)}"
    )


def _ablate(args: argparse.Namespace) -> None:
    found, jobs = (
        [],
        [job for job in ablation.jobs(args.seed, args.rows // 2) if re.search(args.match, job.label)],
    )
    for gain in ablation.gains(jobs, re.compile(args.ablate).search, args.calls, args.rounds, args.seed):
        print(f"{gain.method}: {gain.label} [{gain.mode}]: {gain.ratio:.2f}", file=sys.stderr, flush=True)
        found.append(gain)
    if args.json:
        args.json.write_text(json.dumps([gain._asdict() for gain in found], indent=1))
    print(f"{_machine([])}\n\n{ablation.markdown(found)}")


def main(argv: Sequence[str] | None = None) -> None:
    """Runs the chosen suites. Progress goes to standard error, and the tables to standard output."""
    suites = ["models", "convolutions", "graphs", "programs", "report", "random", *SUITES, *_WHOLE_SUITES]
    parser = argparse.ArgumentParser(prog="python -m bench", description="Times xlaops beside its peers.")
    parser.add_argument("--suite", nargs="+", choices=suites, default=suites, help="default: all")
    parser.add_argument("--match", default="", help="only the op workloads whose label matches this pattern")
    parser.add_argument("--peers", nargs="*", choices=list(compare.PACKAGES), default=list(compare.PACKAGES))
    parser.add_argument("--rounds", type=int, default=5, help="turns that each library gets (default: 5)")
    parser.add_argument("--seed", type=int, default=0, help="draws the random rows (default: 0)")
    parser.add_argument(
        "--rows",
        type=int,
        default=300,
        help="of the random suite, half with gradient; a fifth as many convolutions are drawn (default: 300)",
    )
    parser.add_argument(
        "--tune-worst", type=int, default=5, metavar="N", help="random rows to tune in each mode (default: 5)"
    )
    parser.add_argument(
        "--tune-first", type=int, default=0, metavar="N", help="random rows to tune as a fair sample"
    )
    parser.add_argument("--keep-freed-memory", action="store_true", help="for every library in the process")
    parser.add_argument("--json", type=Path, help="write the rows to this file")
    parser.add_argument("--chart", type=Path, help="draw the pool and scatter suites into this image")
    parser.add_argument(
        "--method",
        nargs="+",
        default=[],
        help="plain, cpu, gpu, tpu, a profile's .json file, or CHOICE=METHOD pairs",
    )
    parser.add_argument("--determinism", action="store_true", help="turn it on for xlaops")
    parser.add_argument(
        "--compile-for", choices=["h100"], help="time nothing: print the compiler's estimates"
    )
    parser.add_argument(
        "--ablate",
        nargs="?",
        const=".",
        metavar="PATTERN",
        help="in place of the suites, switch off each CHOICE=METHOD that matches in turn (default: all)",
    )
    parser.add_argument(
        "--calls", type=int, default=5, help="that --ablate times each method on (default: 5)"
    )
    args = parser.parse_args(argv)
    if args.compile_for and not h100.is_available():
        parser.error("--compile-for needs JAX's CUDA plugin. Install the gpu-compile extra: see BUILD.md.")
    if args.determinism:
        xlaops.config.enable_op_determinism()
    if args.keep_freed_memory and not xlaops.config.keep_freed_memory():
        parser.error("--keep-freed-memory needs glibc.")
    try:
        methods = _forced(args.method)
    except (xlaops.errors.InvalidArgumentError, OSError) as error:
        parser.error(f"--method: {error}")

    if args.compile_for or args.ablate:
        with methods:
            return (_estimate if args.compile_for else _ablate)(args)
    peers = compare.present(args.peers)
    for peer in sorted(set(args.peers) - set(peers)):
        print(f"Skipping {peer}: it is not installed.", file=sys.stderr)
    machine, rows = _machine(peers) + "".join(f"; forced: {word}" for word in args.method), []
    machine += "; freed memory kept" * args.keep_freed_memory + "; determinism on" * args.determinism
    with methods:
        for row in _rows(args, peers):
            print(report.progress(row), file=sys.stderr, flush=True)
            rows.append(row)
            _save(args.json, machine, rows)
    _save(args.json, machine, rows)  # The random suite adds to its rows at the end.
    print(f"{machine}\n\n{report.markdown(rows)}")
    if args.chart:
        report.chart(rows, machine, args.chart)


if __name__ == "__main__":
    main()
