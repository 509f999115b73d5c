import numpy as np

import jsnorm
from jsnorm.data import validation
from jsnorm.data.validation import ValidationSuite, split_indices
from jsnorm.schemas.tuning import ValidationSplit


def test_split_indices_is_disjoint_and_stratified():
    labels = np.repeat([0, 1, 2], [500, 95, 5])
    training, validation = split_indices(labels, ValidationSplit())
    assert sorted([*training, *validation]) == list(range(600))
    assert np.bincount(labels[validation]).tolist() == [100, 19, 1]
    assert np.count_nonzero(np.diff(labels[validation])) > 10
    assert len(split_indices(labels, ValidationSplit(max_count=30))[1]) == 30


def test_validation_suite_serves_only_held_out_training_samples():
    source = jsnorm.Suite("digits")
    suite = ValidationSuite(source, "train", (100, 200), ValidationSplit())
    indices = split_indices(source.labels("train", 100, 200), ValidationSplit())[1] + 100
    expected = source.images("train", "clean", 0)[indices]
    np.testing.assert_array_equal(suite.labels("test"), source.labels("train")[indices])
    np.testing.assert_array_equal(suite.images("test", "clean", 0), expected)
    source.images("test", "contrast", 3, 0, 20)  # The cache must not confuse the two.
    np.testing.assert_array_equal(
        suite.images("test", "contrast", 3), jsnorm.corrupt(expected, "contrast", 3)
    )
    assert suite.get_identity("contrast") != source.get_identity("contrast")


def test_validation_suite_memory_maps_large_split(monkeypatch):
    monkeypatch.setattr(validation, "MAX_RESIDENT_BYTES", 1000)
    source = jsnorm.Suite("toy-scenes")
    suite = ValidationSuite(source, "train", (10, 110), ValidationSplit())
    indices = split_indices(source.labels("train", 10, 110), ValidationSplit())[1] + 10
    for name in "images", "map_targets":
        actual = getattr(suite, name)("test", "clean", 0)
        assert isinstance(actual, np.memmap)
        np.testing.assert_array_equal(actual, getattr(source, name)("train", "clean", 0)[indices])
