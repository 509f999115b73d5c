"""A 3x3 convolution with padding 1, by Winograd's method."""

from collections.abc import Callable
from functools import lru_cache
from math import inf
from typing import Any

import torch
from torch import Tensor

from jsnorm.core.errors import InvalidInputError
from jsnorm.kernels.cpu import winograd_large_tiles as large
from jsnorm.kernels.cpu import winograd_tiles as small
from jsnorm.kernels.cpu.matmul import MATMUL_ROWS, define_matmul
from jsnorm.kernels.cpu.runtime import (
    Addresses,
    ThreadConfig,
    allocate_scratch,
    bind_kernel,
    compile_helper,
    compile_kernel,
    create_allocation_template,
    free_scratch,
    get_thread_config,
    get_type_tokens,
    parallelize,
    split_range,
)
from jsnorm.kernels.cpu.simd import LANES, load, offset_pointer, prefetch, to_pointer, to_pointers
from jsnorm.kernels.cpu.winograd_tiles import (
    BLOCK_SIZE,
    ConvolutionShape,
    count_tiles,
    get_scratch_size,
    locate_tile_row,
)

_multiply_matrices = define_matmul(MATMUL_ROWS, (LANES, BLOCK_SIZE, 1), accumulate=False)


def transform_weight(weight: Tensor, tile_size: int = 2) -> Tensor:
    """Return the transformed weight, with shape (out_channels / 16, points, in_channels, 16).

    `tile_size` is 2 or 4.
    """
    out_channels, in_channels = weight.shape[:2]
    blocks = weight.reshape(-1, LANES, in_channels, 9).permute(0, 3, 2, 1)
    transform = (small if tile_size == 2 else large).WEIGHT_TRANSFORM
    points: Tensor = (transform @ blocks.flatten(2)).contiguous()
    return points.view(out_channels // LANES, len(transform), in_channels, LANES)


@compile_helper
def _get_tiling(is_small: bool | None) -> tuple[int, int, int, int]:
    """Return the tile size, the points, the tiles in a block and the stride between points."""
    if is_small is None:
        return 4, large.POINT_COUNT, large.TILES_PER_BLOCK, large.POINT_STRIDE
    return 2, small.POINT_COUNT, small.TILES_PER_BLOCK, small.POINT_STRIDE


@parallelize
def _convolve_tiles(
    worker: int,
    worker_count: int,
    shape: ConvolutionShape,
    is_small: bool | None,
    is_large: bool | None,
    zero: Any,
    addresses: Addresses,
    scratch: int,
    min_value: float,
) -> None:
    """One of `is_small` and `is_large` is None, so that Numba compiles only the other branch."""
    x, weight, bias, residual, y = to_pointers(addresses, zero)
    sums = to_pointer(scratch + worker * get_scratch_size(shape), zero)
    blocks = offset_pointer(sums, BLOCK_SIZE)
    in_channels, has_residual = shape.in_channels, addresses[3] != 0
    size, point_count, block_tiles, point_stride = _get_tiling(is_small)
    begin, end = split_range(count_tiles(shape, size), worker, worker_count)
    for first_tile in range(begin, end, block_tiles):
        count = min(block_tiles, end - first_tile)
        if is_small is not None:
            small.transform_input(shape, first_tile, count, x, blocks)
        if is_large is not None:
            large.transform_input(shape, first_tile, count, x, sums, blocks)
        pixel = locate_tile_row(shape, size, first_tile, 1)[0]
        next_x = offset_pointer(x, (pixel + size * size * block_tiles + shape.width) * in_channels)
        next_y = offset_pointer(y, pixel * shape.out_channels)
        next_residual = offset_pointer(residual if has_residual else y, pixel * shape.out_channels)
        prefetch_offset = 0
        for out_channel in range(0, shape.out_channels, LANES):
            for point in range(point_count):
                matrix = offset_pointer(
                    weight, (out_channel * point_count + point * LANES) * in_channels
                )
                # Beyond the last tile this multiplies stale values, and the result is unused.
                first = point * point_stride
                for i in range(first, first + count * LANES, MATMUL_ROWS * LANES):
                    # The matrix product is compute-bound, so prefetch the next transforms' data.
                    for _ in range(size * size * MATMUL_ROWS // point_count + 1):
                        prefetch_offset += LANES
                        prefetch(next_y, prefetch_offset)
                        prefetch(next_residual, prefetch_offset)
                        prefetch(next_x, prefetch_offset)
                    _multiply_matrices(
                        offset_pointer(blocks, i),
                        matrix,
                        in_channels // LANES,
                        LANES,
                        offset_pointer(sums, i),
                    )
            addend, out = offset_pointer(residual, out_channel), offset_pointer(y, out_channel)
            epilogue = load(bias, out_channel), has_residual, addend, min_value
            if is_small is not None:
                small.transform_output(shape, first_tile, count, sums, epilogue, out)
            if is_large is not None:
                large.transform_output(shape, first_tile, count, sums, epilogue, out)


@compile_kernel
def _run_forward(
    thread_config: ThreadConfig,
    shape: ConvolutionShape,
    is_small: bool | None,
    is_large: bool | None,
    zero: Any,
    addresses: Addresses,
    min_value: float,
) -> None:
    scratch = allocate_scratch(thread_config[1] * get_scratch_size(shape))
    _convolve_tiles(thread_config, shape, is_small, is_large, zero, addresses, scratch, min_value)
    free_scratch(scratch)


@lru_cache(maxsize=256)
def _create_plan(
    input_shape: torch.Size, out_channels: int, point_count: int, thread_count: int
) -> tuple[Callable[..., None], Tensor]:
    """Return the bound kernel, and the allocation template of the output."""
    sample_count, in_channels, height, width = input_shape
    output = create_allocation_template(torch.float32, sample_count, out_channels, height, width)
    thread_config = get_thread_config(
        thread_count, in_channels * output.numel(), sample_count * height
    )
    shape = ConvolutionShape(sample_count, in_channels, height, width, out_channels)
    zero = get_type_tokens(torch.float32)[1]
    flags = (True, None) if point_count == small.POINT_COUNT else (None, True)
    return bind_kernel(_run_forward, thread_config, shape, *flags, zero), output


def forward(x: Tensor, weight: Tensor, bias: Tensor, residual: Tensor | None, relu: bool) -> Tensor:
    """Return `conv(x) + bias + residual`, then ReLU if `relu`, for a `transform_weight` result."""
    if x.shape[1] != weight.shape[2]:
        raise InvalidInputError(
            f"expected {weight.shape[2]} channels, but the input has shape {tuple(x.shape)}"
        )
    kernel, output = _create_plan(x.shape, bias.shape[0], weight.shape[1], torch.get_num_threads())
    y = torch.empty_like(output, memory_format=torch.channels_last)
    x, bias = x.contiguous(memory_format=torch.channels_last), bias.contiguous()
    residual_address = 0
    if residual is not None:
        residual = residual.expand_as(y).contiguous(memory_format=torch.channels_last)
        residual_address = residual.data_ptr()
    addresses = x.data_ptr(), weight.data_ptr(), bias.data_ptr(), residual_address, y.data_ptr()
    kernel(addresses, 0.0 if relu else -inf)
    return y
