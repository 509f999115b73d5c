"""The CIFAR-10-C and ImageNet-C layouts."""

import shutil

import numpy as np
import pytest

import jsnorm
from jsnorm.core.errors import ConflictError, DataMissingError, InvalidInputError
from jsnorm.data.catalog import get_dataset_info
from tests.data.samples import (
    SYNSETS,
    create_tar,
    create_uniform_images,
    read_values_and_labels,
    save_image,
    write_cifar_c_directory,
    write_class_directories,
    write_imagenet_c,
)


@pytest.fixture
def clean_dataset(tmp_path):
    np.savez(tmp_path / "mine.npz", x=create_uniform_images([10, 20, 30, 40]), y=[0, 1, 0, 1])
    jsnorm.import_data(tmp_path / "mine.npz", test_fraction=1)


def test_import_data_splits_rows_into_five_severities(tmp_path):
    [imported] = jsnorm.import_data(write_cifar_c_directory(tmp_path / "CIFAR-10-C"))
    for severity in range(1, 6):
        assert read_values_and_labels(imported.name, "test", "fog", severity) == (
            [severity] * 4,
            [0, 1, 0, 1],
        )
    assert get_dataset_info("cifar10").published == ()


@pytest.mark.parametrize(
    ("name", "array", "message"),
    [
        ("fog", create_uniform_images([1] * 21), "21 rows, not divisible by 5"),
        ("fog", create_uniform_images([1] * 20) / 255, "must be uint8"),
        ("snow", create_uniform_images([1] * 25), "has the shape"),
        ("labels", np.zeros(7), "7 labels for 4 images"),
        ("labels", np.arange(20), "same labels"),
    ],
)
def test_import_data_rejects_malformed_arrays(tmp_path, name, array, message):
    np.save(write_cifar_c_directory(tmp_path / "c") / f"{name}.npy", array)
    with pytest.raises(InvalidInputError, match=message):
        jsnorm.import_data(tmp_path / "c")


def test_import_data_names_truncated_array(tmp_path):
    file = write_cifar_c_directory(tmp_path / "c") / "fog.npy"
    file.write_bytes(file.read_bytes()[:-1])
    with pytest.raises(InvalidInputError, match=r"fog\.npy is truncated"):
        jsnorm.import_data(tmp_path / "c")


def test_suite_prefers_precomputed_files_and_reports_origin(tmp_path, clean_dataset):
    existing_suite = jsnorm.Suite("mine")
    generated = existing_suite.get_identity("fog")
    jsnorm.import_data(write_cifar_c_directory(tmp_path / "mine-c"))
    assert get_dataset_info("mine").published == ("fog",)
    assert read_values_and_labels("mine", "test", "fog", 3)[0] == [3] * 4
    assert jsnorm.Suite("mine").get_identity("fog") != generated
    assert jsnorm.Suite("mine").get_identity("snow").origin == "generated"
    for options in ({"origin": "generated"}, {"seed": 1}, {"constants": "imagenet"}):
        assert jsnorm.Suite("mine", **options).get_identity("fog").origin == "generated"
    with pytest.raises(DataMissingError, match="no published snow"):
        jsnorm.Suite("mine", "published").ensure_corruptions(["fog", "snow"])

    # An existing suite keeps serving the images that its identity describes.
    assert existing_suite.get_identity("fog") == generated
    expected = jsnorm.corrupt(create_uniform_images([10, 20, 30, 40]), "fog", 3)
    assert np.array_equal(existing_suite.images("test", "fog", 3), expected)


def test_import_data_adds_single_files_and_replaces_only_with_replace(tmp_path, clean_dataset):
    directory = write_cifar_c_directory(tmp_path / "any", ["fog", "snow"])
    (directory / "labels.npy").unlink()
    for name in ("snow", "fog"):
        jsnorm.import_data(directory / f"{name}.npy", "mine")
    assert get_dataset_info("mine").published == ("snow", "fog")
    before = jsnorm.Suite("mine").get_identity("fog")
    with pytest.raises(ConflictError, match="--replace"):
        jsnorm.import_data(write_cifar_c_directory(directory, offset=9), "mine")
    jsnorm.import_data(directory, "mine", replace=True)
    assert jsnorm.Suite("mine").get_identity("fog") != before


def test_import_data_rejects_arrays_of_other_dataset(tmp_path, clean_dataset):
    with pytest.raises(InvalidInputError, match="differs from the test labels"):
        jsnorm.import_data(write_cifar_c_directory(tmp_path / "a", labels=[1, 0, 1, 0]), "mine")
    with pytest.raises(InvalidInputError, match="cifar10 has 10,000"):
        jsnorm.import_data(tmp_path / "a", "cifar10")


@pytest.mark.parametrize("order", [1, -1])
def test_import_data_aligns_sorted_arrays_with_clean_images(tmp_path, order):
    labels = np.arange(2).repeat(10)
    np.savez(tmp_path / "mine.npz", x_test=create_uniform_images(range(20)), y_test=labels)
    np.save(
        write_cifar_c_directory(tmp_path / "c", labels=labels) / "fog.npy",
        create_uniform_images(range(100)),
    )
    for path in [tmp_path / "mine.npz", tmp_path / "c"][::order]:
        jsnorm.import_data(path, "mine")
    clean, stored_labels = read_values_and_labels("mine")
    assert stored_labels == [value // 10 for value in clean] != sorted(stored_labels)
    assert read_values_and_labels("mine", "test", "fog", 2)[0] == [value + 20 for value in clean]


@pytest.mark.parametrize("order", [1, -1])
def test_import_data_aligns_imagenet_c_with_clean_images(tmp_path, order):
    val = write_class_directories(tmp_path / "val", SYNSETS)
    imports = [
        lambda: jsnorm.import_data(val, "imagenet", test_fraction=1),
        lambda: jsnorm.import_data(write_imagenet_c(tmp_path / "ImageNet-C")),
    ]
    for step in imports[::order]:
        step()
    clean, labels = read_values_and_labels("imagenet")
    assert labels == [value // 100 for value in clean] != sorted(labels)
    assert read_values_and_labels("imagenet", "test", "fog", 2)[0] == [
        value + 20 for value in clean
    ]
    suite = jsnorm.Suite("imagenet")
    assert suite.generate_samples("test", "fog", 1, 3, 6)[:, 0, 0, 0].tolist() == [
        x + 10 for x in clean[3:6]
    ]
    assert suite.get_identity("fog").origin == "published"
    with pytest.raises(DataMissingError, match="lacks severity 3"):
        suite.ensure_corruptions(["fog"], severities=[1, 3])


def test_import_data_accepts_partial_imagenet_c_without_clean_images(tmp_path):
    jsnorm.import_data(create_tar(write_imagenet_c(tmp_path / "weather"), tmp_path / "weather.tar"))
    jsnorm.import_data(write_imagenet_c(tmp_path / "more", severities=[5]) / "fog")
    jsnorm.import_data(write_imagenet_c(tmp_path / "all" / "noise", "shot_noise").parent)
    suite = jsnorm.Suite("imagenet")
    assert (suite.info.published, suite.info.installed) == (("shot_noise", "fog"), False)
    suite.ensure_corruptions(["fog"], severities=[1, 2, 5])
    with pytest.raises(DataMissingError, match="jsnorm data import PATH --name imagenet"):
        suite.ensure_corruptions(["snow"])


def test_import_data_detects_robustbench_root(tmp_path):
    write_class_directories(tmp_path / "data" / "val", SYNSETS)
    write_imagenet_c(tmp_path / "data" / "ImageNet-C")
    jsnorm.import_data(tmp_path / "data")
    info = get_dataset_info("imagenet")
    assert (info.installed, info.train_size, info.test_size) == (True, 0, 10)
    assert info.published == ("fog",)


def test_import_data_rejects_inconsistent_imagenet_c(tmp_path):
    root = write_imagenet_c(tmp_path / "ImageNet-C")
    file = root / "fog" / "2" / SYNSETS[1] / "03.JPEG"
    save_image(file, create_uniform_images([0], 9)[0])
    with pytest.raises(InvalidInputError, match=r"03\.JPEG: its size differs .* 8 x 8"):
        jsnorm.import_data(root)
    file.unlink()
    with pytest.raises(InvalidInputError, match=f"has {SYNSETS[1]}/03"):
        jsnorm.import_data(root)
    shutil.rmtree(root / "fog" / "2")
    jsnorm.import_data(write_class_directories(tmp_path / "imagenet", SYNSETS))
    with pytest.raises(InvalidInputError, match="--test-fraction 1"):
        jsnorm.import_data(root)
