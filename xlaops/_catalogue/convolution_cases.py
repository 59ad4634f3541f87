"""The cases of the convolutions. Their products and sums are exact, whatever an accelerator's precision."""

import dataclasses
from typing import Any

import jax

import xlaops
from xlaops._catalogue.case import FLOATS, NUMBERS, Case

Shape = tuple[int, ...]


def _case(
    op: str, label: str, x: Shape, filters: dict[str, Shape], dtypes: Any = NUMBERS, **options: Any
) -> Case:
    return Case(
        f"nn.{op}",
        label,
        lambda s: ({"input": s.values(s.n, *x)} | {key: s.values(*w) for key, w in filters.items()}, {}),
        {"padding": "SAME"} | options,
        dtypes,
        tuple(filters),
        split=int("split" in label),
    )


def _forward(op: str, label: str, x: Shape, w: Shape, **options: Any) -> Case:
    return _case(op, label, x, {"filters": w}, **options)


def _transposed(op: str, label: str, x: Shape, w: Shape, y: Shape, **options: Any) -> Case:
    return _forward(op, label, x, w, output_shape=(-1, *y), **options)


BASIC = [
    _forward("conv1d", "causal", (7, 2), (3, 2, 3), stride=1, padding=[(4, 0)], dilations=2),
    _forward("conv2d", "groups", (5, 4, 4), (3, 2, 2, 6), strides=(2, 1)),
    _forward("conv3d", "channels first", (2, 3, 4, 3), (2, 3, 1, 2, 2), strides=1, data_format="NCDHW"),
    _forward("convolution", "stride and dilation", (8, 2), (3, 2, 2), strides=2, dilations=2),
    _transposed("conv1d_transpose", "VALID", (3, 2), (3, 3, 2), (8, 3), strides=2, padding="VALID"),
    _transposed("conv2d_transpose", "odd size", (3, 2, 2), (3, 2, 3, 2), (5, 4, 3), strides=2),
    _transposed("conv3d_transpose", "2/2", (2, 1, 2, 3), (2, 2, 2, 2, 3), (4, 2, 4, 2), strides=2),
    _transposed("conv_transpose", "groups", (4, 4), (2, 1, 4), (4, 2), strides=1, dilations=2),
    _case("depthwise_conv2d", "multiplier", (5, 4, 3), {"filter": (3, 2, 3, 2)}, strides=(1, 2)),
    _case(
        "separable_conv2d",
        "SAME",
        (4, 4, 2),
        {"depthwise_filter": (2, 3, 2, 2), "pointwise_filter": (1, 1, 4, 3)},
        strides=2,
    ),
]

# Large enough for a CPU's own methods.
HARD = [
    _forward("conv3d", "wide", (4, 5, 6, 8), (3, 3, 3, 8, 4), dtypes=FLOATS, strides=1),
    _forward(
        "conv2d", "many channels", (8, 8, 64), (3, 3, 64, 64), dtypes=FLOATS, strides=1, precision="default"
    ),
    _transposed("conv2d_transpose", "wide", (4, 4, 32), (3, 3, 16, 32), (8, 7, 16), dtypes=FLOATS, strides=2),
    _case("depthwise_conv2d", "wide", (7, 7, 16), {"filter": (3, 3, 16, 1)}, FLOATS, strides=1),
]


def _of_jax(input: jax.Array, filters: jax.Array, stride: int, padding: str) -> jax.Array:
    def convolve(x: jax.Array, w: jax.Array) -> jax.Array:
        layout = ("NWC", "WIO", "NWC")
        return jax.lax.conv_general_dilated(x, w, [stride], padding, None, None, layout, precision="highest")

    return xlaops.accelerate(convolve)(input, filters)


METHODS = [
    _forward("conv1d", "methods", (2, 7), (3, 2, 3), stride=1, data_format="NCW", precision="default"),
    _forward("conv1d", "methods, one cell", (7, 2), (1, 2, 3), stride=2),
    dataclasses.replace(
        _forward("conv1d", "methods, of JAX", (7, 2), (3, 2, 3), stride=2),
        through=_of_jax,
        shown="accelerate",
    ),
]

SPLIT = [
    _forward("conv1d", "split length", (16, 2), (3, 2, 2), stride=2),
    _transposed("conv1d_transpose", "split length", (8, 2), (3, 2, 2), (16, 2), strides=2),
]
