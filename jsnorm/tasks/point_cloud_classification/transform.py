"""`jsnorm.corrupt_points`: corrupt a user's own point clouds."""

import numpy as np
from numpy.typing import ArrayLike

from jsnorm.core.errors import InvalidInputError
from jsnorm.core.registries.corruptions import (
    POINT_CLOUD_MODALITY,
    check_severity,
    resolve_corruption,
)
from jsnorm.corruptions.apply import corrupt_samples
from jsnorm.tasks.point_cloud_classification.geometry import Points


def corrupt_points(points: ArrayLike, name: str, severity: int, seed: int | None = 0) -> Points:
    """Apply one of ModelNet-C's corruptions.

    A cloud's random values depend on `seed` and its own coordinates, and not on its batch. For a
    dataset's stored clouds, the result is what a job with that `data.seed` evaluates.

    Args:
        points: One cloud (P, 3) or a batch (N, P, 3), centered and scaled to the unit ball.
        name: A point-cloud corruption, such as `jitter` or `add_local`.
        severity: An integer from 1 to 5.
        seed: The random seed. With None, each call gives another result.

    Returns:
        A new NumPy array, of the same dtype if that is floating-point and float32 otherwise.
        The `dropout_` and `add_` corruptions change P.

    Raises:
        InvalidInputError: `points`, `name` or `severity` is invalid.
    """
    definition = resolve_corruption(name, POINT_CLOUD_MODALITY)
    check_severity(severity)
    array = np.asarray(points)
    if array.ndim not in (2, 3) or array.shape[-1] != 3 or array.shape[-2] == 0:
        raise InvalidInputError(f"points must have shape (P, 3) or (N, P, 3), not {array.shape}")
    if array.dtype.kind not in "iuf" or not np.isfinite(array).all():
        raise InvalidInputError("points must be finite real numbers")
    clouds = array if array.dtype.kind == "f" else array.astype(np.float32)
    corrupted = corrupt_samples(clouds.reshape(-1, *array.shape[-2:]), definition, severity, seed)
    return corrupted.reshape(*array.shape[:-2], *corrupted.shape[1:])
