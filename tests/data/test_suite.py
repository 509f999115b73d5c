import subprocess
import sys
from uuid import uuid4

import numpy as np
import pytest
from sklearn.datasets import load_digits

import jsnorm
from jsnorm.core.errors import DataMissingError, InvalidInputError
from jsnorm.core.settings import Settings
from jsnorm.data.catalog import get_dataset_info
from jsnorm.schemas.records import DataIdentity
from tests.data.samples import create_random_images, write_class_directories, write_imagenet_c


def test_digits_match_definition_and_source():
    expected_info, suite = get_dataset_info("digits"), jsnorm.Suite("digits")
    images = np.concatenate([suite.images(split, "clean", 0) for split in ("train", "test")])
    labels = np.concatenate([suite.labels(split) for split in ("train", "test")])
    assert suite.info == expected_info
    assert (images.shape, images.min(), images.max()) == ((1797, 32, 32, 3), 0, 255)
    originals = load_digits()
    for digit in range(10):
        expected_mean = originals.images[originals.target == digit].mean() / 16
        assert images[labels == digit].mean() / 255 == pytest.approx(expected_mean, abs=0.005)
    assert suite.get_identity("clean").source == "c8e103419aead50e", "the split must stay fixed"


def test_list_datasets_includes_uninstalled_without_heavy_imports():
    code = (
        "import sys; from jsnorm.data.catalog import list_datasets;"
        "print([(d.name, d.classes, d.test_size, d.installed) for d in list_datasets()[:3]]);"
        "assert not {'torch', 'numba', 'cv2', 'sklearn'} & set(sys.modules)"
    )
    output = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    )
    expected = [
        ("cifar10", 10, 10000, False),
        ("cifar100", 100, 10000, False),
        ("digits", 10, 500, True),
    ]
    assert output.stdout.strip() == str(expected)


@pytest.mark.parametrize("name", ["cifar-10", "../digits", "", "a\0b", "x" * 5000])
def test_get_dataset_info_rejects_unknown_name(name):
    with pytest.raises(InvalidInputError, match="unknown dataset"):
        get_dataset_info(name)


def test_suite_images_match_corrupt_and_identity():
    suite = jsnorm.Suite("digits", seed=4)
    for split in ("train", "test"):
        cell = suite.images(split, "shot_noise", 2, 10, 30)
        assert isinstance(cell, np.memmap)
        assert not cell.flags.writeable
        clean = suite.images(split, "clean", 0, 10, 30)
        assert np.array_equal(cell, jsnorm.corrupt(clean, "shot_noise", 2, seed=4))
    assert suite.get_identity("shot_noise") == DataIdentity(
        dataset="digits",
        source=suite.get_identity("clean").source,
        origin="generated",
        constants="cifar",
        generator_version=1,
        seed=4,
    )
    assert suite.get_identity("shot_noise", "train") != suite.get_identity("shot_noise")


def test_suite_caches_seeds_and_constants_separately():
    suites = [
        jsnorm.Suite("digits", **options)
        for options in ({}, {"seed": 1}, {"constants": "imagenet"})
    ]
    assert len({suite.images("test", "shot_noise", 1, 0, 4).tobytes() for suite in suites}) == 3
    assert len({suite.get_identity("shot_noise") for suite in suites}) == 3


def test_suite_resaves_large_images_as_jpeg(tmp_path):
    images = create_random_images(2, 96, 100, 3)
    np.savez(tmp_path / "large.npz", x_test=images, y_test=[1, 0])
    jsnorm.import_data(tmp_path / "large.npz")
    suite = jsnorm.Suite("large")
    assert suite.get_identity("contrast").constants == "imagenet"
    expected = jsnorm.corrupt(images, "contrast", 1, constants="imagenet", resave=True)
    assert np.array_equal(suite.images("test", "contrast", 1), expected)
    with pytest.raises(DataMissingError, match="test images only"):
        suite.ensure_corruptions([], "train")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("test", "fog", 1, 490, 501), "size 500 of split 'test'"),
        (("test", "fog", 1, -1, 5), r"\[-1, 5\) is not a range"),
        (("test", "fog", 0, 0, 5), "nearest valid value is 1"),
        (("test", "../fog", 1, 0, 5), "unknown corruption"),
        (("val", "fog", 1, 0, 5), "unknown split"),
    ],
)
def test_suite_images_rejects_invalid_arguments(arguments, message):
    with pytest.raises(InvalidInputError, match=message):
        jsnorm.Suite("digits").images(*arguments)


def test_suite_needs_only_artifact_store_on_another_host(tmp_path):
    store = f"memory://{uuid4().hex}"
    laptop, worker = (Settings(home=tmp_path / host, artifact_url=store) for host in "ab")
    jsnorm.import_data(write_class_directories(tmp_path / "pets"), settings=laptop)
    jsnorm.import_data(write_imagenet_c(tmp_path / "ImageNet-C"), settings=laptop)
    for name in ("pets", "imagenet"):
        local_suite, remote_suite = (jsnorm.Suite(name, settings=host) for host in (laptop, worker))
        assert np.array_equal(
            local_suite.images("test", "fog", 2), remote_suite.images("test", "fog", 2)
        )
        assert local_suite.get_identity("fog") == remote_suite.get_identity("fog")
