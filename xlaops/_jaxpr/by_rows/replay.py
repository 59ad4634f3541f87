"""Running the tasks of a `RowFlow` on some of the rows."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Literal

from xlaops._core.meshes import vary_together, varying_over
from xlaops._jaxpr.by_rows.flow import Along, RowFlow, Task
from xlaops._jaxpr.by_rows.random_rows import draw_rows
from xlaops._jaxpr.by_rows.tracks import NEUTRAL, SUMS, for_fewer_rows, for_padding
from xlaops._jaxpr.calls import apply, where_written

_DROP, _PROMISE = lax.GatherScatterMode.FILL_OR_DROP, lax.GatherScatterMode.PROMISE_IN_BOUNDS


class Selection(NamedTuple):
    """Some rows of a table.

    Attributes:
        numbers: The number of each.
        real: Which of them count. The others are padding, may hold anything, and reach no total.
        read: Takes them from an array with a row for each of the table's.
        is_all: Whether they are the whole table, in order. They then stay split over devices as they are.
    """

    numbers: jax.Array
    real: jax.Array
    read: Callable[[jax.Array], jax.Array]
    is_all: bool = False


def without_padding(real: jax.Array, x: jax.Array, dim: int = 0, neutral: int = 0) -> jax.Array:
    """Fills the rows that are not real. It selects, as they may hold NaN, which a product would keep."""
    real = jnp.repeat(real, x.shape[dim] // len(real)) if len(real) != x.shape[dim] else real
    real = lax.expand_dims(real, [other for other in range(x.ndim) if other != dim])
    return jnp.where(real, x, jnp.asarray(neutral, x.dtype))


def drops(task: Task) -> bool:
    """Tells whether a task is a scatter into a total that skips a row whose index is -1."""
    if not (task.is_total and task.eqn.primitive.name == "scatter-add"):
        return False
    ids: Any = task.eqn.invars[1].aval
    return ids.dtype.kind == "i" and ids.shape[-1] > 0 and task.eqn.params["mode"] in (_DROP, _PROMISE)


class Replay:
    """The values of one run, each whole or for the selected rows.

    Args:
        flow: The program.
        inputs: Its inputs by position. Those that the rows reach hold only the selected ones.
        selections: The rows of each table.
        zeroed: Results, by rows, whose padding becomes zero for all their readers. If only a sum masked such
            a value, XLA would store it twice.

    Attributes:
        starts: For the result of a scatter that `drops`, what it adds into in place of zeros.
    """

    def __init__(
        self,
        flow: RowFlow,
        inputs: Mapping[int, Any],
        selections: Mapping[int, Selection],
        zeroed: Collection[tuple[Any, Along]] = (),
    ) -> None:
        self._flow, self._selections, self._zeroed = flow, selections, zeroed
        self.starts: Mapping[Any, jax.Array] = {}
        self.values: dict[tuple[Any, Along | None], Any] = {(var, None): x for var, x in flow.consts.items()}
        self.values |= {(flow.inputs[i], flow.place_of(flow.inputs[i])): x for i, x in inputs.items()}

    def _selected(self, whole: jax.Array, place: Along) -> jax.Array:
        count, read = self._flow.counts[place.table], self._selections[place.table].read
        x = jnp.moveaxis(whole, place.dim, 0)
        if (run := len(x) // count) == 1:
            return jnp.moveaxis(read(x), 0, place.dim)
        rows = read(x.reshape(count, run, *x.shape[1:]))
        return jnp.moveaxis(rows.reshape(len(rows) * run, *x.shape[1:]), 0, place.dim)

    def value(self, atom: Any, place: Along | None) -> Any:
        """Returns a value that the tasks have given, by rows or whole."""
        if isinstance(atom, Literal):
            return self._selected(atom.val, place) if place else atom.val
        if place and (atom, place) not in self.values:
            self.values[atom, place] = self._selected(self.values[atom, None], place)
        return self.values[atom, place]

    def _without_padding(self, x: jax.Array, place: Along, neutral: int) -> jax.Array:
        return without_padding(self._selections[place.table].real, x, place.dim, neutral)

    def _is_zeroed(self, atom: Any, place: Along | None) -> bool:
        return not isinstance(atom, Literal) and (atom, place) in self._zeroed

    def _on_rows(self, task: Task, operands: Sequence[Any]) -> list[Any]:
        assert task.table is not None and task.track is not None
        name, count, rows = (
            task.eqn.primitive.name,
            self._flow.counts[task.table],
            self._selections[task.table],
        )
        if name == "random_bits" and not rows.is_all:
            return [draw_rows(task.eqn, operands[0], rows.numbers, count)]
        eqn = task.eqn
        if drops(task):
            table, ids, updates = operands
            ids = self._without_padding(ids, task.operands[1][1], -1)  # type: ignore[arg-type]
            operands = [self.starts.get(task.eqn.outvars[0], table), ids, updates]
            eqn = eqn.replace(params=eqn.params | {"mode": _DROP})
        elif task.is_total:
            places = (None if self._is_zeroed(*form) and name in SUMS else form[1] for form in task.operands)
            operands = [
                self._without_padding(x, place, NEUTRAL[name]) if place else x
                for x, place in zip(operands, places, strict=True)
            ]
        # In `shard_map`, the selection may vary between devices where the table does not.
        if name == "pvary":
            return [varying_over(task.eqn.params["axes"], operands[0])]
        if jax.sharding.get_abstract_mesh().manual_axes:
            operands = vary_together(*operands)
        eqn = eqn if rows.is_all else for_fewer_rows(eqn, task.track, count, len(rows.real))
        return apply(for_padding(eqn, task.track), *operands)

    def run(self, tasks: Iterable[Task]) -> None:
        """Adds the results of the tasks to the values."""
        for task in tasks:
            operands = [self.value(*form) for form in task.operands]
            with where_written(task.eqn):
                results = self._on_rows(task, operands) if task.track else apply(task.eqn, *operands)
            for (var, place), x in zip(task.results, results, strict=True):
                zeroed = self._is_zeroed(var, place)
                self.values[var, place] = self._without_padding(x, place, 0) if place and zeroed else x
