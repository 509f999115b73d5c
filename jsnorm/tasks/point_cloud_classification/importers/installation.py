"""Install the labeled point clouds that a reader has returned."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from jsnorm.core.errors import ConflictError, InvalidInputError
from jsnorm.data.arrays import Labels
from jsnorm.data.importers.installation import ImportRequest, ImportResult
from jsnorm.data.importers.labels import (
    SHUFFLE_SEED,
    TEST_FRACTION,
    create_permutation,
    create_stratified_test_mask,
    is_grouped_by_class,
)
from jsnorm.schemas.datasets import Manifest, Preparation, Split, SplitFiles, UpAxis
from jsnorm.tasks.point_cloud_classification import TASK_NAME
from jsnorm.tasks.point_cloud_classification.geometry import Points, get_axis_order


class LabeledClouds(NamedTuple):
    clouds: Points
    labels: Labels


@dataclass(frozen=True)
class PointSource:
    class_names: tuple[str, ...]
    splits: dict[Split, LabeledClouds]
    """Unsplit data is all under `train`. All clouds have the same number of points."""
    up_axis: UpAxis
    notes: list[str] = field(default_factory=list)
    is_benchmark: bool = False
    """Whether these are a benchmark's published samples, whose order is kept."""


def resolve_up_axis(request: ImportRequest, layout_axis: UpAxis | None) -> UpAxis:
    if up_axis := request.up_axis or layout_axis:
        return up_axis
    raise InvalidInputError(
        "These point clouds do not state which axis is up, and a wrong one lowers a checkpoint's "
        "accuracy. Pass --up-axis x, y or z: it is z in ModelNet's meshes, and y in its HDF5 files."
    )


def convert_to_stored(clouds: Points, up_axis: UpAxis) -> Points:
    return np.ascontiguousarray(clouds[..., get_axis_order(up_axis)], np.float32)


def install_point_clouds(request: ImportRequest, name: str, source: PointSource) -> ImportResult:
    with request.lock_installation(name):
        manifest = write_manifest(request, name, source)
    preparation, point_count = manifest.preparation, manifest.sample_shape[0]
    counts = " and ".join(f"{files.size:,} {split}" for split, files in manifest.splits.items())
    notes = [f"The up axis of the files is {source.up_axis}.", *source.notes]
    if preparation.test_fraction:
        notes.append(f"Held out {preparation.test_fraction:.0%} of each class as the test split.")
    if preparation.shuffle_seed is not None:
        notes.append(f"Shuffled with seed {SHUFFLE_SEED}, since it was sorted by class.")
    summary = f"{counts} clouds of {point_count:,} points, in {len(source.class_names):,} classes"
    return ImportResult(name, summary, tuple(notes))


def write_manifest(request: ImportRequest, name: str, source: PointSource) -> Manifest:
    """Store `source`, under the caller's lock. An equal test split keeps its other files."""
    if len(source.class_names) < 2:
        raise InvalidInputError("The labels must have at least two classes")
    store, preparation = request.store, Preparation(up_axis=source.up_axis)
    splits: dict[Split, SplitFiles] = {}
    shuffled_splits: set[Split] = set()
    for split, (clouds, labels) in _ensure_test_split(request, source, preparation).items():
        if not source.is_benchmark and is_grouped_by_class(labels):
            order = create_permutation(len(labels), SHUFFLE_SEED)
            clouds, labels, preparation.shuffle_seed = clouds[order], labels[order], SHUFFLE_SEED
            shuffled_splits.add(split)
        clouds = convert_to_stored(clouds, source.up_axis)
        sample_shape = clouds.shape[1:]
        splits[split] = store.put_split(name, labels, sample_shape, [clouds], np.float32)
    preparation.keeps_test_order = shuffled_splits == {"train"}
    if installed := store.get_manifest(name):
        has_same_test = installed.splits["test"] == splits["test"]
        if has_same_test:
            splits = installed.splits | splits
        is_extension = installed.class_names == source.class_names and all(
            splits.get(split) == files for split, files in installed.splits.items()
        )
        if not (is_extension or request.replace):
            raise ConflictError(
                f"A dataset named {name} is installed, with other samples, labels or up axis. "
                "Choose another --name, or add --replace."
            )
        if not has_same_test:
            store.remove_precomputed(name)
    manifest = Manifest(
        name=name,
        task=TASK_NAME,
        class_names=source.class_names,
        height=None,
        width=None,
        sample_shape=sample_shape,
        splits=splits,
        preparation=preparation,
    )
    store.put_manifest(manifest)
    return manifest


def _ensure_test_split(
    request: ImportRequest, source: PointSource, preparation: Preparation
) -> dict[Split, LabeledClouds]:
    if "test" in source.splits:
        if request.test_fraction and (request.test_fraction < 1 or "train" in source.splits):
            raise InvalidInputError("This data has its own test split, so omit --test-fraction")
        return source.splits
    fraction = preparation.test_fraction = request.test_fraction or TEST_FRACTION
    clouds, labels = source.splits["train"]
    if fraction == 1:
        return {"test": source.splits["train"]}
    is_test = create_stratified_test_mask(labels, fraction)
    if not is_test.any():
        raise InvalidInputError("No class has two clouds, so none can be held out for testing")
    return {
        "train": LabeledClouds(clouds[~is_test], labels[~is_test]),
        "test": LabeledClouds(clouds[is_test], labels[is_test]),
    }
