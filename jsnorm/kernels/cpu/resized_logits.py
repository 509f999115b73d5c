"""Predictions and cross-entropy of logits that are resized bilinearly to the size of their masks.

The resized logits exist only one row at a time. A row buffer is (classes, padded width), with one
pixel in each lane. Two input rows are kept resized along the width, in the slots of their parity.
"""

from math import log
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from jsnorm.kernels.cpu.elementary import exp, log2_1p
from jsnorm.kernels.cpu.runtime import (
    Addresses,
    ThreadConfig,
    allocate_scratch,
    compile_helper,
    compile_kernel,
    free_scratch,
    get_thread_config,
    parallelize,
    split_range,
)
from jsnorm.kernels.cpu.simd import (
    LANES,
    Lanes,
    Pointer,
    abs_lanes,
    load,
    offset_pointer,
    select_below,
    splat,
    store,
    sum_lanes,
    to_float64,
    to_pointer,
    zeros_like,
)

_ZERO, _BYTE = np.float32(0), np.uint8(0)


class Geometry(NamedTuple):
    sample_count: int
    class_count: int
    input_height: int
    input_width: int
    height: int
    width: int
    padded_width: int


class Buffers(NamedTuple):
    """One worker's scratch memory."""

    columns: Pointer
    """For each output column, the left one of the two input columns that it interpolates."""
    fractions: Pointer
    labels: Pointer
    row: Pointer
    slots: Pointer
    grad_slots: Pointer


@compile_helper
def _get_scratch_size(geometry: Geometry) -> int:
    return 4 * geometry.padded_width * (4 + 5 * geometry.class_count)


@compile_helper
def _locate_source(index: int, input_size: int, size: int) -> tuple[int, Any]:
    """Return the first of the two input indices, and the weight of the second."""
    position = min(max((index + 0.5) * input_size / size - 0.5, 0.0), input_size - 1.0)
    return int(position), np.float32(position - int(position))


@compile_helper
def _prepare_buffers(geometry: Geometry, scratch: int, worker: int) -> Buffers:
    size, width = _get_scratch_size(geometry), geometry.padded_width
    floats = to_pointer(scratch + worker * size, _ZERO)
    for i in range(0, size // 4, LANES):
        store(floats, i, splat(_ZERO))
    row_size = geometry.class_count * width
    buffers = Buffers(
        to_pointer(scratch + worker * size, width),
        offset_pointer(floats, 2 * width),
        offset_pointer(floats, 3 * width),
        offset_pointer(floats, 4 * width),
        offset_pointer(floats, 4 * width + row_size),
        offset_pointer(floats, 4 * width + 3 * row_size),
    )
    for j in range(geometry.width):
        column, fraction = _locate_source(j, geometry.input_width, geometry.width)
        buffers.columns[j], buffers.fractions[j] = column, fraction
    return buffers


@compile_helper
def _get_slot(geometry: Geometry, slots: Pointer, input_row: int) -> Pointer:
    return offset_pointer(slots, (input_row & 1) * geometry.class_count * geometry.padded_width)


@compile_helper
def _get_input_row(geometry: Geometry, tensor: Pointer, sample: int, row: int) -> Pointer:
    pixel = (sample * geometry.input_height + row) * geometry.input_width
    return offset_pointer(tensor, pixel * geometry.class_count)


@compile_helper
def _resize_width(geometry: Geometry, buffers: Buffers, source: Pointer, slot: Pointer) -> None:
    class_count = geometry.class_count
    for j in range(geometry.width):
        fraction = buffers.fractions[j]
        left = offset_pointer(source, buffers.columns[j] * class_count)
        right = offset_pointer(left, class_count if fraction else 0)
        for c in range(class_count):
            slot[c * geometry.padded_width + j] = left[c] + fraction * (right[c] - left[c])


@compile_helper
def _flush_gradient(geometry: Geometry, buffers: Buffers, slot: Pointer, grad: Pointer) -> None:
    """Add the adjoint of `_resize_width` to the row `grad`, and clear `slot`."""
    class_count = geometry.class_count
    for j in range(geometry.width):
        fraction = buffers.fractions[j]
        left = offset_pointer(grad, buffers.columns[j] * class_count)
        right = offset_pointer(left, class_count if fraction else 0)
        for c in range(class_count):
            value = slot[c * geometry.padded_width + j]
            left[c] += value - fraction * value
            right[c] += fraction * value
    for i in range(0, class_count * geometry.padded_width, LANES):
        store(slot, i, splat(_ZERO))


@compile_helper
def _resize_row(
    geometry: Geometry,
    buffers: Buffers,
    logits: Pointer,
    sample: int,
    row: int,
    resized_count: int,
) -> tuple[int, Any, int]:
    """Fill `buffers.row`. Return `_locate_source`, and the input rows that have been resized."""
    top, fraction = _locate_source(row, geometry.input_height, geometry.height)
    bottom = min(top + 1, geometry.input_height - 1)
    for input_row in range(max(top, resized_count), bottom + 1):
        source = _get_input_row(geometry, logits, sample, input_row)
        _resize_width(geometry, buffers, source, _get_slot(geometry, buffers.slots, input_row))
    upper = _get_slot(geometry, buffers.slots, top)
    lower = _get_slot(geometry, buffers.slots, bottom)
    for i in range(0, geometry.class_count * geometry.padded_width, LANES):
        store(buffers.row, i, load(upper, i) + fraction * (load(lower, i) - load(upper, i)))
    return top, fraction, bottom + 1


@compile_helper
def _find_maximum(geometry: Geometry, values: Pointer) -> tuple[Lanes, Lanes]:
    """Return each pixel's largest logit, and the first class that has it."""
    maximum = load(values, 0)
    label = zeros_like(maximum)
    for c in range(1, geometry.class_count):
        value = load(values, c * geometry.padded_width)
        label = select_below(maximum, value, c, label)
        maximum = select_below(maximum, value, value, maximum)
    return maximum, label


@parallelize
def _predict_rows(
    worker: int, worker_count: int, geometry: Geometry, addresses: Addresses, scratch: int
) -> None:
    logits, labels = to_pointer(addresses[0], _ZERO), to_pointer(addresses[1], _BYTE)
    buffers, resized_count = _prepare_buffers(geometry, scratch, worker), 0
    for index in range(*split_range(geometry.sample_count * geometry.height, worker, worker_count)):
        sample, row = divmod(index, geometry.height)
        resized_count = _resize_row(
            geometry, buffers, logits, sample, row, resized_count if row else 0
        )[2]
        for j in range(0, geometry.width, LANES):
            store(buffers.labels, j, _find_maximum(geometry, offset_pointer(buffers.row, j))[1])
        for j in range(geometry.width):
            labels[index * geometry.width + j] = np.int32(buffers.labels[j])


@compile_helper
def _differentiate_pixels(
    geometry: Geometry, values: Pointer, labels: Lanes, smoothing: Any
) -> Lanes:
    """Return the loss of each pixel, and overwrite its logits with their gradient."""
    class_count, stride = geometry.class_count, geometry.padded_width
    maximum = _find_maximum(geometry, values)[0]
    other_weight = np.float32(smoothing / class_count)
    true_weight = np.float32(1 - smoothing + other_weight)
    total = loss = zeros_like(maximum)
    for c in range(class_count):
        logit = load(values, c * stride) - maximum
        loss -= logit * select_below(abs_lanes(labels - c), 0.5, true_weight, other_weight)
        power = exp(logit)
        store(values, c * stride, power)
        total += power
    is_labeled = select_below(labels, class_count, 1.0, 0.0)
    inverse_total = 1.0 / total
    for c in range(class_count):
        target = select_below(abs_lanes(labels - c), 0.5, true_weight, other_weight)
        store(values, c * stride, (load(values, c * stride) * inverse_total - target) * is_labeled)
    return (loss + log2_1p(total - 1.0) * log(2)) * is_labeled


@parallelize
def _differentiate_samples(
    worker: int,
    worker_count: int,
    geometry: Geometry,
    addresses: Addresses,
    scratch: int,
    smoothing: float,
) -> None:
    logits, masks = to_pointer(addresses[0], _ZERO), to_pointer(addresses[1], _BYTE)
    grad, losses = to_pointer(addresses[2], _ZERO), to_pointer(addresses[3], 0.0)
    buffers = _prepare_buffers(geometry, scratch, worker)
    for j in range(geometry.width, geometry.padded_width):
        buffers.labels[j] = geometry.class_count
    for sample in range(*split_range(geometry.sample_count, worker, worker_count)):
        loss, resized_count, flushed_count = splat(0.0), 0, 0
        for row in range(geometry.height + 1):
            top, fraction = geometry.input_height, _ZERO
            if row < geometry.height:
                top, fraction, resized_count = _resize_row(
                    geometry, buffers, logits, sample, row, resized_count
                )
            for input_row in range(flushed_count, top):
                slot = _get_slot(geometry, buffers.grad_slots, input_row)
                target = _get_input_row(geometry, grad, sample, input_row)
                _flush_gradient(geometry, buffers, slot, target)
            flushed_count = top
            if row == geometry.height:
                break
            mask_row = offset_pointer(masks, (sample * geometry.height + row) * geometry.width)
            for j in range(geometry.width):
                buffers.labels[j] = mask_row[j]
            for j in range(0, geometry.width, LANES):
                pixels, labels = offset_pointer(buffers.row, j), load(buffers.labels, j)
                loss += to_float64(_differentiate_pixels(geometry, pixels, labels, smoothing))
            upper = _get_slot(geometry, buffers.grad_slots, top)
            lower = _get_slot(geometry, buffers.grad_slots, min(top + 1, geometry.input_height - 1))
            for i in range(0, geometry.class_count * geometry.padded_width, LANES):
                value = load(buffers.row, i)
                store(upper, i, load(upper, i) + (value - fraction * value))
                store(lower, i, load(lower, i) + fraction * value)
        losses[sample] = sum_lanes(loss)


@compile_kernel
def _run_prediction(thread_config: ThreadConfig, geometry: Geometry, addresses: Addresses) -> None:
    scratch = allocate_scratch(thread_config[1] * _get_scratch_size(geometry))
    _predict_rows(thread_config, geometry, addresses, scratch)
    free_scratch(scratch)


@compile_kernel
def _run_loss(
    thread_config: ThreadConfig, geometry: Geometry, addresses: Addresses, smoothing: float
) -> None:
    scratch = allocate_scratch(thread_config[1] * _get_scratch_size(geometry))
    _differentiate_samples(thread_config, geometry, addresses, scratch, smoothing)
    free_scratch(scratch)


def _create_geometry(logits: Tensor, height: int, width: int) -> Geometry:
    return Geometry._make([*logits.shape, height, width, -(-width // LANES) * LANES])


def predict_labels(logits: Tensor, height: int, width: int) -> Tensor:
    """Return uint8 (N, height, width) for float32 (N, classes, H, W), with at most 256 classes."""
    logits = logits.contiguous(memory_format=torch.channels_last)
    labels = logits.new_empty(len(logits), height, width, dtype=torch.uint8)
    work = labels.numel() * logits.shape[1]
    _run_prediction(
        get_thread_config(torch.get_num_threads(), work, len(logits) * height),
        _create_geometry(logits, height, width),
        (logits.data_ptr(), labels.data_ptr()),
    )
    return labels


def differentiate_cross_entropy(
    logits: Tensor, masks: Tensor, smoothing: float
) -> tuple[Tensor, Tensor]:
    """Return the summed loss and its gradient. A label of uint8 `masks` may be no class's."""
    logits, masks = logits.contiguous(memory_format=torch.channels_last), masks.contiguous()
    grad, losses = torch.zeros_like(logits), logits.new_empty(len(logits), dtype=torch.float64)
    _run_loss(
        get_thread_config(torch.get_num_threads(), masks.numel() * logits.shape[1], len(logits)),
        _create_geometry(logits, *masks.shape[1:]),
        tuple(tensor.data_ptr() for tensor in (logits, masks, grad, losses)),
        float(smoothing),
    )
    return losses.sum().float(), grad
