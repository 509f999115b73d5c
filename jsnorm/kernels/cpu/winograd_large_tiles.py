"""The transforms of Winograd's F(4x4, 3x3), which needs 36 multiplications instead of 144.

A tile is 4x4 output pixels, which depend on 6x6 input pixels. Blocks are as in `winograd_tiles`.
The interpolation points are 0, ±A, ±B and infinity. Rounding errors are about three times those
of 2x2 tiles, so training does not use these.
"""

from math import prod

import torch

from jsnorm.kernels.cpu.runtime import compile_helper
from jsnorm.kernels.cpu.simd import (
    LANES,
    Lanes,
    Pointer,
    load,
    offset_pointer,
    select_below,
    store,
    zeros_like,
)
from jsnorm.kernels.cpu.winograd_tiles import BLOCK_SIZE, ConvolutionShape, locate_tile_row

POINT_COUNT = 36
TILES_PER_BLOCK = 12
POINT_STRIDE = (TILES_PER_BLOCK + 1) * LANES
ROW_SIZE = (4 * TILES_PER_BLOCK + 3) * LANES
"""Between its two passes, a transform keeps six rows of this size in a spare block."""
A, B = 2 / 3, 3 / 2
_POINTS = 0, A, -A, B, -B
_KERNEL_TRANSFORM_ROWS = [
    *([p**k / prod(p - q for q in _POINTS if q != p) for k in range(3)] for p in _POINTS),
    [0, 0, 1],
]
WEIGHT_TRANSFORM = torch.kron(
    *[torch.tensor(_KERNEL_TRANSFORM_ROWS, dtype=torch.float64, device="cpu")] * 2
).float()


@compile_helper
def _store_points(d: tuple[Lanes, ...], out: Pointer, stride: int) -> None:
    """Transform six inputs along one axis. The formulas rely on A B = 1."""
    store(out, 0, d[0] + d[4] - (A * A + B * B) * d[2])
    store(out, 5 * stride, d[1] + d[5] - (A * A + B * B) * d[3])
    even, odd = d[4] - B * B * d[2], d[3] - B * B * d[1]
    store(out, stride, even + A * odd)
    store(out, 2 * stride, even - A * odd)
    even, odd = d[4] - A * A * d[2], d[3] - A * A * d[1]
    store(out, 3 * stride, even + B * odd)
    store(out, 4 * stride, even - B * odd)


@compile_helper
def _load_points(source: Pointer, stride: int) -> tuple[Lanes, ...]:
    first = load(source, 0), load(source, stride), load(source, 2 * stride)
    return *first, load(source, 3 * stride), load(source, 4 * stride), load(source, 5 * stride)


@compile_helper
def _combine_points(m: tuple[Lanes, ...]) -> tuple[Lanes, ...]:
    """Return four outputs from six products along one axis."""
    even_a, odd_a, even_b, odd_b = m[1] + m[2], m[1] - m[2], m[3] + m[4], m[3] - m[4]
    return (
        m[0] + even_a + even_b,
        A * odd_a + B * odd_b,
        A * A * even_a + B * B * even_b,
        m[5] + A * A * A * odd_a + B * B * B * odd_b,
    )


@compile_helper
def _load_column(
    x: Pointer, stride: int, has_row_above: bool, row_count: int, zero: Lanes
) -> tuple[Lanes, ...]:
    """Load the pixel at `x`, the one above and the four below. `row_count` rows start at `x`."""
    return (
        load(x, -stride) if has_row_above else zero,
        load(x, 0),
        load(x, stride) if row_count > 1 else zero,
        load(x, 2 * stride) if row_count > 2 else zero,
        load(x, 3 * stride) if row_count > 3 else zero,
        load(x, 4 * stride) if row_count > 4 else zero,
    )


@compile_helper
def transform_input(
    shape: ConvolutionShape, first_tile: int, count: int, x: Pointer, rows: Pointer, blocks: Pointer
) -> None:
    done_count, pixel_stride, zero = 0, shape.in_channels, zeros_like(load(x, 0))
    while done_count < count:
        pixel, row, column, tile_count = locate_tile_row(
            shape, 4, first_tile + done_count, count - done_count
        )
        for block in range(pixel_stride // LANES):
            for j in range(-1, 4 * tile_count + 1):
                out = offset_pointer(rows, (j + 1) * LANES)
                if 0 <= column + j < shape.width:
                    source = offset_pointer(x, (pixel + j) * pixel_stride + block * LANES)
                    values = _load_column(
                        source, shape.width * pixel_stride, row > 0, shape.height - row, zero
                    )
                    _store_points(values, out, ROW_SIZE)
                else:
                    for i in range(6):
                        store(out, i * ROW_SIZE, zero)
            for t in range(tile_count):
                out = offset_pointer(blocks, block * BLOCK_SIZE + (done_count + t) * LANES)
                for i in range(6):
                    values = _load_points(offset_pointer(rows, i * ROW_SIZE + 4 * t * LANES), LANES)
                    _store_points(values, offset_pointer(out, 6 * i * POINT_STRIDE), POINT_STRIDE)
        done_count += tile_count


@compile_helper
def transform_output(
    shape: ConvolutionShape,
    first_tile: int,
    count: int,
    block: Pointer,
    epilogue: tuple[Lanes, bool, Pointer, float],
    y: Pointer,
) -> None:
    """As in `winograd_tiles`, except that `block` is overwritten."""
    (bias, has_residual, residual, min_value), done_count = epilogue, 0
    for j in range(6):
        for t in range(count):
            points = offset_pointer(block, j * POINT_STRIDE + t * LANES)
            values = _combine_points(_load_points(points, 6 * POINT_STRIDE))
            for i in range(4):
                store(points, 6 * i * POINT_STRIDE, values[i])
    while done_count < count:
        pixel, row, column, tile_count = locate_tile_row(
            shape, 4, first_tile + done_count, count - done_count
        )
        for i in range(min(4, shape.height - row)):
            for t in range(tile_count):
                points = offset_pointer(block, 6 * i * POINT_STRIDE + (done_count + t) * LANES)
                values = _combine_points(_load_points(points, POINT_STRIDE))
                for j in range(4):
                    if column + 4 * t + j < shape.width:
                        offset = (pixel + i * shape.width + 4 * t + j) * shape.out_channels
                        out = values[j] + bias
                        out = out + load(residual, offset) if has_residual else out
                        store(y, offset, select_below(out, min_value, min_value, out))
        done_count += tile_count
