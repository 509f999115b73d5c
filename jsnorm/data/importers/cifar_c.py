"""The CIFAR-10-C layout: `<corruption>.npy`, with its five severities concatenated."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from jsnorm.core.errors import InvalidInputError, TooLargeError
from jsnorm.core.registries.corruptions import (
    IMAGE_MODALITY,
    SEVERITIES,
    list_corruption_names,
)
from jsnorm.core.registries.datasets import find_dataset
from jsnorm.data.arrays import (
    MAX_STORED_IMAGE_SIZE,
    Images,
    Labels,
    compute_file_digest,
    iterate_blocks,
    map_array,
    map_untrusted_array,
    read_rows,
)
from jsnorm.data.catalog import get_dataset_info
from jsnorm.data.generation import ensure_generated_dataset
from jsnorm.data.importers.installation import (
    ImportRequest,
    ImportResult,
    create_corrupted_only_dataset,
    merge_precomputed_cells,
    resolve_dataset_name,
)
from jsnorm.data.importers.labels import (
    SHUFFLE_SEED,
    are_numeric,
    create_permutation,
    is_grouped_by_class,
)
from jsnorm.data.importers.npz import encode_labels, flatten_labels
from jsnorm.schemas.datasets import ClassOrder, Manifest, PrecomputedCell, PrecomputedCorruption

CIFAR10_C_MD5 = {
    "brightness": "0a81ef75e0b523c3383219c330a85d48",
    "contrast": "3c8262171c51307f916c30a3308235a8",
    "defocus_blur": "7d1322666342a0702b1957e92f6254bc",
    "elastic_transform": "9421657c6cd452429cf6ce96cc412b5f",
    "fog": "7b397314b5670f825465fbcd1f6e9ccd",
    "frost": "31f6ab3bce1d9934abfb0cc13656f141",
    "gaussian_blur": "c33370155bc9b055fb4a89113d3c559d",
    "gaussian_noise": "ecaf8b9a2399ffeda7680934c33405fd",
    "glass_blur": "7361fb4019269e02dbf6925f083e8629",
    "impulse_noise": "2090e01c83519ec51427e65116af6b1a",
    "jpeg_compression": "2b9cc4c864e0193bb64db8d7728f8187",
    "labels": "c439b113295ed5254878798ffe28fd54",
    "motion_blur": "fffa5f852ff7ad299cfe8a7643f090f4",
    "pixelate": "0f14f7e2db14288304e1de10df16832f",
    "saturate": "1cfae0964219c5102abbb883e538cc56",
    "shot_noise": "3a7239bb118894f013d9bf1984be7f11",
    "snow": "bb238de8555123da9c282dea23bd6e55",
    "spatter": "8a5a3903a7f8f65b59501a6093b4311e",
    "speckle_noise": "ef00b87611792b00df09c0b0237a1e30",
    "zoom_blur": "6ea8e63f1c5cdee1517533840641641b",
}


class CorruptedArray(NamedTuple):
    corruption: str
    path: Path
    """A `.npy` file with severities 1 to 5 concatenated."""
    display_name: str


def list_corruption_files(directory: Path) -> list[Path]:
    return [
        file
        for name in list_corruption_names(IMAGE_MODALITY)
        if (file := directory / f"{name}.npy").is_file()
    ]


def import_cifar_c(request: ImportRequest, files: list[Path], directory_name: str) -> ImportResult:
    arrays = [CorruptedArray(file.stem, file, str(file)) for file in files]
    return import_corrupted_arrays(
        request, arrays, files[0].with_name("labels.npy"), directory_name
    )


def import_corrupted_arrays(
    request: ImportRequest,
    arrays: list[CorruptedArray],
    labels_file: Path,
    directory_name: str,
    is_npz: bool = False,
) -> ImportResult:
    """Install five cells for each array. `directory_name` may name the dataset they corrupt."""
    store = request.store
    shape = _get_severity_shape(arrays)
    labels = _read_labels(labels_file, shape[0])
    published = set()
    for finished_count, array in enumerate(arrays if shape == (10_000, 32, 32, 3) else (), 1):
        if compute_file_digest(array.path, "md5") == CIFAR10_C_MD5.get(array.corruption):
            published.add(array.corruption)
        request.progress_callback(finished_count / len(arrays), "Checking checksums")
    name = _resolve_dataset(request, labels_file, directory_name, shape, bool(published))
    if name is None and is_npz and labels is not None:
        name = _find_dataset_by_labels(request, directory_name, shape, labels)
    name = name or resolve_dataset_name(request, directory_name)
    # CIFAR-100-C has no checksums for single files, but jsnorm's own exports have identity.json.
    is_export = labels_file.with_name("identity.json").exists()
    presumed_published = name == "cifar100" and not (is_export or is_npz)

    with request.lock_installation(name):
        class_index, notes = None, []
        if find_dataset(name) or store.get_manifest(name):
            order, test_labels = _align_rows(request, name, shape, labels)
        elif labels is None:
            raise InvalidInputError("There is no labels.npy. Add it, or pass the dataset's --name.")
        else:
            class_index, [encoded_labels] = encode_labels([labels], None, request.class_order)
            seed = SHUFFLE_SEED if is_grouped_by_class(encoded_labels) else None
            order = np.arange(shape[0]) if seed is None else create_permutation(shape[0], seed)
            test_labels, notes = encoded_labels[order], list(class_index.notes)
        labels_key = None if test_labels is None else store.put_integers(name, test_labels)[0]
        records = []
        for finished_count, array in enumerate(arrays, 1):
            cells = {}
            for severity in SEVERITIES:
                rows = (severity - 1) * shape[0] + order
                key, digest = store.put_samples(name, shape, _read_rgb(array.path, rows))
                cells[severity] = PrecomputedCell(key=key, digest=digest)
            verified = name == "cifar10" and array.corruption in published
            record = PrecomputedCorruption(
                corruption=array.corruption,
                origin="published" if verified or presumed_published else "external",
                verified=verified,
                labels=labels_key,
                cells=cells,
            )
            records.append(merge_precomputed_cells(request, name, record))
            request.progress_callback(
                finished_count / len(arrays), f"Importing the corruptions of {name}"
            )
        if class_index and test_labels is not None:
            create_corrupted_only_dataset(
                request, name, class_index.class_names, shape[1:3], test_labels, seed
            )
        for record in records:
            store.put_precomputed(name, record)

    if external := [record.corruption for record in records if record.origin == "external"]:
        notes.append(
            "No published checksum matches these files, so results on them are marked external: "
            f"{', '.join(external)}."
        )
    corruption_count = f"{len(arrays)} of {len(list_corruption_names(IMAGE_MODALITY))} corruptions"
    summary = (
        f"{arrays[0].corruption if is_npz else corruption_count}, {shape[0]:,} images per severity"
    )
    return ImportResult(name, summary, tuple(notes))


def _get_severity_shape(arrays: list[CorruptedArray]) -> tuple[int, int, int, int]:
    """Return the shape of one severity as RGB, which all arrays must share."""
    first_name = arrays[0].display_name
    first_shape = map_untrusted_array(arrays[0].path, first_name).shape
    for _, path, name in arrays:
        images = map_untrusted_array(path, name)
        is_image_shape = images.ndim >= 3 and images.shape[3:] in ((), (1,), (3,))
        if images.dtype != np.uint8 or not is_image_shape or not images.size:
            raise InvalidInputError(
                f"{name} must be uint8 (N, H, W, 3) or (N, H, W), not {images.dtype} {images.shape}"
            )
        if len(images) % len(SEVERITIES):
            raise InvalidInputError(
                f"{name} has {len(images):,} rows, not divisible by 5 severities"
            )
        if images.shape != first_shape:
            raise InvalidInputError(
                f"{name} has the shape {images.shape}, but {first_name} has {first_shape}"
            )
    if max(first_shape[1:3]) > MAX_STORED_IMAGE_SIZE:
        raise TooLargeError(
            f"{first_name} exceeds the limit of {MAX_STORED_IMAGE_SIZE} pixels per side"
        )
    return first_shape[0] // len(SEVERITIES), first_shape[1], first_shape[2], 3


def _read_labels(file: Path, image_count: int) -> NDArray[Any] | None:
    """Return one severity's labels, as integers or class names."""
    if not file.is_file():
        return None
    labels = flatten_labels(map_untrusted_array(file, str(file)), str(file))
    if len(labels) not in (image_count, len(SEVERITIES) * image_count):
        raise InvalidInputError(
            f"{file} has {len(labels):,} labels for {image_count:,} images per severity"
        )
    if (labels.reshape(-1, image_count) != labels[:image_count]).any():
        raise InvalidInputError(f"{file} must have the same labels for every severity")
    return labels[:image_count]


def _resolve_dataset(
    request: ImportRequest,
    labels_file: Path,
    directory_name: str,
    shape: tuple[int, ...],
    published: bool,
) -> str | None:
    """Return the dataset that `--name`, checksums or the directory's name specify."""
    if request.name:
        return request.name if find_dataset(request.name) else resolve_dataset_name(request, "")
    if shape == (10_000, 32, 32, 3):
        if published or (
            labels_file.is_file()
            and compute_file_digest(labels_file, "md5") == CIFAR10_C_MD5["labels"]
        ):
            return "cifar10"
        if match := re.match(r"cifar[-_]?(100?)[-_]?c\b", directory_name.lower()):
            return f"cifar{match[1]}"
    stem = re.sub(r"[-_]c$", "", directory_name.lower())
    # MedMNIST names its clean files by size, such as pathmnist_224.npz.
    for name in (f"{stem}_{shape[1]}", stem):
        definition = find_dataset(name)
        is_known = (definition and definition.generator) or request.store.get_manifest(name)
        if is_known and shape[0] == get_dataset_info(name, request.store.settings).test_size:
            return name
    return None


def _find_dataset_by_labels(
    request: ImportRequest, directory_name: str, shape: tuple[int, ...], labels: NDArray[Any]
) -> str | None:
    """Return the installed dataset whose test split has this shape and these labels."""
    names = [
        name
        for name in request.store.list_dataset_names()
        if (manifest := request.store.get_manifest(name))
        and (manifest.splits["test"].size, manifest.height, manifest.width) == shape[:3]
        and _match_labels(request, manifest, labels)
    ]
    if len(names) > 1:
        raise InvalidInputError(
            f"The labels in {directory_name} match {' and '.join(names)}. Select one with --name."
        )
    return names[0] if names else None


def _align_rows(
    request: ImportRequest, name: str, shape: tuple[int, ...], labels: NDArray[Any] | None
) -> tuple[Labels, Labels | None]:
    """Return the order of rows that matches the test split of `name`, and their labels."""
    store, rows = request.store, np.arange(shape[0])
    info = get_dataset_info(name, store.settings)
    if shape[:3] != (info.test_size, info.height, info.width):
        raise InvalidInputError(
            f"These files have {shape[0]:,} images of {shape[1]} x {shape[2]} a severity, and "
            f"{name} has {info.test_size:,} of {info.height} x {info.width}. Choose another --name."
        )
    definition = find_dataset(name)
    manifest = (
        ensure_generated_dataset(store, definition)
        if definition and definition.generator
        else store.get_manifest(name)
    )
    if labels is None:
        if info.preparation.shuffle_seed is not None:
            raise InvalidInputError(
                f"{name} was shuffled, so labels.npy is required to align these rows"
            )
        return rows, None
    if manifest is None:
        return rows, encode_labels([labels])[1][0]
    if match := _match_labels(request, manifest, labels):
        return match
    raise InvalidInputError(
        f"The labels array differs from the test labels of {name}. Choose another --name."
    )


def _match_labels(
    request: ImportRequest, manifest: Manifest, labels: NDArray[Any]
) -> tuple[Labels, Labels] | None:
    test_labels = map_array(request.store.artifacts.get_local_path(manifest.splits["test"].labels))
    order = _find_row_order(labels, manifest, test_labels, request.class_order)
    return None if order is None else (order, np.array(test_labels))


def _read_rgb(file: Path, rows: Labels) -> Iterator[Images]:
    for start, stop in iterate_blocks(0, len(rows), map_array(file).shape[1:]):
        images = read_rows(file, rows[start:stop])
        yield np.broadcast_to(images.reshape(*images.shape[:3], -1), (*images.shape[:3], 3))


def _find_row_order(
    labels: NDArray[Any], manifest: Manifest, test_labels: Labels, class_order: ClassOrder | None
) -> Labels | None:
    """Return the order of rows in which `labels` equal the installed `test_labels`, if any."""
    rows = np.arange(len(labels))
    candidates = list(_translate_labels(labels, manifest, test_labels, class_order))
    if any(np.array_equal(candidate, test_labels) for candidate in candidates):
        return rows
    if manifest.preparation.shuffle_seed is None:
        return None
    permutation = create_permutation(len(labels), SHUFFLE_SEED)
    text_ranks = np.argsort(np.argsort(manifest.class_names))
    matches: list[Labels] = []
    for candidate in candidates:
        if manifest.listing and (labels[1:] >= labels[:-1]).all():
            # Class directories were listed in text order before they were shuffled.
            order = np.argsort(text_ranks[candidate], kind="stable")[permutation]
        else:
            order = permutation
        if np.array_equal(candidate[order], test_labels):
            matches.append(order)
    if any(not np.array_equal(order, matches[0]) for order in matches):
        raise InvalidInputError(
            f"The labels match those of {manifest.name} both as its class numbers and as indexes "
            "in ImageFolder's text order (0, 1, 10, ...). Pass --class-order numeric or "
            "--class-order text."
        )
    return matches[0] if matches else None


def _translate_labels(
    labels: NDArray[Any], manifest: Manifest, test_labels: Labels, class_order: ClassOrder | None
) -> Iterator[Labels]:
    """Yield each valid interpretation of `labels` as labels of the installed dataset."""
    names = manifest.class_names
    mappings: list[dict[Any, int]] = []
    if labels.dtype.kind == "U":
        mappings.append({name: label for label, name in enumerate(names)})
    elif not (manifest.listing and are_numeric(names)):
        mappings.append({label: label for label in range(len(names))})
    else:
        if class_order != "text":
            mappings.append({int(name): label for label, name in enumerate(names)})
        if class_order != "numeric":
            # Numeric order leaves labels without images, which ImageFolder does not count.
            used = np.unique(test_labels).tolist()
            mappings.append(dict(enumerate(sorted(used, key=lambda label: names[label]))))
        mappings += [] if class_order else [{label: label for label in range(len(names))}]
    values = labels.tolist()
    for mapping in mappings:
        if mapping.keys() >= set(values):
            yield np.array([mapping[value] for value in values], np.int64)
