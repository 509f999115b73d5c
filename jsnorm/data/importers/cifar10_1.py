"""CIFAR-10.1 (Recht et al.): a test set for CIFAR-10, published as two `.npy` files."""

import re
from pathlib import Path

from jsnorm.core.errors import InvalidInputError
from jsnorm.core.registries.datasets import get_dataset
from jsnorm.data.importers.installation import (
    ImportRequest,
    ImportResult,
    install_dataset,
    resolve_dataset_name,
)
from jsnorm.data.importers.npz import ArrayPair, read_array_pairs

_FILE_NAME = re.compile(r"(cifar10\.1(?:_(v\d))?)_(?:data|labels)\.npy")
_RECOMMENDED_VERSION = "v6"


def find_cifar10_1_name(file: Path) -> str | None:
    """Return the default name of the dataset that `file` belongs to, if it is one of its files."""
    if not (match := _FILE_NAME.fullmatch(file.name)):
        return None
    return "cifar10-1" if match[2] in (None, _RECOMMENDED_VERSION) else f"cifar10-1-{match[2]}"


def import_cifar10_1(request: ImportRequest, file: Path) -> ImportResult:
    """Import the version that `file`, its images or its labels, belongs to."""
    prefix = file.name.rpartition("_")[0]
    pair = ArrayPair(*(file.with_name(f"{prefix}_{content}.npy") for content in ("data", "labels")))
    for path in pair:
        if not path.is_file():
            raise InvalidInputError(f"{path} is missing; CIFAR-10.1 is published as two files")
    name = resolve_dataset_name(request, find_cifar10_1_name(file) or prefix)
    class_names = list(get_dataset("cifar10").class_names)
    source = read_array_pairs(request, {"test": pair}, class_names, name)
    return install_dataset(request, name, source)
