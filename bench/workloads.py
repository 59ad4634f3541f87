"""The workloads: an op, its shapes, and seeded data."""

import dataclasses
import math

import ml_dtypes
import numpy as np


@dataclasses.dataclass(frozen=True)
class Data:
    """The arguments of a workload. Gradients are taken in `values`."""

    index: np.ndarray
    values: tuple[np.ndarray, ...]


@dataclasses.dataclass(frozen=True)
class Workload:
    """One row of a table.

    Attributes:
        family: "pool", "scatter", "gather" or "segment".
        how: The reduction, such as "max".
        shape: The pool's input, or the table.
        window: A pool's size, stride and padding.
        count: How many indices there are.
        depth: How many coordinates an index has.
        spread: How indices are drawn: "uniform", "skewed" (Zipf) or "sorted".
    """

    family: str
    how: str
    shape: tuple[int, ...]
    window: tuple[int, int, str] = (1, 1, "VALID")
    count: int = 0
    depth: int = 1
    spread: str = "uniform"
    dtype: str = "float32"
    channels_first: bool = False

    @property
    def label(self) -> str:
        """The row's name."""
        size = "x".join(map(str, self.shape))
        what = (
            "{} {}/{} {}".format(size, *self.window) if self.family == "pool" else f"{self.count:,} @ {size}"
        )
        notes = [note for note in (self.spread, self.dtype) if note not in ("uniform", "float32")]
        return " ".join(filter(None, [self.family, self.how, what, *notes, self.data_format]))

    @property
    def data_format(self) -> str | None:
        """A pool's layout, unless its channels are last."""
        return "NC" + "DHW"[5 - len(self.shape) :] if self.channels_first else None

    def random(self, shape: tuple[int, ...], seed: int) -> np.ndarray:
        """Normal values of the workload's dtype."""
        values = np.random.default_rng(seed).standard_normal(shape, np.float32)
        return values.astype(ml_dtypes.bfloat16 if self.dtype == "bfloat16" else self.dtype, copy=False)

    def data(self) -> Data:
        """Draws the arguments."""
        if self.family == "pool":
            return Data(np.zeros(0, np.int32), (self.random(self.shape, 0),))
        rng, slots = np.random.default_rng(1), math.prod(self.shape[: self.depth])
        rows = (
            (rng.zipf(1.3, self.count) - 1) % slots
            if self.spread == "skewed"
            else rng.integers(slots, size=self.count)
        )
        rows = np.sort(rows) if self.spread == "sorted" else rows
        index = np.stack(np.unravel_index(rows, self.shape[: self.depth]), -1).astype(np.int32)
        table, updates = self.shape, (self.count, *self.shape[self.depth :])
        shapes = {"scatter": (table, updates), "gather": (table,), "segment": (updates,)}[self.family]
        values = tuple(self.random(shape, seed) for seed, shape in enumerate(shapes, 2))
        return Data(index if self.family == "scatter" else index[:, 0], values)

    def times(self, factor: int) -> "Workload":
        """The same workload with `factor` times the samples, or the rows and indices."""
        return dataclasses.replace(
            self, shape=(self.shape[0] * factor, *self.shape[1:]), count=self.count * factor
        )


def _pools(*rows: tuple[tuple[int, ...], int, int, str], dtype: str = "float32") -> list[Workload]:
    return [Workload("pool", how, row[0], row[1:], dtype=dtype) for how in ("max", "avg") for row in rows]


def _scatters(
    *rows: tuple[int, tuple[int, ...], int], spread: str = "uniform", dtype: str = "float32"
) -> list[Workload]:
    return [
        Workload("scatter", how, shape, count=count, depth=depth, spread=spread, dtype=dtype)
        for how in ("update", "add", "max")
        for count, shape, depth in rows
    ]


_ROWS = (400_000, (50_000, 64), 1)
_TABLES = [(400_000, (50_000, 64)), (2**22, (4096,))]

SUITES = {
    "pool": _pools(
        ((2, 64, 64, 64, 32), 2, 2, "VALID"),
        ((2, 32, 56, 56, 64), 3, 2, "SAME"),
        ((2, 16, 28, 28, 192), 3, 1, "SAME"),
        ((2, 96, 96, 96, 1), 3, 1, "SAME"),
        ((2, 48, 48, 48, 8), 7, 1, "SAME"),
    ),
    "scatter": _scatters(
        (2**22, (4096,), 1), (2**21, (128, 128, 128), 3), _ROWS, (24_000, (2, 248, 216, 64), 3)
    ),
    "pool2d": _pools(
        ((8, 112, 112, 64), 3, 2, "SAME"), ((16, 56, 56, 96), 2, 2, "VALID"), ((8, 40, 40, 128), 5, 1, "SAME")
    ),
    "gather": [Workload("gather", "", shape, count=count) for count, shape in _TABLES],
    "segment": [
        Workload("segment", how, shape, count=count) for how in ("sum", "max") for count, shape in _TABLES
    ],
    "bfloat16": _pools(((2, 32, 56, 56, 64), 3, 2, "SAME"), dtype="bfloat16")
    + _scatters(_ROWS, dtype="bfloat16"),
    "spread": _scatters(_ROWS, spread="skewed")
    + _scatters((2**22, (4096,), 1), (2**21, (128, 128, 128), 3), spread="sorted"),
    "odd-pool": _pools(
        ((3, 45, 51, 47, 24), 2, 2, "VALID"),
        ((1, 37, 61, 53, 40), 3, 2, "SAME"),
        ((3, 19, 23, 29, 72), 3, 1, "SAME"),
        ((1, 71, 83, 77, 3), 3, 1, "SAME"),
        ((1, 43, 39, 51, 11), 5, 1, "SAME"),
    ),
    "odd-scatter": _scatters(
        (3_000_017, (7001,), 1),
        (1_500_007, (97, 113, 131), 3),
        (300_007, (41_003, 50), 1),
        (31_013, (3, 157, 199, 37), 3),
    ),
}

_SMALL = _pools(((1, 32, 56, 56, 64), 3, 2, "SAME"))[:1] + _pools(((1, 96, 96, 96, 1), 3, 1, "SAME"))[1:]
_SMALL += _scatters((200_000, (25_000, 64), 1))
_SMALL += _scatters((200_000, (200_000, 64), 1))[1:]  # A table that starts out larger than a CPU's cache.
SUITES["scale"] = [workload.times(factor) for workload in _SMALL for factor in (1, 10)]
