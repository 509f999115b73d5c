"""GroupNorm and ReLU for GPU inference, in one Triton kernel.

PyTorch's GroupNorm converts from channels-last layout and half precision, and takes longer than
all the convolutions together.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

TILE_SIZE = 4096


def forward(
    x: Tensor, weight: Tensor, bias: Tensor, group_size: int, eps: float, relu: bool
) -> Tensor:
    """Normalize the channels-last `x` over groups of `group_size` channels, a power of two."""
    y, (sample_count, channel_count, height, width) = torch.empty_like(x), x.shape
    # A power of two that is a multiple of `group_size` and divides `channel_count`.
    block_channels = max(group_size, min(channel_count & -channel_count, 64))
    sizes = height * width, channel_count, group_size, block_channels, TILE_SIZE // block_channels
    with torch.cuda.device_of(x):
        _normalize_groups[sample_count, channel_count // block_channels](
            x, y, weight, bias, eps, relu, *sizes
        )
    return y


@triton.jit  # type: ignore[untyped-decorator]
def _normalize_groups(  # type: ignore[no-untyped-def]
    x,
    y,
    weight,
    bias,
    eps,
    RELU: tl.constexpr,
    PIXEL_COUNT: tl.constexpr,
    CHANNEL_COUNT: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
):
    channel = tl.program_id(1) * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS)
    row = tl.arange(0, BLOCK_ROWS)[:, None]
    offsets = (
        tl.program_id(0).to(tl.int64) * PIXEL_COUNT * CHANNEL_COUNT
        + row * CHANNEL_COUNT
        + channel[None, :]
    )
    total = tl.zeros((BLOCK_ROWS, BLOCK_CHANNELS), tl.float32)
    squares = tl.zeros((BLOCK_ROWS, BLOCK_CHANNELS), tl.float32)
    for first_row in range(0, PIXEL_COUNT, BLOCK_ROWS):
        values = tl.load(
            x + offsets + first_row * CHANNEL_COUNT, first_row + row < PIXEL_COUNT, 0.0
        ).to(tl.float32)
        total += values
        squares += values * values
    mean = _average_groups(tl.sum(total, 0), GROUP_SIZE, BLOCK_CHANNELS) / PIXEL_COUNT
    variance = (
        _average_groups(tl.sum(squares, 0), GROUP_SIZE, BLOCK_CHANNELS) / PIXEL_COUNT - mean * mean
    )
    scale = tl.load(weight + channel) * tl.rsqrt(tl.maximum(variance, 0.0) + eps)
    shift = tl.load(bias + channel) - mean * scale
    for first_row in range(0, PIXEL_COUNT, BLOCK_ROWS):
        values = tl.load(
            x + offsets + first_row * CHANNEL_COUNT, first_row + row < PIXEL_COUNT, 0.0
        ).to(tl.float32)
        values = values * scale[None, :] + shift[None, :]
        if RELU:
            values = tl.where(values < 0, 0.0, values)  # Unlike `maximum`, this propagates NaN.
        tl.store(y + offsets + first_row * CHANNEL_COUNT, values, first_row + row < PIXEL_COUNT)


@triton.jit  # type: ignore[untyped-decorator]
def _average_groups(values, GROUP_SIZE: tl.constexpr, BLOCK_CHANNELS: tl.constexpr):  # type: ignore[no-untyped-def]
    """Return the mean over each channel's group."""
    grouped = tl.reshape(values, (BLOCK_CHANNELS // GROUP_SIZE, GROUP_SIZE))
    means = tl.sum(grouped, 1, keep_dims=True) / GROUP_SIZE
    return tl.reshape(
        tl.broadcast_to(means, (BLOCK_CHANNELS // GROUP_SIZE, GROUP_SIZE)), (BLOCK_CHANNELS,)
    )
