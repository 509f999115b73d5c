"""Which cells a model is scored on, and how it may adapt to them."""

from collections import Counter
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    Field,
    ModelWrapValidatorHandler,
    TypeAdapter,
    field_serializer,
    model_validator,
)

from jsnorm.core.errors import create_choice_error, create_unknown_name_error
from jsnorm.core.registries.adapters import NO_ADAPTATION
from jsnorm.core.registries.corruptions import get_corruption_groups
from jsnorm.core.registries.tasks import TaskDefinition
from jsnorm.schemas.records import CLEAN
from jsnorm.schemas.validation import (
    EnsureList,
    ImageRange,
    NotBoolean,
    Seed,
    Severities,
    SpecModel,
    Text,
    create_field_error,
    deduplicate,
    ensure_list,
)
from jsnorm.spec.adaptation import Adaptations, StreamSpec, uses_stream

_INTEGERS = TypeAdapter(list[int])


def _validate_corruption_names(names: list[str]) -> list[str]:
    groups = get_corruption_groups()
    for name in names:
        if name not in groups and name not in groups["all"]:
            raise create_unknown_name_error("corruption", name, [*groups["all"], *groups])
    return deduplicate(names)


def _validate_evaluated_corruptions(names: list[str]) -> list[str]:
    """Drop `clean`, which is always scored."""
    if not names:
        raise create_field_error("corruptions", "the list is empty", "benchmark")
    return _validate_corruption_names([name for name in names if name != CLEAN])


def expand_corruptions(field: str, names: list[str], task: TaskDefinition) -> list[str]:
    """Replace each group in `names` by its members for `task`."""
    groups = get_corruption_groups(task.modality)
    for name in names:
        if not groups.get(name) and name not in groups["all"]:
            message = f"{name} does not apply to {task.title}"
            raise create_choice_error(field, message, name, [*groups["all"], *groups])
    return deduplicate([*groups.get(name, (name,)) for name in names])


Corruptions = Annotated[
    list[str], Field(max_length=100), EnsureList, AfterValidator(_validate_corruption_names)
]
"""Names and groups. A group's members depend on the task, so `expand_corruptions` comes later."""


def check_continual_sequence(values: Any, field_prefix: str = "") -> None:
    """Reject the valid `evaluate` document `values` if parsing would change its sequence of cells.

    Parsing sorts the severities and drops repetitions, which changes a continual stream.
    """
    if not isinstance(values, dict):
        return
    severities = _INTEGERS.validate_python(ensure_list(values.get("severities") or []))
    if severities != sorted(set(severities)):
        raise create_field_error(
            f"{field_prefix}severities",
            f"a stream with reset: never visits each severity once, in increasing order, so it "
            f"cannot follow {severities}; list {sorted(set(severities))}",
        )
    for name, count in Counter(ensure_list(values.get("corruptions") or [])).items():
        if count > 1:
            raise create_field_error(
                f"{field_prefix}corruptions",
                f"a stream with reset: never visits each corruption once, and {name} is listed "
                f"{count} times",
            )


class DataSpec(SpecModel):
    """Where corrupted images come from."""

    origin: Literal["auto", "published", "generated"] = Field(
        "auto", description="`auto` takes the published files where they are installed."
    )
    constants: Literal["auto", "cifar", "imagenet"] = Field(
        "auto", description="`auto` chooses by image size."
    )
    seed: Seed = 0


class EvaluateSpec(SpecModel):
    corruptions: Annotated[
        list[str],
        Field(max_length=100),
        EnsureList,
        AfterValidator(_validate_evaluated_corruptions),
    ] = Field(
        ["benchmark"],
        description="Names, or groups such as `benchmark`, `all` and `noise`; `clean` for none.",
    )
    severities: Severities = [1, 2, 3, 4, 5]
    images: ImageRange | None = Field(None, description="Half-open; by default all test images.")
    datasets: Annotated[
        list[Text], Field(max_length=10), EnsureList, AfterValidator(deduplicate)
    ] = Field([], description="Further test sets with the same classes.")
    adapt: Adaptations = [NO_ADAPTATION]
    adapt_batch_size: Annotated[int, Field(ge=1, le=65536), NotBoolean] = 200
    tent_lr: float = Field(1e-3, ge=0, le=10)
    stream: StreamSpec = Field(default_factory=StreamSpec)

    @model_validator(mode="wrap")
    @classmethod
    def _check_sequence(cls, values: Any, handler: ModelWrapValidatorHandler[Self]) -> Self:
        spec = handler(values)
        if spec.stream.reset == "never":
            check_continual_sequence(values)
        return spec

    @field_serializer("corruptions")
    def _serialize_corruptions(self, corruptions: list[str]) -> list[str]:
        return corruptions or [CLEAN]

    @property
    def cells(self) -> list[tuple[str, int]]:
        """The clean cell, then each corruption and severity. Groups must have been expanded."""
        return [(CLEAN, 0), *((c, s) for c in self.corruptions for s in self.severities)]

    def describe_stream(self, adapt: str, has_user_model: bool) -> dict[str, Any] | None:
        """Return the column `stream` of a result, or None if no stream can affect it."""
        if not uses_stream(adapt, has_user_model):
            return None
        settings = {"reset": self.stream.reset, "batch_size": self.adapt_batch_size}
        return self.stream.get_order_settings() | settings
