"""The inputs, outputs and augmentation of point-cloud classification."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Self, get_args

import numpy as np
import torch
from torch import Tensor, nn

from jsnorm.core.errors import InvalidInputError, create_unknown_name_error
from jsnorm.core.input_statistics import IDENTITY_STATISTICS, InputStatistics
from jsnorm.data.arrays import Targets
from jsnorm.layers.replacement import UNORDERED_ATTRIBUTE, SwapReport
from jsnorm.models.base import TaskModel
from jsnorm.models.build import build_model
from jsnorm.models.options import ModelOptions
from jsnorm.schemas.datasets import DatasetInfo, UpAxis
from jsnorm.schemas.records import Checkpoint
from jsnorm.spec.checkpoint_classes import match_classes
from jsnorm.spec.train import TrainSpec
from jsnorm.tasks.base import EvaluatorResult
from jsnorm.tasks.classification import ClassificationEvaluator, ClassificationTask, unwrap_logits
from jsnorm.tasks.point_cloud_classification.geometry import STORED_UP_AXIS, get_axis_order

SCALE_RANGE = (2 / 3, 3 / 2)
MAX_SHIFT = 0.2


class PointCloudModel(TaskModel):
    """Takes stored clouds, and gives them to its network with `up_axis` up.

    `output_order` lists the network's outputs with the dataset's classes first, in label order.
    """

    def __init__(
        self,
        network: nn.Module,
        sample_shape: tuple[int, ...],
        up_axis: UpAxis,
        output_order: Sequence[int] | None = None,
    ) -> None:
        super().__init__(network, sample_shape)
        self.up_axis, self.output_order = up_axis, output_order

    def preprocess_inputs(self, x: Tensor) -> Tensor:
        if self.up_axis != STORED_UP_AXIS:
            x = x[..., get_axis_order(self.up_axis)]
        return x.to(self.dtype)

    def forward(self, x: Tensor) -> Any:
        output = super().forward(x)
        return output if self.output_order is None else unwrap_logits(output)[:, self.output_order]

    def swap_norms(self, kind: str, options: Mapping[str, Any]) -> SwapReport:
        setattr(self.network, UNORDERED_ATTRIBUTE, True)  # A plugin need not declare it.
        return super().swap_norms(kind, options)


class PointCloudClassification(ClassificationTask):
    """Samples are float32 (P, 3) with y up. Corruptions change P."""

    random_value_count = 6
    sample_noun = "point clouds"

    def __init__(self, sample_shape: tuple[int, ...], class_count: int) -> None:
        super().__init__(sample_shape, class_count)
        self._class_names = tuple(map(str, range(class_count)))
        self._user_up_axis: UpAxis = STORED_UP_AXIS
        self._output_count = class_count

    @classmethod
    def from_dataset(cls, dataset: DatasetInfo) -> Self:
        task = cls(dataset.sample_shape, dataset.classes)
        task._class_names = dataset.class_names
        task._user_up_axis = dataset.preparation.up_axis or STORED_UP_AXIS
        return task

    @property
    def logits_shape(self) -> tuple[int, ...]:
        """A checkpoint may have more classes than the dataset. Predicting one is an error."""
        return (self._output_count,)

    def set_model_up_axis(self, up_axis: UpAxis) -> None:
        if up_axis not in get_args(UpAxis):
            raise create_unknown_name_error("up_axis", str(up_axis), get_args(UpAxis))
        self._user_up_axis = up_axis

    def build_model(self, name: str, options: ModelOptions) -> PointCloudModel:
        network = build_model(name, replace(options, sample_shape=self.sample_shape))
        return PointCloudModel(network, self.sample_shape, STORED_UP_AXIS)

    def build_checkpoint_model(self, checkpoint: Checkpoint) -> PointCloudModel:
        assert checkpoint.up_axis, "plan_job accepts only checkpoints for point clouds"
        overrides: dict[str, Any] = checkpoint.model_options
        options = ModelOptions(checkpoint.classes, sample_shape=self.sample_shape, **overrides)
        network = build_model(checkpoint.model, options)
        output_order = match_classes(checkpoint, self._class_names, "the dataset")
        self._output_count = checkpoint.classes
        return PointCloudModel(network, self.sample_shape, checkpoint.up_axis, output_order)

    def wrap_network(self, network: nn.Module, statistics: InputStatistics) -> PointCloudModel:
        if statistics != IDENTITY_STATISTICS:
            raise InvalidInputError("mean and std apply to images, not to point clouds")
        return PointCloudModel(network, self.sample_shape, self._user_up_axis)

    def describe_model(self, model: TaskModel) -> dict[str, Any]:
        assert isinstance(model, PointCloudModel)
        return {"up_axis": model.up_axis, "classes": self.class_count}

    def augment_batch(
        self, samples: Tensor, targets: Tensor, random_values: Tensor, spec: TrainSpec
    ) -> tuple[Tensor, Tensor]:
        """Scale and then shift each axis of each cloud, as DGCNN's authors do."""
        scale_values, shift_values = random_values.unsqueeze(1).chunk(2, 2)
        if "scale" in spec.augment:
            min_scale, max_scale = SCALE_RANGE
            samples = samples * (min_scale + (max_scale - min_scale) * scale_values)
        if "shift" in spec.augment:
            samples = torch.add(samples, 2 * shift_values - 1, alpha=MAX_SHIFT)
        return samples, targets

    def create_evaluator(self) -> PerClassEvaluator:
        return PerClassEvaluator(self.class_count)


class PerClassEvaluator(ClassificationEvaluator):
    """Adds the statistics of `class_accuracy`."""

    def __init__(self, class_count: int) -> None:
        super().__init__()
        self._sample_counts, self._correct_counts = np.zeros((2, class_count), np.int64)

    def update(self, logits: Tensor, targets: Targets) -> None:
        super().update(logits, targets)
        np.add.at(self._sample_counts, targets, 1)
        np.add.at(self._correct_counts, targets, self._correct[-1])

    def compute(self) -> EvaluatorResult:
        result = super().compute()
        counts = {"class_sample_count": self._sample_counts, "class_correct": self._correct_counts}
        return result._replace(statistics={**result.statistics, **counts})
