"""Register the built-in adapters. Importing this does not load PyTorch."""

from typing import Annotated, Literal

from pydantic import Field

from jsnorm.core.registries.adapters import AdapterDefinition, register_adapter
from jsnorm.schemas.validation import SpecModel

OptimizerName = Annotated[Literal["adam", "sgd"], Field(description="SGD has momentum 0.9.")]
LearningRate = Annotated[float, Field(ge=0, le=10)]
EntropyLimit = Annotated[
    float, Field(gt=0, le=1, description="Learn only below this fraction of the maximum entropy.")
]


class BatchStatsOptions(SpecModel):
    prior: float = Field(
        0, ge=0, le=1e9, description="The weight of the stored statistics, as a sample count."
    )


class TentOptions(SpecModel):
    optimizer: OptimizerName = "adam"
    lr: LearningRate | None = Field(None, description="By default, `evaluate.tent_lr`.")
    steps: int = Field(1, ge=1, le=100, description="Updates for each batch.")


class EtaOptions(SpecModel):
    optimizer: OptimizerName = "adam"
    lr: LearningRate = 1e-3
    entropy_limit: EntropyLimit = 0.4
    similarity_limit: float | None = Field(
        None, gt=0, le=1, description="By default, it follows from the class count."
    )


class SarOptions(SpecModel):
    lr: LearningRate = 1e-3
    entropy_limit: EntropyLimit = 0.4
    radius: float = Field(0.05, ge=0, le=10, description="Of the sharpness-aware perturbation.")
    reset_threshold: float = Field(
        0.2, ge=0, le=100, description="Restore the weights when the mean loss falls below this."
    )
    freeze_top: bool = Field(True, description="Freeze the last stage, as its authors do.")


register_adapter(
    AdapterDefinition(
        name="batch_stats",
        description="Normalize each test batch with its own statistics",
        implementation="jsnorm.adaptation.batch_stats:BatchStatsAdapter",
        relative_cost=2,
        requires_batch_statistics=True,
        options=BatchStatsOptions,
        is_stateful=False,
    )
)
register_adapter(
    AdapterDefinition(
        name="tent",
        description="Tent: also minimize the prediction entropy over the norms' scales and shifts",
        implementation="jsnorm.adaptation.tent:TentAdapter",
        relative_cost=4,
        setting_keys=("tent_lr",),
        options=TentOptions,
    )
)
register_adapter(
    AdapterDefinition(
        name="eta",
        description="ETA: Tent on the confident predictions that differ from earlier ones",
        implementation="jsnorm.adaptation.eta:EtaAdapter",
        relative_cost=4,
        options=EtaOptions,
    )
)
register_adapter(
    AdapterDefinition(
        name="sar",
        description="SAR: sharpness-aware entropy minimization on the confident predictions",
        implementation="jsnorm.adaptation.sar:SarAdapter",
        relative_cost=8,
        options=SarOptions,
    )
)
