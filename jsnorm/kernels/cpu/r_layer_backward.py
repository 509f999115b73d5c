"""R-LayerNorm's backward pass over tiles. docs/norms.md derives it."""

from math import log
from typing import Any

from jsnorm.kernels.cpu.chunk_claims import get_first_chunks, get_next_chunks
from jsnorm.kernels.cpu.r_layer_band_passes import differentiate_bands
from jsnorm.kernels.cpu.r_layer_bands import BandLayout
from jsnorm.kernels.cpu.r_layer_row_passes import differentiate_rows
from jsnorm.kernels.cpu.r_layer_rows import RingLayout
from jsnorm.kernels.cpu.r_layer_stages import (
    SUM_COUNT,
    BufferLayout,
    get_period_size,
    get_tile_sum,
    open_workspace,
    repeat_terms,
)
from jsnorm.kernels.cpu.runtime import compile_function, dispatch_on_layout, parallelize
from jsnorm.kernels.cpu.simd import LANES, Pointer, load, offset_pointer, prefetch, store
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


@compile_function
def _compute_terms(
    grid: TileGrid,
    tile: Tile,
    parameters: tuple[Pointer, ...],
    sums: Pointer,
    terms: Pointer,
    grads: Pointer,
) -> None:
    """Write each channel's mean, slope, offset and gain, and its three parameters' gradients."""
    (weight, _, statistics), size = parameters, get_period_size(grid)
    feature, scale = tile.plane % grid.feature_count, 1 / grid.position_count
    for c in range(tile.channel_count):
        plane = tile.plane + c
        rstd = statistics[grid.plane_count + plane]
        gain, grad_weight = weight[feature] * rstd, get_tile_sum(grid, sums, tile, 2, c) * rstd
        terms[c], terms[size + c] = statistics[plane], grad_weight * scale * rstd
        terms[2 * size + c] = get_tile_sum(grid, sums, tile, 1, c) * scale
        terms[3 * size + c] = gain
        if tile.start_row == 0:
            grads[plane] = grad_weight
            grads[grid.plane_count + plane] = get_tile_sum(grid, sums, tile, 0, c)
            grads[2 * grid.plane_count + plane] = (
                -get_tile_sum(grid, sums, tile, 3, c) * gain * log(2)
            )
        feature = feature + 1 if feature + 1 < grid.feature_count else 0
    repeat_terms(grid, terms, SUM_COUNT)


@compile_function
def _add_moment_gradient(
    grid: TileGrid, tile: Tile, x: Pointer, grad_x: Pointer, terms: Pointer
) -> None:
    size = get_period_size(grid)
    slopes, offsets = offset_pointer(terms, size), offset_pointer(terms, 2 * size)
    gains = offset_pointer(terms, 3 * size)
    # In reverse order, because the last rows are still in the cache.
    for chunk in range(tile.stop_chunk - 1, tile.start_chunk - 1, -1):
        (offset, length), phase = locate_chunk(grid, chunk), 0
        values, out = offset_pointer(x, offset), offset_pointer(grad_x, offset)
        for i in range(0, length, LANES):
            prefetch(values, i + PREFETCH_DISTANCE)
            prefetch(out, i + PREFETCH_DISTANCE)
            grad, value = load(out, i, length - i), load(values, i, length - i)
            grad = grad - load(offsets, phase) - (value - load(terms, phase)) * load(slopes, phase)
            store(out, i, grad * load(gains, phase), length - i)
            phase = phase + LANES if phase + LANES < size else 0


_differentiate_tile = dispatch_on_layout(
    {RingLayout: differentiate_rows, BandLayout: differentiate_bands}
)


@parallelize
def differentiate_tiles(
    worker: int,
    worker_count: int,
    round_index: int,
    grid: TileGrid,
    layout: BufferLayout,
    types: Any,
    tensors: tuple[Pointer, ...],
    parameters: tuple[Pointer, ...],
    scratch: int,
    claims: Pointer,
    sums: Pointer,
    grads: Pointer,
) -> None:
    """`grads` receives the gradients of the weight, the bias and lambda for each plane."""
    (x, grad_y, grad_x), (_, noise_lambda, means) = tensors, parameters
    space = open_workspace(grid, layout, types, scratch, worker, round_index == 0)
    x_staging, grad_staging = space.staging
    uses_claims = grid.uses_claims and round_index == 0
    chunks = get_first_chunks(grid, claims, uses_claims, worker, worker_count)
    while chunks.start < chunks.stop:
        for number in range(*get_tile_range(grid, chunks)):
            tile = locate_tile(grid, number, chunks)
            source = get_tile_data(grid, x, tile, x_staging)
            target = get_tile_data(grid, grad_x, tile, grad_staging)
            if round_index == 0:
                load_transposed(grid, x, tile, x_staging)
                load_transposed(grid, grad_y, tile, grad_staging)
                for c in range(tile.channel_count):
                    space.terms[c] = means[tile.plane + c]
                repeat_terms(grid, space.terms, 1)
                upcoming = (
                    get_upcoming(grid, x, tile),
                    get_upcoming(grid, grad_y, tile),
                    get_upcoming(grid, grad_x, tile),
                )
                data = source, get_tile_data(grid, grad_y, tile, grad_staging), target
                _differentiate_tile(
                    layout, grid, tile, data, upcoming, space, noise_lambda[0], sums
                )
            if round_index == get_last_round(grid, tile):
                _compute_terms(grid, tile, parameters, sums, space.terms, grads)
                _add_moment_gradient(grid, tile, source, target, space.terms)
                store_transposed(grid, grad_x, tile, grad_staging)
        chunks = get_next_chunks(grid, claims, uses_claims, chunks)
