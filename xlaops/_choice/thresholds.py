"""The numbers behind the rules: one record for each platform.

The CPU's come from timings. No GPU or TPU has been timed, so theirs come from counting passes over memory.
"""

import dataclasses
from typing import ClassVar

from xlaops._compat.versions import OLD_CPU_COMPILER


@dataclasses.dataclass(frozen=True)
class Thresholds:
    """What the rules of every platform read.

    The class variables decide what a gradient keeps from the forward pass. One traced program serves all
    platforms, so no platform can have its own.
    """

    unrolled_taps: ClassVar[int] = (
        27  # The most cells of a window that are each read as a slice of their own.
    )
    windows_per_cell_in_group: ClassVar[int] = 3  # With more over a cell, an axis repays a pass of its own.
    wide_slot: ClassVar[int] = 8  # From this many elements, work on a slot's index costs little beside them.
    updates_per_busy_slot: ClassVar[int] = 32  # From here, a pass over the slots costs little.
    slots_per_sparse_update: ClassVar[int] = 2  # Above this, arrays the size of the updates are the smaller.

    message_elements: int = 2**26  # In a chunk of messages: enough to fill a device many times over.
    reads_per_cell: int = 4  # Up to this, reading each window whole beats sharing work among windows.
    windows_per_cell_to_spread: int = 8  # Up to this, each cell sums the gradients of its own windows.
    slots_per_update_to_sort: int = 32  # Above this, sorting the updates beats a pass over the slots.
    elements_per_update_to_mark: int = 32  # Above this, widening the written slots beats widening all.
    slots_per_half_update_to_sort: int = 256  # Above this, sorting beats a table of positions too.


@dataclasses.dataclass(frozen=True)
class CpuThresholds(Thresholds):
    """What the CPU's rules read."""

    slots_per_half_update_to_sort: int = 1024  # A CPU sorts slowly.
    long_row: int = 16  # From this many elements, a row repays a loop or a gather of its own.
    longest_unrolled_row: int = 74  # LLVM leaves the loop over a longer row alone.
    ragged_row: int = 128  # From this length, the elements left over from whole vectors cost little.
    taps_with_borders: int = 9  # LLVM moves the border tests of up to this many taps out of a loop.
    message_elements: int = 2**18  # In a chunk of messages, which should stay in a core's cache.
    elements_of_fresh_memory: int = 2**23  # glibc maps more than 32 MB anew for each call, page by page.
    product_rows: int = 2**12  # A matrix product of fewer rows spends much of its time on starting.
    colour_channels: int = 4  # An image with more channels has likely come out of a convolution.
    longest_native_window: int = 1024  # XLA may add a window's cells one by one, which loses digits.
    elements_to_copy: int = 2**13  # A copy of a larger table costs more than the mask that it spares.
    elements_to_strip: int = 2**15  # Fewer take less time than a call does.
    shortest_halved_row: int = 22  # Halves of a shorter row gain less than their second index costs.
    chunk_elements: int = 2**15  # These fit a core's cache once widened.
    edge_chunk_elements: int = 2**16  # Gathered rows that stay in a core's cache until they are scattered.
    lanes: int = 16  # Rows of a bag that one loop reads.
    elements_to_chunk: int = 2**18  # A widened copy of fewer costs less than a loop over chunks.
    old_elements_to_chunk: int = 2**21  # The same before JAX 0.12, where such a loop costs more.
    paired_updates: int = 32  # Up to this many, comparing every pair takes less time than a sort.
    updates_per_small_table: int = 4  # From this many for each slot, a copy of the table costs little.
    elements_per_busy_slot: int = 64  # With this many written to each slot, it pays to copy only winners.
    elements_to_split: int = 2**21  # Sharing a scatter of fewer among the cores gains less than it costs.
    slots_per_split_update: int = 4  # With more, making the indices unique takes too long.
    shortest_stretch: int = 2**16  # The fewest updates read between two looks for unwritten slots.
    uncached_slots: int = 2**20  # From this many, a table of positions outgrows the cache.
    tagged_batch: int = 2**12  # Updates whose slots stay in a core's cache. Their tags must fit 15 bits.
    elements_to_rewrite: int = 2**12  # With fewer, a step of JAX's own takes less time than a call does.
    ids_to_rewrite: int = 2**9  # With fewer, a scatter of JAX's own costs little beside its table.
    # Fewer gathered elements stay in the cache as they are. Before JAX 0.12, a loop over chunks costs more.
    elements_to_fuse: int = 2**25 if OLD_CPU_COMPILER else 2**20
    products_to_respell: int = 2**15  # A convolution with fewer takes less time than a call does.
    # Before JAX 0.12, XLA's own loop over a smaller stencil is the quicker inside a `scan`.
    products_of_stencil: int = 2**17 if OLD_CPU_COMPILER else 2**15
    piece_elements: int = 2**21  # A convolution's temporaries. Three times as many are still no fresh memory.
    vector: int = 8  # The float32 numbers in a register of a compiled loop.
    shifted_taps: int = 256  # A larger filter fills enough of a banded matrix.
    shortest_plane_row: int = 12  # A shorter one is too much border.
    summed_taps: int = 9  # A loop without vectors keeps a sum for each in a register.
    product_planes: int = 64 if OLD_CPU_COMPILER else 42  # For each axis. More are too many to store.
    plane_terms: int = 40  # With more for each output, a matrix product repays two transpositions.
    untiled_pairs: int = 2**10  # Inputs times outputs. Up to this, Winograd's transforms cost what they save.
    exchanged_terms: int = 160  # Taps times channels. A patch of fewer costs less than two transpositions.
    rows_per_full_segment: int = 8  # With this many on average, there is often no empty segment.
    segments_per_row: int = 8  # Up to this, a pass over the segments costs less than marking them.


CPU = CpuThresholds()
GPU = Thresholds()
TPU = Thresholds()
THRESHOLDS: dict[str, Thresholds] = {"cpu": CPU, "gpu": GPU, "tpu": TPU}
PLATFORMS = tuple(THRESHOLDS)
