"""Telling which kind of step, as the user wrote it, each instruction of a compiled program serves."""

import collections
import re
from typing import NamedTuple

from xlaops._core.ops import KERNEL_PREFIX

OTHER = "other"
# For each kind: JAX's primitives or XLA's opcodes, and words in the names of our own kernels. An instruction
# in which XLA has joined several kinds has the first.
_KINDS = {
    "convolution": ("conv_general_dilated|convolution", "conv"),
    "matrix product": ("dot_general|dot|ragged_dot.*", "$^"),
    "sort": ("sort|top_?k|approx_top_k", "$^"),
    "pool": ("reduce_window.*|select_and_.*", "pool|window|select_and|winners"),
    "scatter": ("scatter.*", "scatter|segment|edges|reduce_bags|merge"),
    "gather": ("gather", "gather|lookup"),
}
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%?(\S+) = .*? ([a-z][\w-]*)\(([^)]*)\)(.*)")
_CALLED = re.compile(r"(?:calls|to_apply|body|condition|_computations?)=\{?((?:%[\w.-]+(?:, )?)+)")
_NAME = re.compile(r"%([\w.-]+)")
_OURS = re.compile(rf"\({KERNEL_PREFIX}(\w+)")
_FREE = {"parameter", "constant", "bitcast", "reshape", "broadcast", "transpose", "copy", "convert"}
CONTROL = {"while", "call", "conditional"}  # Their programs' instructions are timed by themselves.


class Instruction(NamedTuple):
    """`source` is JAX's path to the step that it came from, or empty if XLA made it up."""

    name: str
    opcode: str
    operands: list[str]
    source: str
    called: list[str]
    is_loop: bool


def _parsed(text: str) -> dict[str, list[Instruction]]:
    """Returns the instructions of each computation. Whatever is read or called comes before its user."""
    computations: dict[str, list[Instruction]] = {}
    for line in text.splitlines():
        if heading := re.match(r"(?:ENTRY )?%(\S+) .*\{$", line):
            own = computations[heading[1]] = []
        elif found := _INSTRUCTION.match(line):
            name, opcode, operands, rest = found.groups()
            source, called = re.search(r'op_name="([^"]*)"|$', rest), " ".join(_CALLED.findall(rest))
            parts = _NAME.findall(operands), (source and source[1]) or "", _NAME.findall(called)
            own.append(Instruction(name, opcode, *parts, "kind=kLoop" in rest))
    return computations


def _named(x: Instruction) -> str | None:
    """Returns the kind that an instruction's own source gives, or None if it has none."""
    if ours := _OURS.search(x.source):
        found = next((kind for kind, (_, words) in _KINDS.items() if re.search(words, ours[1])), None)
        if found:
            return found
    is_sum = x.source.startswith("reduce_window")  # JAX writes `cumsum` as windows, and gives them no path.
    step = "" if is_sum else x.source.rpartition("/")[2] or x.opcode
    known = (kind for kind, (steps, _) in _KINDS.items() if re.fullmatch(steps, step))
    return next(known, OTHER if x.source else None)


def _first(kinds: list[str | None]) -> str | None:
    return next((kind for kind in (*_KINDS, OTHER) if kind in kinds), None)


def kinds_of(text: str) -> dict[str, tuple[Instruction, str]]:
    """Returns each instruction of a compiled program with its kind, by its name.

    One that XLA made up, as it does to lay out an operand, has the kind of its caller or else of its readers.
    """
    computations, found = _parsed(text), {}
    callers: dict[str, str | None] = {}

    def joined(x: Instruction) -> list[str | None]:
        parts = [part for name in x.called for part in computations[name]] if x.opcode == "fusion" else []
        return [_named(x), *(kind for part in parts if part.opcode not in _FREE for kind in joined(part))]

    for name, instructions in reversed(computations.items()):
        readers: dict[str, list[str | None]] = collections.defaultdict(list)
        for x in reversed(instructions):
            kind = _first(joined(x)) or callers.get(name) or _first(readers[x.name])
            found[x.name] = x, kind or OTHER
            callers.update(dict.fromkeys(x.called, None if kind == OTHER else kind))
            for operand in x.operands:
                readers[operand].append(kind)
    return found
