"""Shared components of figures. A figure is a plain dict in Plotly's schema, with no theme."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from html import unescape
from typing import Any

from jsnorm.schemas.comparisons import Metric
from jsnorm_dashboard.charts.labels import (
    MAX_TICK_LENGTH,
    abbreviate_labels,
    escape_plotly_text,
    wrap_label,
    wrap_text,
)
from jsnorm_dashboard.palette import Style

Json = dict[str, Any]
Numbers = Sequence[float | None]

REFERENCE_LINE_COLOR = "#8a909c"
"""Visible in both themes."""
_ROUNDING_SCALE = 100_000
"""Scaling and rounding to an integer is faster than `round(value, digits)`."""


@dataclass(frozen=True)
class Chart:
    name: str
    title: str
    caption: str
    views: list[tuple[str, Json]]
    """Named figures, displayed one at a time."""
    wide: bool = False


def scale_for_display(values: Iterable[float | None], metric: Metric) -> list[float | None]:
    """Convert `values` to the display unit, rounded to reduce the page size."""
    factor = metric.scale * _ROUNDING_SCALE
    return [value if value is None else round(value * factor) / _ROUNDING_SCALE for value in values]


def subtract_values(values: Numbers, baseline_values: Numbers) -> list[float | None]:
    pairs = zip(values, baseline_values, strict=True)
    return [
        None if a is None or b is None else round((a - b) * _ROUNDING_SCALE) / _ROUNDING_SCALE
        for a, b in pairs
    ]


def get_d3_format(metric: Metric, signed: bool = False) -> str:
    """A d3 format that agrees with `Metric.format_value`."""
    return f"{'+' * signed}.{2 if metric.percent else 4}f"


def format_interval(
    metric: Metric, low: float | None, high: float | None, signed: bool = False
) -> str:
    if low is None:
        return "no interval"
    return f"95% interval {metric.format_value(low, signed)} to {metric.format_value(high, signed)}"


def build_interval_template(metric: Metric, signed: bool = False) -> str:
    """For points whose `customdata` begins with the interval's ends."""
    low, high = (f"%{{customdata[{end}]:{get_d3_format(metric, signed)}}}" for end in (0, 1))
    return f"95% interval {low} to {high}"


def build_error_bars(
    center: Numbers, low: Numbers, high: Numbers, color: str, **style_fields: float
) -> Json:
    lengths = {"array": subtract_values(high, center), "arrayminus": subtract_values(center, low)}
    return {"type": "data", "symmetric": False, "color": color, "width": 0} | lengths | style_fields


def build_scatter_trace(label: str, style: Style, mode: str, hover: str, /, **fields: Any) -> Json:
    """A method's scatter trace. `hover` is the template that follows its name."""
    size = 10 if style.symbol.startswith("triangle") else 8  # They look smaller than they are.
    return {
        "type": "scatter",
        "mode": mode,
        **build_trace_labels(label, hover),
        "line": {"color": style.color, "dash": style.dash, "width": 2},
        "marker": {"color": style.color, "symbol": style.symbol, "size": size},
    } | fields


def build_trace_labels(label: str, hover: str) -> Json:
    # The uid lets a trace that the user hid stay hidden across updates.
    return {
        "name": escape_plotly_text(label),
        "legendgroup": escape_plotly_text(label),
        "uid": f"m{label.encode().hex()}",
        "hovertemplate": f"<b>{wrap_text(label, 60)}</b><br>{hover}<extra></extra>",
    }


def abbreviate_trace_names(chart: Chart) -> None:
    """Shorten the names in the legends, so that they stay distinct across all views."""
    traces = [trace for _, figure in chart.views for trace in figure["data"] if "name" in trace]
    names = abbreviate_labels(unescape(trace["name"]) for trace in traces)
    for trace in traces:
        trace["name"] = escape_plotly_text(names[unescape(trace["name"])])


def build_annotation(text: str, x: float, font_size: int | None = None) -> Json:
    """A line of text above the plot, at the fraction `x` of its width."""
    position = {"xref": "paper", "yref": "paper", "x": x, "y": 1, "yanchor": "bottom"}
    font = {"font": {"size": font_size}} if font_size else {}
    return {"text": text, "showarrow": False} | position | font


def build_axis(title: str, **fields: Any) -> Json:
    return {"title": {"text": title}} | fields


def build_score_axis(metric: Metric) -> Json:
    """Clip a fraction's axis, since an interval on few seeds can extend beyond 0 or 100%."""
    is_bounded = metric.percent and not (metric.is_relative_to_clean or metric.is_normalized)
    limits = {"autorangeoptions": {"clipmin": -1, "clipmax": 101}} if is_bounded else {}
    return build_axis(metric.heading, **limits)


def build_category_axis(labels: Sequence[str]) -> Json:
    """An axis that puts the nth label at n, from the top. Labels are never read as numbers."""
    abbreviations = abbreviate_labels(labels, MAX_TICK_LENGTH)
    return {
        "tickvals": list(range(len(labels))),
        "ticktext": [wrap_label(abbreviations[label]) for label in labels],
        "range": [len(labels) - 0.5, -0.5],
        "fixedrange": True,
        "showgrid": False,
        "showline": False,
        "ticks": "",
    }


def build_vertical_line(x: float = 0) -> Json:
    position = {"x0": x, "x1": x, "yref": "paper", "y0": 0, "y1": 1}
    return {"type": "line", "line": {"color": REFERENCE_LINE_COLOR, "width": 1}} | position


def build_figure(traces: list[Json], x: Json, y: Json, height: int = 330, **layout: Any) -> Json:
    """`height` excludes the legend, whose height the browser computes from the width."""
    base_layout = {"xaxis": x, "yaxis": y, "height": height, "showlegend": True}
    return {"data": traces, "layout": base_layout | layout}
