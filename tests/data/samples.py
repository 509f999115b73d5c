"""Small datasets in which an image's pixel value identifies its source."""

import hashlib
import pickle
import tarfile
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

import jsnorm
from jsnorm.core.registries import datasets
from jsnorm.data.importers import cifar

SYNSETS = ("n01440764", "n01443537")


def create_uniform_images(values, image_size=8):
    return (
        np.asarray(values, np.uint8)
        .repeat(image_size * image_size * 3)
        .reshape(-1, image_size, image_size, 3)
    )


def create_random_images(*shape, seed=0):
    return np.random.RandomState(seed).randint(0, 256, shape, np.uint8)


def save_image(path, image, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(path, **options)


def write_class_directories(
    root, classes=("cat", "dog"), images_per_class=5, offset=0, suffix=".png"
):
    """Image i of class c has the pixel value 100 c + offset + i."""
    for label, name in enumerate(classes):
        for i in range(images_per_class):
            save_image(
                root / name / f"{i:02}{suffix}",
                create_uniform_images([100 * label + offset + i])[0],
                format="PNG",
            )
    return root


def write_cifar_c_directory(root, names=("fog",), labels=(0, 1, 0, 1), offset=0):
    """The CIFAR-10-C layout, where pixels equal their severity."""
    root.mkdir(parents=True, exist_ok=True)
    for name in names:
        np.save(
            root / f"{name}.npy",
            create_uniform_images(np.arange(1, 6).repeat(len(labels)) + offset),
        )
    np.save(root / "labels.npy", np.tile(labels, 5).astype(np.uint8))
    return root


def read_values_and_labels(name, split="test", corruption="clean", severity=0):
    """Return each image's pixel value, and the labels."""
    suite = jsnorm.Suite(name)
    images = suite.images(split, corruption, severity)
    return images[:, 0, 0, 0].astype(int).tolist(), suite.labels(split).tolist()


def create_tar(directory, archive):
    with tarfile.open(archive, "w" + archive.suffix.replace(".", ":")) as file:
        file.add(directory, directory.name)
    return archive


def write_tiny_cifar(root, directory_name, monkeypatch):
    """Write a CIFAR edition with 4 images per file, and patch the published checksums."""
    edition = next(item for item in cifar.EDITIONS if item.directory_name == directory_name)
    definition = datasets.get_dataset(edition.dataset)
    sizes = {"train_size": 4 * len(edition.train), "test_size": 4}
    patch_dataset(monkeypatch, edition.dataset, **sizes)
    (root / directory_name).mkdir(parents=True)
    labels = [len(definition.class_names) - 1, 0, 3, 1]
    for checksums in (edition.train, edition.test):
        for seed, name in enumerate(checksums, checksums is edition.train):
            planes = (
                create_random_images(4, 32, 32, 3, seed=seed).transpose(0, 3, 1, 2).reshape(4, -1)
            )
            if edition.label_bytes:
                columns = [[7] * 4, labels][-edition.label_bytes :]
                content = np.column_stack([*columns, planes]).astype(np.uint8).tobytes()
            else:
                key = "labels" if edition.dataset == "cifar10" else "fine_labels"
                content = pickle.dumps({"data": planes, key: labels, "coarse_labels": [7] * 4})
            (root / directory_name / name).write_bytes(content)
            if checksums[name]:
                digest = hashlib.new(edition.algorithm, content).hexdigest()
                monkeypatch.setitem(checksums, name, digest)
    return root / directory_name


def write_imagenet_c(root, corruption="fog", severities=(1, 2)):
    for severity in severities:
        write_class_directories(
            root / corruption / str(severity), SYNSETS, 5, 10 * severity, ".JPEG"
        )
    return root


def patch_dataset(monkeypatch, name, **changes):
    """Change fields of a registered dataset for one test."""
    definition = replace(datasets.get_dataset(name), **changes)
    monkeypatch.setitem(datasets._REGISTRY._definitions, name, definition)


class FailOnUnpickle:
    def __reduce__(self):
        return pytest.fail, ("a pickle was loaded",)
