import shutil

import pytest

import jsnorm
from jsnorm.core.errors import InvalidInputError
from jsnorm.data.catalog import get_dataset_info
from tests.data.samples import create_uniform_images, read_values_and_labels, save_image

ANNOTATIONS = "val_0.JPEG\tn02\t0\t32\t44\t62\nval_1.JPEG\tn01\t5\t5\t9\t9\n"


def write_images(root, pattern, offset=0):
    """Write two images for each class: cats have the values 10 and 11, dogs 110 and 111."""
    for name, value in (("cat", 10), ("dog", 110)):
        for number in range(2):
            path = root / pattern.format(name) / f"{name}{number}.png"
            save_image(path, create_uniform_images([value + number + offset])[0])


def get_samples(dataset, split):
    return sorted(zip(*read_values_and_labels(dataset, split), strict=True))


@pytest.fixture
def tiny_imagenet(tmp_path):
    root = tmp_path / "tiny-imagenet-200"
    files = {"train/n01/images/n01_0": 10, "train/n02/images/n02_0": 110, "test/images/test_0": 200}
    files |= {"val/images/val_0": 120, "val/images/val_1": 20}
    for name, value in files.items():
        save_image(root / f"{name}.JPEG", create_uniform_images([value])[0], format="PNG")
    (root / "train/n01/n01_boxes.txt").write_text("n01_0.JPEG\t0\t0\t7\t7\n")
    (root / "wnids.txt").write_text("n02\nn01\n")
    (root / "val/val_annotations.txt").write_text(ANNOTATIONS)
    return root


@pytest.mark.parametrize(
    ("train", "test", "unused"),
    [
        ("seg_train/seg_train/{}", "seg_test/seg_test/{}", "seg_pred/seg_pred"),
        ("train/train/{}", "test/test/{}", None),
        ("training_set/training_set/{}", "test_set/{}", "single_prediction"),
        ("data/TrainImages/{}", "data/TestImages/{}", None),
        ("Training Data/{}", "Validation Data/{}", None),
        ("trainset/{}", "testset/{}", "valset/{}"),
        ("train2017/images/{}", "val2017/images/{}", "test2017/images"),
        ("train/{}", "eval/{}", "test/unknown"),
        ("train/{}/images", "valid/{}/images", None),
        ("{}/train", "{}/test", "{}/val"),
    ],
)
def test_import_data_detects_split_directories(tmp_path, train, test, unused):
    for pattern, offset in ((train, 0), (test, 10), (unused, 20)):
        if pattern:
            write_images(tmp_path / "set", pattern, offset)
    jsnorm.import_data(tmp_path / "set")
    assert get_dataset_info("set").class_names == ("cat", "dog")
    assert get_samples("set", "train") == [(10, 0), (11, 0), (110, 1), (111, 1)]
    assert get_samples("set", "test") == [(20, 0), (21, 0), (120, 1), (121, 1)]


@pytest.mark.parametrize("pattern", ["images/{}", "v2-format-val/{}", "val/{}", "test/test/{}"])
def test_import_data_skips_wrapper_directories(tmp_path, pattern):
    write_images(tmp_path / "set", pattern)
    (tmp_path / "set/meta").mkdir()
    (tmp_path / "set/meta/classes.txt").write_text("cat\ndog\n")
    jsnorm.import_data(tmp_path / "set", test_fraction=1)
    assert get_samples("set", "test") == [(10, 0), (11, 0), (110, 1), (111, 1)]


@pytest.mark.parametrize(
    ("patterns", "message"),
    [
        (["fold_a/{}", "fold_b/{}"], "could be fold_a, fold_b, or .* cat, dog"),
        (["car/{}", "train/{}"], "could be train, car, or .* cat, dog"),
        (["seg_test", "seg_train"], "named like splits"),
        (["bullet_train/{}", "car"], "could be a split, or a class like car"),
    ],
)
def test_import_data_rejects_ambiguous_directories(tmp_path, patterns, message):
    for pattern in patterns:
        write_images(tmp_path / "set", pattern)
    with pytest.raises(InvalidInputError, match=message):
        jsnorm.import_data(tmp_path / "set")
    jsnorm.import_data(tmp_path / "set", merge_subdirectories=True)
    assert get_dataset_info("set").class_names == tuple(
        pattern.split("/")[0] for pattern in patterns
    )


def test_import_data_rejects_two_test_splits(tmp_path):
    for pattern in ("train/{}", "test_a/{}", "test_b/{}"):
        write_images(tmp_path / "set", pattern)
    with pytest.raises(InvalidInputError, match=r"test_a and .*test_b could be the test split"):
        jsnorm.import_data(tmp_path / "set")


def test_import_data_accepts_classes_that_contain_split_words(tmp_path):
    for pattern in ("bullet_train", "cat", "test_tube"):
        write_images(tmp_path / "set", pattern)
    jsnorm.import_data(tmp_path / "set")
    assert get_dataset_info("set").class_names == ("bullet_train", "cat", "test_tube")


@pytest.mark.parametrize(
    "content",
    [
        ANNOTATIONS.encode(),
        f"file\tclass\n{ANNOTATIONS}\n\n".replace("\n", "\r\n").encode("utf-8-sig"),
        ANNOTATIONS.replace("\t", "  ").encode(),
        ANNOTATIONS.replace("\t", ",").encode(),
    ],
)
def test_import_data_uses_tiny_imagenet_val_as_test_split(tiny_imagenet, content):
    (tiny_imagenet / "val/val_annotations.txt").write_bytes(content)
    archive = shutil.make_archive(tiny_imagenet, "zip", tiny_imagenet.parent, tiny_imagenet.name)
    [imported] = jsnorm.import_data(archive)
    assert get_dataset_info(imported.name).class_names == ("n01", "n02")
    assert get_samples(imported.name, "train") == [(10, 0), (110, 1)]
    assert get_samples(imported.name, "test") == [(20, 0), (120, 1)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("val_0.JPEG\tn02\n", "no line for val_1.JPEG"),
        (ANNOTATIONS + "val_2.JPEG\tn01\n", "such as val_2.JPEG"),
        (ANNOTATIONS + "val_1.JPEG\tn02\n", "line 3: val_1.JPEG has a second class"),
        (ANNOTATIONS.replace("n02", "n09"), "'n09' has no training images"),
    ],
)
def test_import_data_rejects_inconsistent_annotations(tiny_imagenet, content, message):
    (tiny_imagenet / "val/val_annotations.txt").write_text(content)
    with pytest.raises(InvalidInputError, match=message):
        jsnorm.import_data(tiny_imagenet)
