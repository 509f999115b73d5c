"""The dataset `toy-scenes`: a disk and a box in front of a horizon."""

import numpy as np

from jsnorm.core.registries.datasets import get_dataset
from jsnorm.data.arrays import Images
from jsnorm.data.generation import GeneratedSplits
from jsnorm.tasks.semantic_segmentation import IGNORE_LABEL

_CLASS_COLORS = np.array([[120, 160, 210], [90, 130, 80], [200, 150, 80], [170, 90, 110]])


def generate_splits() -> GeneratedSplits:
    definition = get_dataset("toy-scenes")
    height, width, _ = definition.sample_shape
    # NumPy promises never to change RandomState's stream.
    rng = np.random.RandomState(0)
    return {
        "train": _generate_scenes(rng, definition.train_size, height, width),
        "test": _generate_scenes(rng, definition.test_size, height, width),
    }


def _generate_scenes(
    rng: np.random.RandomState, count: int, height: int, width: int
) -> tuple[Images, Images]:
    rows, columns = np.indices((height, width))
    masks = (rows > rng.uniform(0.3, 0.7, (count, 1, 1)) * height).astype(np.uint8)
    for label, compute_distance in (2, np.hypot), (3, np.maximum):
        row, column, radius = rng.uniform(0.15, (0.85, 0.85, 0.3), (count, 1, 1, 3)).transpose(
            3, 0, 1, 2
        )
        distances = compute_distance(abs(rows - row * height), abs(columns - column * width))
        masks[distances < radius * height] = label
    colors = _CLASS_COLORS + rng.normal(0, 20, (count, *_CLASS_COLORS.shape))
    images = colors[np.arange(count)[:, None, None], masks]
    images += rng.normal(0, 8, images.shape)
    masks[:, -1] = IGNORE_LABEL  # Real datasets have unlabeled pixels too.
    return images.clip(0, 255).astype(np.uint8), masks
