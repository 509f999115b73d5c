"""The James-Stein layers on the CPU, and BatchNorm where it is fused with a ReLU.

Each direction sums over the tensor, computes three terms per channel in float64, and rescales.
"""

from math import prod
from typing import Any

import torch
from torch import Tensor

from jsnorm.kernels.cpu.channel_passes import (
    ChannelLayout,
    compute_layout,
    rescale_channels,
    sum_channels,
)
from jsnorm.kernels.cpu.james_stein_terms import (
    RunningState,
    compute_backward_terms,
    compute_forward_terms,
    update_running_statistics,
)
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
    sum_rows,
)
from jsnorm.kernels.cpu.simd import (
    LANES,
    Pointer,
    load,
    load_scalar,
    offset_pointer,
    store,
    to_pointer,
    to_pointers,
)
from jsnorm.kernels.dispatch import TensorSpec
from jsnorm.kernels.reference import RunningBuffers


@compile_helper
def _allocate_buffers(
    layout: ChannelLayout, parameter_type: Any
) -> tuple[int, Pointer, Pointer, Pointer]:
    """Return the address to free, and pointers to the sums, the centers and the terms.

    The backward pass stores each group's parameter gradients after the terms.
    """
    value_count = layout.group_count * layout.channel_count
    scratch = allocate_scratch(8 * (2 * layout.chunk_count + 6) * value_count)
    centers = to_pointer(scratch + 16 * layout.chunk_count * value_count, parameter_type)
    return scratch, to_pointer(scratch, 0.0), centers, offset_pointer(centers, value_count)


@compile_kernel
def _run_forward(
    thread_config: ThreadConfig,
    layout: ChannelLayout,
    input_type: Any,
    parameter_type: Any,
    shrunk_count: int,
    tensor_addresses: Addresses,
    parameter_addresses: Addresses,
    eps: float,
    running_state: RunningState,
    residual_address: int | None,
    relu_address: int | None,
) -> None:
    x, y = to_pointers(tensor_addresses, input_type)
    weight, bias = to_pointers(parameter_addresses[:2], parameter_type)
    statistics = to_pointer(parameter_addresses[2], 0.0)
    scratch, sums, centers, terms = _allocate_buffers(layout, parameter_type)
    if relu_address is not None:
        terms = to_pointer(relu_address, parameter_type)
    group_count, row_count, channel_count, run_length, _ = layout
    # Centering on each channel's first value avoids cancellation under a large mean.
    for group in range(group_count):
        for c in range(channel_count):
            centers[group * channel_count + c] = load_scalar(
                x, (group * row_count * channel_count + c) * run_length
            )
    sum_channels(thread_config, layout, x, None, centers, sums, None, None)
    group_threads = thread_config[0], min(thread_config[1], group_count)
    compute_forward_terms(
        group_threads, layout, shrunk_count, sums, weight, bias, eps, statistics, centers, terms
    )
    residual, relu = to_pointer(residual_address, input_type), relu_address is not None
    rescale_channels(thread_config, layout, x, residual, centers, terms, y, None, relu)
    free_scratch(scratch)
    if running_state[0]:
        update_running_statistics(layout, shrunk_count, statistics, running_state, parameter_type)


@compile_kernel
def _run_backward(
    thread_config: ThreadConfig,
    layout: ChannelLayout,
    input_type: Any,
    parameter_type: Any,
    shrunk_count: int,
    tensor_addresses: Addresses,
    parameter_addresses: Addresses,
    eps: float,
    relu_address: int | None,
    residual_addresses: Addresses | None,
) -> None:
    x, grad_y, grad_x = to_pointers(tensor_addresses, input_type)
    weight, grad_weight, grad_bias = to_pointers(parameter_addresses[:3], parameter_type)
    statistics = to_pointer(parameter_addresses[3], 0.0)
    relu_terms = to_pointer(relu_address, parameter_type)
    scratch, sums, centers, terms = _allocate_buffers(layout, parameter_type)
    channel_count = layout.channel_count
    for start in range(0, layout.group_count * channel_count, channel_count):
        for c in range(0, channel_count, LANES):
            count = channel_count - c
            store(centers, start + c, load(statistics, 2 * start + c, count), count)
    if residual_addresses is None:
        sum_channels(thread_config, layout, x, grad_y, centers, sums, relu_terms, None)
    else:
        relu_tensors = to_pointers(residual_addresses, input_type)
        sum_channels(thread_config, layout, x, grad_y, centers, sums, None, relu_tensors)
        grad_y = relu_tensors[1]
    group_threads = thread_config[0], min(thread_config[1], layout.group_count)
    grads = offset_pointer(terms, 3 * layout.group_count * channel_count)
    compute_backward_terms(
        group_threads, layout, shrunk_count, sums, weight, eps, statistics, centers, terms, grads
    )
    for index, out in enumerate((grad_weight, grad_bias)):
        by_group = offset_pointer(grads, index * channel_count)
        sum_rows(by_group, layout.group_count, 2 * channel_count, channel_count, out)
    rescale_channels(thread_config, layout, x, grad_y, centers, terms, grad_x, relu_terms, False)
    free_scratch(scratch)


def create_plan(tensor_spec: TensorSpec, shrinks: bool = True) -> CpuPlan:
    """A plan serves one kind of call: plain, with ReLU, or with a residual and ReLU."""
    layout = compute_layout(*tensor_spec.get_flat_shape(), tensor_spec.per_sample)
    thread_config = get_thread_config(
        tensor_spec.thread_count,
        prod(tensor_spec.shape),
        layout.group_count * layout.row_count * layout.channel_count,
    )
    shrunk_count = layout.channel_count if shrinks else 0
    constants = thread_config, layout, *get_type_tokens(tensor_spec.dtype), shrunk_count
    statistics = create_allocation_template(
        torch.float64, layout.group_count, 2, layout.channel_count
    )
    return CpuPlan(
        bind_kernel(_run_forward, *constants), bind_kernel(_run_backward, *constants), statistics
    )


def forward(
    plan: CpuPlan,
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    eps: float,
    per_sample: bool,
    running: RunningBuffers | None,
    residual: Tensor | None = None,
    relu_terms: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Given `relu_terms` of shape (3, channels) to fill, apply ReLU after adding any `residual`.

    Both need batch statistics, and over 8 channels in the last axis.
    """
    y, statistics = torch.empty_like(x), torch.empty_like(plan.statistics)
    running_state = 0, 0, 0, 0.0
    if running is not None:
        momentum = -1.0 if running.momentum is None else float(running.momentum)
        running_state = (
            running.mean.data_ptr(),
            running.var.data_ptr(),
            running.batch_count.data_ptr(),
            momentum,
        )
    plan.forward(
        (x.data_ptr(), y.data_ptr()),
        (weight.data_ptr(), bias.data_ptr(), statistics.data_ptr()),
        eps,
        running_state,
        None if residual is None else residual.data_ptr(),
        None if relu_terms is None else relu_terms.data_ptr(),
    )
    return y, statistics


def backward(
    plan: CpuPlan,
    grad_y: Tensor,
    statistics: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    eps: float,
    per_sample: bool,
    relu_terms: Tensor | None = None,
    y: Tensor | None = None,
) -> tuple[Tensor, ...]:
    """After ReLU, pass its `relu_terms`. After a residual, pass `y`; its gradient is last."""
    grad_x, grad_weight, grad_bias = map(torch.empty_like, (x, weight, bias))
    residual_grads = [] if y is None else [torch.empty_like(x)]
    plan.backward(
        (x.data_ptr(), grad_y.data_ptr(), grad_x.data_ptr()),
        (weight.data_ptr(), grad_weight.data_ptr(), grad_bias.data_ptr(), statistics.data_ptr()),
        eps,
        None if relu_terms is None else relu_terms.data_ptr(),
        None if y is None else (y.data_ptr(), residual_grads[0].data_ptr()),
    )
    return grad_x, grad_weight, grad_bias, *residual_grads
