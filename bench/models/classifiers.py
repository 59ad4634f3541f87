"""Image classifiers as Keras Applications and Haiku ship them, with random weights."""

import functools
from typing import Any

from bench.models.model import DENSE, DEPTHWISE, Model, model, of_haiku, of_keras


def _application(name: str, batch: int, size: int, dtype: str) -> Model:
    def build(keras: Any) -> Any:
        options = {"weights": None, "input_shape": (size, size, 3), "include_top": False, "pooling": "avg"}
        return keras.Sequential([getattr(keras.applications, name)(**options), keras.layers.Dense(10)])

    return of_keras(build, batch, size, size, 3, dtype=dtype)


def _add_application(kind: str, name: str, batch: int, size: int, dtype: str = "float32") -> None:
    label = f"Keras {name}{', bfloat16' * (dtype != 'float32')}, {batch}x{size}x{size}x3"
    model(kind, label)(functools.partial(_application, name, batch, size, dtype))


_add_application(DENSE, "ResNet50", 4, 128)
_add_application(DENSE, "VGG16", 4, 96)
_add_application(DENSE, "InceptionV3", 2, 139)
_add_application(DEPTHWISE, "MobileNetV2", 4, 96)
_add_application(DEPTHWISE, "MobileNet", 4, 96, "bfloat16")
_add_application(DEPTHWISE, "EfficientNetB0", 2, 96)
_add_application(DEPTHWISE, "ConvNeXtTiny", 2, 96)


@model(DENSE, "Haiku ResNet18, 16x96x96x3")
def _resnet() -> Model:
    options = {"logits_config": {"w_init": None}}  # With its own zeros, no other layer would get a gradient.
    return of_haiku(lambda hk, x: hk.nets.ResNet18(10, **options)(x, is_training=True), 16, 96, 96, 3)


@model(DEPTHWISE, "Haiku MobileNetV1, 4x96x96x3")
def _mobile_net() -> Model:
    return of_haiku(lambda hk, x: hk.nets.MobileNetV1(num_classes=10)(x, is_training=True), 4, 96, 96, 3)
