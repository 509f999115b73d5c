"""The interfaces of a task. Training, adaptation and evaluation use nothing else of it."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from pkgutil import resolve_name
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn

from jsnorm.core.errors import InvalidInputError
from jsnorm.core.input_statistics import IDENTITY_STATISTICS, InputStatistics
from jsnorm.core.registries.metrics import SummedStatistics, get_metric
from jsnorm.core.registries.tasks import get_task
from jsnorm.data.arrays import Samples, Targets
from jsnorm.models.base import TaskModel
from jsnorm.models.build import build_model
from jsnorm.models.classifier import Classifier, build_classifier
from jsnorm.models.input_check import check_input_statistics
from jsnorm.models.options import ModelOptions
from jsnorm.schemas.datasets import DatasetInfo, UpAxis
from jsnorm.schemas.records import CalibrationBins, Checkpoint
from jsnorm.spec.train import TrainSpec

type Indices = NDArray[np.int64]

CLASS_SCORES_KEY = "class_scores"
"""The optional statistic that maps `METRIC_LABEL` to a score, which is stored with the metrics."""


class EvaluatorResult(NamedTuple):
    statistics: SummedStatistics
    """The argument of each stored metric's `compute`."""
    bins: CalibrationBins | None = None
    correct: NDArray[np.bool_] | None = None
    """Each sample's correctness, in the order of the updates."""


class Evaluator(ABC):
    """Accumulates the statistics of one cell. It must not retain logits, which can exceed RAM."""

    @abstractmethod
    def update(self, logits: Tensor, targets: Targets) -> None:
        """Add some samples. `logits` is finite, float32 and on the CPU."""

    @abstractmethod
    def compute(self) -> EvaluatorResult:
        """Return the statistics of all updates, which must not depend on their sizes."""


class Task(ABC):
    """A task on one dataset. "Logits" are the model's predictions, also in regression.

    The methods of a training step must not synchronize with the device or keep Python state, since
    the step may be replayed as a CUDA graph.
    """

    random_value_count = 0
    """The number of uniform random values that `augment_batch` receives for each sample."""
    allows_reduced_precision = False
    """Whether evaluation may use 16-bit arithmetic. It requires `compute_margins`."""
    has_masks = False
    """Whether the targets are masks, of which runs store a preview. It requires `predict_masks`."""

    def __init__(self, sample_shape: tuple[int, ...], class_count: int) -> None:
        self.sample_shape, self.class_count = sample_shape, class_count

    @classmethod
    def from_dataset(cls, dataset: DatasetInfo) -> Self:
        return cls(dataset.sample_shape, dataset.classes)

    def set_model_up_axis(self, up_axis: UpAxis) -> None:
        raise InvalidInputError("up_axis applies to point clouds only")

    @property
    @abstractmethod
    def logits_shape(self) -> tuple[int, ...]:
        """The shape of one sample's logits."""

    @property
    def chance_level_loss(self) -> float | None:
        """The loss of an uninformed model, if known. The divergence threshold is a multiple."""
        return None

    def build_model(self, name: str, options: ModelOptions) -> TaskModel:
        """Build the model with its own norms, with weights from PyTorch's generator."""
        network = build_model(name, replace(options, sample_shape=self.sample_shape))
        return self.wrap_network(network, IDENTITY_STATISTICS)

    def build_checkpoint_model(self, checkpoint: Checkpoint) -> TaskModel:
        """Build the architecture of `checkpoint`, without loading its weights."""
        raise InvalidInputError(
            f"checkpoint {checkpoint.name!r}: task {type(self).__name__} supports no checkpoints"
        )

    def wrap_network(self, network: nn.Module, statistics: InputStatistics) -> TaskModel:
        """Wrap an existing network, whose inputs are standardized with `statistics`."""
        if statistics != IDENTITY_STATISTICS:
            raise InvalidInputError(f"task {type(self).__name__} does not support mean and std")
        return TaskModel(network, self.sample_shape)

    def describe_model(self, model: TaskModel) -> dict[str, Any]:
        """Return the JSON settings that are required, with the weights, to reproduce `model`."""
        return {}

    def check_model_inputs(self, model: TaskModel, clean_samples: Samples) -> list[str]:
        """Return warnings if `model` appears to have been trained with other preprocessing."""
        return []

    def preprocess_inputs(self, samples: Tensor) -> Tensor:
        """Convert a batch of stored samples to the model's input."""
        return samples.float()

    def draw_parameters(
        self, rng: np.random.Generator, sample_count: int, spec: TrainSpec
    ) -> list[NDArray[np.float64]]:
        """Return columns that `augment_batch` receives after its uniform random values."""
        return []

    def augment_batch(
        self, samples: Tensor, targets: Tensor, random_values: Tensor, spec: TrainSpec
    ) -> tuple[Tensor, Tensor]:
        """Augment stored samples and targets. Row `i` of `random_values` is for sample `i`."""
        return samples, targets

    def extract_logits(self, output: Any, batch_size: int) -> Tensor:
        """Return the logits in the model's `output`, or raise `InvalidInputError`."""
        expected = batch_size, *self.logits_shape
        if not isinstance(output, Tensor) or output.shape != expected:
            actual = tuple(output.shape) if isinstance(output, Tensor) else type(output).__name__
            raise InvalidInputError(f"the model must return shape {expected}, not {actual}")
        return output

    @abstractmethod
    def compute_loss(self, logits: Tensor, targets: Tensor, spec: TrainSpec) -> Tensor:
        """Return the mean training loss of a batch."""

    def count_correct(self, logits: Tensor, targets: Tensor) -> Tensor | None:
        """Return the number of correct samples, or None if the task has no training accuracy."""
        return None

    def compute_entropy(self, logits: Tensor) -> Tensor:
        """Return the mean entropy of the predictions, for adapters that minimize it."""
        raise InvalidInputError(
            f"task {type(self).__name__} predicts no probabilities, so it has no entropy"
        )

    def compute_margins(self, logits: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
        """Return each sample's relative margin, and the scale that it is relative to.

        A numerical error below the margin cannot change a discrete prediction. The predictor
        recomputes samples with a low margin. Continuous predictions have an infinite margin.
        """
        magnitudes = np.abs(logits).reshape(len(logits), -1).max(1)
        return np.full(len(logits), np.inf), magnitudes.clip(min=magnitudes.mean() + 1e-30)

    def predict_masks(self, logits: Tensor, size: Sequence[int] | None = None) -> Tensor:
        """Return the (N, H, W) predicted labels, by default at the size of the stored images."""
        raise NotImplementedError

    def compute_stream_order(self, targets: Targets) -> Indices:
        """Return the order in which an adapter receives the samples."""
        return np.arange(len(targets))

    @abstractmethod
    def create_evaluator(self) -> Evaluator: ...


class ImageTask(Task):
    """A task that predicts classes from uint8 (H, W, 3) images."""

    @property
    def image_size(self) -> tuple[int, int]:
        return self.sample_shape[0], self.sample_shape[1]

    @property
    def chance_level_loss(self) -> float:
        return math.log(max(self.class_count, 2))

    def build_model(self, name: str, options: ModelOptions) -> Classifier:
        options = replace(options, image_size=self.image_size)
        return build_classifier(name, options, input_size=options.input_size)

    def build_checkpoint_model(self, checkpoint: Checkpoint) -> Classifier:
        overrides: dict[str, Any] = checkpoint.model_options
        options = ModelOptions(checkpoint.classes, self.image_size, **overrides)
        statistics = checkpoint.mean, checkpoint.std
        return build_classifier(checkpoint.model, options, statistics, checkpoint.input_size)

    def wrap_network(self, network: nn.Module, statistics: InputStatistics) -> Classifier:
        return Classifier(network, self.image_size, statistics)

    def describe_model(self, model: TaskModel) -> dict[str, Any]:
        assert isinstance(model, Classifier)
        return {
            "mean": model.statistics[0],
            "std": model.statistics[1],
            "input_size": model.input_size,
            "antialias": model.antialias,
            "classes": model.class_count,
        }

    def check_model_inputs(self, model: TaskModel, clean_samples: Samples) -> list[str]:
        assert isinstance(model, Classifier)
        return check_input_statistics(model, clean_samples, self.preprocess_inputs)

    def preprocess_inputs(self, samples: Tensor) -> Tensor:
        """Return float32 (N, 3, H, W) in [0, 1], which stays channels-last in memory."""
        return samples.float().div_(255).permute(0, 3, 1, 2)


def create_task(dataset: DatasetInfo) -> Task:
    task_type: type[Task] = resolve_name(get_task(dataset.task).implementation)
    return task_type.from_dataset(dataset)


def compute_metrics(task_name: str, statistics: SummedStatistics) -> dict[str, float]:
    """Return the value of each stored metric of the task, then any scores of single classes."""
    metrics = map(get_metric, get_task(task_name).metrics)
    values = {metric.name: metric.compute(statistics) for metric in metrics if metric.compute}
    return values | dict(statistics.get(CLASS_SCORES_KEY, {}))
