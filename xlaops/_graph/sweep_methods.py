"""Running a sweep: a chunk of edges at a time, or all at once."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Literal

from xlaops._choice.choice import Choice
from xlaops._choice.method import Method, Need, Rule
from xlaops._choice.thresholds import CPU, GPU
from xlaops._core.arrays import is_half, widen
from xlaops._core.meshes import is_on_mesh
from xlaops._core.settings import is_op_determinism_enabled, op_determinism
from xlaops._graph.messages import EDGES, Stages, Work
from xlaops._graph.methods.prepared import Prepared
from xlaops._graph.methods.reduce import from_edges, reduce
from xlaops._graph.methods.scattered import stored_flat
from xlaops._graph.route import UNPADDED, Route, rows_at
from xlaops._graph.whole_messages import as_written
from xlaops._indexing import reads, slots
from xlaops._indexing.add import ordered
from xlaops._indexing.add.long_sums import STRETCH, sum_in_chunks
from xlaops._jaxpr.by_rows.flow import Task
from xlaops._jaxpr.by_rows.replay import Replay, Selection, drops, without_padding
from xlaops._xla.bits import from_bits, movable
from xlaops._xla.chunks import Chunk
from xlaops._xla.fusion import fence
from xlaops._xla.short_rows import vectorised

Arrays = Sequence[jax.Array]


class _Site(NamedTuple):
    edges: int
    width: int
    spared: float  # The elements for each edge that chunks do not store.
    doubt: str  # Why it must get all the edges, if it must.

    @classmethod
    def of(cls, work: Work, route: Route, inputs: Arrays) -> "_Site":
        if isinstance(work.stages, str):
            return cls(len(route.senders), 0, 0, work.stages)
        on_mesh = is_on_mesh(route.senders, *inputs)
        doubt = "an array is on a mesh" if on_mesh else ""
        spared = math.inf if work.is_large else work.stages.stored(work.sums)
        return cls(len(route.senders), work.stages.width, spared, doubt)

    def __str__(self) -> str:
        return f"{self.edges:,} edges" + (f" of up to {self.width:,} elements" if self.width else "")


def _cleared(real: jax.Array, x: jax.Array) -> jax.Array:
    """Puts zeros into the padding. A bare selection would make the loop that computes `x` scalar."""
    is_short = x.size < CPU.vector * len(x)
    return without_padding(real, fence(x)) if is_short else vectorised(without_padding(real, x))


def _sums_long_rows(task: Task, count: int) -> bool:
    if task.eqn.primitive.name != "reduce_sum" or task.is_total:
        return False
    rows, place = task.operands[0]
    return place == EDGES and not isinstance(rows, Literal) and rows.aval.size >= CPU.long_row * count


class _Run:
    """A proved program, with what needs no edge computed once."""

    def __init__(self, work: Work, route: Route, inputs: Arrays) -> None:
        assert isinstance(work.stages, Stages)
        self._work, self._stages, self._route, self._inputs = work, work.stages, route, inputs
        shared = {i: x for i, x in enumerate(inputs) if work.reads[i] == "shared"}
        self._whole = Replay(self._stages.flow, shared, {})
        self._whole.run(self._stages.before)
        self.sums = [place for place in work.sums if place != "shared"] + ["shared"] * len(work.stages.totals)

    def _total(self, position: int) -> Any:
        return self._stages.totals[position - len(self.sums)]

    def tables(self, rows: int) -> list[int]:
        """Returns the positions of the sums of over `rows` rows that the program's own scatters make."""
        read = {id(x) for task in self._stages.by_edges for x in task.eqn.invars}
        scattered = {task.eqn.outvars[0] for task in self._stages.by_edges if drops(task)}
        totals = ((i, self._total(i)) for i, place in enumerate(self.sums) if place == "shared")
        return [
            i
            for i, x in totals
            if x in scattered and id(x) not in read and x.aval.shape[0] > rows and not is_half(x.aval.dtype)
        ]

    def on(
        self, pick: Callable[[jax.Array], jax.Array], real: jax.Array, starts: Any = ()
    ) -> list[jax.Array]:
        """Returns a part for each of `sums`, from the edges that `pick` takes.

        Padding may hold anything in a part for senders or receivers, whose sum drops it. `starts` has the
        sums so far of some `tables`, whose parts then include them.
        """
        route, stages = self._route, self._stages

        def read(place: str, x: jax.Array) -> jax.Array:
            if place == "edges":
                return pick(x)
            flat, ids = x.reshape(len(x), math.prod(x.shape[1:])), fence(pick(getattr(route, place))[:, None])
            rows = reads.take_term(movable(flat), ids, None)
            # A short row is read quickest in a loop of its own, and a long one by the loop that uses it.
            rows = fence(rows) if flat.shape[1] < CPU.vector else rows
            return from_bits(rows, x.dtype).reshape(len(real), *x.shape[1:])

        places = enumerate(zip(self._work.reads, self._inputs, strict=True))
        rows = {i: read(place, x) for i, (place, x) in places if place != "shared"}
        count = len(route.senders)
        selection = Selection(pick(lax.iota(np.int32, count)), real, pick, is_all=len(real) == count)
        replay = Replay(stages.flow, rows, {EDGES.table: selection}, stages.terms)
        replay.values |= self._whole.values
        replay.starts = {self._total(i): starts[i] for i in starts}
        for task in stages.by_edges:
            if _sums_long_rows(task, count):  # XLA's library would take the product in, and store both sides.
                replay.values[task.operands[0]] = stored_flat(replay.value(*task.operands[0]))
            replay.run([task])
        outputs = zip(stages.flow.outputs, self._work.sums, strict=True)
        parts = ((replay.value(x, EDGES), place) for x, place in outputs if place != "shared")
        return [
            *(_cleared(real, x) if place == "edges" else x for x, place in parts),
            *(replay.value(x, None) for x in stages.totals),
        ]

    def finished(self, sums: Arrays) -> list[jax.Array]:
        """Returns the program's results, from the sums of the parts."""
        stages, by_rows = self._stages, iter(sums)
        totals = sums[len(sums) - len(stages.totals) :]
        self._whole.values |= {(var, None): x for var, x in zip(stages.totals, totals, strict=True)}
        self._whole.run(stages.after)
        return [
            jnp.asarray(self._whole.value(x, None)) if place == "shared" else next(by_rows)
            for x, place in zip(stages.flow.outputs, self._work.sums, strict=True)
        ]


def _at_ends(route: Route, place: str, x: jax.Array) -> jax.Array:
    if place in ("edges", "shared"):
        return x
    towards = route if place == "receivers" else route.reversed()
    return reduce(from_edges(towards, x.dtype), "add", lambda at: rows_at(x, at.senders)).astype(x.dtype)


def _at_once(work: Work, route: Route, inputs: Arrays) -> list[jax.Array]:
    """Applies the function to all the edges."""
    if isinstance(work.stages, str):
        return [
            _at_ends(route, *pair) for pair in zip(work.sums, as_written(work, route, inputs), strict=True)
        ]
    run = _Run(work, route, inputs)
    parts = zip(run.sums, run.on(lambda x: x, route.receivers >= 0), strict=True)
    return run.finished([_at_ends(route, at, x) for at, x in parts])


def _in_chunks(elements: int, longest: int, work: Work, route: Route, inputs: Arrays) -> list[jax.Array]:
    count, sizes = len(route.senders), {"senders": route.num_senders, "receivers": route.num_receivers}
    length = max(min(elements // _Site.of(work, route, inputs).width, count // 2, longest), 1)
    run = _Run(work, route, inputs)
    tables = run.tables(length // 4)  # A new table for each chunk would cost more than the chunk.
    padded = route.inward != UNPADDED
    if not padded:  # A last chunk that overlapped would need masks, and a shorter one compiles apart.
        length = next((n for n in range(length, length // 2, -1) if count % n == 0), length)

    @jax.jit
    def applied(start: jax.Array, real: jax.Array, starts: Any) -> list[jax.Array]:
        return run.on(Chunk(start, len(real), start).of, fence(real) if padded else real, starts)

    kinds = applied.eval_shape(0, jax.ShapeDtypeStruct((length,), bool), {})

    def zeros(place: str, kind: Any) -> jax.Array:
        shape = kind.shape if place == "shared" else (sizes.get(place, count), *kind.shape[1:])
        return jnp.zeros(shape, kind.dtype) if place == "edges" else widen(jnp.zeros(shape, kind.dtype))

    def step(totals: Arrays, chunk: Chunk) -> list[jax.Array]:
        real = chunk.fresh(route.receivers) >= 0 if padded else jnp.ones(chunk.length, bool)

        def add(place: str, total: jax.Array, x: jax.Array) -> jax.Array:
            if place == "edges":
                rows = vectorised(lax.select(slots.like(real, x), fence(x), chunk.of(total)))
                return lax.dynamic_update_slice_in_dim(
                    total, rows, chunk.start, 0, allow_negative_indices=False
                )
            if place == "shared":
                return total + widen(x)
            with op_determinism(is_op_determinism_enabled() or isinstance(route.inward, Prepared)):
                return ordered.combine("add", total, chunk.fresh(getattr(route, place))[:, None], widen(x))

        parts = applied(chunk.start, real, {i: totals[i] for i in tables})
        return [x if i in tables else add(run.sums[i], totals[i], x) for i, x in enumerate(parts)]

    indices = {i: getattr(route, place)[:, None] for i, place in enumerate(run.sums) if place in sizes}
    rest = 0 if padded else count % length
    totals = sum_in_chunks(step, list(map(zeros, run.sums, kinds)), indices, count - rest, length)
    if rest:
        totals = step(totals, Chunk(jnp.int32(count - rest), rest, jnp.int32(0)))
    return run.finished([x.astype(kind.dtype) for x, kind in zip(totals, kinds, strict=True)])


def _cached_chunks(work: Work, route: Route, inputs: Arrays) -> list[jax.Array]:
    """Takes as many edges at a time as fit a core's cache, and more if there is work for other cores."""
    assert isinstance(work.stages, Stages)
    if not work.stages.is_costly:  # Passing rows between cores would take longer than the work.
        return _in_chunks(CPU.edge_chunk_elements, STRETCH, work, route, inputs)
    if work.stages.multiplies and CPU.message_elements // work.stages.width < CPU.product_rows:
        return _in_chunks(2 * CPU.message_elements, CPU.product_rows, work, route, inputs)
    return _in_chunks(CPU.message_elements, STRETCH, work, route, inputs)


def _large_chunks(work: Work, route: Route, inputs: Arrays) -> list[jax.Array]:
    """Takes enough edges at a time to fill an accelerator."""
    return _in_chunks(GPU.message_elements, len(route.senders), work, route, inputs)


_DIVISIBLE = (
    Need("two edges or more", lambda s, _: s.edges > 1),
    Need("a message that is shown to treat each edge by itself, on no mesh", lambda s, _: not s.doubt),
)
_LARGE = Rule("over {message_elements} elements", lambda s, t: s.edges * s.width > t.message_elements)
_MANY = Rule(
    "chunks would spare over {elements_of_fresh_memory} elements",
    lambda s, t: s.edges * s.spared > t.elements_of_fresh_memory,
)
SWEEP = Choice(
    "messages",
    "The messages of `Edges.propagate`, and their derivatives",
    _Site.of,
    Method("chunks", _cached_chunks, _DIVISIBLE, cpu=_MANY),
    Method("large_chunks", _large_chunks, _DIVISIBLE, gpu=_LARGE, tpu=_LARGE),
    Method(
        "plain", _at_once, everywhere=Rule("no other method is preferred", lambda *_: True, lambda s: s.doubt)
    ),
)
