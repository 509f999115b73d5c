"""Point clouds in arrays: `.npz` files, and HDF5 files such as ModelNet's and ScanObjectNN's."""

import re
from collections.abc import Sequence
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
lazy import pyfive

from jsnorm.core.class_names import CLASS_NAME_LISTS
from jsnorm.core.errors import InvalidInputError, TooLargeError
from jsnorm.data.arrays import map_untrusted_array
from jsnorm.data.importers.directories import read_lines
from jsnorm.data.importers.installation import ImportRequest
from jsnorm.data.importers.npz import (
    ArrayPair,
    encode_labels,
    find_array_pairs,
    flatten_labels,
    read_class_names,
)
from jsnorm.data.importers.splits import SPLIT_NAMES
from jsnorm.schemas.datasets import Split, UpAxis
from jsnorm.tasks.point_cloud_classification.corruptions import STANDARD_POINT_COUNT
from jsnorm.tasks.point_cloud_classification.geometry import Points, normalize_points
from jsnorm.tasks.point_cloud_classification.importers.installation import (
    LabeledClouds,
    PointSource,
    resolve_up_axis,
)

MAX_ARRAY_VALUES = 10**9
_POINT_KEYS = ("points", "point_clouds", "pointclouds", "clouds", "xyz")
_GENERIC_KEYS = ("data", "x", "arr_0")
_MODELNET_FILE = re.compile(r"ply_data_(train|test)\d+")
_SCANOBJECTNN_FILE = re.compile(r"(training|test)_objectdataset(\w*)")

type RawSplit = tuple[NDArray[Any], NDArray[Any]]
"""Clouds, and their labels as integers or names."""


def find_point_arrays(directory: Path) -> dict[Split, ArrayPair]:
    """Find each split's clouds and labels in an extracted `.npz`."""
    if pairs := find_array_pairs(directory, _POINT_KEYS):
        return pairs
    pairs = find_array_pairs(directory, _GENERIC_KEYS)
    arrays = [_map_array(pair.images) for pair in pairs.values()]
    # Under these keys, anything else is an image.
    return pairs if all(a.shape[2:] == (3,) and a.dtype.kind == "f" for a in arrays) else {}


def read_npz(request: ImportRequest, directory: Path, pairs: dict[Split, ArrayPair]) -> PointSource:
    up_axis = resolve_up_axis(request, None)
    splits = {
        split: _validate_arrays(_map_array(points), _map_array(labels), f"The array {points.stem}")
        for split, (points, labels) in pairs.items()
    }
    return create_source(request, splits, read_class_names(directory), up_axis)


def _map_array(file: Path) -> NDArray[Any]:
    return map_untrusted_array(file, f"The array {file.stem}")


def read_hdf5_file(file: Path) -> RawSplit:
    try:
        with pyfive.File(str(file)) as content:
            keys = list(content)
            point_key = next((key for key in ("data", *_POINT_KEYS) if key in keys), None)
            label_key = next((key for key in ("label", "labels") if key in keys), None)
            if point_key is None or label_key is None:
                raise InvalidInputError(
                    f"{file} needs the arrays data and label. It has: {', '.join(keys) or 'none'}."
                )
            for key in point_key, label_key:
                _check_size(content[key].shape, str(file))
            clouds, labels = np.array(content[point_key][:]), np.array(content[label_key][:])
    except InvalidInputError, TooLargeError:
        raise
    except Exception as error:  # The parser raises many types for a damaged file.
        raise InvalidInputError(f"{file} is truncated or is not an HDF5 file: {error}") from error
    return _validate_arrays(clouds, labels, str(file))


def read_hdf5_files(
    request: ImportRequest, files: Sequence[Path]
) -> tuple[PointSource, str | None]:
    """Read the files of one directory. Also return the dataset's name, if it is a published one."""
    class_names: Sequence[str] | None = None
    name, notes = None, []
    if matches := [match for file in files if (match := _SCANOBJECTNN_FILE.fullmatch(file.stem))]:
        # The longest suffix is that of PB_T50_RS, the variant that papers report.
        variant = max((match[2] for match in matches), key=len)
        selected = [file for file in files if file.stem.endswith(f"_objectdataset{variant}")]
        if len(selected) < len(files):
            notes.append(
                f"Read only {' and '.join(file.name for file in selected)}. For another variant, "
                "import a directory that has only its two files."
            )
        files, name, class_names = selected, "scanobjectnn", CLASS_NAME_LISTS["scanobjectnn"]
    is_benchmark = bool(name) or all(_MODELNET_FILE.fullmatch(file.stem) for file in files)
    up_axis = resolve_up_axis(request, "y" if is_benchmark else None)
    if (names_file := files[0].with_name("shape_names.txt")).is_file():
        class_names = read_lines(names_file)
    splits: dict[Split, RawSplit] = {}
    for split, split_files in _group_by_split(files).items():
        arrays = [read_hdf5_file(file) for file in split_files]
        if len({clouds.shape[1] for clouds, _ in arrays}) > 1:
            raise InvalidInputError(f"The {split} files differ in the number of points per cloud")
        splits[split] = np.concat([a[0] for a in arrays]), np.concat([a[1] for a in arrays])
    if is_benchmark and class_names is None:
        class_names = infer_modelnet_classes([labels for _, labels in splits.values()])
    source = create_source(request, splits, class_names, up_axis, is_benchmark)
    source.notes.extend(notes)
    is_modelnet40 = is_benchmark and source.class_names == CLASS_NAME_LISTS["modelnet40"]
    return source, "modelnet40" if is_modelnet40 else name


def infer_modelnet_classes(labels: Sequence[NDArray[Any]]) -> tuple[str, ...] | None:
    """Return ModelNet40's names if `labels`, from files that are named like its own, has all 40."""
    names = CLASS_NAME_LISTS["modelnet40"]
    return names if np.array_equal(np.unique(np.concat(labels)), range(len(names))) else None


def _group_by_split(files: Sequence[Path]) -> dict[Split, list[Path]]:
    def select_files(spellings: Sequence[str]) -> list[Path]:
        return [f for f in files if {*re.findall("[a-z]+", f.stem.lower())} & {*spellings}]

    groups = {split: select_files(spellings) for split, spellings in SPLIT_NAMES.items()}
    if not any(groups.values()):
        return {"train": list(files)}
    groups["test"] = select_files(SPLIT_NAMES["test"][:2]) or groups["test"]
    for file in files:
        if sum(file in group for group in groups.values()) != 1:
            raise InvalidInputError(
                f"{file} is not named after exactly one of the splits train and test. Rename it, "
                "or move it out of the directory."
            )
    return {split: group for split, group in groups.items() if group}


def _check_size(shape: tuple[int, ...], display_name: str) -> None:
    if prod(shape) > MAX_ARRAY_VALUES:
        raise TooLargeError(f"{display_name} exceeds the limit of {MAX_ARRAY_VALUES:,} values")


def _validate_arrays(clouds: NDArray[Any], labels: NDArray[Any], display_name: str) -> RawSplit:
    """Return coordinates as (N, P, 3), without the normals or colors that may follow them."""
    _check_size(clouds.shape, display_name)
    if clouds.ndim == 3 and clouds.shape[1] in (3, 6) and clouds.shape[2] > 6:
        clouds = clouds.mT
    if clouds.shape[2:] not in ((3,), (6,)) or not clouds.size or clouds.dtype.kind not in "iuf":
        raise InvalidInputError(
            f"{display_name} must have numbers shaped (N, P, 3), (N, P, 6) or (N, 3, P), not "
            f"{clouds.dtype} {clouds.shape}"
        )
    clouds, labels = clouds[..., :3], flatten_labels(labels, f"{display_name}: the labels")
    if len(labels) != len(clouds):
        raise InvalidInputError(
            f"{display_name} has {len(clouds):,} clouds, but {len(labels):,} labels"
        )
    if not (is_finite := np.isfinite(clouds).all((1, 2))).all():
        raise InvalidInputError(f"{display_name}: cloud {is_finite.argmin()} has NaN or infinity")
    return clouds, labels


def create_source(
    request: ImportRequest,
    splits: dict[Split, RawSplit],
    class_names: Sequence[str] | None,
    up_axis: UpAxis,
    is_benchmark: bool = False,
) -> PointSource:
    available_counts = [clouds.shape[1] for clouds, _ in splits.values()]
    available_count = min(available_counts)
    point_count = request.point_count or min(available_count, STANDARD_POINT_COUNT)
    if point_count > available_count:
        raise InvalidInputError(f"--points is {point_count}, but the clouds have {available_count}")
    class_index, labels = encode_labels(
        [split_labels for _, split_labels in splits.values()],
        list(class_names) if class_names else None,
        request.class_order,
    )
    notes = list(class_index.notes)
    if point_count < max(available_counts):
        selection = "the first" if is_benchmark else "a random"
        notes.append(f"Kept {selection} {point_count:,} points of each cloud; --points sets this.")
    arrays = [
        clouds[:, :point_count] if is_benchmark else select_points(clouds, point_count)
        for clouds, _ in splits.values()
    ]
    if not (is_benchmark or all(map(_is_normalized, arrays))):
        arrays = [normalize_points(clouds.astype(np.float64)) for clouds in arrays]
        notes.append("Centered each cloud and scaled it to the unit ball.")
    labeled = dict(zip(splits, map(LabeledClouds, arrays, labels, strict=True), strict=True))
    return PointSource(class_index.class_names, labeled, up_axis, notes, is_benchmark)


def select_points(points: Points, count: int) -> Points:
    """Select a seeded random subset, in order. The first rows of a scan may cover only a part."""
    rows = np.random.RandomState(0).permutation(points.shape[-2])[:count]
    return points[..., np.sort(rows), :]


def _is_normalized(clouds: Points) -> bool:
    radii = np.linalg.norm(clouds.astype(np.float32), axis=2).max(1)
    return bool(((radii > 0.9) & (radii < 1.01)).all())
