"""For each primitive, the patterns to try on it."""

import importlib

from xlaops._accelerate.pattern import Pattern

# A file of `patterns/`, and the primitives at which it starts to look. The first that finds a step has it.
_ENTRIES = {
    "convolution": ["conv_general_dilated"],
    "window_sum_gradient": ["reduce_window_sum"],
    "pool": ["reduce_window_max", "reduce_window_min", "reduce_window_sum"],
    "pool_gradient": ["select_and_scatter_add", "select_and_gather_add"],
    "gather_scatter_add": ["scatter-add"],
    "messages": ["scatter-add", "dot_general", "reduce_sum"],
    "scatter": ["scatter", "scatter-add", "scatter-sub", "scatter-mul", "scatter-min", "scatter-max"],
    "scatter_extremum_gradient": ["mul"],
    "gather": ["gather"],
    "at_nodes": ["dot_general"],  # For a program that is not staged, and to explain what was left alone.
}
# These are applied first, to the whole program. The others look at what they leave.
_EARLY_ENTRIES = {"at_nodes": ["dot_general", "scatter-add"]}


def by_primitive(entries: dict[str, list[str]]) -> dict[str, list[Pattern]]:
    """Loads each entry's file."""
    table: dict[str, list[Pattern]] = {}
    for name, primitives in entries.items():
        module = importlib.import_module(f"{__package__}.patterns.{name}")
        for primitive in primitives:
            table.setdefault(primitive, []).append(module.PATTERN)
    return table


EARLY_PATTERNS, PATTERNS = map(by_primitive, (_EARLY_ENTRIES, _ENTRIES))
