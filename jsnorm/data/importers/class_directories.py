"""Images in a directory for each class."""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from jsnorm.core.errors import InvalidInputError
from jsnorm.core.imagenet_classes import IMAGENET_CLASSES
from jsnorm.data.arrays import Images, Labels
from jsnorm.data.bit_depth import infer_bit_depth
from jsnorm.data.images import ImageInfo, read_files, read_image, read_image_info
from jsnorm.data.importers.directories import Listing, normalize_name
from jsnorm.data.importers.imagenet_labels import VALIDATION_IMAGE
from jsnorm.data.importers.installation import (
    ImportRequest,
    SourceDataset,
    SourceSplit,
    select_splits,
)
from jsnorm.data.importers.labels import ClassIndex, build_class_index
from jsnorm.data.importers.splits import list_splits
from jsnorm.data.resizing import choose_size, describe_resize
from jsnorm.schemas.datasets import Split

_IMAGENET_V2_NAME = re.compile(r"imagenet[-_]?v2", re.IGNORECASE)
_IMAGENET_TEST_SET_NAME = re.compile(r"imagenet[-_]?(v2.*|r|a|sketch)", re.IGNORECASE)


def read_class_directories(
    request: ImportRequest, root: Path, source_name: str, name: str
) -> SourceDataset:
    """Read the class directories below `root`, to be installed as dataset `name`.

    `source_name` is that of `root`, or of the archive that was extracted there.
    """
    listings, skipped = list_splits(root, request.merge_subdirectories)
    classes = next(iter(listings.values())).files
    if len(classes) < 2:
        raise InvalidInputError(
            f"{root} has no supported layout. Expected CIFAR's files, a -C directory, the frost "
            "images, an .npz file, or a directory of images for each of two or more classes."
        )
    for listing in listings.values():
        if unknown_classes := [name for name in listing.files if name not in classes]:
            raise InvalidInputError(f"The test class {unknown_classes[0]!r} has no training images")
        skipped += listing.skipped
    class_index = build_class_index(
        classes, request.class_order, request.get_retained_manifest(name)
    )
    first_listing = next(iter(listings.values()))
    first_path = first_listing.paths[0].relative_to(root)
    source_names = [source_name, *first_path.parts[:-2]]
    is_unsplit = list(listings) == ["train"] and request.test_fraction is None
    if is_unsplit and _is_imagenet_test_set(source_names, first_listing):
        listings = {"test": first_listing}
    source = read_listings(request, root, select_splits(request, listings), class_index, skipped)
    if any(map(_IMAGENET_V2_NAME.match, source_names)) and _are_imagenet_indices(class_index):
        # The directories are named by a model's outputs.
        notes = source.notes[len(class_index.notes) :]
        return replace(source, class_names=IMAGENET_CLASSES, notes=notes)
    return source


def _is_imagenet_test_set(source_names: list[str], listing: Listing) -> bool:
    """Return whether the images are published for testing only, so none may be held out."""
    return any(map(_IMAGENET_TEST_SET_NAME.fullmatch, source_names)) or all(
        VALIDATION_IMAGE.fullmatch(path.stem) for path in listing.paths
    )


def _are_imagenet_indices(class_index: ClassIndex) -> bool:
    names = class_index.class_names
    return names == tuple(map(str, range(len(IMAGENET_CLASSES))))[: len(names)]


def read_listings(
    request: ImportRequest,
    root: Path,
    listings: dict[Split, Listing],
    class_index: ClassIndex,
    skipped: list[Path],
) -> SourceDataset:
    """Read the sizes of the listed images below `root`, and choose how to store them."""
    paths = [*listing.paths for listing in listings.values()]
    infos: list[ImageInfo] = []
    for start in range(0, len(paths), 4096):
        infos += read_files(read_image_info, paths[start : start + 4096])
        request.progress_callback(len(infos) / len(paths), "Reading image sizes")
    sizes = [info.size for info in infos]
    size = choose_size(sizes, request.image_size, request.crop)
    maxima = [info.max_value for info in infos if info.max_value is not None]
    bit_depth = (request.bit_depth or infer_bit_depth(maxima)) if maxima else None
    read = partial(read_image, size=size, bit_depth=bit_depth, crop=request.crop)
    splits = {
        split: SourceSplit(
            listing.build_labels(class_index.class_names),
            partial(_read_images, read, listing.paths),
            listing.list_names(),
            listing.compute_source_positions(),
        )
        for split, listing in listings.items()
    }
    notes = list(class_index.notes)
    if skipped:
        examples = ", ".join(normalize_name(str(path.relative_to(root))) for path in skipped[:5])
        notes.append(f"Skipped {len(skipped):,} other paths, such as {examples}.")
    resized = describe_resize(sizes, size, request.crop)
    return SourceDataset(class_index.class_names, size, splits, resized, notes, bit_depth)


def _read_images(read: Callable[[Path], Images], paths: list[Path], rows: Labels) -> Images:
    return np.stack(read_files(read, [paths[row] for row in rows]))
