"""Match a checkpoint's outputs to a dataset's classes."""

from collections.abc import Sequence

from jsnorm.core.imagenet_classes import IMAGENET_CLASSES, is_imagenet_subset
from jsnorm.schemas.records import Checkpoint
from jsnorm.schemas.validation import create_field_error


def match_classes(
    checkpoint: Checkpoint, class_names: Sequence[str], dataset_name: str
) -> list[int] | None:
    """Return the output index of each class, then the other outputs.

    Return None if labels are indices, or if the task selects among ImageNet's 1,000 outputs.
    """
    if checkpoint.class_names is None:
        if checkpoint.classes == len(class_names):
            return None
        if checkpoint.classes == len(IMAGENET_CLASSES) and is_imagenet_subset(class_names):
            return None
        message = (
            f"{checkpoint.name} has {checkpoint.classes} classes, {dataset_name} {len(class_names)}"
        )
        if checkpoint.up_axis and checkpoint.classes > len(class_names):
            message += "; add the checkpoint with --class-names to match them by name"
        raise create_field_error("checkpoints", message)
    indices = {name: index for index, name in enumerate(checkpoint.class_names)}
    for name in class_names:
        if name not in indices:
            message = f"class {name!r} of {dataset_name} is not a class of {checkpoint.name}"
            raise create_field_error("checkpoints", message)
    matched = [indices.pop(name) for name in class_names]
    return [*matched, *indices.values()]
