"""The proof that an optimiser's update can run on the touched rows, and which state belongs to which table.

An untouched row has a gradient of zero, and so has every later form of its update. A total over a table's
rows, such as a global norm, is right if it is made of these alone.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from jax.extend.core import JaxprEqn, Var

from xlaops._core.errors import InvalidArgumentError
from xlaops._jaxpr.by_rows.flow import Along, MixesRowsError, RowFlow, Task
from xlaops._jaxpr.by_rows.tracks import NEUTRAL
from xlaops._jaxpr.uniform import number_of, uniform_numbers

# The steps by which a gradient becomes an update. Of a quotient, only the numerator does.
_UPDATING = {
    *("add", "add_any", "sub", "neg", "mul", "div", "sign", "min", "max", "clamp", "select_n"),
    *("convert_element_type", "conj", "real", "imag", "complex", "copy", "pvary", "reshape", "lt", "gt"),
}
_OTHER_OPTIMISER = "Give tables another optimiser, such as Adagrad or Adam, with optax.multi_transform"
_SUM_BATCHES = "To gather several batches, add their IndexedSlices and take one step with the sum"


class Proof(NamedTuple):
    """A proved update.

    Attributes:
        flow: Its program, from the leaves `(*gradients, *params, *state)` to `(*changes, *state)`.
        tasks: What runs it.
        places: For each result, the table whose touched rows it holds, or None if it is whole.
    """

    flow: RowFlow
    tasks: list[Task]
    places: list[Along | None]


def _refuse(why: str, cure: str) -> InvalidArgumentError:
    return InvalidArgumentError(f"The transformation cannot work by rows: {why}. {cure}.")


def _variables(atoms: Iterable[Any]) -> list[Var]:
    return [atom for atom in atoms if isinstance(atom, Var)]


def _reached(eqns: Iterable[JaxprEqn], sources: Iterable[Any]) -> set[Var]:
    """Returns the sources, and what the equations compute from them."""
    found = set(sources)
    for eqn in eqns:
        if not found.isdisjoint(_variables(eqn.invars)):
            found.update(eqn.outvars)
    return found


def _is_first_power(eqn: JaxprEqn) -> bool:
    return eqn.primitive.name == "integer_pow" and eqn.params["y"] == 1


def _updates(
    flow: RowFlow, gradients: Sequence[Var], params: Sequence[Var], changes: Sequence[Any]
) -> set[Var]:
    """Returns the values on the way from a table's gradient to its change."""
    steps = [
        eqn.replace(invars=eqn.invars[:1]) if eqn.primitive.name == "div" else eqn
        for eqn in flow.eqns
        if (eqn.primitive.name in _UPDATING or _is_first_power(eqn)) and flow.place_of(eqn.outvars[0])
    ]
    as_they_are = _reached((x for x in steps if len(x.invars) == 1 and x.primitive.name != "div"), params)
    leading = set(_variables(changes))
    for eqn in reversed(steps):
        # In `new_params - params`, the first is a table and no update.
        of_tables = eqn.primitive.name in ("add", "sub") and as_they_are.intersection(_variables(eqn.invars))
        if eqn.outvars[0] in leading and not of_tables:
            leading.update(_variables(eqn.invars))
    return {var for var in leading & _reached(steps, gradients) if var.aval.dtype != bool}


def _is_neutral(task: Task, numbers: Mapping[Var, Any], magnitudes: Collection[Var]) -> bool:
    """Tells whether the untouched rows, which hold `numbers`, add nothing to a total."""
    name = task.eqn.primitive.name
    terms = [x for x, place in task.operands[2 * (name == "scatter-add") :] if place]
    signless = name != "reduce_max" or terms[0] in magnitudes
    return signless and any(number_of(x, numbers) == NEUTRAL[name] for x in terms)


def _needing_the_table(tasks: Sequence[Task], gradients: Sequence[Var], updates: set[Var]) -> Task | None:
    """Finds a total to which untouched rows would add. An update counts as zero there only in its norm."""
    eqns, norms = [task.eqn for task in tasks if not task.is_total], set(updates)
    of_gradients, of_updates = (uniform_numbers(eqns, dict.fromkeys(x, 0)) for x in (gradients, updates))
    norms.update(of_gradients)
    for eqn in eqns:
        if (arrays := [x for x in eqn.invars if x.aval.shape]) and norms.issuperset(_variables(arrays)):
            norms.update(eqn.outvars)
    magnitudes = {eqn.outvars[0] for eqn in eqns if eqn.primitive.name in ("abs", "square")}
    for task in filter(lambda task: task.is_total, tasks):
        is_norm = norms.issuperset(_variables(task.eqn.invars)) and _is_neutral(task, of_updates, magnitudes)
        if not (is_norm or _is_neutral(task, of_gradients, magnitudes)):
            return task
    return None


def _frozen_gradients(flow: RowFlow, tasks: Sequence[Task], tables: Collection[int]) -> dict[Var, Along]:
    """Finds the zeros that replace a table's gradient. What follows from them would be computed whole."""
    by_rows = [task.eqn for task in tasks if task.track and not task.is_total]
    frozen = {i for i in tables if not _reached(by_rows, [flow.inputs[i]]) & {*_variables([flow.outputs[i]])}}
    numbers = uniform_numbers(by_rows, {})
    return {
        var: Along(task.table, 0)
        for task in tasks
        if task.table in frozen and task.eqn.primitive.name == "broadcast_in_dim"
        for var, place in task.results
        if place == (task.table, 0) and numbers.get(var) == 0
    }


def _cyclic(flow: RowFlow, old: Sequence[Var], new: Sequence[Any]) -> set[Var]:
    """Returns what is switched by a count that wraps round, such as `step % 4`. A schedule only scales."""

    def counts(atoms: Iterable[Any]) -> bool:
        return all(getattr(atom.aval.dtype, "kind", "") in ("b", "i") for atom in atoms)

    switching = [eqn for eqn in flow.eqns if counts(eqn.invars[:1]) or any(x.aval.shape for x in eqn.outvars)]
    remainders = [x.outvars[0] for x in flow.eqns if x.primitive.name == "rem" and counts(x.invars)]
    now = _reached(switching, (var for var in remainders if not var.aval.shape))
    carried = (x for x, y in zip(old, new, strict=True) if isinstance(y, Var) and y in now and counts([x]))
    return _reached(switching, [*now, *carried])


def _rows_of(flow: RowFlow, atom: Any) -> Along | None:
    """Returns where the rows lie in a leaf of the state, if it has one for each of a table's."""
    place = flow.place_of(atom)
    return place if place and (place.dim, atom.aval.shape[0]) == (0, flow.counts[place.table]) else None


def _planned(flow: RowFlow, count: int, tables: Collection[int]) -> Proof:
    places = [Along(i, 0) if i in tables else None for i in range(count)]
    places += [_rows_of(flow, x) for x in flow.outputs[count:]]
    try:
        return Proof(flow, flow.tasks(places), places)
    except MixesRowsError as error:
        raise _refuse(str(error), _OTHER_OPTIMISER) from None


def prove(program: Any, tables: Collection[int], names: Sequence[str], state_names: Sequence[str]) -> Proof:
    """Takes an update of the leaves `names`, of which those numbered in `tables` have sparse gradients.

    Raises:
        InvalidArgumentError: If the touched rows would not change as in a dense step.
    """
    count = len(names)
    flow = RowFlow(program, {first + i: i for i in tables for first in (0, count)})
    gradients, params = ([flow.inputs[first + i] for i in tables] for first in (0, count))
    update = _planned(flow, count, tables)
    if frozen := _frozen_gradients(flow, update.tasks, tables):
        flow.follow_also(frozen)
        update, gradients = _planned(flow, count, tables), [*gradients, *frozen]
    updates = _updates(flow, gradients, params, flow.outputs[:count])
    if (total := _needing_the_table(update.tasks, gradients, updates)) and total.table is not None:
        name, table = total.eqn.primitive.name, names[total.table]
        why = f"its {name} needs the rows of {table} that a step does not touch"
        raise _refuse(f"{why}, as a norm of the parameters or of the state does", _OTHER_OPTIMISER)
    old, new = flow.inputs[2 * count :], flow.outputs[count:]
    cyclic, learning = _cyclic(flow, old, new), _reached(flow.eqns, gradients)
    for name, x, place in zip(state_names, new, update.places[count:], strict=True):
        if place and x in cyclic:
            raise _refuse(f"{name} is kept for a later step, which may touch other rows", _SUM_BATCHES)
        if place and x not in learning:
            raise _refuse(f"{name} follows the whole table, and not its gradient", _OTHER_OPTIMISER)
    return update
