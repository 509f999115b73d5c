"""What R-LayerNorm's passes share: a worker's memory, channel sums and the damping."""

from typing import Any, NamedTuple, Protocol

from jsnorm.kernels.cpu.runtime import compile_function, compile_helper, round_up_to_lanes
from jsnorm.kernels.cpu.simd import (
    LANES,
    Lanes,
    Pointer,
    get_itemsize,
    load,
    offset_pointer,
    select_below,
    store,
    to_float64,
    to_pointer,
    zeros_like,
)
from jsnorm.kernels.cpu.tiles import Tile, TileGrid
from jsnorm.kernels.reference import DAMPING_FLOOR

SUM_COUNT = 4
"""The most sums, and the most terms, that a pass has for each channel."""
MAX_PARTIAL_TERMS = 64
"""A sum in the parameters' type is added to the totals after about this many terms."""


class BufferLayout(Protocol):
    @property
    def buffer_size(self) -> int: ...
    @property
    def buffer_count(self) -> int: ...


class Workspace(NamedTuple):
    totals: Pointer
    """`SUM_COUNT` periods of running sums, in float64."""
    terms: Pointer
    """`SUM_COUNT` periods of values by channel."""
    partial_sums: Pointer
    """Like `totals`, in the parameters' type."""
    buffers: Pointer
    staging: tuple[Pointer, Pointer]
    discarded: Pointer
    """A row in the input's type, which receives unneeded output."""
    zeros: Pointer
    """A row in the input's type."""


@compile_helper
def get_period_size(grid: TileGrid) -> int:
    """Return the distance between the periods of a workspace's `totals` or `terms`."""
    return int(round_up_to_lanes(grid.period))


@compile_helper
def _count_workspace_bytes(
    grid: TileGrid, layout: BufferLayout, types: Any
) -> tuple[int, int, int]:
    """Return the offsets of `terms` and of `staging`, and the size of the workspace."""
    period_values = SUM_COUNT * get_period_size(grid)
    # The additional buffer holds the zeros to the left of the first one.
    values = 2 * period_values + (layout.buffer_count + 1) * layout.buffer_size
    staging = 8 * period_values + values * get_itemsize(types[1])
    staging_bytes = (2 * grid.staging_size + 2 * layout.buffer_size) * get_itemsize(types[0])
    return 8 * period_values, staging, staging + staging_bytes


@compile_helper
def get_workspace_size(grid: TileGrid, layout: BufferLayout, types: Any) -> int:
    """Return the bytes for one worker. `types` are the input's and the parameters' type tokens."""
    return int(_count_workspace_bytes(grid, layout, types)[2])


@compile_helper
def open_workspace(
    grid: TileGrid, layout: BufferLayout, types: Any, scratch: int, worker: int, clear: bool
) -> Workspace:
    terms_offset, staging_offset, size = _count_workspace_bytes(grid, layout, types)
    address = scratch + worker * size
    zeros_offset = terms_offset + 2 * SUM_COUNT * get_period_size(grid) * get_itemsize(types[1])
    if clear:
        for i in range(staging_offset // 8):
            to_pointer(address, 0.0)[i] = 0.0
    terms = to_pointer(address + terms_offset, types[1])
    staging = to_pointer(address + staging_offset, types[0])
    return Workspace(
        to_pointer(address, 0.0),
        terms,
        offset_pointer(terms, SUM_COUNT * get_period_size(grid)),
        offset_pointer(terms, 2 * SUM_COUNT * get_period_size(grid) + layout.buffer_size),
        (staging, offset_pointer(staging, grid.staging_size)),
        offset_pointer(staging, 2 * grid.staging_size),
        to_pointer(address + zeros_offset, types[0]),
    )


@compile_function
def repeat_terms(grid: TileGrid, terms: Pointer, term_count: int) -> None:
    """Extend the first `term_count` terms from one value for each channel to a whole period."""
    size = get_period_size(grid)
    for start in range(0, term_count * size, size):
        for i in range(start + grid.pitch, start + size):
            terms[i] = terms[i - grid.pitch]


@compile_helper
def add_to_total(totals: Pointer, i: int, lanes: Lanes) -> None:
    store(totals, i, load(totals, i) + to_float64(lanes))


@compile_helper
def clear_values(values: Pointer, count: int) -> None:
    for i in range(0, count, LANES):
        store(values, i, zeros_like(load(values, i)))


@compile_helper
def flush_partial_sums(grid: TileGrid, space: Workspace, is_kept: bool) -> None:
    for i in range(0, SUM_COUNT * get_period_size(grid), LANES):
        partial_sum = load(space.partial_sums, i)
        store(space.partial_sums, i, zeros_like(partial_sum))
        if is_kept:
            add_to_total(space.totals, i, partial_sum)


@compile_helper
def damp_values(values: Lanes, entropy: Lanes, lambda_per_bit: float) -> Lanes:
    """Divide `values` by D."""
    damping = 1.0 + lambda_per_bit * entropy
    return values / select_below(damping, DAMPING_FLOOR, DAMPING_FLOOR, damping)


@compile_helper
def differentiate_damping(
    grad: Lanes, centered: Lanes, noise: Lanes, entropy: Lanes, lambda_per_bit: float
) -> tuple[Lanes, Lanes, Lanes, Lanes]:
    """Return q = g / D, t, q (x - mean) and t (1 + V) log2(1 + V).

    Here t = q (x - mean) / (D (1 + V)), or 0 at D's floor.
    """
    damping = 1.0 + lambda_per_bit * entropy
    # Independent reciprocals, since a chain of divisions would stall the loop.
    derivative = 1.0 / (1.0 + noise)
    inverse = 1.0 / select_below(damping, DAMPING_FLOOR, DAMPING_FLOOR, damping)
    q = grad * inverse
    product = q * centered
    grad_damping = product * select_below(damping, DAMPING_FLOOR, 0.0, inverse)
    return q, grad_damping * derivative, product, grad_damping * entropy


@compile_helper
def _get_chunk_sums(grid: TileGrid, sums: Pointer, tile: Tile, chunk: int) -> Pointer:
    return offset_pointer(sums, (tile.number * grid.chunk_count + chunk) * SUM_COUNT * grid.pitch)


@compile_function
def flush_totals(
    grid: TileGrid, tile: Tile, chunk: int, totals: Pointer, sum_count: int, sums: Pointer
) -> None:
    """Move `totals` to the chunk's sums by channel."""
    for index in range(sum_count):
        total = offset_pointer(totals, index * get_period_size(grid))
        out = offset_pointer(_get_chunk_sums(grid, sums, tile, chunk), index * grid.pitch)
        for i in range(grid.period - grid.pitch - 1, -1, -1):
            total[i] += total[i + grid.pitch]
        for c in range(grid.pitch):
            out[c] = total[c]
        clear_values(total, grid.period)


@compile_helper
def get_tile_sum(grid: TileGrid, sums: Pointer, tile: Tile, index: int, channel: int) -> float:
    total = 0.0
    for chunk in range(grid.chunk_count):
        total += _get_chunk_sums(grid, sums, tile, chunk)[index * grid.pitch + channel]
    return total
