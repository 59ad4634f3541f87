"""Timing several contenders in turn, and the record of one row."""

import dataclasses
import random
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax

Call = Callable[[], object]  # Runs to completion, waiting for the device.

OURS = "xlaops"
_SLOW = 0.7  # Seconds. A call this slow is far behind and steady, so it is timed in the first round only.
_TURN = 0.06  # Seconds that a contender's turn aims to last.
_SETTLE = 0.01  # Seconds for the previous contender's threads to stop spinning.
_QUEUED = 10  # Calls that an accelerator gets for each wait, since a wait lasts as long as a small kernel.


@dataclasses.dataclass
class Burst:
    """A `Call` that launches `count` times and waits once. It is timed for each launch."""

    launch: Callable[[], Any]
    wait: Callable[[Any], object]
    count: int = dataclasses.field(default_factory=lambda: 1 if jax.default_backend() == "cpu" else _QUEUED)

    def __call__(self) -> Any:
        for _ in range(self.count - 1):
            self.launch()
        result = self.launch()
        self.wait(result)
        return result


@dataclasses.dataclass
class Row:
    """The measurements of one workload in one mode.

    Attributes:
        ms: The median time of each contender.
        figures: Other figures about xlaops, such as its compile time.
        differs: The peers whose result is not the expected one.
        notes: Words about the row, such as the methods that ran.
    """

    suite: str
    label: str
    mode: str
    ms: dict[str, float]
    figures: dict[str, float] = dataclasses.field(default_factory=dict)
    differs: list[str] = dataclasses.field(default_factory=list)
    notes: dict[str, str] = dataclasses.field(default_factory=dict)

    def speedup(self, peer: str | None = None) -> float | None:
        """How many times faster xlaops is than `peer`, by default the fastest."""
        times = [ms for name, ms in self.ms.items() if name != OURS and peer in (None, name)]
        return min(times) / self.ms[OURS] if times else None


def seconds(call: Call) -> float:
    """Times one call."""
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def interleaved(calls: dict[str, Call], rounds: int, turn_seconds: float | None = None) -> dict[str, float]:
    """Returns the median of each warm call in ms.

    The calls take turns, so that drift hits them alike, and in a new order each round, so that none always
    inherits the allocator's state from the same neighbour.
    """
    samples: dict[str, list[float]] = {name: [] for name in calls}
    order, length = random.Random(0), turn_seconds or _TURN
    for _ in range(rounds):
        for name, call in order.sample(list(calls.items()), len(calls)):
            if samples[name] and min(samples[name]) > _SLOW:
                continue
            time.sleep(_SETTLE)
            turn = [seconds(call)]
            if turn[0] < 2 * length:  # The first call of a turn refills the caches and the allocator.
                turn = [seconds(call) for _ in range(max(1, min(int(length / turn[0]), 200)))]
            samples[name] += turn
    counts = {name: call.count if isinstance(call, Burst) else 1 for name, call in calls.items()}
    return {name: 1e3 * statistics.median(times) / counts[name] for name, times in samples.items()}
