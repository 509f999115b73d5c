"""Assign labels to class names, and order and split samples by label."""

import re
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from jsnorm.core.errors import InvalidInputError, TooLargeError
from jsnorm.data import arrays
from jsnorm.data.arrays import Labels
from jsnorm.schemas.datasets import ClassOrder, Manifest

SHUFFLE_SEED = 0
TEST_FRACTION = 0.2


def create_permutation(count: int, seed: int) -> Labels:
    # NumPy promises never to change RandomState's stream, and makes no such promise for Generator.
    return np.random.RandomState(seed).permutation(count).astype(np.int64)


def is_grouped_by_class(labels: Labels) -> bool:
    """Whether neighbors differ in class far less often than they would in a random order."""
    frequencies, steps = np.bincount(labels) / len(labels), np.diff(labels)
    change_count, class_count = np.count_nonzero(steps), np.count_nonzero(frequencies)
    if class_count == len(labels):  # With one image per class, check the order of the classes.
        return bool(change_count and steps.min() > 0)
    expected_change_count = len(steps) * (1 - frequencies @ frequencies)
    return bool(
        change_count and (change_count < class_count or change_count < expected_change_count / 2)
    )


def create_stratified_test_mask(labels: Labels, fraction: float) -> NDArray[np.bool_]:
    """Select `fraction` of each class. A class with two or more images is in both splits."""
    order = create_permutation(len(labels), SHUFFLE_SEED)
    by_class = order[np.argsort(labels[order], kind="stable")]
    mask = np.zeros(len(labels), bool)
    for class_rows in np.split(by_class, np.cumsum(np.bincount(labels))[:-1]):
        mask[class_rows[: min(max(round(len(class_rows) * fraction), 1), len(class_rows) - 1)]] = (
            True
        )
    return mask


_INTEGER = re.compile(r"[0-9]{1,100}")


class ClassIndex(NamedTuple):
    class_names: tuple[str, ...]
    """By label. A label that no class has is named by its number."""
    notes: tuple[str, ...] = ()


def are_numeric(names: Iterable[str]) -> bool:
    return all(_INTEGER.fullmatch(name) for name in names)


def build_class_index(
    names: Iterable[str], class_order: ClassOrder | None = None, installed: Manifest | None = None
) -> ClassIndex:
    """Label classes by their numbers if all names are integers, and in text order otherwise.

    Unless `class_order` is specified, the classes of `installed` keep their labels.
    """
    text_order = tuple(sorted(set(names)))
    if len(text_order) > arrays.MAX_CLASSES:
        raise TooLargeError(f"The labels exceed the limit of {arrays.MAX_CLASSES:,} classes")
    if not are_numeric(text_order):
        if class_order == "numeric":
            name = next(name for name in text_order if not are_numeric([name]))
            raise InvalidInputError(
                f"--class-order numeric needs integer class names, not {name!r}"
            )
        return ClassIndex(text_order, _describe_text_order(text_order))
    if class_order == "text":
        return ClassIndex(text_order, _describe_text_order(text_order))
    if class_order is None and installed and installed.class_names == text_order:
        if all(int(name) == label for label, name in enumerate(text_order)):
            return _build_numeric_index(text_order)
        note = (
            f"{installed.name} keeps its installed labels, which are in text order. "
            "--class-order numeric --replace labels each class by its number."
        )
        return ClassIndex(text_order, (note,))
    return _build_numeric_index(text_order)


def _build_numeric_index(names: tuple[str, ...]) -> ClassIndex:
    label, count = Counter(map(int, names)).most_common(1)[0]
    if count > 1:
        duplicates = " and ".join(repr(name) for name in names if int(name) == label)
        raise InvalidInputError(
            f"The classes {duplicates} have the same number. Merge them, or pass --class-order "
            "text to keep them separate."
        )
    name_by_label = {int(name): name for name in names}
    max_label = max(name_by_label)
    if max_label >= arrays.MAX_CLASSES:
        raise InvalidInputError(
            f"Class {max_label} as a label exceeds the limit of {arrays.MAX_CLASSES:,} classes. "
            "If the names are identifiers, --class-order text numbers them from 0."
        )
    notes = [
        f"The class names are integers, so each is its own label: {name_by_label[max_label]!r} is "
        f"label {max_label}. For a model trained with ImageFolder's order, use --class-order text."
    ]
    if unused := [label for label in range(max_label) if label not in name_by_label]:
        notes.append(
            f"{len(unused):,} of the {max_label + 1:,} labels have no images, such as {unused[0]}."
        )
    class_names = tuple(name_by_label.get(label, str(label)) for label in range(max_label + 1))
    return ClassIndex(class_names, tuple(notes))


def _describe_text_order(names: tuple[str, ...]) -> tuple[str, ...]:
    """Report a text order that differs from the order of the numbers within the names."""
    natural_order = sorted(names, key=lambda name: _INTEGER.sub(lambda m: m[0].zfill(100), name))
    for label, (name, natural_name) in enumerate(zip(names, natural_order, strict=True)):
        if name != natural_name:
            return (f"Labels follow text order, as in ImageFolder: {name!r} is label {label}.",)
    return ()
