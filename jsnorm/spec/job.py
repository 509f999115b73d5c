"""The job spec, and the validation that spans its sections."""

import re
from contextlib import suppress
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ConfigDict,
    Field,
    ModelWrapValidatorHandler,
    TypeAdapter,
    model_validator,
)

from jsnorm.core.errors import create_choice_error
from jsnorm.core.registries.models import get_model
from jsnorm.schemas.validation import (
    MAX_ID,
    EnsureList,
    NotBoolean,
    Seed,
    SpecModel,
    Tag,
    Text,
    create_field_error,
    deduplicate,
    validate_model,
)
from jsnorm.spec.adaptation_sweep import EVALUATION_KEYS, list_option_keys
from jsnorm.spec.checkpoint_groups import Checkpoints, GroupEntries, list_entry_names
from jsnorm.spec.evaluate import DataSpec, EvaluateSpec, check_continual_sequence
from jsnorm.spec.norm import NormSpec
from jsnorm.spec.train import MIN_LR_IMPLYING_SGD, TrainSpec

MAX_SEEDS = 1000
DEFAULT_SEEDS = 5
SWEEPABLE_KEYS = (
    "model",
    *(f"train.{name}" for name in TrainSpec.model_fields),
    *EVALUATION_KEYS,
)
TRAINING_KEYS = ("model", "pretrained", "norms", "train", "tune_seeds")
LR_KEY = "train.lr"
DEFAULT_TUNING_SEEDS = 2
# The validation split is taken from `split` and `images`, so all candidates must share them.
TUNABLE_TRAIN_KEYS = [f"train.{k}" for k in TrainSpec.model_fields if k not in ("split", "images")]
_SEED_COUNT: TypeAdapter[int] = TypeAdapter(Annotated[int, Field(ge=1, le=MAX_SEEDS), NotBoolean])
_SEED_LIST: TypeAdapter[list[int]] = TypeAdapter(
    Annotated[list[Seed], Field(min_length=1, max_length=MAX_SEEDS)]
)


def _validate_seeds(seeds: Any) -> list[int] | int:
    if isinstance(seeds, str) and not seeds.strip().lstrip("+-").isdecimal():
        raise ValueError("expected a count such as 5, or a list such as [0, 1, 2, 3, 4]")
    if isinstance(seeds, int | float | str):
        return _SEED_COUNT.validate_python(seeds)
    seed_list = _SEED_LIST.validate_python(seeds)
    if len(set(seed_list)) < len(seed_list):
        raise ValueError("a seed is listed twice; its run would count as two")
    return seed_list


Seeds = Annotated[
    list[int] | int, BeforeValidator(_validate_seeds, json_schema_input_type=list[Seed] | int)
]
ModelName = Annotated[Text, AfterValidator(lambda name: get_model(name).name)]


def _wrap_scalar(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


Norms = Annotated[list[NormSpec], Field(min_length=1, max_length=100), EnsureList]
_Scalar = bool | int | float | str
SweepValues = Annotated[list[_Scalar | list[_Scalar]], Field(min_length=1, max_length=100)]
_TUNED_VALUES: TypeAdapter[dict[str, Any]] = TypeAdapter(
    Annotated[
        dict[str, Annotated[SweepValues, BeforeValidator(_wrap_scalar)]], Field(max_length=10)
    ]
)


def _parse_tune(value: Any) -> Any:
    """Validate here, so that an error names the key and not each member of the union."""
    if isinstance(value, bool):
        return value
    if not isinstance(value, dict):
        raise ValueError(f"expected true, false, or a mapping such as {{{LR_KEY}: [0.001, 0.01]}}")
    return _TUNED_VALUES.validate_python(value)


class JobSpec(SpecModel):
    """A study: train each norm with each seed, or load checkpoints, and score every cell.

    Args:
        **keys: The keys of docs/job-spec.md. `dataset` is required, and either `model` and
            `norms`, or `checkpoints`.

    Raises:
        pydantic.ValidationError: If a key is unknown or a value is invalid.
    """

    model_config = ConfigDict(
        json_schema_extra={
            "examples": [
                {
                    "name": "Three norms on corrupted digits",
                    "dataset": "digits",
                    "model": "simple_cnn",
                    "norms": ["batch", "js_batch", {"kind": "r_layer", "lambda_init": 0.01}],
                    "seeds": 3,
                    "train": {"epochs": 2, "batch_size": 32},
                    "evaluate": {"corruptions": ["gaussian_noise", "contrast"], "severities": [3]},
                }
            ]
        }
    )

    name: Text = ""
    tags: Annotated[list[Tag], Field(max_length=20), EnsureList, AfterValidator(deduplicate)] = []
    dataset: Text
    data: DataSpec = Field(default_factory=DataSpec)
    model: ModelName | None = None
    pretrained: bool | None = None
    norms: Norms | None = None
    seeds: Seeds | None = Field(None, description=f"A list, or a count; {DEFAULT_SEEDS} if unset.")
    train: TrainSpec | None = None
    checkpoints: Checkpoints | None = Field(
        None,
        description="Evaluate these, without training. In a mapping, each key is a method, "
        "and its entries are its seeds.",
    )
    evaluate: EvaluateSpec = Field(default_factory=EvaluateSpec)
    sweep: dict[str, SweepValues] = Field({}, description="Every combination becomes a method.")
    tune: Annotated[bool | dict[str, SweepValues], BeforeValidator(_parse_tune)] | None = Field(
        None,
        description="Candidates for `train.KEY` or `norm.OPTION`, selected for each method. "
        "An unset `train.lr` is tuned unless this is false.",
    )
    tune_seeds: Annotated[int, Field(ge=1, le=20), NotBoolean] | None = Field(
        None, description=f"Runs for each candidate; {DEFAULT_TUNING_SEEDS} if unset."
    )
    reuse: bool = Field(True, description="Reuse identical work that is already stored.")
    device: Literal["any", "gpu"] = "any"
    time_limit: float | None = Field(None, ge=1, le=1e8, description="Seconds for each run.")
    confirms: Annotated[int, Field(ge=1, le=MAX_ID)] | None = Field(
        None,
        description="The job whose finding this one tests. A count of `seeds` gets unused ones.",
    )

    @property
    def checkpoint_groups(self) -> dict[str, GroupEntries]:
        """The entries of each method, by label. A listed checkpoint is a method of its own."""
        if isinstance(self.checkpoints, dict):
            return self.checkpoints
        return {name: [name] for name in self.checkpoints or []}

    @property
    def checkpoint_names(self) -> list[str]:
        return deduplicate([*list_entry_names(group) for group in self.checkpoint_groups.values()])

    @property
    def tuned_values(self) -> dict[str, list[Any]]:
        """The candidates that `tune` lists, by key."""
        return self.tune if isinstance(self.tune, dict) else {}

    @property
    def has_automatic_lr(self) -> bool:
        """Whether each method's learning rate is selected from the automatic grid."""
        is_listed = LR_KEY in self.sweep or LR_KEY in self.tuned_values
        return (
            bool(self.train and self.train.lr is None and self.tune is not False) and not is_listed
        )

    @property
    def tuning_seed_count(self) -> int:
        return self.tune_seeds or DEFAULT_TUNING_SEEDS

    def list_seeds(self) -> list[int]:
        """Return the seeds. For a count, these are placeholders until the job is submitted."""
        return list(range(self.seeds)) if isinstance(self.seeds, int) else self.seeds or [0]

    @model_validator(mode="after")
    def _resolve_defaults(self) -> Self:
        sweepable_keys = [*SWEEPABLE_KEYS, *list_option_keys(self.evaluate.adapt)]
        for key in self.sweep:
            if key not in sweepable_keys:
                raise create_choice_error(
                    "sweep", f"{key[:100]!r} cannot be swept", key, sweepable_keys
                )
        if self.checkpoints:
            self._reject_training_keys()
            self._resolve_stream_seeds()
        else:
            self._fill_training_defaults()
        return self

    @model_validator(mode="wrap")
    @classmethod
    def _check_swept_sequence(cls, values: Any, handler: ModelWrapValidatorHandler[Self]) -> Self:
        spec = handler(values)
        if isinstance(values, dict) and "never" in spec.sweep.get("evaluate.stream.reset", []):
            check_continual_sequence(values.get("evaluate"), "evaluate.")
        return spec

    def _reject_training_keys(self) -> None:
        swept = {key.partition(".")[0] for key in self.sweep}
        if self.tune:
            raise create_field_error("tune", "checkpoints are only evaluated; omit this key")
        for key in TRAINING_KEYS:
            if getattr(self, key) is not None or key in swept:
                raise create_field_error(key, "checkpoints are only evaluated; omit this key")

    def _resolve_stream_seeds(self) -> None:
        if self.seeds is None:
            return
        if any(len(e) > 1 or isinstance(e, dict) for e in self.checkpoint_groups.values()):
            raise create_field_error("seeds", "the entries of a group are its seeds; omit this key")
        if self.confirms is None:
            self.seeds = self.list_seeds()
        if self.evaluate.stream.order == "auto":  # It is the same for every seed.
            self.evaluate.stream = self.evaluate.stream.model_copy(update={"order": "shuffled"})

    def _fill_training_defaults(self) -> None:
        if self.model is None and "model" not in self.sweep:
            raise create_field_error("model", "name a model, or specify checkpoints instead")
        if self.norms is None:
            raise create_field_error(
                "norms", "name the norms to compare, or specify checkpoints instead"
            )
        self.pretrained = bool(self.pretrained)
        self.seeds = self.seeds or DEFAULT_SEEDS
        if self.confirms is None:
            self.seeds = self.list_seeds()
        self.train = self.train or TrainSpec()
        self._check_tuning(self.train)
        if self.has_automatic_lr:
            self.tune = self.tune or True
        # A default that follows from a varying value is resolved for each point or candidate.
        varying_keys = self.sweep.keys() | self.tuned_values.keys()
        if "train.optimizer" in varying_keys:
            return
        # All listed rates use one optimizer, so that they differ in nothing else.
        if self.train.optimizer is None and self._get_max_lr(self.train) >= MIN_LR_IMPLYING_SGD:
            self.train.optimizer = "sgd"
        if self.model and "model" not in self.sweep:
            is_lr_tuned = self.has_automatic_lr or LR_KEY in self.tuned_values
            self.train.fill_defaults(self.model, self.pretrained)
            if is_lr_tuned:
                self.train.lr = None

    def _check_tuning(self, train: TrainSpec) -> None:
        for key in self.tuned_values:
            if key not in TUNABLE_TRAIN_KEYS and not re.fullmatch(r"norm\.(?!kind$)\w{1,50}", key):
                message = f"{key[:100]!r} cannot be tuned; name a train.KEY or a norm.OPTION"
                raise create_choice_error("tune", message, key, TUNABLE_TRAIN_KEYS)
            if key in self.sweep:
                raise create_field_error("tune", f"{key} is also under sweep; omit one of them")
        if train.lr is not None and LR_KEY in self.tuned_values:
            message = f"{LR_KEY} is also set, to {train.lr:g}; set it to null to tune it"
            raise create_field_error("tune", message)

    def _get_max_lr(self, train: TrainSpec) -> float:
        max_lr = 0.0
        for lr in self.sweep.get(LR_KEY) or self.tuned_values.get(LR_KEY) or [train.lr or 0]:
            with suppress(ValueError):  # Each point of the sweep is checked later.
                max_lr = max(max_lr, float(str(lr)))
        return max_lr


def parse_spec(document: Any) -> JobSpec:
    """Validate a spec, or raise `InvalidInputError` with a problem for each invalid field."""
    return validate_model(JobSpec, document)
