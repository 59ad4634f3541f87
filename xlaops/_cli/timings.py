"""Timing a short set of workloads beside plain JAX, under each method that is correct on the device."""

import functools
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax

import xlaops
from xlaops._catalogue.plain import PLAIN
from xlaops._catalogue.workloads import REPORTED, SHORT_LIST, Job
from xlaops._choice.forcing import prefer
from xlaops._choice.platforms import platform_of
from xlaops._tools.explaining import decisions
from xlaops._tools.timer import Burst, interleaved

_SECONDS = 0.1  # How long a program is run for.
_TOO_LATE = "no time was left"


class Timing(NamedTuple):
    """The time of a value and its gradient. `ms` is None if the method failed, or time ran out."""

    workload: str
    method: str
    ms: float | None
    speedup: float | None
    note: str = ""


def _call(job: Job, ops: Any, arrays: Any) -> Burst:
    compiled = jax.jit(functools.partial(job.with_gradient, ops)).lower(*arrays).compile()
    launch = functools.partial(compiled, *arrays)
    return Burst(launch, count=1) if arrays[0].device.platform == "cpu" else Burst(launch)


def _milliseconds(job: Job, ops: Any, arrays: Any) -> float:
    return interleaved({"": _call(job, ops, arrays)}, 1, _SECONDS)[""]


def speed_ups(device: Any) -> Iterator[Timing]:
    """Times a few of the workloads, in turns with plain JAX."""
    for job in SHORT_LIST:
        arrays = jax.device_put(job.draw(), device)
        ms = interleaved(
            {"ours": _call(job, xlaops, arrays), "plain": _call(job, PLAIN, arrays)}, 3, _SECONDS / 3
        )
        yield Timing(job.label, "xlaops", ms["ours"], ms["plain"] / ms["ours"])


def timings(device: Any, deadline: float) -> Iterator[Timing]:
    """Times the rules' picks, and then the other methods. None starts after the monotonic `deadline`."""
    platform, waiting = platform_of(device), []

    def timed(job: Job, arrays: Any, base: float, methods: dict[str, str], note: str = "") -> Timing:
        name = " ".join(map("=".join, methods.items())) or "xlaops"
        if time.monotonic() >= deadline:
            return Timing(job.label, name, None, None, _TOO_LATE)
        try:
            with prefer(methods):
                ms = _milliseconds(job, xlaops, arrays)
        except RuntimeError as error:  # A compiler that refuses one method must not cost the whole report.
            return Timing(job.label, name, None, None, f"failed: {str(error).splitlines()[0]}")
        return Timing(job.label, name, ms, base / ms, note)

    for job in REPORTED:
        if time.monotonic() >= deadline:
            yield timed(job, (), 0, {})
            continue
        arrays = jax.device_put(job.draw(), device)
        base = _milliseconds(job, PLAIN, arrays)
        yield Timing(job.label, "plain JAX", base, 1.0)
        steps = [
            step for _, step in decisions(functools.partial(job.with_gradient, xlaops), arrays, platform)
        ]
        picks = {f"{s.choice.name}={s.method.name}": None for s in steps if s.method.name != "plain"}
        yield timed(job, arrays, base, {}, " ".join(picks))
        rivals = {(s.choice.name, name): None for s in steps for name in s.rivals(platform)}
        waiting += [(job, arrays, base, dict([pair])) for pair in rivals]
    yield from (timed(*each) for each in waiting)
