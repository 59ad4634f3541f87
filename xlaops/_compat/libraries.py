"""What Linen, Haiku and Keras have no public way to ask. None of them is imported here.

Each has a test in tests/ecosystem/test_accelerated_layers.py that fails if a release changes it.
"""

import sys
from typing import Any


def _read(module: str, *names: str) -> Any:
    found: Any = sys.modules.get(module)
    for name in names:
        found = getattr(found, name, None)
    return found


def _keras_global(name: str) -> Any:
    return _read("keras.src.backend.common.global_state", "GLOBAL_STATE_TRACKER", name)


def module_scopes() -> list[Any]:
    """Returns the objects in which this thread's running layers keep their parameters, state and keys."""
    return [
        _read("flax.linen.module", "_context", "module_stack"),
        _read("haiku._src.base", "frame_stack", "_storage"),
        _keras_global("stateless_scope"),
    ]


def outermost_keras_layer() -> Any:
    """Returns the outermost Keras layer that this thread is calling, or None."""
    return getattr(_keras_global("current_call_ctx"), "entry_layer", None)


def keras_masking() -> Any:
    """Returns the module with `get_keras_mask` and `set_keras_mask`, or None."""
    return _read("keras.src.backend.common.masking")
