"""The public names and their signatures. `python -m tests.project.public_api` rewrites the snapshot."""

import enum
import importlib
import inspect
from pathlib import Path

SNAPSHOT = Path(__file__).with_name("public_api.txt")
MODULES = [
    "",
    ".config",
    ".distribute",
    ".errors",
    ".flax",
    ".math",
    ".methods",
    ".nn",
    ".profiler",
    ".reference",
    ".sparse",
    ".state",
    ".testing",
]


def _signature(function):
    parameters = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()]
    return str(inspect.Signature(parameters))


def _is_ours(value):
    return getattr(value, "__module__", "").startswith("xlaops")


def walk(path, value):
    """Yields the dotted name and the object of everything public from `value` down."""
    yield path, value
    if inspect.ismodule(value) and path.removeprefix("xlaops") not in MODULES:
        for name in sorted(value.__all__):
            yield from walk(f"{path}.{name}", getattr(value, name))
    elif inspect.isclass(value):
        own = {name for base in value.__mro__ if _is_ours(base) for name in vars(base)}
        for name in sorted(value.__members__ if issubclass(value, enum.Enum) else own):
            if name in ("__init__", "__call__") or not name.startswith("_"):
                yield f"{path}.{name}", getattr(value, name)


def public():
    """Returns every public object by its dotted name."""
    found = {}
    for suffix in MODULES:
        module = importlib.import_module(f"xlaops{suffix}")
        for name in sorted(module.__all__):
            found.update(walk(f"{module.__name__}.{name}", getattr(module, name)))
    return found


def listing():
    """Returns one line for each public name."""
    return [
        path + (_signature(value) if inspect.isroutine(value) and _is_ours(value) else "")
        for path, value in public().items()
    ]


if __name__ == "__main__":
    SNAPSHOT.write_text("\n".join(listing()) + "\n")
