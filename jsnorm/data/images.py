"""Decode image files to RGB, with their orientation and transparency applied."""

import warnings
from collections.abc import Callable, Sequence
from io import BytesIO
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageFile, ImageOps, TiffImagePlugin, UnidentifiedImageError
lazy import cv2

from jsnorm.core.errors import InvalidInputError
from jsnorm.corruptions.base import map_threads
from jsnorm.data import arrays
from jsnorm.data.arrays import Images
from jsnorm.data.bit_depth import MAX_BIT_DEPTH, scale_to_uint8
from jsnorm.data.resizing import DEFAULT_CROP, CropOptions, resize_and_crop
from jsnorm.data.resizing import ImageSize as ImageSize

# Pillow cannot read HEIC, but such files must be reported as unreadable, not skipped.
IMAGE_SUFFIXES = frozenset(
    [
        *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp"),
        *(".ppm", ".pgm", ".pbm", ".pnm", ".avif", ".jp2", ".heic", ".heif"),
    ]
)
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "JPEG2000", "AVIF")
_MAX_REPORTED_FILES = 10
_THUMBNAIL_BYTES = 6000


class ImageInfo(NamedTuple):
    size: ImageSize
    """After EXIF rotation."""
    max_value: int | None
    """Only for integer samples that are wider than 8 bits."""


def read_image_info(path: Path) -> ImageInfo:
    """Read the header, and the pixels only if the header does not determine their range."""
    with open_image(path) as image:
        # A PNG's own `getexif` would decode the pixels, and a TIFF's size is upright already.
        exif = {} if image.format == "TIFF" else Image.Image.getexif(image)
        is_transposed = exif.get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        size = (image.width, image.height) if is_transposed else (image.height, image.width)
        bits = _get_sample_bits(image)
        if bits is None or bits < MAX_BIT_DEPTH:
            return ImageInfo(size, bits and 2**bits - 1)
        return ImageInfo(size, int(_decode_wide_samples(image, path).max()))


def read_image(
    file: Path | BytesIO,
    size: ImageSize | None = None,
    bit_depth: int | None = None,
    crop: CropOptions = DEFAULT_CROP,
) -> Images:
    """Decode to RGB. `bit_depth` is the range of samples wider than 8 bits, by default 16."""
    with open_image(file) as source:
        image: Image.Image = source
        if bit_depth and bit_depth < MAX_BIT_DEPTH and _get_sample_bits(source):
            image = Image.fromarray(scale_to_uint8(_decode_wide_samples(source, file), bit_depth))
            if source.mode == "RGBA":
                # Pillow has the high byte of alpha, whose range is 16 bits or that of the colors.
                alpha = np.asarray(ImageOps.exif_transpose(source).getchannel("A"))
                alpha_bits = bit_depth - 8 if alpha.max() < 2 ** (bit_depth - 8) else 8
                if alpha_bits > 0:
                    image.putalpha(Image.fromarray(scale_to_uint8(alpha, alpha_bits)))
        else:
            ImageOps.exif_transpose(image, in_place=True)
        return np.asarray(
            resize_and_crop(convert_to_rgb(image), size, crop) if size else convert_to_rgb(image)
        )


def read_files[T](read: Callable[[Path], T], paths: Sequence[Path]) -> list[T]:
    """Apply `read` to `paths` in parallel, and raise one error that lists the unreadable files."""

    def try_read(path: Path) -> T | Exception:
        try:
            return read(path)
        except Exception as error:  # Pillow's decoders raise errors of many kinds.
            return error

    # Reading a thumbnail is mostly Python code, where threads only contend for the GIL.
    are_thumbnails = all(
        path.is_file() and path.stat().st_size < _THUMBNAIL_BYTES for path in paths[:4]
    )
    with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
        results = map_threads(try_read, paths, 1 if are_thumbnails else None)
    failures = [
        f"{path}: {'not a readable image' if type(result) is UnidentifiedImageError else result}"
        for path, result in zip(paths, results, strict=True)
        if isinstance(result, Exception)
    ]
    if failures:
        omitted_count = len(failures) - _MAX_REPORTED_FILES
        lines = failures[:_MAX_REPORTED_FILES] + [f"and {omitted_count:,} more"] * (
            omitted_count > 0
        )
        raise InvalidInputError(
            "\n  ".join(["Remove or repair these images, then try again:", *lines])
        )
    return [result for result in results if not isinstance(result, Exception)]


def convert_to_rgb(image: Image.Image) -> Image.Image:
    """Scale wide samples to 8 bits, which Pillow would clip, and composite alpha on white."""
    if image.mode == "F" or image.mode.startswith("I"):
        max_value = 1 if image.mode == "F" else 65535
        values = np.asarray(image) / max_value
        if not (values.min() >= 0 and values.max() <= 1):
            raise InvalidInputError(f"pixel values are outside the range 0 to {max_value}")
        image = Image.fromarray(np.rint(values * 255).astype(np.uint8))
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _get_sample_bits(image: ImageFile.ImageFile) -> int | None:
    """Return the width of integer samples that Pillow passes on or truncates, if above 8 bits."""
    if image.mode == "F":
        return None
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        bits: int = max(image.tag_v2.get(ExifTags.Base.BitsPerSample, (1,)))
        return bits if bits > 8 else None
    decoder, arguments = (image.tile[0].codec_name, image.tile[0].args) if image.tile else ("", "")
    if decoder.startswith("ppm") and isinstance(arguments, tuple):
        return 16 if arguments[-1] == 2**16 - 1 else None  # Pillow scales by any other maxval.
    is_16_bit_png = image.format == "PNG" and ";16" in str(arguments)
    return 16 if is_16_bit_png or image.mode.startswith("I") else None


def _decode_wide_samples(image: Image.Image, file: Path | BytesIO) -> NDArray[Any]:
    """Return gray or RGB samples at full width. Pillow truncates color ones to 8 bits."""
    if image.mode.startswith("I"):
        values = np.asarray(ImageOps.exif_transpose(image))
        if values.min() < 0 or values.max() >= 2**MAX_BIT_DEPTH:
            raise InvalidInputError(
                f"pixel values are outside the range 0 to {2**MAX_BIT_DEPTH - 1}"
            )
        return values
    content = file.getvalue() if isinstance(file, BytesIO) else file.read_bytes()
    buffer = np.frombuffer(content, np.uint8)
    # Unlike IMREAD_UNCHANGED, these flags apply the EXIF orientation, but they drop alpha.
    color = cv2.imdecode(buffer, cv2.IMREAD_COLOR_RGB | cv2.IMREAD_ANYDEPTH)
    if color is None:
        raise InvalidInputError("not a readable image")
    return color


def open_image(file: Path | BytesIO) -> ImageFile.ImageFile:
    Image.init()
    image = Image.open(file, formats=[name for name in _FORMATS if name in Image.OPEN])
    if image.width * image.height > arrays.MAX_FILE_PIXELS:
        image.close()
        raise InvalidInputError(f"the image exceeds the limit of {arrays.MAX_FILE_PIXELS:,} pixels")
    return image
