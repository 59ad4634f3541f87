"""Running a compiled function so that no refusal, interrupt or failure costs a Variable its value.

JAX donates every ref of a program, even one that it only reads, and a program that fails takes them along.
So the outermost program gets plain arrays for the Variables that it only reads. It runs in one of three ways:

- *in place*, if nothing in it can raise;
- after a *rehearsal*, if it checks indices. That writes nothing, so XLA keeps only what the checks need;
- *on copies*, if a user's callback or `jax_debug_nans` may raise.
"""

import collections
import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax

from xlaops._compat.versions import open_jaxpr
from xlaops._core import failure
from xlaops._core.arrays import is_traced, wait_for
from xlaops._core.interrupts import HeldSignals, interruptible
from xlaops._core.placement import is_staging
from xlaops._core.settings import setting
from xlaops._jaxpr.walking import equations, written_refs
from xlaops._runtime.variables import guards
from xlaops._runtime.variables.buffers import new_ref
from xlaops._runtime.variables.cell import Cell, cell_of
from xlaops._runtime.variables.context import is_tracing, without_mesh

Origin = Cell | int  # A cell that the program closes over, or the position of one among its arguments.

# An argument or a closure would stay in JAX's cache, and keep the function and its Variables alive for good.
_BODY: contextvars.ContextVar[Callable[..., Any]] = contextvars.ContextVar("xlaops_body")


class _Usage(NamedTuple):
    """What a traced program does with Variables.

    Attributes:
        checks: Whether it checks indices.
        calls_back: Whether it calls a user's Python, which may raise.
        repeatable: Whether running it twice would have no other effect.
    """

    read: tuple[Origin, ...] = ()
    written: tuple[Origin, ...] = ()
    checks: bool = False
    calls_back: bool = False
    repeatable: bool = True


@jax.tree_util.register_static
class _UsageNumber(int):
    """A place in a program's list of usages. Given a usage itself, JAX would keep its Variables for good."""


def _lasting_cell(x: Any) -> Cell | None:
    return cell_of(x) if isinstance(x, jax.Ref) and not is_traced(x) else None


def _usage(closed: Any, given: Sequence[int], arrays: Sequence[Any]) -> _Usage:
    """Reads a jaxpr of `arrays`, among which those at `given` stand for lasting Variables."""
    jaxpr = open_jaxpr(closed)
    inputs = jax.tree.unflatten(jax.tree.structure(tuple(arrays)), jaxpr.invars)
    sources: dict[Any, Origin] = {inputs[i]: i for i in given}
    sources |= {
        var: c for var, x in zip(jaxpr.constvars, closed.consts, strict=True) if (c := _lasting_cell(x))
    }
    written, counts = written_refs(jaxpr), collections.Counter(x.primitive.name for x in equations(jaxpr))
    checks = counts[failure.CHECK.name]  # Each has one callback.
    calls_back = sum(n for name, n in counts.items() if "callback" in name) > checks
    return _Usage(
        tuple(source for var, source in sources.items() if var not in written),
        tuple(source for var, source in sources.items() if var in written),
        checks > 0,
        calls_back,
        not calls_back and not counts["debug_print"] and written <= sources.keys(),
    )


@contextlib.contextmanager
def _locked(cells: Iterable[Cell]) -> Iterator[None]:
    """Holds the locks of several Variables. One order for all threads keeps them from blocking each other."""
    with contextlib.ExitStack() as locks:
        for cell in sorted(cells, key=id):
            locks.enter_context(cell.lock)
        yield


@jax.jit
def _store(refs: list[Any], values: list[jax.Array]) -> None:
    for ref, value in zip(refs, values, strict=True):
        ref[...] = value


def _is_outermost() -> bool:
    return not jax.config.jax_disable_jit and not (is_tracing() and is_staging())  # type: ignore[attr-defined]


def _lent(way: str, usage: _Usage) -> tuple[Origin, ...]:
    """Returns the Variables whose own buffers a run must leave alone."""
    return usage.read if way == "in place" else (*usage.read, *usage.written)


def _outermost(run: Any, usages: list[_Usage], way: str, usage: _Usage, given: tuple[int, ...]) -> Any:
    """Compiles `run` with the values of the `_lent` Variables in front. They get refs for this call.

    If `usage` is a wrong guess, the program does nothing. It adds the right one to `usages`, and says where.
    """

    def outermost(lent: list[jax.Array], *arrays: Any) -> Any:
        refs: dict[Any, Any] = dict(zip(_lent(way, usage), map(new_ref, lent), strict=True))
        arrays = tuple(refs.get(i, x) for i, x in enumerate(arrays))
        with interruptible(), failure.REPORTING(True):
            closed, shapes = jax.make_jaxpr(run, return_shape=True)(*arrays)
        if (found := _usage(closed, given, arrays)) != usage:
            usages.append(found)
            return (None, [], _UsageNumber(len(usages) - 1)), True
        constants = [refs.get(_lasting_cell(x), x) for x in closed.consts]
        flat = jax.core.eval_jaxpr(open_jaxpr(closed), constants, *jax.tree.leaves(arrays))
        result = None if way == "rehearsal" else jax.tree.unflatten(jax.tree.structure(shapes), flat)
        values = [refs[source][...] for source in usage.written] if way == "on copies" else []
        return (result, values, None), True if usage.checks or way == "on copies" else None

    outermost.__name__ = outermost.__qualname__ = run.__name__
    return jax.jit(outermost)


class Program:
    """A jitted function that holds no Python object: each call brings the body, in case it must be traced."""

    def __init__(self, name: str) -> None:
        def run(*arrays: Any) -> Any:
            return _BODY.get()(*arrays)

        run.__name__ = run.__qualname__ = name
        self._run, self._jitted, self._usage = run, jax.jit(run), _Usage()
        self._usages: list[_Usage] = []
        # JAX would keep static arguments, and so the Variables, after the program has gone.
        self._outermost = functools.cache(functools.partial(_outermost, run, self._usages))

    def trace(self, body: Callable[..., Any], *arrays: Any) -> tuple[Any, Any]:
        """Returns the jaxpr and the shapes of its result, and runs nothing."""
        with setting(_BODY, body), failure.REPORTING(_is_outermost() or failure.REPORTING.value):
            return jax.make_jaxpr(self._run, return_shape=True)(*arrays)

    def run(self, body: Callable[..., Any], *arrays: Any) -> Any:
        """Runs the program while no other thread uses its Variables. A ref must be an argument by itself."""
        with setting(_BODY, body):
            if not _is_outermost():
                return self._jitted(*arrays)
            given = {i: cell for i, x in enumerate(arrays) if (cell := _lasting_cell(x))}
            usage = self._usage  # The last call's is nearly always right, and the program says if it is not.
            if {s for s in (*usage.read, *usage.written) if isinstance(s, int)} != given.keys():
                usage = _Usage(read=tuple(given))
            while True:
                result, better = self._run_as(usage, given, arrays)
                if better is None:
                    return result
                self._usage = usage = self._usages[better]

    def _run_as(self, usage: _Usage, given: dict[int, Cell], arrays: Sequence[Any]) -> Any:
        cells = {s: given[s] if isinstance(s, int) else s for s in (*usage.read, *usage.written)}
        if len({*cells.values()}) < len(cells):
            raise guards.reached_twice()
        if usage.written:
            wait_for(jax.tree.leaves(arrays))

        def launch(way: str) -> Any:
            lent = {source: cells[source].array() for source in _lent(way, usage)}
            rest = (None if i in lent else given[i].ref() if i in given else x for i, x in enumerate(arrays))
            call = functools.partial(self._outermost(way, usage, tuple(given)), [*lent.values()], *rest)
            return failure.raising_refusals(call) if usage.checks or way == "on copies" else call()[0]

        with HeldSignals(), _locked(cells.values()):
            refs = [cells[source].ref() for source in usage.written]
            may_raise = usage.calls_back or jax.debug_nans.value or jax.debug_infs.value
            if refs and (may_raise or (usage.checks and not usage.repeatable)):
                result, values, better = launch("on copies")
                if better is None:
                    with jax.core.eval_context(), without_mesh():
                        _store(refs, values)
                return result, better
            if refs and usage.checks:
                launch("rehearsal")
            return launch("in place")[::2]
