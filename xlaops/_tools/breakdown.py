"""Where a function's time goes, by kind of step."""

import collections
import itertools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from xlaops._choice.platforms import platform_of
from xlaops._core.arguments import require_callable
from xlaops._core.ops import op
from xlaops._core.placement import present_device
from xlaops._runtime.devices.profiler import operations, recording
from xlaops._tools.kinds import CONTROL, OTHER, kinds_of
from xlaops._tools.running import Runner
from xlaops._tools.tables import aligned
from xlaops._tools.timer import seconds

_SECONDS, _MOST_CALLS = 0.2, 10  # A quick function is called several times.
_ON_A_CPU = {
    "convolution": "yes: 3D, depthwise and thin ones many times; dense 2D ones a little, in training",
    "pool": "yes: gradients, and windows that overlap",
    "scatter": "some: minima, maxima, updates, and sums of gathered rows",
    "gather": "only rows that are then summed by a scatter",
}


class Share(NamedTuple):
    """A kind of step, its `seconds` in one call, and its `share` of all steps' time, from 0 to 1."""

    kind: str
    seconds: float
    share: float


class Breakdown(tuple[Share, ...]):
    """The rows that `breakdown` returns. They print as a table."""

    platform = "cpu"

    def __repr__(self) -> str:
        if not self:
            return "No step ran: the function computes nothing, or XLA worked it out while compiling."
        gains = _ON_A_CPU if self.platform == "cpu" else {}
        rows = [(x.kind, f"{1e3 * x.seconds:.3f}", f"{x.share:.0%}", gains.get(x.kind, "no")) for x in self]
        return aligned([("kind", "ms", "share", "sped up by xlaops.accelerate"), *rows])


def _shared_out(spans: Iterable[tuple[float, float, str]]) -> dict[str, float]:
    """Returns the time of each kind. Steps that run at the same moment share it."""
    changes = sorted(x for start, end, kind in spans for x in ((start, 1, kind), (end, -1, kind)))
    times: dict[str, float] = collections.defaultdict(float)
    running: collections.Counter[str] = collections.Counter()
    for (now, change, kind), (later, *_) in itertools.pairwise(changes):
        running[kind] += change
        for each, count in (active := +running).items():
            times[each] += (later - now) * count / active.total()
    return times


@op
def breakdown(fn: Callable[..., Any], *args: Any) -> Breakdown:
    """Runs `fn(*args)` under `jit` and JAX's profiler, and tells which kinds of step take its time.

    A kind is what you wrote, also after `accelerate` has rewritten it, and includes its gradients:
    "convolution", "matrix product", "pool", "scatter", "gather", "sort" or "other". An activation that XLA
    has joined to such a step counts as that step. Variables end as they began.

    Args:
        fn: Any function that `jax.jit` takes. It is called a few times.
        args: Typical arguments. What is not an array is static.

    Returns:
        Rows with `kind`, `seconds` for one call and `share`, largest first. They print as a table, which also
        says which kinds `accelerate` speeds up.

    Raises:
        InvalidArgumentError: If `fn` is not callable, `args` is abstract, or another trace is open.

    Examples:
        >>> import numpy as np, xlaops
        >>> rows = xlaops.profiler.breakdown(lambda x: x @ x, np.ones((256, 256), "float32"))
        >>> rows[0].kind
        'matrix product'
    """
    require_callable(fn, "fn")
    run = Runner(fn, args, "breakdown")
    with run.state:
        text = run.compiled_text()
        run()
        calls = max(min(int(_SECONDS / seconds(run)), _MOST_CALLS), 1)
        with recording(None, "breakdown") as planes:
            for _ in range(calls):
                run()
    module, kinds, spans = text.split(",")[0].split()[-1], kinds_of(text), []
    for _, node, end in operations(planes):
        program, _, name = node.name.rpartition("/")
        instruction, kind = kinds.get(name, (None, OTHER))
        if program in (module, "") and not (instruction and instruction.opcode in CONTROL):
            # A loop's helper threads may wait long behind other steps, and then find no work left.
            waits = instruction and instruction.is_loop
            spans.append((node.start, node.start + node.duration if waits else end, kind))
    times = _shared_out(spans)
    rows = (
        Share(kind, time / 1e6 / calls, time / sum(times.values())) for kind, time in times.items() if time
    )
    result = Breakdown(sorted(rows, key=lambda row: -row.seconds))
    result.platform = platform_of(present_device())
    return result
