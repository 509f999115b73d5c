import pickle
import shutil

import numpy as np
import pytest

import jsnorm
from jsnorm.core.errors import InvalidInputError
from jsnorm.data.catalog import get_dataset_info
from tests.data.samples import (
    FailOnUnpickle,
    create_random_images,
    create_tar,
    write_cifar_c_directory,
    write_tiny_cifar,
)


@pytest.mark.parametrize(
    ("name", "editions"),
    [
        ("cifar10", ["cifar-10-batches-bin", "cifar-10-batches-py"]),
        ("cifar100", ["cifar-100-binary", "cifar-100-python"]),
    ],
)
def test_import_data_reads_both_cifar_editions_identically(tmp_path, monkeypatch, name, editions):
    identities = []
    for edition in editions:
        monkeypatch.setenv("JSNORM_HOME", str(tmp_path / f"home-{edition}"))
        assert not get_dataset_info(name).installed
        jsnorm.import_data(
            create_tar(write_tiny_cifar(tmp_path, edition, monkeypatch), tmp_path / "c.tar.gz")
        )
        suite = jsnorm.Suite(name)
        assert np.array_equal(suite.images("test", "clean", 0), create_random_images(4, 32, 32, 3))
        assert np.array_equal(
            suite.images("train", "clean", 0, 0, 4), create_random_images(4, 32, 32, 3, seed=1)
        )
        assert suite.labels("test").tolist() == [suite.info.classes - 1, 0, 3, 1]
        identities.append([suite.get_identity("fog", split) for split in ("train", "test")])
    assert identities[0] == identities[1]


def test_import_data_installs_each_dataset_in_root_once(tmp_path, monkeypatch):
    root = tmp_path / "data"
    create_tar(
        write_tiny_cifar(root, "cifar-10-batches-py", monkeypatch), root / "cifar-10-python.tar.gz"
    )
    create_tar(
        write_tiny_cifar(tmp_path, "cifar-100-python", monkeypatch),
        root / "cifar-100-python.tar.gz",
    )
    write_cifar_c_directory(root / "corruption" / "Mine-C")
    (root / "MNIST" / "raw").mkdir(parents=True)
    assert [item.name for item in jsnorm.import_data(root)] == ["cifar10", "cifar100", "mine-c"]
    with pytest.raises(InvalidInputError, match="--name applies to one"):
        jsnorm.import_data(root, "all")


def test_import_data_rejects_unverified_pickle(tmp_path, monkeypatch):
    directory = write_tiny_cifar(tmp_path, "cifar-10-batches-py", monkeypatch)
    (directory / "test_batch").write_bytes(pickle.dumps(FailOnUnpickle()))
    for name in (None, "mine"):
        with pytest.raises(InvalidInputError, match=r"test_batch .* not unpickled"):
            jsnorm.import_data(directory, name)
    assert not get_dataset_info("cifar10").installed


def test_import_data_rejects_modified_copy_as_cifar10(tmp_path, monkeypatch):
    directory = write_tiny_cifar(tmp_path, "cifar-10-batches-bin", monkeypatch)
    shutil.copy(directory / "data_batch_1.bin", directory / "test_batch.bin")
    with pytest.raises(InvalidInputError, match=r"test_batch\.bin does not match"):
        jsnorm.import_data(directory)
    assert jsnorm.import_data(directory, "altered")[0].name == "altered"
    (directory / "data_batch_3.bin").unlink()
    with pytest.raises(InvalidInputError, match=r"data_batch_3\.bin is missing"):
        jsnorm.import_data(directory)


@pytest.mark.slow
def test_import_data_reads_published_cifar10(cifar10_folder):
    jsnorm.import_data(cifar10_folder)
    suite = jsnorm.Suite("cifar10")
    record = np.fromfile(cifar10_folder / "data_batch_5.bin", np.uint8)[-3073:]
    image = suite.images("train", "clean", 0, 49_999, 50_000)[0]
    assert np.array_equal(image.transpose(2, 0, 1).ravel(), record[1:])
    assert suite.labels("train")[-1] == record[0]
    assert np.bincount(suite.labels("test")).tolist() == [1000] * 10
