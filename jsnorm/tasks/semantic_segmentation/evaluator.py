"""The streaming confusion matrix."""

from typing import Any

import numpy as np
from torch import Tensor

from jsnorm.core.errors import InvalidInputError
from jsnorm.data.arrays import Targets
from jsnorm.tasks.base import CLASS_SCORES_KEY, Evaluator, EvaluatorResult
from jsnorm.tasks.semantic_segmentation import CLASS_METRIC, IGNORE_LABEL
from jsnorm.tasks.semantic_segmentation.metrics import compute_class_ious
from jsnorm.tasks.semantic_segmentation.resizing import predict_labels


class SegmentationEvaluator(Evaluator):
    """Counts pixels by true label (row) and predicted label (column)."""

    def __init__(self, class_count: int) -> None:
        self._class_count = class_count
        self._confusion = np.zeros((class_count, class_count), np.int64)

    def update(self, logits: Tensor, targets: Targets) -> None:
        predictions = predict_labels(logits, targets.shape[1:]).numpy()
        pairs = targets.astype(np.uint16) * self._class_count + predictions
        # Dropping the ignored label's row afterwards is faster than selecting pixels.
        counts = np.bincount(pairs.ravel(), minlength=self._confusion.size)
        self._confusion += counts[: self._confusion.size].reshape(self._confusion.shape)

    def compute(self) -> EvaluatorResult:
        if not self._confusion.any():
            raise InvalidInputError(
                f"every pixel of evaluate.images has the ignored label {IGNORE_LABEL}, "
                "so mIoU is undefined"
            )
        sums: dict[str, Any] = {"confusion": self._confusion}
        ious = {f"{CLASS_METRIC}_{label}": iou for label, iou in compute_class_ious(sums).items()}
        return EvaluatorResult(sums | {CLASS_SCORES_KEY: ious})
