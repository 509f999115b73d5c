"""Comparisons as the API returns them. Scores are fractions; an unknown value is null."""

from collections.abc import Sequence
from typing import Any, Literal, get_args

from pydantic import BaseModel, ConfigDict, Field
lazy from pandas import DataFrame

from jsnorm.core.errors import InvalidInputError, Problem, find_nearest_choice
from jsnorm.core.registries.metrics import get_metric
from jsnorm.core.registries.tasks import DEFAULT_TASK, get_task
from jsnorm.schemas.jobs import Status
from jsnorm.schemas.queries import Correction, Factor
from jsnorm.schemas.streams import Stream, StreamCurves
from jsnorm.schemas.tuning import MethodCost, Tuning, list_grid


class Metric(BaseModel):
    """A registered metric, resolved for a task. Excluded fields are known on the server only."""

    model_config = ConfigDict(frozen=True)

    name: str
    title: str = Field(description="As it reads within a sentence.")
    lower_is_better: bool = True
    percent: bool = Field(default=True, description="Whether it is displayed in percent.")
    stored_metric: str = Field(default="", exclude=True)
    """The stored metric that it is computed from."""
    is_complement: bool = Field(default=False, exclude=True)
    """Whether it is computed from one minus the stored metric."""
    is_relative_to_clean: bool = Field(default=False, exclude=True)
    """Whether each run's clean error is subtracted."""
    is_normalized: bool = Field(default=False, exclude=True)
    """Whether each corruption's error is divided by a reference's."""
    is_mean_correctness: bool = Field(default=False, exclude=True)
    """Whether the stored metric is the mean of per-sample correctness."""

    @property
    def scale(self) -> int:
        return 100 if self.percent else 1

    @property
    def heading(self) -> str:
        """For a column or an axis, such as `Accuracy (%)`."""
        # An abbreviation such as mCE keeps its case.
        is_word = self.title.partition(" ")[0].islower()
        title = self.title[0].upper() + self.title[1:] if is_word else self.title
        return f"{title} (%)" if self.percent else title

    def format_value(self, value: float | None, signed: bool = False) -> str:
        """Format `value` for display, multiplied by `scale`."""
        if value is None:
            return "n/a"
        return f"{value * self.scale:{'+' if signed else ''}z.{2 if self.percent else 4}f}"

    def format_difference(self, value: float, signed: bool = False) -> str:
        """Format the difference `value` with its unit."""
        return self.format_value(value, signed) + (" points" if self.percent else "")


def resolve_metric(task: str, name: str | None, allow_normalized: bool = True) -> Metric:
    """Return the metric `name` of `task`, or its primary metric if `name` is None."""
    metrics = {metric.name: metric for metric in list_task_metrics(task, allow_normalized)}
    name = name or get_task(task).primary_metric
    if name not in metrics:
        scope = get_task(task).title if allow_normalized else "this leaderboard"
        message = f"metric {name[:100]!r} is not available for {scope}"
        problem = Problem(field="metric", message=message)
        # Metric names are short and similar, so a suggestion alone could mislead.
        if nearest := find_nearest_choice(name, metrics):
            problem["nearest"] = nearest
            problem["message"] += f"; the nearest valid value is {nearest!r}"
        problem["message"] += f"; the valid values are {', '.join(map(repr, metrics))}"
        raise InvalidInputError(problem["message"], [problem])
    return metrics[name]


def list_task_metrics(task: str, allow_normalized: bool = True) -> list[Metric]:
    """Return the metrics of `task`, the primary one first."""
    definitions = [get_metric(name) for name in get_task(task).metrics]
    metrics = []
    for definition in definitions:
        stored = definition if definition.is_stored else definitions[0]
        if allow_normalized or not definition.divides_by_reference:
            metrics.append(
                Metric(
                    name=definition.name,
                    title=definition.title,
                    lower_is_better=definition.lower_is_better,
                    percent=stored.unit == "fraction" or definition.divides_by_reference,
                    stored_metric=stored.name,
                    is_complement=definition.lower_is_better != stored.lower_is_better,
                    is_relative_to_clean=definition.subtracts_clean,
                    is_normalized=definition.divides_by_reference,
                    is_mean_correctness=stored.is_mean_correctness,
                )
            )
    return metrics


Verdict = Literal["better", "worse", "equivalent", "inconclusive"]
VERDICTS: tuple[Verdict, ...] = get_args(Verdict)
AppliedTest = Literal[
    "paired_t",
    "banerjee",
    "welch",
    "wilcoxon",
    "mann_whitney",
    "permutation",
    "bootstrap",
    "image_bootstrap",
]
TEST_TITLES: dict[AppliedTest, str] = {
    "paired_t": "paired t-test",
    "banerjee": "Banerjee's t-test",
    "welch": "Welch's t-test",
    "wilcoxon": "Wilcoxon signed-rank test",
    "mann_whitney": "Wilcoxon rank-sum test",
    "permutation": "permutation test",
    "bootstrap": "bootstrap over seeds",
    "image_bootstrap": "bootstrap over images",
}
CORRECTION_TITLES: dict[Correction, str] = {"holm": "Holm", "bh": "Benjamini-Hochberg"}
OptionalFloats = list[float | None]


class ComparedJob(BaseModel):
    id: int
    name: str
    kind: str
    finished: bool
    confirms: int | None


class ExcludedCells(BaseModel):
    cells: list[str]
    reason: str
    partly: bool = Field(description="The cells are included, on one version of their samples.")


class Protocol(BaseModel):
    """The data and seeds that the scores were measured on."""

    dataset: str
    origins: list[str] = Field(description="`published`, `generated`, `external` or `clean`.")
    images: list[tuple[int, int]] = Field(description="Half-open ranges; empty if not stated.")
    corruptions: list[str]
    severities: list[int]
    cells: int
    seeds: list[int]
    tuning: str = Field(default="", description="How the learning rates were chosen, if known.")
    description: str = Field(description="A one-line summary of the other fields.")


class MissingRun(BaseModel):
    run_id: int
    seed: int
    status: Status
    error: str | None


class Estimate(BaseModel):
    """A mean over seeds with its 95% interval; for a single checkpoint, over images."""

    method: str = Field(examples=["r_layer"])
    n: int = Field(description="Seeds.", examples=[10])
    mean: float | None = Field(examples=[0.3329])
    sd: float | None = Field(examples=[0.0162])
    ci_low: float | None = Field(examples=[0.3213])
    ci_high: float | None = Field(examples=[0.3445])


class MethodSummary(Estimate):
    norm: str = Field(description="Its kind, or the name of a checkpoint or an imported method.")
    adapt: str
    model: str | None
    options: dict[str, Any] = Field(description="The norm's options that vary within the job.")
    sweep: dict[str, Any]
    jobs: list[int]
    kept_layers: int = Field(description="The model's own norm layers that could not be replaced.")
    clean: float | None = Field(
        description="The metric on clean data; the primary metric for drop and mCE."
    )
    seeds: list[int]
    values: OptionalFloats = Field(description="Each seed's mean.")
    run_ids: list[int]
    missing: list[MissingRun]
    learning_rate: float | None = None
    tuning: Tuning | None = None
    cost: MethodCost | None = None
    stream: Stream | None = Field(None, description="Null without adaptation.")


class Difference(BaseModel):
    """A method minus its baseline, with an unadjusted 95% interval."""

    method: str = Field(examples=["r_layer"])
    baseline: str = Field(examples=["batch"])
    difference: float | None = Field(examples=[0.0188])
    ci_low: float | None = Field(examples=[0.0047])
    ci_high: float | None = Field(examples=[0.033])
    p_value: float | None = Field(examples=[0.0147])
    p_adjusted: float | None = Field(examples=[0.0293])
    verdict: Verdict | None = Field(description="Null while a job is unfinished.")
    sentence: str
    test: AppliedTest | None = Field(description="Null where none was possible.")
    paired: bool
    n: int = Field(description="The method's seeds that entered the test.")
    n_baseline: int
    p_equivalence: float | None = Field(description="Of two one-sided tests, adjusted.")
    effect_size: float | None = Field(description="Cohen's d; of the differences, if paired.")
    probability_of_improvement: float | None = Field(
        description="That a run of the method beats a run of the baseline."
    )
    seeds_needed: int | None = Field(description="The estimated count of new seeds for a verdict.")
    can_reach_level: bool = Field(description="False if no outcome could be significant.")
    exploratory: bool


class Breakdown(BaseModel):
    by: Factor
    level: str
    methods: list[Estimate]
    comparisons: list[Difference]


class Omnibus(BaseModel):
    """Friedman's test that all methods rank alike, on the seeds that all have."""

    statistic: float | None
    p_value: float | None
    n: int
    mean_ranks: dict[str, float] = Field(description="1 is best.")


class Series(BaseModel):
    method: str
    mean: OptionalFloats
    ci_low: OptionalFloats
    ci_high: OptionalFloats


class DifferenceSeries(BaseModel):
    method: str
    baseline: str
    difference: OptionalFloats
    ci_low: OptionalFloats
    ci_high: OptionalFloats
    p_adjusted: OptionalFloats
    verdict: list[Verdict | None]


class Profile(BaseModel):
    """A breakdown in columns: every list has one entry for each level."""

    levels: list[str]
    methods: list[Series]
    comparisons: list[DifferenceSeries]


class ScoreGrid(BaseModel):
    """Each method's means as [corruption][severity]."""

    corruptions: list[str]
    severities: list[int]
    means: dict[str, list[OptionalFloats]]


class CleanCorruptedScores(BaseModel):
    """Each seed's value of the stored metric, on clean and on corrupted data."""

    method: str
    clean: list[float]
    corrupted: list[float]


class Reliability(BaseModel):
    """Equal-width bins of confidence, pooled over cells and seeds; null where a bin is empty."""

    method: str
    data: Literal["clean", "corrupted"]
    seeds: int
    counts: list[int]
    confidence: OptionalFloats
    accuracy: OptionalFloats


class ChartData(BaseModel):
    """The data behind the charts."""

    profiles: dict[Factor, Profile]
    grid: ScoreGrid
    clean_against_corrupted: list[CleanCorruptedScores]
    reliability: list[Reliability]
    streams: StreamCurves | None = None
    corruptions: list[str] = Field(description="All that have results, selected or not.")
    severities: list[int]
    baselines: list[str]


class FurtherResult(BaseModel):
    """The verdicts on one of `evaluate.datasets`, corrected as a family of their own."""

    dataset: str
    summary: str
    metric: Metric | None = Field(description="Null if the methods have no common result on it.")
    methods: list[Estimate] = []
    comparisons: list[Difference] = []


class Comparison(BaseModel):
    summary: str = Field(description="The result in one sentence.")
    partial: bool = Field(description="A job is unfinished, so there are no verdicts.")
    exploratory: bool = Field(
        description="Seeds were added, or a sweep point was picked, after a result could be read."
    )
    task: str = DEFAULT_TASK
    metric: Metric
    baseline: str | None
    reference: str | None = Field(description="The method whose errors normalize mCE.")
    correction: Correction
    margin: float
    jobs: list[ComparedJob]
    protocol: Protocol
    left_out: list[ExcludedCells]
    notes: list[str] = Field(description="The caveats, including `left_out`.")
    methods: list[MethodSummary]
    comparisons: list[Difference]
    omnibus: Omnibus | None = None
    breakdowns: list[Breakdown] = []
    test_sets: list[str] = Field(
        default=[], description="The valid values of `dataset`, with the jobs' own first."
    )
    further_results: list[FurtherResult] = Field(
        default=[], description="For each further test set, unless `dataset` selects one."
    )
    evidence: ChartData | None = None

    def __str__(self) -> str:
        return "\n".join([self.summary, *(result.summary for result in self.further_results)])

    def records(self, by: Factor | None = None) -> list[dict[str, Any]]:
        """One flat record for each method; with `by`, for each method and level."""
        if by is None:
            return self._build_records({}, self.methods, self.comparisons)
        if not any(breakdown.by == by for breakdown in self.breakdowns) and self.protocol.cells:
            raise InvalidInputError(
                f"this comparison has no breakdown by {by}; compare with by={by!r}"
            )
        return [
            *self._build_records(
                {"by": by, "level": breakdown.level}, breakdown.methods, breakdown.comparisons
            )
            for breakdown in self.breakdowns
            if breakdown.by == by
        ]

    def to_frame(self, by: Factor | None = None) -> DataFrame:
        """Return one row for each method, or with `by` for each method and level."""
        return DataFrame(self.records(by))

    def _build_records(
        self,
        level: dict[str, str],
        estimates: Sequence[Estimate],
        comparisons: Sequence[Difference],
    ) -> list[dict[str, Any]]:
        differences = {difference.method: dict(difference) for difference in comparisons}
        test_fields = [name for name in Difference.model_fields if name not in ("method", "n")]
        return [
            level
            | {"method": method.method, "metric": self.metric.name}
            | _build_estimate_record(method, estimate)
            | {name: differences.get(method.method, {}).get(name) for name in test_fields}
            | _build_setup_record(method)
            for method, estimate in zip(self.methods, estimates, strict=True)
        ]


def _build_estimate_record(method: MethodSummary, estimate: Estimate) -> dict[str, Any]:
    return {
        "n": estimate.n,
        "missing": len(method.missing),
        "kept_layers": method.kept_layers,
        "mean": estimate.mean,
        "sd": estimate.sd,
        "mean_ci_low": estimate.ci_low,
        "mean_ci_high": estimate.ci_high,
    }


def _build_setup_record(method: MethodSummary) -> dict[str, Any]:
    tuning = method.tuning
    return {
        "learning_rate": method.learning_rate,
        "tuned_values": tuning and tuning.selected,
        "tuning_grid": tuning and list_grid(candidate.values for candidate in tuning.candidates),
    } | (method.cost or MethodCost()).model_dump(exclude={"devices"})


class LeaderboardEntry(MethodSummary):
    rank: int
    partial: bool


class LeaderboardGroup(BaseModel):
    """Methods that were scored on the same cells."""

    protocol: Protocol
    images_stated: bool = Field(
        default=True,
        description="False for an import that does not say which images it used; "
        "it is ranked alone.",
    )
    total: int = Field(description="The method count; at most `limit` are listed.")
    methods: list[LeaderboardEntry]

    def records(self) -> list[dict[str, Any]]:
        return [
            {"protocol": self.protocol.description, "rank": method.rank, "method": method.method}
            | _build_estimate_record(method, method)
            | method.model_dump(include={"clean", "model", "jobs"})
            for method in self.methods
        ]


class Leaderboard(BaseModel):
    dataset: str | None
    datasets: list[str] = Field(description="All datasets that have jobs.")
    task: str = DEFAULT_TASK
    metric: Metric
    groups: list[LeaderboardGroup]

    def to_frame(self) -> DataFrame:
        return DataFrame([*group.records() for group in self.groups])
