import shutil

import numpy as np
import pytest

import jsnorm
from jsnorm.core.errors import InvalidInputError
from jsnorm.data.catalog import get_dataset_info, list_datasets
from tests.data.samples import create_uniform_images, read_values_and_labels

LABELS = np.array([[0], [1], [1], [0], [1], [0]], np.uint8)
VALUES = np.arange(10, 16)


def write_clean(path):
    images = create_uniform_images(VALUES)[..., 0]
    np.savez(path, train_images=images, train_labels=LABELS, test_images=images, test_labels=LABELS)
    return path


def write_corrupted(path, severity_count=5):
    """Each severity adds 20 to the clean pixel values."""
    path.parent.mkdir(exist_ok=True)
    values = [*VALUES + 20 * severity for severity in range(1, severity_count + 1)]
    labels = np.tile(LABELS, (severity_count, 1))
    np.savez_compressed(path, test_images=create_uniform_images(values)[..., 0], test_labels=labels)
    return path


def assert_five_cells(dataset):
    for severity in range(1, 6):
        expected = (list(VALUES + 20 * severity), list(LABELS[:, 0]))
        assert read_values_and_labels(dataset, "test", "pixelate", severity) == expected
    assert read_values_and_labels(dataset)[0] == list(VALUES)
    names = [info.name for info in list_datasets() if info.task == "image_classification"]
    assert names[3:] == [dataset]


@pytest.mark.parametrize(
    ("clean_name", "file", "name"),
    [
        ("octmnist", "octmnist/pixelate.npz", None),
        ("octmnist_8", "octmnist/pixelate.npz", None),
        ("octmnist", "downloads/pixelate.npz", "octmnist"),
        ("octmnist", "downloads/Pixelate (1).npz", None),
        ("octmnist", "downloads/octmnist_pixelate.npz", None),
    ],
)
def test_import_data_adds_five_cells_to_clean_dataset(tmp_path, clean_name, file, name):
    jsnorm.import_data(write_clean(tmp_path / f"{clean_name}.npz"))
    jsnorm.import_data(write_corrupted(tmp_path / file), name)
    assert_five_cells(clean_name)


def test_import_data_accepts_archive_before_clean_images(tmp_path):
    for corruption in ("pixelate", "motion_blur", "contrast_down"):
        write_corrupted(tmp_path / "octmnist" / f"{corruption}.npz")
    archive = shutil.make_archive(tmp_path / "octmnist", "zip", tmp_path / "octmnist")
    assert "contrast_down.npz" in jsnorm.import_data(archive)[-1].notes[-1]
    jsnorm.import_data(write_clean(tmp_path / "octmnist.npz"))
    assert get_dataset_info("octmnist").published == ("motion_blur", "pixelate")
    assert_five_cells("octmnist")


@pytest.mark.parametrize("name", [None, "octmnist"])
@pytest.mark.parametrize(
    ("file", "severity_count"), [("contrast_down.npz", 5), ("other.npz", 5), ("pixelate.npz", 1)]
)
def test_import_data_rejects_corrupted_npz_as_clean_dataset(tmp_path, file, severity_count, name):
    jsnorm.import_data(write_clean(tmp_path / "octmnist.npz"))
    with pytest.raises(InvalidInputError, match="five severities") as error:
        jsnorm.import_data(write_corrupted(tmp_path / file, severity_count), name)
    assert "--replace" not in str(error.value)


def test_import_data_accepts_clean_npz_named_like_corruption(tmp_path):
    jsnorm.import_data(write_clean(tmp_path / "snow.npz"))
    assert read_values_and_labels("snow")[0] == list(VALUES)


def test_import_data_accepts_clean_npz_with_cyclic_labels(tmp_path):
    np.savez(
        tmp_path / "set.npz", x_test=create_uniform_images(range(20)), y_test=np.arange(20) % 2
    )
    jsnorm.import_data(tmp_path / "set.npz")
    assert get_dataset_info("set").test_size == 20
