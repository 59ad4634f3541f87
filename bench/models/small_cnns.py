"""CNNs of a few layers, in which pools take a part of the time."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from bench.models.model import POOLS, Model, model, normal, of_equinox, of_keras, of_linen


def _linen_cnn(pool: str, window: int, widths: tuple[int, ...], *shape: int) -> Model:
    rank = len(shape) - 2

    def forward(nn: Any, x: Array) -> Array:
        for width in widths:
            x = getattr(nn, pool)(nn.relu(nn.Conv(width, (3,) * rank)(x)), (window,) * rank, (2,) * rank)
        return nn.Dense(10)(x.reshape(len(x), -1))

    return of_linen(forward, normal(*shape))


@model(POOLS, "Flax CNN, 2/2 average pools, 64x28x28x1")
def _flax_averages() -> Model:
    return _linen_cnn("avg_pool", 2, (32, 64), 64, 28, 28, 1)


@model(POOLS, "Flax CNN, 3/2 max pools, 16x64x64x3")
def _flax_maxima() -> Model:
    return _linen_cnn("max_pool", 3, (32, 32, 64), 16, 64, 64, 3)


@model(POOLS, "Flax 3D CNN, 2/2 max pools, 2x32x32x32x1")
def _flax_volumes() -> Model:
    return _linen_cnn("max_pool", 2, (16, 32), 2, 32, 32, 32, 1)


@model(POOLS, "Flax pooling mixer, 3 blocks, 8x112x112x3")
def _mixer() -> Model:
    def forward(nn: Any, x: Array) -> Array:
        x = nn.Conv(64, (7, 7), 4)(x)
        for _ in range(3):
            normal = nn.LayerNorm()(x)
            x += nn.avg_pool(normal, (3, 3), padding="SAME", count_include_pad=False) - normal
            x += nn.Dense(64)(nn.gelu(nn.Dense(128)(nn.LayerNorm()(x))))
        return nn.Dense(10)(x.mean((1, 2)))

    return of_linen(forward, normal(8, 112, 112, 3))


@model(POOLS, "Flax soft skeleton loss in a scan, 4x128x128x1")
def _skeleton() -> Model:
    def forward(nn: Any, x: Array) -> Array:
        def erode(x: Array) -> Array:
            return -jnp.maximum(*(nn.max_pool(-x, line, padding="SAME") for line in [(3, 1), (1, 3)]))

        def thin(state: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], None]:
            (x, skeleton), eroded = state, erode(state[0])
            ridge = nn.relu(x - nn.max_pool(eroded, (3, 3), padding="SAME"))
            return (eroded, skeleton + nn.relu(ridge - skeleton * ridge)), None

        mask = nn.sigmoid(nn.Conv(1, (3, 3))(nn.relu(nn.Conv(8, (3, 3))(x))))
        return lax.scan(thin, (mask, jnp.zeros_like(mask)), length=10)[0][1]

    return of_linen(forward, normal(4, 128, 128, 1))


def _equinox_cnn(widths: tuple[int, ...], *shape: int) -> Model:
    import equinox as eqx

    rank, keys, layers = len(shape) - 2, iter(jax.random.split(jax.random.key(0), 8)), []
    for before, width in zip((shape[1], *widths), widths, strict=False):
        pool = getattr(eqx.nn, f"MaxPool{rank}d")(3, 2, 1)
        layers += [eqx.nn.Conv(rank, before, width, 3, padding=1, key=next(keys)), eqx.nn.Lambda(jax.nn.relu)]
        layers.append(pool)
    features = widths[-1] * (shape[-1] >> len(widths)) ** rank
    network = eqx.nn.Sequential(
        [*layers, eqx.nn.Lambda(jnp.ravel), eqx.nn.Linear(features, 10, key=next(keys))]
    )
    return of_equinox(network, *shape)


@model(POOLS, "Equinox CNN, 3/2 max pools, 16x3x64x64")
def _equinox_images() -> Model:
    return _equinox_cnn((16, 32), 16, 3, 64, 64)


@model(POOLS, "Equinox 3D CNN, 3/2 max pools, 2x1x32x32x32")
def _equinox_volumes() -> Model:
    return _equinox_cnn((8, 16), 2, 1, 32, 32, 32)


def _keras_cnn(widths: tuple[int, ...], *shape: int) -> Model:
    def build(keras: Any) -> Any:
        convolve, pool = (
            getattr(keras.layers, f"{name}{len(shape) - 2}D") for name in ("Conv", "MaxPooling")
        )
        layers = [layer for width in widths for layer in (convolve(width, 3, activation="relu"), pool(2))]
        return keras.Sequential([*layers, keras.layers.Flatten(), keras.layers.Dense(10)])

    return of_keras(build, *shape)


@model(POOLS, "Keras CNN, 2/2 max pools, 128x28x28x1")
def _keras_images() -> Model:
    return _keras_cnn((32, 64), 128, 28, 28, 1)


@model(POOLS, "Keras 3D CNN, 2/2 max pools, 2x40x40x40x1")
def _keras_volumes() -> Model:
    return _keras_cnn((16, 16), 2, 40, 40, 40, 1)
