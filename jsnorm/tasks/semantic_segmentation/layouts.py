"""Find the image and mask files of the published datasets, and of users' own."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from jsnorm.core.errors import InvalidInputError
from jsnorm.data.images import IMAGE_SUFFIXES
from jsnorm.data.importers.directories import (
    decode_lines,
    list_directory,
    normalize_name,
    read_lines,
)
from jsnorm.schemas.datasets import Split
from jsnorm.tasks.semantic_segmentation import CITYSCAPES_CLASSES, IGNORE_LABEL

CLASS_FILE_NAME = "classes.txt"

_CAMVID_CLASSES = "Sky Building Pole Road Pavement Tree SignSymbol Fence Car Pedestrian Bicyclist"
_CAMVID_VOID = 11
_VOC_CLASSES = """
    background aeroplane bicycle bird boat bottle bus car cat chair cow diningtable dog horse
    motorbike person pottedplant sheep sofa train tvmonitor
"""
_ADE20K_CLASS_COUNT = 150

_IMAGE_DIRECTORIES = "images", "img_dir"
_MASK_DIRECTORIES = "masks", "annotations", "ann_dir"
_TRAIN_NAMES = "train", "training"
_TEST_NAMES = "test", "testing", "val", "valid", "validation"
"""In order of preference."""
_MAX_REPORTED_FILES = 10


class Pair(NamedTuple):
    image: Path
    mask: Path


@dataclass(frozen=True)
class Classes:
    names: Mapping[int, str]
    """By the value in the mask files, in the order of the labels."""
    ignored_values: Iterable[int] = (IGNORE_LABEL,)


@dataclass(frozen=True)
class Layout:
    splits: dict[Split, list[Pair]]
    """Unsplit data is all under `train`."""
    classes: Classes | None
    """None if only the masks determine them."""
    notes: list[str] = field(default_factory=list)


def find_layout(directory: Path, depth: int = 2) -> Layout | None:
    """Search `directory`, then subdirectories down to `depth`, as in `VOCdevkit/VOC2012`."""
    for find in _find_camvid, _find_cityscapes, _find_voc, _find_directory_pairs:
        if layout := find(directory):
            return layout
    subdirectories, _ = list_directory(directory)
    return find_layout(subdirectories[0], depth - 1) if depth and len(subdirectories) == 1 else None


def _find_camvid(root: Path) -> Layout | None:
    if not any((root / f"{name}annot").is_dir() for name in ("train", "test")):
        return None
    names, notes = _select_splits(path.name for path in list_directory(root)[0])
    splits = {
        split: _pair_files(_index_files(root / name), root / f"{name}annot", notes)
        for split, name in names.items()
    }
    return Layout(splits, Classes(dict(enumerate(_CAMVID_CLASSES.split())), [_CAMVID_VOID]), notes)


def _find_cityscapes(root: Path) -> Layout | None:
    images, masks = root / "leftImg8bit", root / "gtFine"
    if not images.is_dir():
        return None
    # The masks of the split `test` are not public.
    names, notes = _select_splits(name for name in ("train", "val") if (images / name).is_dir())
    splits = {
        split: _pair_files(
            _index_files(images / name, "_leftImg8bit"), masks / name, notes, "_gtFine_labelIds"
        )
        for split, name in names.items()
    }
    ignored_values = set(range(max(CITYSCAPES_CLASSES))) - CITYSCAPES_CLASSES.keys()
    return Layout(splits, Classes(CITYSCAPES_CLASSES, ignored_values), notes)


def _find_voc(root: Path) -> Layout | None:
    lists = root / "ImageSets" / "Segmentation"
    if not (lists.is_dir() and (root / "JPEGImages").is_dir()):
        return None
    names, notes = _select_splits(n for n in ("train", "val") if (lists / f"{n}.txt").is_file())
    splits = {}
    for split, name in names.items():
        file = lists / f"{name}.txt"
        stems = read_lines(file)
        images = {stem: root / "JPEGImages" / f"{stem}.jpg" for stem in sorted(stems)}
        splits[split] = _pair_files(images, root / "SegmentationClass", notes=[])
    classes = _read_class_file(root) or Classes(dict(enumerate(_VOC_CLASSES.split())))
    return Layout(splits, classes, notes)


def _find_directory_pairs(root: Path) -> Layout | None:
    """Recognize `images/`, `images/SPLIT/` and `SPLIT/images/`, each beside its masks."""
    if unsplit := _find_image_and_mask_directories(root):
        images, masks = unsplit
        directories = {d.name: (d, masks / d.name) for d in list_directory(images)[0]}
    else:
        directories = {
            d.name: pair
            for d in list_directory(root)[0]
            if _is_split(d.name) and (pair := _find_image_and_mask_directories(d))
        }
    names, notes = _select_splits(directories)
    if names:
        selected = {split: directories[name] for split, name in names.items()}
    elif unsplit:
        selected, notes = {"train": unsplit}, []
    else:
        return None
    splits = {
        split: _pair_files(_index_files(images), masks, notes)
        for split, (images, masks) in selected.items()
    }
    if (root / "objectInfo150.txt").is_file():  # ADE20K, where 0 is no class.
        class_names = {value: str(value) for value in range(1, _ADE20K_CLASS_COUNT + 1)}
        return Layout(splits, Classes(class_names, [0, IGNORE_LABEL]), notes)
    return Layout(splits, _read_class_file(root), notes)


def _find_image_and_mask_directories(root: Path) -> tuple[Path, Path] | None:
    directories = {directory.name.lower(): directory for directory in list_directory(root)[0]}
    images = (directories[name] for name in _IMAGE_DIRECTORIES if name in directories)
    masks = (directories[name] for name in _MASK_DIRECTORIES if name in directories)
    # A classification dataset may have `annotations` too, with text files.
    masks = (d for d in masks if any(f.suffix.lower() in IMAGE_SUFFIXES for f in d.rglob("*")))
    return next(zip(images, masks, strict=False), None)


def _is_split(name: str) -> bool:
    return name.lower() in (*_TRAIN_NAMES, *_TEST_NAMES)


def _select_splits(names: Iterable[str]) -> tuple[dict[Split, str], list[str]]:
    """Return the directory name of each split, and a note on the unused directories."""
    by_lowercase = {name.lower(): name for name in names if not name.endswith("annot")}
    candidates: dict[Split, tuple[str, ...]] = {"train": _TRAIN_NAMES, "test": _TEST_NAMES}
    selected = {
        split: matches[0]
        for split, aliases in candidates.items()
        if (matches := [by_lowercase[alias] for alias in aliases if alias in by_lowercase])
    }
    notes = []
    if selected.get("test", "test").lower() != "test":
        notes.append(f"The test split is {selected['test']}.")
    if unused := sorted(set(by_lowercase.values()) - set(selected.values())):
        notes.append(f"Not imported: {', '.join(unused)}.")
    return selected, notes


def _index_files(directory: Path, stem_suffix: str = "") -> dict[str, Path]:
    """Map the relative path of each image file, without its suffixes, to the file."""
    index: dict[str, Path] = {}
    subdirectories, files = list_directory(directory) if directory.is_dir() else ([], [])
    for file in files:
        if file.suffix.lower() in IMAGE_SUFFIXES and file.stem.endswith(stem_suffix):
            stem = normalize_name(file.stem.removesuffix(stem_suffix))
            if index.setdefault(stem, file) != file:
                raise InvalidInputError(
                    f"{index[stem]} and {file} have the same stem, so their pairing is ambiguous"
                )
    for subdirectory in subdirectories:
        prefix = normalize_name(subdirectory.name)
        index |= {f"{prefix}/{k}": v for k, v in _index_files(subdirectory, stem_suffix).items()}
    return index


def _pair_files(
    images: Mapping[str, Path], mask_directory: Path, notes: list[str], stem_suffix: str = ""
) -> list[Pair]:
    """Return the pairs in the order of their stems, and append any unpaired masks to `notes`."""
    masks = _index_files(mask_directory, stem_suffix)
    if missing := [str(path) for stem, path in images.items() if stem not in masks]:
        raise InvalidInputError(
            format_problems(f"These images have no mask in {mask_directory}:", missing)
        )
    if not images:
        raise InvalidInputError(f"There are no images for the masks in {mask_directory}")
    if unpaired := sorted(masks.keys() - images.keys()):
        notes.append(f"Skipped masks without an image: {len(unpaired):,}, such as {unpaired[0]}.")
    return [Pair(images[stem], masks[stem]) for stem in sorted(images)]


def _read_class_file(root: Path) -> Classes | None:
    path = root / CLASS_FILE_NAME
    if not path.is_file():
        return None
    text = "\n".join(decode_lines(path, path.read_bytes()))
    names = [line.strip() for line in text.rstrip().splitlines()]
    if not (2 <= len(names) <= IGNORE_LABEL and all(names)):
        raise InvalidInputError(
            f"{path} must name 2 to {IGNORE_LABEL} classes, one on each line, with no empty line"
        )
    return Classes(dict(enumerate(names)))


def format_problems(heading: str, lines: list[str]) -> str:
    omitted_count = len(lines) - _MAX_REPORTED_FILES
    ending = [f"and {omitted_count:,} more"] if omitted_count > 0 else []
    return "\n  ".join([heading, *lines[:_MAX_REPORTED_FILES], *ending])
