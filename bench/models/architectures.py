"""Well-known networks that no library ships whole, written with the libraries' own layers."""

import itertools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from bench.models.model import (
    DENSE,
    DEPTHWISE,
    FILTERS,
    LOOPS,
    TRANSPOSED,
    VOLUMES,
    Model,
    model,
    normal,
    of_equinox,
    of_haiku,
    of_keras,
)


def _keys() -> Iterator[Array]:
    return iter(jax.random.split(jax.random.key(0), 64))


def _keras_unet(widths: tuple[int, ...], *shape: int) -> Model:
    def build(keras: Any) -> Any:
        layers, rank = keras.layers, len(shape) - 2
        convolve, up, pool = (
            getattr(layers, name.format(rank)) for name in ("Conv{}D", "Conv{}DTranspose", "MaxPooling{}D")
        )

        def level(x: Any, width: int, *deeper: int) -> Any:
            def block(x: Any) -> Any:
                for _ in range(2):
                    x = layers.ReLU()(layers.BatchNormalization()(convolve(width, 3, padding="same")(x)))
                return x

            x = block(x)
            return block(layers.concatenate([x, up(width, 2, 2)(level(pool()(x), *deeper))])) if deeper else x

        inputs = keras.Input(shape[1:])
        return keras.Model(inputs, convolve(2, 1)(level(inputs, *widths)))

    return of_keras(build, *shape)


def _equinox_unet(widths: tuple[int, ...], *shape: int) -> Model:
    """With channels first, and group normalisation."""
    import equinox as eqx

    nn, rank, keys = eqx.nn, len(shape) - 2, _keys()

    def block(before: int, width: int) -> Any:
        layers = []
        for ins in (before, width):
            layers += [nn.Conv(rank, ins, width, 3, padding=1, key=next(keys)), nn.GroupNorm(4, width)]
            layers.append(nn.Lambda(jax.nn.silu))
        return nn.Sequential(layers)

    def skipping(down: Any, inner: Any, up: Any, x: Array, key: None = None) -> Array:
        x = down(x)
        return up(jnp.concatenate([x, inner(x)]))

    def level(before: int, width: int, *deeper: int) -> Any:
        if not deeper:
            return block(before, width)
        inner = [getattr(nn, f"MaxPool{rank}d")(2, 2), level(width, *deeper)]
        inner.append(nn.ConvTranspose(rank, deeper[0], width, 2, 2, key=next(keys)))
        return eqx.Partial(skipping, block(before, width), nn.Sequential(inner), block(2 * width, width))

    head = nn.Conv(rank, widths[0], 2, 1, key=next(keys))
    return of_equinox(nn.Sequential([level(shape[1], *widths), head]), *shape)


@model(DENSE, "Keras 2D U-Net, 4x96x96x3")
def _keras_images() -> Model:
    return _keras_unet((32, 64, 128, 256), 4, 96, 96, 3)


@model(DENSE, "Equinox 2D U-Net, 8x3x64x64")
def _equinox_images() -> Model:
    return _equinox_unet((16, 32, 64), 8, 3, 64, 64)


@model(VOLUMES, "Keras 3D U-Net, 2x32x32x32x1")
def _keras_volumes() -> Model:
    return _keras_unet((16, 32, 64), 2, 32, 32, 32, 1)


@model(VOLUMES, "Equinox 3D U-Net, 2x1x32x32x32")
def _equinox_volumes() -> Model:
    return _equinox_unet((8, 16, 32), 2, 1, 32, 32, 32)


@model(DENSE, "Equinox VGG of 8 layers, 16x3x64x64")
def _equinox_vgg() -> Model:
    import equinox as eqx

    nn, keys, layers = eqx.nn, _keys(), []
    for before, width in itertools.pairwise((3, 32, 64, 128, 128)):
        for ins in (before, width):
            layers += [nn.Conv2d(ins, width, 3, padding=1, key=next(keys)), nn.Lambda(jax.nn.relu)]
        layers.append(nn.MaxPool2d(2, 2))
    layers += [nn.Lambda(jnp.ravel), nn.Linear(128 * 4 * 4, 10, key=next(keys))]
    return of_equinox(nn.Sequential(layers), 16, 3, 64, 64)


@model(TRANSPOSED, "Haiku DCGAN decoder, 16x100 to 64x64x3")
def _dcgan() -> Model:
    def forward(hk: Any, x: Array) -> Array:
        x = hk.Linear(4 * 4 * 256)(x).reshape(-1, 4, 4, 256)
        for width in (128, 64, 32, 3):
            x = hk.Conv2DTranspose(width, 4, 2)(jax.nn.relu(hk.BatchNorm(True, True, 0.9)(x, True)))
        return jnp.tanh(x)

    return of_haiku(forward, 16, 100)


@model(DEPTHWISE, "Keras QuartzNet for speech, 4x256x64")
def _quartznet() -> Model:
    def build(keras: Any) -> Any:
        layers, inputs = keras.layers, keras.Input((256, 64))

        def separable(x: Any, taps: int, stride: int = 1) -> Any:
            x = layers.SeparableConv1D(256, taps, stride, "same", use_bias=False)(x)
            return layers.BatchNormalization()(x)

        x = layers.ReLU()(separable(inputs, 33, 2))
        for taps in (33, 39, 51):
            y = separable(layers.ReLU()(separable(x, taps)), taps)
            x = layers.ReLU()(y + layers.BatchNormalization()(layers.Conv1D(256, 1)(x)))
        return keras.Model(inputs, layers.Conv1D(29, 1)(x))

    return of_keras(build, 4, 256, 64)


@model(LOOPS, "Equinox PDE rollout, 5 steps in a scan, 4x2x48x48")
def _rollout() -> Model:
    import equinox as eqx

    keys, options = _keys(), {"padding": "SAME", "padding_mode": "CIRCULAR"}
    widths = (2, 32, 32, 32, 2)
    layers = [eqx.nn.Conv2d(*pair, 3, key=next(keys), **options) for pair in itertools.pairwise(widths)]

    def rollout(layers: list[Any], u: Array) -> Array:
        def advance(u: Array, _: None) -> tuple[Array, Array]:
            x = u
            for layer in layers[:-1]:
                x = jax.nn.gelu(layer(x))
            u += 0.1 * layers[-1](x)
            return u, u

        return lax.scan(advance, u, length=5)[1]

    return of_equinox(eqx.Partial(rollout, layers), 4, 2, 48, 48)


@model(FILTERS, "SSIM with an 11x11 Gaussian, 4x128x128x3")
def _ssim() -> Model:
    """The image is the parameter. Each axis is filtered by itself, as `jnp.convolve` of each line."""
    taps = np.exp(-0.5 * (np.arange(-5, 6, dtype=np.float32) / 1.5) ** 2)

    def along(x: Array, axis: int) -> Array:
        return jnp.apply_along_axis(jnp.convolve, axis, x, taps / taps.sum(), "valid", precision="highest")

    def ssim(a: Array, b: Array) -> Array:
        ma, mb, aa, bb, ab = (along(along(x, 1), 2) for x in (a, b, a * a, b * b, a * b))
        light = (2 * ma * mb + 1e-4) / (ma**2 + mb**2 + 1e-4)
        return (light * (2 * (ab - ma * mb) + 9e-4) / (aa + bb - ma**2 - mb**2 + 9e-4)).mean((1, 2, 3))

    return Model(ssim, *jax.nn.sigmoid(normal(2, 4, 128, 128, 3)))


@model(LOOPS, "a 3x3 heat stencil, 100 steps in a scan, 64x64")
def _heat() -> Model:
    def diffuse(stencil: Array, u: Array) -> Array:
        def advance(u: Array, _: None) -> tuple[Array, None]:
            return u + 0.1 * jax.scipy.signal.convolve2d(u, stencil, "same"), None

        return lax.scan(advance, u, length=100)[0]

    return Model(diffuse, np.array([[0, 1, 0], [1, -4, 1], [0, 1, 0]], np.float32), normal(64, 64))
