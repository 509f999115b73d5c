"""Each tuned method's validation score against its candidates."""

from dataclasses import replace
from typing import Any

from jsnorm.reporting.tuning import format_values
from jsnorm.schemas.comparisons import resolve_metric
from jsnorm.schemas.tuning import CandidateScore, Tuning, list_grid
from jsnorm.spec.plan import format_value
from jsnorm_dashboard.charts import drawing
from jsnorm_dashboard.charts.context import ChartContext
from jsnorm_dashboard.charts.drawing import Chart, Json
from jsnorm_dashboard.charts.labels import escape_plotly_text

SELECTED_MARKER_SIZE = 15
MARKER_SIZE = 7
_VIEW_TITLES = {"score": "selection score", "job_score": "the job's corruptions"}
_AXIS_SUFFIXES = {"score": " for selection", "job_score": " on the job's corruptions"}


def build_tuning_chart(context: ChartContext) -> Chart | None:
    tunings = {label: method.tuning for label, method in context.methods.items() if method.tuning}
    if not tunings:
        return None
    metric = resolve_metric(context.comparison.task, None)
    if context.metric.stored_metric != metric.name:  # Tuning records only the primary metric.
        context = replace(
            context, comparison=context.comparison.model_copy(update={"metric": metric})
        )
    grid = list_grid(c.values for tuning in tunings.values() for c in tuning.candidates)
    views = [
        (
            f"{key}: {title}" if len(grid) > 1 else title.capitalize(),
            _build_figure(context, tunings, key, values, field),
        )
        for key, values in grid.items()
        for field, title in _VIEW_TITLES.items()
    ]
    caption = (
        "Means over the tuning seeds, on a validation split of the training data. "
        "The large marker is the selected candidate; a candidate that diverged has no marker."
    )
    return Chart("tuning", "Tuning", caption, views)


def _build_figure(
    context: ChartContext,
    tunings: dict[str, Tuning],
    key: str,
    values: list[Any],
    field: str,
) -> Json:
    if all(type(value) in (int, float) for value in values):
        values = sorted(values)
    metric, traces = context.absolute_metric, []
    for label, tuning in tunings.items():
        if key not in tuning.selected:
            continue
        candidates = _list_along_key(tuning, key, values)
        trace = drawing.build_scatter_trace(
            label,
            context.palette[label],
            "lines+markers",
            f"%{{y:{drawing.get_d3_format(metric)}}} at %{{customdata}}",
            x=[values.index(candidate.values.get(key)) for candidate in candidates],
            y=context.scale_stored_scores(getattr(c, field) for c in candidates),
            customdata=[escape_plotly_text(format_values(c.values)) for c in candidates],
        )
        trace["marker"]["size"] = [
            SELECTED_MARKER_SIZE if c.values == tuning.selected else MARKER_SIZE for c in candidates
        ]
        traces.append(trace)
    x = drawing.build_axis(
        escape_plotly_text(key),
        tickvals=list(range(len(values))),
        ticktext=[escape_plotly_text(format_value(value)) for value in values],
    )
    y = drawing.build_score_axis(metric)
    y["title"]["text"] += _AXIS_SUFFIXES[field]
    return drawing.build_figure(traces, x, y)


def _list_along_key(tuning: Tuning, key: str, values: list[Any]) -> list[CandidateScore]:
    """Return the candidates that differ from the selected one only in `key`, in axis order."""
    candidates = [
        candidate
        for candidate in tuning.candidates
        if candidate.values | {key: tuning.selected[key]} == tuning.selected
    ]
    return sorted(candidates, key=lambda candidate: values.index(candidate.values.get(key)))
