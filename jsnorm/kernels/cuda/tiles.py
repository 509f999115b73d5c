"""Split a channels-first or channels-last tensor into tiles of rows by channels.

A group (the batch or one sample) shares statistics, and its rows are its positions.
"""

from typing import Any, NamedTuple

import triton.language as tl

from jsnorm.kernels.cuda.runtime import compile_kernel, round_up_to_power_of_two
from jsnorm.kernels.dispatch import TensorSpec

TILE_SIZE = 4096
TARGET_PROGRAM_COUNT = 512
"""Enough programs to occupy the GPU, and few enough to reduce their sums quickly."""


class TilePlan(NamedTuple):
    group_count: int
    chunk_count: int
    """The number of programs that sum the rows of one group."""
    chunk_grid: tuple[int, int]
    tile_grid: tuple[int, int]
    tiling_arguments: tuple[Any, ...]
    """The trailing arguments of the kernels that read the whole tensor."""


def compute_tiles(tensor_spec: TensorSpec, per_sample: bool) -> TilePlan:
    (sample_count, channel_count, position_count), channels_last = tensor_spec.get_flat_shape()
    group_count = sample_count if per_sample else 1
    row_count, padded_size = (
        sample_count * position_count // group_count,
        round_up_to_power_of_two(channel_count),
    )
    tile_rows = min(
        round_up_to_power_of_two(row_count),
        TILE_SIZE // (min(padded_size, 64) if channels_last else 1),
    )
    tile_channels = min(padded_size, TILE_SIZE // tile_rows)
    tile_count, block_count = -(-row_count // tile_rows), -(-channel_count // tile_channels)
    chunk_count = max(1, min(tile_count, TARGET_PROGRAM_COUNT // (group_count * block_count)))
    tiling_arguments = (
        row_count,
        channel_count,
        position_count,
        channels_last,
        tile_rows,
        tile_channels,
    )
    return TilePlan(
        group_count,
        chunk_count,
        (group_count * chunk_count, block_count),
        (group_count * tile_count, block_count),
        tiling_arguments,
    )


@compile_kernel
def compute_offsets(
    group: tl.tensor,
    r: tl.tensor,
    c: tl.tensor,
    row_count: tl.tensor,
    channel_count: tl.tensor,
    run_length: tl.tensor,
    CHANNELS_LAST: tl.constexpr,
) -> tl.tensor:
    if CHANNELS_LAST:
        group_offsets = r[:, None] * channel_count + c[None, :]
    else:
        group_offsets = (r // run_length * channel_count * run_length + r % run_length)[
            :, None
        ] + c[None, :] * run_length
    return group * row_count * channel_count + group_offsets
