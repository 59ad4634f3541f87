"""Computing a message for each edge and reducing them, as one sweep."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import jaxpr_as_fun

from xlaops._choice.choice import noted
from xlaops._core.arrays import kind_of, widen
from xlaops._core.errors import InvalidArgumentError
from xlaops._core.limits import is_empty, show
from xlaops._core.meshes import is_on_mesh, on_any_shard, vary_together, whole_beside
from xlaops._graph import graphs
from xlaops._graph.messages import Work
from xlaops._graph.route import Route
from xlaops._graph.sweep import sweep
from xlaops._graph.whole_messages import with_stand_ins, with_zeros
from xlaops._indexing.meanings import REDUCTIONS
from xlaops._jaxpr.effects import split_effects
from xlaops._jaxpr.on_mesh import traced_on
from xlaops._jaxpr.tracing import without_constants


def _traced(
    message: Callable[..., Any], places: Sequence[str], avals: Sequence[Any]
) -> tuple[Work, Any, Any]:
    """Returns the work of a message, the arrays that it closes over, and the tree of its results."""
    program, shared, results = without_constants(message, avals)
    count = avals[0].shape[0]
    for path, result in jax.tree.leaves_with_path(results):
        if result.shape[:1] != (count,):
            raise InvalidArgumentError(
                f"message must return a row for each edge that it gets, but for {count} edges its "
                f"result{jax.tree_util.keystr(path)} has shape {show(result.shape)}."
            )
    reads = (*places, *["shared"] * len(shared))
    return Work(program, reads, ("edges",) * len(program.out_avals)), shared, results


def _outside_sweep(program: Any, work: Work, route: Route, inputs: Sequence[Any]) -> list[jax.Array]:
    """Runs a program on all the edges as ordinary JAX code. A sweep's derivative would repeat effects."""
    any_real = on_any_shard((route.receivers >= 0).any())

    def read(place: str, x: Any) -> Any:
        if place != "shared":
            return (with_zeros if isinstance(work.stages, str) else with_stand_ins)(route, place, x)
        # With no real edge to stand in for padding, the derivatives may be NaN, and are cut off.
        has_derivative = not isinstance(x, jax.Ref) and jax.dtypes.issubdtype(x.dtype, jnp.inexact)
        return jnp.where(any_real, x, lax.stop_gradient(x)) if has_derivative else x

    return jaxpr_as_fun(program)(*map(read, work.reads, inputs))


def _stored(work: Work, route: Route, inputs: Sequence[Any]) -> list[jax.Array]:
    """Returns the messages on a mesh. What they share joins their rows, so `vmap` can split its gradient."""
    rows = [with_zeros(route, place, x) for place, x in zip(work.reads, inputs, strict=True)]
    program, own = work.program, (x for x, place in zip(rows, work.reads, strict=True) if place != "shared")
    if (placed := next(filter(is_on_mesh, (*own, route.senders)), None)) is not None:
        rows = [x if is_on_mesh(x) else whole_beside(placed, x) for x in rows]
        program = traced_on(jax.typeof(placed).sharding.mesh, program, list(map(jax.typeof, rows)))
    reads = tuple(place if place == "shared" else "edges" for place in work.reads)
    whole = jax.tree.map(lambda x: whole_beside(x, x), route)  # A whole mask suits any split of the rows.
    return sweep(Work(program, reads, work.sums), whole, rows)


def _summed(work: Work, how: str, route: Route, inputs: Sequence[Any], reduce: Any) -> list[jax.Array]:
    """A minimum or maximum stores its messages: computed again, they might round otherwise and not tie."""
    kinds = work.program.out_avals
    summed = [REDUCTIONS[how].operator == "add" and kind_of(x.dtype) == "float" for x in kinds]

    def widened(*rows: jax.Array) -> list[jax.Array]:
        results = jaxpr_as_fun(work.program)(*rows)
        return [widen(x) if wide else x for x, wide in zip(results, summed, strict=True)]

    sums = tuple("receivers" if wide else "edges" for wide in summed)
    found = sweep(Work(jax.make_jaxpr(widened)(*work.program.in_avals), work.reads, sums), route, inputs)
    return [
        REDUCTIONS[how].finished(x, graphs.degrees(route)).astype(kind.dtype) if wide else reduce(x)
        for x, kind, wide in zip(found, kinds, summed, strict=True)
    ]


def _reduced(work: Work, how: str, route: Route, inputs: Sequence[Any], reduce: Any) -> list[jax.Array]:
    """The effects happen once, apart from the sweep, which may compute a message again for a derivative."""
    if work.program.effects:
        count, split = len(route.senders), split_effects(work.program, inputs)
        if split is None:
            why = "the message gets all the edges, since it has an effect that cannot be repeated"
            results = _outside_sweep(work.program, work, route, inputs)
            return [reduce(noted("messages", f"{count:,} edges", "plain", why, x)) for x in results]
        answers = [] if split.once is None else _outside_sweep(split.once, work, route, inputs)
        reads = (*work.reads, *["shared"] * len(answers))
        work, inputs = Work(split.pure, reads, work.sums), [*split.values, *answers]
    if is_on_mesh(*inputs):
        return list(map(reduce, _stored(work, route, inputs)))
    return _summed(work, how, route, inputs, reduce)


def propagate(
    message: Callable[..., Any],
    how: str,
    route: Route,
    places: Sequence[str],
    arrays: Sequence[Any],
    reduce: Callable[..., Any],
) -> Any:
    """Reduces each leaf of `message(*rows)`. `reduce(rows)` does so for a row for each edge."""
    count, read = len(route.senders), functools.partial(with_zeros, route)
    if is_on_mesh(route.senders, *arrays):  # Our kernels know how to split the rows that they read.
        arrays = vary_together(route.senders, *map(read, places, arrays))[1:]
        places, avals = ["edges"] * len(places), list(map(jax.typeof, arrays))
    else:
        avals = [jax.ShapeDtypeStruct((count, *x.shape[1:]), x.dtype) for x in arrays]
    work, shared, results = _traced(message, places, avals)
    inputs = [*arrays, *(x if isinstance(x, jax.Ref) else jnp.asarray(x) for x in shared)]
    if is_empty((count, route.num_senders, route.num_receivers)):
        found = [reduce(jnp.zeros(x.shape, x.dtype)) for x in work.program.out_avals]
    else:
        found = _reduced(work, how, route, inputs, reduce)
    return jax.tree.unflatten(jax.tree.structure(results), found)
