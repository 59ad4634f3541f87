"""The module names in pickles: public paths, and the private ones that stored pickles have."""

import inspect
import sys
from types import ModuleType

# Format version 1 names private modules. Later ones do so for libraries, functions and tree structures.
_MOVED = {
    **{f"_runtime.{name}": "" for name in ("call", "device", "function", "indexed_slices", "library")},
    **{f"_runtime.{name}": "" for name in ("tensor_array", "variable_context")},
    **{f"_runtime.{name}": ".state" for name in ("state_rows", "state_slots", "training")},
    **{f"_indexing.{name}": "" for name in ("gather", "scatter")},
    **{f"_indexing.segment_{name}": ".math" for name in ("sorted", "unsorted")},
    **{
        f"_pooling.{name}": ".nn"
        for name in ("adaptive", "argmax", "avg_ops", "gradient_ops", "max_ops", "pools")
    },
    **{f"_rnn.{name}": ".nn.rnn_cell" for name in ("base", "cells")},
    **{f"_distribute.{name}": ".distribute" for name in ("mirrored", "replica", "strategy", "values")},
    "_distribute.losses": ".nn",
    "_indexing.embedding": ".nn",
    "_rnn.dynamic": ".nn",
    "_runtime.library_function": "._runtime.functions.library_function",
    "_runtime.profiler": ".profiler",
    "_runtime.variable": "._runtime.variables.variable",
    "_functions.function": "._runtime.functions.function",
    "_functions.library_function": "._runtime.functions.library_function",
    "_functions.static": "._core.trees",
    "_variables.cell": "._runtime.variables.cell",
    "_sparse.methods.prepared": "._graph.methods.prepared",
    "_sparse.route": "._graph.route",
}


def publish(face: ModuleType) -> None:
    """Makes what a public module and its submodules export pickle and print under those paths."""
    for value in (getattr(face, name) for name in face.__all__):
        if isinstance(value, ModuleType):
            publish(value)
            continue
        home, methods = value.__module__, filter(inspect.isfunction, vars(value).values())
        for each in (value, *methods) if isinstance(value, type) else [value]:
            if each.__module__ == home:
                each.__module__ = face.__name__


def keep_old_names() -> None:
    """Lets `pickle` find the modules that have moved."""
    sys.modules.update({f"xlaops.{old}": sys.modules[f"xlaops{new}"] for old, new in _MOVED.items()})
