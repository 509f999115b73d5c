"""Classify a dataset's directories as splits, classes or wrappers."""

import re
from pathlib import Path

from jsnorm.core.errors import InvalidInputError
from jsnorm.data.importers.directories import (
    Listing,
    is_image,
    list_annotated_images,
    list_class_directories,
    list_classes,
    list_directory,
    list_image_directories,
)
from jsnorm.schemas.datasets import Split

SPLIT_NAMES: dict[Split, tuple[str, ...]] = {
    "train": ("train", "training", "trainval"),
    "test": (
        "test",
        "testing",
        "val",
        "valid",
        "validation",
        "eval",
        "evaluation",
        "dev",
        "holdout",
    ),
}
"""In order of preference."""
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_WORD_SUFFIX = re.compile(r"(data|dataset|set|split|images|imgs)$")
_MAX_WRAPPER_DEPTH = 8


def list_splits(root: Path, merge_subdirectories: bool) -> tuple[dict[Split, Listing], list[Path]]:
    """Return each split's images, and the paths outside them. Unsplit data is all `train`."""
    root, directories = _skip_wrappers(root)
    listings, used = _list_split_directories(directories, merge_subdirectories)
    if not listings and not merge_subdirectories:
        listings, used = _list_splits_within_classes(directories), directories
    if not listings:
        if len(directories) == 1:  # A single split that has no classes, or that wraps splits.
            return list_splits(directories[0], merge_subdirectories)
        _check_are_classes(directories, merge_subdirectories)
        return {"train": list_classes(root)}, []
    subdirectories, files = list_directory(root)
    return listings, [path for path in subdirectories if path not in used] + files


def _skip_wrappers(directory: Path) -> tuple[Path, list[Path]]:
    """Descend while one subdirectory has all images, unless its name is exactly a split's.

    Returns the directory reached and its subdirectories with images.
    """
    subdirectories = list_image_directories(directory)
    for _ in range(_MAX_WRAPPER_DEPTH):
        if len(subdirectories) != 1 or _is_split_name(subdirectories[0].name):
            break
        directory = subdirectories[0]
        subdirectories = list_image_directories(directory)
    return directory, subdirectories


def _find_class_directories(directory: Path, known_classes: set[str]) -> list[Path]:
    """Return a split's class directories, below wrappers such as `seg_train/seg_train`."""
    subdirectories = list_image_directories(directory)
    for _ in range(_MAX_WRAPPER_DEPTH):
        if len(subdirectories) != 1 or subdirectories[0].name in known_classes:
            break
        subdirectories = list_image_directories(subdirectories[0])
    return subdirectories


def _list_split_directories(
    directories: list[Path], merge_subdirectories: bool
) -> tuple[dict[Split, Listing], list[Path]]:
    """Return the listings of `SPLIT/CLASS`, and the directories of those splits."""
    listings: dict[Split, Listing] = {}
    used: list[Path] = []
    known_classes: set[str] = set()
    for split in SPLIT_NAMES:
        for candidates in _group_by_preference(directories, split):
            labeled = {
                path: listing
                for path in candidates
                if (listing := _list_split(path, known_classes, merge_subdirectories))
            }
            if len(labeled) > 1:
                first, second, *_ = labeled
                raise InvalidInputError(
                    f"Both {first} and {second} could be the {split} split. Rename the one to use "
                    f"to {split!r}, or merge them."
                )
            if labeled:
                [(path, listings[split])] = labeled.items()
                used.append(path)
                known_classes = set(listings[split].files)
                break
    if _are_splits(listings, used, directories, merge_subdirectories):
        return listings, used
    return {}, []


def _are_splits(
    listings: dict[Split, Listing],
    used: list[Path],
    directories: list[Path],
    merge_subdirectories: bool,
) -> bool:
    """Distinguish splits from classes with subdirectories, such as `bullet_train`."""
    others = [
        path for path in directories if path not in used and not _is_unlabeled_name(path.name)
    ]
    if not used or not others:
        return bool(used)
    has_exact_name = any(_is_split_name(path.name) for path in used)
    if len(used) == 2 and (
        has_exact_name or listings["train"].files.keys() & listings["test"].files
    ):
        return True
    if merge_subdirectories:
        return False
    if not has_exact_name:
        raise InvalidInputError(
            f"{used[0]} could be a split, or a class like {others[0].name}. For a split, import "
            "that directory. For a class, pass --merge-subdirectories."
        )
    _check_are_classes([*used, *others], merge_subdirectories)
    return True


def _list_split(
    directory: Path, known_classes: set[str], merge_subdirectories: bool
) -> Listing | None:
    """Return None for a directory that has no labels, or is itself a class."""
    classes = _find_class_directories(directory, known_classes)
    if not classes:
        return list_annotated_images(directory)
    if not known_classes:
        if any(path.name.lower() in SPLIT_NAMES["test"] for path in classes) and all(
            _is_split_name(path.name) for path in classes
        ):
            return None
        _check_are_classes(classes, merge_subdirectories)
    return list_classes(classes[0].parent)


def _list_splits_within_classes(directories: list[Path]) -> dict[Split, Listing]:
    """Return the listings of `CLASS/SPLIT`, or none if the layout is another."""
    children: dict[Path, list[Path]] = {}
    for directory in directories:
        children[directory] = list_image_directories(directory)
        if not any(_parse_split_name(path.name) for path in children[directory]):
            return {}
    all_children = [*paths for paths in children.values()]
    selected = {
        split: groups[0]
        for split in SPLIT_NAMES
        if (groups := _group_by_preference(all_children, split))
    }
    if len(directories) < 2 or len(selected) < 2:
        return {}
    used = {*paths for paths in selected.values()}
    skipped = [path for path in all_children if path not in used]
    skipped += [*list_directory(directory)[1] for directory in directories]
    return {
        split: list_class_directories(
            [(path.parent.name, path) for path in paths], skipped if split == "train" else []
        )
        for split, paths in selected.items()
    }


def _check_are_classes(directories: list[Path], merge_subdirectories: bool) -> None:
    """Reject directories that could be splits or domains, instead of classes."""
    if merge_subdirectories or len(directories) < 2:
        return
    parent, names = directories[0].parent, [path.name for path in directories]
    splits = {parsed[0] for name in names if (parsed := _parse_split_name(name))}
    if len(splits) == 2 and all(map(_is_unlabeled_name, names)):
        raise InvalidInputError(
            f"The directories {', '.join(names)} in {parent} are named like splits, but have no "
            "class directories. Move each image to SPLIT/CLASS/, or pass --merge-subdirectories if "
            "these are the classes."
        )
    nested = {
        path.name: {child.name for child in children}
        for path in directories
        if not any(map(is_image, list_directory(path)[1]))
        and len(children := _find_class_directories(path, set())) > 1
    }
    if len(nested) > 1 and len(common := sorted(set.intersection(*nested.values()))) > 1:
        raise InvalidInputError(
            f"The classes in {parent} could be {', '.join(list(nested)[:3])}, or the directories "
            f"that each of those contains: {', '.join(common[:3])}. For the former, pass "
            "--merge-subdirectories. For the latter, rename the splits to train and test, or "
            "import one directory."
        )


def _group_by_preference(directories: list[Path], split: Split) -> list[list[Path]]:
    """Group the directories named after `split`: test before val, and `test` before `seg_test`."""
    groups: dict[tuple[int, bool], list[Path]] = {}
    for path in directories:
        if (parsed := _parse_split_name(path.name)) and parsed[0] == split:
            groups.setdefault((parsed[1], not _is_split_name(path.name)), []).append(path)
    return [groups[key] for key in sorted(groups)]


def _parse_split_name(name: str) -> tuple[Split, int] | None:
    """Return the split that a word of `name` denotes, and that word's index in `SPLIT_NAMES`."""
    words = [_WORD_SUFFIX.sub("", word.lower()) for word in _WORD.findall(name)]
    if "train" in words and "test" in words:
        return None
    for split, spellings in SPLIT_NAMES.items():
        for index, spelling in enumerate(spellings):
            if spelling in words:
                return split, index
    return None


def _is_split_name(name: str) -> bool:
    return any(name.lower() in spellings for spellings in SPLIT_NAMES.values())


def _is_unlabeled_name(name: str) -> bool:
    """Whether a directory that has no classes is named like a split, such as `seg_pred`."""
    return bool(_parse_split_name(name) or re.search(r"(?i)(^|[\W_])(pred|unlabel)", name))
