import numpy as np
import pytest
from typer.testing import CliRunner

import jsnorm
from jsnorm.cli.data import app
from jsnorm.core.errors import ConflictError, InvalidInputError
from jsnorm.data.catalog import get_dataset_info
from tests.data.samples import create_uniform_images, read_values_and_labels, save_image

NAMES = [str(number) for number in range(12)]
TEXT_ORDER = sorted(NAMES)
RELEASED_DIGEST = "c8c58c4962115288"
"""Of `write_classes` imported with `test_fraction=1` by ff85254."""


def write_classes(root, names=NAMES, offset=0):
    """Write two images for each class. The pixel value divided by 10 is its index in `names`."""
    for index, name in enumerate(names):
        for number in range(2):
            save_image(
                root / name / f"{number}.png",
                create_uniform_images([10 * index + number + offset])[0],
            )
    return root


def get_label_by_class(dataset, corruption="clean", severity=0):
    values, labels = read_values_and_labels(dataset, "test", corruption, severity)
    return {value // 10: label for value, label in zip(values, labels, strict=True)}


def write_corrupted_arrays(directory, class_numbers, labels):
    """Write the images of `write_classes` with an offset of 5, in the CIFAR-10-C layout."""
    directory.mkdir()
    values = [10 * int(number) + image + 5 for number in class_numbers for image in range(2)]
    np.save(directory / "fog.npy", create_uniform_images(values * 5))
    np.save(directory / "labels.npy", np.tile(np.repeat(labels, 2), 5))
    return directory


@pytest.mark.parametrize(
    "names", [NAMES, [f"{n:05}" for n in range(12)], [str(n) for n in (1, 2, 10, 100)]]
)
def test_import_data_labels_numeric_directories_by_number(tmp_path, names):
    [imported] = jsnorm.import_data(write_classes(tmp_path / "set", names))
    assert get_label_by_class("set") == dict(enumerate(map(int, names)))
    assert get_dataset_info("set").classes == int(names[-1]) + 1
    assert f"is label {int(names[-1])}" in " ".join(imported.notes)


def test_import_command_with_text_order_reproduces_released_dataset(tmp_path):
    root = write_classes(tmp_path / "set")
    arguments = ["import", str(root), "--class-order", "text", "--test-fraction", "1"]
    assert CliRunner().invoke(app, arguments).exit_code == 0
    assert get_label_by_class("set") == {int(name): i for i, name in enumerate(TEXT_ORDER)}
    assert jsnorm.Suite("set").get_identity("clean").source == RELEASED_DIGEST


def test_import_data_keeps_installed_text_order_until_replaced(tmp_path):
    root = write_classes(tmp_path / "set")
    jsnorm.import_data(root, class_order="text", test_fraction=1)
    jsnorm.import_data(root, test_fraction=1)
    assert jsnorm.Suite("set").get_identity("clean").source == RELEASED_DIGEST
    jsnorm.import_data(root, test_fraction=1, replace=True)
    assert get_label_by_class("set") == {number: number for number in range(12)}


@pytest.mark.parametrize("clean_first", [True, False])
@pytest.mark.parametrize(("class_order", "expected_label"), [(None, 2), ("text", 4)])
def test_import_data_gives_corrupted_directories_the_installed_labels(
    tmp_path, clean_first, class_order, expected_label
):
    write_classes(tmp_path / "set-c" / "fog" / "1", offset=5)
    imports = [(write_classes(tmp_path / "set"), 1), (tmp_path / "set-c", None)]
    for path, test_fraction in imports if clean_first else reversed(imports):
        jsnorm.import_data(path, test_fraction=test_fraction, class_order=class_order)
        class_order = None
    assert get_label_by_class("set", "fog", 1) == get_label_by_class("set")
    assert get_label_by_class("set")[2] == expected_label


@pytest.mark.parametrize("installed_order", ["numeric", "text"])
@pytest.mark.parametrize(
    ("class_numbers", "labels", "class_order"),
    [
        (TEXT_ORDER, list(map(int, TEXT_ORDER)), None),
        (TEXT_ORDER, TEXT_ORDER, None),
        (TEXT_ORDER, range(12), "text"),
        (NAMES, range(12), "numeric"),
    ],
)
def test_import_data_aligns_corrupted_arrays_with_installed_labels(
    tmp_path, installed_order, class_numbers, labels, class_order
):
    root = write_classes(tmp_path / "set")
    jsnorm.import_data(root, test_fraction=1, class_order=installed_order)
    directory = write_corrupted_arrays(tmp_path / "set-c", class_numbers, labels)
    if class_order:
        with pytest.raises(InvalidInputError, match="--class-order numeric or --class-order text"):
            jsnorm.import_data(directory)
    jsnorm.import_data(directory, class_order=class_order)
    assert read_values_and_labels("set", "test", "fog", 3)[0] == [
        value + 5 for value in read_values_and_labels("set")[0]
    ]


def test_import_data_labels_numeric_strings_in_npz_by_number(tmp_path):
    np.savez(tmp_path / "set.npz", images=create_uniform_images(range(0, 120, 10)), labels=NAMES)
    jsnorm.import_data(tmp_path / "set.npz", test_fraction=1)
    assert get_label_by_class("set") == {number: number for number in range(12)}


def test_import_data_reports_text_order_of_partly_numeric_names(tmp_path):
    [imported] = jsnorm.import_data(write_classes(tmp_path / "set", ["c1", "c2", "c10"]))
    assert "'c10' is label 1" in imported.notes[-1]


@pytest.mark.parametrize("names", [["7", "07"], ["1", "20240101"]])
def test_import_data_rejects_numbers_that_cannot_be_labels(tmp_path, names):
    with pytest.raises(InvalidInputError, match="--class-order text"):
        jsnorm.import_data(write_classes(tmp_path / "set", names))
    jsnorm.import_data(tmp_path / "set", class_order="text")
    assert get_dataset_info("set").class_names == tuple(sorted(names))


def test_import_data_names_class_order_when_clean_images_follow_arrays(tmp_path):
    jsnorm.import_data(write_corrupted_arrays(tmp_path / "arrays", TEXT_ORDER, range(12)), "set")
    with pytest.raises(ConflictError, match="--class-order text"):
        jsnorm.import_data(write_classes(tmp_path / "set"))
    jsnorm.import_data(tmp_path / "set", class_order="text")
    assert read_values_and_labels("set", "test", "fog", 3)[0] == [
        value + 5 for value in read_values_and_labels("set")[0]
    ]
