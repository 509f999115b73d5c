"""Turn the sums by channel into the terms that rescale a tensor, in float64.

`shrunk_count` is the number of channels for a James-Stein layer, and 0 for BatchNorm.
docs/norms.md derives the backward pass.
"""

from typing import Any

from jsnorm.kernels.cpu.channel_passes import (
    ChannelLayout,
)
from jsnorm.kernels.cpu.runtime import (
    compile_helper,
    parallelize,
    split_range,
    sum_rows,
)
from jsnorm.kernels.cpu.simd import (
    LANES,
    Pointer,
    abs_lanes,
    load,
    mask_lanes,
    offset_pointer,
    splat,
    sqrt_lanes,
    store,
    sum_lanes,
    to_float64,
    to_pointer,
)

RunningState = tuple[int, int, int, float]
"""The addresses of the running mean, variance and batch count, and the momentum or -1."""


@compile_helper
def _compute_shrinkage(values: Pointer, count: int) -> tuple[float, float, float, float]:
    """Return the factor, and s, a, b such that d factor / d values[c] = s (a - b s values[c])."""
    l1_norm = total = squares = splat(0.0)
    for c in range(0, count, LANES):
        l1_norm += abs_lanes(load(values, c, count - c))
    if count < 3 or sum_lanes(l1_norm) < 1e-300:
        return 1.0, 0.0, 0.0, 0.0
    scale = 1 / sum_lanes(l1_norm)
    for c in range(0, count, LANES):
        scaled = load(values, c, count - c) * scale
        total, squares = total + scaled, squares + scaled * scaled
    mean = sum_lanes(total) / count
    ratio = (count - 2) * mean / sum_lanes(squares)
    return 2 / count + ratio * mean, scale, 2 * ratio / count, 2 * ratio * mean / sum_lanes(squares)


@compile_helper
def _reduce_chunks(sums: Pointer, group: int, layout: ChannelLayout) -> Pointer:
    first = offset_pointer(sums, 2 * group * layout.chunk_count * layout.channel_count)
    sum_rows(first, layout.chunk_count, 2 * layout.channel_count, 2 * layout.channel_count, first)
    return first


@parallelize
def compute_forward_terms(
    worker: int,
    worker_count: int,
    layout: ChannelLayout,
    shrunk_count: int,
    sums: Pointer,
    weight: Pointer,
    bias: Pointer,
    eps: float,
    statistics: Pointer,
    centers: Pointer,
    terms: Pointer,
) -> None:
    channel_count, inverse_count = layout.channel_count, 1 / (layout.row_count * layout.run_length)
    for group in range(*split_range(layout.group_count, worker, worker_count)):
        group_sums = _reduce_chunks(sums, group, layout)
        means = offset_pointer(statistics, 2 * group * channel_count)
        center = offset_pointer(centers, group * channel_count)
        term = offset_pointer(terms, 3 * group * channel_count)
        variances = offset_pointer(means, channel_count)
        for c in range(0, channel_count, LANES):
            count = channel_count - c
            mean_offset = load(group_sums, c, count) * inverse_count
            mean_square = load(group_sums, channel_count + c, count) * inverse_count
            store(means, c, to_float64(load(center, c, count)) + mean_offset, count)
            store(variances, c, abs_lanes(mean_square - mean_offset * mean_offset), count)
        mean_factor = _compute_shrinkage(means, shrunk_count)[0]
        var_factor = _compute_shrinkage(variances, shrunk_count)[0]
        for c in range(0, channel_count, LANES):
            count = channel_count - c
            mean = load(means, c, count)
            store(center, c, mean, count)
            slope = to_float64(load(weight, c, count)) / sqrt_lanes(
                var_factor * load(variances, c, count) + eps
            )
            mean_shift = to_float64(load(center, c, count)) - mean_factor * mean
            store(term, c, slope, count)
            store(term, 2 * channel_count + c, splat(1.0), count)  # The gain of a residual.
            store(
                term,
                channel_count + c,
                to_float64(load(bias, c, count)) + slope * mean_shift,
                count,
            )


@parallelize
def compute_backward_terms(
    worker: int,
    worker_count: int,
    layout: ChannelLayout,
    shrunk_count: int,
    sums: Pointer,
    weight: Pointer,
    eps: float,
    statistics: Pointer,
    centers: Pointer,
    terms: Pointer,
    grads: Pointer,
) -> None:
    channel_count, inverse_count = layout.channel_count, 1 / (layout.row_count * layout.run_length)
    for group in range(*split_range(layout.group_count, worker, worker_count)):
        group_sums = _reduce_chunks(sums, group, layout)
        means = offset_pointer(statistics, 2 * group * channel_count)
        center = offset_pointer(centers, group * channel_count)
        term = offset_pointer(terms, 3 * group * channel_count)
        variances = offset_pointer(means, channel_count)
        grad = offset_pointer(grads, 2 * group * channel_count)
        mean_factor, mean_scale, mean_a, mean_b = _compute_shrinkage(means, shrunk_count)
        var_factor, var_scale, var_a, var_b = _compute_shrinkage(variances, shrunk_count)
        grad_mean_factor = grad_var_factor = splat(0.0)
        for c in range(0, channel_count, LANES):
            count = channel_count - c
            mean = load(means, c, count)
            var = load(variances, c, count)
            grad_bias = load(group_sums, c, count)
            rstd = mask_lanes(1.0 / sqrt_lanes(var_factor * var + eps), count)
            mean_shift = to_float64(load(center, c, count)) - mean_factor * mean
            gain = to_float64(load(weight, c, count)) * rstd
            grad_weight = rstd * (
                load(group_sums, channel_count + c, count) + mean_shift * grad_bias
            )
            store(grad, c, grad_weight, count)
            store(grad, channel_count + c, grad_bias, count)
            store(term, 2 * channel_count + c, gain, count)
            # Overwrite the sums with the gradients of the shrunk statistics.
            grad_mean, grad_var = -1.0 * gain * grad_bias, -0.5 * gain * rstd * grad_weight
            store(group_sums, c, grad_mean, count)
            store(group_sums, channel_count + c, grad_var, count)
            grad_mean_factor += grad_mean * (mean * mean_scale)
            grad_var_factor += grad_var * (var * var_scale)
        for c in range(0, channel_count, LANES):
            count = channel_count - c
            mean, var = load(means, c, count), load(variances, c, count)
            mean_correction = sum_lanes(grad_mean_factor) * (mean_a - mean_b * (mean * mean_scale))
            var_correction = sum_lanes(grad_var_factor) * (var_a - var_b * (var * var_scale))
            slope = (
                2
                * inverse_count
                * (var_factor * load(group_sums, channel_count + c, count) + var_correction)
            )
            offset = inverse_count * (mean_factor * load(group_sums, c, count) + mean_correction)
            store(term, c, slope, count)
            store(
                term,
                channel_count + c,
                offset + slope * (to_float64(load(center, c, count)) - mean),
                count,
            )


@compile_helper
def update_running_statistics(
    layout: ChannelLayout,
    shrunk_count: int,
    statistics: Pointer,
    running_state: RunningState,
    parameter_type: Any,
) -> None:
    channel_count, value_count = layout.channel_count, layout.row_count * layout.run_length
    batch_count = to_pointer(running_state[2], channel_count)
    batch_count[0] += 1
    momentum = running_state[3] if running_state[3] >= 0 else 1 / batch_count[0]
    for index, address in enumerate(running_state[:2]):
        running = to_pointer(address, parameter_type)
        values = offset_pointer(statistics, index * channel_count)
        factor = _compute_shrinkage(values, shrunk_count)[0] * (value_count / (value_count - index))
        for c in range(0, channel_count, LANES):
            count = channel_count - c
            previous = to_float64(load(running, c, count))
            updated = previous + momentum * (factor * load(values, c, count) - previous)
            store(running, c, updated, count)
