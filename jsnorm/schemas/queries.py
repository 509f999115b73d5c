"""Queries of stored results. Their fields are the URL parameters."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, StringConstraints

from jsnorm.schemas.validation import MAX_ID, EnsureList, SpecModel, deduplicate, validate_model

TestName = Literal["auto", "paired_t", "welch", "wilcoxon", "permutation", "bootstrap", "friedman"]
Correction = Literal["holm", "bh"]
Factor = Literal["corruption", "group", "severity"]
TableFormat = Literal["csv", "markdown", "latex"]
TableLayout = Literal["summary", "paper"]
ImageFormat = Literal["pdf", "svg", "png"]

SIGNIFICANCE_LEVEL = 0.05
DEFAULT_MARGIN = 0.005
MAX_NAME_LENGTH = 1000
DEFAULT_TEXT_WIDTH = 345
"""That of LaTeX's article class, in TeX points."""


def _split_commas(inputs: Any) -> Any:
    """Parse `job=1,2` as `job=1&job=2`."""
    values = [inputs] if isinstance(inputs, str | int) else inputs
    if not isinstance(values, list | tuple | range):
        return inputs
    items = [
        item
        for value in values
        for item in (value.split(",") if isinstance(value, str) else [value])
    ]
    return [item for item in items if item != ""]


Name = Annotated[str, StringConstraints(max_length=MAX_NAME_LENGTH, pattern=r"^[^\x00-\x1f]*$")]
_SplitCommas = BeforeValidator(_split_commas)
_Deduplicate = AfterValidator(deduplicate)
_MaxLength = Field(max_length=100)
Jobs = Annotated[
    list[Annotated[int, Field(ge=1, le=MAX_ID)]], _MaxLength, _SplitCommas, _Deduplicate
]
Names = Annotated[list[Name], _MaxLength, EnsureList, _Deduplicate]
CommaSeparatedNames = Annotated[list[Name], _MaxLength, _SplitCommas, _Deduplicate]
Seeds = Annotated[
    list[Annotated[int, Field(ge=0, le=MAX_ID)]], Field(max_length=1000), _SplitCommas
]
Severities = Annotated[
    list[Annotated[int, Field(ge=0, le=5)]], _MaxLength, _SplitCommas, _Deduplicate
]
MetricParameter = Annotated[
    Name | None,
    Field(description="A metric of the task; by default its primary one.", examples=["accuracy"]),
]


class Query(SpecModel):
    @classmethod
    def parse_parameters(cls, inputs: Mapping[str, Any]) -> Self:
        """Validate, with an error that names each field and its nearest valid value."""
        return validate_model(cls, inputs)


class CompareQuery(Query):
    job: Jobs = Field(description="One or more jobs.", examples=[[1]])
    baseline: Name | None = Field(
        default=None,
        description="A method's label, or a norm: then that norm at each method's sweep point. "
        "By default `batch`, or else the first method.",
        examples=["batch"],
    )
    dataset: Name | None = Field(
        default=None, description="One of the jobs' `evaluate.datasets`, in place of their dataset."
    )
    method: Names = Field(default=[], description="Only these labels or norms, and the baseline.")
    metric: MetricParameter = None
    reference: Name | None = Field(
        default=None,
        description="The method, or `alexnet`, whose errors normalize mCE. By default AlexNet "
        "on ImageNet, and elsewhere the baseline that you name.",
    )
    corruption: CommaSeparatedNames = Field(
        default=[], description="Names, groups or `clean`; by default all corrupted cells."
    )
    severity: Severities = Field(default=[])
    test: TestName = Field(
        default="auto",
        description="`auto` is a paired t-test, or Banerjee's where the seeds differ.",
    )
    correction: Correction = Field(default="holm", description="`bh` is Benjamini-Hochberg.")
    margin: float = Field(
        default=DEFAULT_MARGIN, gt=0, le=100, description="Of equivalence; 0.005 is half a point."
    )
    by: Annotated[list[Factor], _MaxLength, _SplitCommas, _Deduplicate] = Field(
        default=[], description="Also test each level of these, as one family for each."
    )


class PrintOptions(Query):
    text_width: float = Field(
        default=DEFAULT_TEXT_WIDTH,
        ge=200,
        le=1000,
        description="The document's text width, in TeX points.",
    )


class TableQuery(PrintOptions, CompareQuery):
    layout: TableLayout = Field(
        default="summary",
        description="`paper` has a row for each method, and columns for the clean data, each "
        "corruption and the mean.",
    )


class FigureQuery(PrintOptions, CompareQuery):
    view: Name | None = Field(default=None, description="By default, the chart's first view.")
    hide: Names = Field(
        default=[], description="Labels or norms that are not drawn. The tests still include them."
    )
    run: int | None = Field(
        default=None,
        ge=1,
        le=MAX_ID,
        description="For a run's chart. By default, a run of the job's first seed that has it.",
    )
    beside: int | None = Field(
        default=None, ge=1, le=MAX_ID, description="The second run; by default the baseline's."
    )
    caption: bool = Field(default=True, description="Whether the figure includes its caption.")


class LeaderboardQuery(Query):
    dataset: Name | None = Field(default=None, description="By default, that of the latest job.")
    metric: MetricParameter = None
    limit: int = Field(
        default=100, ge=1, le=10_000, description="The maximum method count of a group."
    )


class ResultsQuery(Query):
    job: Jobs = Field(default=[], examples=[[1]])
    dataset: Names = Field(default=[])
    model: Names = Field(default=[])
    method: Names = Field(default=[], description="Labels, or norms.")
    seed: Seeds = Field(default=[])
    corruption: CommaSeparatedNames = Field(default=[], description="Names, groups or `clean`.")
    severity: Severities = Field(default=[])
    details: bool = Field(
        default=False, description="Add every result's calibration bins and per-image correctness."
    )
    limit: int | None = Field(
        default=None, ge=1, le=MAX_ID, description="JSON: 1,000, and at most 10,000. Else: all."
    )
    offset: int = Field(default=0, ge=0, le=MAX_ID)
