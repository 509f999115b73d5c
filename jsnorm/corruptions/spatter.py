"""Spatter: water at severities 1 to 3, mud at 4 and 5."""

from collections.abc import Callable
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from jsnorm.corruptions.base import FloatArray, Uint8Array, define_corruption
from jsnorm.corruptions.filters import Border, apply_gaussian_filter, blend_color, pad_images
from jsnorm.corruptions.random_values import RandomStreams

_WATER_COLOR, _MUD_COLOR = (175, 238, 238), (63, 42, 20)
_EMBOSS_KERNEL = np.array([[-2, -1, 0], [-1, 1, 1], [0, 1, 2]], np.float32)


@define_corruption(
    cifar=[
        (0.62, 0.1, 0.7, 0.7, 0.5, False),
        (0.65, 0.1, 0.8, 0.7, 0.5, False),
        (0.65, 0.3, 1, 0.69, 0.5, False),
        (0.65, 0.1, 0.7, 0.69, 0.6, True),
        (0.65, 0.1, 0.5, 0.68, 0.6, True),
    ],
    imagenet=[
        (0.65, 0.3, 4, 0.69, 0.6, False),
        (0.65, 0.3, 3, 0.68, 0.6, False),
        (0.65, 0.3, 2, 0.68, 0.5, False),
        (0.65, 0.3, 1, 0.65, 1.5, True),
        (0.67, 0.4, 1, 0.65, 1.5, True),
    ],
)
def spatter(
    images: Uint8Array,
    random_streams: RandomStreams,
    mean: float,
    std: float,
    smoothing: float,
    threshold: float,
    strength: float,
    is_mud: bool,
) -> Uint8Array:
    liquid = apply_gaussian_filter(
        random_streams.sample_normal(mean, std, *images.shape[1:3], 1), smoothing
    )
    mask = liquid > threshold
    if is_mud:
        mud = apply_gaussian_filter(mask.astype(np.float64), strength)
        mud *= mud >= 0.8
        return blend_color(images, 1 - mud, mud, _MUD_COLOR)
    # The benchmark does not clip here, so values above 1 wrap around.
    drops = (liquid * mask * 255).astype(np.int32).astype(np.uint8)[..., 0]
    water: FloatArray = _compute_shading(drops).astype(np.float64) * drops
    # An image without drops is unchanged. The benchmark would divide 0 by 0.
    water *= strength / np.maximum(water.max(axis=(1, 2), keepdims=True), 1)
    return blend_color(images, np.ones_like(water), water, _WATER_COLOR)


def _compute_shading(drops: Uint8Array) -> Uint8Array:
    distances = np.stack(
        [cv2.distanceTransform(image, cv2.DIST_L2, 5) for image in ~_detect_edges(drops)]
    )
    smoothed = _filter_stacked(np.minimum(distances, 20), lambda x: cv2.blur(x, (3, 3))).astype(
        np.uint8
    )
    relief = np.stack([cv2.equalizeHist(image) for image in smoothed])
    embossed = _filter_stacked(relief, lambda x: cv2.filter2D(x, cv2.CV_8U, _EMBOSS_KERNEL))
    return _filter_stacked(embossed, lambda x: cv2.blur(x, (3, 3)))


def _detect_edges(drops: Uint8Array) -> Uint8Array:
    """Run Canny once for all images, which are separated by rows of zero gradient."""
    image_count, height, width = drops.shape
    gradients = np.zeros((2, image_count, height + 1, width), np.int16)
    gradients[0, :, :-1] = _filter_stacked(drops, lambda x: cv2.Sobel(x, cv2.CV_16S, 1, 0), "edge")
    gradients[1, :, :-1] = _filter_stacked(drops, lambda x: cv2.Sobel(x, cv2.CV_16S, 0, 1), "edge")
    x_gradient, y_gradient = gradients.reshape(2, -1, width)
    return np.asarray(cv2.Canny(x_gradient, y_gradient, 50, 150), np.uint8).reshape(
        image_count, -1, width
    )[:, :-1]


def _filter_stacked(
    images: NDArray[Any], filter_3x3: Callable[[Any], Any], border: Border = "reflect"
) -> NDArray[Any]:
    """Filter the images stacked vertically, since OpenCV's call overhead dominates small ones."""
    padded = pad_images(images[..., None], 1, border)[..., 0]
    filtered = np.asarray(filter_3x3(padded.reshape(-1, padded.shape[2])))
    return filtered.reshape(padded.shape)[:, 1:-1, 1:-1]
