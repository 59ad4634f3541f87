"""Scatter multiplication and division, with gradients that allow zeros and duplicates.

A product's value is multiplied up in its dtype, as in TensorFlow. Quotients and gradients need products of
other sets of factors, which may leave the range although the result does not, so those are `Scaled`.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import zero_from_primal

from xlaops._core.arrays import kind_of
from xlaops._core.derivatives import Differentiable, Point
from xlaops._core.limits import Size, is_empty
from xlaops._core.meshes import is_sharded
from xlaops._indexing import reads, slots, writes
from xlaops._indexing.add import ordered
from xlaops._indexing.add.lookup import lookup
from xlaops._indexing.product.scaled import Scaled, is_normal, log2_near_1, times_power_of_two
from xlaops._indexing.runs import Runs


class _Census(NamedTuple):
    """The factors of each slot: the product of the normal ones, and how many are 0 or infinite.

    NaN counts as both, as their product would be.
    """

    product: Scaled
    zeros: jax.Array
    infinities: jax.Array

    @classmethod
    def of_one(cls, x: jax.Array) -> "_Census":
        normal, large = is_normal(x), jnp.isinf(x)
        sign = jnp.copysign(jnp.ones_like(x), x) if kind_of(x.dtype) == "float" else 1
        zeros, infinities = ~normal & ~large, ~jnp.isfinite(x)
        return cls(Scaled.of(jnp.where(normal, x, sign)), zeros.astype(np.int32), infinities.astype(np.int32))

    def without(self, one: "_Census") -> "_Census":
        return _Census(
            self.product.over(one.product), self.zeros - one.zeros, self.infinities - one.infinities
        )

    def total(self) -> Scaled:
        mantissa, exponent = self.product
        zero_unless = lambda count: (count == 0).astype(mantissa.dtype)  # noqa: E731
        return Scaled(mantissa * zero_unless(self.zeros) / zero_unless(self.infinities), exponent)


def _product(unique: bool, index: jax.Array, table: jax.Array, factors: jax.Array) -> jax.Array:
    return ordered.combine("mul", table, index, factors, unique=unique)


def _census(unique: bool, index: jax.Array, like: jax.Array, factors: jax.Array) -> _Census:
    """Sums exponents, and the logarithms of the mantissas, whose own product could drift out of range."""

    def add(values: jax.Array) -> jax.Array:
        return ordered.combine("add", jnp.zeros_like(like, values.dtype), index, values, unique=unique)

    (mantissas, exponents), zeros, infinities = _Census.of_one(factors)
    sizes = jnp.abs(mantissas)
    rounded_up = sizes > np.sqrt(2).item()  # Logarithms around 0 keep their sum small, and so exact.
    logarithm = add(log2_near_1(jnp.where(rounded_up, sizes / 2, sizes)))
    whole = jnp.round(logarithm)
    sign = _product(unique, index, jnp.ones_like(like), jnp.sign(mantissas))
    mantissa = jnp.sign(sign) * jnp.exp2(logarithm - whole).astype(like.dtype)
    exponent = add(exponents + rounded_up.astype(np.int32)) + whole.astype(np.int32)
    return _Census(Scaled(mantissa, exponent), add(zeros), add(infinities))


def _from_totals(
    usual: Callable[[Scaled], Any],
    careful: Callable[[_Census], Any],
    unique: bool,
    index: jax.Array,
    like: jax.Array,
    factors: jax.Array,
) -> Any:
    """Returns `usual` of each slot's product, or `careful` of its census if any product is not normal."""
    direct = _product(unique, index, jnp.ones_like(like), factors)
    normal = is_normal(direct)

    def by_census() -> Any:
        census = _census(unique, index, like, factors)
        best = (jnp.where(normal, *pair) for pair in zip(Scaled.of(direct), census.product, strict=True))
        return careful(census._replace(product=Scaled(*best)))

    if is_sharded(like, factors):  # The devices would have to agree on a branch.
        return by_census()
    return lax.cond(normal.all(), lambda: usual(Scaled.of(direct)), by_census)


def _read(tables: Any, index: jax.Array) -> Any:
    return jax.tree.map(lambda table: reads.take(table, index, None), tables)


def _where_written(table: jax.Array, index: jax.Array, values: jax.Array, otherwise: int) -> jax.Array:
    return jnp.where(slots.like(slots.in_range(index, table.shape), values), values, otherwise)


def _product_of_others(sizes: Sequence[Size], index: jax.Array, values: jax.Array) -> jax.Array:
    """Returns, for each value, the product of the other values that go to its slot.

    It multiplies a prefix by a suffix and never divides, so zeros and infinities are exact to any order.
    """
    if is_empty(values.shape):
        return values
    flat_index, flat = slots.flatten(index, values)
    runs = Runs.of(flat_index, sizes)
    in_order = runs.sort(flat)
    before, after = (
        runs.neighbour("mul", runs.scan("mul", in_order, back), 1, back) for back in (False, True)
    )
    return runs.unsort(before * after).reshape(values.shape)


def _slopes_by_scans(unique: bool, index: jax.Array, table: jax.Array, factors: jax.Array) -> Any:
    """`_slopes` with no division, so that its own derivatives are exact at zeros and infinities."""
    cofactors = reads.take(table, index, unique=True) if unique else lookup(table, index)
    if not unique:
        cofactors *= _product_of_others(table.shape, index, factors)
    total = multiply(jnp.ones_like(table), index, factors, unique=unique)
    return total, _where_written(table, index, cofactors, 0)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _slopes(unique: bool, index: jax.Array, table: jax.Array, factors: jax.Array) -> Any:
    """Returns the derivatives of a product in the table and in each factor."""
    own = Scaled.of(reads.take(table, index, None))

    def usual(total: Scaled) -> Any:
        return total.value(), own.times(_read(total, index).over(Scaled.of(factors))).value()

    def careful(census: _Census) -> Any:
        others = _read(census, index).without(_Census.of_one(_where_written(table, index, factors, 1)))
        return census.total().value(), own.times(others.total()).value()

    total, cofactors = _from_totals(usual, careful, unique, index, table, factors)
    return total, _where_written(table, index, cofactors, 0)


@_slopes.defjvp
def _(unique: bool, primals: Any, tangents: Any) -> Any:
    exact = functools.partial(_slopes_by_scans, unique, primals[0])
    return _slopes(unique, *primals), jax.jvp(exact, primals[1:], tangents[1:])[1]


def _product_backward(unique: bool, point: Point, grad: jax.Array) -> tuple[jax.Array, jax.Array]:
    total, cofactors = _slopes(unique, point.fixed, *point.inputs)
    return grad * total, ordered.take_linear(grad, point.fixed) * cofactors


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _divisor(unique: bool, index: jax.Array, like: jax.Array, divisors: jax.Array) -> Scaled:
    """Returns the product of each slot's divisors."""
    return _from_totals(lambda total: total, _Census.total, unique, index, like, divisors)


@_divisor.defjvp
def _(unique: bool, primals: Any, tangents: Any) -> Any:
    (index, like, divisors), total = primals, _divisor(unique, *primals)
    relative = tangents[2] / _where_written(like, index, divisors, 1)
    growth = ordered.combine("add", jnp.zeros_like(like), index, relative, unique=unique)
    return total, Scaled(total.mantissa * growth, zero_from_primal(total.exponent))


def _quotient(unique: bool, index: jax.Array, table: jax.Array, divisors: jax.Array) -> jax.Array:
    total = _divisor(unique, index, table, divisors)
    untouched = (total.mantissa == 1) & (total.exponent == 0)  # Complex division by 1 spoils an infinity.
    return jnp.where(untouched, table, Scaled.of(table).over(total).value())


def _quotient_backward(unique: bool, point: Point, grad: jax.Array) -> tuple[jax.Array, jax.Array]:
    index, (table, divisors) = point.fixed, point.inputs
    mantissa, exponent = _divisor(unique, index, table, divisors)
    slope = -lookup(point.output, index) / _where_written(table, index, divisors, 1)
    return times_power_of_two(grad / mantissa, -exponent), ordered.take_linear(grad, index) * slope


def _integer_quotient(table: jax.Array, index: jax.Array, divisors: jax.Array) -> jax.Array:
    """Truncating divisions compose into one by the product, and a product that overflows leaves 0."""
    unsigned = np.dtype(f"u{table.dtype.itemsize}")
    magnitudes = jnp.abs(divisors).astype(unsigned)
    total = writes.put("mul", jnp.ones(table.shape, unsigned), index, magnitudes)
    estimate = ordered.combine("mul", jnp.ones(table.shape, np.float32), index, magnitudes.astype(np.float32))
    exact = (total != 0) & (total.astype(np.float32) > 0.75 * estimate)  # A wrapped product is under half.
    quotient = lax.div(jnp.abs(table).astype(unsigned), jnp.where(exact, total, 1)).astype(table.dtype)
    return jnp.where(exact, quotient * writes.put("mul", jnp.sign(table), index, jnp.sign(divisors)), 0)


_multiply = Differentiable(_product, _product_backward)
_divide = Differentiable(_quotient, _quotient_backward)


def multiply(table: jax.Array, index: jax.Array, factors: jax.Array, *, unique: bool = False) -> jax.Array:
    """Multiplies factors into slots."""
    return _multiply(unique, index, table, factors)


def divide(table: jax.Array, index: jax.Array, divisors: jax.Array, *, unique: bool = False) -> jax.Array:
    """Divides slots. Integers truncate toward zero, and a zero integer divisor gives 0."""
    if kind_of(table.dtype) == "integer":
        return _integer_quotient(table, index, divisors)
    return _divide(unique, index, table, divisors)
