"""Dynamic Tanh on the CPU, in one pass per direction. The backward pass recomputes the tanh."""

from math import prod
from typing import Any

import torch
from torch import Tensor

from jsnorm.kernels.cpu.channel_passes import (
    ROWS_PER_BLOCK,
    ChannelLayout,
    compute_layout,
    count_channel_parts,
)
from jsnorm.kernels.cpu.elementary import tanh
from jsnorm.kernels.cpu.runtime import (
    Addresses,
    CpuPlan,
    ThreadConfig,
    allocate_scratch,
    bind_kernel,
    compile_helper,
    compile_kernel,
    free_scratch,
    get_thread_config,
    get_type_tokens,
    parallelize,
    split_range,
    sum_rows,
)
from jsnorm.kernels.cpu.simd import (
    LANES,
    Lanes,
    Pointer,
    load,
    offset_pointer,
    prefetch,
    splat,
    store,
    sum_lanes,
    to_float64,
    to_pointer,
    to_pointers,
    zeros_like,
)
from jsnorm.kernels.dispatch import TensorSpec

POSITIONS_PER_PARTIAL_SUM = 1024
"""How many positions of a row are summed in the input's precision before conversion to float64."""


@compile_helper
def _load_parameter(layout: ChannelLayout, values: Pointer, c: int) -> Lanes:
    """Load 16 channels' values in channels-last layout, and otherwise repeat that of channel c."""
    return load(values, c, layout.channel_count - c) if layout.run_length == 1 else splat(values[c])


@compile_helper
def _accumulate_gradient(layout: ChannelLayout, sums: Pointer, c: int, lanes: Lanes) -> None:
    if layout.run_length == 1:
        store(
            sums,
            c,
            load(sums, c, layout.channel_count - c) + to_float64(lanes),
            layout.channel_count - c,
        )
    else:
        sums[c] += sum_lanes(to_float64(lanes))


@parallelize
def _process_chunks(
    worker: int,
    worker_count: int,
    layout: ChannelLayout,
    x: Pointer,
    grad_y: Pointer | None,
    out: Pointer,
    parameters: tuple[Pointer, ...],
    sums: Pointer,
) -> None:
    """Write y to `out`; or, with `grad_y`, grad_x to `out` and parameter gradients to `sums`."""
    _, row_count, channel_count, run_length, chunk_count = layout
    weight, bias, alpha = parameters[0], parameters[1], parameters[2][0]
    part_count = count_channel_parts(worker_count, layout)
    for task in range(*split_range(chunk_count * part_count, worker, worker_count)):
        first_row, end_row = split_range(row_count, task // part_count, chunk_count)
        first_channel, end_channel = split_range(channel_count, task % part_count, part_count)
        chunk_sums = offset_pointer(sums, 3 * (task // part_count) * channel_count)
        if grad_y is not None:
            for c in range(first_channel, end_channel):
                chunk_sums[c] = chunk_sums[channel_count + c] = chunk_sums[
                    2 * channel_count + c
                ] = 0.0
        for block_start in range(first_row, end_row, ROWS_PER_BLOCK):
            block_end = min(block_start + ROWS_PER_BLOCK, end_row)
            prefetch_offset = (block_end + ROWS_PER_BLOCK) * channel_count
            for c in range(first_channel, end_channel, LANES if run_length == 1 else 1):
                gain, shift = _load_parameter(layout, weight, c), _load_parameter(layout, bias, c)
                length = min(LANES, channel_count - c) if run_length == 1 else run_length
                for begin in range(0, length, POSITIONS_PER_PARTIAL_SUM):
                    grad_weight = grad_bias = grad_alpha = zeros_like(gain)
                    for row in range(block_start, block_end):
                        start = (row * channel_count + c) * run_length
                        end = min(length, begin + POSITIONS_PER_PARTIAL_SUM)
                        for i in range(start + begin, start + end, LANES):
                            # The hardware prefetcher does not predict this access pattern.
                            prefetch_offset = (
                                prefetch_offset + LANES
                                if run_length == 1
                                else i + max(run_length, 4 * LANES)
                            )
                            prefetch(x, prefetch_offset)
                            prefetch(out, prefetch_offset)
                            value = load(x, i, start + end - i)
                            activation = tanh(value * alpha)
                            if grad_y is None:
                                store(out, i, activation * gain + shift, start + end - i)
                            else:
                                prefetch(grad_y, prefetch_offset)
                                grad = load(grad_y, i, start + end - i)
                                grad_scaled = grad * gain * (1.0 - activation * activation)
                                store(out, i, grad_scaled * alpha, start + end - i)
                                grad_weight = grad_weight + grad * activation
                                grad_bias = grad_bias + grad
                                grad_alpha += grad_scaled * value
                    if grad_y is not None:
                        _accumulate_gradient(layout, chunk_sums, c, grad_weight)
                        _accumulate_gradient(
                            layout, offset_pointer(chunk_sums, channel_count), c, grad_bias
                        )
                        _accumulate_gradient(
                            layout, offset_pointer(chunk_sums, 2 * channel_count), c, grad_alpha
                        )


@compile_kernel
def _run_forward(
    thread_config: ThreadConfig,
    layout: ChannelLayout,
    input_type: Any,
    parameter_type: Any,
    tensor_addresses: Addresses,
    parameter_addresses: Addresses,
) -> None:
    x, y = to_pointers(tensor_addresses, input_type)
    _process_chunks(
        thread_config,
        layout,
        x,
        None,
        y,
        to_pointers(parameter_addresses, parameter_type),
        to_pointer(0, 0.0),
    )


@compile_kernel
def _run_backward(
    thread_config: ThreadConfig,
    layout: ChannelLayout,
    input_type: Any,
    parameter_type: Any,
    tensor_addresses: Addresses,
    parameter_addresses: Addresses,
    grad_addresses: Addresses,
) -> None:
    x, grad_y, grad_x = to_pointers(tensor_addresses, input_type)
    channel_count = layout.channel_count
    chunk_count = layout.chunk_count
    scratch = allocate_scratch(8 * 3 * chunk_count * channel_count)
    sums = to_pointer(scratch, 0.0)
    _process_chunks(
        thread_config,
        layout,
        x,
        grad_y,
        grad_x,
        to_pointers(parameter_addresses, parameter_type),
        sums,
    )
    grad_weight, grad_bias, grad_alpha = to_pointers(grad_addresses, parameter_type)
    sum_rows(sums, chunk_count, 3 * channel_count, channel_count, grad_weight)
    sum_rows(
        offset_pointer(sums, channel_count),
        chunk_count,
        3 * channel_count,
        channel_count,
        grad_bias,
    )
    sum_rows(
        offset_pointer(sums, 2 * channel_count), chunk_count, 3 * channel_count, channel_count, sums
    )
    sum_rows(sums, channel_count, 1, 1, grad_alpha)
    free_scratch(scratch)


def create_plan(tensor_spec: TensorSpec) -> CpuPlan:
    layout = compute_layout(*tensor_spec.get_flat_shape(), per_sample=False)
    thread_config = get_thread_config(
        tensor_spec.thread_count,
        2 * prod(tensor_spec.shape),
        layout.row_count * layout.channel_count,
    )
    constants = thread_config, layout, *get_type_tokens(tensor_spec.dtype)
    return CpuPlan(
        bind_kernel(_run_forward, *constants),
        bind_kernel(_run_backward, *constants),
        torch.empty(0),
    )


def forward(
    plan: CpuPlan, x: Tensor, weight: Tensor, bias: Tensor, alpha: Tensor
) -> tuple[Tensor, None]:
    y = torch.empty_like(x)
    parameter_addresses = (weight.data_ptr(), bias.data_ptr(), alpha.data_ptr())
    plan.forward((x.data_ptr(), y.data_ptr()), parameter_addresses)
    return y, None


def backward(
    plan: CpuPlan, grad_y: Tensor, _: None, x: Tensor, weight: Tensor, bias: Tensor, alpha: Tensor
) -> tuple[Tensor, ...]:
    grad_x, grad_weight, grad_bias, grad_alpha = map(torch.empty_like, (x, weight, bias, alpha))
    parameter_addresses = weight.data_ptr(), bias.data_ptr(), alpha.data_ptr()
    grad_addresses = grad_weight.data_ptr(), grad_bias.data_ptr(), grad_alpha.data_ptr()
    plan.backward(
        (x.data_ptr(), grad_y.data_ptr(), grad_x.data_ptr()), parameter_addresses, grad_addresses
    )
    return grad_x, grad_weight, grad_bias, grad_alpha
