import numpy as np
import pytest

from jsnorm.core.registries.corruptions import get_corruption, list_corruption_names
from jsnorm.corruptions.apply import corrupt_images, warp_masks
from jsnorm.data.export import export_suite
from jsnorm.data.suite import Suite
from jsnorm.data.validation import ValidationSuite
from jsnorm.schemas.tuning import ValidationSplit


@pytest.mark.parametrize("constants", ["cifar", "imagenet"])
@pytest.mark.parametrize("severity", [1, 2, 3, 4, 5])
def test_warp_masks_follows_pixels(constants, severity):
    """Red is the row and green the column, so a warped image shows each pixel's source."""
    rows, columns = np.indices((48, 60), np.uint8)
    images = np.stack([np.dstack([4 * rows, 4 * columns, rows * 0 + i]) for i in range(3)])
    arguments = get_corruption("elastic_transform"), severity, 7, constants
    sources = corrupt_images(images, *arguments) / 4
    for channel, mask in enumerate([rows, columns]):
        actual = warp_masks(np.stack([2 * mask] * 3), images, *arguments)
        assert not (actual % 2).any()
        assert np.abs(actual / 2 - sources[..., channel]).mean() < 0.4
        assert np.abs(actual / 2 - sources[..., channel]).max() < 1.75
        assert (actual != 2 * mask).any()


def test_map_targets_moves_masks_only_for_elastic_transform():
    suite = Suite("toy-scenes")
    moved = [
        name
        for name in list_corruption_names("image")
        if not np.array_equal(suite.map_targets("test", name, 5, 2, 6), suite.labels("test", 2, 6))
    ]
    assert moved == ["elastic_transform"]
    digits = Suite("digits")
    assert np.array_equal(digits.map_targets("test", moved[0], 5), digits.labels("test"))


def test_validation_suite_pairs_images_with_their_masks():
    suite = Suite("toy-scenes")
    validation = ValidationSuite(suite, "train", (10, 40), ValidationSplit())
    for cell in ("clean", 0), ("elastic_transform", 5):
        pairs = suite.images("train", *cell, 10, 40), suite.map_targets("train", *cell, 10, 40)
        masks = {image.tobytes(): mask for image, mask in zip(*pairs, strict=True)}
        expected = [masks[image.tobytes()] for image in validation.images("test", *cell)]
        assert len(expected) == 6
        assert np.array_equal(validation.map_targets("test", *cell), expected)


def test_export_suite_writes_moved_masks(tmp_path):
    suite = Suite("toy-scenes")
    export_suite(suite, tmp_path, ["contrast", "elastic_transform"], stop=3)
    expected = [suite.map_targets("test", "elastic_transform", s, 0, 3) for s in range(1, 6)]
    actual = np.load(tmp_path / "elastic_transform_labels.npy")
    assert np.array_equal(actual, np.concatenate(expected))
    assert np.array_equal(np.load(tmp_path / "labels.npy")[-3:], suite.labels("test", 0, 3))
