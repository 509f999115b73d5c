"""Each method's scores: by severity, by seed, against the clean score and against confidence."""

from collections.abc import Sequence
from math import inf

from jsnorm.core.wording import pluralize
from jsnorm.schemas.comparisons import MethodSummary, Metric, Reliability, Series
from jsnorm_dashboard.charts import drawing
from jsnorm_dashboard.charts.context import ChartContext
from jsnorm_dashboard.charts.drawing import Chart, Json, scale_for_display
from jsnorm_dashboard.charts.labels import escape_plotly_text
from jsnorm_dashboard.formats import pluralize_samples

_GOLDEN_RATIO_CONJUGATE = 0.618


def build_severity_chart(context: ChartContext) -> Chart | None:
    profile, metric = context.evidence.profiles["severity"], context.metric
    plotted_series = [series for series in profile.methods if series.method in context.methods]
    levels = [int(level) for level in profile.levels]
    if len(levels) < 2:
        return None
    opacity = 0.16 if len(plotted_series) <= 6 else 0.08
    bands = [_build_severity_band(context, levels, series, opacity) for series in plotted_series]
    figure = drawing.build_figure(
        bands + [_build_severity_line(context, levels, series) for series in plotted_series],
        drawing.build_axis("Severity", tickvals=levels, showgrid=False),
        _build_severity_axis(metric, plotted_series),
        height=max(330, 36 * len(plotted_series)),
    )
    title = f"{metric.heading.removesuffix(' (%)')} against severity"
    return Chart(
        "severity",
        title,
        "Means over corruptions and seeds. The bands are 95% intervals, cut if very wide.",
        [("", figure)],
    )


def _build_severity_axis(metric: Metric, plotted_series: Sequence[Series]) -> Json:
    """Let the wide bands of two or three seeds run off the plot, rather than flatten the lines."""
    axis = drawing.build_score_axis(metric)
    scaled = scale_for_display((*series.mean for series in plotted_series), metric)
    means = [mean for mean in scaled if mean is not None]
    if means and (padding := (max(means) - min(means)) / 2):
        limits = axis.get("autorangeoptions", {})
        axis["autorangeoptions"] = {
            "clipmin": max(min(means) - padding, limits.get("clipmin", -inf)),
            "clipmax": min(max(means) + padding, limits.get("clipmax", inf)),
        }
    return axis


def _build_severity_line(context: ChartContext, levels: Sequence[int], series: Series) -> Json:
    metric = context.metric
    return drawing.build_scatter_trace(
        series.method,
        context.palette[series.method],
        "lines+markers",
        f"%{{y:{drawing.get_d3_format(metric)}}} at severity %{{x}}<br>%{{customdata}}",
        x=levels,
        y=scale_for_display(series.mean, metric),
        customdata=[
            drawing.format_interval(metric, *ends)
            for ends in zip(series.ci_low, series.ci_high, strict=True)
        ],
    )


def _build_severity_band(
    context: ChartContext, levels: Sequence[int], series: Series, opacity: float
) -> Json:
    return {
        "type": "scatter",
        "mode": "none",
        "legendgroup": escape_plotly_text(series.method),
        "uid": f"band{series.method.encode().hex()}",
        "showlegend": False,
        "hoverinfo": "skip",
        "x": [*levels, *reversed(levels)],
        "y": scale_for_display([*series.ci_high, *reversed(series.ci_low)], context.metric),
        "fill": "toself",
        "fillcolor": context.palette[series.method].to_rgba(opacity),
    }


def build_seeds_chart(context: ChartContext) -> Chart | None:
    methods = list(context.methods.values())
    figure = drawing.build_figure(
        [*_build_seed_traces(context, row, method) for row, method in enumerate(methods)],
        drawing.build_score_axis(context.metric),
        drawing.build_category_axis(list(context.methods)),
        height=max(350, 70 + 40 * len(methods)),
        showlegend=False,
    )
    caption = "A dot for each seed; beneath them, the mean and its 95% interval."
    return Chart("seeds", "Every seed", caption, [("", figure)])


def _build_seed_traces(context: ChartContext, row: int, method: MethodSummary) -> list[Json]:
    metric, style = context.metric, context.palette[method.method]
    value = f"%{{x:{drawing.get_d3_format(metric)}}}"
    dots = drawing.build_scatter_trace(
        method.method,
        style,
        "markers",
        f"{value} on seed %{{customdata}}",
        x=scale_for_display(method.values, metric),
        # Jitter, so that equal scores do not overlap.
        y=[round(row - 0.26 * (n * _GOLDEN_RATIO_CONJUGATE % 1), 2) for n in range(method.n)],
        customdata=method.seeds,
    )
    dots["marker"] |= {"symbol": "circle", "opacity": 0.8, "size": 8 if method.n <= 30 else 5}
    mean, low, high = (
        scale_for_display([v], metric) for v in (method.mean, method.ci_low, method.ci_high)
    )
    summary = drawing.build_scatter_trace(
        method.method,
        style,
        "markers",
        f"mean {value}<br>{drawing.format_interval(metric, method.ci_low, method.ci_high)}",
        uid=f"mean{row}",
        x=mean,
        y=[row + 0.2],
        marker={"symbol": "line-ns-open", "color": style.color, "size": 9, "line": {"width": 2}},
        error_x=drawing.build_error_bars(mean, low, high, style.color, thickness=1.5),
    )
    return [dots, summary]


def build_clean_chart(context: ChartContext) -> Chart | None:
    """Plot clean against corrupted scores, which separates robustness from a better model."""
    metric = context.absolute_metric
    value_format = drawing.get_d3_format(metric)
    traces = [
        drawing.build_scatter_trace(
            points.method,
            context.palette[points.method],
            "markers",
            f"clean %{{x:{value_format}}}, corrupted %{{y:{value_format}}}",
            x=context.scale_stored_scores(points.clean),
            y=context.scale_stored_scores(points.corrupted),
            opacity=0.85,
        )
        for points in context.evidence.clean_against_corrupted
        if points.method in context.methods
    ]
    if not traces:
        return None
    quantity = metric.title + " (%)" * metric.percent
    figure = drawing.build_figure(
        traces, drawing.build_axis(f"Clean {quantity}"), drawing.build_axis(f"Corrupted {quantity}")
    )
    direction = "lower" if metric.lower_is_better else "higher"
    caption = f"A dot for each seed. At the same clean {metric.title}, {direction} is more robust."
    return Chart("clean", "Clean against corrupted", caption, [("", figure)])


def build_reliability_chart(context: ChartContext) -> Chart | None:
    all_diagrams = [
        diagram for diagram in context.evidence.reliability if diagram.method in context.methods
    ]
    samples = pluralize_samples(context.comparison.task)
    views = [
        (
            f"{data.capitalize()} {samples}",
            _build_reliability_figure(context, diagrams, f"{data} {samples}"),
        )
        for data in ("corrupted", "clean")
        if (diagrams := [diagram for diagram in all_diagrams if diagram.data == data])
    ]
    caption = f"Below the diagonal a model is overconfident. Larger dots represent more {samples}."
    return Chart("reliability", "Reliability", caption, views) if views else None


def _build_reliability_figure(
    context: ChartContext, diagrams: Sequence[Reliability], data: str
) -> Json:
    line = {"color": drawing.REFERENCE_LINE_COLOR, "width": 1, "dash": "dot"}
    return drawing.build_figure(
        [_build_reliability_trace(context, diagram) for diagram in diagrams],
        drawing.build_axis(f"Confidence on {data} (%)", range=[0, 102]),
        drawing.build_axis("Accuracy (%)", range=[-2, 102]),
        shapes=[{"type": "line", "x0": 0, "y0": 0, "x1": 100, "y1": 100, "line": line}],
    )


def _convert_to_percent(fractions: drawing.Numbers) -> list[float | None]:
    return [fraction and round(100 * fraction, 5) for fraction in fractions]


def _build_reliability_trace(context: ChartContext, diagram: Reliability) -> Json:
    trace = drawing.build_scatter_trace(
        diagram.method,
        context.palette[diagram.method],
        "lines+markers",
        "%{y:.1f}% correct at %{x:.1f}% confidence<br>"
        f"%{{customdata:,}} predictions of {pluralize(diagram.seeds, 'seed')}",
        x=_convert_to_percent(diagram.confidence),
        y=_convert_to_percent(diagram.accuracy),
        customdata=diagram.counts,
        connectgaps=True,
    )
    sizes = [round(3 + 8 * (count / max(diagram.counts)) ** 0.5, 1) for count in diagram.counts]
    trace["marker"] |= {"size": sizes, "opacity": 1, "line": {"width": 0}}
    trace["line"]["width"] = 1.5
    return trace
