"""R-LayerNorm over the last axis, on the CPU.

Here y = weight * (x - mean) * scale + bias, where the scale is a function of the variance alone.
The statistics of a row are its mean, its scale, and the scale's derivatives by var and by lambda.
"""

from math import log1p, sqrt
from typing import Any

import torch

from jsnorm.kernels.cpu.r_layer_launch import backward, forward
from jsnorm.kernels.cpu.runtime import (
    Addresses,
    CpuPlan,
    ThreadConfig,
    allocate_scratch,
    bind_kernel,
    compile_kernel,
    create_allocation_template,
    free_scratch,
    get_thread_config,
    get_type_tokens,
    parallelize,
    split_range,
    sum_rows,
)
from jsnorm.kernels.cpu.simd import (
    LANES,
    Pointer,
    get_itemsize,
    load,
    load_scalar,
    mask_lanes,
    offset_pointer,
    splat,
    store,
    sum_lanes,
    to_float64,
    to_pointer,
    to_pointers,
)
from jsnorm.kernels.dispatch import TensorSpec
from jsnorm.kernels.reference import DAMPING_FLOOR

__all__ = ["backward", "create_plan", "forward"]

MAX_CHUNKS = 64
MIN_ROWS_PER_CHUNK = 16


@parallelize
def _normalize_rows(
    worker: int,
    worker_count: int,
    row_count: int,
    feature_count: int,
    tensors: tuple[Pointer, ...],
    parameters: tuple[Pointer, ...],
    eps: float,
) -> None:
    weight, bias, noise_lambda, statistics = parameters
    for row in range(*split_range(row_count, worker, worker_count)):
        x = offset_pointer(tensors[0], row * feature_count)
        y = offset_pointer(tensors[1], row * feature_count)
        center = load_scalar(x, 0)
        total = squares = splat(0.0)
        for i in range(0, feature_count, LANES):
            deviation = to_float64(
                mask_lanes(load(x, i, feature_count - i) - center, feature_count - i)
            )
            total, squares = total + deviation, squares + deviation * deviation
        mean_offset = sum_lanes(total) / feature_count
        var = abs(sum_lanes(squares) / feature_count - mean_offset * mean_offset)
        entropy = log1p(var)
        damping = 1 + noise_lambda[0] * entropy
        is_clamped = damping < DAMPING_FLOOR
        scale = 1 / (sqrt(var + eps) * (DAMPING_FLOOR if is_clamped else damping))
        scale_derivative = 0.0 if is_clamped else -scale / damping
        row_statistics = offset_pointer(statistics, 4 * row)
        row_statistics[0], row_statistics[1], row_statistics[3] = (
            center + mean_offset,
            scale,
            scale_derivative * entropy,
        )
        row_statistics[2] = scale_derivative * noise_lambda[0] / (1 + var) - 0.5 * scale / (
            var + eps
        )
        mean = row_statistics[0]
        for i in range(0, feature_count, LANES):
            normalized = (load(x, i, feature_count - i) - mean) * scale
            store(
                y,
                i,
                normalized * load(weight, i, feature_count - i) + load(bias, i, feature_count - i),
                feature_count - i,
            )


@parallelize
def _differentiate_rows(
    worker: int,
    worker_count: int,
    row_count: int,
    feature_count: int,
    chunk_count: int,
    tensors: tuple[Pointer, ...],
    parameters: tuple[Pointer, ...],
    grads: Pointer,
) -> None:
    weight, _, statistics = parameters
    for chunk in range(*split_range(chunk_count, worker, worker_count)):
        grad_weight = offset_pointer(grads, chunk * (2 * feature_count + 1))
        grad_bias, grad_lambda = offset_pointer(grad_weight, feature_count), 0.0
        for i in range(2 * feature_count):
            grad_weight[i] = 0
        for row in range(*split_range(row_count, chunk, chunk_count)):
            x = offset_pointer(tensors[0], row * feature_count)
            grad_y = offset_pointer(tensors[1], row * feature_count)
            grad_x = offset_pointer(tensors[2], row * feature_count)
            row_statistics = offset_pointer(statistics, 4 * row)
            mean, scale = row_statistics[0], row_statistics[1]
            total = product_sum = splat(0.0)
            for i in range(0, feature_count, LANES):
                deviation = load(x, i, feature_count - i) - mean
                grad = load(grad_y, i, feature_count - i)
                weighted = grad * load(weight, i, feature_count - i)
                total = total + to_float64(weighted)
                product_sum = product_sum + to_float64(weighted * deviation)
                store(
                    grad_weight,
                    i,
                    load(grad_weight, i, feature_count - i) + grad * deviation * scale,
                    feature_count - i,
                )
                store(grad_bias, i, load(grad_bias, i, feature_count - i) + grad, feature_count - i)
            grad_scale = sum_lanes(product_sum)
            grad_lambda += grad_scale * row_statistics[3]
            slope = 2 * grad_scale * row_statistics[2] / feature_count
            offset = scale * sum_lanes(total) / feature_count
            for i in range(0, feature_count, LANES):
                direct = (
                    load(grad_y, i, feature_count - i) * load(weight, i, feature_count - i) * scale
                    - offset
                )
                store(
                    grad_x,
                    i,
                    direct + (load(x, i, feature_count - i) - mean) * slope,
                    feature_count - i,
                )
        grad_bias[feature_count] = grad_lambda


@compile_kernel
def _run_forward(
    thread_config: ThreadConfig,
    row_count: int,
    feature_count: int,
    input_type: Any,
    parameter_type: Any,
    tensor_addresses: Addresses,
    parameter_addresses: Addresses,
    eps: float,
) -> None:
    _normalize_rows(
        thread_config,
        row_count,
        feature_count,
        to_pointers(tensor_addresses, input_type),
        to_pointers(parameter_addresses, parameter_type),
        eps,
    )


@compile_kernel
def _run_backward(
    thread_config: ThreadConfig,
    row_count: int,
    feature_count: int,
    chunk_count: int,
    input_type: Any,
    parameter_type: Any,
    tensor_addresses: Addresses,
    parameter_addresses: Addresses,
    grad_addresses: Addresses,
) -> None:
    stride = 2 * feature_count + 1
    scratch = allocate_scratch(chunk_count * stride * get_itemsize(parameter_type))
    grads = to_pointer(scratch, parameter_type)
    _differentiate_rows(
        thread_config,
        row_count,
        feature_count,
        chunk_count,
        to_pointers(tensor_addresses, input_type),
        to_pointers(parameter_addresses, parameter_type),
        grads,
    )
    grad_weight, grad_bias, grad_lambda = to_pointers(grad_addresses, parameter_type)
    sum_rows(grads, chunk_count, stride, feature_count, grad_weight)
    sum_rows(offset_pointer(grads, feature_count), chunk_count, stride, feature_count, grad_bias)
    sum_rows(offset_pointer(grads, 2 * feature_count), chunk_count, stride, 1, grad_lambda)
    free_scratch(scratch)


def create_plan(tensor_spec: TensorSpec) -> CpuPlan:
    row_count, feature_count = tensor_spec.shape
    thread_count = tensor_spec.thread_count
    type_tokens = get_type_tokens(tensor_spec.dtype)
    chunk_count = min(MAX_CHUNKS, -(-row_count // MIN_ROWS_PER_CHUNK))
    return CpuPlan(
        bind_kernel(
            _run_forward,
            get_thread_config(thread_count, row_count * feature_count, row_count),
            row_count,
            feature_count,
            *type_tokens,
        ),
        bind_kernel(
            _run_backward,
            get_thread_config(thread_count, row_count * feature_count, chunk_count),
            row_count,
            feature_count,
            chunk_count,
            *type_tokens,
        ),
        create_allocation_template(
            torch.promote_types(tensor_spec.dtype, torch.float32), row_count, 4
        ),
    )
