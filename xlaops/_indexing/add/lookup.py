"""Reading slots differentiably. The gradient is a scatter-add, so it follows the rules for sums."""

import jax
import jax.numpy as jnp
from jax import lax

from xlaops._core.derivatives import Differentiable, Point
from xlaops._core.meshes import is_sharded
from xlaops._indexing import reads, slots, writes
from xlaops._indexing.add.widening import sum_widened


def _backward(_: None, point: Point, grad: jax.Array) -> tuple[jax.Array]:
    (table,) = point.inputs
    total = sum_widened(jnp.zeros_like(table), point.fixed, grad)
    if is_sharded(table):  # A test that always holds, so that XLA splits the gradient as it splits the table.
        total = jnp.where((table == 0) | (table != 0), total, 0)
    return (total,)


def _backward_without_sum(_: None, point: Point, grad: jax.Array) -> tuple[jax.Array]:
    """Each slot reads the gradient of its one reader."""
    (table,), (index, grad) = point.inputs, slots.flatten(point.fixed, grad)
    numbers = slots.positions_of(index)
    nobody = lax.full_like(numbers, -1, shape=slots.sizes_of(table, index))
    return (reads.take(grad, writes.put("max", nobody, index, numbers, unique=True)[..., None], unique=True),)


def _value(_: None, index: jax.Array, table: jax.Array) -> jax.Array:
    return reads.take(table, index)


_lookup, _lookup_once = Differentiable(_value, _backward), Differentiable(_value, _backward_without_sum)
_plain_lookup = Differentiable(lambda _, index, table: reads.take_term(table, index), _backward)

# While `sparse.value_and_grad` traces, a lookup or a bag reads its rows by one gather in a call of this name.
# Otherwise the read would lie in a custom derivative or a loop, and the table's gradient would be dense.
MARKING_READS, ROW_READ = jax.make_user_context(False), "xlaops_row_read"


@jax.jit
def xlaops_row_read(table: jax.Array, index: jax.Array) -> jax.Array:
    """A lookup whose custom derivative `sparse.value_and_grad` may replace."""
    return _plain_lookup(None, index, table)


def lookup(table: jax.Array, index: jax.Array, *, unique: bool = False) -> jax.Array:
    """Reads slots; a bad index reads 0. `unique` promises that no slot is read twice."""
    if MARKING_READS.value:
        return xlaops_row_read(table, index)
    return (_lookup_once if unique and not is_sharded(table, index) else _lookup)(None, index, table)
