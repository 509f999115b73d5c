"""The `solids` dataset: points on the surfaces of five solids, in random proportions."""

from typing import Literal

import numpy as np
from numpy.random import RandomState
from numpy.typing import NDArray

from jsnorm.tasks.point_cloud_classification.geometry import Points, normalize_points

CLASS_NAMES = ("box", "cone", "cylinder", "sphere", "torus")
POINT_COUNT = 128
SPLIT_SIZES = {"train": 400, "test": 100}


def generate_solids() -> dict[Literal["train", "test"], tuple[Points, NDArray[np.int64]]]:
    rng = RandomState(0)

    def generate_split(size: int) -> tuple[Points, NDArray[np.int64]]:
        labels = rng.permutation(np.arange(size, dtype=np.int64) % len(CLASS_NAMES))
        clouds = np.stack([_sample_surface(rng, CLASS_NAMES[label]) for label in labels])
        clouds = clouds * rng.uniform(0.7, 1.3, (size, 1, 3)) + rng.normal(0, 0.01, clouds.shape)
        return normalize_points(clouds).astype(np.float32), labels

    return {
        "train": generate_split(SPLIT_SIZES["train"]),
        "test": generate_split(SPLIT_SIZES["test"]),
    }


def _sample_surface(rng: RandomState, class_name: str) -> Points:
    if class_name == "box":
        points = rng.uniform(-1, 1, (POINT_COUNT, 3))
        projected: Points = points / np.abs(points).max(1, keepdims=True)
        return projected
    # The others are surfaces of revolution about y.
    height = rng.uniform(-1, 1, POINT_COUNT)
    radius, height = {
        "cone": ((1 - height) / 2, height),
        "cylinder": (np.ones(POINT_COUNT), height),
        "sphere": (np.sqrt(1 - height**2), height),
        "torus": (1 + 0.4 * np.cos(np.pi * height), 0.4 * np.sin(np.pi * height)),
    }[class_name]
    angle = rng.uniform(0, 2 * np.pi, POINT_COUNT)
    return np.stack([radius * np.cos(angle), height, radius * np.sin(angle)], 1)
