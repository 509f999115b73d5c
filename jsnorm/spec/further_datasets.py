"""Check that a model for a job's dataset can be scored on a further test set."""

from jsnorm.core.registries.tasks import get_task
from jsnorm.schemas.datasets import DatasetInfo
from jsnorm.schemas.validation import create_field_error

FIELD = "evaluate.datasets"


def check_further_dataset(dataset: DatasetInfo, further: DatasetInfo) -> None:
    if reason := _find_mismatch(dataset, further):
        raise create_field_error(FIELD, f"{further.name} {reason}")


def _find_mismatch(dataset: DatasetInfo, further: DatasetInfo) -> str | None:
    if further.name == dataset.name:
        return "is the job's own dataset, which is always scored"
    if further.task != dataset.task:
        return f"is for {get_task(further.task).title}, not {get_task(dataset.task).title}"
    if not further.test_size:
        return "has no test split"
    if further.classes != dataset.classes:
        return f"has {further.classes:,} classes, and {dataset.name} has {dataset.classes:,}"
    # Integer names may be labeled by their value in one, and in text order in the other.
    has_same_names = set(dataset.class_names) == set(further.class_names)
    if has_same_names or (_has_class_names(dataset) and _has_class_names(further)):
        names = zip(further.class_names, dataset.class_names, strict=True)
        for label, (actual, expected) in enumerate(names):
            if actual.casefold() != expected.casefold():
                return f"has {actual!r} as class {label}, and {dataset.name} has {expected!r}"
    if further.sample_shape != dataset.sample_shape:
        actual, expected = (" x ".join(map(str, d.sample_shape)) for d in (further, dataset))
        return (
            f"has samples of shape {actual}, and {dataset.name} has {expected}; "
            f"import it again with {'--size' if dataset.height else '--points'}"
        )
    return None


def _has_class_names(dataset: DatasetInfo) -> bool:
    """Arrays of labels are imported with their indices as names."""
    return any(name != str(label) for label, name in enumerate(dataset.class_names))
