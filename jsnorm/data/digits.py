"""scikit-learn's handwritten digits as 32 x 32 RGB: real data that needs no download."""

import numpy as np
from PIL import Image
from sklearn.datasets import load_digits

from jsnorm.core.registries.datasets import get_dataset
from jsnorm.data.catalog import BUILT_IN_IMAGE_SIZE
from jsnorm.data.generation import GeneratedSplits
from jsnorm.data.importers.labels import SHUFFLE_SEED, create_permutation


def generate_digits() -> GeneratedSplits:
    digits, size = load_digits(), (BUILT_IN_IMAGE_SIZE, BUILT_IN_IMAGE_SIZE)
    gray_images = [
        np.asarray(Image.fromarray(image).resize(size, Image.Resampling.BILINEAR))
        for image in np.rint(digits.images * (255 / 16)).astype(np.uint8)
    ]
    images = np.stack(gray_images)[..., None].repeat(3, axis=3)
    order = create_permutation(len(images), SHUFFLE_SEED)
    train_rows, test_rows = np.split(order, [get_dataset("digits").train_size])
    return {
        "train": (images[train_rows], digits.target[train_rows]),
        "test": (images[test_rows], digits.target[test_rows]),
    }
