"""Finding the arrays with a row for each edge that a graph network need not store.

An array is *passing* if all that reads it is another such array or a *sink*: a scatter-add, a sum over the
edges, or a step that leaves much shorter rows. Each sink can then compute it anew, a chunk at a time. The
sinks of one *level* do not depend on each other, so those that share arrays can share a loop.

This only proposes. That the steps keep rows apart is proved before any is replaced.
"""

import collections
import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Var

from xlaops._choice.thresholds import CPU
from xlaops._core.limits import is_static
from xlaops._jaxpr.by_rows.tracks import ELEMENTWISE, Track, tracks_of
from xlaops._jaxpr.calls import CALLS
from xlaops._jaxpr.dataflow import Dataflow
from xlaops._jaxpr.products import is_thick_product
from xlaops._jaxpr.walking import inside_if_few

SINKS = ("scatter-add", "dot_general", "reduce_sum")
_SHORT_CALL = 32  # Equations, as in an activation.
_ACTIVATIONS = {*ELEMENTWISE, *CALLS, "broadcast_in_dim"}
_MOST_REPEATS = 2  # Of a matrix product: once for the value, and once for the gradient.


def _variables(atoms: Iterable[Any]) -> list[Var]:
    return [x for x in atoms if isinstance(x, Var)]


def _is_local(eqn: JaxprEqn) -> bool:
    avals = [x.aval for x in (*eqn.invars, *eqn.outvars)]
    return not eqn.effects and all(
        isinstance(getattr(x, "dtype", None), np.dtype) and is_static(*x.shape) and x.sharding.mesh.empty
        for x in avals
    )


def _edge_counts(eqns: Sequence[JaxprEqn]) -> set[int]:
    """Returns the lengths of the lists of ids at which a shorter table is both read and added to."""

    def counts(name: str) -> set[int]:
        found = (eqn.invars for eqn in eqns if eqn.primitive.name == name and _is_local(eqn))
        shapes = ((table.aval.shape, ids.aval.shape) for table, ids, *_ in found)
        return {ids[0] for table, ids in shapes if len(ids) == 2 and table and 0 < table[0] < ids[0]}

    return counts("gather") & counts("scatter-add")


class EdgeRows:
    """The passing arrays and the sinks of a program."""

    def __init__(self, flow: Dataflow) -> None:
        self._flow, self._counts = flow, _edge_counts(flow.eqns)
        self.passing: set[Var] = set()
        self.levels: dict[int, int] = {}  # Of every equation, by its identity.
        self._sinks: dict[int, JaxprEqn] = {}
        if self._counts:
            self._find()
            if repeated := self._repeated():
                self._find(repeated)

    @classmethod
    def of(cls, flow: Dataflow) -> "EdgeRows":
        """Reads a program once."""
        if cls not in flow.memo:
            flow.memo[cls] = cls(flow)
        return flow.memo[cls]

    def dim(self, atom: Any) -> int | None:
        """Returns the dimension of an array that runs along the edges, if just one may."""
        dims = [dim for dim, size in enumerate(atom.aval.shape) if size in self._counts]
        return dims[0] if len(dims) == 1 else None

    def _width(self, atom: Any) -> int:
        return 0 if (dim := self.dim(atom)) is None else math.prod(atom.aval.shape) // atom.aval.shape[dim]

    def _goes_by_rows(self, eqn: JaxprEqn) -> bool:
        if eqn.primitive.name in CALLS:
            inner = inside_if_few(eqn, _SHORT_CALL)
            return inner is not None and all(x.primitive.name in _ACTIVATIONS for x in inner)
        dims = Track(tuple(map(self.dim, eqn.invars)), tuple(map(self.dim, eqn.outvars)))
        return dims in tracks_of(eqn, 1)

    def _could_be_sink(self, eqn: JaxprEqn) -> bool:
        result = eqn.outvars[0]
        return (
            eqn.primitive.name in SINKS
            and result.aval.dtype in (np.float32, np.float64)
            and 2 * self._width(result) <= max(map(self._width, eqn.invars))
            and (eqn.primitive.name != "scatter-add" or self._flow.uniform(eqn.invars[0]) == 0)
        )

    def _find(self, stored: Sequence[Var] = ()) -> None:
        """Goes backward for what is passing, and then forward for the levels."""
        eqns, live = self._flow.eqns, set(_variables(self._flow.results))
        needed, self.passing, sinks = {*live, *stored}, set(), []
        for eqn in reversed(eqns):
            if not eqn.effects and live.isdisjoint(eqn.outvars):
                continue
            live.update(_variables(eqn.invars))
            by_rows = _is_local(eqn) and self._goes_by_rows(eqn)
            if by_rows and all(self._width(x) >= CPU.long_row and x not in needed for x in eqn.outvars):
                self.passing.update(eqn.outvars)
            elif by_rows and self._could_be_sink(eqn):
                sinks.append(eqn)
            else:
                needed.update(_variables(eqn.invars))
        self._sinks = {id(x): x for x in sinks[::-1] if not self.passing.isdisjoint(_variables(x.invars))}
        ready: dict[Any, int] = collections.defaultdict(int)  # Effects keep their order, under None.
        for eqn in eqns:
            effect = [None] * bool(eqn.effects)
            self.levels[id(eqn)] = max((ready[x] for x in (*_variables(eqn.invars), *effect)), default=0)
            ready.update(dict.fromkeys((*eqn.outvars, *effect), self.levels[id(eqn)] + self.is_sink(eqn)))

    def _repeated(self) -> list[Var]:
        """Returns the matrix products that would be computed too often."""
        levels = collections.defaultdict(set)
        for sink in self._sinks.values():
            for eqn in self.behind([sink]):
                if is_thick_product(eqn):
                    levels[eqn.outvars[0]].add(self.levels[id(sink)])
        return [x for x, found in levels.items() if len(found) > _MOST_REPEATS]

    def is_sink(self, eqn: JaxprEqn) -> bool:
        """Tells whether an equation ends some passing array."""
        return id(eqn) in self._sinks

    def behind(self, sinks: Sequence[JaxprEqn]) -> list[JaxprEqn]:
        """Returns the steps of the passing and the uniform arrays that some sinks read, in order."""
        wanted, steps = {x for sink in sinks for x in _variables(sink.invars)}, []
        for eqn in reversed(self._flow.eqns):
            found = wanted.intersection(eqn.outvars)
            if any(x in self.passing or self._flow.uniform(x) is not None for x in found):
                steps.append(eqn)
                wanted.update(_variables(eqn.invars))
        return steps[::-1]

    def group(self, first: JaxprEqn) -> list[JaxprEqn]:
        """Returns a sink, and those of its level that follow it at once and share arrays with it."""
        start = next(i for i, eqn in enumerate(self._flow.eqns) if eqn is first)
        group, steps = [first], set(map(id, self.behind([first])))
        for eqn in self._flow.eqns[start + 1 :]:
            if not self.is_sink(eqn) or self.levels[id(eqn)] != self.levels[id(first)]:
                break
            if not steps.isdisjoint(own := set(map(id, self.behind([eqn])))):
                group, steps = [*group, eqn], steps | own
        return group

    @functools.cached_property
    def spared(self) -> int:
        """Estimates the elements that XLA would store for the passing arrays, which it does not fuse."""
        read = (x for eqn in self._flow.eqns if eqn.primitive.name in SINKS for x in _variables(eqn.invars))
        sizes: list[int] = [x.aval.size for x in self.passing.intersection(read)]
        return sum(sizes)


def by_levels(jaxpr: Jaxpr, _: Any) -> Jaxpr:
    """Orders a program so that the sinks of each level stand together, after all that they read."""
    rows = EdgeRows(Dataflow(jaxpr, None))
    if not rows.passing:
        return jaxpr

    def turn(eqn: JaxprEqn) -> tuple[int, int]:
        """Scatters come first, so that those with a quicker pattern of their own join no group."""
        return rows.levels[id(eqn)], 1 + SINKS.index(eqn.primitive.name) if rows.is_sink(eqn) else 0

    return jaxpr.replace(eqns=sorted(jaxpr.eqns, key=turn))
