"""The options with which a checkpoint is added."""

from typing import Any, Self

from pydantic import Field, field_validator, model_validator

from jsnorm.core.class_names import CLASS_NAME_LISTS
from jsnorm.core.input_statistics import IDENTITY_STATISTICS, parse_input_statistics
from jsnorm.core.plugin_names import is_plugin
from jsnorm.core.registries.corruptions import POINT_CLOUD_MODALITY
from jsnorm.core.registries.models import get_model
from jsnorm.core.registries.tasks import get_task
from jsnorm.schemas.datasets import UpAxis
from jsnorm.schemas.validation import (
    SINGLE_LINE_PATTERN,
    SpecModel,
    Text,
    create_field_error,
    validate_model,
)
from jsnorm.spec.documents import read_document
from jsnorm.spec.job import ModelName
from jsnorm.spec.norm import NormSpec

NAME_PATTERN = r"^\w([\w .-]{0,98}\w)?$"


class CheckpointSpec(SpecModel):
    """All fields are scalars, since they are sent as query parameters with the file."""

    name: str = Field(pattern=NAME_PATTERN, examples=["my-resnet"])
    model: ModelName = Field(examples=["resnet20"])
    mean: Text = Field(description="R,G,B for pixels in [0, 1], one number for all, or `none`.")
    std: Text = Field(description="As `mean`.")
    classes: int = Field(ge=1, le=1_000_000)
    norm: str | None = Field(
        None,
        max_length=2500,
        pattern=SINGLE_LINE_PATTERN,
        description="The replacement norm: `js_batch`, `{kind: group, groups: 4}`.",
    )
    input_size: int | None = Field(None, ge=8, le=1024, description="Resize images to this size.")
    up_axis: UpAxis | None = Field(
        None, description="Required for point clouds: the axis that is up in the model's input."
    )
    class_names: str | None = Field(
        None,
        max_length=20_000,
        pattern=SINGLE_LINE_PATTERN,
        description="For point clouds: the outputs' names, comma-separated, or `modelnet40`.",
    )
    replace: bool = Field(False, description="Overwrite a checkpoint with this name.")
    weights_key: Text | None = Field(
        None, description="The entry of the original file that had the weights; only recorded."
    )
    drop_unused_keys: bool = Field(False, description="Ignore tensors that the model lacks.")
    transform_input: bool | None = Field(
        None, description="torchvision's option of googlenet and inception_v3."
    )
    antialias: bool = Field(True, description="Low-pass filter images when downscaling them.")
    dropout: float = Field(0, ge=0, le=0.9, description="For a builder whose keys depend on it.")
    stochastic_depth: float = Field(0, ge=0, le=0.9, description="As `dropout`.")
    pretrained: bool = Field(False, description="As `dropout`, for a plugin.")
    run_weights_sha256: str | None = Field(
        None,
        pattern=r"^[0-9a-f]{64}$",
        description="Take the builder's options from the run whose weights have this digest.",
    )

    @field_validator("norm")
    @classmethod
    def _validate_norm(cls, text: str) -> str:
        _parse_norm(text)
        return text

    @model_validator(mode="after")
    def _validate_input_statistics(self) -> Self:
        parse_input_statistics(self.mean, self.std)
        return self

    @model_validator(mode="after")
    def _check_transform_input(self) -> Self:
        if self.transform_input and not get_model(self.model).has_transform_input:
            raise create_field_error("transform_input", f"{self.model} has no such option")
        return self

    @model_validator(mode="after")
    def _check_point_cloud_options(self) -> Self:
        if not is_point_cloud_model(self.model, self.up_axis):
            for key in "up_axis", "class_names":
                if getattr(self, key) is not None:
                    raise create_field_error(key, f"{key} applies to point-cloud models only")
            return self
        if self.up_axis is None:
            raise create_field_error(
                "up_axis",
                "up_axis is required, since a wrong one lowers every accuracy: pass --up-axis y "
                "for a model trained on ModelNet's HDF5 files or ScanObjectNN, z for its meshes",
            )
        if self.input_size or parse_input_statistics(self.mean, self.std) != IDENTITY_STATISTICS:
            raise create_field_error("model", "mean, std and input_size apply to image models only")
        names = self.list_class_names()
        if names is not None and not len(set(names)) == len(names) == self.classes:
            raise create_field_error(
                "class_names",
                f"class_names must be {self.classes} distinct names, or one of "
                f"{', '.join(CLASS_NAME_LISTS)} with that many; it has {len(set(names))}",
            )
        return self

    def list_class_names(self) -> tuple[str, ...] | None:
        if self.class_names is None:
            return None
        names = tuple(name.strip() for name in self.class_names.split(","))
        return CLASS_NAME_LISTS.get(self.class_names.lower(), names)

    @property
    def model_options(self) -> dict[str, bool | float]:
        """The fields of `ModelOptions` that affect this model and differ from their defaults."""
        options: dict[str, bool | float] = {}
        if get_model(self.model).is_third_party:
            options |= {"dropout": self.dropout, "stochastic_depth": self.stochastic_depth}
        options["pretrained"] = self.pretrained and is_plugin(self.model)
        options["transform_input"] = bool(self.transform_input)
        options = {name: value for name, value in options.items() if value}
        return options | {"antialias": False} if self.input_size and not self.antialias else options

    def apply_run_plan(self, plan: dict[str, Any]) -> Self:
        """Take the builder's options from the stored plan of the run that trained the weights."""
        train, pretrained = plan["train"], bool(plan.get("pretrained"))
        changes = {
            name: train[name] * train["regularization"] for name in ("dropout", "stochastic_depth")
        }
        if self.transform_input is None:
            changes["transform_input"] = pretrained and get_model(self.model).has_transform_input
        return self.model_copy(update=changes | {"pretrained": pretrained})

    @property
    def norm_spec(self) -> NormSpec | None:
        return None if self.norm is None else _parse_norm(self.norm)

    @property
    def plugin_names(self) -> set[str]:
        norm = self.norm_spec
        return set(filter(is_plugin, [self.model, norm.kind if norm else ""]))


def is_point_cloud_model(model: str, up_axis: str | None) -> bool:
    """A model that may be for any task is one if it has an `up_axis`."""
    task = get_model(model).task
    return get_task(task).modality == POINT_CLOUD_MODALITY if task else up_axis is not None


def _parse_norm(text: str) -> NormSpec:
    return validate_model(NormSpec, read_document(text))


def parse_checkpoint(values: dict[str, Any]) -> CheckpointSpec:
    return validate_model(CheckpointSpec, values)
