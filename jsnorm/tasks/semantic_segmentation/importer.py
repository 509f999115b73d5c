"""`jsnorm data import` of images with masks: validate every pair, then store them in blocks."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from math import prod
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps

from jsnorm.core.errors import InvalidInputError, TooLargeError
from jsnorm.data.arrays import Images, iterate_blocks
from jsnorm.data.bit_depth import describe_bit_depth, infer_bit_depth
from jsnorm.data.images import ImageSize, open_image, read_files, read_image, read_image_info
from jsnorm.data.importers.installation import (
    ImportRequest,
    ImportResult,
    check_replace_allowed,
    resolve_dataset_name,
)
from jsnorm.data.importers.labels import SHUFFLE_SEED, TEST_FRACTION, create_permutation
from jsnorm.data.store import compute_split_digest
from jsnorm.schemas.datasets import Manifest, Preparation, Split, SplitFiles
from jsnorm.tasks.semantic_segmentation import IGNORE_LABEL, TASK_NAME
from jsnorm.tasks.semantic_segmentation.layouts import (
    CLASS_FILE_NAME,
    Classes,
    Pair,
    find_layout,
    format_problems,
)

MAX_IMAGE_SIZE = 4096
MAX_PADDING_FACTOR = 4
"""The stored pixels, with padding, may be this multiple of the images' own."""
_INSPECTION_BLOCK_SIZE = 256


class _MaskInfo(NamedTuple):
    size: ImageSize
    values: list[int]


def import_segmentation(
    request: ImportRequest, path: Path, default_name: str
) -> list[ImportResult] | None:
    """Install the dataset in `path`, or return None if it has no known layout."""
    if request.merge_subdirectories or not path.is_dir() or not (layout := find_layout(path)):
        return None
    request.reject_crop_options()
    request.reject_label_file()
    if request.class_order:
        raise InvalidInputError("--class-order does not apply to masks, whose values are labels")
    name, notes = resolve_dataset_name(request, default_name), list(layout.notes)
    splits, test_fraction = _split_and_shuffle(layout.splits, request.test_fraction)
    pairs = [*pairs for pairs in layout.splits.values()]
    masks, bit_depth = _inspect_pairs(request, name, pairs)
    classes = _resolve_classes(layout.classes, masks, notes)
    sizes = [_scale_size(mask.size, request.image_size) for mask in masks.values()]
    height, width = size = _choose_stored_size(sizes, list(masks))
    steps = []
    if sizes != [mask.size for mask in masks.values()]:
        steps.append(f"long side to at most {request.image_size}")
    if set(sizes) != {size}:
        steps.append(f"padded to {height} x {width} for training, but evaluated without padding")
    preparation = Preparation(
        shuffle_seed=SHUFFLE_SEED,
        test_fraction=test_fraction,
        resized=", ".join(steps) or None,
        bit_depth=bit_depth,
    )
    reader = _PairReader(size, request.image_size, bit_depth, classes)
    with request.lock_installation(name):
        sizes_by_mask = dict(zip(masks, sizes, strict=True))
        manifest = Manifest(
            name=name,
            task=TASK_NAME,
            class_names=tuple(classes.names.values()),
            height=height,
            width=width,
            splits={
                split: _write_split(request, name, split, split_pairs, reader, sizes_by_mask)
                for split, split_pairs in splits.items()
            },
            preparation=preparation,
        )
        if request.store.get_manifest(name) not in (None, manifest):
            check_replace_allowed(request, name)
            request.store.remove_precomputed(name)
        request.store.put_manifest(manifest)
    counts = " and ".join(f"{len(pairs):,} {split}" for split, pairs in splits.items())
    summary = f"{counts} images of {height} x {width} with masks, in {len(classes.names)} classes"
    return [ImportResult(name, summary, (*_describe_preparation(preparation), *notes))]


def _describe_preparation(preparation: Preparation) -> Iterator[str]:
    if preparation.bit_depth:
        yield describe_bit_depth(preparation.bit_depth)
    if preparation.resized:
        yield f"Resized: {preparation.resized}."
    if preparation.test_fraction:
        yield f"Held out {preparation.test_fraction:.0%} of the images as the test split."


def _split_and_shuffle(
    splits: dict[Split, list[Pair]], test_fraction: float | None
) -> tuple[dict[Split, list[Pair]], float | None]:
    """Shuffle, since neighbors in name order are often frames of one video."""
    splits = {
        split: [pairs[index] for index in create_permutation(len(pairs), SHUFFLE_SEED)]
        for split, pairs in splits.items()
    }
    if "test" in splits:
        if test_fraction and (test_fraction < 1 or "train" in splits):
            raise InvalidInputError("This data has its own test split, so omit --test-fraction")
        return splits, None
    if not splits:
        raise InvalidInputError("The dataset has neither the split train nor the split val")
    pairs, test_fraction = splits["train"], test_fraction or TEST_FRACTION
    test_size = max(1, round(len(pairs) * test_fraction))
    splits = {"train": pairs[test_size:], "test": pairs[:test_size]}
    return {split: pairs for split, pairs in splits.items() if pairs}, test_fraction


def _inspect_pairs(
    request: ImportRequest, name: str, pairs: list[Pair]
) -> tuple[dict[Path, _MaskInfo], int | None]:
    """Return each mask's size and values, and the images' bit depth if it exceeds 8."""
    images = read_files(read_image_info, [pair.image for pair in pairs])
    masks: dict[Path, _MaskInfo] = {}
    for start in range(0, len(pairs), _INSPECTION_BLOCK_SIZE):
        request.progress_callback(start / len(pairs), f"Checking the masks of {name}")
        paths = [pair.mask for pair in pairs[start : start + _INSPECTION_BLOCK_SIZE]]
        masks |= zip(paths, read_files(_inspect_mask, paths), strict=True)
    if mismatches := [
        "{}: {} x {}, but its image is {} x {}".format(path, *mask.size, *image.size)
        for (path, mask), image in zip(masks.items(), images, strict=True)
        if mask.size != image.size
    ]:
        raise InvalidInputError(format_problems("These masks have another size:", mismatches))
    maxima = [image.max_value for image in images if image.max_value is not None]
    return masks, (request.bit_depth or infer_bit_depth(maxima)) if maxima else None


def _read_mask(path: Path) -> Images:
    """Return the stored values; for a palette image these are the indices, not the colors."""
    with open_image(path) as image:
        if image.format == "JPEG":
            raise InvalidInputError("JPEG compression changes labels; save the mask as PNG")
        values = np.asarray(ImageOps.exif_transpose(image))
    if values.ndim == 3:
        colors = values[..., : 1 if values.shape[2] < 3 else 3]
        if (colors != colors[..., :1]).any():
            raise InvalidInputError("the mask has colors; it must hold class indices")
        values = values[..., 0]
    labels = values.astype(np.uint8)
    if (is_invalid := labels != values).any():
        raise InvalidInputError(f"label {values[is_invalid][0]} is not an integer from 0 to 255")
    return labels


def _inspect_mask(path: Path) -> _MaskInfo:
    mask = _read_mask(path)
    return _MaskInfo(mask.shape[:2], np.flatnonzero(np.bincount(mask.ravel())).tolist())


def _resolve_classes(
    classes: Classes | None, masks: dict[Path, _MaskInfo], notes: list[str]
) -> Classes:
    values = {*mask.values for mask in masks.values()}
    if values == {0, 255} and (classes is None or len(classes.names) == 2):
        notes.append("The masks hold only 0 and 255, so 255 is label 1 and no pixel is ignored.")
        names = classes.names.values() if classes else ("background", "foreground")
        return Classes(dict(zip((0, 255), names, strict=True)), ())
    classes = classes or _infer_classes(values - {IGNORE_LABEL}, masks)
    known_values = {*classes.names, *classes.ignored_values}
    if problems := [
        f"{path}: {', '.join(map(str, unknown[:5]))}"
        for path, mask in masks.items()
        if (unknown := sorted(set(mask.values) - known_values))
    ]:
        heading = f"These masks have labels that none of the {len(classes.names)} classes has:"
        raise InvalidInputError(format_problems(heading, problems))
    return classes


def _infer_classes(labels: set[int], masks: dict[Path, _MaskInfo]) -> Classes:
    if len(labels) < 2:
        raise InvalidInputError(
            f"The masks have fewer than two labels besides {IGNORE_LABEL}, which is ignored"
        )
    max_label = max(labels)
    # Gray levels such as 0, 128 and 255, or the antialiased edges of a binary mask.
    if 2 * len(labels) <= max_label or max_label == IGNORE_LABEL - 1:
        path = next(path for path, mask in masks.items() if max_label in mask.values)
        raise InvalidInputError(
            f"{path} has the label {max_label}, and the masks have {len(labels)} distinct labels, "
            "so these may be gray levels, not class indices. Number the classes from 0, or name "
            f"label i on line i + 1 of {CLASS_FILE_NAME}."
        )
    return Classes({label: str(label) for label in range(max_label + 1)})


def _scale_size(size: ImageSize, max_size: int | None) -> ImageSize:
    scale = min(1, max_size / max(size)) if max_size else 1
    return max(1, round(size[0] * scale)), max(1, round(size[1] * scale))


def _choose_stored_size(sizes: Sequence[ImageSize], paths: Sequence[Path]) -> ImageSize:
    size = max(height for height, _ in sizes), max(width for _, width in sizes)
    largest = paths[sizes.index(max(sizes, key=max))]
    if max(size) > MAX_IMAGE_SIZE:
        raise TooLargeError(
            f"{largest} exceeds the limit of {MAX_IMAGE_SIZE} pixels on a side; pass --size"
        )
    if len(sizes) * prod(size) > MAX_PADDING_FACTOR * sum(map(prod, sizes)):
        raise TooLargeError(
            f"Padding every image to {size[0]} x {size[1]}, for ones such as {largest}, would "
            f"store more than {MAX_PADDING_FACTOR} times their pixels; pass --size"
        )
    return size


class _PairReader:
    """Reads images and masks as they are stored: scaled, padded and relabeled."""

    def __init__(
        self, size: ImageSize, max_size: int | None, bit_depth: int | None, classes: Classes
    ) -> None:
        self.size, self._max_size, self._bit_depth = size, max_size, bit_depth
        self._labels = np.full(256, IGNORE_LABEL, np.uint8)
        self._labels[list(classes.names)] = range(len(classes.names))

    def read_image(self, path: Path) -> Images:
        image = self._scale(read_image(path, None, self._bit_depth), Image.Resampling.BILINEAR)
        # Black padding would shift the statistics that per-sample norms and `contrast` compute.
        return np.pad(image, [*self._get_padding(image), (0, 0)], "symmetric")

    def read_mask(self, path: Path) -> Images:
        mask = self._scale(self._labels[_read_mask(path)], Image.Resampling.NEAREST)
        return np.pad(mask, self._get_padding(mask), constant_values=IGNORE_LABEL)

    def _scale(self, array: Images, resampling: Image.Resampling) -> Images:
        height, width = _scale_size(array.shape[:2], self._max_size)
        return np.asarray(Image.fromarray(array).resize((width, height), resampling))

    def _get_padding(self, array: Images) -> list[tuple[int, int]]:
        return [(0, self.size[axis] - array.shape[axis]) for axis in (0, 1)]


def _write_split(
    request: ImportRequest,
    name: str,
    split: Split,
    pairs: list[Pair],
    reader: _PairReader,
    sizes_by_mask: dict[Path, ImageSize],
) -> SplitFiles:
    def read_blocks(
        read: Callable[[Path], Images], paths: list[Path], kind: str
    ) -> Iterator[Images]:
        for start, stop in iterate_blocks(0, len(paths), (*reader.size, 3)):
            yield np.stack(read_files(read, paths[start:stop]))
            request.progress_callback(stop / len(paths), f"Importing {name}, {split} {kind}")

    put_array, shape = partial(request.store.put_samples, name), (len(pairs), *reader.size)
    images = read_blocks(reader.read_image, [pair.image for pair in pairs], "images")
    masks = read_blocks(reader.read_mask, [pair.mask for pair in pairs], "masks")
    images_key, images_digest = put_array((*shape, 3), images)
    masks_key, masks_digest = put_array(shape, masks)
    digest = compute_split_digest(images_digest, masks_digest)
    files = SplitFiles(size=len(pairs), digest=digest, labels=masks_key, images=images_key)
    sizes = np.array([sizes_by_mask[pair.mask] for pair in pairs])
    if (sizes != reader.size).any():
        files.sizes, sizes_digest = request.store.put_integers(name, sizes)
        files.digest = compute_split_digest(digest, sizes_digest)
    return files
