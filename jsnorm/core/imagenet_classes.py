"""The 1,000 classes of ImageNet (ILSVRC 2012; Russakovsky et al.), as WordNet ids."""

import re
from collections.abc import Sequence
from importlib.resources import read_text

IMAGENET_CLASSES = tuple(read_text("jsnorm.core", "imagenet_classes.txt").split())
"""In text order, which is that of a published model's outputs."""

WORDNET_ID = re.compile(r"n\d{8}")


def are_wordnet_ids(class_names: Sequence[str]) -> bool:
    return bool(class_names) and all(map(WORDNET_ID.fullmatch, class_names))


def is_imagenet_subset(class_names: Sequence[str]) -> bool:
    """Return whether these are some of ImageNet's classes, but not all."""
    return bool(class_names) and set(class_names) < set(IMAGENET_CLASSES)
