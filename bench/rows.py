"""The record of one row of a table."""

import dataclasses

OURS = "xlaops"


@dataclasses.dataclass
class Row:
    """The measurements of one workload in one mode.

    Attributes:
        ms: The median time of each contender.
        figures: Other figures about xlaops, such as its compile time.
        differs: The peers whose result is not the expected one.
        notes: Words about the row, such as the methods that ran.
    """

    suite: str
    label: str
    mode: str
    ms: dict[str, float]
    figures: dict[str, float] = dataclasses.field(default_factory=dict)
    differs: list[str] = dataclasses.field(default_factory=list)
    notes: dict[str, str] = dataclasses.field(default_factory=dict)

    def speedup(self, peer: str | None = None) -> float | None:
        """How many times faster xlaops is than `peer`, by default the fastest, or for a model plain JAX."""
        peer = peer or ("jax" if self.suite == "models" else None)
        times = [ms for name, ms in self.ms.items() if name != OURS and peer in (None, name)]
        return min(times) / self.ms[OURS] if times else None
