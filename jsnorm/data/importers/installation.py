"""Install the labeled images that an importer has read, and merge precomputed corruptions."""

import hashlib
import re
import unicodedata
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jsnorm.core.errors import ConflictError, InvalidInputError
from jsnorm.core.progress import ProgressCallback
from jsnorm.data.arrays import Images, Labels, iterate_blocks
from jsnorm.data.bit_depth import describe_bit_depth
from jsnorm.data.catalog import list_download_names
from jsnorm.data.importers.labels import (
    SHUFFLE_SEED,
    TEST_FRACTION,
    create_permutation,
    create_stratified_test_mask,
    is_grouped_by_class,
)
from jsnorm.data.resizing import DEFAULT_CROP, CropOptions, ImageSize
from jsnorm.data.store import DATASET_NAME_PATTERN, DataStore
from jsnorm.schemas.datasets import (
    ClassOrder,
    Manifest,
    PrecomputedCorruption,
    Preparation,
    Split,
    SplitFiles,
    UpAxis,
)


@dataclass(frozen=True)
class ImportRequest:
    """The options of an import, and its destination."""

    store: DataStore
    progress_callback: ProgressCallback
    name: str | None = None
    image_size: int | None = None
    test_fraction: float | None = None
    replace: bool = False
    class_order: ClassOrder | None = None
    bit_depth: int | None = None
    merge_subdirectories: bool = False
    up_axis: UpAxis | None = None
    point_count: int | None = None
    crop: CropOptions = DEFAULT_CROP
    label_file: Path | None = None
    archive_directory: Path | None = None
    """The directory of the archive that is being imported, which may have its label file."""
    test_only: bool = False
    """Skip a training split, and take data without a split as the test split."""

    def reject_label_file(self) -> None:
        if self.label_file:
            raise InvalidInputError(
                "--labels applies only to ImageNet's validation images, in one directory"
            )

    def reject_crop_options(self) -> None:
        if self.crop != DEFAULT_CROP:
            raise InvalidInputError(
                "--crop-ratio, --crop-mode and --interpolation apply only to images in class "
                "directories, ImageNet's validation images and arrays"
            )

    def get_retained_manifest(self, name: str) -> Manifest | None:
        """Return the installed dataset whose labels this import must keep."""
        return None if self.replace else self.store.get_manifest(name)

    @contextmanager
    def lock_installation(self, name: str) -> Iterator[None]:
        """Lock dataset `name`. On exit, delete the files that no manifest refers to."""
        with self.store.create_lock(f"import-{name}"):
            try:
                yield
            finally:
                # This is a download, whose files another host may be writing concurrently.
                if not (name in list_download_names() and self.replace):
                    self.store.prune_files(name)


class ImportResult(NamedTuple):
    name: str
    summary: str
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class SourceSplit:
    labels: Labels
    read_images: Callable[[Labels], Images]
    """Returns the images at the specified row indices, as uint8 (N, H, W, 3)."""
    file_names: list[str] | None = None
    positions: Labels | None = None
    """Each row's position in the source, if the rows are in another order."""


@dataclass(frozen=True)
class SourceDataset:
    class_names: tuple[str, ...]
    size: ImageSize
    splits: dict[Split, SourceSplit]
    """Unsplit data is all under `train`."""
    resized: str | None = None
    notes: list[str] = field(default_factory=list)
    bit_depth: int | None = None
    """The bit depth of the source values, if it exceeds 8."""


def derive_dataset_name(file_name: str) -> str:
    slug = re.sub(r"[^\w.]+", "-", unicodedata.normalize("NFC", file_name).lower())
    return slug.strip("-._")[:64]


def resolve_dataset_name(request: ImportRequest, file_name: str) -> str:
    """Return `request.name`, or by default a name derived from `file_name`."""
    name = request.name or derive_dataset_name(file_name)
    if name.lower() in map(str.lower, list_download_names()):
        raise InvalidInputError(
            f"{name!r} is the name of built-in data; choose another with --name"
        )
    if not DATASET_NAME_PATTERN.fullmatch(name):
        raise InvalidInputError(
            f"{name!r} is not a valid dataset name. --name accepts up to 64 letters, digits, dots, "
            "hyphens or underscores, beginning with a letter or digit."
        )
    return name


def compute_listing_digest(file_names: list[str]) -> str:
    return hashlib.sha256("\0".join(file_names).encode(errors="surrogateescape")).hexdigest()[:16]


def install_dataset(request: ImportRequest, name: str, source: SourceDataset) -> ImportResult:
    store = request.store
    request.reject_label_file()
    with request.lock_installation(name):
        installed = store.get_manifest(name)
        lacks_clean_images = installed is not None and installed.splits["test"].images is None
        fraction = 1 if lacks_clean_images else TEST_FRACTION
        new, positions = _write_splits(request, name, source, fraction)
        if installed and not _has_same_test_split(installed, new):
            if lacks_clean_images and not request.replace:
                raise ConflictError(
                    f"The corrupted images of {name} differ from these in labels, order or size. "
                    "If their labels came from ImageFolder, pass --class-order text. Otherwise "
                    "choose another --name, or add --replace and import the corrupted images again."
                )
            check_replace_allowed(request, name)
            store.remove_precomputed(name)
        elif installed and installed.splits.get("train") not in (None, new.splits.get("train")):
            check_replace_allowed(request, name)
        store.put_source_positions(new, positions)
        store.put_manifest(new)
    return ImportResult(
        name, _format_summary(new), (*_describe_preparation(new.preparation), *source.notes)
    )


def select_splits[T](request: ImportRequest, splits: dict[Split, T]) -> dict[Split, T]:
    if request.test_only:
        return {"test": splits["test" if "test" in splits else "train"]}
    return dict(splits)


def _write_splits(
    request: ImportRequest, name: str, source: SourceDataset, fraction: float
) -> tuple[Manifest, Labels | None]:
    """Also return the source position of each stored test image, if the source states them."""
    source_splits = select_splits(request, source.splits)
    rows = {
        split: np.arange(len(source_split.labels)) for split, source_split in source_splits.items()
    }
    preparation = Preparation(resized=source.resized, bit_depth=source.bit_depth)
    if "test" not in source_splits:
        fraction = preparation.test_fraction = request.test_fraction or fraction
        unsplit = source_splits["test"] = source_splits["train"]
        test_mask = create_stratified_test_mask(unsplit.labels, fraction) | (fraction == 1)
        if not test_mask.any():
            raise InvalidInputError("No class has two images, so none can be held out for testing")
        rows = {"train": np.flatnonzero(~test_mask), "test": np.flatnonzero(test_mask)}
    elif request.test_fraction and (request.test_fraction < 1 or "train" in source_splits):
        raise InvalidInputError("This data has its own test split, so omit --test-fraction")

    file_names = source_splits["test"].file_names
    listing = (
        compute_listing_digest([file_names[row] for row in rows["test"]]) if file_names else None
    )
    splits: dict[Split, SplitFiles] = {}
    shuffled_splits: set[Split] = set()
    positions = None
    for split, order in rows.items():
        if not len(order):
            continue
        source_split = source_splits[split]
        if name not in list_download_names() and (
            file_names or is_grouped_by_class(source_split.labels[order])
        ):
            order = order[create_permutation(len(order), SHUFFLE_SEED)]
            preparation.shuffle_seed = SHUFFLE_SEED
            shuffled_splits.add(split)
        if split == "test" and source_split.positions is not None:
            positions = source_split.positions[order]
        images = _iterate_image_blocks(
            source_split,
            order,
            source.size,
            f"Importing {name}, {split}",
            request.progress_callback,
        )
        splits[split] = request.store.put_split(
            name, source_split.labels[order], (*source.size, 3), images
        )
    preparation.keeps_test_order = shuffled_splits == {"train"}
    manifest = Manifest(
        name=name,
        class_names=source.class_names,
        height=source.size[0],
        width=source.size[1],
        splits=splits,
        preparation=preparation,
        listing=listing,
    )
    return manifest, positions


def _iterate_image_blocks(
    source_split: SourceSplit,
    order: Labels,
    size: ImageSize,
    phase: str,
    progress_callback: ProgressCallback,
) -> Iterator[Images]:
    max_value = 0
    for start, stop in iterate_blocks(0, len(order), (*size, 3)):
        yield (images := source_split.read_images(order[start:stop]))
        max_value = max(max_value, int(images.max()))
        progress_callback(stop / len(order), phase)
    if max_value <= 1:
        raise InvalidInputError(
            "These images are all black: no value is above 1 of 255. If they are zeros and ones, "
            "save them as 8 bits, from 0 to 255."
        )


def _has_same_test_split(installed: Manifest, new: Manifest) -> bool:
    installed_files, new_files = installed.splits["test"], new.splits["test"]
    if installed_files.images is not None:
        return installed_files == new_files
    # `new` adds clean images to a dataset that has only corrupted ones.
    same_size = (installed.height, installed.width) == (new.height, new.width)
    return (
        same_size
        and installed_files.labels == new_files.labels
        and installed.listing in (None, new.listing)
    )


def check_replace_allowed(request: ImportRequest, name: str) -> None:
    if not request.replace:
        raise ConflictError(
            f"A dataset named {name} is installed, with other images, labels or sizes. "
            "Choose another --name, or add --replace."
        )


def _format_summary(manifest: Manifest) -> str:
    counts = " and ".join(f"{files.size:,} {split}" for split, files in manifest.splits.items())
    shape = f"{manifest.height} x {manifest.width}"
    return f"{counts} images of {shape}, in {len(manifest.class_names):,} classes"


def _describe_preparation(preparation: Preparation) -> Iterator[str]:
    if preparation.bit_depth:
        yield describe_bit_depth(preparation.bit_depth)
    if preparation.resized:
        yield f"Resized: {preparation.resized}."
    if preparation.test_fraction:
        yield f"Held out {preparation.test_fraction:.0%} of each class as the test split."
    if preparation.shuffle_seed is not None:
        yield f"Shuffled with seed {preparation.shuffle_seed}, since it was sorted by class."


def create_corrupted_only_dataset(
    request: ImportRequest,
    name: str,
    class_names: tuple[str, ...],
    size: ImageSize,
    labels: Labels,
    shuffle_seed: int | None,
    listing: str | None = None,
) -> None:
    """Create a dataset whose clean images may be added by a later import."""
    request.store.put_manifest(
        Manifest(
            name=name,
            class_names=class_names,
            height=size[0],
            width=size[1],
            splits={"test": request.store.put_split(name, labels, (*size, 3), None)},
            preparation=Preparation(shuffle_seed=shuffle_seed),
            listing=listing,
        )
    )


def merge_precomputed_cells(
    request: ImportRequest, name: str, new: PrecomputedCorruption
) -> PrecomputedCorruption:
    """Merge `new` with the installed cells, which only `replace` or a verified file overwrites."""
    installed = request.store.get_precomputed(name, new.corruption)
    if installed is None:
        return new
    changed = any(
        installed.cells.get(severity, cell) != cell for severity, cell in new.cells.items()
    )
    if changed and not request.replace and not new.verified:
        raise ConflictError(
            f"{name} already has other images for {new.corruption}. Add --replace to use these."
        )
    return new.model_copy(update={"cells": installed.cells | new.cells})
