"""The two passes of a James-Stein layer over a tensor: sum by channel, and rescale.

The tensor's shape is (groups, rows, channels, run length), and each group has its own statistics.
A run is a sample's positions in channels-first layout, and one position in channels-last layout.
The shape alone determines how rows are split into chunks, so the thread count affects no result.
"""

from math import inf
from typing import NamedTuple

from jsnorm.kernels.cpu.runtime import ELEMENTS_PER_WORKER, compile_helper, parallelize, split_range
from jsnorm.kernels.cpu.simd import (
    LANES,
    Lanes,
    Pointer,
    extract_lane,
    load,
    load_cyclic,
    mask_lanes,
    offset_pointer,
    prefetch,
    select_below,
    splat,
    store,
    sum_lanes,
    to_float64,
    zeros_like,
)

ROWS_PER_BLOCK = 8
WIDE_CHANNEL_COUNT = 256
PREFETCH_DISTANCE = 1024
MAX_CHUNKS = 64
MIN_VALUES_PER_CHUNK = 256
"""Per channel. With fewer, reducing the chunks' sums would cost as much as computing them."""


class ChannelLayout(NamedTuple):
    group_count: int
    row_count: int
    channel_count: int
    run_length: int
    chunk_count: int


def compute_layout(shape: tuple[int, ...], channels_last: bool, per_sample: bool) -> ChannelLayout:
    sample_count, channel_count, position_count = shape
    group_count = sample_count if per_sample else 1
    run_length = 1 if channels_last else position_count
    row_count = sample_count * position_count // (group_count * run_length)
    useful_chunk_count = row_count * channel_count * run_length // ELEMENTS_PER_WORKER
    chunk_count = max(
        1,
        min(
            MAX_CHUNKS // group_count,
            row_count * run_length // MIN_VALUES_PER_CHUNK,
            row_count,
            useful_chunk_count,
        ),
    )
    return ChannelLayout(group_count, row_count, channel_count, run_length, chunk_count)


@compile_helper
def count_channel_parts(worker_count: int, layout: ChannelLayout) -> int:
    """Return into how many parts to split the channels, if there are too few chunks per worker."""
    chunk_count = layout.group_count * layout.chunk_count
    return 1 if layout.run_length == 1 or chunk_count >= 4 * worker_count else worker_count


@compile_helper
def _is_narrow(layout: ChannelLayout) -> bool:
    """Return whether one SIMD vector holds several rows."""
    return layout.run_length == 1 and 2 * layout.channel_count <= LANES


@compile_helper
def _mask_inactive(
    grad: Lanes, deviation: Lanes, terms: Pointer, layout: ChannelLayout, group: int, c: int
) -> Lanes:
    """Zero `grad` where `rescale_channels` with `terms` gave ReLU no positive value."""
    count = layout.channel_count - c
    slope = offset_pointer(terms, 3 * group * layout.channel_count + c)
    value = deviation * load(slope, 0, count) + load(slope, layout.channel_count, count)
    return select_below(zeros_like(value), value, grad, 0.0)


@parallelize
def sum_channels(
    worker: int,
    worker_count: int,
    layout: ChannelLayout,
    x: Pointer,
    grad_y: Pointer | None,
    centers: Pointer,
    sums: Pointer,
    relu_terms: Pointer | None,
    relu_tensors: tuple[Pointer, Pointer] | None,
) -> None:
    """Sum u and u * (x - center) by chunk and channel in float64; u is grad_y or x - center.

    For channels-last rows of over 8 channels, u can be the gradient before a ReLU. `relu_terms`
    are then the `terms` of the forward pass. If that added a residual, `relu_tensors` are its
    output and a tensor that receives u.
    """
    group_count, row_count, channel_count, run_length, chunk_count = layout
    part_count = count_channel_parts(worker_count, layout)
    for task in range(*split_range(group_count * chunk_count * part_count, worker, worker_count)):
        chunk = task // part_count
        group = chunk // chunk_count
        first_row, end_row = split_range(row_count, chunk % chunk_count, chunk_count)
        first_channel, end_channel = split_range(channel_count, task % part_count, part_count)
        center = offset_pointer(centers, group * channel_count)
        u_sums = offset_pointer(sums, 2 * chunk * channel_count)
        product_sums = offset_pointer(u_sums, channel_count)
        for c in range(first_channel, end_channel):
            u_sums[c] = product_sums[c] = 0.0
        if _is_narrow(layout):
            step = LANES // channel_count * channel_count
            end = (group * row_count + end_row) * channel_count
            center_value = load_cyclic(center, 0, channel_count)
            u_sum = product_sum = splat(0.0)
            for i in range((group * row_count + first_row) * channel_count, end, step):
                deviation = mask_lanes(load(x, i, end - i) - center_value, end - i)
                u = to_float64(deviation if grad_y is None else load(grad_y, i, end - i))
                u_sum, product_sum = u_sum + u, product_sum + u * to_float64(deviation)
            for lane in range(step):
                u_sums[lane % channel_count] += extract_lane(u_sum, lane)
                product_sums[lane % channel_count] += extract_lane(product_sum, lane)
            continue
        # Wide rows need smaller blocks, or they and the prefetched rows overflow the L1 cache.
        block_rows = (
            ROWS_PER_BLOCK // 2
            if run_length == 1 and channel_count > WIDE_CHANNEL_COUNT
            else ROWS_PER_BLOCK
        )
        for block_start in range(
            group * row_count + first_row, group * row_count + end_row, block_rows
        ):
            block_end = min(block_start + block_rows, group * row_count + end_row)
            if run_length == 1:
                prefetch_offset = block_end * channel_count + 2 * PREFETCH_DISTANCE
                for c in range(0, channel_count, LANES):
                    count = channel_count - c
                    center_value = load(center, c, count)
                    u_sum, product_sum = load(u_sums, c, count), load(product_sums, c, count)
                    for row in range(block_start, block_end):
                        # The hardware prefetcher does not predict column-wise access.
                        prefetch_offset += LANES
                        prefetch(x, prefetch_offset)
                        if grad_y is not None:
                            prefetch(grad_y, prefetch_offset)
                        deviation = load(x, row * channel_count + c, count) - center_value
                        value = deviation
                        if grad_y is not None:
                            value = load(grad_y, row * channel_count + c, count)
                        if relu_terms is not None:
                            value = _mask_inactive(value, deviation, relu_terms, layout, group, c)
                        if relu_tensors is not None:
                            (y, masked), i = relu_tensors, row * channel_count + c
                            prefetch(y, prefetch_offset)
                            prefetch(masked, prefetch_offset)
                            value = select_below(zeros_like(value), load(y, i, count), value, 0.0)
                            store(masked, i, value, count)
                        u = to_float64(value)
                        u_sum, product_sum = u_sum + u, product_sum + u * to_float64(deviation)
                    store(u_sums, c, u_sum, count)
                    store(product_sums, c, product_sum, count)
            else:
                for c in range(first_channel, end_channel):
                    u_sum = product_sum = splat(0.0)
                    for row in range(block_start, block_end):
                        start = (row * channel_count + c) * run_length
                        for i in range(0, run_length, LANES):
                            deviation = mask_lanes(
                                load(x, start + i, run_length - i) - center[c], run_length - i
                            )
                            u = to_float64(
                                deviation
                                if grad_y is None
                                else load(grad_y, start + i, run_length - i)
                            )
                            u_sum, product_sum = u_sum + u, product_sum + u * to_float64(deviation)
                    u_sums[c] += sum_lanes(u_sum)
                    product_sums[c] += sum_lanes(product_sum)


@parallelize
def rescale_channels(
    worker: int,
    worker_count: int,
    layout: ChannelLayout,
    x: Pointer,
    grad_y: Pointer | None,
    centers: Pointer,
    terms: Pointer,
    out: Pointer,
    relu_terms: Pointer | None,
    relu: bool,
) -> None:
    """Write slope * (x - center) + offset + gain * grad_y; `terms` holds those three by group.

    `relu_terms` mask `grad_y` as in `sum_channels`. For the same rows, `relu` applies to `out`.
    """
    group_count, row_count, channel_count, run_length, _ = layout
    min_value = 0.0 if relu else -inf
    # The unit of work is a row in channels-last layout, and otherwise a run.
    units_per_group = row_count if run_length == 1 else row_count * channel_count
    first_index, end_index = split_range(group_count * units_per_group, worker, worker_count)
    for group in range(
        first_index // units_per_group, (end_index + units_per_group - 1) // units_per_group
    ):
        center = offset_pointer(centers, group * channel_count)
        slope = offset_pointer(terms, 3 * group * channel_count)
        offset = offset_pointer(slope, channel_count)
        gain = offset_pointer(slope, 2 * channel_count)
        begin = max(first_index, group * units_per_group)
        end = min(end_index, (group + 1) * units_per_group)
        if _is_narrow(layout):
            center_lanes = load_cyclic(center, 0, channel_count)
            slopes = load_cyclic(slope, 0, channel_count)
            offsets = load_cyclic(offset, 0, channel_count)
            gains = load_cyclic(gain, 0, channel_count)
            for i in range(
                begin * channel_count, end * channel_count, LANES // channel_count * channel_count
            ):
                count = end * channel_count - i
                value = (load(x, i, count) - center_lanes) * slopes + offsets
                if grad_y is not None:
                    value += load(grad_y, i, count) * gains
                store(out, i, value, count)
        elif run_length == 1:
            for row in range(begin, end):
                for c in range(0, channel_count, LANES):
                    i, count = row * channel_count + c, channel_count - c
                    prefetch(x, i + PREFETCH_DISTANCE)
                    prefetch(out, i + PREFETCH_DISTANCE)
                    if grad_y is not None:
                        prefetch(grad_y, i + PREFETCH_DISTANCE)
                    deviation = load(x, i, count) - load(center, c, count)
                    value = deviation * load(slope, c, count) + load(offset, c, count)
                    if grad_y is not None:
                        grad = load(grad_y, i, count)
                        if relu_terms is not None:
                            grad = _mask_inactive(grad, deviation, relu_terms, layout, group, c)
                        value += grad * load(gain, c, count)
                    store(out, i, select_below(value, min_value, min_value, value), count)
        else:
            c = begin % channel_count
            for start in range(begin * run_length, end * run_length, run_length):
                center_value = center[c]
                slope_value = slope[c]
                offset_value = offset[c]
                gain_value = gain[c]
                for i in range(start, start + run_length, LANES):
                    count = start + run_length - i
                    value = (load(x, i, count) - center_value) * slope_value + offset_value
                    if grad_y is not None:
                        value += load(grad_y, i, count) * gain_value
                    store(out, i, value, count)
                c = c + 1 if c + 1 < channel_count else 0
