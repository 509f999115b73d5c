"""Pixelation and JPEG compression."""

from functools import lru_cache

import cv2
import numpy as np
from numpy import uint64

from jsnorm.core.errors import InvalidInputError
from jsnorm.corruptions.base import IndexArray, Uint8Array, compile_kernel, define_corruption
from jsnorm.corruptions.filters import gather_pixels
from jsnorm.corruptions.random_values import RandomStreams

_JPEG_MAX_SIZE = 65_500
_BOX_BITS = 22


@define_corruption(cifar=[0.95, 0.9, 0.85, 0.75, 0.65], imagenet=[0.6, 0.5, 0.4, 0.3, 0.25])
def pixelate(images: Uint8Array, random_streams: RandomStreams, scale: float) -> Uint8Array:
    """Downsample and upsample with Pillow's box filter, in the same fixed-point arithmetic."""
    image_count, height, width, _ = images.shape
    (row_boxes, rows), (column_boxes, columns) = (
        _compute_boxes(height, scale),
        _compute_boxes(width, scale),
    )
    reduced_columns = np.empty((image_count * height, len(column_boxes), 3), np.uint8)
    _average_columns(images.reshape(-1, width, 3), column_boxes, reduced_columns)
    reduced = np.empty((image_count, len(row_boxes), len(column_boxes) * 3), np.uint8)
    _average_rows(reduced_columns.reshape(image_count, height, -1), row_boxes, reduced)
    return gather_pixels(reduced.reshape(image_count, len(row_boxes), -1, 3), rows, columns)


@define_corruption(cifar=[80, 65, 58, 50, 40], imagenet=[25, 18, 15, 10, 7])
def jpeg_compression(images: Uint8Array, random_streams: RandomStreams, quality: int) -> Uint8Array:
    return apply_jpeg_round_trip(images, quality)


def apply_jpeg_round_trip(images: Uint8Array, quality: int) -> Uint8Array:
    """Produce Pillow's bytes with OpenCV's build of the same codec, which releases the GIL."""
    if max(images.shape[1:3]) > _JPEG_MAX_SIZE:
        raise InvalidInputError(
            f"Image size {images.shape[1:3]} exceeds JPEG's limit of {_JPEG_MAX_SIZE:,}"
        )
    options = [cv2.IMWRITE_JPEG_QUALITY, quality]
    bgr = cv2.cvtColor(images.reshape(-1, *images.shape[2:]), cv2.COLOR_RGB2BGR)
    output = np.empty_like(images)
    for i, image in enumerate(bgr.reshape(images.shape)):
        _, encoded = cv2.imencode(".jpg", image, options)
        output[i] = np.asarray(cv2.imdecode(encoded, cv2.IMREAD_COLOR_RGB))
    return output


@lru_cache(maxsize=64)
def _compute_boxes(size: int, scale: float) -> tuple[IndexArray, IndexArray]:
    """Return each downsampled pixel's (start, stop, weight), and the upsampling indices."""
    reduced = max(1, int(size * scale))
    span = size / reduced
    boxes = []
    for center in (np.arange(reduced) + 0.5) * span:
        candidates = range(int(center - span / 2 + 0.5), min(int(center + span / 2 + 0.5), size))
        inside = [x for x in candidates if -0.5 < (x - center + 0.5) * (1 / span) <= 0.5]
        boxes.append((inside[0], inside[-1] + 1, int(2**_BOX_BITS / len(inside) + 0.5)))
    sources = ((np.arange(size) + 0.5) * (reduced / size)).astype(np.int64)
    return np.array(boxes, np.uint32), sources


@compile_kernel
def _average_columns(rows: Uint8Array, boxes: IndexArray, output: Uint8Array) -> None:
    half = 1 << _BOX_BITS - 1
    for y in range(len(rows)):
        for i in range(len(boxes)):
            red = green = blue = 0
            x, stop, weight = uint64(boxes[i, 0]), boxes[i, 1], np.int64(boxes[i, 2])
            while x < stop:
                red, green, blue = red + rows[y, x, 0], green + rows[y, x, 1], blue + rows[y, x, 2]
                x += uint64(1)
            output[y, i, 0] = red * weight + half >> _BOX_BITS
            output[y, i, 1] = green * weight + half >> _BOX_BITS
            output[y, i, 2] = blue * weight + half >> _BOX_BITS


@compile_kernel
def _average_rows(images: Uint8Array, boxes: IndexArray, output: Uint8Array) -> None:
    total = np.empty(images.shape[2], np.uint32)
    for n in range(len(images)):
        for i in range(len(boxes)):
            total[:] = 1 << _BOX_BITS - 1
            weight = boxes[i, 2]
            for y in range(boxes[i, 0], boxes[i, 1]):
                for j in range(len(total)):
                    total[j] += images[n, y, j] * weight
            for j in range(len(total)):
                output[n, i, j] = total[j] >> _BOX_BITS
