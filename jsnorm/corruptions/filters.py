"""The image operations that corruptions share. Each takes a batch as (N, H, W, C).

Inner loops index with unsigned integers: Numba must check a signed index for wrap-around, and that
check keeps it from using vector instructions.
"""

from functools import lru_cache
from math import ceil, exp, floor, prod
from typing import Any, Literal

import numpy as np
from numpy import uint64
from numpy.typing import NDArray

from jsnorm.corruptions.base import FloatArray, IndexArray, Uint8Array, compile_kernel

Border = Literal["edge", "reflect"]


def gather_pixels(images: NDArray[Any], rows: IndexArray, columns: IndexArray) -> NDArray[Any]:
    """Return `images[:, rows][:, :, columns]`, several times faster."""
    image_count, height, _, channels = images.shape
    values = (columns[:, None] * channels + np.arange(channels)).ravel().astype(np.uint32)
    output = np.empty((image_count, len(rows), len(values)), images.dtype)
    _gather_values(
        np.ascontiguousarray(images).reshape(image_count, height, -1), rows, values, output
    )
    return output.reshape(image_count, len(rows), len(columns), channels)


def pad_images(images: NDArray[Any], padding: int, border: Border) -> NDArray[Any]:
    return gather_pixels(
        images, *(_compute_padded_indices(size, padding, border) for size in images.shape[1:3])
    )


def compute_gaussian_weights(std: float, truncate: float) -> FloatArray:
    radius = int(truncate * std + 0.5)
    weights = np.array([exp(-0.5 / (std * std) * i**2) for i in range(-radius, radius + 1)])
    weights /= weights.sum()
    return weights


def apply_gaussian_filter(images: FloatArray | Uint8Array, std: float) -> FloatArray:
    """Match scikit-image's Gaussian filter exactly, including its scaling of uint8 to [0, 1]."""
    weights = compute_gaussian_weights(std, 4)
    padded = pad_images(images, len(weights) // 2, "edge")
    padded = padded / 255 if padded.dtype == np.uint8 else padded
    return _filter_axis(_filter_axis(padded, weights, axis=1), weights, axis=2)


def apply_motion_filter(
    images: Uint8Array, radius: int, std: float, degrees: FloatArray
) -> Uint8Array:
    """Apply ImageMagick's one-sided motion blur, with an angle for each image."""
    steps = np.arange(min(2 * radius, floor(6 * std)) + 1)  # Further weights vanish in float32.
    weights = np.exp(-(steps**2) / (2 * std**2))
    angles = np.deg2rad(degrees)[:, None]
    padding = len(steps) - 1
    rows = np.ceil(steps * np.sin(angles) - 0.5).astype(np.int64) + padding
    columns = np.ceil(steps * np.cos(angles) - 0.5).astype(np.int64) + padding
    image_count, height, width, channels = images.shape
    stride = (width + 2 * padding) * channels
    padded = pad_images(images, padding, "edge").reshape(image_count, -1)
    output = np.empty((image_count, height, width * channels), np.uint8)
    taps = (weights / weights.sum()).astype(np.float32)
    _correlate_motion(padded, stride, rows * stride + columns * channels, taps, output)
    return output.reshape(images.shape)


def sum_zoomed_images(images: NDArray[np.float32], factors: list[float]) -> NDArray[np.float32]:
    """Sum bilinear center zooms in float32, in the order of `factors`."""
    image_count, height, width, channels = images.shape
    # With the images along the last axis, one vector instruction processes several images.
    source = np.ascontiguousarray(images.reshape(image_count, -1).T).reshape(height, width, -1)
    total = np.zeros_like(source)
    for factor in factors:
        _add_resampled(
            source,
            _compute_zoom_coordinates(height, factor),
            _compute_zoom_coordinates(width, factor),
            total,
        )
    return total.reshape(-1, image_count).T.reshape(image_count, height, width, channels)


def blend_color(
    images: Uint8Array,
    image_weight: FloatArray,
    color_weight: FloatArray,
    color: tuple[int, int, int],
) -> Uint8Array:
    """Return `image_weight * image + color_weight * color`, with weights for each pixel."""
    output = np.empty_like(images)
    color_values = np.array(color, np.float64)
    _blend_pixels(
        images.reshape(-1, 3),
        image_weight.ravel(),
        color_weight.ravel(),
        color_values,
        output.reshape(-1, 3),
    )
    return output


def _filter_axis(padded: FloatArray, weights: FloatArray, axis: int) -> FloatArray:
    shape = list(padded.shape)
    shape[axis] -= len(weights) - 1
    output = np.empty((*shape[:2], shape[2] * shape[3]))
    stride, step = prod(padded.shape[2:]), prod(padded.shape[axis + 1 :])
    _correlate_symmetric(
        padded.reshape(len(output), -1), stride, np.arange(len(weights)) * step, weights, output
    )
    return output.reshape(shape)


@lru_cache(maxsize=256)
def _compute_padded_indices(size: int, radius: int, border: Border) -> IndexArray:
    return np.pad(np.arange(size), radius, border)


@lru_cache(maxsize=256)
def _compute_zoom_coordinates(size: int, factor: float) -> FloatArray:
    """Return the source index and interpolation weight of each pixel of a center zoom."""
    crop = ceil(size / factor)
    enlarged = round(crop * factor)
    step = (crop - 1) / max(enlarged - 1, 1)
    coordinates = np.minimum((np.arange(size) + (enlarged - size) // 2) * step, crop - 1)
    indices = np.floor(coordinates)
    return np.stack([indices + (size - crop) // 2, coordinates - indices], axis=1)


@compile_kernel
def _gather_values(
    source: NDArray[Any], rows: IndexArray, values: IndexArray, output: NDArray[Any]
) -> None:
    for n in range(len(output)):
        for y in range(len(rows)):
            if y and rows[y] == rows[y - 1]:
                for j in range(len(values)):
                    output[n, y, j] = output[n, uint64(y - 1), j]
            else:
                row = uint64(rows[y])
                for j in range(len(values)):
                    output[n, y, j] = source[n, row, values[j]]


@compile_kernel
def _correlate_symmetric(
    source: FloatArray, stride: int, offsets: IndexArray, weights: FloatArray, output: FloatArray
) -> None:
    """Accumulate in SciPy's order: the center, then pairs from the outside in.

    `offsets` is precomputed, since computing it here prevents LLVM's vectorization.
    """
    radius = len(weights) // 2
    for n in range(output.shape[0]):
        for y in range(output.shape[1]):
            center, weight = uint64(y * stride + offsets[radius]), weights[radius]
            for j in range(output.shape[2]):
                output[n, y, j] = source[n, center + uint64(j)] * weight
            for t in range(radius):
                before, weight = uint64(y * stride + offsets[t]), weights[t]
                after = center + (center - before)
                for j in range(output.shape[2]):
                    pair = source[n, before + uint64(j)] + source[n, after + uint64(j)]
                    output[n, y, j] += pair * weight


@compile_kernel
def _correlate_motion(
    source: Uint8Array, stride: int, offsets: IndexArray, taps: FloatArray, output: Uint8Array
) -> None:
    total = np.empty(output.shape[2], np.float32)
    for n in range(output.shape[0]):
        for y in range(output.shape[1]):
            # ImageMagick rounds to 16 bits and then truncates to 8, which preserves uniform areas.
            total[:] = 0.5 / 257
            for t in range(len(taps)):
                start, weight = uint64(y * stride + offsets[n, t]), taps[t]
                for j in range(len(total)):
                    total[j] += np.float32(source[n, start + uint64(j)]) * weight
            for j in range(len(total)):
                output[n, y, j] = np.int32(total[j])


@compile_kernel
def _add_resampled(
    source: FloatArray, rows: FloatArray, columns: FloatArray, total: FloatArray
) -> None:
    height, width, depth = source.shape
    for y in range(height):
        top, bottom_weight = uint64(rows[y, 0]), rows[y, 1]
        bottom, top_weight = uint64(min(rows[y, 0] + 1, height - 1)), 1 - bottom_weight
        for x in range(width):
            left, right_weight = uint64(columns[x, 0]), columns[x, 1]
            right, left_weight = uint64(min(columns[x, 0] + 1, width - 1)), 1 - right_weight
            for k in range(depth):
                upper = source[top, left, k] * left_weight + source[top, right, k] * right_weight
                lower = (
                    source[bottom, left, k] * left_weight + source[bottom, right, k] * right_weight
                )
                total[y, x, k] += np.float32(upper * top_weight + lower * bottom_weight)


@compile_kernel
def _blend_pixels(
    pixels: Uint8Array,
    image_weight: FloatArray,
    color_weight: FloatArray,
    color: FloatArray,
    output: Uint8Array,
) -> None:
    for i in range(len(pixels)):
        for c in range(3):
            output[i, c] = np.int32(
                min(pixels[i, c] * image_weight[i] + color[c] * color_weight[i], 255.0)
            )
