"""The bands of rows in which R-LayerNorm traverses a 2D tile whose rows exceed the L1 cache.

A band advances column by column. Each pool lags one row and one column behind its input, sums
vertically in registers, and keeps the sums of two columns in a small state. Only two rows of each
intermediate value are carried to the next band.

Band `n` damps the rows from `ROWS * n - 1`. Padding is read from a row of zeros.
"""

from typing import NamedTuple

from jsnorm.kernels.cpu.elementary import log2_1p
from jsnorm.kernels.cpu.r_layer_stages import Workspace, clear_values
from jsnorm.kernels.cpu.runtime import compile_helper
from jsnorm.kernels.cpu.simd import LANES, Lanes, Pointer, load, offset_pointer, prefetch, store
from jsnorm.kernels.cpu.tiles import TileGrid

MIN_BAND_PITCH = 32
MIN_BAND_SIDE = 48
"""Smaller tiles gain less than the additional rows and columns at their edges cost."""
ROWS = 4
FIELD = ROWS * LANES
"""The number of values that a band has for one vector of channels in one column."""
STATE_SIZE = 15 * FIELD
"""The number of values that each vector of channels keeps between columns."""
INPUT_SUMS, NOISE_SUMS, NOISE, FIRST_FREE_FIELD = 0, 2 * FIELD, 4 * FIELD, 5 * FIELD
"""Offsets in a vector's state. A pool's sums take two fields."""
RESIDUAL_WEIGHT = -1 / 27
"""Scales a window's sum less nine times its center to R / 3, whose squares sum to V."""
PREFETCH_DISTANCE = 128
CARRY_PREFETCH_DISTANCE = 512

Rows = tuple[Pointer, ...]


class BandLayout(NamedTuple):
    buffer_size: int
    buffer_count: int
    carried_rows: int
    """The first buffers, which hold the carried values, interleaved by vector."""


class Band(NamedTuple):
    inputs: Rows
    """The `ROWS` rows that the band damps, and the next two."""
    zeros: Pointer
    weights: Pointer
    """A field of zeros, then one of `RESIDUAL_WEIGHT` for the rows inside the tile."""
    states: Pointer
    carried: Pointer


def prefers_bands(grid: TileGrid) -> bool:
    side = min(grid.height, grid.row_length // grid.pitch)
    is_supported = grid.lag == 1 and grid.pitch % LANES == 0
    return is_supported and grid.pitch >= MIN_BAND_PITCH and side >= MIN_BAND_SIDE


def compute_band_layout(grid: TileGrid, carried_rows: int) -> BandLayout:
    buffer_size = grid.row_length + 4 * grid.pitch
    state_buffers = -(-(2 * FIELD + grid.pitch // LANES * STATE_SIZE) // buffer_size)
    return BandLayout(buffer_size, carried_rows + state_buffers, carried_rows)


@compile_helper
def find_band(row: int, delay: int) -> int:
    """Return the band at which the chunks before `row` end, if the output lags by `delay` rows."""
    return row and (row + delay) // ROWS + 1


@compile_helper
def _locate_row(grid: TileGrid, data: Pointer, row: int, padding: Pointer) -> Pointer:
    return offset_pointer(data, row * grid.row_length) if 0 <= row < grid.height else padding


@compile_helper
def locate_rows(grid: TileGrid, data: Pointer, row: int, padding: Pointer) -> Rows:
    """Return `ROWS` rows from `row`, with `padding` for those outside the tile."""
    return (
        _locate_row(grid, data, row, padding),
        _locate_row(grid, data, row + 1, padding),
        _locate_row(grid, data, row + 2, padding),
        _locate_row(grid, data, row + 3, padding),
    )


@compile_helper
def start_band(layout: BandLayout, grid: TileGrid, x: Pointer, row: int, space: Workspace) -> Band:
    carried_size = layout.carried_rows * layout.buffer_size
    if row < 0:
        clear_values(space.buffers, carried_size)
    weights = offset_pointer(space.buffers, carried_size)
    for index in range(ROWS):
        weight = load(weights, 0) + RESIDUAL_WEIGHT * (row + index + 1 < grid.height)
        store(weights, FIELD + index * LANES, weight)
    below = locate_rows(grid, x, row + ROWS, space.zeros)[:2]
    inputs = locate_rows(grid, x, row, space.zeros) + below
    return Band(inputs, space.zeros, weights, offset_pointer(weights, 2 * FIELD), space.buffers)


@compile_helper
def slide_window(sums: Pointer, column: int, row: int, column_sum: Lanes) -> Lanes:
    """Return the sum of the window that ends in `column`. The two fields of `sums` alternate."""
    older = (column & 1) * FIELD
    previous, sums = offset_pointer(sums, FIELD - older), offset_pointer(sums, older)
    total = column_sum + load(previous, row * LANES) + load(sums, row * LANES)
    store(sums, row * LANES, column_sum)
    return total


@compile_helper
def _subtract_center(sums: Pointer, row: int, column_sum: Lanes, center: Lanes) -> Lanes:
    """The first field of `sums` has the next result without its last column."""
    offset = row * LANES
    total = column_sum + load(sums, offset)
    store(sums, offset, column_sum - 9.0 * center + load(sums, FIELD + offset))
    store(sums, FIELD + offset, column_sum)
    return total


@compile_helper
def subtract_centers(sums: Pointer, row: int, values: tuple[Lanes, ...]) -> tuple[Lanes, Lanes]:
    """Return two rows' window sums less nine times their centers, given four rows' `values`."""
    shared = values[1] + values[2]
    return (
        _subtract_center(sums, row, shared + values[0], values[1]),
        _subtract_center(sums, row + 1, shared + values[3], values[2]),
    )


@compile_helper
def _advance_two_rows(
    state: Pointer,
    column: int,
    row: int,
    weights: Pointer,
    values: tuple[Lanes, ...],
    above: tuple[Lanes, Lanes],
) -> tuple[Lanes, Lanes]:
    """Write V for two rows. Return the two new residuals, which follow those `above`."""
    first, second = subtract_centers(offset_pointer(state, INPUT_SUMS), row, values)
    first, second = first * load(weights, row * LANES), second * load(weights, (row + 1) * LANES)
    shared, sums = above[1] * above[1] + first * first, offset_pointer(state, NOISE_SUMS)
    upper, lower = above[0] * above[0] + shared, second * second + shared
    store(state, NOISE + row * LANES, slide_window(sums, column, row, upper))
    store(state, NOISE + (row + 1) * LANES, slide_window(sums, column, row + 1, lower))
    return first, second


@compile_helper
def estimate_noise(
    grid: TileGrid, band: Band, column: int, carried_rows: int, residual_offset: int | None
) -> None:
    """Read `column`, and write V for the column two before it.

    The residuals, which lag one column and begin one row above V, go to `residual_offset`.
    """
    i, stop, state, zeros = column * grid.pitch, (column + 1) * grid.pitch, band.states, band.zeros
    rows = band.inputs if i < grid.row_length else (zeros, zeros, zeros, zeros, zeros, zeros)
    weights = offset_pointer(band.weights, FIELD * (0 < i <= grid.row_length))
    while i < stop:
        carried = offset_pointer(band.carried, carried_rows * i)
        prefetch(carried, CARRY_PREFETCH_DISTANCE)
        prefetch(carried, CARRY_PREFETCH_DISTANCE + LANES)
        above = load(carried, 0), load(carried, LANES)
        top, middle = (load(rows[0], i), load(rows[1], i)), (load(rows[2], i), load(rows[3], i))
        residuals = _advance_two_rows(state, column, 0, weights, top + middle, above)
        if residual_offset is not None:
            for index in range(2):
                store(state, residual_offset + index * LANES, above[index])
                store(state, residual_offset + (index + 2) * LANES, residuals[index])
        bottom = load(rows[4], i), load(rows[5], i)
        residuals = _advance_two_rows(state, column, 2, weights, middle + bottom, residuals)
        store(carried, 0, residuals[0])
        store(carried, LANES, residuals[1])
        i, state = i + LANES, offset_pointer(state, STATE_SIZE)


@compile_helper
def compute_band_entropy(grid: TileGrid, band: Band, column: int, entropy_offset: int) -> None:
    """Write log2(1 + V) to `entropy_offset` in each state. This loop has time to prefetch."""
    i, stop, state = column * grid.pitch, (column + 1) * grid.pitch, band.states
    while i < stop:
        for row in range(ROWS):
            prefetch(band.inputs[row + 2], i + PREFETCH_DISTANCE)
            if row < 2:
                prefetch(band.inputs[row], i + PREFETCH_DISTANCE)
            store(state, entropy_offset + row * LANES, log2_1p(load(state, NOISE + row * LANES)))
        i, state = i + LANES, offset_pointer(state, STATE_SIZE)
