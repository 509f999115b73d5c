"""Each method's difference from its baseline: overall, and for each corruption."""

from collections.abc import Sequence

from jsnorm.core.wording import format_p_value
from jsnorm.schemas.comparisons import Difference, DifferenceSeries
from jsnorm_dashboard.charts import drawing
from jsnorm_dashboard.charts.context import ChartContext
from jsnorm_dashboard.charts.drawing import Chart, Json, scale_for_display
from jsnorm_dashboard.charts.labels import escape_plotly_text

MAX_BARS = 76
MAX_GROUPED_METHODS = 7


def build_differences_chart(context: ChartContext) -> Chart | None:
    differences = [
        difference
        for difference in context.comparison.comparisons
        if difference.method in context.methods and difference.difference is not None
    ]
    if not differences:
        return None
    # Best first, unless a sweep gives the methods an order of their own.
    if not any(method.sweep or method.options for method in context.methods.values()):
        differences.sort(
            key=lambda difference: difference.difference or 0,
            reverse=not context.metric.lower_is_better,
        )
    margin = context.comparison.margin * context.metric.scale
    heading = context.format_difference_heading({difference.baseline for difference in differences})
    band = {
        "type": "rect",
        "layer": "below",
        "line": {"width": 0},
        "fillcolor": drawing.REFERENCE_LINE_COLOR,
    }
    low, high = _compute_range(context, differences)
    figure = drawing.build_figure(
        [
            _build_difference_trace(context, row, difference, low, high)
            for row, difference in enumerate(differences)
        ],
        drawing.build_axis(heading, range=[low, high]),
        drawing.build_category_axis([difference.method for difference in differences])
        | {"range": [len(differences) - 0.6, -0.7]},
        height=70 + 46 * len(differences),
        showlegend=False,
        shapes=[
            _build_zero_line(len(differences)),
            drawing.build_vertical_line() | band | {"x0": -margin, "x1": margin, "opacity": 0.14},
        ],
    )
    caption = (
        f"With 95% intervals. {context.direction_caption} The gray band is the margin of "
        f"equivalence, ±{context.metric.format_difference(context.comparison.margin)}."
    )
    return Chart("differences", "Differences from the baseline", caption, [("", figure)], wide=True)


def _build_zero_line(row_count: int) -> Json:
    """The line has a gap above each row, where that row's label is."""
    segments = (f"M0,{row - 0.16:g}L0,{row + 0.4:g}" for row in range(row_count))
    line = {"color": drawing.REFERENCE_LINE_COLOR, "width": 1}
    return {"type": "path", "path": "".join(segments), "line": line, "layer": "between"}


def _compute_range(context: ChartContext, differences: list[Difference]) -> tuple[float, float]:
    margin = context.comparison.margin
    ends = [*(d.difference, d.ci_low, d.ci_high) for d in differences]
    values = [end * context.metric.scale for end in (-margin, margin, *ends) if end is not None]
    padding = 0.06 * (max(values) - min(values))
    return min(values) - padding, max(values) + padding


def _build_difference_trace(
    context: ChartContext, row: int, difference: Difference, axis_low: float, axis_high: float
) -> Json:
    metric, style = context.metric, context.palette[difference.method]
    center, low, high = (
        scale_for_display([v], metric)
        for v in (difference.difference, difference.ci_low, difference.ci_high)
    )
    hover = (
        f"{metric.format_difference(difference.difference or 0, signed=True)} "
        f"against {escape_plotly_text(difference.baseline)}<br>"
        f"{drawing.format_interval(metric, difference.ci_low, difference.ci_high, signed=True)}<br>"
        f"adjusted p {escape_plotly_text(format_p_value(difference.p_adjusted))}"
    )
    # A label extends toward the middle of the plot, so that it fits on a narrow screen.
    third = int(3 * ((center[0] or 0) - axis_low) / (axis_high - axis_low))
    trace = drawing.build_scatter_trace(
        difference.method,
        style,
        "markers+text",
        hover,
        x=center,
        y=[row],
        error_x=drawing.build_error_bars(center, low, high, style.color, thickness=2.5, width=4),
        text=[
            f"<b>{metric.format_value(difference.difference, signed=True)}</b> "
            f"{difference.verdict or 'so far'}"
        ],
        textposition=("top right", "top center", "top left")[third],
        cliponaxis=False,
    )
    trace["marker"] |= {"size": 11, "symbol": "circle"}
    return trace


def build_gains_chart(context: ChartContext) -> Chart | None:
    profile = context.evidence.profiles["corruption"]
    all_gains = [
        gains
        for gains in profile.comparisons
        if gains.method in context.methods and any(d is not None for d in gains.difference)
    ]
    if not (all_gains and context.has_corruptions):
        return None
    views = [(gains.method, [gains]) for gains in all_gains]
    has_several = len(all_gains) + len(context.hidden_labels) > 1
    if has_several and len(all_gains) <= min(MAX_GROUPED_METHODS, MAX_BARS / len(profile.levels)):
        views.insert(0, ("All methods", all_gains))
    significance_note = (
        "" if context.comparison.partial else " Pale bars are not significant after correction."
    )
    return Chart(
        "gains",
        "Gain per corruption",
        f"Lines are 95% intervals. {context.direction_caption}{significance_note}",
        [
            (name, _build_gains_figure(context, profile.levels, plotted_gains))
            for name, plotted_gains in views
        ],
    )


def _build_gains_figure(
    context: ChartContext, corruptions: Sequence[str], plotted_gains: Sequence[DifferenceSeries]
) -> Json:
    return drawing.build_figure(
        [_build_bar_trace(context, gains) for gains in plotted_gains],
        drawing.build_axis(
            context.format_difference_heading({gains.baseline for gains in plotted_gains})
        ),
        drawing.build_category_axis(corruptions),
        height=70 + max(240, len(corruptions) * max(28, 9 * len(plotted_gains) + 7)),
        shapes=[drawing.build_vertical_line()],
        barmode="group",
        bargap=0.25,
    )


def _build_bar_trace(context: ChartContext, gains: DifferenceSeries) -> Json:
    metric, style = context.metric, context.palette[gains.method]
    center, low, high = (
        scale_for_display(v, metric) for v in (gains.difference, gains.ci_low, gains.ci_high)
    )
    test_labels = [
        f"adjusted p {escape_plotly_text(format_p_value(p))}: {verdict or 'no verdict yet'}"
        for p, verdict in zip(gains.p_adjusted, gains.verdict, strict=True)
    ]
    hover = f"%{{x:{drawing.get_d3_format(metric, signed=True)}}} "
    hover += f"against {escape_plotly_text(gains.baseline)}<br>"
    if any(end is not None for end in low):
        hover += f"{drawing.build_interval_template(metric, signed=True)}<br>"
    return {
        "type": "bar",
        "orientation": "h",
        **drawing.build_trace_labels(gains.method, hover + "%{customdata[2]}"),
        "x": center,
        "y": list(range(len(center))),
        "error_x": drawing.build_error_bars(
            center, low, high, drawing.REFERENCE_LINE_COLOR, thickness=1.2
        ),
        "marker": {
            "color": style.color,
            "opacity": [0.5 if v in ("inconclusive", "equivalent") else 1 for v in gains.verdict],
        },
        "customdata": list(zip(low, high, test_labels, strict=True)),
    }
