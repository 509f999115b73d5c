"""What the classification tasks share: the loss, and accuracy, NLL, Brier score and ECE."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from jsnorm.core.errors import InvalidInputError
from jsnorm.core.imagenet_classes import IMAGENET_CLASSES, is_imagenet_subset
from jsnorm.data.arrays import Targets
from jsnorm.schemas.datasets import DatasetInfo
from jsnorm.schemas.records import CalibrationBins
from jsnorm.spec.train import TrainSpec
from jsnorm.tasks.base import Evaluator, EvaluatorResult, Indices, Task

BIN_COUNT = 15


class ClassificationTask(Task):
    """A task whose targets are class indices, one for each sample."""

    sample_noun = "images"
    _selected_outputs: tuple[int, Tensor] | None = None
    """For a model with this many outputs, the index of each class's output."""

    @classmethod
    def from_dataset(cls, dataset: DatasetInfo) -> Self:
        task = super().from_dataset(dataset)
        if is_imagenet_subset(dataset.class_names):
            task.select_outputs(IMAGENET_CLASSES, dataset.class_names)
        return task

    def select_outputs(self, output_names: Sequence[str], class_names: Sequence[str]) -> None:
        """Restrict and reorder the logits of a model whose outputs are `output_names`."""
        indices = {name: index for index, name in enumerate(output_names)}
        self._selected_outputs = None
        if list(output_names) != list(class_names):
            selected = torch.tensor([indices[name] for name in class_names])
            self._selected_outputs = len(output_names), selected

    @property
    def logits_shape(self) -> tuple[int, ...]:
        return (self.class_count,)

    @property
    def chance_level_loss(self) -> float:
        return math.log(max(self.class_count, 2))

    def extract_logits(self, output: Any, batch_size: int) -> Tensor:
        logits = unwrap_logits(output)
        if self._selected_outputs and logits.shape[1:] == self._selected_outputs[:1]:
            output_count, indices = self._selected_outputs
            # Moved once, since a CUDA graph cannot copy from the host.
            self._selected_outputs = output_count, (indices := indices.to(logits.device))
            # A part of a distribution would no longer be recognized as one.
            logits = ensure_logits(logits).index_select(1, indices)
        if logits.shape != (batch_size, *self.logits_shape):
            raise InvalidInputError(
                f"the model returns shape {tuple(logits.shape)} for {batch_size} "
                f"{self.sample_noun}, but the dataset has {self.class_count} classes"
            )
        return logits

    def compute_loss(self, logits: Tensor, targets: Tensor, spec: TrainSpec) -> Tensor:
        return functional.cross_entropy(logits, targets, label_smoothing=spec.label_smoothing)

    def count_correct(self, logits: Tensor, targets: Tensor) -> Tensor:
        return (logits.argmax(1) == targets).sum()

    def compute_entropy(self, logits: Tensor) -> Tensor:
        log_probabilities = ensure_logits(logits).log_softmax(1)
        return -(log_probabilities.exp() * log_probabilities).sum(1).mean()

    def compute_margins(self, logits: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
        """The margin is the difference between the two largest logits."""
        ranked = np.sort(logits, 1)
        magnitudes = np.maximum(ranked[:, -1], -ranked[:, 0])
        scales = magnitudes.clip(min=magnitudes.mean() + 1e-30)
        return (ranked[:, -1] - ranked[:, -min(2, ranked.shape[1])]) / scales, scales

    def compute_stream_order(self, targets: Targets) -> Indices:
        """Shuffle a dataset that is sorted by class: single-class batches bias the statistics."""
        count = len(targets)
        chance_repeat_rate = np.square(np.bincount(targets) / count).sum()
        repeat_rate = (targets[1:] == targets[:-1]).sum() / count
        if repeat_rate > (1 + chance_repeat_rate) / 2:
            return np.random.default_rng(0).permutation(count)
        return np.arange(count)

    def create_evaluator(self) -> ClassificationEvaluator:
        return ClassificationEvaluator()


def unwrap_logits(output: Any) -> Tensor:
    """Accept a tensor, the first item of a tuple, or a key or attribute named `logits`."""
    if isinstance(output, Mapping):
        output = output.get("logits", output)
    output = getattr(output, "logits", output)
    if isinstance(output, tuple | list) and output:
        output = output[0]
    if not isinstance(output, Tensor):
        raise InvalidInputError(
            f"the model returns a {type(output).__name__}, not a tensor of logits"
        )
    return output


def is_probability_distribution(outputs: Tensor) -> Tensor:
    """Return whether the model ends in a softmax. Applying a second would distort calibration."""
    return (outputs.min() >= 0) & ((outputs.sum(1) - 1).abs().max() < 1e-2)


def convert_to_logits(probabilities: Tensor) -> Tensor:
    return probabilities.clamp(min=torch.finfo(probabilities.dtype).tiny).log()


def ensure_logits(outputs: Tensor) -> Tensor:
    # A branch would synchronize, which a CUDA graph cannot.
    return torch.where(is_probability_distribution(outputs), convert_to_logits(outputs), outputs)


class ClassificationEvaluator(Evaluator):
    """Accepts logits or probabilities. Outputs are probabilities only if all of the cell's are."""

    def __init__(self) -> None:
        self._correct: list[NDArray[np.bool_]] = []
        self._logit_sums: dict[str, Any] = {}
        self._probability_sums: dict[str, Any] | None = {}

    def update(self, logits: Tensor, targets: Targets) -> None:
        correct = logits.numpy().argmax(1) == targets
        self._correct.append(correct)
        _accumulate_statistics(self._logit_sums, logits, targets, correct)
        if self._probability_sums is not None and is_probability_distribution(logits):
            _accumulate_statistics(
                self._probability_sums, convert_to_logits(logits), targets, correct
            )
        else:
            self._probability_sums = None

    def compute(self) -> EvaluatorResult:
        sums = self._probability_sums or self._logit_sums
        divisors = sums["bin_count"].clip(1)
        bins = CalibrationBins(
            counts=sums["bin_count"].tolist(),
            confidence=(sums["bin_confidence"] / divisors).tolist(),
            accuracy=(sums["bin_correct"] / divisors).tolist(),
        )
        return EvaluatorResult(sums, bins, np.concatenate(self._correct))


def _accumulate_statistics(
    sums: dict[str, Any], logits: Tensor, labels: Targets, correct: NDArray[np.bool_]
) -> None:
    log_probabilities = logits.double().log_softmax(1).numpy()
    probabilities = np.exp(log_probabilities)
    label_index = np.arange(len(labels)), labels
    confidence = probabilities.max(1)
    # Bins are closed on the right, as in Guo et al. (2017).
    bin_indices = (np.ceil(confidence * BIN_COUNT).astype(np.int64) - 1).clip(0, BIN_COUNT - 1)
    statistics = {
        "sample_count": len(labels),
        "correct": int(correct.sum()),
        "nll": -log_probabilities[label_index].sum(),
        "brier": (np.square(probabilities).sum(1) - 2 * probabilities[label_index] + 1).sum(),
        "bin_count": np.bincount(bin_indices, minlength=BIN_COUNT),
        "bin_confidence": np.bincount(bin_indices, confidence, BIN_COUNT),
        "bin_correct": np.bincount(bin_indices, correct, BIN_COUNT),
    }
    for name, value in statistics.items():
        sums[name] = sums.get(name, 0) + value
