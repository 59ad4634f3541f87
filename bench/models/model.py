"""What the benchmark needs of a model, and how each library gives it."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

# The kinds of model.
DENSE, DEPTHWISE, VOLUMES, TRANSPOSED = "dense 2D", "depthwise", "3D", "transposed"
LOOPS, FILTERS = "convolutions in a scan", "image filters"
ARCHITECTURES = DENSE, DEPTHWISE, VOLUMES, TRANSPOSED, LOOPS, FILTERS
POOLS, GRAPHS = "small CNNs with pools", "graph networks"


class Model(NamedTuple):
    """`apply(params, inputs)`, and its arguments.

    Attributes:
        in_training: What stands for `apply` in a training step, if that differs.
        network: The Keras model, if it is one.
        dtype: What its layers compute in.
    """

    apply: Callable[[Any, Any], Array]
    params: Any
    inputs: Any
    in_training: Callable[[Any, Any], Array] | None = None
    network: Any = None
    dtype: str = "float32"


Build = Callable[[], Model]


class Entry(NamedTuple):
    """A model that is yet to be built."""

    kind: str
    build: Build


MODELS: dict[str, Entry] = {}


def model(kind: str, label: str) -> Callable[[Build], Build]:
    """Adds a model to the suite."""
    return lambda build: MODELS.setdefault(label, Entry(kind, build)).build


def normal(*shape: int) -> np.ndarray:
    """Returns the same random numbers at each call."""
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def of_linen(forward: Callable[[Any, Any], Array], inputs: Any) -> Model:
    """Takes `forward(linen, inputs)`."""
    from flax import linen

    module = type("Network", (linen.Module,), {"__call__": linen.compact(lambda _, x: forward(linen, x))})()
    return Model(module.apply, jax.jit(module.init)(jax.random.key(0), inputs), inputs)


def of_haiku(forward: Callable[[Any, Array], Array], *shape: int) -> Model:
    """Takes `forward(haiku, inputs)`."""
    import haiku

    network, inputs = haiku.transform_with_state(lambda x: forward(haiku, x)), normal(*shape)
    params, state = jax.jit(network.init)(jax.random.key(0), inputs)
    return Model(lambda params, x: network.apply(params, state, None, x)[0], params, inputs)


def of_equinox(network: Any, *shape: int) -> Model:
    """Takes a module of one sample."""
    import equinox as eqx

    params, static = eqx.partition(network, eqx.is_array)
    return Model(lambda params, x: jax.vmap(eqx.combine(params, static))(x), params, normal(*shape))


def of_keras(build: Callable[[Any], Any], *shape: int, dtype: str = "float32") -> Model:
    """Takes `build(keras)`."""
    import keras

    keras.utils.set_random_seed(0)
    keras.config.set_dtype_policy(dtype if dtype == "float32" else f"mixed_{dtype}")
    try:
        network = build(keras)
    finally:
        keras.config.set_dtype_policy("float32")
    if not network.built:
        network.build(shape)
    params, others = (
        [x.value for x in xs] for xs in (network.trainable_weights, network.non_trainable_variables)
    )

    def apply(params: Any, x: Array, training: bool = False) -> Array:
        return network.stateless_call(params, others, x, training=training)[0].astype(np.float32)

    return Model(apply, params, normal(*shape), functools.partial(apply, training=True), network, dtype)
