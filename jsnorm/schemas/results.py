"""Results and imports as the API takes and returns them."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from jsnorm.core.registries.metrics import get_metric
from jsnorm.core.registries.tasks import TaskDefinition, list_tasks
from jsnorm.schemas.jobs import JobSummary
from jsnorm.schemas.records import CalibrationBins
from jsnorm.schemas.streams import Stream
from jsnorm.schemas.tuning import StoredTuning
from jsnorm.schemas.validation import (
    MAX_ID,
    EnsureList,
    RegisteredName,
    SpecModel,
    Tag,
    Text,
    deduplicate,
)


def list_primary_columns(task: TaskDefinition) -> list[str]:
    """Return the primary metric of `task`, then any derived metric that is one minus it."""
    primary, *others = map(get_metric, task.metrics)
    return [primary.name] + [
        metric.name
        for metric in others
        if not (metric.is_stored or metric.subtracts_clean or metric.divides_by_reference)
        and metric.lower_is_better != primary.lower_is_better
    ]


def list_importable_metrics() -> list[str]:
    """Return the metrics that can be the main score of an import."""
    return list(dict.fromkeys([*list_primary_columns(task) for task in list_tasks()]))


class Result(BaseModel):
    """One run's scores on one cell. The fields are also the columns of the CSV.

    Any further stored metric is an additional field. A metric that was not measured is null.
    """

    model_config = ConfigDict(extra="allow")

    job: int
    run: int
    method: str
    seed: int
    corruption: str
    severity: int
    images: int | None
    accuracy: float | None = Field(description="A fraction.")
    nll: float | None
    brier: float | None
    ece: float | None
    first_image: int
    dataset: str
    source: str = Field(description="A digest of the uncorrupted images and their labels.")
    origin: str
    constants: str | None
    generator_version: int | None
    data_seed: int | None
    model: str | None
    norm: str
    adapt: str
    options: dict[str, Any]
    sweep: dict[str, Any]
    kept_layers: int
    missing_seeds: list[int] = Field(description="The method's seeds that have no results.")
    bins: CalibrationBins | None = Field(description="With `details`, and for checkpoints.")
    correct: str | None = Field(description="As for `bins`: per-image correctness bits, in base64.")
    trained: bool = Field(description="Whether the run is a seed of a training job.")
    first_job: int = Field(
        description="The earliest job that ran this method with this seed. "
        "Its order among the seeds decides whether a comparison is exploratory."
    )
    pooled_as: str | None = Field(
        description="If several jobs are named, the method's label in their comparison."
    )
    learning_rate: float | None
    stream: Stream | None = Field(description="Null if no stream can affect the result.")
    tuning: StoredTuning | None = Field(
        description="The selected values, the candidates and their scores. "
        "Only the first row of each run and method has it."
    )


class ResultPage(BaseModel):
    results: list[Result]
    total: int
    limit: int
    offset: int


class ImportOptions(SpecModel):
    """Values that the file does not specify."""

    name: Text = Field(default="", examples=["RobustBench"])
    tag: Annotated[list[Tag], Field(max_length=20), EnsureList, AfterValidator(deduplicate)] = (
        Field(default=[])
    )
    dataset: Text = Field(default="", examples=["cifar10"])
    origin: Literal["external", "published"] = Field(
        default="external",
        description="`published` asserts that the dataset's published corruptions were used; "
        "with `dataset` and `images`, the results are then comparable with this service's own.",
    )
    images: int | None = Field(
        default=None, ge=1, le=MAX_ID, description="The test image count, starting at index 0."
    )
    unit: Literal["fraction", "percent"] | None = Field(
        default=None, description="Of accuracies or errors that have no percent sign."
    )
    severity: int | None = Field(
        default=None, ge=1, le=5, description="For a table that specifies no severity."
    )
    metric: Annotated[str, RegisteredName("metric", list_importable_metrics)] | None = Field(
        default=None, description="The metric of a table with a column for each corruption."
    )
    sheet: Text = Field(default="", description="The worksheet, if several hold results.")


class ImportSummary(JobSummary):
    results: int
    methods: list[str]
    notes: list[str] = Field(description="How the file was read, such as the columns ignored.")
