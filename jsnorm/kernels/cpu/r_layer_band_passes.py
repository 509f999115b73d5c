"""R-LayerNorm's forward and backward pass over the bands of a tile.

A worker that starts inside a tile first runs earlier bands, whose output it discards, to obtain
the carried values.
"""

from math import log

from jsnorm.kernels.cpu.r_layer_bands import (
    CARRY_PREFETCH_DISTANCE,
    FIELD,
    FIRST_FREE_FIELD,
    NOISE,
    PREFETCH_DISTANCE,
    RESIDUAL_WEIGHT,
    ROWS,
    STATE_SIZE,
    Band,
    BandLayout,
    Rows,
    compute_band_entropy,
    estimate_noise,
    find_band,
    locate_rows,
    slide_window,
    start_band,
    subtract_centers,
)
from jsnorm.kernels.cpu.r_layer_stages import (
    MAX_PARTIAL_TERMS,
    SUM_COUNT,
    Workspace,
    clear_values,
    damp_values,
    differentiate_damping,
    flush_partial_sums,
    flush_totals,
)
from jsnorm.kernels.cpu.runtime import compile_function, compile_helper
from jsnorm.kernels.cpu.simd import LANES, Pointer, load, offset_pointer, prefetch, store
from jsnorm.kernels.cpu.tiles import Tile, TileGrid

FORWARD_CARRIED_ROWS, BACKWARD_CARRIED_ROWS = 2, 8
CARRIED_Q, CARRIED_T, CARRIED_GRADIENT = 2 * LANES, 4 * LANES, 6 * LANES
"""Offsets among a vector's carried values, after the residuals."""
NOISE_GRADIENT_SUMS, RESIDUAL_GRADIENT_SUMS = FIRST_FREE_FIELD, FIRST_FREE_FIELD + 2 * FIELD
DELAY_RING = FIRST_FREE_FIELD + 4 * FIELD
"""Three slots, which delay a field of residuals and a field of q by two columns."""


@compile_helper
def _normalize_column(
    grid: TileGrid, band: Band, column: int, outputs: Rows, terms: Pointer, lambda_per_bit: float
) -> None:
    i, stop, state = column * grid.pitch, (column + 1) * grid.pitch, band.states
    while i < stop:
        mean, gain, shift = load(terms, 0), load(terms, grid.pitch), load(terms, 2 * grid.pitch)
        for row in range(ROWS):
            prefetch(outputs[row], i + PREFETCH_DISTANCE)
            centered, entropy = load(band.inputs[row], i) - mean, load(state, NOISE + row * LANES)
            store(outputs[row], i, damp_values(centered, entropy, lambda_per_bit) * gain + shift)
        i, state, terms = i + LANES, offset_pointer(state, STATE_SIZE), offset_pointer(terms, LANES)


@compile_function
def normalize_bands(
    layout: BandLayout,
    grid: TileGrid,
    tile: Tile,
    tensors: tuple[Pointer, Pointer],
    _upcoming: tuple[Pointer, Pointer],
    space: Workspace,
    lambda_per_bit: float,
) -> None:
    (x, y), first_band = tensors, find_band(tile.start_row, 0)
    for number in range(
        first_band if tile.is_resumed else max(0, first_band - 1), find_band(tile.stop_row, 0)
    ):
        band = start_band(layout, grid, x, ROWS * number - 1, space)
        outputs = locate_rows(grid, y, ROWS * number - 1, space.discarded)
        for column in range(grid.row_length // grid.pitch + 2):
            estimate_noise(grid, band, column, FORWARD_CARRIED_ROWS, None)
            if number >= first_band and column >= 2:
                compute_band_entropy(grid, band, column, NOISE)
                _normalize_column(grid, band, column - 2, outputs, space.terms, lambda_per_bit)


@compile_helper
def _differentiate_column(
    grid: TileGrid,
    band: Band,
    column: int,
    grad_y: Rows,
    q_offset: int,
    space: Workspace,
    lambda_per_bit: float,
) -> None:
    """Replace V by t and the entropy by q, and add to the partial sums."""
    i, stop, state, pitch = column * grid.pitch, (column + 1) * grid.pitch, band.states, grid.pitch
    means, sums = space.terms, space.partial_sums
    while i < stop:
        q_rows, grad_sum, q_sum = offset_pointer(state, q_offset), load(sums, 0), load(sums, pitch)
        product_sum, lambda_sum = load(sums, 2 * pitch), load(sums, 3 * pitch)
        for row in range(ROWS):
            prefetch(grad_y[row], i + PREFETCH_DISTANCE)
            offset, grad = row * LANES, load(grad_y[row], i)
            centered, entropy = load(band.inputs[row], i) - load(means, 0), load(q_rows, offset)
            q, t, product, lambda_term = differentiate_damping(
                grad, centered, load(state, NOISE + offset), entropy, lambda_per_bit
            )
            store(state, NOISE + offset, t)
            store(q_rows, offset, q)
            grad_sum, q_sum = grad_sum + grad, q_sum + q
            product_sum, lambda_sum = product_sum + product, lambda_sum + lambda_term
        store(sums, 0, grad_sum)
        store(sums, pitch, q_sum)
        store(sums, 2 * pitch, product_sum)
        store(sums, 3 * pitch, lambda_sum)
        i, state = i + LANES, offset_pointer(state, STATE_SIZE)
        means, sums = offset_pointer(means, LANES), offset_pointer(sums, LANES)


@compile_helper
def _differentiate_pools(
    grid: TileGrid, band: Band, column: int, outputs: Rows, slot: int, factor: float
) -> None:
    """Write q + dR - pool(dR), which lags t by two rows and `column` by four columns."""
    i, state = max(0, column - 4) * grid.pitch, band.states
    stop = i + grid.pitch
    carried = offset_pointer(band.carried, BACKWARD_CARRIED_ROWS * column * grid.pitch)
    while i < stop:
        for offset in range(CARRIED_Q, BACKWARD_CARRIED_ROWS * LANES, LANES):
            prefetch(carried, CARRY_PREFETCH_DISTANCE + offset)
        t_sums = offset_pointer(state, NOISE_GRADIENT_SUMS)
        grad_sums = offset_pointer(state, RESIDUAL_GRADIENT_SUMS)
        residuals, q = offset_pointer(state, slot), offset_pointer(carried, CARRIED_Q)
        t_above = load(carried, CARRIED_T), load(carried, CARRIED_T + LANES)
        grads_above = load(carried, CARRIED_GRADIENT), load(carried, CARRIED_GRADIENT + LANES)
        for row in range(0, ROWS, 2):
            upper, lower = row * LANES, (row + 1) * LANES
            t = load(state, NOISE + upper), load(state, NOISE + lower)
            shared = t_above[1] + t[0]
            grads = (
                slide_window(t_sums, column, row, shared + t_above[0]) * load(residuals, upper),
                slide_window(t_sums, column, row + 1, shared + t[1]) * load(residuals, lower),
            )
            differences = subtract_centers(grad_sums, row, grads_above + grads)
            for index in range(2):
                prefetch(outputs[row + index], i + PREFETCH_DISTANCE)
                store(outputs[row + index], i, differences[index] * factor + load(q, index * LANES))
            t_above, grads_above, q = t, grads, offset_pointer(residuals, FIELD + upper)
        for index in range(2):
            store(carried, CARRIED_Q + index * LANES, load(q, index * LANES))
            store(carried, CARRIED_T + index * LANES, t_above[index])
            store(carried, CARRIED_GRADIENT + index * LANES, grads_above[index])
        i, state = i + LANES, offset_pointer(state, STATE_SIZE)
        carried = offset_pointer(carried, BACKWARD_CARRIED_ROWS * LANES)


@compile_function
def _differentiate_band(
    layout: BandLayout,
    grid: TileGrid,
    row: int,
    tensors: tuple[Pointer, Pointer, Pointer],
    space: Workspace,
    lambda_value: float,
    lead: int,
) -> None:
    """`lead` is the number of bands until the worker's first one, or 0 for its own bands."""
    (x, grad_y, grad_x), width = tensors, grid.row_length // grid.pitch
    band = start_band(layout, grid, x, row, space)
    grads = locate_rows(grid, grad_y, row, space.zeros)
    discarded = space.discarded, space.discarded, space.discarded, space.discarded
    outputs = discarded if lead else locate_rows(grid, grad_x, row - 2, space.discarded)
    lambda_per_bit, factor = lambda_value * log(2), -2 * lambda_value * RESIDUAL_WEIGHT
    slots = DELAY_RING, DELAY_RING + 2 * FIELD, DELAY_RING + 4 * FIELD
    for column in range(width + 4):
        slots = slots[1], slots[2], slots[0]
        if column < width + 2:
            estimate_noise(grid, band, column, BACKWARD_CARRIED_ROWS, slots[0])
        if column < 2 or lead == 2:
            continue
        if column < width + 2:
            q_offset = slots[0] + FIELD
            compute_band_entropy(grid, band, column, q_offset)
            _differentiate_column(grid, band, column - 2, grads, q_offset, space, lambda_per_bit)
        else:
            for state in range(0, grid.pitch // LANES * STATE_SIZE, STATE_SIZE):
                clear_values(offset_pointer(band.states, state + NOISE), FIELD)
        targets = outputs if column >= 4 else discarded
        _differentiate_pools(grid, band, column, targets, slots[1], factor)
        if (width + 3 - column) % (MAX_PARTIAL_TERMS // ROWS) == 0:
            flush_partial_sums(grid, space, not lead)


@compile_function
def differentiate_bands(
    layout: BandLayout,
    grid: TileGrid,
    tile: Tile,
    tensors: tuple[Pointer, Pointer, Pointer],
    _upcoming: tuple[Pointer, Pointer, Pointer],
    space: Workspace,
    lambda_value: float,
    sums: Pointer,
) -> None:
    """Write q + dR - pool(dR), where dR is divided by the channel's gain, and the chunks' sums."""
    first_band = find_band(tile.start_row, 2)
    number = first_band if tile.is_resumed else max(0, first_band - 2)
    for chunk in range(tile.start_chunk, tile.stop_chunk):
        while number < find_band(min((chunk + 1) * grid.chunk_rows, grid.height), 2):
            lead = max(0, first_band - number)
            _differentiate_band(layout, grid, ROWS * number - 1, tensors, space, lambda_value, lead)
            number += 1
        flush_totals(grid, tile, chunk, space.totals, SUM_COUNT, sums)
