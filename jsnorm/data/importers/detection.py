"""`jsnorm data import`: detect the layout of a path, and install its datasets."""

import dataclasses
import os
import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from pkgutil import resolve_name
from typing import NamedTuple, get_args

from jsnorm.core.errors import InvalidInputError, NotFoundError, create_unknown_name_error
from jsnorm.core.progress import DataProgressCallback, convert_data_callback
from jsnorm.core.registries.corruptions import (
    IMAGE_MODALITY,
    list_corruption_names,
)
from jsnorm.core.registries.tasks import list_tasks
from jsnorm.core.settings import Settings
from jsnorm.data.arrays import MAX_STORED_IMAGE_SIZE
from jsnorm.data.bit_depth import MAX_BIT_DEPTH
from jsnorm.data.frost import FROST_IMAGE_DIGESTS, contains_frost_images, install_frost
from jsnorm.data.importers import archives, cifar
from jsnorm.data.importers.cifar10_1 import find_cifar10_1_name, import_cifar10_1
from jsnorm.data.importers.cifar_c import import_cifar_c, list_corruption_files
from jsnorm.data.importers.class_directories import read_class_directories
from jsnorm.data.importers.directories import is_image, iterate_files, list_directory
from jsnorm.data.importers.imagenet import VALIDATION_ARCHIVE_NAME, import_validation_images
from jsnorm.data.importers.imagenet_c import find_cell_directories, import_imagenet_c
from jsnorm.data.importers.installation import (
    ImportRequest,
    ImportResult,
    install_dataset,
    resolve_dataset_name,
)
from jsnorm.data.importers.medmnist_c import import_corrupted_npz, list_corrupted_npz
from jsnorm.data.importers.npz import read_npz
from jsnorm.data.resizing import MIN_CROP_RATIO, CropMode, CropOptions, Interpolation
from jsnorm.data.store import DataStore
from jsnorm.schemas.datasets import ClassOrder, UpAxis

MAX_POINT_COUNT = 16_384
_SEARCH_DEPTH = 2
_KNOWN_ARCHIVE = re.compile(r"cifar-(100?)-(python|binary|c)\.tar(\.gz)?", re.IGNORECASE)


class _DetectedSource(NamedTuple):
    key: str
    """Sources with equal keys have the same data, such as an archive and its extracted copy."""
    rank: int
    """The import order: clean images before corruptions, and directories before archives."""
    install: Callable[[ImportRequest], list[ImportResult] | ImportResult]
    accepts_options: bool = False
    """Whether the options that resize and split images apply."""


def import_data(
    path: Path | str,
    name: str | None = None,
    *,
    size: int | None = None,
    crop_ratio: float | None = None,
    crop_mode: CropMode = "center",
    interpolation: Interpolation | None = None,
    labels: Path | str | None = None,
    test_fraction: float | None = None,
    replace: bool = False,
    class_order: ClassOrder | None = None,
    bit_depth: int | None = None,
    merge_subdirectories: bool = False,
    up_axis: UpAxis | None = None,
    points: int | None = None,
    settings: Settings | None = None,
    progress: DataProgressCallback | None = None,
) -> list[ImportResult]:
    """Copy the datasets and corruptions in `path` into the store. `path` is not modified.

    Args:
        path: A directory, an archive, an `.npz` or HDF5 file, or a `<corruption>.npy` file.
        name: The dataset's name; by default derived from `path`.
        size: Resize and crop to this square.
        crop_ratio: The crop's side, as a fraction of the short side: timm's `crop_pct`. By
            default 0.875 at 224 pixels, as for ImageNet-C, and otherwise 1.
        crop_mode: `squash` resizes to a square before cropping, without keeping the aspect ratio.
        interpolation: `bilinear` (the default), `bicubic`, `lanczos` or `nearest`.
        labels: The label file of ImageNet's validation images; by default found beside them.
        test_fraction: The fraction to hold out if the data has no test split.
        replace: Replace other data that is installed under `name`.
        class_order: `text` labels integer class names as torchvision's `ImageFolder` does. By
            default, class `7` is label 7.
        bit_depth: The bits in use in data wider than 8 bits; by default inferred from the maximum.
        merge_subdirectories: Take directories as classes even if they resemble splits.
        up_axis: The axis that is up in point clouds; required unless the layout is a published one.
        points: The number of points to keep of each cloud; by default 1,024, or all if fewer.
        settings: Locates the store; by default read from the environment.
        progress: Called with a description of the phase and the fraction that is finished.

    Returns:
        The name, summary and notes of each imported item.

    Raises:
        NotFoundError: `path` does not exist.
        InvalidInputError: An option is invalid, or the data is unreadable or ambiguous.
        ConflictError: Other data is installed under the same name, and `replace` is false.
        TooLargeError: The data exceeds a size limit or the free disk space.
    """
    path = Path(path).expanduser()
    label_file = None if labels is None else Path(labels).expanduser()
    for source in filter(None, (path, label_file)):
        if not source.exists():
            raise NotFoundError(f"{source} does not exist")
    if crop_ratio is not None and not MIN_CROP_RATIO <= crop_ratio <= 1:
        raise InvalidInputError(
            f"--crop-ratio must be from {MIN_CROP_RATIO} to 1, not {crop_ratio}"
        )
    if crop_mode not in get_args(CropMode):
        raise create_unknown_name_error("crop_mode", str(crop_mode), get_args(CropMode))
    if interpolation is not None and interpolation not in get_args(Interpolation):
        raise create_unknown_name_error(
            "interpolation", str(interpolation), get_args(Interpolation)
        )
    if size is not None and not 1 <= size <= MAX_STORED_IMAGE_SIZE:
        raise InvalidInputError(f"--size must be from 1 to {MAX_STORED_IMAGE_SIZE}, not {size}")
    if test_fraction is not None and not 0 < test_fraction <= 1:
        raise InvalidInputError(
            f"--test-fraction must be above 0 and at most 1, not {test_fraction}"
        )
    if class_order is not None and class_order not in get_args(ClassOrder):
        raise create_unknown_name_error("class_order", str(class_order), get_args(ClassOrder))
    if bit_depth is not None and bit_depth not in range(1, MAX_BIT_DEPTH + 1):
        raise InvalidInputError(
            f"--bit-depth must be an integer from 1 to {MAX_BIT_DEPTH}, not {bit_depth}"
        )
    if up_axis is not None and up_axis not in get_args(UpAxis):
        raise create_unknown_name_error("up_axis", str(up_axis), get_args(UpAxis))
    if points is not None and points not in range(2, MAX_POINT_COUNT + 1):
        raise InvalidInputError(f"--points must be from 2 to {MAX_POINT_COUNT}, not {points}")
    request = ImportRequest(
        DataStore(settings),
        convert_data_callback(progress),
        name=name,
        image_size=size,
        test_fraction=test_fraction,
        replace=replace,
        class_order=class_order,
        bit_depth=bit_depth,
        merge_subdirectories=merge_subdirectories,
        up_axis=up_axis,
        point_count=points,
        crop=CropOptions(crop_ratio, interpolation, crop_mode),
        label_file=label_file,
    )
    return import_path(request, path)


def import_path(request: ImportRequest, path: Path) -> list[ImportResult]:
    """Detect the layout of the file or directory `path`, and install its datasets."""
    try:
        if path.is_dir():
            return _import_directory(request, path.resolve(), path.resolve().name)
        return _import_file(request, path.absolute())
    except OSError as error:
        raise InvalidInputError(f"{path} could not be imported: {error}") from error


def _import_file(
    request: ImportRequest, file: Path, directory_name: str | None = None
) -> list[ImportResult]:
    lowercase_name = file.name.lower()
    if file.suffix == ".npy" and file.stem in list_corruption_names(IMAGE_MODALITY):
        request.reject_crop_options()
        return [import_cifar_c(request, [file], file.parent.name)]
    if find_cifar10_1_name(file):
        return [import_cifar10_1(request, file)]
    if lowercase_name in FROST_IMAGE_DIGESTS:
        return [_import_frost(request, file.parent)]
    suffix = next(
        (
            extension
            for extension in (*archives.ARCHIVE_SUFFIXES, ".npz")
            if lowercase_name.endswith(extension)
        ),
        None,
    )
    if suffix is None:
        if results := _run_task_importers(request, file, file.stem):
            return results
        raise InvalidInputError(
            f"{file} is not a directory, a tar or zip archive, an .npz or .h5 file or a "
            "<corruption>.npy file"
        )
    stem = file.name[: -len(suffix)]
    with request.store.create_temporary_directory() as directory:
        archives.extract_archive(file, directory, request.progress_callback)
        try:
            if suffix == ".npz":
                if results := _run_task_importers(request, directory, stem):
                    return results
                directory_name = directory_name or file.parent.name
                if imported := import_corrupted_npz(request, file, directory, directory_name):
                    return [imported]
                name = resolve_dataset_name(request, stem)
                return [install_dataset(request, name, read_npz(request, directory, name))]
            request = dataclasses.replace(request, archive_directory=file.parent)
            return _import_directory(request, directory, stem)
        except InvalidInputError as error:
            # Report paths within the archive, since the temporary directory is deleted.
            raise InvalidInputError(str(error).replace(str(directory), str(file))) from error


def _import_directory(
    request: ImportRequest, directory: Path, directory_name: str
) -> list[ImportResult]:
    sources: dict[str, _DetectedSource] = {}
    for source in sorted(
        _detect_sources(directory, directory_name, _SEARCH_DEPTH), key=lambda source: source.rank
    ):
        sources.setdefault(source.key, source)
    if not sources:
        archive = directory / VALIDATION_ARCHIVE_NAME
        if archive.is_file() and not _has_images(directory):
            return _import_file(request, archive)
        results = _run_task_importers(request, directory, directory_name)
        return results or [_import_images(request, directory, directory_name)]
    if not all(source.accepts_options for source in sources.values()):
        request.reject_crop_options()
        if request.image_size or request.test_fraction:
            raise InvalidInputError(
                "--size and --test-fraction are for class directories and .npz files only"
            )
    if "imagenet" not in sources:
        request.reject_label_file()
    dataset_keys = {key.removesuffix("-c") for key in sources}
    if request.name and len(dataset_keys) > 1:
        raise InvalidInputError(
            f"--name applies to one dataset, but {directory} has {', '.join(sources)}"
        )
    imported = []
    for source in sources.values():
        result = source.install(request)
        imported += result if isinstance(result, list) else [result]
    return imported


def _has_images(directory: Path) -> bool:
    return any(map(is_image, iterate_files(directory)))


def _run_task_importers(
    request: ImportRequest, path: Path, default_name: str
) -> list[ImportResult] | None:
    """Return the result of the first task's importer that recognizes `path`."""
    for importer in filter(None, (task.importer for task in list_tasks())):
        results: list[ImportResult] | None = resolve_name(importer)(request, path, default_name)
        if results:
            return results
    return None


def _detect_sources(directory: Path, directory_name: str, depth: int) -> Iterator[_DetectedSource]:
    """Find published layouts down to `depth`, as in torchvision's or RobustBench's root."""
    if not os.access(directory, os.R_OK | os.X_OK):  # Such as lost+found.
        return
    for edition in cifar.EDITIONS:
        if edition.exists_in_directory(directory):
            yield _DetectedSource(
                edition.dataset,
                0,
                partial(cifar.import_cifar, edition=edition, directory=directory),
            )
    if contains_frost_images(directory):
        yield _DetectedSource("frost", 0, partial(_import_frost, directory=directory))
    key = re.sub(r"^cifar-", "cifar", directory_name.lower())
    key = key if key in ("cifar10-c", "cifar100-c", "imagenet-c") else str(directory)
    if arrays := list_corruption_files(directory):
        yield _DetectedSource(
            key, 2, partial(import_cifar_c, files=arrays, directory_name=directory_name)
        )
    if cells := find_cell_directories(directory):
        yield _DetectedSource(
            key, 2, partial(import_imagenet_c, cells=cells, directory_name=directory_name)
        )
        return
    if any(npz_files := list_corrupted_npz(directory)):
        yield _DetectedSource(
            key, 2, partial(_import_npz_files, files=npz_files, directory_name=directory_name)
        )
    directories, files = list_directory(directory)
    for file in files:
        if match := _KNOWN_ARCHIVE.fullmatch(file.name):
            is_corrupted = match[2].lower() == "c"
            key = f"cifar{match[1]}{'-c' * is_corrupted}"
            yield _DetectedSource(key, 3 if is_corrupted else 1, partial(_import_file, file=file))
        elif name := find_cifar10_1_name(file):
            yield _DetectedSource(name, 0, partial(import_cifar10_1, file=file), True)
    if depth and (directory / "ImageNet-C").is_dir() and (directory / "val").is_dir():
        yield _DetectedSource(
            "imagenet", 0, partial(_import_validation_split, directory=directory / "val")
        )
    for subdirectory in directories if depth else ():
        yield from _detect_sources(subdirectory, subdirectory.name, depth - 1)


def _import_images(request: ImportRequest, directory: Path, directory_name: str) -> ImportResult:
    if result := import_validation_images(request, directory, directory_name):
        return result
    name = resolve_dataset_name(request, directory_name)
    source = read_class_directories(request, directory, directory_name, name)
    return install_dataset(request, name, source)


def _import_npz_files(
    request: ImportRequest, files: tuple[list[Path], list[Path]], directory_name: str
) -> list[ImportResult]:
    """Import the supported of `files` one at a time, since each extracts to several gigabytes."""
    supported, unsupported = files
    message = f"Not registered as corruptions: {', '.join(file.name for file in unsupported)}."
    if not supported:
        raise InvalidInputError(message)
    *imported, last = [*_import_file(request, file, directory_name) for file in supported]
    return [*imported, last._replace(notes=(*last.notes, message)) if unsupported else last]


def _import_validation_split(request: ImportRequest, directory: Path) -> ImportResult:
    return _import_images(dataclasses.replace(request, test_fraction=1), directory, "imagenet")


def _import_frost(request: ImportRequest, directory: Path) -> ImportResult:
    install_frost(request.store, directory)
    return ImportResult("frost", f"{len(FROST_IMAGE_DIGESTS)} images")
