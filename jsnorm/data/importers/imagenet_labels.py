"""Find and read the label file of ImageNet's validation images, in each published format."""

import re
import tarfile
from collections.abc import Iterable
from io import BytesIO
from pathlib import Path

lazy from scipy.io import loadmat

from jsnorm.core.errors import InvalidInputError, TooLargeError
from jsnorm.core.imagenet_classes import IMAGENET_CLASSES, WORDNET_ID
from jsnorm.data.importers.directories import decode_lines

VALIDATION_IMAGE = re.compile(r"ILSVRC2012_val_(\d{8})", re.IGNORECASE)

_GROUND_TRUTH_NAME = "ILSVRC2012_validation_ground_truth.txt"
_META_NAME = "meta.mat"
_LABEL_PATHS = (
    "LOC_val_solution.csv",
    "imagenet_2012_validation_synset_labels.txt",
    "ILSVRC2012_devkit_t12.tar.gz",
    f"ILSVRC2012_devkit_t12/data/{_GROUND_TRUTH_NAME}",
    f"data/{_GROUND_TRUTH_NAME}",
    _GROUND_TRUTH_NAME,
    "val.txt",
)
"""In order of preference."""
_MAX_FILE_BYTES = 50 * 10**6


def find_label_file(directories: Iterable[Path]) -> Path | None:
    paths = (directory / name for directory in directories for name in _LABEL_PATHS)
    return next(filter(Path.is_file, paths), None)


def read_validation_labels(file: Path) -> dict[int, str]:
    """Map the number in each image's name to its WordNet id."""
    if file.stat().st_size > _MAX_FILE_BYTES:
        raise TooLargeError(f"{file} exceeds {_MAX_FILE_BYTES // 10**6} MB, so has no labels")
    if file.name.lower().endswith((".tar", ".tar.gz", ".tgz")):
        content, meta = _read_devkit(file)
    else:
        meta_path = file.with_name(_META_NAME)
        content, meta = file.read_bytes(), meta_path.read_bytes() if meta_path.is_file() else None
    lines = decode_lines(file, content)
    rows = {
        line_number: fields
        for line_number, line in enumerate(lines, 1)
        if (fields := re.findall(r"[^\s,;\"']+", line)) and not fields[0].startswith("#")
    }
    if any(VALIDATION_IMAGE.search(" ".join(fields)) for fields in rows.values()):
        return _parse_named_rows(file, rows)
    return _parse_ordered_rows(file, rows, meta)


def _parse_named_rows(file: Path, rows: dict[int, list[str]]) -> dict[int, str]:
    """Each row has an image's name, and a WordNet id (Kaggle) or one output index (Caffe)."""
    class_by_index = {str(index): name for index, name in enumerate(IMAGENET_CLASSES)}
    class_by_number: dict[int, str] = {}
    for line_number, fields in rows.items():
        if not (match := VALIDATION_IMAGE.search(" ".join(fields))):  # A header.
            continue
        image_name, other_text = match[0], " ".join(f for f in fields if match[0] not in f)
        label = next(filter(WORDNET_ID.fullmatch, fields), other_text)
        if not WORDNET_ID.fullmatch(class_name := class_by_index.get(label, label)):
            raise InvalidInputError(
                f"{file}, line {line_number}: expected a WordNet id or an index from 0 to 999 "
                f"after {image_name}, not {label[:50]!r}"
            )
        if class_by_number.setdefault(int(match[1]), class_name) != class_name:
            raise InvalidInputError(f"{file}, line {line_number}: {image_name} has a second class")
    return class_by_number


def _parse_ordered_rows(
    file: Path, rows: dict[int, list[str]], meta: bytes | None
) -> dict[int, str]:
    """Row n has the WordNet id of image n, or the id that the development kit gives its class."""
    class_by_id = {}
    if any(fields[0].isdecimal() for fields in rows.values()):
        if meta is None:
            raise InvalidInputError(
                f"The numbers in {file} are not in the order of a model's outputs, and need the "
                f"{_META_NAME} that ships beside them. Pass --labels ILSVRC2012_devkit_t12.tar.gz "
                "or --labels LOC_val_solution.csv."
            )
        class_by_id = _parse_meta(file, meta)
    class_names = []
    for line_number, fields in rows.items():
        label = " ".join(fields)
        if not WORDNET_ID.fullmatch(class_name := class_by_id.get(label, label)):
            raise InvalidInputError(
                f"{file}, line {line_number}: expected one WordNet id or one id from 1 to 1000, "
                f"not {label[:50]!r}"
            )
        class_names.append(class_name)
    return dict(enumerate(class_names, 1))


def _parse_meta(file: Path, content: bytes) -> dict[str, str]:
    try:
        synsets = loadmat(BytesIO(content), squeeze_me=True)["synsets"]
        class_by_id = {int(synset["ILSVRC2012_ID"]): str(synset["WNID"]) for synset in synsets}
    except Exception as error:  # SciPy's reader raises many types.
        raise InvalidInputError(
            f"The {_META_NAME} of {file} is damaged, or not that of ILSVRC 2012: {error!r}"
        ) from error
    # Higher ids are the ancestors of the classes.
    return {str(key): name for key, name in class_by_id.items() if key <= len(IMAGENET_CLASSES)}


def _read_devkit(file: Path) -> tuple[bytes, bytes | None]:
    contents = {}
    try:
        with tarfile.open(file) as archive:
            for member in archive:
                name = Path(member.name).name
                is_needed = name in (_GROUND_TRUTH_NAME, _META_NAME) and member.isfile()
                if is_needed and (stream := archive.extractfile(member)):
                    contents[name] = stream.read(_MAX_FILE_BYTES)
    except Exception as error:  # Each codec raises its own exception types.
        raise InvalidInputError(f"{file} is truncated or damaged: {error}") from error
    if _GROUND_TRUTH_NAME not in contents:
        raise InvalidInputError(f"{file} has no {_GROUND_TRUTH_NAME}")
    return contents[_GROUND_TRUTH_NAME], contents.get(_META_NAME)
