"""Reading a pool's arguments into its geometry."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from xlaops._core.arguments import as_choice, as_flag, as_items, as_positive, as_size
from xlaops._core.errors import InvalidArgumentError, UnimplementedError
from xlaops._core.limits import INT32_MAX, Shape, check_result_size, is_static, show
from xlaops._pooling.geometry import Axis, Geometry, pooled_shape

FORMATS = {1: ("NWC", "NCW"), 2: ("NHWC", "NCHW"), 3: ("NDHWC", "NCDHW")}
ALL_FORMATS = tuple(name for names in FORMATS.values() for name in names)

Window = int | Sequence[int]
Padding = str | int | Sequence[Sequence[int]]
_Pads = str | tuple[tuple[int, int], ...]


class Layout(NamedTuple):
    """Where an array keeps its spatial dimensions."""

    rank: int
    channels_first: bool
    batched: bool = True

    @property
    def spatial(self) -> range:
        """The spatial dimensions."""
        first = self.batched + self.channels_first
        return range(first, first + self.rank)

    @property
    def channel(self) -> int:
        """The channel dimension."""
        return self.batched + (0 if self.channels_first else self.rank)


def fixed_layout(shape: Shape, rank: int, data_format: Any) -> Layout:
    """Reads the layout for a function of one rank, whose input may lack the batch dimension."""
    name = as_choice(FORMATS[rank][0] if data_format is None else data_format, "data_format", FORMATS[rank])
    if len(shape) not in (rank + 1, rank + 2):
        raise InvalidArgumentError(
            f"input must be {rank + 2}-D ({name}), or {rank + 1}-D without the batch, but has shape "
            f"{show(shape)}. Add a channel dimension of 1, or use the pool of another rank."
        )
    return Layout(rank, name[1] == "C", len(shape) == rank + 2)


def inferred_layout(shape: Shape, data_format: Any) -> Layout:
    """Reads the layout for a function that takes its rank from a batched input."""
    if len(shape) < 3:
        raise InvalidArgumentError(
            "input must have a batch, at least one spatial dimension and channels, but has shape "
            f"{show(shape)}. Add dimensions of size 1."
        )
    name = None if data_format is None else as_choice(data_format, "data_format", ALL_FORMATS)
    if name is not None and len(name) != len(shape):
        raise InvalidArgumentError(
            f"data_format {name!r} describes {len(name)} dimensions, but input has shape {show(shape)}."
        )
    return Layout(len(shape) - 2, name is not None and name[1] == "C")


def argmax_layout(shape: Shape, data_format: Any) -> Layout:
    """Reads the layout for argmax and unpool, where the default names "NHWC" and "NCHW" fit every rank."""
    name = as_choice("NHWC" if data_format is None else data_format, "data_format", ALL_FORMATS)
    if name in FORMATS[2]:
        return inferred_layout(shape, None)._replace(channels_first=name[1] == "C")
    return fixed_layout(shape, len(name) - 2, name)


def _split_spatial(items: list[Any], layout: Layout) -> tuple[list[Any], list[Any]]:
    """Splits N + 2 entries into the spatial ones and those for batch and channels."""
    if layout.channels_first:
        return items[2:], items[:2]
    return items[1:-1], [items[0], items[-1]]


def _per_axis(value: Any, argument: str, layout: Layout) -> tuple[int, ...]:
    items = as_items(value, argument)
    numbers = [as_positive(item, argument, INT32_MAX) for item in ([value] if items is None else items)]
    if len(numbers) == layout.rank + 2:
        numbers, others = _split_spatial(numbers, layout)
        if others != [1, 1]:
            raise UnimplementedError(
                f"Pooling over the batch or channels is not supported here, but {argument} is {value!r}. Set "
                "those entries to 1, check data_format, or move that dimension to a spatial position."
            )
    if len(numbers) not in (1, layout.rank):
        lengths = ", ".join(map(str, sorted({1, layout.rank})))
        raise InvalidArgumentError(
            f"{argument} must be an int or have length {lengths} or {layout.rank + 2}, but got {value!r}."
        )
    return tuple(numbers) * (layout.rank // len(numbers))


def _padding(value: Any, layout: Layout) -> _Pads:
    if isinstance(value, str):
        return as_choice(value, "padding", ("VALID", "SAME"))
    if isinstance(value, int | np.integer) and not isinstance(value, bool):
        value = [(value, value)] * layout.rank
    pairs: list[Any] = [as_items(pair, "padding") for pair in as_items(value, "padding") or ()]
    if len(pairs) not in (layout.rank, layout.rank + 2) or any(p is None or len(p) != 2 for p in pairs):
        raise InvalidArgumentError(
            f"padding must be 'VALID', 'SAME', an int, or {layout.rank} or {layout.rank + 2} (before, after) "
            f"pairs, but got {value!r}."
        )
    pairs = [(as_size(before, "padding"), as_size(after, "padding")) for before, after in pairs]
    if len(pairs) > layout.rank:
        pairs, others = _split_spatial(pairs, layout)
        if others != [(0, 0), (0, 0)]:
            raise InvalidArgumentError(
                f"padding must be (0, 0) for the batch and channels, but got {value!r}."
            )
    return tuple(pairs)


def spatial_sizes(shape: Shape, layout: Layout) -> list[int]:
    """Returns the spatial sizes, which must be known."""
    sizes = [shape[dim] for dim in layout.spatial]
    if not is_static(*sizes):
        raise UnimplementedError(
            f"Spatial sizes must be known for this op, but input has shape {show(shape)}. Only its batch and "
            "channel sizes may be symbolic."
        )
    require_addressable(max(sizes))
    return sizes


def require_addressable(cells: int) -> None:
    """Refuses an axis whose cells int32 cannot count."""
    if cells > INT32_MAX:
        raise InvalidArgumentError(
            f"A spatial axis has {cells} cells, padding included, above the limit of {INT32_MAX}. Use a "
            "smaller window or padding, or pool in pieces."
        )


def _sized(axis: Axis, padding: str | tuple[int, int], ceil_mode: bool) -> tuple[Axis, int]:
    """Fills in the padding and the number of windows. Also returns the padding after the input."""
    if padding == "SAME":
        axis = axis._replace(out=-(-axis.size // axis.stride))
        total = max(axis.span - axis.size, 0)
        return axis._replace(before=total // 2), total - total // 2
    before, after = (0, 0) if isinstance(padding, str) else padding
    if max(before, after) >= axis.extent:
        raise InvalidArgumentError(
            f"Each pad must be smaller than the window, but padding is {padding} on dimension {axis.dim}, "
            f"where the window spans {axis.extent} cells."
        )
    room = axis.size + before + after - axis.extent + axis.stride
    if room <= -axis.stride:
        raise InvalidArgumentError(
            f"Computed output size would be negative: ksize spans {axis.extent} cells on dimension "
            f"{axis.dim}, which has {axis.size}. Use a smaller window, or padding='SAME'."
        )
    out = -(-room // axis.stride) if ceil_mode else max(room // axis.stride, 0)
    if ceil_mode and out and (out - 1) * axis.stride >= axis.size + before:
        out -= 1  # No window may start in the padding at the end.
    return axis._replace(out=out, before=before), after


@functools.lru_cache(maxsize=1024)
def _geometry(
    shape: Shape, layout: Layout, windows: tuple[tuple[int, ...], ...], padding: _Pads, ceil_mode: bool
) -> Geometry:
    axes, counts = [], []
    for i, (dim, size, *window) in enumerate(
        zip(layout.spatial, spatial_sizes(shape, layout), *windows, strict=True)
    ):
        pads = padding if isinstance(padding, str) else padding[i]
        axis, after = _sized(Axis(dim, size, 0, *window), pads, ceil_mode)
        last = (size + axis.before + after - 1 - (axis.out - 1) * axis.stride) // axis.dilation + 1
        counts.append((axis.taps, min(axis.taps, last)))
        axis = axis.trimmed() if axis.out else axis._replace(taps=1, before=0)
        require_addressable(max(axis.span, size + axis.before) + axis.dilation)
        axes.append(axis.clipped() if axis.out else axis)
    check_result_size(pooled_shape(shape, axes))
    return Geometry(tuple(axes), tuple(counts))


def read_windows(
    layout: Layout,
    ksize: Any,
    strides: Any,
    padding: Any,
    dilations: Any = None,
    ceil_mode: Any = False,
    ksize_name: str = "ksize",
) -> tuple[tuple[tuple[int, ...], ...], _Pads, bool]:
    """Returns the sizes, strides and dilations of each spatial axis, the padding, and `ceil_mode`."""
    given = {ksize_name: ksize, "strides": strides, "dilations": dilations}
    windows = tuple(_per_axis(1 if value is None else value, name, layout) for name, value in given.items())
    return windows, _padding(padding, layout), as_flag(ceil_mode, "ceil_mode")


def over_channels(
    shape: Shape, layout: Layout, ksize: Any, strides: Any, padding: Any, *more: Any
) -> Geometry | None:
    """Plans a max pool whose window lies along the channels, if `ksize` asks for one."""
    sizes = as_items(ksize, "ksize")
    channel = 1 if layout.channels_first else -1
    if (
        sizes is None
        or len(sizes) != layout.rank + 2
        or (taps := as_positive(sizes[channel], "ksize", INT32_MAX)) == 1
    ):
        return None
    alone = [1] * len(sizes)
    alone[channel] = taps
    steps, channels = as_items(strides, "strides"), shape[layout.channel]
    windows, pads, _ = read_windows(layout, 1, 1, padding, *more)
    if list(sizes) != alone or list(steps or ()) != alone or not isinstance(pads, str) or max(windows[2]) > 1:
        raise UnimplementedError(
            f"A pool over the channels needs ksize and strides of {alone}, no dilations, and 'VALID' or "
            f"'SAME' padding, but got {ksize!r} and {strides!r}. Pool the spatial axes in another call."
        )
    if not is_static(channels) or channels % taps:
        raise UnimplementedError(
            f"A window of {taps} channels must divide their number, but there are {channels}."
        )
    return Geometry((Axis(layout.channel, channels, channels // taps, taps, taps),))


def geometry(shape: Shape, layout: Layout, *window: Any) -> Geometry:
    """Checks a pool's arguments, which are those of `read_windows`, against the input's shape."""
    return _geometry(shape, layout, *read_windows(layout, *window))
