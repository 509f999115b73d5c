"""The MedMNIST-C layout: `<dataset>/<corruption>.npz`, with five severities in one array."""

import re
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jsnorm.core.errors import InvalidInputError
from jsnorm.core.registries.corruptions import (
    IMAGE_MODALITY,
    SEVERITIES,
    list_corruption_names,
)
from jsnorm.data.arrays import map_untrusted_array
from jsnorm.data.importers.cifar_c import CorruptedArray, import_corrupted_arrays
from jsnorm.data.importers.directories import list_directory
from jsnorm.data.importers.installation import ImportRequest, ImportResult
from jsnorm.data.importers.npz import find_array_pairs, flatten_labels

_UNSUPPORTED_CORRUPTIONS = (
    *(
        f"{name}_{sign}"
        for name in ("brightness", "contrast", "gamma_corr")
        for sign in ("up", "down")
    ),
    *("stain_deposit", "bubble", "black_corner", "characters"),
)
"""MedMNIST-C's corruptions that are not registered."""


def list_corrupted_npz(directory: Path) -> tuple[list[Path], list[Path]]:
    """Return the `.npz` files of registered corruptions, and those of unsupported ones."""
    files = [file for file in list_directory(directory)[1] if file.suffix.lower() == ".npz"]
    return (
        [file for file in files if _normalize_stem(file) in list_corruption_names(IMAGE_MODALITY)],
        [file for file in files if _normalize_stem(file) in _UNSUPPORTED_CORRUPTIONS],
    )


def import_corrupted_npz(
    request: ImportRequest, file: Path, extracted_directory: Path, directory_name: str
) -> ImportResult | None:
    """Import `file`, whose arrays are in `unpacked`. Return None if it is a clean dataset."""
    pairs = find_array_pairs(extracted_directory)
    if len(pairs) != 1:
        return None
    [(split, pair)] = pairs.items()
    labels = flatten_labels(
        map_untrusted_array(pair.labels, f"{file}: {pair.labels.stem}"), str(file)
    )
    stem = _normalize_stem(file)
    corruption = next(
        (name for name in list_corruption_names(IMAGE_MODALITY) if f"_{stem}".endswith(f"_{name}")),
        None,
    )
    installed = request.store.get_manifest(request.name) if request.name else None
    if not _has_stacked_severities(labels):
        if stem in list_corruption_names(IMAGE_MODALITY) and (
            split == "test" or (installed and not request.replace)
        ):
            raise InvalidInputError(
                f"{file} is named after a corruption, but its labels do not repeat for five "
                "severities. For corrupted images, concatenate severities 1 to 5. For clean "
                "images, rename the file."
            )
        return None
    if corruption:
        if request.image_size or request.test_fraction:
            raise InvalidInputError(f"--size and --test-fraction do not apply to corrupted {file}")
        prefix = file.stem[: -len(corruption)].rstrip("-_ ")
        array = CorruptedArray(corruption, pair.images, f"{file}: {pair.images.stem}")
        return import_corrupted_arrays(
            request, [array], pair.labels, prefix or directory_name, is_npz=True
        )
    image_count = len(labels) // len(SEVERITIES)
    valid_names = ", ".join(list_corruption_names(IMAGE_MODALITY))
    if (
        stem in _UNSUPPORTED_CORRUPTIONS
        or (installed and installed.splits["test"].size == image_count and not request.replace)
        or (split == "test" and not _is_cyclic(labels))
    ):
        raise InvalidInputError(
            f"{file} repeats the same {image_count:,} labels five times, as five severities of a "
            f"corruption do, but {stem!r} is not one of {valid_names}. If it is a clean "
            "dataset, rename the file, name its arrays images and labels, and give it a new --name."
        )
    return None


def _normalize_stem(file: Path) -> str:
    """Ignore case, separators and the ` (1)` of a repeated download."""
    return re.sub(r"[-\s]", "_", re.sub(r"\s*\(\d+\)$", "", file.stem.lower()))


def _has_stacked_severities(labels: NDArray[Any]) -> bool:
    if len(labels) % len(SEVERITIES):
        return False
    by_severity = labels.reshape(len(SEVERITIES), -1)
    return bool((by_severity == by_severity[0]).all())


def _is_cyclic(labels: NDArray[Any]) -> bool:
    """Whether the classes alternate, as in 0, 1, 2, 0, 1, 2, which clean data may do too."""
    period = len(np.unique(labels))
    return np.array_equal(labels[period:], labels[:-period])
