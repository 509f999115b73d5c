"""The ImageNet-C layout: `<corruption>/<severity>/<class>/<image>`, optionally below a group.

Decoded, ImageNet-C would fill 560 GB. A cell's files are therefore concatenated unchanged, and
only the requested images are decoded.
"""

import hashlib
import re
from functools import partial
from io import BytesIO
from pathlib import Path

import numpy as np
from PIL import Image

from jsnorm.core.artifacts import Artifacts
from jsnorm.core.errors import InvalidInputError, TooLargeError
from jsnorm.core.registries.corruptions import (
    IMAGE_MODALITY,
    SEVERITIES,
    get_corruption_groups,
    list_corruption_names,
)
from jsnorm.corruptions.base import map_threads
from jsnorm.data import arrays
from jsnorm.data.arrays import Images, iterate_blocks, map_array
from jsnorm.data.bit_depth import MAX_BIT_DEPTH, describe_bit_depth, infer_bit_depth
from jsnorm.data.images import read_files, read_image, read_image_info
from jsnorm.data.importers.directories import Listing, list_classes, list_directory
from jsnorm.data.importers.installation import (
    ImportRequest,
    ImportResult,
    compute_listing_digest,
    create_corrupted_only_dataset,
    merge_precomputed_cells,
    resolve_dataset_name,
)
from jsnorm.data.importers.labels import SHUFFLE_SEED, build_class_index, create_permutation
from jsnorm.data.resizing import ImageSize
from jsnorm.schemas.datasets import Manifest, PrecomputedCell, PrecomputedCorruption

CellDirectories = dict[str, dict[int, Path]]


def find_cell_directories(root: Path) -> CellDirectories:
    parents = [root, *(root / group for group in get_corruption_groups(IMAGE_MODALITY))]
    directories = [
        root,
        *(parent / name for parent in parents for name in list_corruption_names(IMAGE_MODALITY)),
    ]
    cells: CellDirectories = {}
    for directory in directories:
        for severity in (
            SEVERITIES
            if directory.name in list_corruption_names(IMAGE_MODALITY) and directory.is_dir()
            else ()
        ):
            cell = directory / str(severity)
            if cell.is_dir() and list_directory(cell)[0]:
                cells.setdefault(directory.name, {})[severity] = cell
    return cells


def import_imagenet_c(
    request: ImportRequest, cells: CellDirectories, directory_name: str
) -> ImportResult:
    store = request.store
    first_directory = next(iter(next(iter(cells.values())).values()))
    first_listing = list_classes(first_directory)
    if not first_listing.files:
        raise InvalidInputError(f"{first_directory} contains no images")
    image_names = first_listing.list_names()
    listing = compute_listing_digest(image_names)
    [(size, max_value)] = read_files(read_image_info, first_listing.paths[:1])
    if max(size) > arrays.MAX_STORED_IMAGE_SIZE:
        raise TooLargeError(
            f"{first_directory} exceeds the limit of {arrays.MAX_STORED_IMAGE_SIZE} pixels per side"
        )
    name = resolve_dataset_name(
        request, _infer_dataset_name(request, first_listing, listing, directory_name)
    )
    order = create_permutation(len(image_names), SHUFFLE_SEED)

    with request.lock_installation(name):
        manifest = store.get_manifest(name)
        if manifest and (manifest.listing, manifest.height, manifest.width) != (listing, *size):
            raise InvalidInputError(
                f"The images in {first_directory} differ in names or size from the test images of "
                f"{name}. Import the clean ones with --test-fraction 1 --size {size[0]}, or choose "
                "another --name."
            )
        class_index = (
            build_class_index(first_listing.files, request.class_order)
            if manifest is None
            else None
        )
        bit_depth = None if max_value is None else _choose_bit_depth(request, cells, manifest)
        records = []
        for corruption, directories in cells.items():
            packed = {}
            for severity, directory in directories.items():
                paths = _list_matching_images(directory, image_names, first_directory).paths
                phase = f"Importing {corruption} {severity}"
                ordered_paths = [paths[row] for row in order]
                packed[severity] = _pack_cell(request, name, ordered_paths, size, bit_depth, phase)
            record = PrecomputedCorruption(corruption=corruption, origin="published", cells=packed)
            records.append(merge_precomputed_cells(request, name, record))
        if class_index:
            labels = first_listing.build_labels(class_index.class_names)[order]
            create_corrupted_only_dataset(
                request, name, class_index.class_names, size, labels, SHUFFLE_SEED, listing
            )
        for record in records:
            store.put_precomputed(name, record)
    corruption_count = len(list_corruption_names(IMAGE_MODALITY))
    summary = f"{len(cells)} of {corruption_count} corruptions, {len(order):,} images per severity"
    notes = class_index.notes if class_index else ()
    return ImportResult(
        name, summary, (*notes, describe_bit_depth(bit_depth)) if bit_depth else notes
    )


def decode_packed_cell(
    artifacts: Artifacts, cell: PrecomputedCell, start: int, stop: int
) -> Images:
    """Read a range of a packed cell. Only those bytes are transferred from a remote store."""
    assert cell.offsets is not None
    offsets = map_array(artifacts.get_local_path(cell.offsets))[start : stop + 1]
    pack = BytesIO(artifacts.read(cell.key, int(offsets[0]), int(offsets[-1])))
    files = [BytesIO(pack.read(length)) for length in np.diff(offsets).tolist()]
    return np.stack(map_threads(read_image, files))


def _infer_dataset_name(
    request: ImportRequest, first_listing: Listing, listing: str, directory_name: str
) -> str:
    if re.search(r"[-_]c$", directory_name.lower()):
        return directory_name[:-2]
    # The name of a partial archive, such as noise.tar, does not identify the dataset.
    for name in request.store.list_dataset_names():
        if (manifest := request.store.get_manifest(name)) and manifest.listing == listing:
            return name
    return (
        "imagenet"
        if all(re.fullmatch(r"n\d{8}", name) for name in first_listing.files)
        else directory_name
    )


def _list_matching_images(
    directory: Path, expected_names: list[str], first_directory: Path
) -> Listing:
    listing = list_classes(directory)
    if (names := listing.list_names()) != expected_names:
        mismatch = min(set(names) ^ set(expected_names), default="an image")
        raise InvalidInputError(f"Only one of {directory} and {first_directory} has {mismatch}")
    return listing


def _choose_bit_depth(
    request: ImportRequest, cells: CellDirectories, manifest: Manifest | None
) -> int:
    """Return one bit depth for all cells, which is at least that of the clean images."""
    if request.bit_depth:
        return request.bit_depth
    maxima = [
        info.max_value
        for directories in cells.values()
        for directory in directories.values()
        for info in read_files(read_image_info, list_classes(directory).paths)
        if info.max_value is not None
    ]
    return max(infer_bit_depth(maxima), (manifest and manifest.preparation.bit_depth) or 0)


def _pack_cell(
    request: ImportRequest,
    name: str,
    paths: list[Path],
    size: ImageSize,
    bit_depth: int | None,
    phase: str,
) -> PrecomputedCell:
    store, digest, offsets = request.store, hashlib.sha256(), [0]
    with store.create_temporary_directory() as directory:
        with (directory / "cell.pack").open("wb") as pack:
            for start, stop in iterate_blocks(0, len(paths), (*size, 3)):
                for content in read_files(
                    partial(_read_checked_bytes, size, bit_depth), paths[start:stop]
                ):
                    digest.update(content)
                    offsets.append(offsets[-1] + pack.write(content))
                request.progress_callback(stop / len(paths), phase)
        key = store.put_file(name, digest.hexdigest(), directory / "cell.pack")
    offsets_key, _ = store.put_integers(name, np.array(offsets))
    return PrecomputedCell(key=key, digest=digest.hexdigest(), offsets=offsets_key)


def _read_checked_bytes(size: ImageSize, bit_depth: int | None, path: Path) -> bytes:
    content = path.read_bytes()
    image = read_image(BytesIO(content), bit_depth=bit_depth)
    if image.shape[:2] != size:
        raise InvalidInputError(f"its size differs from the first image's {size[0]} x {size[1]}")
    if bit_depth in (None, MAX_BIT_DEPTH):
        return content
    # Packed files are decoded with no bit depth, so store the scaled image.
    Image.fromarray(image).save(buffer := BytesIO(), "PNG")
    return buffer.getvalue()
