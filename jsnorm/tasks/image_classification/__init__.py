"""Image classification. This module registers the task, and does not load PyTorch."""

from jsnorm.core.registries.metrics import register_reference
from jsnorm.core.registries.tasks import TaskDefinition, register_task
from jsnorm.tasks.image_classification.alexnet import ALEXNET

register_task(
    TaskDefinition(
        name="image_classification",
        title="image classification",
        modality="image",
        metrics=("accuracy", "error", "nll", "brier", "ece", "drop", "mce", "relative_mce"),
        implementation="jsnorm.tasks.image_classification.task:ImageClassification",
        augmentations=("crop", "flip", "randaugment", "augmix", "mixup", "random_resized_crop"),
    )
)
register_reference(ALEXNET)
