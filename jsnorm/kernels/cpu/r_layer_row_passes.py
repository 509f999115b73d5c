"""R-LayerNorm's forward and backward pass over the rows of a tile.

Short loops are faster than a long one, whose iterations the CPU cannot overlap. Each prefetches at
most one row, because more requests at once would stall it. All stages are inlined, since passing a
`Pipeline` costs as much as a short row.
"""

from math import log

from jsnorm.kernels.cpu.elementary import log2_1p
from jsnorm.kernels.cpu.r_layer_rows import (
    NOISE_GRADIENT_POOL,
    RESIDUAL_GRADIENT_POOL,
    RESIDUALS,
    SCRATCH,
    Pipeline,
    RingLayout,
    advance_noise,
    find_row,
    get_buffer,
    get_buffer_pair,
    get_delayed_rows,
    get_time_range,
    open_window,
    start_pipeline,
    sum_windows,
)
from jsnorm.kernels.cpu.r_layer_stages import (
    MAX_PARTIAL_TERMS,
    SUM_COUNT,
    Workspace,
    damp_values,
    differentiate_damping,
    flush_partial_sums,
    flush_totals,
    get_period_size,
)
from jsnorm.kernels.cpu.runtime import compile_function, compile_helper
from jsnorm.kernels.cpu.simd import LANES, Pointer, load, offset_pointer, prefetch, store
from jsnorm.kernels.cpu.tiles import Tile, TileGrid, count_writable

FORWARD_POOL_COUNT, BACKWARD_POOL_COUNT = 2, 4
BLOCK_SIZE = 512
"""Loops that need no neighbors of each other's results share blocks of this many values in L1."""
DAMPED = 1
"""The delay ring that holds log2(1 + V), then q = g / D, then q + dR."""


@compile_helper
def _compute_entropy(
    noise: Pointer, start: int, stop: int, entropy: Pointer, upcoming: Pointer
) -> None:
    """Write log2(1 + V) for a block of a row, and prefetch the first half of that of `upcoming`."""
    i, upcoming = start, offset_pointer(upcoming, start >> 1)
    while i < stop:  # LLVM unrolls a `range` here, and then has no registers for the constants.
        prefetch(upcoming, i >> 1)
        store(entropy, i, log2_1p(load(noise, i)))
        i += LANES


@compile_function
def normalize_rows(
    rings: RingLayout,
    grid: TileGrid,
    tile: Tile,
    tensors: tuple[Pointer, Pointer],
    upcoming: tuple[Pointer, Pointer],
    space: Workspace,
    lambda_per_bit: float,
) -> None:
    (x, y), terms, pipeline = tensors, space.terms, start_pipeline(grid, rings, space.buffers, tile)
    length, size = grid.row_length, get_period_size(grid)
    gains, shifts = offset_pointer(terms, size), offset_pointer(terms, 2 * size)
    for step_time in range(*get_time_range(pipeline)):
        advance_noise(pipeline, step_time, x, offset_pointer(upcoming[0], step_time * length))
        for index in range(2):
            time, noise = step_time + index - 2 * grid.lag, get_buffer(pipeline, SCRATCH + index)
            row = find_row(pipeline, time, 0)
            if row < 0:
                continue
            values, out = offset_pointer(x, row * length), offset_pointer(y, row * length)
            phase, limit = 0, count_writable(grid, tile, row)
            next_out = offset_pointer(upcoming[1], row * length)
            for start in range(0, length, BLOCK_SIZE):
                stop = min(start + BLOCK_SIZE, length)
                _compute_entropy(noise, start, stop, noise, next_out)
                for i in range(start, stop, LANES):
                    prefetch(next_out, (stop + i) >> 1)
                    centered = load(values, i, limit - i) - load(terms, phase)
                    damped = damp_values(centered, load(noise, i), lambda_per_bit)
                    store(out, i, damped * load(gains, phase) + load(shifts, phase), limit - i)
                    phase = phase + LANES if phase + LANES < size else 0


@compile_helper
def _differentiate_damping(
    grid: TileGrid,
    rows: tuple[Pointer, Pointer, Pointer, Pointer],
    upcoming: Pointer,
    space: Workspace,
    lambda_per_bit: float,
    is_own: bool,
    pending_count: int,
) -> int:
    """Write q, and replace V by t. If the row `is_own`, add its terms to the partial sums.

    `pending_count` is the number of values in the partial sums; return the new number.
    """
    x, grad_y, noise, damped = rows
    length, size, phase = grid.row_length, get_period_size(grid), 0
    # Sums in memory leave the registers to the arithmetic, and the access stays contiguous.
    grad_sums, q_sums = space.partial_sums, offset_pointer(space.partial_sums, size)
    product_sums, lambda_sums = offset_pointer(q_sums, size), offset_pointer(q_sums, 2 * size)
    for start in range(0, length, BLOCK_SIZE):
        stop = min(start + BLOCK_SIZE, length)
        _compute_entropy(noise, start, stop, damped, upcoming)
        for i in range(start, stop, LANES):
            prefetch(upcoming, (stop + i) >> 1)
            grad, values = load(grad_y, i, length - i), load(x, i, length - i)
            q, t, product, lambda_term = differentiate_damping(
                grad,
                values - load(space.terms, phase),
                load(noise, i),
                load(damped, i),
                lambda_per_bit,
            )
            store(noise, i, t)
            store(damped, i, q)
            store(grad_sums, phase, load(grad_sums, phase) + grad)
            store(q_sums, phase, load(q_sums, phase) + q)
            store(product_sums, phase, load(product_sums, phase) + product)
            store(lambda_sums, phase, load(lambda_sums, phase) + lambda_term)
            phase = phase + LANES if phase + LANES < size else 0
        pending_count += stop - start
        if pending_count >= MAX_PARTIAL_TERMS * min(size, length) or (
            stop == length and not is_own
        ):
            flush_partial_sums(grid, space, is_own)
            pending_count = 0
    return pending_count


@compile_helper
def _differentiate_pools(
    pipeline: Pipeline, tile: Tile, time: int, factor: float, targets: tuple[Pointer, ...]
) -> None:
    """Take t from the scratch buffers for `time` and `time + 1`, and write q + dR - pool(dR).

    `targets` are the input's gradient, a row for unneeded output, and two rows to prefetch.
    """
    grid, (grad_x, discarded, upcoming) = pipeline.grid, targets
    window = open_window(pipeline, NOISE_GRADIENT_POOL, time, get_buffer_pair(pipeline, SCRATCH))
    residuals = get_delayed_rows(pipeline, RESIDUALS, time - grid.lag)
    damped = get_delayed_rows(pipeline, DAMPED, time - grid.lag)
    for i in range(0, window.length, LANES):
        prefetch(upcoming, i)
        sums = sum_windows(grid, window.sources, window.carried, i, False)
        for index in range(2):
            grad = sums[index] * (load(residuals[index], i) * factor)
            store(residuals[index], i, grad)
            store(damped[index], i, load(damped[index], i) + grad)

    window = open_window(pipeline, RESIDUAL_GRADIENT_POOL, time - grid.lag, residuals)
    time -= 2 * grid.lag
    damped, outputs = get_delayed_rows(pipeline, DAMPED, time), (discarded, discarded)
    limit = grid.row_length + LANES
    for row in find_row(pipeline, time, 0), find_row(pipeline, time + 1, 0):
        if row < 0:
            outputs = outputs[1], discarded
        else:
            outputs = outputs[1], offset_pointer(grad_x, row * grid.row_length)
            limit = count_writable(grid, tile, row)
    # Backward, since the first row's last vector may overrun into the second row.
    for i in range((window.length - 1) & -LANES, -1, -LANES):
        prefetch(upcoming, grid.row_length + i)
        sums = sum_windows(grid, window.sources, window.carried, i, False)
        first = load(damped[0], i) - sums[0] * grid.window_weight
        second = load(damped[1], i) - sums[1] * grid.window_weight
        store(outputs[0], i, first, limit - i)
        store(outputs[1], i, second, limit - i)


@compile_function
def differentiate_rows(
    rings: RingLayout,
    grid: TileGrid,
    tile: Tile,
    tensors: tuple[Pointer, Pointer, Pointer],
    upcoming: tuple[Pointer, Pointer, Pointer],
    space: Workspace,
    lambda_value: float,
    sums: Pointer,
) -> None:
    """Write q + dR - pool(dR), where dR is divided by the channel's gain, and the chunks' sums."""
    (x, grad_y, grad_x), length = tensors, grid.row_length
    pipeline = start_pipeline(grid, rings, space.buffers, tile)
    chunk, pending_count, factor = tile.start_chunk, 0, -2 * lambda_value * grid.window_weight
    for step_time in range(*get_time_range(pipeline)):
        advance_noise(pipeline, step_time, x, offset_pointer(upcoming[0], step_time * length))
        time = step_time - 2 * grid.lag
        for index in range(2):
            row = find_row(pipeline, time + index, 2)
            if row < 0:
                continue
            noise = get_buffer(pipeline, SCRATCH + index)
            damped = get_delayed_rows(pipeline, DAMPED, time)[index]
            offset, is_own = row * length, tile.start_row <= row < tile.stop_row
            rows = offset_pointer(x, offset), offset_pointer(grad_y, offset), noise, damped
            next_grad = offset_pointer(upcoming[1], offset)
            pending_count = _differentiate_damping(
                grid, rows, next_grad, space, lambda_value * log(2), is_own, pending_count
            )
            if is_own and row + 1 == min((chunk + 1) * grid.chunk_rows, tile.stop_row):
                flush_partial_sums(grid, space, True)
                flush_totals(grid, tile, chunk, space.totals, SUM_COUNT, sums)
                chunk, pending_count = chunk + 1, 0
        next_out = offset_pointer(upcoming[2], (time - 2 * grid.lag) * length)
        _differentiate_pools(pipeline, tile, time, factor, (grad_x, space.discarded, next_out))
