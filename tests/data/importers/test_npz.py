import numpy as np
import pytest

import jsnorm
from jsnorm.core.errors import JsnormError
from jsnorm.data.catalog import get_dataset_info
from jsnorm.data.importers.labels import is_grouped_by_class
from tests.data.samples import (
    FailOnUnpickle,
    create_random_images,
    create_uniform_images,
    read_values_and_labels,
)

IMAGES, LABELS = create_random_images(6, 8, 10, 3), np.array([2, 0, 1, 0, 2, 1])


@pytest.fixture
def import_arrays(tmp_path):
    def import_arrays(arrays, **options):
        np.savez_compressed(tmp_path / "mine.npz", **arrays)
        jsnorm.import_data(tmp_path / "mine.npz", **options)
        return jsnorm.Suite("mine")

    return import_arrays


@pytest.mark.parametrize(
    "arrays",
    [
        {"images": IMAGES, "labels": LABELS},
        {"X": IMAGES / 255, "y": LABELS * 1.0},
        {"arr_0": np.float16(IMAGES / 255), "arr_1": np.uint8(LABELS)},
        {"x": np.float32(IMAGES), "y": np.eye(3)[LABELS]},
        {"data": IMAGES.transpose(0, 3, 1, 2).astype(">i4"), "targets": LABELS[:, None]},
        {"images": np.asfortranarray(IMAGES), "labels": np.array(["a", "b", "é"])[LABELS]},
        {"images": IMAGES, "labels": np.array([b"a", b"b", b"c"])[LABELS]},
        {"images": np.insert(IMAGES, 3, 255, axis=3), "labels": LABELS, "extra": np.array([{}])},
    ],
)
def test_import_data_reads_npz_variants_identically(import_arrays, arrays):
    suite = import_arrays(arrays, test_fraction=1)
    assert np.array_equal(suite.images("test", "clean", 0), IMAGES)
    assert np.array_equal(suite.labels("test"), LABELS)


@pytest.mark.parametrize("pattern", ["{x}_{split}", "{split}_{images}", "{x}{split}"])
def test_import_data_keeps_npz_split_and_expands_gray(import_arrays, pattern):
    arrays = {"class_names": ["ant", "bee", "cow"]}
    for split, rows in {"train": slice(4), "test": slice(3, 6)}.items():
        arrays[pattern.format(x="x", images="images", split=split)] = IMAGES[rows, ..., 0]
        arrays[pattern.format(x="y", images="labels", split=split)] = LABELS[rows]
    suite = import_arrays(arrays)
    assert np.array_equal(suite.images("train", "clean", 0), IMAGES[:4, ..., :1].repeat(3, axis=3))
    assert (suite.info.class_names, suite.info.test_size) == (("ant", "bee", "cow"), 3)


def test_import_data_shuffles_sorted_uint8_labels_without_overflow(import_arrays):
    labels = np.arange(256, dtype=np.uint8).repeat(5)
    suite = import_arrays({"images": create_uniform_images(labels), "labels": labels})
    values, stored_labels = read_values_and_labels("mine")
    assert values == stored_labels != sorted(stored_labels) == list(range(256))
    assert suite.labels("train").dtype == np.int64
    assert (suite.info.classes, get_dataset_info("mine").preparation.shuffle_seed) == (256, 0)


def test_is_grouped_by_class_detects_sorted_shards():
    shards = np.tile(np.arange(10).repeat(20), 3)
    assert is_grouped_by_class(shards)
    assert not is_grouped_by_class(np.random.default_rng(0).permutation(shards))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"labels": np.array([FailOnUnpickle()] * 6)}, "labels .* pickled"),
        ({"labels": LABELS[:5]}, "6 images, but labels has 5"),
        ({"labels": LABELS - 1}, "integers from 0"),
        ({"labels": LABELS / 2}, "integers from 0"),
        ({"labels": LABELS * np.nan}, "integers from 0"),
        ({"labels": LABELS * 10**12}, "limit of 100,000 classes"),
        ({"labels": LABELS * 0}, "two classes"),
        ({"labels": np.ones((6, 3))}, "one class"),
        ({"labels": LABELS + 1, "classes": ["a", "b", "c"]}, "count from 0"),
        ({"images": IMAGES / 127.5 - 1}, "before any normalization"),
        ({"images": IMAGES * np.nan}, "from nan"),
        ({"images": IMAGES.astype(np.int32) * 1000}, "from 0 to 65535"),
        ({"images": IMAGES / 100}, "up to 2.55, so their range is unclear"),
        ({"images": IMAGES * 16.0}, "range is unclear"),
        ({"images": IMAGES.reshape(6, -1)}, r"\(6, 240\)"),
        ({"images": IMAGES[:0]}, r"\(0, 8, 10, 3\)"),
        ({"images": None, "pictures": IMAGES}, "It has: labels, pictures"),
    ],
)
def test_import_data_rejects_invalid_npz(import_arrays, change, message):
    arrays = {"images": IMAGES, "labels": LABELS} | change
    with pytest.raises(JsnormError, match=message):
        import_arrays({name: array for name, array in arrays.items() if array is not None})
