"""Segment min and max with a fill in the empty segments.

The fill goes into the table before the scatter, which spares passes over the result. Finding the empty
segments is a second scatter: that costs little beside long rows, and short ones avoid it where they can.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero

from xlaops._choice import needs, rules
from xlaops._choice.choice import Choice
from xlaops._choice.method import Method, Need, Rule, plain
from xlaops._choice.sites import Slots
from xlaops._core.arrays import kind_of, widen
from xlaops._core.limits import Shape, Size, is_empty
from xlaops._core.meshes import vary_together
from xlaops._core.settings import is_op_determinism_enabled
from xlaops._core.unchecked import ARITHMETIC, unchecked
from xlaops._indexing import slots, writes
from xlaops._indexing.add.long_sums import in_any_lane
from xlaops._indexing.extrema.derivative import extremum
from xlaops._indexing.extrema.methods import Extremum
from xlaops._indexing.meanings import identity, limit
from xlaops._indexing.reductions import best, fill_empty
from xlaops._xla.fusion import count_true

T = TypeVar("T")


def _named(index: jax.Array, shape: Shape) -> jax.Array:
    """Tells which segments an id names, broadcast to `shape`."""
    return lax.broadcast_in_dim(writes.count(shape[:1], index) > 0, shape, (0,))


def _holding_identity(how: str, index: jax.Array, data: jax.Array, shape: Shape) -> jax.Array:
    """As `_named`, for the rows in which the identity occurs. It is quick if there are few."""
    holds = (data == identity(how, data.dtype)).any(range(index.ndim - 1, data.ndim))
    return _named(slots.drop_unless(holds, index), shape)


def _unless_identity(how: str, data: jax.Array, usual: Callable[[], T], exact: Callable[[], T]) -> T:
    """Returns `exact()`, or `usual()` if the data lack the identity."""
    if data.dtype == jnp.bfloat16:
        data = widen(data)
    if data.dtype.itemsize < 4 or kind_of(data.dtype) == "integer":
        return lax.cond(count_true(data == identity(how, data.dtype), np.int32) == 0, usual, exact)
    # A sum is XLA's quickest pass. Infinities of both signs make it NaN, which `checkify` would report.
    total = unchecked(lax.reduce_sum, ARITHMETIC)(data, range(data.ndim))
    return lax.cond(jnp.isfinite(total), usual, exact)


@jax.custom_jvp
def _depending_on_fill(result: jax.Array, index: jax.Array, fill: jax.Array) -> jax.Array:
    """Returns `result`, whose empty segments hold `fill` already."""
    return result


@functools.partial(_depending_on_fill.defjvp, symbolic_zeros=True)
def _(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    (result, index, _), (result_dot, _, fill_dot) = primals, tangents
    if isinstance(result_dot, SymbolicZero):
        result_dot = jnp.zeros_like(result)
    tangent = result_dot if isinstance(fill_dot, SymbolicZero) else fill_empty(result_dot, index, fill_dot)
    return _depending_on_fill(*primals), tangent


def _fill(how: str, data: jax.Array, given: Sequence[jax.Array]) -> jax.Array:
    return given[0] if given else jnp.asarray(limit(how, data.dtype))


def _where_identity(
    how: str, shape: Shape, index: jax.Array, data: jax.Array, *given: jax.Array
) -> jax.Array:
    """Fills what still holds the identity, such as -inf, and looks closer only if the data hold that too."""
    fixed, unwritten = lax.stop_gradient(data), identity(how, data.dtype)
    reached = functools.partial(_holding_identity, how, index, fixed, shape)
    if not given:  # Only the identity loses to the finite limit, so the scatter can start from that.
        limits = functools.partial(lax.full_like, fixed, limit(how, data.dtype), shape=shape)
        start = _unless_identity(how, fixed, limits, lambda: jnp.where(reached(), unwritten, limits()))
        return extremum(Extremum(how, table_competes=False), start, index, data)
    result = best(how, shape[0], index, data)
    kept = _unless_identity(how, fixed, lambda: lax.full_like(fixed, False, bool, shape), reached)
    return jnp.where((result == unwritten) & ~kept, given[0], result)


def _counted_if_any(
    how: str, shape: Shape, index: jax.Array, data: jax.Array, *given: jax.Array
) -> jax.Array:
    """Counts the ids of each segment only if some of the result still holds the identity."""
    result, fill = vary_together(best(how, shape[0], index, data), _fill(how, data, given))
    firsts = lax.stop_gradient(result)[(slice(None), *[0] * (result.ndim - 1))]
    may_be_empty = in_any_lane((firsts == identity(how, result.dtype)).any())
    return lax.cond(may_be_empty, lambda x: fill_empty(x, index, fill), lambda x: x, result)


def _marked_first(how: str, shape: Shape, index: jax.Array, data: jax.Array, *given: jax.Array) -> jax.Array:
    """Marks the named segments, and puts the fill into the others before the scatter."""
    fill = _fill(how, data, given)
    filled = lax.full_like(lax.stop_gradient(data), lax.stop_gradient(fill), shape=shape)
    start = jnp.where(_named(index, shape), identity(how, data.dtype), filled)
    result = extremum(Extremum(how, table_competes=False), start, index, data)
    return _depending_on_fill(result, index, fill) if given and kind_of(data.dtype) == "float" else result


def _from_no_key(how: str, shape: Shape, index: jax.Array, data: jax.Array, *given: jax.Array) -> jax.Array:
    """Compares floats as integers, and starts from one that is no float's. It takes a single scatter."""
    fill = _fill(how, data, given)
    filled = lax.full_like(lax.stop_gradient(data), lax.stop_gradient(fill), shape=shape)
    result = extremum(Extremum(how, table_competes=False, table_fills=True), filled, index, data)
    return _depending_on_fill(result, index, fill) if given else result


def _counted_after(how: str, shape: Shape, index: jax.Array, data: jax.Array, *given: jax.Array) -> jax.Array:
    """Counts the ids of each segment, and fills the result."""
    return fill_empty(best(how, shape[0], index, data), index, _fill(how, data, given))


_SHORT_ROWS_FEW_SEGMENTS = Rule(
    "rows of under {long_row} elements, and at most {segments_per_row} segments for each",
    lambda s, t: not s.width >= t.long_row and s.slots <= t.segments_per_row * s.updates,
)
_FULL_SEGMENTS = Rule(
    "{rows_per_full_segment} rows or more a segment, in half precision or of {long_row} elements or more",
    lambda s, t: s.updates >= t.rows_per_full_segment * s.slots and (s.half or s.width >= t.long_row),
)
_NO_NATIVE_ATOMIC = Rule(
    "unless it is a float32 maximum of {wide_slot} elements or more",
    lambda s, t: not (s.wide and rules.NATIVE_ATOMIC.holds(s, t) and not is_op_determinism_enabled()),
)
_FLOATS = Need("floats", lambda s, _: s.floats)
_EMPTY_SEGMENTS = Choice(
    "empty_segments",
    "Filling the empty segments of a minimum or maximum",
    lambda how, shape, index, data, *_: Slots.of(data, index, how=how)._replace(table=shape),
    Method("if_any", _counted_if_any, (needs.UNSHARDED,), cpu=_FULL_SEGMENTS),
    Method("where_identity", _where_identity, (needs.UNSHARDED,), cpu=_SHORT_ROWS_FEW_SEGMENTS),
    Method("from_no_key", _from_no_key, (_FLOATS, needs.UNSHARDED), gpu=_NO_NATIVE_ATOMIC),
    Method("marked_first", _marked_first, (needs.UNSHARDED,), everywhere=rules.ALWAYS),
    plain(_counted_after),
)


def filled_best(how: str, size: Size, index: jax.Array, data: jax.Array, *given: jax.Array) -> jax.Array:
    """Takes the "min" or "max" of each segment. An empty one gives the fill, or the dtype's finite limit."""
    shape = (size, *data.shape[index.ndim - 1 :])
    if not given and kind_of(data.dtype) != "float":
        return best(how, size, index, data)
    nothing = is_empty(data.shape) or is_empty(shape)
    return (_counted_after if nothing else _EMPTY_SEGMENTS)(how, shape, index, data, *given)
