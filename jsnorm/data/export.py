"""`jsnorm data export`: write a suite in the CIFAR-10-C layout, which other tools read."""

import json
from collections.abc import Iterator, Sequence
from math import prod
from pathlib import Path

import numpy as np

from jsnorm.core.errors import ConflictError, InvalidInputError
from jsnorm.core.progress import ProgressCallback, ignore_progress
from jsnorm.core.registries.corruptions import SEVERITIES, get_corruption
from jsnorm.data.arrays import Samples, iterate_blocks, write_array
from jsnorm.data.store import check_disk_space
from jsnorm.data.suite import Suite
from jsnorm.schemas.records import CLEAN

_PARTIAL_FILE_NAME = ".partial.npy"
_IDENTITY_FILE_NAME = "identity.json"


def export_suite(
    suite: Suite,
    output_directory: Path,
    corruptions: Sequence[str],
    *,
    start: int = 0,
    stop: int | None = None,
    replace: bool = False,
    progress_callback: ProgressCallback = ignore_progress,
) -> list[Path]:
    """Write `<corruption>.npy`, `labels.npy` and `identity.json`, bypassing the cache.

    A corruption that moves segmentation masks also gets `<corruption>_labels.npy`.
    """
    suite.ensure_corruptions(corruptions, severities=SEVERITIES)
    for name in corruptions:
        if name != CLEAN and get_corruption(name).shape_function:
            raise InvalidInputError(
                f"{name} changes the shape of a sample, so its severities do not fit one array; "
                "leave it out of --corruptions"
            )
    targets = suite.map_targets("test", CLEAN, 0, start, stop)
    stop = start + len(targets)
    if start == stop:
        raise InvalidInputError(f"The range of images [{start}, {stop}) is empty")
    if 0 < suite.info.classes <= 256 and targets.ndim == 1 and targets.dtype.kind == "i":
        targets = targets.astype(np.uint8)  # The dtype of the published labels.
    shape, dtype = (len(SEVERITIES) * len(targets), *suite.info.sample_shape), suite.get_dtype()
    moving = [name for name in corruptions if suite.moves_targets("test", name)]
    mask_files = {name: output_directory / f"{name}_labels.npy" for name in moving}
    files = [output_directory / f"{name}.npy" for name in corruptions]
    files += [*mask_files.values(), output_directory / "labels.npy"]
    targets_shape = (shape[0], *targets.shape[1:])
    identity = {
        "dataset": suite.info.name,
        "images": [start, stop],
        "class_names": list(suite.info.class_names),
        "corruptions": {name: suite.get_identity(name).model_dump() for name in corruptions},
    }

    def generate_blocks(index: int, corruption: str) -> Iterator[Samples]:
        for severity in SEVERITIES:
            for block_start, block_stop in iterate_blocks(start, stop, shape[1:]):
                yield suite.generate_samples("test", corruption, severity, block_start, block_stop)
                row_count = index * shape[0] + (severity - 1) * len(targets) + block_stop - start
                fraction = row_count / (len(corruptions) * shape[0])
                progress_callback(fraction, f"Exporting {suite.info.name}")

    def generate_masks(corruption: str) -> Iterator[Samples]:
        for severity in SEVERITIES:
            for block_range in iterate_blocks(start, stop, shape[1:]):
                yield suite.generate_targets("test", corruption, severity, *block_range)

    partial_path = output_directory / _PARTIAL_FILE_NAME
    try:
        output_directory.mkdir(parents=True, exist_ok=True)
        _check_output_directory(output_directory, files, replace)
        check_disk_space(output_directory, len(corruptions) * prod(shape) * dtype.itemsize)
        try:
            for index, corruption in enumerate(corruptions):
                write_array(partial_path, shape, generate_blocks(index, corruption), dtype)
                partial_path.replace(files[index])
            for corruption, file in mask_files.items():
                write_array(partial_path, targets_shape, generate_masks(corruption))
                partial_path.replace(file)
        finally:
            partial_path.unlink(missing_ok=True)
        write_array(files[-1], targets_shape, [targets] * len(SEVERITIES), targets.dtype)
        (output_directory / _IDENTITY_FILE_NAME).write_text(json.dumps(identity, indent=2) + "\n")
    except OSError as error:
        raise InvalidInputError(f"Could not export to {output_directory}: {error}") from error
    return files


def _check_output_directory(directory: Path, files: list[Path], replace: bool) -> None:
    """A directory holds one export, since its labels and identity apply to all of its arrays."""
    existing = {*directory.glob("*.npy"), *directory.glob(_IDENTITY_FILE_NAME)}
    existing.discard(directory / _PARTIAL_FILE_NAME)
    if unrelated := existing - {*files, directory / _IDENTITY_FILE_NAME}:
        raise ConflictError(
            f"{min(unrelated)} is not part of this export. Choose another directory."
        )
    if existing and not replace:
        raise ConflictError(f"{min(existing)} exists. Choose another directory, or add --replace.")
