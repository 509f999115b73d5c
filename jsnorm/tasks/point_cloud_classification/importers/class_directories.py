"""Meshes or point files in a directory for each class."""

import re
from collections import Counter
from itertools import islice
from pathlib import Path

import numpy as np

from jsnorm.core.errors import InvalidInputError
from jsnorm.data.importers.directories import is_image, iterate_files, normalize_name, read_lines
from jsnorm.data.importers.installation import ImportRequest
from jsnorm.data.importers.labels import build_class_index
from jsnorm.data.importers.splits import SPLIT_NAMES
from jsnorm.schemas.datasets import Split, UpAxis
from jsnorm.tasks.point_cloud_classification.corruptions import STANDARD_POINT_COUNT
from jsnorm.tasks.point_cloud_classification.importers.installation import (
    LabeledClouds,
    PointSource,
    resolve_up_axis,
)
from jsnorm.tasks.point_cloud_classification.importers.shape_files import (
    MESH_SUFFIXES,
    POINT_SUFFIXES,
    read_shape,
)

_DETECTION_FILE_COUNT = 1000
_SPLIT_DIRECTORY_NAMES = {*spellings for spellings in SPLIT_NAMES.values()}

type ClassByFile = dict[Path, str]


def has_shape_files(root: Path) -> bool:
    """Return whether several directories have shape files, and these far outnumber images."""
    files = list(islice(iterate_files(root), _DETECTION_FILE_COUNT))
    shapes = [f for f in files if f.suffix.lower() in MESH_SUFFIXES + POINT_SUFFIXES]
    is_spread = len({f.parent for f in shapes} - {root}) > 1 or len(files) == _DETECTION_FILE_COUNT
    return is_spread and len(shapes) > 2 * sum(map(is_image, files))


def read_class_directories(request: ImportRequest, root: Path, root_name: str) -> PointSource:
    files = list(iterate_files(root))
    layout_axis: UpAxis | None
    if listed_splits := _read_split_lists(files, request.name):
        splits, layout_axis = listed_splits, "y"
    else:
        splits = _group_files(root, files)
        first = next(iter(next(iter(splits.values()))))
        is_modelnet = first.suffix == ".off" and any(
            re.fullmatch("modelnet[14]0", name.lower())
            for name in (root_name, *first.relative_to(root).parts)
        )
        layout_axis = "z" if is_modelnet else None
    up_axis = resolve_up_axis(request, layout_axis)
    class_index = build_class_index(
        {*classes.values() for classes in splits.values()}, request.class_order
    )
    label_by_name = {name: label for label, name in enumerate(class_index.class_names)}
    if unknown := {*splits.get("test", {}).values()} - {*next(iter(splits.values())).values()}:
        raise InvalidInputError(f"The test class {min(unknown)!r} has no training shapes")
    point_count, labeled = request.point_count or STANDARD_POINT_COUNT, {}
    for split, classes in splits.items():
        clouds = np.empty((len(classes), point_count, 3), np.float32)
        for index, file in enumerate(classes):
            request.progress_callback(index / len(classes), f"Reading shapes, {split}")
            clouds[index] = read_shape(file, point_count, keeps_first_points=bool(listed_splits))
        labels = np.array([label_by_name[name] for name in classes.values()], np.int64)
        labeled[split] = LabeledClouds(clouds, labels)
    notes = [*class_index.notes, "Centered each cloud and scaled it to the unit ball."]
    if skipped := [f for f in files if not any(f in classes for classes in splits.values())]:
        example = normalize_name(str(skipped[0].relative_to(root)))
        notes.append(f"Skipped {len(skipped):,} other files, such as {example}.")
    return PointSource(class_index.class_names, labeled, up_axis, notes)


def _read_split_lists(files: list[Path], name: str | None) -> dict[Split, ClassByFile]:
    """Read the lists of `modelnet40_normal_resampled`, which also has ModelNet10's."""
    edition = "modelnet10" if name == "modelnet10" else "modelnet40"
    file_by_name = {file.name: file for file in files}
    splits: dict[Split, ClassByFile] = {}
    for split in SPLIT_NAMES:
        if (list_file := file_by_name.get(f"{edition}_{split}.txt")) is None:
            continue
        for shape_id in read_lines(list_file):
            if (file := file_by_name.get(f"{shape_id}.txt")) is None:
                raise InvalidInputError(f"{list_file} lists {shape_id}, whose file is missing")
            splits.setdefault(split, {})[file] = shape_id.rpartition("_")[0]
    return splits


def _group_files(root: Path, files: list[Path]) -> dict[Split, ClassByFile]:
    """Accept CLASS/FILE, CLASS/SPLIT/FILE and SPLIT/CLASS/FILE, below any common directory."""
    meshes = [file for file in files if file.suffix.lower() in MESH_SUFFIXES]
    point_files = [file for file in files if file.suffix.lower() in POINT_SUFFIXES]
    # Text files may be notes among meshes, or lie beside the class directories.
    shapes = meshes + point_files
    if len(meshes) > len(point_files):
        shapes = [file for file in shapes if file.suffix.lower() not in (".txt", ".csv")]
    depth = Counter(len(file.parts) for file in shapes).most_common(1)[0][0]
    groups: dict[str, ClassByFile] = {}
    layouts = set()
    for file in shapes:
        if len(file.parts) < depth and file.suffix.lower() in (".txt", ".csv"):
            continue
        parts = file.relative_to(root).parts[:-1]
        split_names = [part.lower() for part in parts if part.lower() in _SPLIT_DIRECTORY_NAMES]
        names = [part for part in parts if part.lower() not in _SPLIT_DIRECTORY_NAMES]
        layouts.add((len(split_names), *names[:-1]))
        if not names or len(split_names) > 1 or len(layouts) > 1:
            raise InvalidInputError(
                f"The class or split of {file} is ambiguous. Arrange all files as CLASS/FILE, "
                "CLASS/SPLIT/FILE or SPLIT/CLASS/FILE, where SPLIT is train or test."
            )
        groups.setdefault("".join(split_names) or "train", {})[file] = normalize_name(names[-1])
    return {
        split: groups[directory_name]
        for split, spellings in SPLIT_NAMES.items()
        if (directory_name := next((name for name in spellings if name in groups), None))
    }
