"""Blur corruptions."""

from functools import cache

import cv2
import numpy as np
from numpy import uint64

from jsnorm.corruptions.base import (
    FloatArray,
    IndexArray,
    Uint8Array,
    compile_kernel,
    convert_to_uint8,
    define_corruption,
)
from jsnorm.corruptions.filters import (
    apply_gaussian_filter,
    apply_motion_filter,
    pad_images,
    sum_zoomed_images,
)
from jsnorm.corruptions.random_values import RandomStreams


@define_corruption(
    cifar=[(0.3, 0.4), (0.4, 0.5), (0.5, 0.6), (1, 0.2), (1.5, 0.1)],
    imagenet=[(3, 0.1), (4, 0.5), (6, 0.5), (8, 0.5), (10, 0.5)],
)
def defocus_blur(
    images: Uint8Array, random_streams: RandomStreams, radius: float, alias_std: float
) -> Uint8Array:
    offsets, weights = _create_disc_kernel(radius, alias_std)
    image_count, height, width, _ = images.shape
    padding = int(np.abs(offsets).max())
    stride = (width + 2 * padding) * 3
    padded = pad_images(images, padding, "reflect").reshape(image_count, -1)
    output = np.empty((image_count, height, width * 3), np.uint8)
    _correlate_pairs(padded, padding * (stride + 3), stride, offsets @ (stride, 3), weights, output)
    return output.reshape(images.shape)


@define_corruption(
    cifar=[(0.05, 1, 1), (0.25, 1, 1), (0.4, 1, 1), (0.25, 1, 2), (0.4, 1, 2)],
    imagenet=[(0.7, 1, 2), (0.9, 2, 1), (1, 2, 3), (1.1, 3, 2), (1.5, 4, 2)],
)
def glass_blur(
    images: Uint8Array, random_streams: RandomStreams, std: float, max_offset: int, pass_count: int
) -> Uint8Array:
    images = convert_to_uint8(apply_gaussian_filter(images, std))
    for _ in range(pass_count):
        _copy_neighbors(images, random_streams.sample_bits(*images.shape[1:3]), max_offset)
    return convert_to_uint8(apply_gaussian_filter(images, std))


@define_corruption(
    cifar=[(6, 1), (6, 1.5), (6, 2), (8, 2), (9, 2.5)],
    imagenet=[(10, 3), (15, 5), (15, 8), (15, 12), (20, 15)],
)
def motion_blur(
    images: Uint8Array, random_streams: RandomStreams, radius: int, std: float
) -> Uint8Array:
    return apply_motion_filter(images, radius, std, random_streams.sample_uniform(-45, 45))


@define_corruption(
    cifar=[(0.01, 7), (0.01, 12), (0.01, 16), (0.01, 21), (0.01, 26)],
    imagenet=[(0.01, 12), (0.01, 16), (0.02, 11), (0.02, 13), (0.03, 11)],
)
def zoom_blur(
    images: Uint8Array, random_streams: RandomStreams, step: float, zoom_count: int
) -> Uint8Array:
    # The factors carry arange's rounding errors, which decide some crops' sizes.
    factors = np.arange(1, 1 + step * (zoom_count - 0.5), step).tolist()
    x = (images / 255).astype(np.float32)
    mean = (x + sum_zoomed_images(x, factors)) / (zoom_count + 1)
    return (np.minimum(mean, 1) * 255).astype(np.uint8)


@define_corruption(cifar=[0.4, 0.6, 0.7, 0.8, 1], imagenet=[1, 2, 3, 4, 6])
def gaussian_blur(images: Uint8Array, random_streams: RandomStreams, std: float) -> Uint8Array:
    return convert_to_uint8(apply_gaussian_filter(images, std))


@cache
def _create_disc_kernel(radius: float, alias_std: float) -> tuple[IndexArray, FloatArray]:
    """Return half of the benchmark's float32 kernel: (row, column) offsets and sorted weights."""
    padding, window = (8, 3) if radius <= 8 else (int(radius), 5)
    squared_offsets = np.arange(-padding, padding + 1) ** 2
    disc = (squared_offsets[:, None] + squared_offsets <= radius**2).astype(np.float32)
    kernel = np.asarray(
        cv2.GaussianBlur(disc / disc.sum(), (window, window), alias_std), np.float64
    )
    kernel[padding, padding] /= 2  # The center tap is paired with itself, so it is read twice.
    half_kernel = kernel.ravel()[: kernel.size // 2 + 1]
    taps = np.argsort(half_kernel, kind="stable")[np.count_nonzero(half_kernel < 1e-20) :]
    return np.stack(np.divmod(taps, len(kernel)), axis=1) - padding, half_kernel[taps]


@compile_kernel
def _correlate_pairs(
    source: Uint8Array,
    origin: int,
    stride: int,
    offsets: IndexArray,
    weights: FloatArray,
    output: Uint8Array,
) -> None:
    """Sum the taps that share a weight as integers, and multiply each sum once."""
    length = output.shape[2]
    tap_sum, total = np.zeros(length, np.uint16), np.zeros(length)
    for n in range(output.shape[0]):
        for y in range(output.shape[1]):
            center = origin + y * stride
            for t in range(len(weights)):
                before, after = uint64(center + offsets[t]), uint64(center - offsets[t])
                for j in range(length):
                    tap_sum[j] += source[n, before + uint64(j)] + source[n, after + uint64(j)]
                weight = weights[t]
                # More than 128 pairs of bytes could overflow uint16.
                if t == len(weights) - 1 or weights[t + 1] != weight or t % 128 == 127:
                    for j in range(length):
                        total[j] += tap_sum[j] * weight
                        tap_sum[j] = 0
            for j in range(length):
                output[n, y, j] = np.int32(min(total[j], 255.0))
                total[j] = 0


@compile_kernel
def _copy_neighbors(images: Uint8Array, bits: IndexArray, max_offset: int) -> None:
    """Copy pixels as the benchmark does: one way instead of swapping, with asymmetric offsets."""
    image_count, height, width, _ = images.shape
    for n in range(image_count):
        for y in range(height - max_offset, max_offset, -1):
            for x in range(width - max_offset, max_offset, -1):
                random_bits = np.int64(bits[n, y, x])
                row = y + ((random_bits & 0xFFFF) * 2 * max_offset >> 16) - max_offset
                column = x + ((random_bits >> 16) * 2 * max_offset >> 16) - max_offset
                for c in range(3):
                    images[n, y, x, c] = images[n, row, column, c]
