"""CIFAR-10 and CIFAR-100, in their binary and Python editions."""

import hashlib
import pickle
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jsnorm.core.errors import InvalidInputError, TooLargeError
from jsnorm.core.registries.datasets import get_dataset
from jsnorm.data.arrays import Images, Labels
from jsnorm.data.catalog import BUILT_IN_IMAGE_SIZE
from jsnorm.data.importers.installation import (
    ImportRequest,
    ImportResult,
    SourceDataset,
    SourceSplit,
    install_dataset,
    resolve_dataset_name,
)
from jsnorm.schemas.datasets import Split

_IMAGE_BYTES = 3 * BUILT_IN_IMAGE_SIZE * BUILT_IN_IMAGE_SIZE
_MAX_FILE_BYTES = 200_000_000


class CifarEdition(NamedTuple):
    dataset: str
    directory_name: str
    algorithm: str
    train: dict[str, str | None]
    """Each file's published checksum, if one is known."""
    test: dict[str, str | None]
    label_bytes: int = 0
    """The label bytes in a binary record, of which the last is the class; 0 for a pickle."""

    def exists_in_directory(self, directory: Path) -> bool:
        # Files named train and test are identified only by their directory's name.
        is_distinctive = self.dataset == "cifar10" or directory.name == self.directory_name
        present = [(directory / name).is_file() for name in (*self.train, *self.test)]
        return any(present) if is_distinctive else all(present)


EDITIONS = (
    CifarEdition(
        "cifar10",
        "cifar-10-batches-bin",
        "sha1",
        {
            "data_batch_1.bin": "aadd24acce27caa71bf4b10992e9e7b2d74c2540",
            "data_batch_2.bin": "c0ba65cce70568cd57b4e03e9ac8d2a5367c1795",
            "data_batch_3.bin": "1dd00a74ab1d17a6e7d73e185b69dbf31242f295",
            "data_batch_4.bin": "aab85764eb3584312d3c7f65fd2fd016e36a258e",
            "data_batch_5.bin": "26e2849e66a845b7f1e4614ae70f4889ae604628",
        },
        {"test_batch.bin": "67eb016db431130d61cd03c7ad570b013799c88c"},
        label_bytes=1,
    ),
    CifarEdition(
        "cifar10",
        "cifar-10-batches-py",
        "md5",
        {
            "data_batch_1": "c99cafc152244af753f735de768cd75f",
            "data_batch_2": "d4bba439e000b95fd0a9bffe97cbabec",
            "data_batch_3": "54ebc095f3ab1f0389bbae665268c751",
            "data_batch_4": "634d18415352ddfa80567beed471001a",
            "data_batch_5": "482c414d41f54cd18b22e5b47cb7c3cb",
        },
        {"test_batch": "40351d587109b95175f43aff81a1287e"},
    ),
    CifarEdition(
        "cifar100",
        "cifar-100-python",
        "md5",
        {"train": "16019d7e3df5f24257cddd939b257f8d"},
        {"test": "f0ef6b0ae62326f3e7ffdfab6717acfc"},
    ),
    CifarEdition(
        "cifar100",
        "cifar-100-binary",
        "md5",
        {"train.bin": None},
        {"test.bin": None},
        label_bytes=2,
    ),
)


def import_cifar(request: ImportRequest, edition: CifarEdition, directory: Path) -> ImportResult:
    """Install the published data, or under another name an altered copy in the binary format."""
    is_official = request.name in (None, edition.dataset)
    name = edition.dataset if is_official else resolve_dataset_name(request, "")
    definition = get_dataset(edition.dataset)
    expected: dict[Split, tuple[dict[str, str | None], int]] = {
        "train": (edition.train, definition.train_size),
        "test": (edition.test, definition.test_size),
    }
    splits = {}
    for split, (files, size) in expected.items():
        batches = [
            _read_batch(edition, directory / file, files[file], is_official) for file in files
        ]
        labels = np.concatenate([labels for labels, _ in batches])
        if labels.max() >= len(definition.class_names) or (is_official and len(labels) != size):
            raise InvalidInputError(
                f"The {split} files in {directory} are not those of {edition.dataset}"
            )
        planes = np.concatenate([planes for _, planes in batches])
        splits[split] = SourceSplit(labels, partial(_read_images, planes))
    return install_dataset(
        request,
        name,
        SourceDataset(definition.class_names, (BUILT_IN_IMAGE_SIZE, BUILT_IN_IMAGE_SIZE), splits),
    )


def _read_batch(
    edition: CifarEdition, file: Path, checksum: str | None, is_official: bool
) -> tuple[Labels, Images]:
    if not file.is_file():
        raise InvalidInputError(f"{file} is missing")
    if file.stat().st_size > _MAX_FILE_BYTES:
        raise TooLargeError(
            f"{file} exceeds the limit of {_MAX_FILE_BYTES // 10**6} MB for a batch"
        )
    content = file.read_bytes()
    is_verified = (
        hashlib.new(edition.algorithm, content, usedforsecurity=False).hexdigest() == checksum
    )
    if not edition.label_bytes:
        if not is_verified:
            raise InvalidInputError(
                f"{file} does not match its published checksum, so it was not unpickled. "
                "Download it again."
            )
        batch = pickle.loads(content, encoding="latin1")
        return np.array(batch.get("fine_labels") or batch["labels"], np.int64), batch["data"]
    if checksum and is_official and not is_verified:
        raise InvalidInputError(
            f"{file} does not match its published checksum. Download it again or, if it is "
            "modified intentionally, import it under another --name."
        )
    record_bytes = edition.label_bytes + _IMAGE_BYTES
    if not content or len(content) % record_bytes:
        raise InvalidInputError(
            f"{file} is truncated: its size is not a multiple of {record_bytes} bytes"
        )
    records = np.frombuffer(content, np.uint8).reshape(-1, record_bytes)
    return records[:, edition.label_bytes - 1].astype(np.int64), records[:, edition.label_bytes :]


def _read_images(planes: Images, rows: Labels) -> Images:
    return np.stack(
        list(planes[rows].reshape(-1, 3, BUILT_IN_IMAGE_SIZE, BUILT_IN_IMAGE_SIZE).swapaxes(0, 1)),
        axis=-1,
    )
