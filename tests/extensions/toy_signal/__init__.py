"""An extension with a regression task: predict the amplitude of a noisy two-channel signal.

This module only registers definitions, and does not load PyTorch.
"""

from jsnorm.core.registries.adapters import AdapterDefinition, register_adapter
from jsnorm.core.registries.corruptions import CorruptionDefinition, register_corruption
from jsnorm.core.registries.datasets import DatasetDefinition, register_dataset
from jsnorm.core.registries.metrics import MetricDefinition, register_metric
from jsnorm.core.registries.models import ModelDefinition, register_model
from jsnorm.core.registries.tasks import TaskDefinition, register_task
from jsnorm.tasks.metrics import create_mean
from toy_signal.data import SAMPLE_SHAPE, SPLIT_SIZES

TASK = "signal_regression"

register_metric(
    MetricDefinition(
        "mae",
        "MAE",
        lower_is_better=True,
        unit="number",
        compute=create_mean("absolute_error"),
        value_range=(0, 1e38),
    )
)
register_task(
    TaskDefinition(
        name=TASK,
        title="signal regression",
        modality="signal",
        metrics=("mae",),
        implementation="toy_signal.task:SignalRegression",
    )
)
register_dataset(
    DatasetDefinition(
        "sines",
        TASK,
        SAMPLE_SHAPE,
        SPLIT_SIZES["train"],
        SPLIT_SIZES["test"],
        generator="toy_signal.data:generate_splits",
    )
)
register_corruption(
    CorruptionDefinition("drift", "sensor", "toy_signal.data:add_drift", modality="signal")
)
register_model(
    ModelDefinition("signal_cnn", "One 1-D convolution", "toy_signal.task:build_network", task=TASK)
)
register_adapter(
    AdapterDefinition(
        "center", "Subtract the stream's mean", "toy_signal.task:CenteringAdapter", relative_cost=1
    )
)
