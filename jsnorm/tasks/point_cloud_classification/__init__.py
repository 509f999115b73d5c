"""Point-cloud classification. This module registers the task, and does not load PyTorch."""

from functools import partial

import numpy as np

from jsnorm.core.class_names import CLASS_NAME_LISTS
from jsnorm.core.registries.corruptions import (
    POINT_CLOUD_MODALITY,
    SEVERITIES,
    CorruptionDefinition,
    register_corruption,
)
from jsnorm.core.registries.datasets import DatasetDefinition, register_dataset
from jsnorm.core.registries.metrics import (
    MetricDefinition,
    ReferenceDefinition,
    SummedStatistics,
    register_metric,
    register_reference,
)
from jsnorm.core.registries.models import ModelDefinition, register_model
from jsnorm.core.registries.tasks import TaskDefinition, register_task
from jsnorm.tasks.point_cloud_classification import corruptions, solids

TASK_NAME = "point_cloud_classification"

# ModelNet-C's constants (Ren, Pan and Liu, 2022): accuracies averaged over the severities.
_DGCNN_ACCURACIES = {
    "scale": 0.906,
    "jitter": 0.684,
    "rotate": 0.785,
    "dropout_global": 0.752,
    "dropout_local": 0.793,
    "add_global": 0.705,
    "add_local": 0.725,
}


def compute_class_accuracy(sums: SummedStatistics) -> float:
    """Return the mean accuracy of the classes that have samples."""
    has_samples = sums["class_sample_count"] > 0
    return float(
        np.mean(sums["class_correct"][has_samples] / sums["class_sample_count"][has_samples])
    )


register_metric(
    MetricDefinition("class_accuracy", "class accuracy", False, "fraction", compute_class_accuracy)
)
register_task(
    TaskDefinition(
        name=TASK_NAME,
        title="point-cloud classification",
        modality=POINT_CLOUD_MODALITY,
        metrics=(
            *("accuracy", "error", "class_accuracy", "nll", "brier", "ece"),
            *("drop", "mce", "relative_mce"),
        ),
        implementation=f"{__name__}.task:PointCloudClassification",
        augmentations=("scale", "shift"),
        importer=f"{__name__}.importers.detection:import_point_clouds",
    )
)
register_reference(
    ReferenceDefinition(
        name="dgcnn",
        title="DGCNN",
        task=TASK_NAME,
        datasets=("modelnet40", "modelnetc"),
        clean_error=1 - 0.926,
        errors={name: (1 - value,) * len(SEVERITIES) for name, value in _DGCNN_ACCURACIES.items()},
        has_only_severity_means=True,
    )
)
register_dataset(
    DatasetDefinition(
        "solids",
        TASK_NAME,
        (solids.POINT_COUNT, 3),
        solids.SPLIT_SIZES["train"],
        solids.SPLIT_SIZES["test"],
        solids.CLASS_NAMES,
        generator=f"{__name__}.solids:generate_solids",
    )
)
register_dataset(
    DatasetDefinition(
        "modelnet40",
        TASK_NAME,
        (corruptions.STANDARD_POINT_COUNT, 3),
        9840,
        2468,
        CLASS_NAME_LISTS["modelnet40"],
    )
)

for _name, _class_name, _description in (
    ("pointnet", "PointNet", "A compact PointNet, without transform networks"),
    ("pointnet2", "PointNet2", "PointNet++ with single-scale grouping"),
    ("dgcnn", "DGCNN", "DGCNN, with its authors' parameter names"),
):
    register_model(
        ModelDefinition(_name, _description, f"{__name__}.networks:{_class_name}", task=TASK_NAME)
    )

for _name, _short_name, _group, _function_name in (
    ("scale", "Scale", "geometry", "scale_axes"),
    ("jitter", "Jitter", "geometry", "jitter_points"),
    ("rotate", "Rotate", "geometry", "rotate_points"),
    ("dropout_global", "Drop-G", "dropout", "drop_global_points"),
    ("dropout_local", "Drop-L", "dropout", "drop_local_points"),
    ("add_global", "Add-G", "addition", "add_global_points"),
    ("add_local", "Add-L", "addition", "add_local_points"),
):
    _change = corruptions.POINT_COUNT_CHANGES.get(_name)
    register_corruption(
        CorruptionDefinition(
            _name,
            _group,
            f"{__name__}.corruptions:{_function_name}",
            POINT_CLOUD_MODALITY,
            shape_function=partial(corruptions.compute_output_shape, _name) if _change else None,
            short_name=_short_name,
        )
    )
