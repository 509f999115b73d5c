"""The elastic transform: a random affine warp, then a smooth random displacement."""

from functools import lru_cache

import numpy as np
from numpy import uint64
from scipy.fft import dctn, idctn

from jsnorm.corruptions.base import (
    FloatArray,
    ImageCorruption,
    Uint8Array,
    compile_kernel,
    define_corruption,
)
from jsnorm.corruptions.filters import compute_gaussian_weights
from jsnorm.corruptions.random_values import RandomStreams

_CIFAR_PARAMETERS = [
    (0, 0, 0.08),
    (0.05, 0.2, 0.07),
    (0.08, 0.06, 0.06),
    (0.1, 0.04, 0.05),
    (0.1, 0.03, 0.03),
]
_IMAGENET_PARAMETERS = [
    (2, 0.7, 0.1),
    (2, 0.08, 0.2),
    (0.05, 0.01, 0.02),
    (0.07, 0.01, 0.02),
    (0.12, 0.01, 0.02),
]


# ImageNet-C scales by 244, although its image size is 224.
@define_corruption(
    cifar=_CIFAR_PARAMETERS,
    imagenet=[tuple(c * 244 / 224 for c in parameters) for parameters in _IMAGENET_PARAMETERS],
)
def elastic_transform(
    images: Uint8Array, random_streams: RandomStreams, amplitude: float, std: float, jitter: float
) -> Uint8Array:
    """The constants are fractions of the short side."""
    return _warp_images(images, random_streams, amplitude, std, jitter, is_nearest=False)


elastic_mask_transform = ImageCorruption(
    lambda *arguments: _warp_images(*arguments, is_nearest=True), elastic_transform.parameters
)
"""The same warp without interpolation, so that labels are not mixed."""


def _warp_images(
    images: Uint8Array,
    random_streams: RandomStreams,
    amplitude: float,
    std: float,
    jitter: float,
    *,
    is_nearest: bool,
) -> Uint8Array:
    def resample(source: FloatArray, repeats_edge: int) -> None:
        if is_nearest:
            np.rint(coordinates, out=coordinates)
        _resample_images(source, coordinates, repeats_edge, warped)

    image_count, height, width, _ = images.shape
    size = min(height, width)
    corners = np.array([[1, 1], [1, -1], [-1, -1]]) * max(size // 3, 1) + [width // 2, height // 2]
    moved = corners + random_streams.sample_uniform(-jitter * size, jitter * size, 3, 2)
    to_source = np.linalg.solve(np.dstack([moved, np.ones((image_count, 3))]), corners[None] * 1.0)
    coordinates: FloatArray = np.empty((image_count, 2, height, width))
    _compute_affine_coordinates(np.ascontiguousarray(to_source), coordinates)
    warped = np.empty(images.shape, np.float32)
    resample(images.astype(np.float32), 0)
    if amplitude:
        coordinates = _smooth_fields(
            random_streams.sample_uniform(-1, 1, 2, height, width), std * size, amplitude * size
        )
        coordinates += np.indices((height, width), np.float64)[::-1]
        resample(warped.copy(), 1)
    return warped.astype(np.uint8)


def _smooth_fields(fields: FloatArray, std: float, gain: float) -> FloatArray:
    """Filter in the DCT domain, where a Gaussian with a reflecting border is a multiplication."""
    height, width = fields.shape[2:]
    spectrum = dctn(fields, axes=(2, 3), overwrite_x=True)
    spectrum *= np.outer(
        _compute_frequency_response(height, std) * gain, _compute_frequency_response(width, std)
    )
    return np.ascontiguousarray(idctn(spectrum, axes=(2, 3), overwrite_x=True))


@lru_cache(maxsize=32)
def _compute_frequency_response(size: int, std: float) -> FloatArray:
    weights = compute_gaussian_weights(std, 3)
    offsets = np.arange(len(weights)) - len(weights) // 2
    return np.fft.rfft(np.bincount(offsets % (2 * size), weights, 2 * size)).real[:size]


@compile_kernel
def _compute_affine_coordinates(matrices: FloatArray, coordinates: FloatArray) -> None:
    image_count, _, height, width = coordinates.shape
    for n in range(image_count):
        for axis in range(2):
            per_column, per_row = matrices[n, 0, axis], matrices[n, 1, axis]
            for y in range(height):
                row_origin = y * per_row + matrices[n, 2, axis]
                for x in range(width):
                    coordinates[n, axis, y, x] = row_origin + x * per_column


@compile_kernel
def _reflect_index(index: int, size: int, repeats_edge: int) -> int:
    if 0 <= index < size:
        return index
    period = max(2 * (size - 1 + repeats_edge), 1)
    index %= period
    return index if index < size else period - repeats_edge - index


@compile_kernel
def _resample_images(
    images: FloatArray, coordinates: FloatArray, repeats_edge: int, output: FloatArray
) -> None:
    """Interpolate bilinearly at (column, row) coordinates, with a reflecting border."""
    image_count, height, width, _ = images.shape
    for n in range(image_count):
        for y in range(height):
            for x in range(width):
                column, row = np.floor(coordinates[n, 0, y, x]), np.floor(coordinates[n, 1, y, x])
                x_weight = np.float32(coordinates[n, 0, y, x] - column)
                y_weight = np.float32(coordinates[n, 1, y, x] - row)
                left = uint64(_reflect_index(int(column), width, repeats_edge))
                right = uint64(_reflect_index(int(column) + 1, width, repeats_edge))
                top = uint64(_reflect_index(int(row), height, repeats_edge))
                bottom = uint64(_reflect_index(int(row) + 1, height, repeats_edge))
                for c in range(3):
                    upper, lower = images[n, top, left, c], images[n, bottom, left, c]
                    upper += (images[n, top, right, c] - upper) * x_weight
                    lower += (images[n, bottom, right, c] - lower) * x_weight
                    output[n, y, x, c] = upper + (lower - upper) * y_weight
