"""Decide whether a model's published errors may normalize a study's metric."""

from jsnorm.analysis.study import Study
from jsnorm.core.errors import InvalidInputError
from jsnorm.core.registries.datasets import find_dataset
from jsnorm.core.registries.metrics import ReferenceDefinition, list_references
from jsnorm.schemas.datasets import Manifest


def find_standard_reference(study: Study) -> ReferenceDefinition | None:
    """Return the published reference that is the default for `study`."""
    return next(iter(list_references(lambda r: r.task == study.task and _fits(r, study))), None)


def check_reference(reference: ReferenceDefinition, study: Study) -> None:
    """Raise `InvalidInputError` if the dataset is known to have another number of classes."""
    dataset = _find_scored_manifest(study) or find_dataset(study.dataset)
    expected_count = len(reference.class_names)
    if dataset and expected_count and len(dataset.class_names) != expected_count:
        raise InvalidInputError(
            f"{reference.title}'s errors hold only for all {expected_count:,} classes, and "
            f"{study.dataset} has {len(dataset.class_names):,}; name a method as the reference"
        )


def _fits(reference: ReferenceDefinition, study: Study) -> bool:
    has_known_name = "".join(filter(str.isalnum, study.dataset.lower())) in reference.datasets
    if not reference.class_names:
        return has_known_name
    if (manifest := _find_scored_manifest(study)) is None:
        # Results from elsewhere state nothing but a name.
        return has_known_name and all(job.kind == "import" for job in study.jobs)
    if has_known_name:
        return len(manifest.class_names) == len(reference.class_names)
    has_full_size = min(manifest.sample_shape[:2]) >= reference.min_image_size
    return has_full_size and set(manifest.class_names) == set(reference.class_names)


def _find_scored_manifest(study: Study) -> Manifest | None:
    """Return the installed dataset, unless the scores are of other data under its name."""
    if study.manifest is None:
        return None
    cells = [*layout for layout in study.layouts.values()]
    sources = {cell.source.partition("+")[0] for cell in cells if cell.dataset == study.dataset}
    return study.manifest if sources <= {"", study.manifest.splits["test"].digest} else None
