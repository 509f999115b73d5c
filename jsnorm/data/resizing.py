"""Choose a dataset's image size, and resize and crop images to it."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
from PIL import Image

from jsnorm.data import arrays

ImageSize = tuple[int, int]
"""Height, then width."""
Interpolation = Literal["bilinear", "bicubic", "lanczos", "nearest"]
CropMode = Literal["center", "squash"]

IMAGENET_SIZE = (224, 224)
MIN_CROP_RATIO = 0.25


class CropOptions(NamedTuple):
    """By default ImageNet-C's at 224 pixels: bilinear, with a ratio of 0.875. At other sizes, 1."""

    ratio: float | None = None
    """The crop's side, as a fraction of the short side."""
    interpolation: Interpolation | None = None
    mode: CropMode = "center"
    """`squash` scales both sides to the short side's length, as timm's `crop_mode` does."""

    def compute_short_side(self, size: ImageSize) -> int:
        if self.ratio is None:
            return 256 if size == IMAGENET_SIZE else max(size)
        # Rounded down, as by timm. The tolerance is for a rounded ratio, such as 224 / 232.
        return math.floor(max(size) / self.ratio + 1e-3)

    def keeps_image(self, source_size: ImageSize, size: ImageSize) -> bool:
        return source_size == size and self.ratio in (None, 1)


DEFAULT_CROP = CropOptions()


def resize_and_crop(
    image: Image.Image, size: ImageSize, crop: CropOptions = DEFAULT_CROP
) -> Image.Image:
    """Scale the short side and crop the center, as torchvision's Resize and CenterCrop do."""
    height, width = size
    if crop.keeps_image((image.height, image.width), size):
        return image
    short_side = crop.compute_short_side(size)
    resampling = Image.Resampling[(crop.interpolation or "bilinear").upper()]
    scaled_width, scaled_height = (short_side * length // min(image.size) for length in image.size)
    if crop.mode == "squash":
        scaled_width = scaled_height = short_side
    left, top = round((scaled_width - width) / 2), round((scaled_height - height) / 2)
    if crop != DEFAULT_CROP and scaled_width * scaled_height <= arrays.MAX_FILE_PIXELS:
        scaled = image.resize((scaled_width, scaled_height), resampling)
        return scaled.crop((left, top, left + width, top + height))
    # Scaling only the crop is faster, and differs by at most 1 of 255. The digests of installed
    # datasets depend on that rounding.
    box = (
        left * image.width / scaled_width,
        top * image.height / scaled_height,
        (left + width) * image.width / scaled_width,
        (top + height) * image.height / scaled_height,
    )
    return image.resize((width, height), resampling, box)


def choose_size(
    sizes: Sequence[ImageSize], image_size: int | None, crop: CropOptions = DEFAULT_CROP
) -> ImageSize:
    """Keep a common size up to 512. Otherwise use a square of `image_size`, or of 224 at most."""
    if image_size is None and crop.ratio is None and len(set(sizes)) == 1 and max(sizes[0]) <= 512:
        return sizes[0]
    image_size = image_size or min(int(np.median([min(size) for size in sizes])), IMAGENET_SIZE[0])
    return image_size, image_size


def describe_resize(sizes: Sequence[ImageSize], size: ImageSize, crop: CropOptions) -> str | None:
    if all(crop.keeps_image(source_size, size) for source_size in set(sizes)):
        return None
    sides = "both sides" if crop.mode == "squash" else "short side"
    scaling = f"{sides} to {crop.compute_short_side(size)}"
    if crop.interpolation:
        scaling += f" ({crop.interpolation})"
    return f"{scaling}, centre crop to {size[0]} x {size[1]}"
