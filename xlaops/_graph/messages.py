"""A user's message function or a derivative of it, as a program, and the proof that it keeps edges apart."""

import dataclasses
import functools
import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from jax.extend.core import Var

from xlaops._jaxpr.by_rows.flow import Along, MixesRowsError, RowFlow, Task
from xlaops._jaxpr.by_rows.replay import drops
from xlaops._jaxpr.by_rows.tracks import SUMS
from xlaops._jaxpr.content import content_of
from xlaops._jaxpr.effects import writes
from xlaops._jaxpr.products import is_thick_product

EDGES = Along(0, 0)  # Where an array with a row for each edge has its rows.
_UNFUSED = (*SUMS, "sort", "cumsum", "top_k", "reduce_window_sum", "reduce_window_max")
_COSTLY = ("exp", "expm1", "log", "log1p", "tanh", "logistic", "erf", "erfc", "sin", "cos", "pow", "sort")


class Stages(NamedTuple):
    """A program in three parts: what needs no edge, what runs on some edges, and what reads its sums."""

    flow: RowFlow
    before: list[Task]
    by_edges: list[Task]
    after: list[Task]

    @property
    def totals(self) -> list[Var]:
        """The sums over the edges, such as the gradients of what a message closes over."""
        later = [*self.flow.outputs, *(x for task in self.after for x in task.eqn.invars)]
        read = {x for x in later if isinstance(x, Var)}
        return [x for task in self.by_edges for x, place in task.results if not place and x in read]

    @property
    def terms(self) -> set[Any]:
        """The products that it sums over the edges. A mask in the same loop would slow a costlier step."""
        read = (form for task in self.by_edges if task.is_total and not drops(task) for form in task.operands)
        products = (task for task in self.by_edges if task.eqn.primitive.name == "mul")
        computed = {form for task in products for form in task.results}
        return {form for form in read if isinstance(form[0], Var) and form in computed}

    @property
    def width(self) -> int:
        """The most elements that an array has for each edge."""
        arrays: list[Any] = [x for task in self.by_edges for x, place in task.results if place]
        arrays += self.flow.along
        return max(math.prod(x.aval.shape) // self.flow.counts[0] for x in arrays) or 1

    @property
    def multiplies(self) -> bool:
        """Whether it has a product of matrices that are not thin."""
        return any(is_thick_product(task.eqn) for task in self.by_edges)

    @property
    def is_costly(self) -> bool:
        """Whether its arithmetic takes longer than moving its rows."""
        return self.multiplies or any(task.eqn.primitive.name in _COSTLY for task in self.by_edges)

    def stored(self, sums: Sequence[str]) -> int:
        """Estimates the elements that XLA stores for each edge, apart from results that are for the edges.

        It fuses element-wise steps into one loop, but no matrix product or scatter, and may store the widest.
        """
        steps = (task for task in self.by_edges if task.eqn.primitive.name in _UNFUSED)
        arrays: set[Any] = {
            x for task in steps for x, at in (*task.operands, *task.results) if at and isinstance(x, Var)
        }
        outputs = [(x, at) for x, at in zip(self.flow.outputs, sums, strict=True) if isinstance(x, Var)]
        kept: set[Any] = {x for x, place in outputs if place == "edges"}
        arrays |= {x for x, place in outputs if place != "shared"}
        spared, own = (sum(x.aval.size for x in xs) // self.flow.counts[0] for xs in (arrays - kept, kept))
        return max(spared, self.width - own)


def _in_stages(flow: RowFlow, wanted: Sequence[Along | None]) -> Stages:
    stages = Stages(flow, [], [], [])
    summed: dict[Var, str] = {}

    def sum_behind(atoms: Any) -> str | None:
        return next((summed[x] for x in atoms if isinstance(x, Var) and x in summed), None)

    for task in flow.tasks(wanted, effects=False):
        name, earlier = task.eqn.primitive.name, sum_behind(task.eqn.invars)
        if (task.track and earlier) or (task.is_total and name not in SUMS):
            raise MixesRowsError(f"its {earlier or name} works across rows")
        if earlier or task.is_total:
            summed.update(dict.fromkeys(task.eqn.outvars, earlier or name))
        # A weight's gradient is a product and a transposition, which XLA joins into a quicker product.
        totals = (x.eqn.outvars[0] for x in stages.by_edges if x.is_total)
        joins = name == "transpose" and any(x is task.eqn.invars[0] for x in totals)
        (stages.by_edges if task.track or joins else stages.after if earlier else stages.before).append(task)
    if earlier := sum_behind(x for x, place in zip(flow.outputs, wanted, strict=True) if place):
        raise MixesRowsError(f"its {earlier} works across rows")
    return stages


@dataclasses.dataclass(frozen=True, eq=False)
class Work:
    """What a sweep does.

    Attributes:
        program: A closed jaxpr that gives the results of all the edges.
        reads: The place of each input: "senders", "receivers", "edges" or "shared".
        sums: The place of each result.
        origin: What it is a derivative of, if anything. Its inputs begin with the origin's.
        doubt: Why what it was derived from is not proved, if it is not. Padding may then count here too.
        is_large: Whether the program around it has too many rows to store, however few its own are.
    """

    program: Any
    reads: tuple[str, ...]
    sums: tuple[str, ...]
    origin: "Work | None" = None
    doubt: str = ""
    is_large: bool = False

    @property
    def message(self) -> "Work":
        """The user's own function."""
        return self.origin.message if self.origin else self

    @functools.cached_property
    def content(self) -> Hashable:
        """What decides its values. A message is traced anew at each call, and mostly comes out the same."""
        origin = self.origin and self.origin.content
        return content_of(self.program), self.reads, self.sums, self.doubt, self.is_large, origin

    @functools.cached_property
    def stages(self) -> Stages | str:
        """The way to run it on some of the edges, or why that might change its values."""
        if self.doubt:
            return self.doubt
        flow = RowFlow(self.program, {i: 0 for i, place in enumerate(self.reads) if place != "shared"})
        try:
            if writes(self.program):
                raise MixesRowsError("it writes to a Variable or a ref")
            return _in_stages(flow, [None if x == "shared" else EDGES for x in self.sums])
        except MixesRowsError as error:
            return (
                f"{'a derivative of the' if self.origin else 'the'} message gets all the edges, since {error}"
            )
