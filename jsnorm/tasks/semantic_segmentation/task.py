"""The inputs, outputs and losses of semantic segmentation."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from jsnorm.core.errors import InvalidInputError
from jsnorm.spec.train import TrainSpec
from jsnorm.tasks.base import ImageTask
from jsnorm.tasks.semantic_segmentation import IGNORE_LABEL
from jsnorm.tasks.semantic_segmentation.augmentation import RANDOM_VALUE_COUNT, augment_pairs
from jsnorm.tasks.semantic_segmentation.evaluator import SegmentationEvaluator
from jsnorm.tasks.semantic_segmentation.resizing import (
    predict_labels,
    sum_cross_entropy,
)


class SemanticSegmentation(ImageTask):
    """Targets are uint8 (H, W) masks of class indices, or of `IGNORE_LABEL`.

    Logits stay at the model's resolution, and whatever uses them resizes them.
    """

    random_value_count = RANDOM_VALUE_COUNT
    has_masks = True

    @property
    def logits_shape(self) -> tuple[int, ...]:
        return self.class_count, *self.image_size

    def augment_batch(
        self, samples: Tensor, targets: Tensor, random_values: Tensor, spec: TrainSpec
    ) -> tuple[Tensor, Tensor]:
        return augment_pairs(samples, targets, random_values, spec)

    def extract_logits(self, output: Any, batch_size: int) -> Tensor:
        """Accept a tensor, the first item of a tuple, `out` or `logits`, at any resolution."""
        if isinstance(output, Mapping):
            output = output.get("out", output.get("logits", output))
        output = getattr(output, "logits", output)
        if isinstance(output, tuple | list) and output:
            output = output[0]
        if not isinstance(output, Tensor):
            raise InvalidInputError(
                f"the model returns a {type(output).__name__}, not a tensor of logits"
            )
        if output.ndim != 4 or output.shape[:2] != (batch_size, self.class_count):
            raise InvalidInputError(
                f"the model returns shape {tuple(output.shape)} for {batch_size} images, but "
                f"segmentation into {self.class_count} classes requires "
                f"({batch_size}, {self.class_count}, height, width)"
            )
        return output

    def compute_loss(self, logits: Tensor, targets: Tensor, spec: TrainSpec) -> Tensor:
        # The reduction `mean` is NaN for a batch in which every pixel is ignored.
        loss = sum_cross_entropy(logits, targets, spec.label_smoothing)
        return loss / _count_labeled_pixels(targets)

    def count_correct(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Scale the batch's pixel accuracy by its size, so that an epoch reports their mean."""
        correct_count = (predict_labels(logits, targets.shape[1:]) == targets).count_nonzero()
        return correct_count / _count_labeled_pixels(targets) * len(targets)

    def compute_entropy(self, logits: Tensor) -> Tensor:
        log_probabilities = logits.log_softmax(1)
        return -(log_probabilities.exp() * log_probabilities).sum(1).mean()

    def predict_masks(self, logits: Tensor, size: Sequence[int] | None = None) -> Tensor:
        return predict_labels(logits, size or self.image_size)

    def create_evaluator(self) -> SegmentationEvaluator:
        return SegmentationEvaluator(self.class_count)


def _count_labeled_pixels(masks: Tensor) -> Tensor:
    return (masks != IGNORE_LABEL).count_nonzero().clamp(min=1)
