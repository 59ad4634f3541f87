"""The module names in pickles. New ones name public paths; those of format version 1 name private modules."""

import inspect
import sys
from types import ModuleType

_MOVED = {
    "_runtime.call": "",
    "_runtime.device": "",
    "_runtime.function": "",
    "_runtime.indexed_slices": "",
    "_runtime.library": "",
    "_runtime.library_function": "._functions.library_function",
    "_runtime.profiler": ".profiler",
    "_runtime.tensor_array": "",
    "_runtime.variable": "._variables.variable",
    "_runtime.variable_context": "",
    **{f"_runtime.{name}": ".state" for name in ("state_rows", "state_slots", "training")},
    **{f"_indexing.{name}": "" for name in ("gather", "scatter")},
    **{f"_indexing.segment_{name}": ".math" for name in ("sorted", "unsorted")},
    **{
        f"_pooling.{name}": ".nn"
        for name in ("adaptive", "argmax", "avg_ops", "gradient_ops", "max_ops", "pools")
    },
    "_indexing.embedding": ".nn",
}


def publish(face: ModuleType) -> None:
    """Makes what a public module and its submodules export pickle and print under those paths."""
    for value in (getattr(face, name) for name in face.__all__):
        if isinstance(value, ModuleType):
            publish(value)
            continue
        value.__module__ = face.__name__
        for member in vars(value).values() if isinstance(value, type) else ():
            if inspect.isfunction(member) and member.__qualname__.startswith(value.__name__):
                member.__module__ = face.__name__  # Or doctest would not find its examples.


def keep_old_names() -> None:
    """Lets `pickle` find the modules that have moved."""
    sys.modules.update({f"xlaops.{old}": sys.modules[f"xlaops{new}"] for old, new in _MOVED.items()})
