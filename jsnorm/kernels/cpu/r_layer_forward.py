"""R-LayerNorm's forward pass over tiles."""

from math import log, sqrt
from typing import Any

from jsnorm.kernels.cpu.chunk_claims import get_first_chunks, get_next_chunks
from jsnorm.kernels.cpu.r_layer_band_passes import normalize_bands
from jsnorm.kernels.cpu.r_layer_bands import BandLayout
from jsnorm.kernels.cpu.r_layer_row_passes import normalize_rows
from jsnorm.kernels.cpu.r_layer_rows import RingLayout
from jsnorm.kernels.cpu.r_layer_stages import (
    BufferLayout,
    Workspace,
    add_to_total,
    flush_totals,
    get_period_size,
    get_tile_sum,
    open_workspace,
    repeat_terms,
)
from jsnorm.kernels.cpu.runtime import compile_function, dispatch_on_layout, parallelize
from jsnorm.kernels.cpu.simd import (
    LANES,
    Pointer,
    load,
    load_scalar,
    mask_lanes,
    offset_pointer,
    prefetch,
    splat,
    to_float64,
)
from jsnorm.kernels.cpu.tiles import (
    Tile,
    TileGrid,
    get_last_round,
    get_tile_data,
    get_tile_range,
    get_upcoming,
    load_transposed,
    locate_chunk,
    locate_tile,
    store_transposed,
)

PREFETCH_DISTANCE = 1024
BLOCK_PERIODS = 32
"""Channels are summed in blocks of this many periods, which stay in the L1 cache."""


@compile_function
def _sum_deviations(
    grid: TileGrid, tile: Tile, x: Pointer, space: Workspace, sums: Pointer
) -> None:
    """Sum d and d² by chunk, where d is the difference from the channel's first value.

    That center avoids cancellation under a large mean.
    """
    for c in range(grid.pitch):
        space.terms[c] = load_scalar(x, c)
    repeat_terms(grid, space.terms, 1)
    size, block_size = get_period_size(grid), BLOCK_PERIODS * grid.period
    # In reverse order, so that the first rows are in the cache for the next pass.
    for chunk in range(tile.stop_chunk - 1, tile.start_chunk - 1, -1):
        offset, length = locate_chunk(grid, chunk)
        values = offset_pointer(x, offset)
        for start in range(0, length, block_size):
            # The hardware prefetcher does not predict access by phase.
            upcoming = start + max(block_size, PREFETCH_DISTANCE)
            for phase in range(0, grid.period, LANES):
                center, total, squares = load(space.terms, phase), splat(0.0), splat(0.0)
                i, stop = start + phase, min(start + block_size, length)
                while i < stop:
                    prefetch(values, upcoming)
                    if length - i >= LANES:
                        difference = load(values, i) - center
                    else:
                        difference = mask_lanes(load(values, i, length - i) - center, length - i)
                    deviation = to_float64(difference)
                    total, squares = total + deviation, squares + deviation * deviation
                    i, upcoming = i + grid.period, upcoming + LANES
                add_to_total(space.totals, phase, total)
                add_to_total(space.totals, size + phase, squares)
        flush_totals(grid, tile, chunk, space.totals, 2, sums)


@compile_function
def _compute_terms(
    grid: TileGrid,
    tile: Tile,
    x: Pointer,
    parameters: tuple[Pointer, ...],
    eps: float,
    sums: Pointer,
    terms: Pointer,
) -> None:
    """Write each channel's mean, gain and shift to `terms`, and save its statistics."""
    (weight, bias, _, statistics), size = parameters, get_period_size(grid)
    feature, scale = tile.plane % grid.feature_count, 1 / grid.position_count
    for c in range(tile.channel_count):
        offset = get_tile_sum(grid, sums, tile, 0, c) * scale
        var = abs(get_tile_sum(grid, sums, tile, 1, c) * scale - offset * offset)
        mean, rstd = load_scalar(x, c) + offset, 1.0 / sqrt(var + eps)
        terms[c], terms[size + c], terms[2 * size + c] = mean, weight[feature] * rstd, bias[feature]
        if tile.start_row == 0:
            statistics[tile.plane + c], statistics[grid.plane_count + tile.plane + c] = mean, rstd
        feature = feature + 1 if feature + 1 < grid.feature_count else 0
    repeat_terms(grid, terms, 3)


_normalize_tile = dispatch_on_layout({RingLayout: normalize_rows, BandLayout: normalize_bands})


@parallelize
def normalize_tiles(
    worker: int,
    worker_count: int,
    round_index: int,
    grid: TileGrid,
    layout: BufferLayout,
    types: Any,
    tensors: tuple[Pointer, ...],
    parameters: tuple[Pointer, ...],
    eps: float,
    scratch: int,
    claims: Pointer,
    sums: Pointer,
) -> None:
    x, y = tensors
    space = open_workspace(grid, layout, types, scratch, worker, round_index == 0)
    staging = space.staging[0]
    uses_claims = grid.uses_claims and round_index == 1
    chunks = get_first_chunks(grid, claims, uses_claims, worker, worker_count)
    while chunks.start < chunks.stop:
        for number in range(*get_tile_range(grid, chunks)):
            tile = locate_tile(grid, number, chunks)
            source = get_tile_data(grid, x, tile, staging)
            if round_index == 0:
                load_transposed(grid, x, tile, staging)
                _sum_deviations(grid, tile, source, space, sums)
            if round_index == get_last_round(grid, tile):
                _compute_terms(grid, tile, source, parameters, eps, sums, space.terms)
                _normalize_tile(
                    layout,
                    grid,
                    tile,
                    (source, get_tile_data(grid, y, tile, staging)),
                    (get_upcoming(grid, x, tile), get_upcoming(grid, y, tile)),
                    space,
                    parameters[2][0] * log(2),
                )
                store_transposed(grid, y, tile, staging)
        chunks = get_next_chunks(grid, claims, uses_claims, chunks)
