"""How a model is trained."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from jsnorm.core.registries.models import get_model
from jsnorm.core.registries.tasks import list_tasks
from jsnorm.schemas.validation import (
    ImageRange,
    NotBoolean,
    RegisteredName,
    Severities,
    SpecModel,
    deduplicate,
    ensure_list,
)
from jsnorm.spec.evaluate import Corruptions

Optimizer = Literal["sgd", "adam", "adamw"]
SGD_LR = 0.1
MIN_LR_IMPLYING_SGD = 0.03
"""A spec with at least this `lr` and no `optimizer` gets SGD."""
DEFAULT_WEIGHT_DECAY: dict[Optimizer, float] = {"sgd": 5e-4, "adam": 0.0, "adamw": 0.05}


def _parse_augmentations(value: Any) -> Any:
    if isinstance(value, bool):
        return ["crop", "flip"] if value else []
    return [] if value in ("none", "None") else ensure_list(value)


def _list_augmentations() -> list[str]:
    return deduplicate([*task.augmentations for task in list_tasks()])


BatchSize = Annotated[int, Field(ge=1, le=65536), NotBoolean]
_CropSide = Annotated[int, Field(ge=8, le=4096), NotBoolean]
CropSize = Annotated[
    tuple[_CropSide, _CropSide],
    BeforeValidator(lambda size: size if isinstance(size, list | tuple) else (size, size)),
]
Augmentations = Annotated[
    list[Annotated[str, RegisteredName("augmentation", _list_augmentations)]],
    BeforeValidator(_parse_augmentations),
    AfterValidator(lambda names: sorted(set(names))),
]


class TrainSpec(SpecModel):
    epochs: Annotated[int, Field(ge=1, le=10_000), NotBoolean] = 30
    batch_size: BatchSize = 128
    optimizer: Optimizer | None = Field(
        None, description="By default Adam or AdamW; SGD for a rate of 0.03 or more."
    )
    lr: float | None = Field(
        None,
        ge=1e-8,
        le=1e6,
        description="If unset, it is tuned for each method.",
    )
    lr_batch_size: BatchSize | None = Field(
        None, description="The linear rule: the rate is lr * batch_size / lr_batch_size."
    )
    lambda_lr_scale: float | None = Field(
        None, gt=0, le=1000, description="Multiplies the learning rate of R-LayerNorm's lambda."
    )
    momentum: float = Field(0.9, ge=0, le=0.999, description="For SGD.")
    weight_decay: float | None = Field(None, ge=0, le=10)
    schedule: Literal["cosine", "linear", "step", "constant"] = "cosine"
    warmup: float = Field(0.05, ge=0, le=1, description="The fraction of steps that warm up.")
    label_smoothing: float = Field(0, ge=0, le=0.9)
    augment: Augmentations = Field([], description="`true` means crop and flip.")
    randaugment_magnitude: float = Field(9, ge=0, le=30)
    mixup_alpha: float = Field(1, ge=0.01, le=100, description="Of the Beta distribution.")
    crop_min_area: float = Field(
        0.08, ge=0.001, le=1, description="The smallest fraction that `random_resized_crop` keeps."
    )
    dropout: float = Field(0, ge=0, le=0.9)
    stochastic_depth: float = Field(0, ge=0, le=0.9)
    regularization: float = Field(
        1, ge=0, le=1, description="Scales RandAugment, dropout and stochastic depth together."
    )
    split: Literal["train", "test"] = "train"
    images: ImageRange | None = Field(None, description="Half-open; by default the whole split.")
    corruptions: Corruptions = Field([], description="Train on a mix of these, not clean images.")
    severities: Severities = [3]
    batches_per_corruption: Annotated[int, Field(ge=1, le=1_000_000), NotBoolean] | None = Field(
        None, description="An epoch takes this many batches from each corruption in turn."
    )
    include_clean: bool = Field(False, description="Add clean images to the mix of corruptions.")
    input_size: Annotated[int, Field(ge=8, le=1024), NotBoolean] | None = Field(
        None, description="Resize images to this size, in training and in evaluation."
    )
    crop_size: CropSize | None = Field(
        None, description="Segmentation trains on random crops of this height and width."
    )
    mixed_precision: bool = Field(True, description="Train in bfloat16 on a GPU that has it.")
    recalibrate: bool = Field(False, description="Recompute running statistics after training.")

    def fill_defaults(self, model: str, pretrained: bool) -> None:
        """Resolve the defaults that depend on the model and the optimizer."""
        self.optimizer = self.optimizer or get_model(model).optimizer
        if self.lr is None:
            default_lr = (
                SGD_LR if self.optimizer == "sgd" else get_model(model).adaptive_learning_rate
            )
            self.lr = default_lr / (10 if pretrained else 1)
        if self.lambda_lr_scale is None:
            # At AdamW's full lr, lambda decreases until the layer divides by almost zero.
            self.lambda_lr_scale = 0.1 if self.optimizer == "adamw" else 1
        if self.weight_decay is None:
            self.weight_decay = DEFAULT_WEIGHT_DECAY[self.optimizer]
