"""What lets a Variable stand in for an array: conversions and operators, all on its present value."""

import math
import operator
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from xlaops._core.arrays import strings_under_jit, to_host
from xlaops._core.errors import UnimplementedError
from xlaops._runtime.variables.context import is_tracing


def _plain(x: Any) -> Any:
    return x.value() if isinstance(x, Readable) else x


def _forward(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *others: function(self.value(), *map(_plain, others))


def _reflected(function: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    return lambda self, other: function(other, self.value())


class Readable:
    """An object with a `value()`, usable wherever that array is."""

    __array_priority__ = 200

    # A subclass defines these.
    shape: Any
    dtype: Any
    value: Any

    @property
    def ndim(self) -> int:
        """The number of dimensions."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    def numpy(self) -> np.ndarray:
        """Returns a copy of the present value on the host."""
        if self.dtype != object and is_tracing():
            raise UnimplementedError(
                "Inside a JAX transformation a Variable has no value on the host. Use value() and jax.numpy."
            )
        return np.array(to_host(self.value()))

    def __jax_array__(self) -> jax.Array:
        if self.dtype == object:
            raise strings_under_jit()
        return self.value()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError("A Variable never shares its memory, so converting it takes a copy.")
        return np.asarray(self.numpy(), dtype)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("A scalar Variable has no length.")
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.value())

    def _refuse_in_place(self, *_: Any) -> NoReturn:
        raise UnimplementedError(
            "`v += x` would rebind the name and `v[i] = x` is ambiguous, so neither writes to a Variable. "
            "Use assign, assign_add or a scatter method, or write `v = v + x` for a new array."
        )

    __setitem__ = __iadd__ = __isub__ = __imul__ = __itruediv__ = __ifloordiv__ = _refuse_in_place
    __imod__ = __ipow__ = __imatmul__ = __iand__ = __ior__ = __ixor__ = _refuse_in_place

    __hash__ = object.__hash__
    __eq__, __ne__ = _forward(operator.eq), _forward(operator.ne)
    __lt__, __le__ = _forward(operator.lt), _forward(operator.le)
    __gt__, __ge__ = _forward(operator.gt), _forward(operator.ge)
    __neg__, __pos__ = _forward(operator.neg), _forward(operator.pos)
    __abs__, __invert__ = _forward(jnp.abs), _forward(operator.invert)
    __bool__, __int__, __float__, __complex__ = map(_forward, (bool, int, float, complex))
    __getitem__ = _forward(operator.getitem)
    __add__, __radd__ = _forward(operator.add), _reflected(jnp.add)
    __sub__, __rsub__ = _forward(operator.sub), _reflected(jnp.subtract)
    __mul__, __rmul__ = _forward(operator.mul), _reflected(jnp.multiply)
    __truediv__, __rtruediv__ = _forward(operator.truediv), _reflected(jnp.true_divide)
    __floordiv__, __rfloordiv__ = _forward(operator.floordiv), _reflected(jnp.floor_divide)
    __mod__, __rmod__ = _forward(operator.mod), _reflected(jnp.mod)
    __pow__, __rpow__ = _forward(operator.pow), _reflected(jnp.power)
    __matmul__, __rmatmul__ = _forward(operator.matmul), _reflected(jnp.matmul)
    __and__, __rand__ = _forward(operator.and_), _reflected(jnp.bitwise_and)
    __or__, __ror__ = _forward(operator.or_), _reflected(jnp.bitwise_or)
    __xor__, __rxor__ = _forward(operator.xor), _reflected(jnp.bitwise_xor)
