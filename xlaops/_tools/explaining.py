"""Which methods a function would run."""

import collections
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import jaxprs_in_params

from xlaops._choice.choice import NOTE, Decision, DecisionLog
from xlaops._choice.forcing import family_of
from xlaops._choice.platforms import REACHING, platform_of
from xlaops._choice.thresholds import PLATFORMS
from xlaops._compat.versions import open_jaxpr
from xlaops._core.arguments import as_choice, require_callable
from xlaops._core.arrays import is_array, is_our_variable, is_traced, read_variables
from xlaops._core.ops import LOG, OP_SCOPE, op
from xlaops._core.placement import present_device
from xlaops._core.trees import split
from xlaops._jaxpr.calls import body_of, high_primitive
from xlaops._jaxpr.editing import pruned
from xlaops._tools.tables import aligned

_OP = re.compile(re.escape(OP_SCOPE) + r"([\w.]+)")
_NOTE = re.compile(re.escape(NOTE) + r"(\d+)")
_NOTHING = (
    "Nothing found: the function calls no op of xlaops that has a choice of methods, and has nothing inside "
    "xlaops.accelerate that could be rewritten. xlaops.profiler.breakdown shows where its time goes."
)


class Row(NamedTuple):
    """One step of an op, and the method that it gets."""

    op: str
    shapes: str
    choice: str
    method: str
    reason: str


class Explanation(tuple[Row, ...]):
    """The rows that `explain` returns. They print as a table. `counts` has the number of steps in each."""

    counts: tuple[int, ...] = ()

    def __repr__(self) -> str:
        if not self:
            return _NOTHING
        counts = map(str, self.counts or [1] * len(self))
        return aligned([("count", *Row._fields), *((n, *row) for row, n in zip(self, counts, strict=True))])


def as_program(fn: Callable[..., Any], args: Sequence[Any]) -> tuple[Callable[..., Any], list[Any]]:
    """Returns a new function of the arrays in `args`, and those arrays. All else in `args` is static.

    Its results include what `fn` stores in its arguments, as an NNX step does, or that work would be dropped.
    """
    static, arrays = split(tuple(args), lambda x: is_array(x) or isinstance(x, jax.ShapeDtypeStruct))

    def program(*arrays: jax.Array) -> Any:
        own, given = static.join(arrays), set(map(id, arrays))
        result = read_variables(fn(*own))
        held = jax.tree.leaves(own, is_our_variable)
        return result, [x for x in held if is_traced(x) and id(x) not in given]

    return program, arrays


def _notes(jaxpr: Any, outer: str = "") -> Iterator[tuple[str, int, bool]]:
    """Yields the op and the note of each step in each call, and whether that call is a backward one."""
    seen = set()
    for equation in jaxpr.eqns:
        own = f"{equation.source_info.name_stack}/{equation.params.get('note', '')}"
        scope = f"{outer}/{own}"
        for note in _NOTE.findall(own):
            if (found := (next(iter(_OP.findall(scope)), ""), int(note), "transpose(" in scope)) not in seen:
                seen.add(found)
                yield found
        solves = equation.primitive.name == "custom_linear_solve"  # Of its four programs, one runs.
        params = {"": body_of(equation)} if high_primitive(equation) else equation.params
        for inner in jaxprs_in_params({"": params["jaxprs"].solve} if solves else params):
            yield from _notes(inner, f"{outer}/{equation.source_info.name_stack}")


def _counted(fn: Callable[..., Any], args: Sequence[Any], platform: str) -> list[tuple[str, Decision, int]]:
    """They are read from the program, because JAX also traces code that it then drops, as under `grad`."""
    log, (program, arrays) = DecisionLog(platform), as_program(fn, args)
    with LOG(log), REACHING((platform,)):
        jaxpr = open_jaxpr(jax.jit(program).trace(*arrays).jaxpr)
    found: dict[tuple[str, int], int] = {}
    for (name, note, _), count in collections.Counter(_notes(pruned(jaxpr, jaxpr.outvars))).items():
        found[name, note] = max(found.get((name, note), 0), count)  # A step may have a part in each pass.
    return [(name, log.decisions[note], count) for (name, note), count in found.items()]


def decisions(fn: Callable[..., Any], args: Sequence[Any], platform: str) -> list[tuple[str, Decision]]:
    """Returns the op and the decision of each step whose result is used, in the order of the program."""
    return [(name, decision) for name, decision, _ in _counted(fn, args, platform)]


@op
def explain(fn: Callable[..., Any], *args: Any, platform: str | None = None) -> Explanation:
    """Traces `fn(*args)`, runs nothing, and tells which method each step gets.

    Args:
        fn: Any function that `jax.jit` takes. Pass `jax.grad(fn)` to see the gradient's steps too.
        args: Its arguments. A `jax.ShapeDtypeStruct` may stand for an array; what is neither is static.
        platform: "cpu", "gpu" or "tpu", which need not be present. By default, that of the default device.

    Returns:
        Rows with `op`, `shapes`, `choice`, `method` and `reason`, which print as a table. Equal steps share
        a row, and the table counts them.

    Raises:
        InvalidArgumentError: If `fn` is not callable, or the platform is unknown.

    Examples:
        >>> import numpy as np, xlaops
        >>> def pool(x):
        ...     return xlaops.nn.max_pool(x, 3, 2, "SAME")
        >>> rows = xlaops.methods.explain(pool, np.ones((1, 9, 9, 32), "float32"), platform="cpu")
        >>> [(row.op, row.method) for row in rows if row.choice == "window_max"]
        [('max_pool', 'rows')]
    """
    require_callable(fn, "fn")
    platform = (
        platform_of(present_device()) if platform is None else as_choice(platform, "platform", PLATFORMS)
    )
    rows: collections.Counter[Row] = collections.Counter()
    for name, (choice, site, method, reason), count in _counted(fn, args, platform):
        rows[Row(name, str(site), family_of(choice.name), method.name, reason)] += count
    explanation = Explanation(rows)
    explanation.counts = tuple(rows.values())
    return explanation
