"""The published ModelNet-C: `clean.h5`, and `CORRUPTION_LEVEL.h5` with levels from 0 to 4."""

from pathlib import Path

import numpy as np

from jsnorm.core.errors import InvalidInputError
from jsnorm.core.registries.corruptions import (
    POINT_CLOUD_MODALITY,
    SEVERITIES,
    get_corruption,
    list_corruption_names,
)
from jsnorm.data.importers.installation import (
    ImportRequest,
    ImportResult,
    merge_precomputed_cells,
    resolve_dataset_name,
)
from jsnorm.schemas.datasets import PrecomputedCell, PrecomputedCorruption
from jsnorm.tasks.point_cloud_classification.importers.arrays import (
    create_source,
    infer_modelnet_classes,
    read_hdf5_file,
)
from jsnorm.tasks.point_cloud_classification.importers.installation import (
    convert_to_stored,
    resolve_up_axis,
    write_manifest,
)


def find_cell_files(directory: Path) -> dict[str, dict[int, Path]]:
    """Return the files by corruption and severity."""
    files: dict[str, dict[int, Path]] = {}
    for corruption in list_corruption_names(POINT_CLOUD_MODALITY):
        for severity in SEVERITIES:
            if (file := directory / f"{corruption}_{severity - 1}.h5").is_file():
                files.setdefault(corruption, {})[severity] = file
    return files


def import_modelnet_c(request: ImportRequest, directory: Path, default_name: str) -> ImportResult:
    if request.point_count or request.test_fraction:
        raise InvalidInputError("--points and --test-fraction do not apply to ModelNet-C")
    if not (clean_file := directory / "clean.h5").is_file():
        raise InvalidInputError(f"{directory} has ModelNet-C's corruptions, but lacks clean.h5")
    up_axis, files = resolve_up_axis(request, "y"), find_cell_files(directory)
    clean_clouds, labels = read_hdf5_file(clean_file)
    modelnet_classes = infer_modelnet_classes([labels])
    name = resolve_dataset_name(request, "modelnet40" if modelnet_classes else default_name)

    def store_cell(corruption: str, severity: int, file: Path) -> PrecomputedCell:
        clouds, cell_labels = read_hdf5_file(file)
        if not np.array_equal(cell_labels, labels):
            raise InvalidInputError(f"The labels of {file} differ from those of clean.h5")
        expected = get_corruption(corruption).get_output_shape(clean_clouds.shape[1:], severity)
        if clouds.shape[1:] != expected:
            raise InvalidInputError(
                f"{file} has {clouds.shape[1]:,} points in a cloud; {corruption} at severity "
                f"{severity} has {expected[0]:,}"
            )
        blocks = [convert_to_stored(clouds, up_axis)]
        key, digest = request.store.put_samples(name, clouds.shape, blocks, np.float32)
        return PrecomputedCell(key=key, digest=digest)

    with request.lock_installation(name):
        installed = request.get_retained_manifest(name)
        class_names = modelnet_classes or (installed.class_names if installed else None)
        source = create_source(
            request, {"test": (clean_clouds, labels)}, class_names, up_axis, is_benchmark=True
        )
        # Every file is validated before a manifest changes.
        records: list[PrecomputedCorruption] = []
        for corruption, severity_files in files.items():
            request.progress_callback(len(records) / len(files), f"Importing {name}")
            cells = {s: store_cell(corruption, s, file) for s, file in severity_files.items()}
            records.append(
                PrecomputedCorruption(corruption=corruption, origin="published", cells=cells)
            )
        labels_key = write_manifest(request, name, source).splits["test"].labels
        for record in [merge_precomputed_cells(request, name, record) for record in records]:
            request.store.put_precomputed(name, record.model_copy(update={"labels": labels_key}))
    cell_count = sum(map(len, files.values()))
    summary = f"{len(labels):,} test clouds, clean and in {cell_count} corrupted cells"
    return ImportResult(name, summary, (f"The up axis of the files is {up_axis}.",))
