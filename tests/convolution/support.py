"""Drawn convolutions that suit a method, and a way to run it on pieces and spellings of any shape."""

import contextlib
import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import xlaops
from xlaops import reference
from xlaops._choice.forcing import CHOICES
from xlaops._choice.thresholds import CPU
from xlaops._convolution.methods import blocks, cells, costs, grid, patches, products, shifts

STEPS = ("convolution", "convolution_input_gradient", "convolution_filter_gradient")
METHODS = xlaops.methods.available()[STEPS[0]]
OF_FILTER = {"blocks": "patches", "overlap_add": "patches", "planes": "shifts", "product_planes": "exchange"}


@dataclasses.dataclass
class Layer:
    """`op(x, w, **options)`, and a cotangent for it."""

    op: str
    options: dict
    x: np.ndarray
    w: np.ndarray
    cotangent: np.ndarray

    @property
    def arrays(self):
        return self.x, self.w, self.cotangent

    @property
    def step(self):
        def step(x, w, cotangent):
            value, pull_back = jax.vjp(functools.partial(getattr(xlaops.nn, self.op), **self.options), x, w)
            return value, *pull_back(cotangent)

        return step

    def run(self):
        return jax.device_get(jax.jit(self.step)(*self.arrays))

    def expected(self):
        op, arrays = getattr(reference, self.op), (self.x, self.w)
        return op(*arrays, **self.options), *reference.vjp(op, self.cotangent, *arrays, **self.options)


def drawn(rng, method, dtypes=("float32", "float32", "bfloat16", "float16")):
    """Returns a layer that `method` is correct for, with small integers for values."""

    def pick(*options):
        return options[rng.integers(len(options))]

    rank, dtype = pick(1, 1, 2, 2, 3), jnp.dtype(pick(*dtypes))
    windows = {"product": (1,), "winograd": (3, 3, 1)}.get(
        method, (3, 2, 1, 4, 7, 31)[: 7 - rank - (rank > 1)]
    )
    taps, dilations = ([pick(*among) for _ in range(rank)] for among in (windows, (1, 1, 2, 3)))
    strides = [
        1 if method in ("winograd", "planes", "product_planes", "native") else pick(1, 1, 2, 3) for _ in taps
    ]
    groups = (
        1
        if method in ("product", "winograd", "overlap_add", "product_planes", "native")
        else pick(1, 1, 2, 3, 8)
    )
    ins, outs, batch = pick(1, 2, 3, 17), pick(1, 2, 5, 18), pick(1, 2, 3, 5)
    sizes = [
        (k - 1) * d + int(rng.integers(1, (40, 12, 6)[rank - 1]))
        for k, d in zip(taps, dilations, strict=True)
    ]
    padding = (
        "VALID" if method == "product" else pick("SAME", "VALID", rng.integers(5, size=(rank, 2)).tolist())
    )
    first = method == "planes" or pick(False, False, True)
    options = {"strides": strides, "padding": padding, "dilations": dilations, "precision": "default"}
    options["data_format"] = ("NC{}" if first else "N{}C").format("DHW"[-rank:])
    shape = (batch, groups * ins, *sizes) if first else (batch, *sizes, groups * ins)
    x, w = (rng.integers(-2, 3, shape).astype(dtype) for shape in (shape, (*taps, ins, groups * outs)))
    y = rng.integers(-2, 3, reference.convolution(x, w, **options).shape).astype(dtype)
    if pick(False, False, True):
        return Layer("conv_transpose", options | {"output_shape": shape}, y, w, x)
    return Layer("convolution", options, x, w, y)


@contextlib.contextmanager
def running(method, rng):
    """Forces a method on all three steps, with drawn pieces, spellings and CPU, and checks that each ran."""
    methods, ran = dict(zip(STEPS, (method, method, OF_FILTER.get(method, method)), strict=True)), set()

    def watched(step, function):
        return lambda *args: (ran.add(step), function(*args))[1]

    with pytest.MonkeyPatch.context() as patch, xlaops.methods.force(methods):
        elements = int(rng.choice([200, 3000, CPU.piece_elements]))
        patch.setattr(grid, "CPU", dataclasses.replace(CPU, piece_elements=elements))
        wide = rng.random() < 0.5
        patch.setattr(cells, "WIDE_VECTORS", wide)
        patch.setattr(costs, "WIDE_VECTORS", wide)
        patch.setattr(products, "BFLOAT16_PRODUCTS", wide)
        patch.setattr(products, "CPU", grid.CPU)
        patch.setattr(shifts, "_ACCUMULATED", elements)
        for module in (blocks, patches):
            patch.setattr(
                module,
                "options",
                lambda *args, all=module.options: sorted(all(*args), key=lambda _: rng.random()),
            )
        for step, name in methods.items():
            own = CHOICES[step].methods[name]
            patch.setitem(
                CHOICES[step].methods, name, dataclasses.replace(own, function=watched(step, own.function))
            )
        yield
    assert ran == set(STEPS)
