"""What each method gains: the time without it over the time with it, on calls for which its rule picks it."""

import collections
import functools
import random
import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

import xlaops
from bench import drawn, jax_side
from bench.contender import BOTH, FORWARD
from bench.programs import PROGRAMS
from bench.versus_jax import in_mode, step_of
from bench.workloads import SUITES, Workload
from xlaops._catalogue.plain import PLAIN
from xlaops._catalogue.workloads import REPORTED
from xlaops._choice.forcing import without
from xlaops._choice.platforms import platform_of
from xlaops._tools.explaining import decisions
from xlaops._tools.timer import interleaved

_TURN = 0.02  # Seconds.


class Trial(NamedTuple):
    """`step(ops, *draw())`, with our ops, or with JAX's under `accelerate`."""

    label: str
    step: Callable[..., jax.Array]
    draw: Callable[[], Sequence[np.ndarray]]
    accelerated: bool = False

    def program(self, mode: str) -> tuple[Callable[..., Any], list[Any]]:
        """Returns a new function, and its arguments."""
        function, args = in_mode(
            functools.partial(self.step, PLAIN if self.accelerated else xlaops), mode, self.draw()
        )
        return xlaops.accelerate(function) if self.accelerated else function, args


class Gain(NamedTuple):
    """How many times slower one call is without a method."""

    method: str
    label: str
    mode: str
    ratio: float


def _of_workload(w: Workload) -> Trial:
    return Trial(w.label, lambda ops, *arrays: jax_side.run(ops, w, *arrays), lambda: step_of(w)[1])


def _bag_jobs(count: int, rows: int, width: int) -> list[Trial]:
    def draw() -> list[np.ndarray]:
        rng = np.random.default_rng(0)
        floats = (rng.standard_normal(shape, np.float32) for shape in [(rows, width), (count,)])
        return [rng.integers(rows, size=count, dtype=np.int32), *floats]

    bags, ids = np.arange(count, dtype=np.int32) // 40, draw()[0]
    edges = xlaops.sparse.Edges(ids, bags, rows, count // 40)
    steps = {
        "bag": lambda ops, i, t, w: ops.nn.embedding_bag(t, i.reshape(-1, 40), w.reshape(-1, 40)),
        "sparse segment": lambda ops, i, t, w: ops.sparse.segment_sum(t, i, bags, weights=w),
        "edges": lambda ops, i, t, w: edges.aggregate(t, "sum", w),
    }
    return [Trial(f"{name} {count:,} @ {rows}x{width}", step, draw) for name, step in steps.items()]


def _split_job(shape: tuple[int, ...], *window: Any) -> Trial:
    w = Workload("pool", "max", shape, window)
    return Trial(
        f"{w.label} split", lambda ops, x: ops.nn.max_pool(x, *window, ties="split"), lambda: w.data().values
    )


def jobs(seed: int, count: int) -> list[Trial]:
    """Returns whole programs, the fixed workloads, bags, pools with split ties, and drawn workloads."""
    fixed = (
        w for name in ("pool", "pool2d", "scatter", "gather", "segment", "bfloat16") for w in SUITES[name]
    )
    return [
        *(Trial(p.label, p.step, p.draw) for p in PROGRAMS),
        *(Trial(f"{p.label} under accelerate", p.step, p.draw, True) for p in PROGRAMS),
        *(Trial(p.label, p.step, p.draw) for p in REPORTED if p.has_gradient),
        *map(_of_workload, [*fixed, *drawn.workloads(seed, count)]),
        *_bag_jobs(200_000, 20_000, 32),
        *_bag_jobs(100_000, 50_000, 128),
        _split_job((8, 56, 56, 32), 3, 2, "SAME"),
        _split_job((2, 32, 32, 32, 16), 2, 2, "VALID"),
        _split_job((8, 6000, 16), 50, 50, "VALID"),
    ]


def gains(
    every: Sequence[Trial], wanted: Callable[[str], Any], most: int, rounds: int, seed: int = 0
) -> Iterator[Gain]:
    """Times each wanted `choice=method` on up to `most` of the calls that run it, in each mode."""
    timed: collections.Counter[tuple[str, str]] = collections.Counter()
    for job in random.Random(seed).sample(every, len(every)):
        for mode in (FORWARD, BOTH):
            function, args = job.program(mode)
            steps = (step for _, step in decisions(function, args, platform_of(jax.devices()[0])))
            picks = sorted({f"{x.choice.name}={x.method.name}" for x in steps if x.method.name != "plain"})
            if not (picks := [pick for pick in picks if wanted(pick) and timed[pick, mode] < most]):
                continue
            args = jax.device_put(args)
            calls = {"": jax_side.compiled(function, *args)[0]}
            for pick in picks:
                with without(*pick.split("=")):
                    calls[pick] = jax_side.compiled(function, *args)[0]
            ms = interleaved(calls, rounds, _TURN)
            timed.update((pick, mode) for pick in picks)
            yield from (Gain(pick, job.label, mode, ms[pick] / ms[""]) for pick in picks)
        jax.clear_caches()


def markdown(found: Sequence[Gain]) -> str:
    """Returns a table with the median and the best gain of each method, forward and with gradient."""
    lines = [
        "| Method | Forward: median (best) | With gradient: median (best) | Best on |",
        "|---|--:|--:|---|",
    ]
    for method in sorted({gain.method for gain in found}):
        own = [gain for gain in found if gain.method == method]
        by_mode = ([gain.ratio for gain in own if gain.mode == mode] for mode in (FORWARD, BOTH))
        cells = (f"{statistics.median(xs):.2f} ({max(xs):.2f})" if xs else "" for xs in by_mode)
        lines.append(f"| `{method}` | {' | '.join(cells)} | {max(own, key=lambda gain: gain.ratio).label} |")
    return "\n".join(lines)
