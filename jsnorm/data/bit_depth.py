"""Infer how many bits of a wide integer hold data. Cameras and scanners use 10 to 14."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jsnorm.core.errors import InvalidInputError
from jsnorm.data.arrays import Images

MAX_BIT_DEPTH = 16
_BIT_DEPTHS = (8, 10, 12, 14, MAX_BIT_DEPTH)
_MAX_UNUSED_BITS = 4
"""With this many unused high bits, an image is stored with values below 16 of 255."""


def infer_bit_depth(image_maxima: Sequence[float]) -> int:
    """Return the smallest common bit depth that holds every image's maximum value.

    One depth applies to the whole dataset, so that images keep their relative brightness.
    """
    maximum = max(image_maxima)
    nonzero_maxima = [value for value in image_maxima if value] or [0]
    median = sorted(nonzero_maxima)[(len(nonzero_maxima) - 1) // 2]
    bit_depth, median_depth = (
        next(depth for depth in _BIT_DEPTHS if value < 2**depth) for value in (maximum, median)
    )
    if bit_depth - median_depth >= _MAX_UNUSED_BITS:
        raise InvalidInputError(
            f"At least half of the images have no value above {median:g}, which suggests "
            f"{median_depth}-bit data, but the maximum {maximum:g} needs {bit_depth} bits. Pass "
            f"--bit-depth {median_depth} to clip larger values, or --bit-depth {bit_depth} if "
            "those images are dark."
        )
    return bit_depth


def scale_to_uint8(values: NDArray[Any], bit_depth: int) -> Images:
    """Map 0 to `2**bit_depth - 1` onto 0 to 255, clipping larger values."""
    scaled: Images = np.rint(np.minimum(values * (255 / (2**bit_depth - 1)), 255)).astype(np.uint8)
    return scaled


def describe_bit_depth(bit_depth: int) -> str:
    return (
        f"Scaled as {bit_depth}-bit data: {2**bit_depth - 1} is white. "
        "--bit-depth selects another range."
    )
