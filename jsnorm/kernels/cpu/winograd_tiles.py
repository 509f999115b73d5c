"""The transforms of Winograd's F(2x2, 3x3), which needs 16 multiplications instead of 36.

A tile is 2x2 output pixels, which depend on 4x4 input pixels. Each of a transformed tile's 16
points needs one matrix product over the channels. Feature maps are float32 and channels-last, and
both channel counts are multiples of 16.

A block holds 16 channels of consecutive transformed tiles, with shape (points, tiles, channels).
"""

from typing import NamedTuple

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

POINT_COUNT = 16
TILES_PER_BLOCK = 24
POINT_STRIDE = (TILES_PER_BLOCK + 1) * LANES  # Padding avoids cache set conflicts.
BLOCK_SIZE = 469 * LANES
"""Holds the points of either tile size. It is an odd number of vectors, like the stride."""
_KERNEL_TRANSFORM_ROWS = [[1, 0, 0], [0.5, 0.5, 0.5], [0.5, -0.5, 0.5], [0, 0, 1]]
WEIGHT_TRANSFORM = torch.kron(
    *[torch.tensor(_KERNEL_TRANSFORM_ROWS, dtype=torch.float32, device="cpu")] * 2
)
"""Maps the nine weights of a 3x3 kernel to the 16 points."""


class ConvolutionShape(NamedTuple):
    sample_count: int
    in_channels: int
    height: int
    width: int
    out_channels: int


@compile_helper
def count_tiles(shape: ConvolutionShape, size: int) -> int:
    rows, columns = (shape.height + size - 1) // size, (shape.width + size - 1) // size
    return shape.sample_count * rows * columns


@compile_helper
def get_scratch_size(shape: ConvolutionShape) -> int:
    """Return a worker's scratch size in bytes: one output block, then the input blocks."""
    return 4 * BLOCK_SIZE * (1 + shape.in_channels // LANES)


@compile_helper
def locate_tile_row(
    shape: ConvolutionShape, size: int, tile: int, max_count: int
) -> tuple[int, int, int, int]:
    """Return the index, row and column of a tile's first pixel, and the tiles left in its row."""
    tiles_per_row = (shape.width + size - 1) // size
    tile_row, column = divmod(tile, tiles_per_row)
    sample, row = divmod(tile_row, (shape.height + size - 1) // size)
    pixel = (sample * shape.height + size * row) * shape.width + size * column
    return pixel, size * row, size * column, min(max_count, tiles_per_row - column)


@compile_helper
def _transform_input_column(
    shape: ConvolutionShape, x: Pointer, row: int, column: int, zero: Lanes
) -> Lanes:
    """Transform the pixel at `x`, the one above and the two below."""
    if not 0 <= column < shape.width:
        return zero, zero, zero, zero
    row_stride, b = shape.width * shape.in_channels, load(x, 0)
    a = load(x, -row_stride) if row > 0 else zero
    c = load(x, row_stride) if row + 1 < shape.height else zero
    d = load(x, 2 * row_stride) if row + 2 < shape.height else zero
    return a - c, b + c, c - b, b - d


@compile_helper
def transform_input(
    shape: ConvolutionShape, first_tile: int, count: int, x: Pointer, blocks: Pointer
) -> None:
    done_count, pixel_stride, zero = 0, shape.in_channels, zeros_like(load(x, 0))
    while done_count < count:
        pixel, row, column, tile_count = locate_tile_row(
            shape, 2, first_tile + done_count, count - done_count
        )
        for block in range(pixel_stride // LANES):
            source = offset_pointer(x, pixel * pixel_stride + block * LANES)
            a = _transform_input_column(
                shape, offset_pointer(source, -pixel_stride), row, column - 1, zero
            )
            b = _transform_input_column(shape, source, row, column, zero)
            for t in range(tile_count):
                out = offset_pointer(blocks, block * BLOCK_SIZE + (done_count + t) * LANES)
                j = 2 * t
                c = _transform_input_column(
                    shape, offset_pointer(source, (j + 1) * pixel_stride), row, column + j + 1, zero
                )
                d = _transform_input_column(
                    shape, offset_pointer(source, (j + 2) * pixel_stride), row, column + j + 2, zero
                )
                for i in range(4):
                    store(out, 4 * i * POINT_STRIDE, a[i] - c[i])
                    store(out, (4 * i + 1) * POINT_STRIDE, b[i] + c[i])
                    store(out, (4 * i + 2) * POINT_STRIDE, c[i] - b[i])
                    store(out, (4 * i + 3) * POINT_STRIDE, b[i] - d[i])
                a, b = c, d
        done_count += tile_count


@compile_helper
def _transform_output_row(points: Pointer, row: int) -> tuple[Lanes, Lanes]:
    row_start = offset_pointer(points, 4 * row * POINT_STRIDE)
    b, c = load(row_start, POINT_STRIDE), load(row_start, 2 * POINT_STRIDE)
    return load(row_start, 0) + b + c, b - c - load(row_start, 3 * POINT_STRIDE)


@compile_helper
def transform_output(
    shape: ConvolutionShape,
    first_tile: int,
    count: int,
    block: Pointer,
    epilogue: tuple[Lanes, bool, Pointer, float],
    y: Pointer,
) -> None:
    """Write 16 channels of `y`, after adding the bias and residual and clamping from below."""
    (bias, has_residual, residual, min_value), done_count = epilogue, 0
    while done_count < count:
        pixel, row, column, tile_count = locate_tile_row(
            shape, 2, first_tile + done_count, count - done_count
        )
        for t in range(tile_count):
            points = offset_pointer(block, (done_count + t) * LANES)
            a, b = _transform_output_row(points, 0), _transform_output_row(points, 1)
            c, d = _transform_output_row(points, 2), _transform_output_row(points, 3)
            for j in range(2):
                for i, value in enumerate((a[j] + b[j] + c[j] + bias, b[j] - c[j] - d[j] + bias)):
                    if row + i < shape.height and column + 2 * t + j < shape.width:
                        offset = (pixel + i * shape.width + 2 * t + j) * shape.out_channels
                        out = value + load(residual, offset) if has_residual else value
                        store(y, offset, select_below(out, min_value, min_value, out))
        done_count += tile_count


@compile_helper
def _transform_gradient_row(
    shape: ConvolutionShape, grad_y: Pointer, row: int, column: int, zero: Lanes
) -> Lanes:
    a = load(grad_y, 0) if row < shape.height else zero
    b = (
        load(grad_y, shape.out_channels)
        if row < shape.height and column + 1 < shape.width
        else zero
    )
    return a, a + b, a - b, zero - b


@compile_helper
def transform_gradient(
    shape: ConvolutionShape, first_tile: int, count: int, grad_y: Pointer, block: Pointer
) -> None:
    """Apply the adjoint of `transform_output`."""
    done_count, pixel_stride, zero = 0, shape.out_channels, zeros_like(load(grad_y, 0))
    while done_count < count:
        pixel, row, column, tile_count = locate_tile_row(
            shape, 2, first_tile + done_count, count - done_count
        )
        for t in range(tile_count):
            source = offset_pointer(grad_y, (pixel + 2 * t) * pixel_stride)
            out = offset_pointer(block, (done_count + t) * LANES)
            a = _transform_gradient_row(shape, source, row, column + 2 * t, zero)
            b = _transform_gradient_row(
                shape,
                offset_pointer(source, shape.width * pixel_stride),
                row + 1,
                column + 2 * t,
                zero,
            )
            for j in range(4):
                store(out, j * POINT_STRIDE, a[j])
                store(out, (4 + j) * POINT_STRIDE, a[j] + b[j])
                store(out, (8 + j) * POINT_STRIDE, a[j] - b[j])
                store(out, (12 + j) * POINT_STRIDE, zero - b[j])
        done_count += tile_count
