"""The suites that time xlaops beside plain JAX alone: whole programs, and ops on random shapes."""

import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

import xlaops
from bench import jax_side
from bench.contender import BOTH, FORWARD, agree
from bench.programs import PROGRAMS
from bench.rows import OURS, Row
from bench.workloads import Workload
from xlaops._catalogue.plain import PLAIN
from xlaops._catalogue.workloads import REPORTED, vjp_in_floats
from xlaops._tools.timer import interleaved

_SHORT_TURN = 0.02  # Seconds. There are hundreds of rows, and only their mean and their worst matter.


def in_mode(
    step: Callable[..., jax.Array], mode: str, args: Sequence[Any]
) -> tuple[Callable[..., Any], list[Any]]:
    """Returns a function whose results are the value and, in `BOTH`, the gradients; and its arguments."""
    if mode == FORWARD:
        return lambda *args: (step(*args),), list(args)

    def with_gradient(cotangent: jax.Array, *args: jax.Array) -> Any:
        value, pull_back = vjp_in_floats(step, args)
        return value, *pull_back(cotangent)

    like = jax.eval_shape(step, *args)
    return with_gradient, [
        np.random.default_rng(9).standard_normal(like.shape, np.float32).astype(like.dtype),
        *args,
    ]


def require_close(label: str, found: Any, expected: Any) -> None:
    """A tie that rounding makes or breaks moves a gradient whole, so a few elements may differ."""
    for got, want in zip(found, expected, strict=True):
        tolerance = 1e-3 if got.dtype == np.float32 else 2e-2
        got, want = (np.clip(np.asarray(x, np.float32), -6e4, 6e4) for x in (got, want))  # Empty segments.
        scale = np.median(np.abs(want)) + 1
        if not agree(got, want, tolerance, tolerance * scale, share=1e-3):
            raise SystemExit(f"xlaops gave a wrong result for {label}.")


def _row(
    suite: str, label: str, mode: str, step: Callable[..., jax.Array], arrays: Sequence[Any], rounds: int
) -> Row:
    calls, figures = {}, {}
    for name, ops in (("jax", PLAIN), (OURS, xlaops)):
        function, args = in_mode(functools.partial(step, ops), mode, arrays)
        if suite == "programs":
            jax.clear_caches()  # Each program pays for all of its tracing.
        calls[name], own = jax_side.compiled(function, *jax.device_put(args))
        figures[f"{name} compile s"] = own["compile s"]
    if any(x.dtype.itemsize == 2 for x in args):  # Plain JAX rounds a half-precision sum at every term.
        wide = [x if x.dtype == np.int32 else x.astype(np.float32) for x in args]
        expected = jax.jit(in_mode(functools.partial(step, PLAIN), mode, wide[mode == BOTH :])[0])(*wide)
    else:
        expected = calls["jax"]()
    require_close(label, calls[OURS](), expected)
    return Row(
        suite, label, mode, interleaved(calls, rounds, _SHORT_TURN if suite == "random" else 0.06), figures
    )


def programs(suite: str, wanted: Callable[[str], Any], rounds: int) -> Iterator[Row]:
    """Times each whole step, or each that `xlaops report` times, forward and with its gradient."""
    for job in (job for job in (REPORTED if suite == "report" else PROGRAMS) if wanted(job.label)):
        for mode in (FORWARD, BOTH)[: 1 + job.has_gradient]:
            yield _row(suite, job.label, mode, job.step, job.draw(), rounds)


def step_of(w: Workload) -> tuple[Callable[..., jax.Array], list[np.ndarray]]:
    """Returns `step(ops, *arrays)` and its arrays."""
    data = w.data()
    return lambda ops, *arrays: jax_side.run(ops, w, *arrays), [data.index, *data.values]


def _add_best_methods(row: Row, w: Workload, rounds: int) -> None:
    """Notes which methods `tune` would change, and how much faster they are."""
    step, arrays = step_of(w)
    function, args = in_mode(functools.partial(step, xlaops), row.mode, arrays)
    args, profile = jax.device_put(args), xlaops.methods.tune(function, *args)
    chosen = {f"{r.choice}={r.method}": None for r in xlaops.methods.explain(function, *args)}
    with xlaops.methods.force(profile):
        best = {f"{r.choice}={r.method}": None for r in xlaops.methods.explain(function, *args)}
        tuned = jax_side.compiled(lambda *args: function(*args), *args)[0]
    row.figures["x best"] = 1.0
    if best != chosen:
        calls = {"rules": jax_side.compiled(function, *args)[0], "best": tuned}
        ms = interleaved(calls, rounds, _SHORT_TURN)
        row.figures["x best"] = ms["rules"] / ms["best"]
    row.notes["chosen"] = " ".join(name for name in chosen if name not in best or not name.endswith("=plain"))
    row.notes["best"] = " ".join(name for name in best if name not in chosen) or "the same"


def random(workloads: Sequence[Workload], rounds: int, worst: int, sample: int) -> Iterator[Row]:
    """Times each workload. Then it tunes the `worst` rows of each mode, and the first `sample` rows."""
    rows = []
    for w in workloads:
        for mode in (FORWARD, BOTH):
            rows.append((row := _row("random", w.label, mode, *step_of(w), rounds), w))
            yield row
    slowest = [sorted(rows[i::2], key=lambda pair: pair[0].speedup() or 0)[:worst] for i in (0, 1)]
    for row, w in [*rows[:sample], *slowest[0], *slowest[1]]:
        if not row.notes:
            _add_best_methods(row, w, rounds)
            print(
                f"{row.label} [{row.mode}]: {row.figures['x best']:.2f}x of {row.notes['best']}",
                file=sys.stderr,
            )
    for row, _ in rows[:sample]:
        row.notes["sampled"] = "yes"
