"""Heatmaps of each method's cells: its differences from the baseline, and its scores."""

from jsnorm.schemas.comparisons import OptionalFloats
from jsnorm_dashboard.charts import drawing
from jsnorm_dashboard.charts.context import ChartContext
from jsnorm_dashboard.charts.drawing import (
    Chart,
    Json,
    scale_for_display,
    subtract_values,
)
from jsnorm_dashboard.charts.labels import abbreviate_labels, escape_plotly_text

# Translucent, so that the text stays legible on them in both themes.
_BETTER_COLOR, _WORSE_COLOR = "rgba(24,144,190,{})", "rgba(214,110,30,{})"
_MAX_OPACITY = 0.72


def build_heatmap_chart(context: ChartContext) -> Chart | None:
    grid, metric = context.evidence.grid, context.metric
    means = {
        label: [scale_for_display(row, metric) for row in grid.means[label]]
        for label in grid.means
        if label in context.methods or label in context.hidden_labels
    }
    differences = {
        (difference.method, difference.baseline): list(
            map(subtract_values, means[difference.method], means[difference.baseline], strict=True)
        )
        for difference in context.comparison.comparisons
        if difference.method in context.methods and difference.baseline in means
    }
    scores = _flatten_grids(*means.values())
    if not (scores and context.has_corruptions):
        return None
    # One scale for all methods, so that their heatmaps are comparable.
    max_difference = max(map(abs, _flatten_grids(*differences.values())), default=0) or 1
    low, high = (
        (_BETTER_COLOR, _WORSE_COLOR) if metric.lower_is_better else (_WORSE_COLOR, _BETTER_COLOR)
    )
    stops = [(0, low, _MAX_OPACITY), (0.5, low, 0.02), (0.5, high, 0.02), (1, high, _MAX_OPACITY)]
    diverging = {
        "zmin": -max_difference,
        "zmax": max_difference,
        "colorscale": _build_color_scale(stops),
    }
    faint, strong = (_BETTER_COLOR, 0.02), (_BETTER_COLOR, _MAX_OPACITY)
    start, end = (strong, faint) if metric.lower_is_better else (faint, strong)
    sequential = {
        "zmin": min(scores),
        "zmax": max(scores),
        "colorscale": _build_color_scale([(0, *start), (1, *end)]),
    }
    views = [
        (
            f"Δ {method}",
            _build_heatmap_figure(
                context, method, context.format_difference_heading({baseline}), z, diverging, True
            ),
        )
        for (method, baseline), z in differences.items()
    ]
    views += [
        (m, _build_heatmap_figure(context, m, metric.heading, z, sequential, False))
        for m, z in means.items()
        if m in context.methods
    ]
    caption = (
        "Means over seeds, untested; Δ is against the baseline. "
        f"Bluer is better: {'lower' if metric.lower_is_better else 'higher'} {metric.title}."
    )
    return Chart("heat-map", "Corruption by severity", caption, views)


def _flatten_grids(*grids: list[OptionalFloats]) -> list[float]:
    return [value for grid in grids for row in grid for value in row if value is not None]


def _build_color_scale(stops: list[tuple[float, str, float]]) -> list[tuple[float, str]]:
    return [(position, color.format(alpha)) for position, color, alpha in stops]


def _build_heatmap_figure(
    context: ChartContext,
    method: str,
    heading: str,
    z: list[OptionalFloats],
    color_scale: Json,
    signed: bool,
) -> Json:
    grid, metric = context.evidence.grid, context.metric
    hover = f"%{{y}}, severity %{{x}}<br>%{{z:{drawing.get_d3_format(metric, signed)}}}"
    trace = {
        "type": "heatmap",
        **drawing.build_trace_labels(method, hover),
        "z": z,
        "xgap": 2,
        "ygap": 2,
        "hoverongaps": False,
        "texttemplate": f"%{{z:{'+' * signed}.{1 if metric.percent else 3}f}}",
        "colorbar": {"title": {"text": heading, "side": "right"}, "thickness": 8, "xpad": 4},
    }
    title = abbreviate_labels(context.methods)[method]
    columns = drawing.build_category_axis([str(severity) for severity in grid.severities])
    return drawing.build_figure(
        [trace | color_scale],
        drawing.build_axis("Severity", **columns) | {"range": columns["range"][::-1]},
        drawing.build_category_axis(grid.corruptions),
        height=90 + max(240, 28 * len(grid.corruptions)),
        showlegend=False,
        annotations=[drawing.build_annotation(escape_plotly_text(title), 0.5) | {"yshift": 4}],
        margin={"t": 28},
    )
