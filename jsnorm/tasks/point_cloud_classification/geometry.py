"""The coordinate conventions of stored point clouds."""

from typing import Any, Final

import numpy as np
from numpy.typing import NDArray

type Points = NDArray[np.floating[Any]]
"""Coordinates on the last axis, and points on the one before."""

STORED_UP_AXIS: Final = "y"


def get_axis_order(up_axis: str) -> list[int]:
    """Return the columns that exchange `up_axis` with y, which converts in both directions.

    This is a reflection. It is how ModelNet's HDF5 files relate to its meshes, and a rotation
    would leave the shapes facing in another direction.
    """
    return {"x": [1, 0, 2], "y": [0, 1, 2], "z": [0, 2, 1]}[up_axis]


def normalize_points(points: Points) -> Points:
    """Center each cloud on its mean, and scale its largest norm to 1."""
    centered = points - points.mean(-2, keepdims=True)
    radius = np.linalg.norm(centered, axis=-1, keepdims=True).max(-2, keepdims=True)
    normalized: Points = centered / np.where(radius > 0, radius, 1)
    return normalized
