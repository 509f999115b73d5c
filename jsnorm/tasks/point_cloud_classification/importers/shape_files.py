"""Read one mesh or point file as a cloud of a fixed size."""

from itertools import dropwhile
from pathlib import Path

import numpy as np
lazy import trimesh

from jsnorm.core.errors import InvalidInputError
from jsnorm.data.arrays import map_untrusted_array
from jsnorm.data.importers.directories import read_lines
from jsnorm.tasks.point_cloud_classification.geometry import Points, normalize_points
from jsnorm.tasks.point_cloud_classification.importers.arrays import select_points

MESH_SUFFIXES = (".off", ".ply", ".obj", ".stl", ".glb")
POINT_SUFFIXES = (".xyz", ".pts", ".txt", ".csv", ".npy")
OVERSAMPLING_FACTOR = 4


def read_shape(file: Path, point_count: int, keeps_first_points: bool = False) -> Points:
    """Return `point_count` points, centered and scaled to the unit ball."""
    suffix = file.suffix.lower()
    if suffix in MESH_SUFFIXES:
        points = _read_mesh(file, point_count)
    else:
        points = map_untrusted_array(file, str(file)) if suffix == ".npy" else _read_text(file)
    if points.ndim != 2 or points.shape[1] < 3 or points.dtype.kind not in "iuf":
        raise InvalidInputError(f"{file} must have one row of x, y and z for each point")
    if len(points) < point_count:
        raise InvalidInputError(
            f"{file} has {len(points):,} points, and {point_count:,} are required; lower --points"
        )
    points = points[:, :3].astype(np.float64)
    if not (is_finite := np.isfinite(points).all(1)).all():
        raise InvalidInputError(f"{file}: point {is_finite.argmin()} has NaN or infinity")
    points = points[:point_count] if keeps_first_points else select_points(points, point_count)
    return normalize_points(points).astype(np.float32)


def _read_mesh(file: Path, point_count: int) -> Points:
    """Sample the surface evenly, or return the vertices of a file that has no faces."""
    try:
        geometry = trimesh.load_scene(file, process=False, skip_materials=True).to_geometry()
        if isinstance(geometry, trimesh.PointCloud):
            return np.asarray(geometry.vertices)
        if not (isinstance(geometry, trimesh.Trimesh) and geometry.area > 0):
            raise ValueError("it has no surface")
        candidate_count = OVERSAMPLING_FACTOR * point_count
        candidates = trimesh.sample.sample_surface(geometry, candidate_count, seed=0)[0]
    except Exception as error:  # Each format's parser raises its own types.
        raise InvalidInputError(f"{file} is truncated or is not a mesh: {error}") from error
    return _sample_farthest_points(np.asarray(candidates), point_count)


def _sample_farthest_points(points: Points, count: int) -> Points:
    columns, distances = np.ascontiguousarray(points.T), np.full(len(points), np.inf)
    indices = [0]
    while len(indices) < count:
        distances = np.minimum(distances, np.square(columns - columns[:, indices[-1:]]).sum(0))
        indices.append(int(distances.argmax()))
    return points[indices]


def _read_text(file: Path) -> Points:
    """Read the columns that a header names x, y and z, or else the first three."""
    # Only leading comments: a later `#N/A` is a spreadsheet's error value.
    lines = list(dropwhile(lambda line: line.startswith("#"), read_lines(file)))
    lines = [line for line in lines if line.strip(",;")]
    if lines and lines[0].isdecimal():  # A .pts file starts with its point count.
        del lines[0]
    if len(lines) < 2:
        raise InvalidInputError(f"{file} has fewer than two points")
    delimiter = next((character for character in ";\t," if character in lines[0]), None)
    header = [name.strip('"/ ').lower() for name in lines[0].split(delimiter)]
    columns = [0, 1, 2]
    if {*"xyz"} <= {*header}:
        columns, lines = [header.index(axis) for axis in "xyz"], lines[1:]
    if delimiter in (";", "\t"):  # Then a comma is a decimal separator.
        lines = [line.replace(",", ".") for line in lines]
    try:
        return np.loadtxt(
            lines, delimiter=delimiter, comments=None, usecols=columns, quotechar='"', ndmin=2
        )
    except ValueError as error:
        raise InvalidInputError(
            f"{file} must have the numbers x, y and z on each line, after an optional header with "
            f"those names: {error}"
        ) from error
