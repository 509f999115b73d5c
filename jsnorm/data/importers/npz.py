"""Images and labels in an `.npz` file, under the names that common tools give them."""

from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from jsnorm.core.errors import InvalidInputError, TooLargeError
from jsnorm.data import arrays
from jsnorm.data.arrays import (
    Images,
    Labels,
    iterate_blocks,
    map_array,
    map_untrusted_array,
    read_rows,
)
from jsnorm.data.bit_depth import MAX_BIT_DEPTH, infer_bit_depth, scale_to_uint8
from jsnorm.data.images import convert_to_rgb
from jsnorm.data.importers.installation import ImportRequest, SourceDataset, SourceSplit
from jsnorm.data.importers.labels import ClassIndex, build_class_index
from jsnorm.data.importers.splits import SPLIT_NAMES
from jsnorm.data.resizing import (
    CropOptions,
    ImageSize,
    choose_size,
    describe_resize,
    resize_and_crop,
)
from jsnorm.schemas.datasets import ClassOrder, Manifest, Split

_IMAGE_KEYS = ("images", "x", "data", "image", "imgs", "arr_0")
_LABEL_KEYS = ("labels", "y", "targets", "label", "target", "arr_1")
_CLASS_NAME_KEYS = ("class_names", "classes", "label_names", "target_names")
_SPLIT_KEYS: dict[Split, tuple[str, ...]] = {
    "train": ("train", "", "training"),
    "test": SPLIT_NAMES["test"],
}
_MAX_AMBIGUOUS_FLOAT = 16
"""Floats with a maximum from 1 to this value would be almost black on a scale to 255."""


class ArrayPair(NamedTuple):
    images: Path
    labels: Path


def read_npz(request: ImportRequest, directory: Path, name: str) -> SourceDataset:
    """Read an `.npz` file that is extracted to `directory`, so its arrays can be memory-mapped."""
    files, pairs = _list_arrays(directory), find_array_pairs(directory)
    if not pairs:
        raise InvalidInputError(
            "The file needs arrays named images and labels (or x and y), or one pair for each "
            f"split, such as x_train and y_train. It has: {', '.join(files) or 'none'}."
        )
    source = read_array_pairs(request, pairs, read_class_names(directory), name)
    used = {_find_class_names_file(files)} | {*pair for pair in pairs.values()}
    if unused := [file.stem for file in files.values() if file not in used]:
        source.notes.append(f"Skipped the arrays {', '.join(unused)}.")
    return source


def read_array_pairs(
    request: ImportRequest, pairs: dict[Split, ArrayPair], class_names: list[str] | None, name: str
) -> SourceDataset:
    """Read each split's `.npy` files, to be installed as dataset `name`."""
    shapes = {
        split: _convert_to_channels_last(_map_npz_array(pair.images)).shape
        for split, pair in pairs.items()
    }
    sizes = [(shape[1], shape[2]) for shape in shapes.values()]
    if max(height * width for height, width in sizes) > arrays.MAX_FILE_PIXELS:
        raise TooLargeError(f"An image exceeds the limit of {arrays.MAX_FILE_PIXELS:,} pixels")
    size = choose_size(sizes, request.image_size, request.crop)
    class_index, labels = encode_labels(
        [flatten_labels(_map_npz_array(pair.labels), pair.labels.stem) for pair in pairs.values()],
        class_names,
        request.class_order,
        request.get_retained_manifest(name),
    )
    bit_depth = _choose_bit_depth([pair.images for pair in pairs.values()], request.bit_depth)
    splits = {}
    for (split, pair), encoded_labels in zip(pairs.items(), labels, strict=True):
        if len(encoded_labels) != shapes[split][0]:
            raise InvalidInputError(
                f"{pair.images.stem} has {shapes[split][0]:,} images, but {pair.labels.stem} has "
                f"{len(encoded_labels):,} labels"
            )
        splits[split] = SourceSplit(
            encoded_labels, partial(_read_images, pair.images, bit_depth, size, request.crop)
        )
    if len(class_index.class_names) < 2:
        raise InvalidInputError("The labels must have at least two classes")
    resized, notes = describe_resize(sizes, size, request.crop), list(class_index.notes)
    scaled_depth = None if bit_depth in (1, 8) else bit_depth
    return SourceDataset(class_index.class_names, size, splits, resized, notes, scaled_depth)


def flatten_labels(labels: NDArray[Any], display_name: str) -> NDArray[Any]:
    """Return one integer or string for each image."""
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    elif labels.ndim == 2 and labels.dtype.kind in "biuf":
        is_one_hot = np.isin(labels, (0, 1)).all() and (labels.sum(axis=1) == 1).all()
        labels = labels.argmax(axis=1) if is_one_hot else labels
    if labels.ndim != 1 or not len(labels):
        raise InvalidInputError(
            f"{display_name} must have one class for each image; its shape is {labels.shape}"
        )
    if labels.dtype.kind in "SU":
        return np.strings.decode(labels, errors="replace") if labels.dtype.kind == "S" else labels
    if labels.dtype.kind not in "biuf" or not ((labels >= 0) & (labels == labels // 1)).all():
        raise InvalidInputError(f"{display_name} must hold names, or integers from 0")
    if int(min(labels.max().item(), 2**62)) >= arrays.MAX_CLASSES:
        raise TooLargeError(f"{display_name} exceeds the limit of {arrays.MAX_CLASSES:,} classes")
    return np.array(labels, np.int64)


def encode_labels(
    labels: list[NDArray[Any]],
    names: list[str] | None = None,
    class_order: ClassOrder | None = None,
    installed: Manifest | None = None,
) -> tuple[ClassIndex, list[Labels]]:
    """Encode strings as class indices. Integers are unchanged, to match a model's outputs."""
    if any(split_labels.dtype.kind == "U" for split_labels in labels):
        texts = [split_labels.astype(str).tolist() for split_labels in labels]
        distinct = {*split_labels for split_labels in texts}
        if names:
            class_index = ClassIndex(tuple(dict.fromkeys(names)))
        else:
            class_index = build_class_index(distinct, class_order, installed)
        label_by_name = {name: label for label, name in enumerate(names or class_index.class_names)}
        if unnamed := distinct - label_by_name.keys():
            raise InvalidInputError(f"The label {min(unnamed)!r} is not among the class names")
        return class_index, [
            np.array([label_by_name[text] for text in split_labels], np.int64)
            for split_labels in texts
        ]
    class_count = max(int(split_labels.max()) for split_labels in labels) + 1
    if names and len(names) < class_count:
        raise InvalidInputError(
            f"There are {len(names)} class names, but a label of {class_count - 1}; "
            "labels count from 0"
        )
    return ClassIndex(tuple(names or map(str, range(class_count)))), labels


def read_class_names(directory: Path) -> list[str] | None:
    file = _find_class_names_file(_list_arrays(directory))
    return _map_npz_array(file).ravel().astype(str).tolist() if file else None


def _find_class_names_file(files: dict[str, Path]) -> Path | None:
    return next((files[key] for key in _CLASS_NAME_KEYS if key in files), None)


def find_array_pairs(
    directory: Path, sample_keys: tuple[str, ...] = _IMAGE_KEYS
) -> dict[Split, ArrayPair]:
    """Find each split's images and labels in an extracted `.npz`."""
    files = _list_arrays(directory)

    def find_array(base_keys: tuple[str, ...], split: str) -> Path | None:
        orders = [(key, split) for key in base_keys] + [(split, key) for key in base_keys]
        keys = [separator.join(order).strip("_") for order in orders for separator in ("_", "")]
        return next((files[key] for key in keys if key in files), None)

    pairs = {}
    for split, spellings in _SPLIT_KEYS.items():
        for spelling in spellings:
            images, labels = find_array(sample_keys, spelling), find_array(_LABEL_KEYS, spelling)
            if images and labels:
                pairs[split] = ArrayPair(images, labels)
                break
    return pairs


def _list_arrays(directory: Path) -> dict[str, Path]:
    return {file.stem.lower(): file for file in sorted(directory.glob("*.npy"))}


def _map_npz_array(file: Path) -> NDArray[Any]:
    return map_untrusted_array(file, f"The array {file.stem}")


def _convert_to_channels_last(images: NDArray[Any]) -> NDArray[Any]:
    if images.size and images.dtype.kind in "biuf":
        if images.ndim == 3:
            return images[..., None]
        if images.ndim == 4 and images.shape[3] in (1, 3, 4):
            return images
        if images.ndim == 4 and images.shape[1] in (1, 3, 4):
            return images.transpose(0, 2, 3, 1)
    raise InvalidInputError(
        "Images must be numbers shaped (N, H, W), (N, H, W, C) or (N, C, H, W), with 1, 3 or 4 "
        f"channels; these are {images.dtype} {images.shape}"
    )


def _choose_bit_depth(files: list[Path], requested: int | None) -> int:
    """Return the bit depth of the arrays that are not uint8: 1 for floats from 0 to 1."""
    maxima = {
        file: _compute_image_maxima(file)
        for file in files
        if _map_npz_array(file).dtype != np.uint8
    }
    if not maxima:
        return 8
    if requested:
        return requested
    is_unit_range = set()
    for file in files:
        maximum, is_float = max(maxima.get(file, [255])), _map_npz_array(file).dtype.kind in "bf"
        if is_float and not (maximum <= 1.001 or _MAX_AMBIGUOUS_FLOAT < maximum <= 255):
            raise InvalidInputError(
                f"{file.stem} has floats up to {maximum:g}, so their range is unclear. Pass "
                "--bit-depth 1 for 0 to 1, 8 for 0 to 255 or 12 for 0 to 4095, or save the images "
                "before any normalization."
            )
        is_unit_range.add(is_float and maximum <= 1.001)
    if len(is_unit_range) > 1:
        raise InvalidInputError("One split has values from 0 to 1, and the other from 0 to 255")
    if is_unit_range.pop():
        return 1
    depths = {max(values) > 255 for values in maxima.values()}
    if len(depths) > 1:
        raise InvalidInputError(
            "One split has values from 0 to 255, and the other above 255. If both have the "
            "same range, pass --bit-depth."
        )
    return infer_bit_depth([*values for values in maxima.values()])


def _compute_image_maxima(file: Path) -> list[float]:
    shape, maxima = map_array(file).shape, []
    for start, stop in iterate_blocks(0, shape[0], shape[1:]):
        block = map_array(file)[start:stop]
        low, high = float(block.min()), float(block.max())
        if not 0 <= low <= high < 2**MAX_BIT_DEPTH:
            raise InvalidInputError(
                f"{file.stem} has values from {low:g} to {high:g}. Images must be integers from 0 "
                "to 65535, or floats from 0 to 1 or to 255: save them before any normalization."
            )
        maxima += block.max(axis=tuple(range(1, block.ndim))).astype(float).tolist()
    return maxima


def _read_images(
    file: Path, bit_depth: int, size: ImageSize, crop: CropOptions, rows: Labels
) -> Images:
    output = np.empty((len(rows), *size, 3), np.uint8)
    for start, stop in iterate_blocks(0, len(rows), map_array(file).shape[1:]):
        images = _convert_to_channels_last(read_rows(file, rows[start:stop]))
        if images.dtype != np.uint8:
            images = scale_to_uint8(images.astype(np.float32), bit_depth)
        if crop.keeps_image((images.shape[1], images.shape[2]), size) and images.shape[3] != 4:
            output[start:stop] = images
            continue
        for i, image in enumerate(images, start):
            pil_image = Image.fromarray(image[..., 0] if image.shape[2] == 1 else image)
            output[i] = np.asarray(resize_and_crop(convert_to_rgb(pil_image), size, crop))
    return output
