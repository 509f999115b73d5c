"""The weight gradient of a 3x3 convolution with padding 1, by Winograd's method."""

from typing import Any

import torch
from torch import Tensor

from jsnorm.kernels.cpu.matmul import HAS_AVX512, define_matmul
from jsnorm.kernels.cpu.runtime import (
    Addresses,
    ThreadConfig,
    allocate_scratch,
    compile_kernel,
    free_scratch,
    get_thread_config,
    get_type_tokens,
    parallelize,
    split_range,
)
from jsnorm.kernels.cpu.simd import LANES, offset_pointer, prefetch, to_pointer, to_pointers
from jsnorm.kernels.cpu.winograd_tiles import (
    BLOCK_SIZE,
    POINT_COUNT,
    POINT_STRIDE,
    TILES_PER_BLOCK,
    WEIGHT_TRANSFORM,
    ConvolutionShape,
    count_tiles,
    get_scratch_size,
    locate_tile_row,
    transform_gradient,
    transform_input,
)

MATMUL_CHANNELS = 16 if HAS_AVX512 else 4
_multiply_matrices = define_matmul(MATMUL_CHANNELS, (1, 0, LANES), accumulate=True)


@parallelize
def _sum_tiles(
    worker: int,
    worker_count: int,
    shape: ConvolutionShape,
    zero: Any,
    addresses: Addresses,
    scratch: int,
) -> None:
    x, grad_y, sums = to_pointers(addresses, zero)
    grads = to_pointer(scratch + worker * get_scratch_size(shape), zero)
    in_channels = shape.in_channels
    blocks = offset_pointer(grads, BLOCK_SIZE)
    sums = offset_pointer(sums, worker * POINT_COUNT * in_channels * shape.out_channels)
    begin, end = split_range(count_tiles(shape, 2), worker, worker_count)
    for first_tile in range(begin, end, TILES_PER_BLOCK):
        count = min(TILES_PER_BLOCK, end - first_tile)
        transform_input(shape, first_tile, count, x, blocks)
        pixel, prefetch_offset = (
            locate_tile_row(shape, 2, first_tile, 1)[0] + 4 * TILES_PER_BLOCK,
            0,
        )
        for out_channel in range(0, shape.out_channels, LANES):
            transform_gradient(shape, first_tile, count, offset_pointer(grad_y, out_channel), grads)
            for point in range(POINT_COUNT):
                matrix = offset_pointer(
                    sums, (out_channel * POINT_COUNT + point * LANES) * in_channels
                )
                factors = offset_pointer(grads, point * POINT_STRIDE)
                # The matrix product is compute-bound, so prefetch the next transforms' data.
                for _ in range(4 * TILES_PER_BLOCK // POINT_COUNT):
                    prefetch_offset += LANES
                    prefetch(grad_y, pixel * shape.out_channels + prefetch_offset)
                    prefetch(x, (pixel + shape.width) * in_channels + prefetch_offset)
                for c in range(0, in_channels, MATMUL_CHANNELS):
                    values = offset_pointer(
                        blocks, c // LANES * BLOCK_SIZE + point * POINT_STRIDE + c % LANES
                    )
                    _multiply_matrices(values, factors, 1, count, offset_pointer(matrix, c * LANES))


@compile_kernel
def _run_backward(
    thread_config: ThreadConfig, shape: ConvolutionShape, zero: Any, addresses: Addresses
) -> None:
    scratch = allocate_scratch(thread_config[1] * get_scratch_size(shape))
    _sum_tiles(thread_config, shape, zero, addresses, scratch)
    free_scratch(scratch)


def compute_weight_gradient(x: Tensor, grad_y: Tensor) -> Tensor:
    """Return the weight's gradient from the input `x` and the output's gradient `grad_y`."""
    (sample_count, in_channels, height, width), out_channels = x.shape, grad_y.shape[1]
    x, grad_y = (t.contiguous(memory_format=torch.channels_last) for t in (x, grad_y))
    thread_config = get_thread_config(
        torch.get_num_threads(), in_channels * grad_y.numel(), sample_count * height
    )
    sums = x.new_zeros(thread_config[1], out_channels // LANES, POINT_COUNT, in_channels * LANES)
    shape = ConvolutionShape(sample_count, in_channels, height, width, out_channels)
    zero = get_type_tokens(torch.float32)[1]
    _run_backward(thread_config, shape, zero, (x.data_ptr(), grad_y.data_ptr(), sums.data_ptr()))
    blocks = (WEIGHT_TRANSFORM.T @ sums.sum(0)).view(-1, 9, in_channels, LANES)
    return blocks.permute(0, 3, 1, 2).reshape(out_channels, 3, 3, in_channels).permute(0, 3, 1, 2)
