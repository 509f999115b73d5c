"""ImageNet's validation set as shipped: one directory of images, with a separate label file."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from jsnorm.core.errors import InvalidInputError
from jsnorm.core.imagenet_classes import IMAGENET_CLASSES
from jsnorm.data.importers.class_directories import read_listings
from jsnorm.data.importers.directories import Listing, is_image, list_classes, list_directory
from jsnorm.data.importers.imagenet_labels import (
    VALIDATION_IMAGE,
    find_label_file,
    read_validation_labels,
)
from jsnorm.data.importers.installation import (
    ImportRequest,
    ImportResult,
    install_dataset,
    resolve_dataset_name,
)
from jsnorm.data.importers.labels import ClassIndex
from jsnorm.schemas.datasets import Split

VALIDATION_ARCHIVE_NAME = "ILSVRC2012_img_val.tar"

_IMAGE_DIRECTORIES = (
    ".",
    "val",
    "validation",
    "ILSVRC2012_img_val",
    *(f"{prefix}CLS-LOC/val" for prefix in ("", "Data/", "ILSVRC/Data/")),
)
_LABEL_SEARCH_DEPTH = 4
"""Kaggle's label file is this many directories above its images."""


def import_validation_images(
    request: ImportRequest, root: Path, default_name: str
) -> ImportResult | None:
    """Import the images, and a `train` directory beside them. Return None if `root` has none."""
    directories = (root / name for name in _IMAGE_DIRECTORIES if (root / name).is_dir())
    candidates = ((directory, _list_numbered_images(directory)) for directory in directories)
    directory, images = next((pair for pair in candidates if pair[1]), (root, {}))
    if not images:
        return None
    has_train = directory != root and (directory.parent / "train").is_dir()
    if (label_file := _locate_label_file(request, directory)) is None:
        if has_train or list_directory(directory)[0]:  # Class directories may still be usable.
            return None
        raise InvalidInputError(
            f"No label file was found for the ImageNet validation images in {directory}. Put "
            "ILSVRC2012_devkit_t12.tar.gz or LOC_val_solution.csv beside them, or pass --labels."
        )
    class_by_number = read_validation_labels(label_file)
    if unlabeled := images.keys() - class_by_number.keys():
        raise InvalidInputError(
            f"{label_file} has no label for {len(unlabeled):,} of the images in {directory}, such "
            f"as {images[min(unlabeled)].name}"
        )
    listings: dict[Split, Listing] = {}
    class_names: Collection[str] = set(class_by_number.values())
    if has_train and not request.test_only:
        listings["train"] = list_classes(directory.parent / "train")
        if not listings["train"].files or listings["train"].files.keys() - set(class_names):
            raise InvalidInputError(
                f"{directory.parent / 'train'} must have one directory of images for each WordNet "
                f"id. For the validation images alone, import {directory}."
            )
        class_names = listings["train"].files.keys()
    paths_by_class: dict[str, list[Path]] = {}
    for number, path in images.items():
        if class_by_number[number] in class_names:
            paths_by_class.setdefault(class_by_number[number], []).append(path)
    listings["test"] = Listing.from_files(paths_by_class, [], list(images.values()))
    notes = [f"The labels are from {label_file}."]
    labeled_count = sum(name in class_names for name in class_by_number.values())
    if missing_count := labeled_count - len(listings["test"].paths):
        notes.append(f"{missing_count:,} of the {labeled_count:,} labeled images are absent.")
    is_complete = len(class_names) == len(IMAGENET_CLASSES)
    name = resolve_dataset_name(request, "imagenet" if is_complete else default_name)
    class_index = ClassIndex(tuple(sorted(class_names)), tuple(notes))
    source = read_listings(request, root, listings, class_index, [])
    return install_dataset(replace(request, label_file=None), name, source)


def _list_numbered_images(directory: Path) -> dict[int, Path]:
    return {
        int(match[1]): file
        for file in list_directory(directory)[1]
        if is_image(file) and (match := VALIDATION_IMAGE.fullmatch(file.stem))
    }


def _locate_label_file(request: ImportRequest, directory: Path) -> Path | None:
    if (path := request.label_file) is None:
        nearby = [directory, *directory.parents[:_LABEL_SEARCH_DEPTH]]
        return find_label_file([*nearby, *filter(None, [request.archive_directory])])
    if path.is_dir() and (path := find_label_file([path])) is None:
        raise InvalidInputError(f"{request.label_file} has none of ImageNet's label files")
    return path
