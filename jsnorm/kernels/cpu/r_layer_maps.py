"""R-LayerNorm on feature maps, on the CPU."""

from math import prod
from typing import Any

import torch

from jsnorm.kernels.cpu.r_layer_backward import differentiate_tiles
from jsnorm.kernels.cpu.r_layer_band_passes import BACKWARD_CARRIED_ROWS, FORWARD_CARRIED_ROWS
from jsnorm.kernels.cpu.r_layer_bands import compute_band_layout, prefers_bands
from jsnorm.kernels.cpu.r_layer_forward import normalize_tiles
from jsnorm.kernels.cpu.r_layer_launch import backward, forward
from jsnorm.kernels.cpu.r_layer_row_passes import BACKWARD_POOL_COUNT, FORWARD_POOL_COUNT
from jsnorm.kernels.cpu.r_layer_rows import compute_ring_layout
from jsnorm.kernels.cpu.r_layer_stages import SUM_COUNT, BufferLayout, get_workspace_size
from jsnorm.kernels.cpu.runtime import (
    Addresses,
    CpuPlan,
    ThreadConfig,
    allocate_scratch,
    bind_kernel,
    compile_helper,
    compile_kernel,
    create_allocation_template,
    free_scratch,
    get_thread_config,
    get_type_tokens,
    round_up_to_lanes,
    sum_rows,
)
from jsnorm.kernels.cpu.simd import Pointer, offset_pointer, to_pointer, to_pointers
from jsnorm.kernels.cpu.tiles import TileGrid, compute_grid, count_rounds
from jsnorm.kernels.dispatch import TensorSpec

__all__ = ["backward", "create_plan", "forward"]


@compile_helper
def _allocate_memory(
    worker_count: int, grid: TileGrid, layout: BufferLayout, types: Any, extra_count: int
) -> tuple[int, Pointer, Pointer, Pointer]:
    """Return the address to free, the claims, the sums, and `extra_count` values."""
    chunk_count = grid.tile_count * grid.chunk_count
    claims_offset = worker_count * get_workspace_size(grid, layout, types)
    sums_offset = claims_offset + 8 * round_up_to_lanes(chunk_count)
    extra_offset = sums_offset + 8 * chunk_count * SUM_COUNT * grid.pitch
    scratch = allocate_scratch(extra_offset + 8 * extra_count)
    claims, sums = to_pointer(scratch + claims_offset, 0), to_pointer(scratch + sums_offset, 0.0)
    for chunk in range(chunk_count):
        claims[chunk] = 0
    return scratch, claims, sums, to_pointer(scratch + extra_offset, types[1])


@compile_kernel
def _run_forward(
    thread_config: ThreadConfig,
    grid: TileGrid,
    layout: BufferLayout,
    types: Any,
    tensor_addresses: Addresses,
    parameter_addresses: Addresses,
    eps: float,
) -> None:
    scratch, claims, sums, _ = _allocate_memory(thread_config[1], grid, layout, types, 0)
    tensors = to_pointers(tensor_addresses, types[0])
    parameters = to_pointers(parameter_addresses, types[1])
    for round_index in range(count_rounds(grid, thread_config[1])):
        normalize_tiles(
            thread_config,
            round_index,
            grid,
            layout,
            types,
            tensors,
            parameters,
            eps,
            scratch,
            claims,
            sums,
        )
    free_scratch(scratch)


@compile_kernel
def _run_backward(
    thread_config: ThreadConfig,
    grid: TileGrid,
    layout: BufferLayout,
    types: Any,
    tensor_addresses: Addresses,
    parameter_addresses: Addresses,
    grad_addresses: Addresses,
) -> None:
    plane_count, feature_count = grid.plane_count, grid.feature_count
    scratch, claims, sums, grads = _allocate_memory(
        thread_config[1], grid, layout, types, 3 * plane_count
    )
    tensors = to_pointers(tensor_addresses, types[0])
    parameters = to_pointers(parameter_addresses, types[1])
    for round_index in range(count_rounds(grid, thread_config[1])):
        differentiate_tiles(
            thread_config,
            round_index,
            grid,
            layout,
            types,
            tensors,
            parameters,
            scratch,
            claims,
            sums,
            grads,
        )
    grad_weight, grad_bias, grad_lambda = to_pointers(grad_addresses, types[1])
    for index, out in enumerate((grad_weight, grad_bias, grads)):
        by_plane = offset_pointer(grads, index * plane_count)
        sum_rows(by_plane, plane_count // feature_count, feature_count, feature_count, out)
    sum_rows(grads, feature_count, 1, 1, grad_lambda)
    free_scratch(scratch)


def _compute_layouts(grid: TileGrid) -> tuple[BufferLayout, BufferLayout]:
    """Return the layouts of the forward and the backward pass, whose type selects the traversal."""
    if prefers_bands(grid):
        return (
            compute_band_layout(grid, FORWARD_CARRIED_ROWS),
            compute_band_layout(grid, BACKWARD_CARRIED_ROWS),
        )
    return (
        compute_ring_layout(grid, FORWARD_POOL_COUNT, delay=0),
        compute_ring_layout(grid, BACKWARD_POOL_COUNT, delay=2 * grid.lag),
    )


def create_plan(tensor_spec: TensorSpec) -> CpuPlan:
    shape, types = tensor_spec.shape, get_type_tokens(tensor_spec.dtype)
    grid = compute_grid(shape, not tensor_spec.contiguous)
    thread_config = get_thread_config(
        tensor_spec.thread_count, 4 * prod(shape), grid.tile_count * grid.chunk_count
    )
    # With more tiles, a worker does both rounds of one while it is in the cache.
    has_few_tiles = thread_config[1] > 1 and grid.tile_count <= thread_config[1]
    grid = grid._replace(uses_claims=has_few_tiles and prefers_bands(grid))
    forward_layout, backward_layout = _compute_layouts(grid)
    parameter_type = torch.promote_types(tensor_spec.dtype, torch.float32)
    return CpuPlan(
        bind_kernel(_run_forward, thread_config, grid, forward_layout, types),
        bind_kernel(_run_backward, thread_config, grid, backward_layout, types),
        create_allocation_template(parameter_type, 2, grid.plane_count),
    )
