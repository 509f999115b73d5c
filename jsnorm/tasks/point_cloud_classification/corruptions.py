"""ModelNet-C's corruptions (Ren, Pan and Liu, 2022), for a cloud in the unit ball.

Each maps `(points, severity, seed)` to a new array. They use `RandomState`, since NumPy never
changes its stream.
"""

from collections.abc import Callable

import numpy as np
from numpy.random import RandomState
from numpy.typing import NDArray

from jsnorm.tasks.point_cloud_classification.geometry import Points, normalize_points

STANDARD_POINT_COUNT = 1024
MAX_CLUSTER_COUNT = 7

POINT_COUNT_CHANGES: dict[str, Callable[[int], int]] = {
    "dropout_global": lambda severity: -128 * (severity + 1),
    "dropout_local": lambda severity: -100 * severity,
    "add_global": lambda severity: 10 * severity,
    "add_local": lambda severity: 100 * severity,
}
"""For `STANDARD_POINT_COUNT` points. Clouds of other sizes change in proportion."""


def count_changed_points(name: str, point_count: int, severity: int) -> int:
    """Return how many points are added or, if negative, removed. At least one point remains."""
    change = POINT_COUNT_CHANGES[name](severity)
    magnitude = -(-abs(change) * point_count // STANDARD_POINT_COUNT)
    return magnitude if change > 0 else -min(magnitude, point_count - 1)


def compute_output_shape(name: str, shape: tuple[int, ...], severity: int) -> tuple[int, ...]:
    return shape[0] + count_changed_points(name, shape[0], severity), *shape[1:]


def scale_axes(points: Points, severity: int, seed: int) -> Points:
    limit = 1.5 + 0.1 * severity
    factors = RandomState(seed).uniform(1 / limit, limit, 3)
    return normalize_points(points * factors).astype(points.dtype)


def jitter_points(points: Points, severity: int, seed: int) -> Points:
    noise = RandomState(seed).normal(0, 0.01 * severity, points.shape)
    return (points + noise).astype(points.dtype)


def rotate_points(points: Points, severity: int, seed: int) -> Points:
    angles = np.radians(RandomState(seed).uniform(-6 * severity, 6 * severity, 3))
    (cos_x, cos_y, cos_z), (sin_x, sin_y, sin_z) = np.cos(angles), np.sin(angles)
    about_x = np.array([[1, 0, 0], [0, cos_x, -sin_x], [0, sin_x, cos_x]])
    about_y = np.array([[cos_y, 0, sin_y], [0, 1, 0], [-sin_y, 0, cos_y]])
    about_z = np.array([[cos_z, -sin_z, 0], [sin_z, cos_z, 0], [0, 0, 1]])
    rotated: Points = points @ (about_z @ about_y @ about_x)
    return rotated.astype(points.dtype)


def drop_global_points(points: Points, severity: int, seed: int) -> Points:
    kept_count = len(points) + count_changed_points("dropout_global", len(points), severity)
    return points[RandomState(seed).permutation(len(points))[:kept_count]]


def drop_local_points(points: Points, severity: int, seed: int) -> Points:
    rng = RandomState(seed)
    removed_count = -count_changed_points("dropout_local", len(points), severity)
    for cluster_size in _draw_cluster_sizes(rng, removed_count, MAX_CLUSTER_COUNT):
        offsets = points.astype(np.float64) - points[rng.randint(len(points))]
        nearest = np.square(offsets).sum(1).argsort(kind="stable")[:cluster_size]
        points = np.delete(points, nearest, 0)
    return points


def add_global_points(points: Points, severity: int, seed: int) -> Points:
    rng, count = RandomState(seed), count_changed_points("add_global", len(points), severity)
    directions = rng.normal(size=(count, 3))
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    added = directions * np.cbrt(rng.uniform(size=(count, 1)))
    return np.concatenate([points, added.astype(points.dtype)])


def add_local_points(points: Points, severity: int, seed: int) -> Points:
    rng, count = RandomState(seed), count_changed_points("add_local", len(points), severity)
    sizes = _draw_cluster_sizes(rng, count, min(MAX_CLUSTER_COUNT, len(points)))
    centers = points[rng.choice(len(points), len(sizes), replace=False)].repeat(sizes, 0)
    stds = rng.uniform(0.075, 0.125, (len(sizes), 1)).repeat(sizes, 0)
    added = centers + stds * rng.normal(size=(count, 3))
    # The benchmark divides by the squared norm, which moves an outside point into the ball.
    added /= np.square(added).sum(1, keepdims=True).clip(min=1)
    return np.concatenate([points, added.astype(points.dtype)])


def _draw_cluster_sizes(
    rng: RandomState, point_count: int, max_cluster_count: int
) -> NDArray[np.intp]:
    cluster_count = rng.randint(1, max_cluster_count + 1)
    return np.bincount(rng.randint(cluster_count, size=point_count), minlength=cluster_count)
