"""What a convolution does, with no array in it."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from xlaops._core.arrays import kind_of
from xlaops._core.limits import Shape, Size, is_static, show
from xlaops._core.meshes import is_sharded
from xlaops._windows.geometry import Axis

INPUT, FILTER, OUTPUT = ROLES = range(3)  # A step computes one of these arrays from the other two.


class Plan(NamedTuple):
    """A convolution. Its filter has the shape `[*taps, ins, groups * outs]`.

    Attributes:
        batch: The number of samples.
        groups: The number of blocks of channels, each of which is convolved by itself.
        ins: The input channels of one group.
        outs: The output channels of one group.
        axes: The windows along each spatial dimension, numbered from 1.
        channels_first: Whether the input and the output have their channels right after the batch.
        precision: JAX's.
    """

    batch: Size
    groups: int
    ins: int
    outs: int
    axes: tuple[Axis, ...]
    channels_first: bool = False
    precision: Any = None

    def shape(self, role: int) -> Shape:
        """Returns the shape of the input, the filter or the output."""
        if role == FILTER:
            return (*(axis.taps for axis in self.axes), self.ins, self.groups * self.outs)
        sizes = [axis.size if role == INPUT else axis.out for axis in self.axes]
        channels = self.groups * (self.ins if role == INPUT else self.outs)
        return (self.batch, channels, *sizes) if self.channels_first else (self.batch, *sizes, channels)

    def order(self, role: int) -> tuple[int, ...]:
        """Returns where an array has its batch, its channels and each axis. A filter's outputs come first."""
        rank = len(self.axes)
        if role == FILTER:
            return rank + 1, rank, *range(rank)
        return tuple(range(rank + 2)) if self.channels_first else (0, rank + 1, *range(1, rank + 1))

    def elements(self, role: int) -> int:
        """Returns the size of the input, the filter or the output."""
        return math.prod(self.shape(role))

    @property
    def taps(self) -> int:
        """The number of cells in a window."""
        return math.prod(axis.taps for axis in self.axes)

    @property
    def positions(self) -> int:
        """The number of windows in all samples."""
        return self.batch * math.prod(axis.out for axis in self.axes)

    @property
    def spacing(self) -> int:
        """How many taps there are for each that meets a cell. It is over 1 in a transposed convolution."""
        return math.prod(axis.spacing for axis in self.axes)

    @property
    def strides(self) -> int:
        """The product of the strides."""
        return math.prod(axis.stride for axis in self.axes)

    def transposed(self) -> "Plan":
        """Returns the convolution whose value is this one's input gradient, given a `turned` filter."""
        return self._replace(ins=self.outs, outs=self.ins, axes=tuple(a.transposed() for a in self.axes))

    def swapped(self, w: jax.Array) -> jax.Array:
        """Returns a filter with the inputs and the outputs of each group exchanged."""
        taps = w.shape[:-2]
        if self.groups == 1:
            return w.mT
        w = w.reshape(*taps, self.ins, self.groups, self.outs).swapaxes(-1, -3)
        return w.reshape(*taps, self.outs, self.groups * self.ins)

    def turned(self, w: jax.Array, store: Callable[[jax.Array], jax.Array] = jnp.asarray) -> jax.Array:
        """Returns the filter of the transposed convolution. A dense one is `store`d once it is transposed."""
        w = self.swapped(w)
        return lax.rev(store(w) if self.groups == 1 else w, range(w.ndim - 2))

    def by_transposed(self, gradient: Callable[..., jax.Array], x: jax.Array, y: jax.Array) -> jax.Array:
        """Returns the filter's gradient by way of the transposed convolution's, which has the same terms."""
        return self.transposed().turned(gradient(self.transposed(), y, x))


class Site(NamedTuple):
    """What needs and rules know about a step."""

    plan: Plan
    dtype: np.dtype
    sharded: bool

    @classmethod
    def of(cls, plan: Plan, *arrays: jax.Array) -> "Site":
        """Describes a step, given the two arrays that it reads."""
        return cls(plan, arrays[0].dtype, is_sharded(*arrays))

    @property
    def static(self) -> bool:
        """Whether no size is symbolic."""
        return all(is_static(*self.plan.shape(role)) for role in ROLES)

    @property
    def kind(self) -> str:
        """Whether the arrays hold floats, complex numbers or integers."""
        return kind_of(self.dtype)

    def __str__(self) -> str:
        plan = self.plan
        arrays = f"{self.dtype}{show(plan.shape(INPUT))} by {show(plan.shape(FILTER))}"
        marks = ["channels first"] * plan.channels_first + ["sharded"] * self.sharded
        return ", ".join([arrays, *map(str, plan.axes), *marks])
