"""The inputs of the charts: a comparison, or a run and its baseline."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from jsnorm.core.registries.adapters import NO_ADAPTATION
from jsnorm.core.registries.tasks import DEFAULT_TASK
from jsnorm.schemas.comparisons import ChartData, Comparison, MethodSummary, Metric, resolve_metric
from jsnorm.schemas.records import CLEAN, RunRecord
from jsnorm_dashboard.charts.drawing import scale_for_display
from jsnorm_dashboard.charts.labels import escape_plotly_text
from jsnorm_dashboard.palette import MAX_METHODS, Palette, Style


@dataclass(frozen=True)
class ChartContext:
    comparison: Comparison
    evidence: ChartData
    methods: dict[str, MethodSummary]
    """The plotted methods, by label."""
    palette: Palette
    hidden_labels: frozenset[str] = frozenset()
    """The methods that an exported figure omits."""

    @classmethod
    def from_comparison(
        cls, comparison: Comparison, stored_labels: Sequence[str], norms: Mapping[str, str]
    ) -> ChartContext:
        """`stored_labels` are all of the jobs' methods, so that a filter changes no color."""
        assert comparison.evidence
        methods = {m.method: m for m in select_plotted_methods(comparison) if m.mean is not None}
        # A label that is duplicated across jobs has the suffix " [job N]".
        base_labels = {label.partition(" [job ")[0] for label in methods}
        labels = [*methods, *(label for label in stored_labels if label not in base_labels)]
        palette = Palette(labels if len(labels) <= MAX_METHODS else methods, norms)
        return cls(comparison, comparison.evidence, methods, palette)

    @property
    def metric(self) -> Metric:
        return self.comparison.metric

    @property
    def absolute_metric(self) -> Metric:
        """`metric`, or its stored metric if it is relative to clean data or to a reference."""
        if self.metric.is_relative_to_clean or self.metric.is_normalized:
            return resolve_metric(self.comparison.task, self.metric.stored_metric)
        return self.metric

    def scale_stored_scores(self, scores: Iterable[float | None]) -> list[float | None]:
        """Convert values of the stored metric to the display unit of `absolute_metric`."""
        if self.absolute_metric.is_complement:
            scores = (None if score is None else 1 - score for score in scores)
        return scale_for_display(scores, self.absolute_metric)

    @property
    def has_corruptions(self) -> bool:
        return self.comparison.protocol.corruptions != [CLEAN]

    @property
    def direction_caption(self) -> str:
        return f"{'Lower' if self.metric.lower_is_better else 'Higher'} is better."

    def format_difference_heading(self, baselines: set[str]) -> str:
        baseline = min(baselines)
        baseline_label = (
            escape_plotly_text(baseline)
            if len(baselines) == 1 and len(baseline) <= 16
            else "baseline"
        )
        return f"Δ {self.metric.title} against {baseline_label}{' (points)' * self.metric.percent}"


def map_labels_to_norms(methods: Iterable[MethodSummary]) -> dict[str, str]:
    return {method.method: method.norm for method in methods if method.adapt == NO_ADAPTATION}


def select_plotted_methods(comparison: Comparison) -> list[MethodSummary]:
    return select_top_methods(comparison, MAX_METHODS)


def select_top_methods(comparison: Comparison, max_count: int) -> list[MethodSummary]:
    """Return the best methods and their baselines, in the comparison's order."""
    if len(comparison.methods) <= max_count:
        return comparison.methods
    sign = 1 if comparison.metric.lower_is_better else -1
    ranked = sorted(comparison.methods, key=lambda m: (m.mean is None, sign * (m.mean or 0)))
    baselines = {difference.method: difference.baseline for difference in comparison.comparisons}
    selected: set[str] = set()
    for method in ranked:
        extended = selected | {method.method, baselines.get(method.method, method.method)}
        if len(extended) > max_count:
            break
        selected = extended
    return [method for method in comparison.methods if method.method in selected]


class PlottedRun(NamedTuple):
    label: str
    style: Style
    record: RunRecord


class RunPair(NamedTuple):
    run: PlottedRun
    baseline: PlottedRun | None
    task: str = DEFAULT_TASK

    @property
    def plotted_runs(self) -> list[PlottedRun]:
        """The baseline first, so that the run is drawn over it."""
        return [self.baseline, self.run] if self.baseline else [self.run]
