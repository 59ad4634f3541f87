"""Timing the methods inside a user's function, one choice at a time."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from xlaops._choice.choice import Decision
from xlaops._choice.forcing import FORCING, Forcing
from xlaops._choice.platforms import platform_of
from xlaops._choice.profile import Profile
from xlaops._core.arguments import require_callable
from xlaops._core.errors import InvalidArgumentError
from xlaops._core.ops import op
from xlaops._core.placement import present_device
from xlaops._tools.closeness import sizes, too_far
from xlaops._tools.explaining import decisions
from xlaops._tools.running import Runner
from xlaops._tools.timer import interleaved

Methods = dict[tuple[str, str], str]

_TURNS = 4  # Each of two rivals is timed this often, in turn, so that drift hits them alike.
_TURN_SECONDS = 0.02
_CLEAR_GAIN = 0.95  # A rival must take less than this share of the time, or noise would pick methods.
_HOPELESS = 3  # A rival that takes this many times as long gets no second turn.


def _agree(found: Any, expected: Any) -> bool:
    """Floats may differ by rounding: half of their digits, measured against the largest of them."""
    if jnp.issubdtype(expected.dtype, jax.dtypes.prng_key):
        found, expected = map(jax.random.key_data, (found, expected))
    if not jnp.issubdtype(expected.dtype, jnp.inexact):
        return np.array_equal(found, expected)
    digits = float(jnp.finfo(expected.dtype).eps) ** 0.5
    return not too_far(found, expected, 0, digits * sizes(expected).max(initial=0)).any()


class _Tuner:
    """Runs one function under different methods, each time from the same state."""

    def __init__(self, fn: Callable[..., Any], args: Sequence[Any]) -> None:
        self._fn, self._args, self._device = fn, args, present_device()
        self._call = Runner(fn, args, "tune")
        self.state = self._call.state

    def profile(self, methods: Methods) -> Profile:
        return Profile(methods, self._device.device_kind, jax.__version__)

    def steps(self, methods: Methods) -> dict[tuple[str, str], Decision]:
        with FORCING(Forcing(profile=self.profile(methods))):
            found = decisions(self._fn, self._args, platform_of(self._device))
        return {(decision.choice.name, str(decision.site)): decision for _, decision in found}

    def results(self, forcing: Forcing) -> list[Any]:
        """Returns what the function returns, and what it leaves in its Variables."""
        self.state.restore()
        with FORCING(forcing):
            returned = self._call()
        return [*jax.tree.leaves(returned), *self.state.present()]

    def _run(self, forcing: Forcing) -> None:
        with FORCING(forcing):
            self._call()

    def race(self, holder: Forcing, rival: Forcing) -> tuple[float, float]:
        """Returns the ms that a call takes under each of two settings, both compiled already."""
        calls = {"holder": lambda: self._run(holder), "rival": lambda: self._run(rival)}
        ms = interleaved(calls, 1, _TURN_SECONDS, self.state.restore)
        if ms["rival"] < _HOPELESS * ms["holder"]:
            ms = interleaved(calls, _TURNS, _TURN_SECONDS, self.state.restore)
        return ms["holder"], ms["rival"]


def _search(tuner: _Tuner) -> Methods:
    expected = tuner.results(Forcing(rules="plain"))

    def is_right(forcing: Forcing) -> bool:
        return all(map(_agree, tuner.results(forcing), expected))

    holder = Forcing()
    if not is_right(holder):
        raise InvalidArgumentError(
            "fn's results under the usual methods and under 'plain' differ by more than rounding, so no "
            "method can be checked. If fn magnifies rounding or draws new numbers at each call, tune a "
            "smaller part of it. Otherwise run `xlaops check` on this device."
        )
    best: Methods = {}
    steps = tuner.steps(best)
    while waiting := [key for key in steps if key not in best]:
        key, step = waiting[0], steps[waiting[0]]
        best[key] = step.method.name
        print(f"[{len(best)}/{len(best) + len(waiting) - 1}] {key[0]}: {key[1]}", file=sys.stderr, flush=True)
        for name in step.rivals(platform_of(present_device())):
            rival, verdict = Forcing(profile=tuner.profile(best | {key: name})), "differs from plain"
            if is_right(rival):
                held, taken = tuner.race(holder, rival)
                verdict = f"{taken:.3g} ms against {held:.3g} ms for {best[key]}"
                if taken < _CLEAR_GAIN * held:
                    best[key], holder = name, rival
            print(f"    {name}: {verdict}", file=sys.stderr, flush=True)
        if best[key] != step.method.name:  # Another method may have other steps inside it.
            steps = tuner.steps(best)
    return {key: best[key] for key in steps}


@op
def tune(fn: Callable[..., Any], *args: Any) -> Profile:
    """Times the methods of each step inside the whole of `fn(*args)`, on the present device.

    It goes through the steps once, and compiles `fn` for each method that is correct there. A method wins if
    its results match those of "plain" and it is clearly faster. Progress goes to standard error. Variables
    end as they began. With determinism on, only deterministic methods compete.

    Args:
        fn: Any function that `jax.jit` takes. It is called many times.
        args: Typical arguments. What is not an array is static.

    Returns:
        A profile to pass to `force`.

    Raises:
        InvalidArgumentError: `args` is abstract, or `fn` does not give the same results under "plain".

    Examples:
        >>> import numpy as np, xlaops
        >>> table, ids = np.ones((9, 4), "float32"), np.array([3, 1])
        >>> profile = xlaops.methods.tune(xlaops.gather, table, ids)
        >>> with xlaops.methods.force(profile):
        ...     xlaops.gather(table, ids).shape
        (2, 4)
    """
    require_callable(fn, "fn")
    tuner = _Tuner(fn, args)
    with tuner.state:
        return tuner.profile(_search(tuner))
