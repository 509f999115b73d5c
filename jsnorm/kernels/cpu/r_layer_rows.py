"""The row buffers of R-LayerNorm's pipeline, and its pools.

At each step every stage computes two rows, `lag` rows behind the previous stage. A pool sums its
two newest rows horizontally, and keeps two partial sums for the next step. Buffers have zeros
between them, so a horizontal sum needs no edge cases.

A `time` is a row's index after a row of zeros has been inserted between the planes of a volume.
"""

from typing import NamedTuple

import numpy as np

from jsnorm.kernels.cpu.runtime import compile_function, compile_helper, round_up_to_lanes
from jsnorm.kernels.cpu.simd import (
    LANES,
    Lanes,
    Pointer,
    load,
    offset_pointer,
    prefetch,
    sqrt_lanes,
    store,
)
from jsnorm.kernels.cpu.tiles import Tile, TileGrid

ZEROS, SCRATCH, PLANE_SUMS, FIRST_RING = 0, 1, 3, 5
"""The indices of the buffers that are not in a ring. The second and third begin a pair."""
INPUT_POOL, NOISE_POOL, NOISE_GRADIENT_POOL, RESIDUAL_GRADIENT_POOL = np.arange(4)
"""NumPy's integers, since Numba compiles a function again for each of Python's literals."""
MIN_UNCOPIED_WIDTH = 8
"""Rows of fewer positions or vectors are copied whole, since they are mostly edges."""
RESIDUALS = 0
"""The delay ring of the residuals."""

RowPair = tuple[Pointer, Pointer]


class RingLayout(NamedTuple):
    buffer_size: int
    buffer_count: int
    pool_count: int
    plane_slots: int
    """The number of rows that each pool keeps of a volume's earlier planes, a power of two."""
    delay_slots: int
    """The number in each of the two rings that pass rows to a later stage, a power of two."""


class Pipeline(NamedTuple):
    grid: TileGrid
    rings: RingLayout
    buffers: Pointer
    start_time: int
    stop_time: int
    """The times of the rows that the worker writes."""


class Window(NamedTuple):
    length: int
    """The number of elements for which to call `sum_windows`: a row, or 0 if the pool is idle."""
    sources: RowPair
    carried: Pointer
    """Alternating vectors: the sum of the previous two rows' horizontal sums, and the last one."""


def compute_ring_layout(grid: TileGrid, pool_count: int, delay: int) -> RingLayout:
    """`delay` is the number of rows by which a stage's output is read after it is written."""
    plane_slots = 1 << (2 * grid.lag).bit_length() if grid.lag > 1 else 0
    delay_slots = 1 << (delay + 1).bit_length()
    # An odd number of vectors spreads the buffers over the cache's sets.
    vector_count = (grid.row_length + grid.pitch) // LANES + 3 | 1
    buffer_count = FIRST_RING + 2 * delay_slots + pool_count * (2 + plane_slots)
    return RingLayout(vector_count * LANES, buffer_count, pool_count, plane_slots, delay_slots)


@compile_helper
def start_pipeline(grid: TileGrid, rings: RingLayout, buffers: Pointer, tile: Tile) -> Pipeline:
    start, last = tile.start_row, tile.stop_row - 1
    pipeline = Pipeline(
        grid, rings, buffers, start + start // grid.height, last + last // grid.height + 1
    )
    for pool in range(rings.pool_count if grid.lag else 0):
        carried = _get_pool_buffer(pipeline, pool, 0)
        for i in range(0, 2 * (grid.row_length + LANES), LANES):
            store(carried, i, load(buffers, 0))
    return pipeline


@compile_helper
def get_time_range(pipeline: Pipeline) -> tuple[int, int, int]:
    """Steps begin at even times, so that every worker adds a row's terms in the same order."""
    reach = pipeline.rings.pool_count * pipeline.grid.lag
    return max(0, pipeline.start_time - reach) & -2, pipeline.stop_time + reach, 2


@compile_helper
def find_row(pipeline: Pipeline, time: int, halo: int) -> int:
    """Return the tile's row, or -1 if it is padding or over `halo` pools from the worker's rows."""
    grid = pipeline.grid
    if not pipeline.start_time - halo * grid.lag <= time < pipeline.stop_time + halo * grid.lag:
        return -1
    if time < grid.height or grid.row_count == grid.height:
        return time if 0 <= time < grid.height else -1
    plane, row = divmod(time, grid.height + 1)
    return time - plane if row < grid.height and plane * grid.height < grid.row_count else -1


@compile_helper
def get_buffer(pipeline: Pipeline, index: int) -> Pointer:
    return offset_pointer(pipeline.buffers, index * pipeline.rings.buffer_size)


@compile_helper
def get_buffer_pair(pipeline: Pipeline, index: int) -> RowPair:
    return get_buffer(pipeline, index), get_buffer(pipeline, index + 1)


@compile_helper
def get_delayed_rows(pipeline: Pipeline, ring: int, time: int) -> RowPair:
    """Return the ring's buffers for `time` and `time + 1`."""
    slots = pipeline.rings.delay_slots
    first = get_buffer(pipeline, FIRST_RING + ring * slots + (time & (slots - 1)))
    return first, get_buffer(pipeline, FIRST_RING + ring * slots + ((time + 1) & (slots - 1)))


@compile_helper
def _get_pool_buffer(pipeline: Pipeline, pool: int, index: int) -> Pointer:
    rings = pipeline.rings
    first = FIRST_RING + 2 * rings.delay_slots + pool * (2 + rings.plane_slots)
    return get_buffer(pipeline, first + index)


@compile_function
def _sum_planes(pipeline: Pipeline, pool: int, time: int, source: Pointer, out: Pointer) -> None:
    """Add the same row of the two previous planes.

    The noise pool squares its input, so it gets the root of the sum of squares.
    """
    grid, mask = pipeline.grid, pipeline.rings.plane_slots - 1
    halo, zeros = pipeline.rings.pool_count - pool, get_buffer(pipeline, ZEROS)
    saved, older = _get_pool_buffer(pipeline, pool, 2 + (time & mask)), (zeros, zeros)
    for earlier in time - grid.height - 1, time - 2 * grid.height - 2:
        if find_row(pipeline, earlier, halo) >= 0:
            older = older[1], _get_pool_buffer(pipeline, pool, 2 + (earlier & mask))
    squared = pool == NOISE_POOL
    for i in range(0, grid.row_length, LANES):
        value = load(source, i) * load(source, i) if squared else load(source, i)
        total = value + load(older[0], i) + load(older[1], i)
        store(saved, i, value)
        store(out, i, sqrt_lanes(total) if squared else total)


@compile_helper
def open_window(pipeline: Pipeline, pool: int, time: int, rows: RowPair) -> Window:
    """Give `pool` the rows of `time` and `time + 1`. The centers are `lag` rows earlier."""
    grid, zeros = pipeline.grid, get_buffer(pipeline, ZEROS)
    halo, carried = pipeline.rings.pool_count - pool, _get_pool_buffer(pipeline, pool, 0)
    stop_time = min(pipeline.stop_time + (halo - 1) * grid.lag, grid.time_count) + grid.lag
    if not max(0, pipeline.start_time - halo * grid.lag) - 1 <= time < stop_time:
        return Window(0, rows, carried)
    sources = rows
    for index in range(2):
        source = zeros
        if find_row(pipeline, time + index, halo) >= 0:
            source = rows[index]
            store(source, grid.row_length, load(zeros, 0))  # The last vector may overrun the row.
        if grid.lag > 1:
            out = get_buffer(pipeline, PLANE_SUMS + index)
            _sum_planes(pipeline, pool, time + index, source, out)
            source = out
        sources = sources[1], source
    return Window(grid.row_length, sources, carried)


@compile_helper
def _sum_adjacent(source: Pointer, i: int, pitch: int, squared: bool) -> Lanes:
    left, middle, right = load(source, i - pitch), load(source, i), load(source, i + pitch)
    return left * left + middle * middle + right * right if squared else left + middle + right


@compile_helper
def sum_windows(
    grid: TileGrid, sources: RowPair, carried: Pointer, i: int, squared: bool
) -> tuple[Lanes, Lanes]:
    """Return two rows' neighborhood sums for elements `i` to `i + 15`, or those of the squares."""
    first = _sum_adjacent(sources[0], i, grid.pitch, squared)
    if not grid.lag:  # A sequence has one row.
        return first, first
    second = _sum_adjacent(sources[1], i, grid.pitch, squared)
    both = first + second
    sums = load(carried, 2 * i) + first, load(carried, 2 * i + LANES) + both
    store(carried, 2 * i, both)
    store(carried, 2 * i + LANES, second)
    return sums


@compile_helper
def _copy_values(source: Pointer, out: Pointer, start: int, stop: int, length: int) -> None:
    for i in range(start, stop, LANES):
        store(out, i, load(source, i, length - i))


@compile_helper
def _subtract_pool(
    grid: TileGrid,
    sources: RowPair,
    carried: Pointer,
    centers: RowPair,
    residuals: RowPair,
    upcoming: Pointer,
    start: int,
    stop: int,
) -> None:
    for i in range(start, stop, LANES):
        prefetch(upcoming, i)
        values = load(centers[0], i, stop - i), load(centers[1], i, stop - i)
        sums = sum_windows(grid, sources, carried, i, False)
        store(residuals[0], i, values[0] - sums[0] * grid.window_weight)
        store(residuals[1], i, values[1] - sums[1] * grid.window_weight)


@compile_helper
def _locate_rows(pipeline: Pipeline, x: Pointer, time: int, halo: int) -> RowPair:
    """Return the rows of `time` and `time + 1`, with row 0 in place of one that is not needed."""
    length = pipeline.grid.row_length
    first = offset_pointer(x, max(0, find_row(pipeline, time, halo)) * length)
    return first, offset_pointer(x, max(0, find_row(pipeline, time + 1, halo)) * length)


@compile_helper
def advance_noise(pipeline: Pipeline, time: int, x: Pointer, upcoming: Pointer) -> None:
    """Read two rows from `time`. Write R = x - pool(x), and V = pool(R²) to the scratch buffers.

    The two rows at `upcoming` are prefetched.
    """
    grid, scratch = pipeline.grid, get_buffer_pair(pipeline, SCRATCH)
    length, pitch, halo = grid.row_length, grid.pitch, pipeline.rings.pool_count
    rows = find_row(pipeline, time, halo), find_row(pipeline, time + 1, halo)
    sources = _locate_rows(pipeline, x, time, halo)
    # From `start` to `stop`, no neighbor is padding, so long rows are read without a copy.
    start = stop = 0
    if min(rows) >= 0 and grid.lag == 1 and length > MIN_UNCOPIED_WIDTH * (pitch + LANES):
        start, stop = round_up_to_lanes(pitch), (length - pitch) // LANES * LANES
    for index in range(2):
        if rows[index] >= 0:
            _copy_values(sources[index], scratch[index], 0, start and start + pitch, length)
            _copy_values(sources[index], scratch[index], stop - start, length, length)

    window = open_window(pipeline, INPUT_POOL, time, scratch)
    centers = _locate_rows(pipeline, x, time - grid.lag, halo - 1)
    residuals = get_delayed_rows(pipeline, RESIDUALS, time - grid.lag)
    operands = window.carried, centers, residuals, upcoming
    if start:
        _subtract_pool(grid, window.sources, *operands, 0, start)
        _subtract_pool(grid, sources, *operands, start, stop)
    _subtract_pool(grid, window.sources, *operands, stop, window.length)

    window = open_window(pipeline, NOISE_POOL, time - grid.lag, residuals)
    for i in range(0, window.length, LANES):
        prefetch(upcoming, length + i)
        sums = sum_windows(grid, window.sources, window.carried, i, True)
        store(scratch[0], i, sums[0] * grid.window_weight)
        store(scratch[1], i, sums[1] * grid.window_weight)
