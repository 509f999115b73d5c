"""List the images below a directory, by class directory or by annotation file."""

import json
import os
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from jsnorm.core.errors import InvalidInputError, TooLargeError
from jsnorm.data import arrays
from jsnorm.data.arrays import Labels
from jsnorm.data.images import IMAGE_SUFFIXES

_SYSTEM_FILES = ("__macosx", "@eadir", "$recycle.bin", "thumbs.db", "desktop.ini", "icon\r")


class Listing(NamedTuple):
    """Images in text order of class and then file name, whichever labels the classes get."""

    files: dict[str, list[Path]]
    """By class."""
    skipped: list[Path]
    source_paths: Sequence[Path] | None = None
    """The images in their original order, if they are not in class directories."""

    @classmethod
    def from_files(
        cls,
        files: Mapping[str, list[Path]],
        skipped: list[Path],
        source_paths: Sequence[Path] | None = None,
    ) -> Self:
        sorted_files = {
            name: sorted(files[name], key=lambda file: normalize_name(file.stem))
            for name in sorted(files)
        }
        return cls(sorted_files, skipped, source_paths)

    @property
    def paths(self) -> list[Path]:
        return [*paths for paths in self.files.values()]

    def list_names(self) -> list[str]:
        """Return each `class/stem`, which an image shares with its corrupted copies."""
        return [
            f"{name}/{normalize_name(file.stem)}"
            for name, files in self.files.items()
            for file in files
        ]

    def compute_source_positions(self) -> Labels | None:
        """Return the index in `source_paths` of each of `paths`."""
        if self.source_paths is None:
            return None
        positions = {path: index for index, path in enumerate(self.source_paths)}
        return np.array([positions[path] for path in self.paths], np.int64)

    def build_labels(self, class_names: tuple[str, ...]) -> Labels:
        label_by_name = {name: label for label, name in enumerate(class_names)}
        counts = [len(paths) for paths in self.files.values()]
        return np.repeat([label_by_name[name] for name in self.files], counts).astype(np.int64)


def list_directory(directory: Path) -> tuple[list[Path], list[Path]]:
    """Return the subdirectories and the files, except hidden and operating system files."""
    with os.scandir(directory) as scan:
        entries = [e for e in scan if e.name[0] != "." and e.name.lower() not in _SYSTEM_FILES]
    entries.sort(key=lambda entry: normalize_name(entry.name))
    subdirectories = [Path(entry.path) for entry in entries if entry.is_dir()]
    return subdirectories, [Path(entry.path) for entry in entries if not entry.is_dir()]


def list_classes(directory: Path) -> Listing:
    """List a directory that has one subdirectory for each class."""
    subdirectories, files = list_directory(directory)
    return list_class_directories([(path.name, path) for path in subdirectories], files)


def list_class_directories(directories: Sequence[tuple[str, Path]], skipped: list[Path]) -> Listing:
    """List the images at any depth below each pair of class name and directory."""
    if len(directories) > arrays.MAX_CLASSES:
        raise TooLargeError(f"{directories[0][1].parent} exceeds {arrays.MAX_CLASSES:,} classes")
    images_by_class: dict[str, list[Path]] = {}
    skipped = list(skipped)
    for name, directory in directories:
        files = list(iterate_files(directory))
        if images := list(filter(is_image, files)):
            images_by_class.setdefault(normalize_name(name), []).extend(images)
        skipped += [file for file in files if not is_image(file)] if images else [directory]
    return Listing.from_files(images_by_class, skipped)


def list_image_directories(directory: Path) -> list[Path]:
    """Return the subdirectories that contain an image at any depth."""
    return [
        path for path in list_directory(directory)[0] if any(map(is_image, iterate_files(path)))
    ]


def iterate_files(directory: Path, ancestors: frozenset[Path] | None = None) -> Iterator[Path]:
    ancestors = ancestors or frozenset([directory.parent.resolve()])
    if (resolved := directory.resolve()) in ancestors:  # A symbolic link that forms a cycle.
        return
    subdirectories, files = list_directory(directory)
    yield from files
    for subdirectory in subdirectories:
        yield from iterate_files(subdirectory, ancestors | {resolved})


def is_image(file: Path) -> bool:
    return file.suffix.lower() in IMAGE_SUFFIXES


def normalize_name(name: str) -> str:
    """Return the same spelling of a file name on every operating system."""
    return unicodedata.normalize("NFC", os.fsencode(name).decode(errors="backslashreplace"))


def list_annotated_images(directory: Path) -> Listing | None:
    """List a split by the classes in its annotations file, or return None if it has none."""
    files = list_directory(directory)[1]
    annotations = next((f for f in files if f.name.lower().endswith("_annotations.txt")), None)
    if annotations is None:
        return None
    class_by_file = _read_annotations(annotations)
    images_by_class: dict[str, list[Path]] = {}
    images = list(filter(is_image, iterate_files(directory)))
    for image in images:
        class_name = class_by_file.get(normalize_name(image.name))
        if class_name is None:
            raise InvalidInputError(
                f"{annotations} has no line for {image.name}. Each line starts with a file name "
                "and its class, separated by a tab."
            )
        images_by_class.setdefault(class_name, []).append(image)
    if missing := class_by_file.keys() - {normalize_name(image.name) for image in images}:
        raise InvalidInputError(
            f"{directory} lacks {len(missing):,} of the images in {annotations.name}, such as "
            f"{min(missing)}. Restore them, or remove their lines."
        )
    line_indices = {name: index for index, name in enumerate(class_by_file)}
    images.sort(key=lambda image: line_indices[normalize_name(image.name)])
    return Listing.from_files(images_by_class, [], images)


def decode_lines(file: Path, content: bytes) -> list[str]:
    """Accept UTF-8, and the UTF-16 that Excel's Unicode Text and PowerShell's `>` write."""
    try:
        return content.decode(json.detect_encoding(content)).splitlines()
    except UnicodeDecodeError as error:
        raise InvalidInputError(f"{file} is not UTF-8 text. Save it as UTF-8.") from error


def read_lines(file: Path) -> list[str]:
    """Return the lines that are not blank, stripped."""
    return list(filter(None, map(str.strip, decode_lines(file, file.read_bytes()))))


def _read_annotations(file: Path) -> dict[str, str]:
    lines = decode_lines(file, file.read_bytes())
    class_by_file: dict[str, str] = {}
    for line_number, line in enumerate(map(str.strip, lines), 1):
        fields = re.split(r"\t+" if "\t" in line else r"[,;\s]+", normalize_name(line))
        file_name, class_name, *_ = *(field.strip().strip('"') for field in fields), ""
        if not is_image(Path(file_name)) or file_name.startswith("#"):  # A header or a comment.
            continue
        if not class_name:
            raise InvalidInputError(f"{file}, line {line_number}: {file_name} has no class")
        if class_by_file.setdefault(Path(file_name).name, class_name) != class_name:
            raise InvalidInputError(f"{file}, line {line_number}: {file_name} has a second class")
    return class_by_file
