"""The proof that a program treats each row by itself.

The program is traced at its real shapes, so that `len(x)` keeps its value. The rows of some inputs are
followed through it by the list in `tracks`. What they do not reach is *plain*, and can be computed whole.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from jax.extend.core import JaxprEqn, Literal, Var

from xlaops._compat.versions import open_jaxpr
from xlaops._jaxpr.by_rows.loops import without_loop
from xlaops._jaxpr.by_rows.random_rows import can_draw_rows
from xlaops._jaxpr.by_rows.tracks import Track, is_listed, tracks_of
from xlaops._jaxpr.calls import body_of
from xlaops._jaxpr.uniform import number_of, uniform_numbers


class MixesRowsError(Exception):
    """Says which step is not known to keep rows apart."""


class Along(NamedTuple):
    """A dimension of a value that runs along the rows of one table."""

    table: int
    dim: int


class Task(NamedTuple):
    """An equation to run: whole, or on some of a table's rows, which lie in `track`."""

    eqn: JaxprEqn
    table: int | None = None
    track: Track | None = None

    def _forms(self, atoms: Sequence[Any], side: int) -> list[tuple[Any, Along | None]]:
        if self.table is None or self.track is None:
            return [(atom, None) for atom in atoms]
        dims = self.track[side]
        return [(x, None if d is None else Along(self.table, d)) for x, d in zip(atoms, dims, strict=True)]

    @property
    def operands(self) -> list[tuple[Any, Along | None]]:
        """What it reads, each by rows or whole."""
        return self._forms(self.eqn.invars, 0)

    @property
    def results(self) -> list[tuple[Any, Along | None]]:
        """What it writes, each by rows or whole."""
        return self._forms(self.eqn.outvars, 1)

    @property
    def is_total(self) -> bool:
        """Whether it combines all the rows."""
        return self.track is not None and self.track.results[0] is None


class RowFlow:
    """Where the rows of some inputs go in a program.

    Args:
        program: A closed jaxpr.
        tables: For each input that has rows, along its first dimension, a number for the table that they are
            of. No table may be empty.

    Attributes:
        eqns: The equations, with calls and scans replaced by their bodies.
        consts: The values of the constants that they read.
        counts: The number of rows of each table.
        along: Where the rows lie in each value that they reach.
    """

    def __init__(self, program: Any, tables: Mapping[int, int]) -> None:
        self.inputs: list[Any] = list(open_jaxpr(program).invars)
        self.eqns: list[JaxprEqn] = []
        self.consts: dict[Var, Any] = {}
        self.counts: dict[int, int] = {table: self.inputs[i].aval.shape[0] for i, table in tables.items()}
        self.along: dict[Var, Along] = {self.inputs[i]: Along(table, 0) for i, table in tables.items()}
        self._mixed: dict[Var, str] = {}
        self._steps: list[Task | str] = []  # For each equation, how it runs, or why it cannot.
        self.outputs = self._follow(program, self.inputs)

    def place_of(self, atom: Any) -> Along | None:
        """Returns where the rows lie in a value, if they reach it."""
        return None if isinstance(atom, Literal) else self.along.get(atom)

    def follow_also(self, places: Mapping[Var, Along]) -> None:
        """Counts some plain values as rows too, such as a broadcast that stands for a table."""
        eqns, self.eqns, self._steps = self.eqns, [], []
        for eqn in eqns:
            place = places.get(eqn.outvars[0]) if eqn.outvars else None
            self._add(eqn, self._by_rows(eqn, eqn.outvars[0], place) if place else self._step(eqn))

    def _follow(self, program: Any, operands: Sequence[Any]) -> list[Any]:
        jaxpr = open_jaxpr(program)
        names = dict(zip(jaxpr.invars, operands, strict=True))
        for var, value in zip(jaxpr.constvars, getattr(program, "consts", ()), strict=True):
            self.consts[names.setdefault(var, Var(var.aval))] = value

        def renamed(atoms: Sequence[Any]) -> list[Any]:
            return [atom if isinstance(atom, Literal) else names[atom] for atom in atoms]

        for eqn in jaxpr.eqns:
            inputs = renamed(eqn.invars)
            # A plain `jit` is opened too, so that `jnp.zeros_like(table)` need not be computed whole.
            opens = eqn.primitive.name == "jit" or any(map(self.place_of, inputs))
            if opens and (body := body_of(eqn) or without_loop(eqn)) is not None:
                results = self._follow(body, inputs)
            else:
                results = [Var(var.aval) for var in eqn.outvars]
                new = eqn.replace(invars=inputs, outvars=results)
                self._add(new, self._step(new))
            names.update(zip(eqn.outvars, results, strict=True))
        return renamed(jaxpr.outvars)

    def _add(self, eqn: JaxprEqn, step: Task | str) -> None:
        self.eqns.append(eqn)
        self._steps.append(step)
        if isinstance(step, str):
            self._mixed.update(dict.fromkeys(eqn.outvars, step))
        else:
            self.along.update((var, place) for var, place in step.results if place)

    def _step(self, eqn: JaxprEqn) -> Task | str:
        name, variables = eqn.primitive.name, [x for x in eqn.invars if isinstance(x, Var)]
        if earlier := next((self._mixed[x] for x in variables if x in self._mixed), None):
            return earlier
        places = {i: place for i, atom in enumerate(eqn.invars) if (place := self.place_of(atom))}
        if not places:
            return Task(eqn)
        if not is_listed(eqn):
            return f"its {name} is not known to keep rows apart"
        table = next(iter(places.values())).table
        for track in tracks_of(eqn, self.counts[table]):
            task = Task(eqn, table, track)
            if all(task.operands[i][1] == place for i, place in places.items()) and self._adds_to_nothing(
                task
            ):
                return task
        return f"its {name} works across rows"

    def _adds_to_nothing(self, task: Task) -> bool:
        """The operand of a scatter into a total would count once for each group of rows."""
        if not (task.is_total and task.eqn.primitive.name == "scatter-add"):
            return True
        return number_of(task.eqn.invars[0], uniform_numbers(self.eqns, {})) == 0

    def _by_rows(self, eqn: JaxprEqn, var: Var, place: Along) -> Task:
        """Returns a way to compute only some rows of a plain value, or else the whole of it."""
        if place.dim == 0 and can_draw_rows(eqn):
            return Task(eqn, place.table, Track((None,), (0,)))
        tasks = (Task(eqn, place.table, track) for track in tracks_of(eqn, self.counts[place.table]))
        return next((task for task in tasks if (var, place) in task.results), Task(eqn))

    def tasks(self, wanted: Sequence[Along | None], *, effects: bool = True) -> list[Task]:
        """Returns the work that gives each output, by rows or whole, and has the program's `effects`.

        Raises:
            MixesRowsError: If some rows would not give the same as all.
        """
        needed: dict[Var, dict[Along | None, None]] = {}

        def need(atom: Any, place: Along | None) -> None:
            if isinstance(atom, Literal):
                return
            if atom in self._mixed:
                raise MixesRowsError(self._mixed[atom])
            if self.along.get(atom, place) != place:
                raise MixesRowsError("it puts rows into a result that is not of those rows")
            needed.setdefault(atom, {})[place] = None

        for atom, place in zip(self.outputs, wanted, strict=True):
            need(atom, place)
        tasks: list[Task] = []
        for eqn, step in zip(reversed(self.eqns), reversed(self._steps), strict=True):
            forms = [(var, place) for var in eqn.outvars for place in needed.get(var, ())]
            if not forms and not (effects and eqn.effects):
                continue
            if isinstance(step, str):
                raise MixesRowsError(step)
            ways = [self._by_rows(eqn, var, at) if at and not step.track else step for var, at in forms]
            for task in {way[1:]: way for way in ways or [step]}.values():
                tasks.append(task)
                for atom, place in task.operands:
                    need(atom, place)
        return tasks[::-1]
